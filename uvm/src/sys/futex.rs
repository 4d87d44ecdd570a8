//! Sleeping on a word. These calls are safe in a signal handler.

use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

/// A count of events, on which threads can wait for the next.
#[derive(Debug, Default)]
pub(crate) struct Bell {
    rings: AtomicU32,
    sleepers: AtomicU32,
}

impl Bell {
    /// How often it has rung. Read this before checking whatever is to be waited for.
    pub(crate) fn rings(&self) -> u32 {
        self.rings.load(SeqCst)
    }

    /// Sleeps until it has rung more than `seen` times, or for `timeout`. It may wake early.
    pub(crate) fn wait(&self, seen: u32, timeout: Option<Duration>) {
        let timeout = timeout.map(nix::sys::time::TimeSpec::from);
        let timeout =
            timeout.as_ref().map_or(ptr::null(), |it| ptr::from_ref::<libc::timespec>(it.as_ref()));
        self.sleepers.fetch_add(1, SeqCst);
        self.futex(libc::FUTEX_WAIT, seen, timeout);
        self.sleepers.fetch_sub(1, SeqCst);
    }

    pub(crate) fn ring(&self) {
        self.rings.fetch_add(1, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            self.futex(libc::FUTEX_WAKE, i32::MAX as u32, ptr::null());
        }
    }

    fn futex(&self, operation: i32, value: u32, timeout: *const libc::timespec) {
        let operation = operation | libc::FUTEX_PRIVATE_FLAG;
        // SAFETY: waiting and waking only read the word and the timeout.
        unsafe { libc::syscall(libc::SYS_futex, self.rings.as_ptr(), operation, value, timeout) };
    }
}
