//! Memory by handle: buffers with OpenCL's flags, and arenas.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use uvm_runtime::internal::fail;
use uvm_runtime::{Arena, BufferFlags, RawBuffer, Region};

use crate::argument::{self, Output};
use crate::handle::{Object, get, take};
use crate::memory::{UVM_ACCESS_WRITE, uvm_range_t};
use crate::runtime::uvm_runtime_t;
use crate::status::{call, call_traced, uvm_status_t};

/// Managed or force-host memory, or a part of some.
pub type uvm_buffer_t = *mut RawBuffer;

impl Object for RawBuffer {
    const NAME: &str = "uvm_buffer_t";
}

/// Packs small values into shared chunks, and frees them all together.
pub type uvm_arena_t = *mut Arena;

impl Object for Arena {
    const NAME: &str = "uvm_arena_t";
}

/// The buffer is the caller's own memory, uncopied. Such memory is always force-host.
pub const UVM_BUFFER_USE_HOST_POINTER: u64 = 1 << 3;
/// The buffer starts as a copy of the caller's memory.
pub const UVM_BUFFER_COPY_HOST_POINTER: u64 = 1 << 5;
/// The buffer stays on the host for life. Kernels reach it there, and system calls on it work.
pub const UVM_BUFFER_FORCE_HOST: u64 = 1 << 20;

/// Makes a buffer from UVM_BUFFER flags. With none it is managed memory that reads as zero.
///
/// `host` points to `bytes` bytes if there is a host-pointer flag, and is NULL otherwise. If it is
/// to be used, it and `bytes` are multiples of the devices' largest cache line, and the memory must
/// outlive the buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_buffer_create(
    runtime: uvm_runtime_t,
    flags: u64,
    bytes: usize,
    host: *mut c_void,
    buffer: *mut uvm_buffer_t,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let buffer = unsafe { Output::new("buffer", buffer) };
    let make = || {
        let runtime = get(runtime)?;
        // SAFETY: rules 2 and 3.
        unsafe { runtime.create_buffer(BufferFlags::from_bits(flags), bytes, host.cast()) }
    };
    call_traced(|| buffer.create(make))
}

/// Makes a buffer of the `bytes` bytes of `parent` from `origin` on. It shares their memory and
/// placement, so `flags` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_sub_buffer_create(
    parent: uvm_buffer_t,
    flags: u64,
    origin: usize,
    bytes: usize,
    buffer: *mut uvm_buffer_t,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let buffer = unsafe { Output::new("buffer", buffer) };
    call(|| buffer.create(|| get(parent)?.sub_buffer(BufferFlags::from_bits(flags), origin, bytes)))
}

/// Gets the address of the buffer's first byte, which is the same on the host and on every device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_buffer_pointer(
    buffer: uvm_buffer_t,
    start: *mut *mut c_void,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let start = unsafe { Output::new("start", start) };
    call(|| start.address(|| Ok(get(buffer)?.as_ptr())))
}

/// Gets the buffer's size in bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_buffer_bytes(buffer: uvm_buffer_t, bytes: *mut usize) -> uvm_status_t {
    // SAFETY: rule 1.
    let bytes = unsafe { Output::new("bytes", bytes) };
    call(|| bytes.set(get(buffer)?.size()))
}

/// Gives up the handle. The last buffer to share some memory frees it, as uvm_free does.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_buffer_destroy(buffer: uvm_buffer_t) -> uvm_status_t {
    call(|| take(buffer).map(|buffer| Arc::into_inner(buffer).map_or((), RawBuffer::release)))
}

/// Makes an arena in managed memory if `flags` is 0, or in force-host memory if it is
/// UVM_BUFFER_FORCE_HOST.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_arena_create(
    runtime: uvm_runtime_t,
    flags: u64,
    arena: *mut uvm_arena_t,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let arena = unsafe { Output::new("arena", arena) };
    let make = || match flags {
        0 => Ok(get(runtime)?.arena()),
        UVM_BUFFER_FORCE_HOST => Ok(get(runtime)?.host_arena()),
        _ => fail!(InvalidValue, "an arena's flags are 0 or UVM_BUFFER_FORCE_HOST, not {flags:#x}"),
    };
    call(|| arena.create(make))
}

/// Allocates `bytes` bytes that are zero, at a multiple of `align`, a power of two up to 2 MiB.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_arena_alloc(
    arena: uvm_arena_t,
    bytes: usize,
    align: usize,
    start: *mut *mut c_void,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let start = unsafe { Output::new("start", start) };
    call_traced(|| start.address(|| Ok(get(arena)?.alloc_raw(bytes, align)?.as_ptr())))
}

/// Lists the memory that the arena has taken so far, with UVM_ACCESS_WRITE, for a launch, a loan or
/// a prefetch. `ranges` has room for `capacity`, which must be enough. To get only their `count`,
/// pass NULL and 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_arena_ranges(
    arena: uvm_arena_t,
    ranges: *mut uvm_range_t,
    capacity: usize,
    count: *mut usize,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let count = unsafe { Output::new("count", count) };
    let written = |region: Region| uvm_range_t {
        start: ptr::with_exposed_provenance(region.address()),
        bytes: region.bytes(),
        access: UVM_ACCESS_WRITE,
    };
    call(|| {
        let taken = get(arena)?.regions().into_iter().map(written);
        // SAFETY: rule 1.
        unsafe { argument::fill("ranges", ranges, capacity, count, taken) }
    })
}

/// Frees the arena and all that is in it, as uvm_free does.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_arena_destroy(arena: uvm_arena_t) -> uvm_status_t {
    call(|| take(arena).map(|arena| Arc::into_inner(arena).map_or((), Arena::release)))
}
