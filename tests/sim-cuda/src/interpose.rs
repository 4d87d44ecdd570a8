//! Replacements for the C library's calls that move or drop pages, which keep [`pages`] informed.
//!
//! `mremap` and `syscall` are variadic in C. Linux on x86-64 and on Arm passes variadic integers
//! like any others, so they are defined here with their longest lists of arguments.

use std::ffi::{CString, c_char, c_int, c_long, c_void};
use std::mem::MaybeUninit;

use syscalls::Errno;

use crate::os::PAGE;
use crate::pages;

fn library_of(address: *const c_void) -> libc::Dl_info {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: the call only writes `info`, of which all zeros is a valid value too.
    unsafe {
        libc::dladdr(address, info.as_mut_ptr());
        info.assume_init()
    }
}

/// Whether the program's calls come here, as they do if the library was preloaded.
pub(crate) fn is_active() -> bool {
    // SAFETY: the name is a C string.
    let found = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"mremap".as_ptr()) };
    library_of(found).dli_fbase == library_of(is_active as *const _).dli_fbase
}

/// This library's own definition of `symbol`, whatever else has been preloaded.
pub(crate) fn own_symbol(symbol: &str) -> Option<usize> {
    let (path, symbol) = (library_of(is_active as *const _).dli_fname, CString::new(symbol).ok()?);
    // SAFETY: the library is loaded already, and `dlsym` has that signature in every version.
    let found = unsafe {
        type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
        let version = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
        let dlsym = libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), version.as_ptr());
        let dlsym = std::mem::transmute::<*mut c_void, Dlsym>(dlsym);
        dlsym(libc::dlopen(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD), symbol.as_ptr())
    };
    (!found.is_null()).then(|| found.expose_provenance())
}

/// # Safety
///
/// As for the system call.
unsafe fn forward(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> isize {
    // SAFETY: passed on to the caller.
    let call =
        || Errno::from_ret(unsafe { syscalls::raw::syscall6(number as _, a, b, c, d, e, f) });
    let pages = |start: usize, bytes: usize| {
        start..start.saturating_add(bytes).saturating_add(PAGE - 1) / PAGE * PAGE
    };
    let drops =
        [libc::MADV_DONTNEED, libc::MADV_DONTNEED_LOCKED, libc::MADV_FREE, libc::MADV_REMOVE];
    let outcome = match number {
        libc::SYS_mremap => {
            let (old, kept) = (pages(a, b), pages(a, b.min(c)));
            let replaced = if d as c_int & libc::MREMAP_FIXED != 0 { pages(e, c) } else { 0..0 };
            pages::follow(&[replaced, kept.end..old.end], kept, call)
        }
        libc::SYS_mprotect => {
            pages::follow_access(pages(a, b), c as c_int != libc::PROT_NONE, call)
        }
        libc::SYS_mmap if d as c_int & libc::MAP_FIXED == 0 => call(),
        libc::SYS_madvise if !drops.contains(&(c as c_int)) => call(),
        libc::SYS_mmap | libc::SYS_munmap | libc::SYS_madvise => {
            pages::follow(&[pages(a, b)], 0..0, call)
        }
        _ => call(),
    };
    outcome.map(|value| value as isize).unwrap_or_else(|errno| {
        // SAFETY: the location is this thread's `errno`.
        unsafe { *libc::__errno_location() = errno.into_raw() };
        -1
    })
}

macro_rules! replace {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $number:expr, $list:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller keeps the rules of the function that this one replaces.
            unsafe { forward($number, $list) as $result }
        }
    )*};
}

replace! {
    syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> isize =
        number, [a, b, c, d, e, f];
    mmap(at: usize, bytes: usize, rights: c_int, flags: c_int, file: c_int, offset: usize) -> isize =
        libc::SYS_mmap, [at, bytes, rights as _, flags as _, file as _, offset];
    mmap64(at: usize, bytes: usize, rights: c_int, flags: c_int, file: c_int, offset: usize) -> isize =
        libc::SYS_mmap, [at, bytes, rights as _, flags as _, file as _, offset];
    mprotect(at: usize, bytes: usize, rights: c_int) -> c_int =
        libc::SYS_mprotect, [at, bytes, rights as _, 0, 0, 0];
    munmap(at: usize, bytes: usize) -> c_int =
        libc::SYS_munmap, [at, bytes, 0, 0, 0, 0];
    madvise(at: usize, bytes: usize, advice: c_int) -> c_int =
        libc::SYS_madvise, [at, bytes, advice as _, 0, 0, 0];
    mremap(from: usize, old: usize, new: usize, flags: c_int, to: usize) -> isize =
        libc::SYS_mremap, [from, old, new, flags as _, if flags > libc::MREMAP_MAYMOVE { to } else { 0 }, 0];
}
