//! File I/O that holds managed memory a piece at a time.

use std::ffi::{c_int, c_void};

use libc::FILE;
use nix::errno::Errno;
use uvm_runtime::internal::{check_not_freed, fail};
use uvm_runtime::{Result, hold_in_pieces};

use crate::argument::{Output, check_pointer, range};
use crate::status::{call_traced, uvm_status_t};

/// Reads until it has `bytes` bytes or the file ends. The memory may be managed or not.
///
/// `done` gets the number of bytes that were read, even after a failure. If it is NULL, a file that
/// ends too soon is a failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_read(
    fd: c_int,
    start: *mut c_void,
    bytes: usize,
    done: *mut usize,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let done = unsafe { Output::new("done", done) };
    // SAFETY: rule 1.
    let read = |start, bytes| system_call(|| unsafe { libc::read(fd, start, bytes) });
    transfer("reading", start, 1, bytes, done, Ok(read))
}

/// Writes `bytes` bytes. The memory may be managed or not.
///
/// Unless it is NULL, `done` gets the number of bytes that were written, even after a failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_write(
    fd: c_int,
    start: *const c_void,
    bytes: usize,
    done: *mut usize,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let done = unsafe { Output::new("done", done) };
    // SAFETY: rule 2.
    let write = |start, bytes| system_call(|| unsafe { libc::write(fd, start as _, bytes) });
    transfer("writing", start, 1, bytes, done, Ok(write))
}

/// As uvm_read, for `count` items of `item_bytes` from a stdio stream. `done` counts whole items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_fread(
    start: *mut c_void,
    item_bytes: usize,
    count: usize,
    file: *mut FILE,
    done: *mut usize,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let done = unsafe { Output::new("done", done) };
    let read = |start, bytes| {
        // SAFETY: rules 1 and 2.
        let (moved, ended) = unsafe { (libc::fread(start, 1, bytes, file), libc::feof(file) != 0) };
        (moved, (moved < bytes && !ended).then(Errno::last))
    };
    transfer("reading", start, item_bytes, count, done, check_pointer("file", file).and(Ok(read)))
}

/// As uvm_write, for `count` items of `item_bytes` to a stdio stream. `done` counts whole items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_fwrite(
    start: *const c_void,
    item_bytes: usize,
    count: usize,
    file: *mut FILE,
    done: *mut usize,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let done = unsafe { Output::new("done", done) };
    let write = |start, bytes| {
        // SAFETY: rule 2.
        let moved = unsafe { libc::fwrite(start as _, 1, bytes, file) };
        (moved, (moved < bytes).then(Errno::last))
    };
    transfer("writing", start, item_bytes, count, done, check_pointer("file", file).and(Ok(write)))
}

/// How many bytes one call of the C library moved, and why it then failed, if it did.
type Step = (usize, Option<Errno>);

fn system_call(call: impl Fn() -> isize) -> Step {
    loop {
        match Errno::result(call()) {
            Ok(moved) => return (moved as usize, None),
            Err(Errno::EINTR) => {}
            Err(errno) => return (0, Some(errno)),
        }
    }
}

/// Calls `step` with what is left of each held piece of the items, until they or the file end.
#[inline(always)]
fn transfer(
    doing: &str,
    start: *const c_void,
    item_bytes: usize,
    count: usize,
    done: Output<usize>,
    step: Result<impl Fn(*mut c_void, usize) -> Step>,
) -> uvm_status_t {
    let (mut moved, mut errno) = (0, None);
    let status = call_traced(|| {
        let step = step?;
        let Some(bytes) = item_bytes.checked_mul(count) else {
            fail!(InvalidValue, "{count} items of {item_bytes} bytes overflow a size");
        };
        if bytes > 0
            && let Err(freed) = check_not_freed(start.addr())
        {
            fail!(Io, "{doing} {bytes} bytes: {}: {freed}", errno.insert(Errno::EFAULT).desc());
        }
        hold_in_pieces(range(start, bytes)?, |piece| {
            while moved < piece.end {
                let (more, failure) =
                    step(start.wrapping_byte_add(moved).cast_mut(), piece.end - moved);
                (moved, errno) = (moved + more, failure);
                if more == 0 || failure.is_some() {
                    return false;
                }
            }
            true
        })?;
        let cause = match errno {
            Some(errno) => errno.desc(),
            None if moved < bytes && done.is_null() => {
                errno = Some(Errno::ENODATA);
                "the file ends there"
            }
            None => return Ok(()),
        };
        fail!(Io, "{doing} {bytes} bytes stopped after {moved}: {cause}")
    });
    if !done.is_null() {
        _ = done.set(moved / item_bytes.max(1));
    }
    // Ending a hold may have changed it.
    if let Some(errno) = errno {
        errno.set();
    }
    status
}
