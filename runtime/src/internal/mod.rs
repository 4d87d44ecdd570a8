//! What the bindings and the `uvm` command need beyond the stable interface. It may change in any
//! release.
//!
//! They do not depend on the engine's crate, so they know it only through this list and the hidden
//! modules `trace` and `team::job`.

pub mod exec;
mod tally;

use std::time::Duration;

use uvm::Borrower;
pub use uvm::{
    Bytes, Faults, copy, cuda, fail, gang, machine, open_userfaultfd, reclaim_signal, spawn, trace,
    warn,
};

use crate::cuda::Reach;
pub use crate::cuda::foreign::{is_capturing, launch_on, order_streams};
pub use crate::runtime::check_not_freed;
use crate::{Access, Builder, Device, DeviceKind, Event, Loan, Region, Result, Runtime};

/// Fails in a forked child, which has neither the managed memory nor the threads that serve it.
pub fn check_process() -> Result<()> {
    uvm::Engine::check_process()
}

/// Fails inside a kernel, where the call `name` may not block.
pub fn may_block(name: &str) -> Result<()> {
    crate::worker::refuse_inside(name)
}

/// Sleeps until `event` has ended, for `timeout` at most, and says whether it has.
pub fn ends_within(event: &Event, timeout: Duration) -> bool {
    event.ends_within(timeout)
}

/// Tells a trace what `runtime` is used for, so that a report can give advice that applies.
pub fn declare(runtime: &Runtime, purpose: trace::record::Purpose) {
    runtime.shared.engine.tracer().record(|| trace::record::Event::Purpose { purpose });
}

/// How the process hears of touches.
pub fn faults(runtime: &Runtime) -> Faults {
    runtime.shared.engine.faults()
}

/// As [`uvm::Engine::resize`]. [`Device::capacity`] does not change.
pub fn resize(device: &Device, bytes: usize) -> Result<bool> {
    device.runtime().shared.engine.resize(device.index(), bytes)
}

/// Lends `ranges` to work that this thread is about to queue, and that reads only a little of them.
/// What is not on `device` already is reached in place.
pub fn lend_to_lookup(device: &Device, ranges: &[(Region, Access)]) -> Result<Loan> {
    device.lend_to(Borrower::Lookup, device.pieces(ranges)?)
}

/// Waits for all the work that is queued on the GPU whose kernels can use the memory at `address`.
pub fn wait_for_gpu_at(runtime: &Runtime, address: usize) -> Result<()> {
    let gpu = match runtime.addresses().contains(&address) {
        true => runtime.devices().find_map(|device| device.info().context),
        false => Reach::of(address..address.saturating_add(1))?.gpu(),
    };
    gpu.map_or(Ok(()), |gpu| gpu.synchronize("earlier work on the GPU"))
}

/// Starts to build a runtime with one device of `kind` that holds `capacity` bytes.
pub fn builder(kind: DeviceKind, capacity: usize) -> Builder {
    match kind {
        DeviceKind::Cuda => Runtime::builder().cuda_device(capacity),
        _ => Runtime::builder().thread_device(capacity),
    }
}
