//! Teams of processes, with a symmetric heap, one-sided copies and collectives.
//!
//! Programs use `uvm_runtime::team`, which adds what involves a runtime's buffers and streams. Of
//! this crate, only what that module re-exports is a stable interface.
//!
//! # Collective calls
//!
//! Every member of a team makes its collective calls, in the same order and with the same
//! arguments, apart from the buffers. If they differ, or the call fails on one member, it fails on
//! all of them and the team goes on working. A collective call on [`Team::INVALID`] or a destroyed
//! team, or inside a kernel, fails at once, on the caller alone.

// Every collective is built from one step, the round (`round`). The members of a team run it in
// memory that they share (`segment`) or, if they have none, over MPI (`network`). `fabric` chooses,
// and `startup` builds it.

#![allow(unsafe_code)]

mod collective;
mod context;
mod descriptor;
mod fabric;
mod gaps;
mod handle;
mod heap;
pub mod job;
mod memory;
#[cfg_attr(not(feature = "mpi"), path = "no_network.rs")]
mod network;
mod racy;
mod round;
mod segment;
mod split;
mod startup;
mod streams;
mod table;
mod world;

pub use collective::{Number, Op};
pub use context::{Context, Sharing};
pub use handle::{Config, Team};
pub use heap::Symmetric;
pub use memory::{Slot, Source, Target};
pub use world::World;
