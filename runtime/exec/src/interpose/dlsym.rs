//! The replacement for `dlsym`.
//!
//! `RTLD_NEXT` and `RTLD_DEFAULT` depend on who asks, which the real `dlsym` learns from its return
//! address. So the replacement only chooses a function and jumps to it, and leaves no frame.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};
use std::mem::{self, MaybeUninit};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::lookup;

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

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
    if found.is_null() { found } else { lookup::by_symbol(name).unwrap_or(found) }
}

/// The `dlsym` that the program would have got without this library.
fn real() -> Dlsym {
    const VERSION: &CStr =
        if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    // SAFETY: whatever is called `dlsym` has its signature, and the C library has this version.
    unsafe {
        if REAL.load(Ordering::Acquire).is_null() {
            let first = libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), VERSION.as_ptr());
            let next =
                mem::transmute::<*mut c_void, Dlsym>(first)(libc::RTLD_NEXT, c"dlsym".as_ptr());
            REAL.store(next, Ordering::Release);
        }
        mem::transmute::<*mut c_void, Dlsym>(REAL.load(Ordering::Acquire))
    }
}

/// The definition of `symbol` that comes after this library's.
pub(super) fn next(symbol: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name is a C string.
    Some(unsafe { real()(libc::RTLD_NEXT, symbol.as_ptr()) }).filter(|found| !found.is_null())
}

/// The driver's definition of `symbol`.
pub(super) fn in_driver(symbol: &CStr) -> Option<*mut c_void> {
    // SAFETY: loading the driver runs only its own initialisers.
    let driver = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) };
    // SAFETY: the handle is never closed, and the name is a C string.
    let found = (!driver.is_null()).then(|| unsafe { real()(driver, symbol.as_ptr()) });
    found.filter(|found| !found.is_null())
}

/// The path of the file that the code at `address` was loaded from, and where that begins.
pub(crate) fn module_of(address: *const c_void) -> Option<(&'static CStr, *mut c_void)> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success `info` is filled, with a path that lasts as long as the code does.
    unsafe {
        let info = (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init())?;
        (!info.dli_fname.is_null()).then(|| (CStr::from_ptr(info.dli_fname), info.dli_fbase))
    }
}

/// Whether `address` lies in this library.
pub(crate) fn is_ours(address: *const c_void) -> bool {
    let base = |address| module_of(address).map(|(_, base)| base);
    base(address) == base(choose as *const c_void)
}
