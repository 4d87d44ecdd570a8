//! Unified virtual memory in user space: one pointer for the host and its devices.
//!
//! Managed memory migrates in 2 MiB chunks to whichever side touches it, and may be larger than any
//! device. It needs no kernel module and no root.
//!
//! ```
//! use uvm_runtime::{MIB, Runtime};
//!
//! let rt = Runtime::builder().thread_device(8 * MIB).build()?;
//! let x = rt.alloc_with(1 << 22, |i| (i % 3) as f32)?; // 16 MiB: twice the device
//! let mut y = rt.zeroed::<f32>(x.len())?;
//!
//! rt.stream(0)?.scope(|s| {
//!     let mut y = s.lend(&mut y);
//!     s.launch(y.tiles(4096), |group, tile| {
//!         for (out, v) in tile.iter_mut().zip(&x[group.index() * 4096..]) {
//!             *out = v * v;
//!         }
//!     });
//! })?;
//!
//! assert_eq!(y[5], 4.0);
//! assert!(rt.counters().evictions > 0);
//! # Ok::<(), uvm_runtime::Error>(())
//! ```
//!
//! # Where to start
//!
//! | To | Use |
//! |---|---|
//! | choose devices and policies | [`Builder`] |
//! | allocate | [`Runtime::zeroed`], [`Runtime::host_buffer`], [`Runtime::arena`], [`Runtime::malloc`] |
//! | run kernels | [`Stream::scope`], [`Scope::launch`] |
//! | move data ahead of time | [`Stream::prefetch`], [`Batch`], [`Runtime::advise`] |
//! | copy and fill any kind of memory | [`Scope::copy`], [`Stream::copy`] |
//! | pass managed memory to a system call | [`Managed::hold`], [`Managed::read_at`] |
//! | see what happened | [`Runtime::counters`], [`Runtime::query`], [`Builder::trace`] |
//! | use a GPU, or several processes | [`cuda`], [`team`] |
//!
//! What is documented here keeps working in later releases. Hidden items serve the C and Python
//! bindings, and may change.

mod batch;
mod buffer;
mod builder;
pub mod cuda;
mod device;
mod heap;
#[doc(hidden)]
pub mod internal;
mod kernel;
mod region;
mod registry;
mod runtime;
mod stream;
pub mod team;
#[doc(hidden)]
pub mod trace;
mod transfer;
mod worker;

pub use batch::{Batch, RawLocation};
pub use buffer::{Arena, BufferFlags, Held, Hold, HostBuffer, Managed, RawBuffer, hold_in_pieces};
pub use builder::Builder;
pub use bytemuck;
pub use device::{Device, Loan};
pub use kernel::{
    Args, Atomics, Grid, Group, Launch, Lent, Readable, Reads, Scope, Termination, Tiles,
};
pub use region::Region;
pub use runtime::Runtime;
pub use stream::{Event, Reason, Status, Stream};
#[doc(hidden)]
pub use uvm::parse_size;
pub use uvm::{
    Access, Advice, AtomicElement, CHUNK_SIZE, Counters, CudaDevice, DEFAULT_BASE, DEFAULT_SPAN,
    DeviceConfig, DeviceKind, Element, Error, ErrorKind, Eviction, GIB, KIB, Location, MIB, Mover,
    RangeInfo, Residency, Result, TIB, ThreadDevice,
};

/// Custom eviction and read-ahead. See [`Builder::eviction_policy`].
pub mod policy {
    pub use uvm::policy::{EvictionPolicy, Miss, ReadAheadPolicy};
    pub use uvm::{Chunk, Span};
}
