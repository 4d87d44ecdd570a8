//! What `uvm exec` and the library that it preloads share, and what that library needs of a runtime.

#![allow(unsafe_code)]

use std::fmt;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use uvm::trace::Request;
use uvm::trace::record::Purpose;
use uvm::{Borrower, Bytes, ThreadId};
pub use uvm::{forked, parse_switch, plain, setting};

use crate::cuda::Reach;
pub use crate::cuda::copier::Operation;
use crate::cuda::copier::paced_copy;
pub use crate::heap::blocks::{Blocks, LARGEST as LARGEST_BLOCK};
use crate::{Access, CudaDevice, Device, Launch, Loan, Region, Result, Runtime, TIB};

/// The variable that has the value of `--device-memory`.
pub const DEVICE_MEMORY: &str = "UVM_EXEC_DEVICE_MEMORY";
/// The variable that has the value of `--host-memory`.
pub const HOST_MEMORY: &str = "UVM_EXEC_HOST_MEMORY";
/// The switch that keeps plain memory where it was allocated, when it is off.
pub const MOVES: &str = "UVM_EXEC_MOVES";
/// The variable that has the path of the [`Tally`].
pub const TALLY: &str = "UVM_EXEC_TALLY";

/// Where managed memory lies. It is clear of a runtime that the program may build itself.
pub const ADDRESSES: std::ops::Range<usize> = 48 * TIB..51 * TIB;

/// Builds the runtime that serves a program.
pub fn build(device: CudaDevice) -> Result<Runtime> {
    let mut builder = Runtime::builder().device(device).addresses(ADDRESSES.start, ADDRESSES.len());
    builder.0.guest = true;
    builder.build().inspect(|runtime| super::declare(runtime, Purpose::Exec))
}

/// Serves plain memory from the capacity of `runtime`.
pub fn plain(runtime: &Runtime, host_limit: usize, margin: usize) -> Result<plain::Plain> {
    plain::Plain::new(Arc::clone(&runtime.shared.engine), host_limit, margin, paced_copy)
}

/// Lends `ranges`, or else everything, to work that this thread is about to queue. Unlike
/// [`Device::lend`], it follows advice and waits for no room.
pub fn lend_to_work(device: &Device, ranges: Option<&[(Region, Access)]>) -> Result<Loan> {
    let pieces = ranges.map_or_else(|| Ok(device.everything()), |ranges| device.pieces(ranges))?;
    let (engine, borrower) =
        (&device.runtime().shared.engine, Borrower::WorkOf(ThreadId::current()));
    Ok(Loan { loan: engine.lend(device.index(), pieces, borrower)?, device: device.clone() })
}

/// Whether the kernels of `device` can reach `region`, which is not empty and not managed.
pub fn reaches(device: &Device, region: Region) -> Result<bool> {
    Ok(Reach::of(region.addresses())?.gpu().map(|gpu| gpu.ordinal()) == device.ordinal())
}

/// Records the launch of the kernel `name`, if there is a trace.
pub fn trace_launch(device: &Device, name: impl FnOnce() -> String) -> Option<Request> {
    let mut launch = uvm::trace::is_enabled().then(|| Launch::named(name()))?;
    launch.note_caller(device);
    launch.begin(device)
}

/// What overflowing has cost, in all the processes of one `uvm exec`. It lives in a file that they
/// map, so it is complete however they end.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Tally {
    /// The most bytes that any process had beyond the GPU's share.
    peak: AtomicU64,
    /// Bytes and nanoseconds.
    moved: [AtomicU64; 2],
    in_place: [AtomicU64; 2],
}

impl Tally {
    /// The tally in `file`, which is empty or has been one before. It stays mapped for good.
    pub fn in_file(file: &File) -> io::Result<&'static Self> {
        file.set_len(size_of::<Self>() as u64)?;
        let mapping = Box::leak(Box::new(memmap2::MmapRaw::map_raw(file)?));
        // SAFETY: the mapping is aligned and long enough, and any bytes are a set of atomics.
        Ok(unsafe { &*mapping.as_ptr().cast() })
    }

    /// Notes that `bytes` do not fit now.
    pub fn overflowing(&self, bytes: usize) {
        self.peak.fetch_max(bytes as u64, Ordering::Relaxed);
    }

    /// Notes that `bytes` have crossed the link to change sides.
    pub fn moved(&self, bytes: usize, took: Duration) {
        add(&self.moved, bytes, took);
    }

    /// Notes that a kernel reaches `bytes` on the host.
    pub fn in_place(&self, bytes: usize, took: Duration) {
        add(&self.in_place, bytes, took);
    }

    /// Whether anything did not fit.
    pub fn has_overflowed(&self) -> bool {
        self.peak.load(Ordering::Relaxed) > 0
    }
}

fn add([total, time]: &[AtomicU64; 2], bytes: usize, took: Duration) {
    total.fetch_add(bytes as u64, Ordering::Relaxed);
    time.fetch_add(took.as_nanos() as u64, Ordering::Relaxed);
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = |count: &AtomicU64| Bytes(count.load(Ordering::Relaxed) as usize);
        let seconds = |nanos: &AtomicU64| nanos.load(Ordering::Relaxed) as f64 / 1e9;
        write!(
            f,
            "up to {} did not fit on the GPU. Moving {} took {:.2} s, and kernels spent about {:.2} s \
             reaching {} on the host",
            bytes(&self.peak),
            bytes(&self.moved[0]),
            seconds(&self.moved[1]),
            seconds(&self.in_place[1]),
            bytes(&self.in_place[0]),
        )
    }
}
