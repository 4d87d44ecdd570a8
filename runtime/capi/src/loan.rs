//! Keeping memory in one place: holds on the host, and loans to a device.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use uvm_runtime::{DeviceKind, Hold, Loan};

use crate::argument::{Output, range};
use crate::event::uvm_event_t;
use crate::handle::{Object, get, take};
use crate::memory::{self, uvm_range_t};
use crate::runtime::{find_device, uvm_runtime_t};
use crate::status::{call, call_named, call_traced, uvm_status_t};
use crate::stream::uvm_stream_t;

/// Keeps a range mapped on the host, writable and as the only copy.
pub type uvm_hold_t = *mut Hold;

impl Object for Hold {
    const NAME: &str = "uvm_hold_t";
}

/// Keeps ranges on a device, for work that uvm does not launch itself.
pub type uvm_loan_t = *mut Lent;

/// A loan, and the kind of device that it was made to.
///
/// cbindgen:ignore
#[derive(Debug)]
pub struct Lent(Loan, DeviceKind);

impl Object for Lent {
    const NAME: &str = "uvm_loan_t";
}

/// Brings the range to the host and keeps it there, so that system calls can use it. Prefetches
/// skip it, devices reach it in place, and a discard is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_hold(
    runtime: uvm_runtime_t,
    start: *const c_void,
    bytes: usize,
    hold: *mut uvm_hold_t,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let hold = unsafe { Output::new("hold", hold) };
    call_traced(|| hold.create(|| get(runtime)?.hold(range(start, bytes)?)))
}

/// Ends the hold.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_hold_end(hold: uvm_hold_t) -> uvm_status_t {
    call(|| take(hold).map(drop))
}

/// Gives up the handle, and ends the hold when everything queued on `stream` so far has ended, well
/// or not.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_hold_end_after(hold: uvm_hold_t, stream: uvm_stream_t) -> uvm_status_t {
    call(|| {
        get(stream)?.release(take(hold)?);
        Ok(())
    })
}

/// Lets the caller's own `<<<>>>` kernels and CUDA libraries use `count` ranges on the device. If
/// they fit in its pool they are resident when this returns. Otherwise a part is, and a GPU reaches
/// the rest in place, where cudaMemcpy and cudaMemset may fail: use uvm_copy and uvm_fill.
///
/// While a range is lent to a GPU, a touch from the host waits for the loan to end. If the thread
/// that has yet to end it touches the range, the process aborts with a message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_lend(
    runtime: uvm_runtime_t,
    device: c_int,
    ranges: *const uvm_range_t,
    count: usize,
    loan: *mut uvm_loan_t,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let loan = unsafe { Output::new("loan", loan) };
    let lend = || {
        // SAFETY: rule 2.
        let ranges = unsafe { memory::ranges(ranges, count) }?;
        let device = find_device(runtime, device)?;
        Ok(Lent(device.lend(&ranges)?, device.kind()))
    };
    call_named(|| loan.create(lend))
}

/// As uvm_lend, for all that the runtime has allocated so far. The work may then follow any pointer
/// that is stored there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_lend_all(
    runtime: uvm_runtime_t,
    device: c_int,
    loan: *mut uvm_loan_t,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let loan = unsafe { Output::new("loan", loan) };
    let lend = || {
        let device = find_device(runtime, device)?;
        Ok(Lent(device.lend_all()?, device.kind()))
    };
    call_named(|| loan.create(lend))
}

/// Ends the loan at once. The work that uses it must have finished.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_loan_end(loan: uvm_loan_t) -> uvm_status_t {
    call(|| take(loan).map(drop))
}

/// Gives up the handle, and ends the loan once the work queued so far on `cuda_stream` is done.
/// That is a cudaStream_t of the GPU's primary context, or NULL for the default stream. From now on
/// this thread may touch the ranges too, and will wait.
///
/// Unless it is NULL, `event` ends with the loan, and fails if that work does. On a GPU that has
/// failed, this fails and the loan ends at once. On a thread device it ends at once, and
/// `cuda_stream` is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_loan_end_after(
    loan: uvm_loan_t,
    cuda_stream: *mut c_void,
    event: *mut uvm_event_t,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let event = unsafe { Output::new("event", event) };
    let end = || match Arc::into_inner(take(loan)?).expect("no call shares a loan") {
        // SAFETY: rule 3.
        Lent(loan, DeviceKind::Cuda) => unsafe { loan.end_after(cuda_stream) },
        Lent(loan, _) => Ok(loan.end_after_all()),
    };
    call(|| {
        let ended = end();
        // Only now may this thread touch what it lent, where `event` may lie.
        event.create_if_wanted(|| ended)
    })
}
