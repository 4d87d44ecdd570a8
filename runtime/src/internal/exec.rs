//! What `uvm exec` and the library that it preloads share, and what that library needs of a runtime.

use std::sync::Arc;

use uvm::trace::Request;
use uvm::trace::record::Purpose;
use uvm::{Borrower, ThreadId};
pub use uvm::{forked, parse_switch, plain, setting};

pub use super::tally::Tally;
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
    device.lend_to(Borrower::WorkOf(ThreadId::current()), pieces)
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
