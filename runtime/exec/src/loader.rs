//! Asking the dynamic loader for the functions that this library hides, and where code comes from.

use std::ffi::{CStr, c_char, c_void};
use std::mem::{self, MaybeUninit};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

pub(crate) type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The `dlsym` that the program would have got without this library.
pub(crate) fn real() -> Dlsym {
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
pub(crate) fn next(symbol: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name is a C string.
    Some(unsafe { real()(libc::RTLD_NEXT, symbol.as_ptr()) }).filter(|found| !found.is_null())
}

/// The driver's definition of `symbol`.
pub(crate) fn in_driver(symbol: &CStr) -> Option<*mut c_void> {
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
    base(address) == base(is_ours as *const c_void)
}
