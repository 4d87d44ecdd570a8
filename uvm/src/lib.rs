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
//! | resident | The chunk has a frame on the device |
//! | mapped | The frame is at its chunk's address, so the CPU's touches succeed |
//! | parked | The frame is at its home address in the pool, so the CPU's touches fault |
//! | in place | Using a chunk in another location's frame instead of migrating it |
//! | anchor | The host frame that a GPU reaches in place, at the chunk's address |
//! | hold | Keeps a range mapped on the host, writable, as the only copy |
//! | loan | Lets a device's work use a range without faulting: each extent is resident or in place |
//! | reservation | A hold, a loan or a discard. They all wait in one queue |
//! | run | The time during which a device's threads execute |
//! | job | One call's work on chunks. It has a *leg* for each aim, and copies in *waves* |
//! | window | The chunks that one fault brings |
//! | lead | A window that is fetched in the background, in front of a scan |
//! | head start | The moment after a fault in which nothing takes its chunks away again |
//! | plain memory | What `uvm exec` serves for `cuMemAlloc`. Only the GPU reaches it: see [`plain`] |
//! | pause | A time in which none of uvm's kernels runs on a GPU |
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
//! 5. A chunk that is away never reads as zeros. A fault that cannot be served aborts the process.
//! 6. A frame belongs to its pool or to one chunk. While that chunk is busy, only the job that
//!    made it busy uses its frames.
//! 7. A frame is overwritten whole before it is mapped for another chunk.
//! 8. An extent keeps its backing on a GPU, resident or in place, while any loan relies on it.
//!
//! # Lock order
//!
//! Under an engine's lock, code takes only a pool's free list or a policy's mailbox, one at a time.
//! No system call, driver call, copy or policy runs under it. A pause may be taken before the locks
//! of a GPU's pins, and no lock is held while taking the engine's, except a checked GPU's extents,
//! the lock of plain memory, and a stream's queue in [`Engine::lend_if_ready`].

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
mod frame;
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
pub use engine::plain;
pub use engine::{Allocation, Borrower, Engine, Hold, Loan, Piece, Placement, Prefetch, Run};
pub use error::{Error, ErrorKind, Result};
pub use journal::Counters;
pub use pages::{Faults, Mover};
pub use shared_range::SharedRange;
pub use size::{Bytes, GIB, KIB, MIB, TIB, parse_size};
pub use space::{DEFAULT_BASE, DEFAULT_SPAN, is_in_space, is_managed_or_free};
pub use sys::descriptor::Kept;
pub use sys::freeze::holding_writers;
pub use sys::process::warn;
pub use sys::segv::reclaim as reclaim_signal;
pub use sys::spawn::spawn;
pub use sys::thread::{ThreadId, forked};
pub use sys::uffd::open_userfaultfd;

/// The CUDA driver, for `uvm-runtime`'s launches.
pub mod cuda {
    pub use crate::device::cuda::driver::{
        Context, Marker, Pause, Running, Stream, check, driver_version,
    };
    pub use crate::device::cuda::sys;
}
