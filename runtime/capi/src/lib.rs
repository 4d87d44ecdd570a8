//! The C interface of uvm: `libuvm` and `uvm.h`.
//!
//! Each function converts its arguments, makes one call of `uvm-runtime` and converts the result.
//! The comments on public items become those of the header, so they are written for C.
//!
//! # Safety
//!
//! Every function has the same contract, which SAFETY comments cite by number. Unless it is null,
//!
//! 1. an output can be written, for its type or for the count or size that comes with it;
//! 2. an input can be read, for its type, for the count that comes with it, or up to its NUL;
//! 3. kernels, CUDA streams, and memory that is freed, discarded, copied or filled are used as the
//!    header says.
//!
//! Handles need no promise, because they are never dereferenced.
//!
//! # Faults
//!
//! Any argument may lie in managed memory, so touching it may wait for a migration or a GPU. Inputs
//! are therefore copied first, and nothing of the caller's is touched under a lock.

#![allow(unsafe_code)]
#![expect(non_camel_case_types, reason = "the types have their C names")]
#![expect(clippy::missing_safety_doc, reason = "one contract covers every function")]

// A program that uses both interfaces must have one copy of the runtime.
extern crate uvm_shmem as _;

mod argument;
mod handle;

// The header has this order.
pub mod version;

pub mod status;

pub mod setting;

pub mod runtime;

pub mod memory;

pub mod buffer;

pub mod stream;

pub mod event;

pub mod kernel;

pub mod cuda;

pub mod loan;

pub mod io;
