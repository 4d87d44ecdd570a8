//! Puts and gets, and putting them in order.
//!
//! A put has left its source, and a get has filled its destination, when it returns. So the
//! non-blocking forms are the same routines.

use std::ffi::c_int;

use bytemuck::Pod;
use uvm_runtime::Result;
use uvm_team::Context;
use uvm_team::raw::{self, Blocks};

use crate::arguments::{dense, natural, strided};
use crate::outcome::or_abort;

/// Which elements a copy takes, and where it puts them.
#[derive(Clone, Copy)]
pub(crate) enum Shape {
    /// This many, without gaps.
    Dense(usize),
    /// The strides of the destination and the source, the elements in a block, and the blocks.
    Strided([isize; 2], usize, usize),
}

impl Shape {
    /// The destination and the source.
    #[inline(always)]
    fn sides<T>(self, dest: *mut T, source: *const T) -> Result<(Blocks, Blocks)> {
        Ok(match self {
            Self::Dense(len) => (dense("dest", dest, len)?, dense("source", source, len)?),
            Self::Strided([to, from], len, count) => (
                strided("dest", dest, to, [len, count])?,
                strided("source", source, from, [len, count])?,
            ),
        })
    }
}

/// A put or a get. It is inlined, so that one of a single element knows its size.
///
/// # Safety
///
/// The crate's contract.
#[inline(always)]
unsafe fn copy<T>(
    (is_put, context): (bool, Context),
    dest: *mut T,
    source: *const T,
    shape: Shape,
    pe: c_int,
) -> Result<()> {
    let ((dest, source), pe) = (shape.sides(dest, source)?, natural("pe", pe)?);
    // SAFETY: both sides have one shape, and the caller answers for the one that is this PE's.
    unsafe {
        if is_put {
            raw::put(context, dest, source, pe)
        } else {
            raw::get(context, dest, source, pe)
        }
    }
}

/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn put<T>(
    context: Context,
    dest: *mut T,
    source: *const T,
    shape: Shape,
    pe: c_int,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe { copy((true, context), dest, source, shape, pe) }.map_err(|error| error.context("put"))
}

/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn get<T>(
    context: Context,
    dest: *mut T,
    source: *const T,
    shape: Shape,
    pe: c_int,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe { copy((false, context), dest, source, shape, pe) }.map_err(|error| error.context("get"))
}

/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn put_one<T>(context: Context, dest: *mut T, value: T, pe: c_int) -> Result<()> {
    // SAFETY: the source is `value`, and the caller answers for the rest.
    let outcome = unsafe { copy((true, context), dest, &value, Shape::Dense(1), pe) };
    outcome.map_err(|error| error.context("put"))
}

/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn get_one<T: Pod>(context: Context, source: *const T, pe: c_int) -> Result<T> {
    let mut value = T::zeroed();
    // SAFETY: the destination is `value`, and the caller answers for the rest.
    let outcome = unsafe { copy((false, context), &mut value, source, Shape::Dense(1), pe) };
    outcome.map(|()| value).map_err(|error| error.context("get"))
}

fn quiet(context: Context) {
    if context != Context::INVALID {
        or_abort(context.quiet());
    }
}

export! {
    ["shmem_quiet", "shmem_fence", "rocshmem_quiet"] () {
        quiet(Context::DEFAULT);
    }

    ["shmem_ctx_quiet", "shmem_ctx_fence"] (context: Context) {
        quiet(context);
    }

    ["shmem_pe_quiet"] (_pes: *const c_int, _count: usize) {
        quiet(Context::DEFAULT);
    }

    ["shmem_ctx_pe_quiet"] (context: Context, _pes: *const c_int, _count: usize) {
        quiet(context);
    }

    // These take hints that nothing here can use, or manage caches that are coherent anyway. A C
    // function may ignore its arguments.
    [
        "shmem_ctx_session_start", "shmem_ctx_session_stop", "shmem_pcontrol",
        "shmem_set_cache_inv", "shmem_set_cache_line_inv", "shmem_clear_cache_inv",
        "shmem_clear_cache_line_inv", "shmem_udcflush", "shmem_udcflush_line"
    ] () {}
}
