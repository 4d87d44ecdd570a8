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

// Every collective is a `meeting`, built from the two steps in `round`. The members of a team take
// them in memory that they share (`mailbox`, in the `segment`) or, if they have none, over MPI
// (`network`). `fabric` chooses, for puts and gets too, and `startup` builds it.

#![allow(unsafe_code)]

mod bell;
mod blocks;
mod bounds;
mod collective;
mod context;
mod descriptor;
mod door;
mod fabric;
mod gaps;
mod globals;
mod handle;
mod heap;
pub mod job;
mod launcher;
mod mailbox;
mod meeting;
mod memory;
#[cfg_attr(not(feature = "mpi"), path = "no_network.rs")]
mod network;
mod racy;
pub mod raw;
mod reduction;
mod round;
mod segment;
mod settings;
mod split;
mod startup;
mod stdio;
mod table;
mod update;
mod world;

pub use context::{Context, Sharing};
pub use handle::{Config, Team};
pub use heap::Symmetric;
pub use memory::{Slot, Source, Target};
pub use reduction::{Number, Op};
pub use update::Update;
pub use world::World;
