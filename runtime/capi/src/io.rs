//! File I/O that holds managed memory a piece at a time.

use std::ffi::{c_int, c_void};

use libc::FILE;
use nix::errno::Errno;
use uvm::fail;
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
    transfer("reading", start, 1, bytes, done, |start, bytes| {
        // SAFETY: rule 1.
        Ok(Step::of_call(unsafe { libc::read(fd, start, bytes) }))
    })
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
    transfer("writing", start, 1, bytes, done, |start, bytes| {
        // SAFETY: rule 2.
        Ok(Step::of_call(unsafe { libc::write(fd, start, bytes) }))
    })
}

/// As uvm_read, for `count` items of `size` bytes from a stdio stream. `done` counts whole items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_fread(
    start: *mut c_void,
    size: usize,
    count: usize,
    file: *mut FILE,
    done: *mut usize,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let done = unsafe { Output::new("done", done) };
    transfer("reading", start, size, count, done, |start, bytes| {
        check_pointer("file", file)?;
        // SAFETY: rules 1 and 2.
        let (moved, ended) = unsafe { (libc::fread(start, 1, bytes, file), libc::feof(file) != 0) };
        Ok(Step::new(moved, moved < bytes && !ended))
    })
}

/// As uvm_write, for `count` items of `size` bytes to a stdio stream. `done` counts whole items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_fwrite(
    start: *const c_void,
    size: usize,
    count: usize,
    file: *mut FILE,
    done: *mut usize,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let done = unsafe { Output::new("done", done) };
    transfer("writing", start, size, count, done, |start, bytes| {
        check_pointer("file", file)?;
        // SAFETY: rule 2.
        let moved = unsafe { libc::fwrite(start, 1, bytes, file) };
        Ok(Step::new(moved, moved < bytes))
    })
}

/// What one call of the C library did.
enum Step {
    /// It moved this many bytes: none at the end of the file.
    Moved(usize),
    /// A signal came before it moved any.
    Interrupted,
    /// It moved this many bytes, and then failed.
    Failed(usize, Errno),
}

impl Step {
    fn new(moved: usize, failed: bool) -> Self {
        if failed { Self::Failed(moved, Errno::last()) } else { Self::Moved(moved) }
    }

    fn of_call(returned: isize) -> Self {
        match Self::new(returned.max(0) as usize, returned < 0) {
            Self::Failed(_, Errno::EINTR) => Self::Interrupted,
            step => step,
        }
    }
}

/// Calls `step` with what is left of each held piece of the items, until they or the file end.
#[inline(always)]
fn transfer(
    doing: &str,
    start: *const c_void,
    size: usize,
    count: usize,
    done: Output<usize>,
    step: impl Fn(*mut c_void, usize) -> Result<Step>,
) -> uvm_status_t {
    let (mut moved, mut errno) = (0, None);
    let status = call_traced(|| {
        let Some(bytes) = size.checked_mul(count) else {
            fail!(InvalidValue, "{count} items of {size} bytes overflow a size");
        };
        let mut last = Ok(Step::Interrupted);
        hold_in_pieces(range(start, bytes)?, |piece| {
            while moved < piece.end {
                last = step(start.wrapping_byte_add(moved).cast_mut(), piece.end - moved);
                match last {
                    Ok(Step::Moved(0) | Step::Failed(..)) | Err(_) => return false,
                    Ok(Step::Moved(more)) => moved += more,
                    Ok(Step::Interrupted) => {}
                }
            }
            true
        })?;
        let cause = match last? {
            Step::Failed(more, failure) => {
                (moved, errno) = (moved + more, Some(failure));
                failure.desc()
            }
            _ if moved < bytes && done.is_null() => {
                errno = Some(Errno::ENODATA);
                "the file ends there"
            }
            _ => return Ok(()),
        };
        fail!(Io, "{doing} {bytes} bytes stopped after {moved}: {cause}")
    });
    if !done.is_null() {
        _ = done.set(moved / size.max(1));
    }
    // Ending a hold may have changed it.
    if let Some(errno) = errno {
        errno.set();
    }
    status
}
