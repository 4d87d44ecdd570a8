//! Replacements for the C library's reads and writes, which hold managed memory for the call.
//!
//! An ordinary user's system call cannot fault a chunk in, and would fail or come up short.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{mem, ptr, slice};

use libc::{FILE, iovec, off_t};
use uvm_runtime::internal::exec::ADDRESSES;
use uvm_runtime::{Hold, Region};

use crate::loader;
use crate::server::Server;

fn is_managed(region: &Region) -> bool {
    ADDRESSES.contains(&region.address())
}

/// Holds `region` as far as its allocation goes: a read may offer more room than it will need.
fn hold(region: Region) -> Option<Hold> {
    let server = Server::get()?;
    let (allocation, _) = server.allocation(region.address())?;
    let bytes = region.bytes().min(allocation.end - region.address());
    server.runtime().hold(Region::new(ptr::without_provenance::<u8>(region.address()), bytes)).ok()
}

/// # Safety
///
/// Unless `count` is invalid, `vectors` points to that many.
unsafe fn regions<'a>(vectors: *const iovec, count: c_int) -> impl Iterator<Item = Region> + 'a {
    let is_valid = (1..=libc::UIO_MAXIOV).contains(&count) && !vectors.is_null();
    // Without managed memory, a bad pointer is left for the kernel to report.
    let is_needed = is_valid && Server::get().is_some_and(Server::has_managed);
    // SAFETY: passed on to the caller.
    let vectors = is_needed.then(|| unsafe { slice::from_raw_parts(vectors, count as usize) });
    vectors.into_iter().flatten().map(|vector| Region::new(vector.iov_base, vector.iov_len))
}

fn items(start: *const c_void, size: usize, count: usize) -> [Region; 1] {
    [Region::new(start, size.saturating_mul(count))]
}

/// A thread may be cancelled in any of these, so they let it unwind.
macro_rules! holding {
    ($([$($name:ident),+] $arguments:tt -> $result:ty = $regions:expr;)*) => {
        $($(holding!(@one $name $arguments -> $result = $regions);)+)*
    };
    (@one $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $regions:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
            type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
            let next = find(&NEXT, concat!(stringify!($name), "\0"));
            // SAFETY: the function has this one's symbol, and so its signature and contract.
            let (regions, call) = unsafe {
                ($regions, || mem::transmute::<*mut c_void, Function>(next)($($argument),*))
            };
            let mut managed = regions.into_iter().filter(is_managed).peekable();
            if managed.peek().is_none() { call() } else { with_holds(managed, call) }
        }
    };
}

fn find(known: &AtomicPtr<c_void>, symbol: &str) -> *mut c_void {
    if known.load(Ordering::Acquire).is_null() {
        let symbol = CStr::from_bytes_with_nul(symbol.as_bytes()).expect("it ends in a zero");
        known.store(loader::next(symbol).expect("the C library has it"), Ordering::Release);
    }
    known.load(Ordering::Acquire)
}

#[cold]
fn with_holds<R>(regions: impl Iterator<Item = Region>, call: impl FnOnce() -> R) -> R {
    // SAFETY: the call takes no arguments, and returns where this thread's `errno` is.
    let errno = unsafe { libc::__errno_location() };
    let holds: Vec<_> = regions.map(hold).collect();
    let result = call();
    // SAFETY: as above.
    unsafe {
        let saved = errno.read();
        drop(holds);
        errno.write(saved);
    }
    result
}

holding! {
    [read, write](fd: c_int, start: *mut c_void, bytes: usize) -> isize = items(start, 1, bytes);
    [__read_chk](fd: c_int, start: *mut c_void, bytes: usize, room: usize)
        -> isize = items(start, 1, bytes);
    [pread, pread64, pwrite, pwrite64](fd: c_int, start: *mut c_void, bytes: usize, at: off_t)
        -> isize = items(start, 1, bytes);
    [__pread_chk, __pread64_chk](
        fd: c_int, start: *mut c_void, bytes: usize, at: off_t, room: usize
    ) -> isize = items(start, 1, bytes);
    [recv, send](fd: c_int, start: *mut c_void, bytes: usize, flags: c_int)
        -> isize = items(start, 1, bytes);
    [readv, writev](fd: c_int, vectors: *const iovec, count: c_int)
        -> isize = regions(vectors, count);
    [preadv, preadv64, pwritev, pwritev64](
        fd: c_int, vectors: *const iovec, count: c_int, at: off_t
    ) -> isize = regions(vectors, count);
    [fread, fread_unlocked, fwrite, fwrite_unlocked](
        start: *mut c_void, size: usize, count: usize, file: *mut FILE
    ) -> usize = items(start, size, count);
    [__fread_chk, __fread_unlocked_chk](
        start: *mut c_void, room: usize, size: usize, count: usize, file: *mut FILE
    ) -> usize = items(start, size, count);
}
