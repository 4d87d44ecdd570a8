//! Flushing C's streams in a PE that is about to end, whatever its other threads are doing.

/// Flushes every stream but those that another thread keeps locked, as one does while it waits for
/// input. `fflush(NULL)` would wait for that thread.
#[cfg(target_env = "gnu")]
pub(crate) fn flush() {
    use std::ffi::{c_int, c_void};
    use std::time::Duration;

    use libc::FILE;

    /// A thread that is only printing lets go of its stream well within this many milliseconds.
    const PATIENCE: usize = 50;

    unsafe extern "C" {
        fn _IO_list_lock();
        fn _IO_list_unlock();
        fn _IO_iter_begin() -> *mut c_void;
        fn _IO_iter_end() -> *mut c_void;
        fn _IO_iter_next(position: *mut c_void) -> *mut c_void;
        fn _IO_iter_file(position: *mut c_void) -> *mut FILE;
        fn __fpending(stream: *mut FILE) -> usize;
        fn ftrylockfile(stream: *mut FILE) -> c_int;
        fn funlockfile(stream: *mut FILE);
    }

    // SAFETY: no stream is freed while the list is locked, and each is used under its own lock.
    unsafe {
        _IO_list_lock();
        let mut position = _IO_iter_begin();
        while position != _IO_iter_end() {
            let stream = _IO_iter_file(position);
            for _ in 0..PATIENCE {
                if ftrylockfile(stream) == 0 {
                    if __fpending(stream) > 0 {
                        libc::fflush(stream);
                    }
                    funlockfile(stream);
                    break;
                }
                std::thread::sleep(Duration::from_millis(1));
            }
            position = _IO_iter_next(position);
        }
        _IO_list_unlock();
    }
}

/// Only glibc can list its streams.
#[cfg(not(target_env = "gnu"))]
pub(crate) fn flush() {
    // SAFETY: null stands for every stream, and each has a lock.
    unsafe { libc::fflush(std::ptr::null_mut()) };
}
