//! What the Rust interface promises, rule by rule, on thread devices.
//!
//! Error values and flags are written here as plain numbers, because programs depend on those.

#![allow(unsafe_code)]

mod advice;
mod arena;
mod batch;
mod batch_rules;
mod discard;
mod force_host;
mod frees;
mod holds;
mod kernels;
mod model;
mod oversubscription;
mod policies;
mod settings;
mod small_blocks;
mod streams;
mod support;
mod termination;
