//! The library that `uvm exec` preloads. It serves an unmodified program's GPU memory.
//!
//! | Part | Job |
//! |---|---|
//! | [`interpose`] | The C library's calls that are replaced |
//! | [`calls`] | The driver's calls that are replaced, and what each does |
//! | [`hook`] | Exporting those, and passing them on |
//! | [`loader`] | Finding the real functions |
//! | [`server`] | The runtime, started by the first allocation, and the program's allocations |
//! | [`gate`] | Stopping all work on the GPU, so that plain memory can change sides |
//! | [`managed`] | Managed memory: moving it, and what its loans must wait for |
//! | [`lending`] | Lending managed memory to the work that the program queues |
//! | [`cache`] | Stream-ordered allocations that have been freed |
//! | [`driver`] | The driver's statuses and special handles |
//! | [`python`] | The line of a Python program that an allocation comes from |
//!
//! # Safety
//!
//! Every exported function has the contract of the one that it replaces, and the handlers in
//! [`calls`] rely on that. A pointer argument may lie in managed memory, so nothing of the
//! program's is touched under a lock.

#![allow(unsafe_code)]

mod cache;
mod calls;
mod driver;
mod gate;
mod hook;
mod interpose;
mod lending;
mod loader;
mod managed;
mod python;
mod server;

/// Tests look this symbol up to learn that they run under `uvm exec`. It is not a stable interface.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_exec_version() -> u32 {
    1
}
