//! The replacement for `dlsym`.
//!
//! `RTLD_NEXT` and `RTLD_DEFAULT` depend on who asks, which the real `dlsym` learns from its return
//! address. So the replacement only chooses a function and jumps to it, and leaves no frame.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};

use crate::calls::{HOOKS, lookup};
use crate::loader::{Dlsym, is_ours, real};

#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!(
        "mov rdx, [rsp]",
        "push rdi",
        "push rsi",
        "push rdx",
        "call {choose}",
        "pop rdx",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        choose = sym choose,
    )
}

#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!(
        "stp x29, x30, [sp, #-32]!",
        "stp x0, x1, [sp, #16]",
        "mov x2, x30",
        "bl {choose}",
        "mov x16, x0",
        "ldp x0, x1, [sp, #16]",
        "ldp x29, x30, [sp], #32",
        "br x16",
        choose = sym choose,
    )
}

/// The function that answers a `dlsym` of `caller`.
unsafe extern "C" fn choose(
    handle: *mut c_void,
    name: *const c_char,
    caller: *mut c_void,
) -> Dlsym {
    // A search of the whole process finds this library's exports by itself.
    let is_library = handle != libc::RTLD_DEFAULT && handle != libc::RTLD_NEXT;
    // SAFETY: the caller passes a C string.
    let is_cuda =
        || !name.is_null() && unsafe { CStr::from_ptr(name) }.to_bytes().starts_with(b"cu");
    // This library's own runtime needs the real driver.
    if is_library && is_cuda() && !is_ours(caller) { replaced } else { real() }
}

unsafe extern "C" fn replaced(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: these are the arguments of a `dlsym`.
    let (found, name) = unsafe { (real()(handle, name), CStr::from_ptr(name)) };
    if found.is_null() { found } else { lookup::by_symbol(HOOKS, name).unwrap_or(found) }
}
