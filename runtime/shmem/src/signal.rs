//! Puts that end with an atomic update.

use std::ffi::c_int;

use uvm_runtime::Result;
use uvm_runtime::internal::fail;
use uvm_team::{Context, Update};

use crate::atomic;
use crate::rma::{Shape, put};

const SIGNAL_SET: c_int = 0;
const SIGNAL_ADD: c_int = 1;

/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn put_signal<T>(
    context: Context,
    dest: *mut T,
    source: *const T,
    len: usize,
    (signal, value, op): (*mut u64, u64, c_int),
    pe: c_int,
) -> Result<()> {
    let update = match op {
        SIGNAL_SET => Update::Set(value),
        SIGNAL_ADD => Update::Add(value),
        _ => fail!(InvalidValue, "put_signal: sig_op is {op}, and not a SHMEM_SIGNAL constant"),
    };
    // SAFETY: passed on to the caller.
    unsafe {
        put(context, dest, source, Shape::Dense(len), pe)?;
        // An update follows the earlier puts to its PE.
        atomic::update(context, signal, update, pe).map_err(|error| error.context("put_signal"))
    }
}
