//! Teams of processes, with a symmetric heap, one-sided copies and collectives.
//!
//! A PE is a process, and a team is an ordered set of PEs. `uvm run -n 4 -- PROGRAM` starts four on
//! this machine. With the feature `mpi`, the ranks that `mpirun` starts are the PEs. A program that
//! is started by itself is a world of one.
//!
//! ```
//! use uvm_runtime::team::{Context, Op, Team, World};
//!
//! let world = World::init()?;
//! let (me, pes) = (world.my_pe(), world.n_pes());
//!
//! let inbox = world.alloc::<u64>(1)?; // at the same address on every PE
//! Context::DEFAULT.put(&inbox, &[me as u64 + 1], (me + 1) % pes)?;
//! Team::WORLD.barrier()?;
//!
//! let mut total = [inbox[0].load()];
//! Team::WORLD.reduce(Op::Sum, &mut total)?;
//! assert_eq!(total[0] as usize, pes * (pes + 1) / 2);
//! world.finalize()?;
//! # Ok::<(), uvm_runtime::Error>(())
//! ```
//!
//! Every member of a team makes the same [collective calls](uvm_team#collective-calls), in the same
//! order.

// The crate `uvm-team` does the work, and knows nothing of runtimes. `World` and `Symmetric` have
// methods that take one, so they are defined here, around that crate's types of the same names.

#![allow(unsafe_code)]

mod cuda;
mod symmetric;
mod world;

pub use cuda::HEADER;
pub use symmetric::Symmetric;
#[doc(hidden)]
pub use uvm_team::job;
pub use uvm_team::{Config, Context, Number, Op, Sharing, Slot, Source, Target, Team, Update};
pub use world::World;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/teams.md")]
struct Manual;
