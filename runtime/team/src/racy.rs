//! Loads, stores and copies of memory that others may be using meanwhile.
//!
//! A word, which is 1, 2, 4 or 8 bytes at a multiple of that size, takes one atomic access. Anything
//! else goes through `memmove`, which may store a byte twice. Loads acquire, and stores release.

use std::ffi::c_void;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, fence};

use bytemuck::{Pod, cast};

/// # Safety
///
/// `from` is readable. It need not be aligned.
pub(crate) unsafe fn load<T: Pod>(from: *const T) -> T {
    // SAFETY: a word is aligned for its atomic, and a relaxed load works on read-only memory too.
    let value = unsafe {
        match word_size(from) {
            Some(1) => cast((*from.cast::<AtomicU8>()).load(Relaxed)),
            Some(2) => cast((*from.cast::<AtomicU16>()).load(Relaxed)),
            Some(4) => cast((*from.cast::<AtomicU32>()).load(Relaxed)),
            Some(8) => cast((*from.cast::<AtomicU64>()).load(Relaxed)),
            _ => {
                let mut value = T::zeroed();
                copy_bytes((&raw mut value).cast(), from.cast(), size_of::<T>());
                value
            }
        }
    };
    fence(Acquire);
    value
}

/// # Safety
///
/// `to` is writable. It need not be aligned.
pub(crate) unsafe fn store<T: Pod>(to: *mut T, value: T) {
    // SAFETY: a word is aligned for its atomic.
    unsafe {
        match word_size(to) {
            Some(1) => (*to.cast::<AtomicU8>()).store(cast(value), Release),
            Some(2) => (*to.cast::<AtomicU16>()).store(cast(value), Release),
            Some(4) => (*to.cast::<AtomicU32>()).store(cast(value), Release),
            Some(8) => (*to.cast::<AtomicU64>()).store(cast(value), Release),
            _ => copy_bytes(to.cast(), (&raw const value).cast(), size_of::<T>()),
        }
    }
}

/// # Safety
///
/// `len` bytes are readable at `from` and writable at `to`. They may overlap.
#[inline(always)]
pub(crate) unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: passed on to the caller.
    unsafe {
        match len {
            0 => {}
            1 => store(to, load(from)),
            2 => store::<u16>(to.cast(), load(from.cast())),
            4 => store::<u32>(to.cast(), load(from.cast())),
            8 => store::<u64>(to.cast(), load(from.cast())),
            _ => copy_bytes(to, from, len),
        }
    }
}

fn word_size<T>(start: *const T) -> Option<usize> {
    start.addr().is_multiple_of(size_of::<T>()).then_some(size_of::<T>())
}

/// # Safety
///
/// As [`copy`].
unsafe fn copy_bytes(to: *mut u8, from: *const u8, len: usize) {
    type Copy = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    fence(Release);
    // SAFETY: both are valid for that many bytes. Others may use them meanwhile, so the call is
    // hidden from the compiler: it then stands for atomic accesses to each byte.
    unsafe { std::ptr::read_volatile(&(libc::memmove as Copy))(to.cast(), from.cast(), len) };
    fence(Acquire);
}
