//! Atomic operations on another PE's memory.

use std::ffi::{c_int, c_long};

use bytemuck::Pod;
use uvm_runtime::{AtomicElement, Result};
use uvm_team::{Context, Slot, Update};

use crate::arguments::{natural, null, slots};
use crate::outcome::or_abort;
use crate::rma;

/// A number that atomic operations handle as an integer of its size.
pub(crate) trait Word: Pod {
    type Bits: AtomicElement + Pod;

    fn bits(self) -> Self::Bits {
        bytemuck::cast(self)
    }
}

macro_rules! words {
    ($($word:ty => $bits:ty),*) => {$(impl Word for $word { type Bits = $bits; })*};
}

words!(i32 => i32, i64 => i64, u32 => u32, u64 => u64, f32 => u32, f64 => u64);

/// # Safety
///
/// The crate's contract holds for `'a`.
#[inline(always)]
unsafe fn target<'a, T: Word>(word: *const T, pe: c_int) -> Result<(&'a Slot<T::Bits>, usize)> {
    // SAFETY: passed on to the caller.
    let slots = unsafe { slots("the target of an atomic", word.cast(), 1) }?;
    Ok((&slots[0], natural("the pe of an atomic", pe)?))
}

/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn fetch<T: Word>(context: Context, source: *const T, pe: c_int) -> Result<T> {
    // SAFETY: passed on to the caller.
    unsafe {
        target(source, pe)?;
        // A get of an aligned word is one atomic load.
        rma::get_one(context, source, pe)
    }
}

/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn update<T: Word>(
    context: Context,
    dest: *mut T,
    update: Update<T::Bits>,
    pe: c_int,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    let (dest, pe) = unsafe { target(dest, pe) }?;
    context.update(dest, update, pe)
}

/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn fetch_update<T: Word>(
    context: Context,
    dest: *mut T,
    update: Update<T::Bits>,
    pe: c_int,
) -> Result<T> {
    // SAFETY: passed on to the caller.
    let (dest, pe) = unsafe { target(dest, pe) }?;
    context.fetch_update(dest, update, pe).map(bytemuck::cast)
}

/// Stores what a non-blocking routine has `fetched`.
///
/// # Safety
///
/// The crate's contract.
pub(crate) unsafe fn deliver<T>(fetch: *mut T, fetched: Result<T>) -> Result<()> {
    if fetch.is_null() {
        return Err(null("atomic: fetch"));
    }
    // SAFETY: passed on to the caller.
    fetched.map(|value| unsafe { fetch.write_unaligned(value) })
}

export! {
    ["shmem_signal_set"] (signal: *mut u64, value: u64, pe: c_int) {
        // SAFETY: the crate's contract.
        or_abort(unsafe { update(Context::DEFAULT, signal, Update::Set(value), pe) });
    }

    ["shmem_ctx_signal_set"] (context: Context, signal: *mut u64, value: u64, pe: c_int) {
        // SAFETY: the crate's contract.
        or_abort(unsafe { update(context, signal, Update::Set(value), pe) });
    }

    ["shmem_signal_add"] (signal: *mut u64, value: u64, pe: c_int) {
        // SAFETY: the crate's contract.
        or_abort(unsafe { update(Context::DEFAULT, signal, Update::Add(value), pe) });
    }

    ["shmem_ctx_signal_add"] (context: Context, signal: *mut u64, value: u64, pe: c_int) {
        // SAFETY: the crate's contract.
        or_abort(unsafe { update(context, signal, Update::Add(value), pe) });
    }

    ["shmem_swap"] (dest: *mut c_long, value: c_long, pe: c_int) -> c_long {
        // SAFETY: the crate's contract.
        or_abort(unsafe { fetch_update(Context::DEFAULT, dest, Update::Set(value), pe) })
    }
}
