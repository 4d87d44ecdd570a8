//! The migration engine behind `uvm-runtime`.
//!
//! Programs use `uvm-runtime`. Of this crate, only what that one re-exports is a stable interface.
//!
//! # Vocabulary
//!
//! | Word | Meaning |
//! |---|---|
//! | space | The addresses that a process reserves for managed memory, once |
//! | chunk | 2 MiB of the space: the unit that migrates |
//! | frame | 2 MiB of memory that can hold a chunk's bytes |
//! | pool | The frames of one [`Location`] |
//! | extent | The chunks that a device backs, and charges for, as one |
//! | mapped | The frame is at its chunk's address, so touches succeed |
//! | parked | The frame is at its home address in the pool, so touches fault |
//! | in place | Using a chunk in another location's frame instead of migrating it |
//! | hold | Keeps a range mapped on the host, writable, as the only copy |
//! | loan | Keeps a range on a device, for work that cannot fault |
//! | run | The time during which a device's threads execute |
//!
//! # Invariants
//!
//! Comments cite these by number.
//!
//! 1. Only parked frames are copied, so no write can be lost. A chunk with several copies is
//!    parked or write-protected.
//! 2. Every touch of a live allocation finishes.
//! 3. A device pool never exceeds its capacity, counting frames that are being filled.
//! 4. Serving a fault cannot fault, and waits for nothing that a faulting thread can hold.
//! 5. The userfaultfd is never closed. A fault that cannot be served aborts the process.
//! 6. A frame belongs to its pool or to one chunk. While that chunk is busy, only the job that
//!    made it busy uses its frames.
//! 7. A frame is overwritten whole before it is mapped for another chunk.
//!
//! # Lock order
//!
//! Engine state, then at most one of: the space's table, a pool's free lists, a gang's queue.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("uvm runs on 64-bit Linux only");

mod advice;
mod chunk;
mod config;
pub mod copy;
mod device;
mod element;
mod engine;
mod error;
pub mod gang;
mod journal;
pub mod machine;
mod pages;
pub mod policy;
mod service;
mod shared_range;
mod size;
mod space;
mod sync;
mod sys;
pub mod trace;

pub use advice::{Advice, RangeInfo, Residency};
pub use chunk::{Access, CHUNK_SIZE, Chunk, Location, Span};
pub use config::{Config, CudaDevice, DeviceConfig, Eviction, ThreadDevice, parse_switch, setting};
pub use device::{DeviceInfo, DeviceKind};
pub use element::{AtomicElement, Element};
pub use engine::{Allocation, Borrower, Engine, Hold, Loan, Piece, Placement, Prefetch, Run};
pub use error::{Error, ErrorKind, Result};
pub use journal::Counters;
pub use pages::Mover;
pub use shared_range::SharedRange;
pub use size::{Bytes, GIB, KIB, MIB, TIB, parse_size};
pub use space::{DEFAULT_BASE, DEFAULT_SPAN};
pub use sys::process::warn;
pub use sys::thread::{ThreadId, forked, spawn};

/// The CUDA driver, for `uvm-runtime`'s launches.
pub mod cuda {
    pub use cudarc::driver::sys;

    pub use crate::device::cuda::driver::{Context, Marker, Pause, Running, Stream, check};
}
