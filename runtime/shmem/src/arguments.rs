//! Checking the numbers and pointers that a C program passes.

use std::ffi::c_int;

use bytemuck::Pod;
use uvm_runtime::internal::fail;
use uvm_runtime::{Error, ErrorKind, Result};
use uvm_team::Slot;
use uvm_team::raw::Blocks;

/// A rank, a size or a count that C gave as an `int`.
#[inline]
pub(crate) fn natural(name: &str, value: c_int) -> Result<usize> {
    usize::try_from(value).map_err(|_| negative(name, value))
}

#[cold]
fn negative(name: &str, value: c_int) -> Error {
    ErrorKind::InvalidValue.error(format_args!("{name} cannot be negative, and is {value}"))
}

/// The error for the null argument `name`.
#[cold]
pub(crate) fn null(name: &str) -> Error {
    ErrorKind::InvalidValue.error(format_args!("{name} is NULL"))
}

/// The `len` elements at `start`, which is the argument `name`.
#[inline(always)]
pub(crate) fn dense<T>(name: &str, start: *const T, len: usize) -> Result<Blocks> {
    if start.is_null() && len > 0 {
        return Err(null(name));
    }
    Blocks::new(start, len, 0, 1)
}

/// `count` blocks of `len` elements, which begin `stride` elements apart.
pub(crate) fn strided<T>(
    name: &str,
    start: *const T,
    stride: isize,
    [len, count]: [usize; 2],
) -> Result<Blocks> {
    dense(name, start, len.min(count))?;
    match usize::try_from(stride) {
        Ok(stride) if stride >= len || count <= 1 => Blocks::new(start, len, stride, count),
        _ => fail!(InvalidValue, "the stride of {name} must be at least {len}, and is {stride}"),
    }
}

/// The `len` elements at `start`, which is the argument `name`, for atomic access.
///
/// # Safety
///
/// The crate's contract holds for `'a`.
#[inline(always)]
pub(crate) unsafe fn slots<'a, T: Pod>(
    name: &str,
    start: *const T,
    len: usize,
) -> Result<&'a [Slot<T>]> {
    dense(name, start, len)?;
    if len == 0 {
        return Ok(&[]);
    }
    if !start.is_aligned() {
        fail!(InvalidValue, "{name} is {start:p}, which is not a multiple of {}", align_of::<T>());
    }
    // SAFETY: the pointer is aligned and, as the caller promised, valid. A slot has a `T`'s layout.
    Ok(unsafe { std::slice::from_raw_parts(start.cast(), len) })
}
