//! Sleeping on a word that processes share.

use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use nix::sys::time::TimeSpec;

/// Set while a thread sleeps on the bell, or is about to.
const ARMED: u32 = 1;

/// A count of rings, above the bit [`ARMED`]. Zeroed memory is a bell.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct Bell(AtomicU32);

impl Bell {
    /// How often it has rung. What was written before the last ring is visible.
    #[inline]
    pub(crate) fn rings(&self) -> u32 {
        self.0.load(Ordering::Acquire) >> 1
    }

    /// Asks to be woken by the next ring, and returns how often it has rung.
    pub(crate) fn arm(&self) -> u32 {
        self.0.fetch_or(ARMED, Ordering::SeqCst) >> 1
    }

    /// Sleeps until the ring after those that [`arm`](Self::arm) counted. It may wake early.
    pub(crate) fn sleep(&self, rings: u32, timeout: Option<Duration>) {
        let timeout = timeout.map(TimeSpec::from);
        let timeout = timeout.as_ref().map_or(ptr::null(), |it| ptr::from_ref(it.as_ref()));
        self.futex(libc::FUTEX_WAIT, rings << 1 | ARMED, timeout);
    }

    #[cold]
    fn ring(&self) {
        let next = |word: u32| Some((word | ARMED).wrapping_add(1));
        let before = self.0.fetch_update(Ordering::AcqRel, Ordering::Relaxed, next);
        if before.is_ok_and(|word| word & ARMED != 0) {
            self.futex(libc::FUTEX_WAKE, i32::MAX as u32, ptr::null());
        }
    }

    /// Rings if somebody sleeps. This costs one load and no fence, so unless the caller's last
    /// write was `SeqCst`, it can miss a thread that is just falling asleep.
    #[inline]
    pub(crate) fn ring_if_armed(&self) {
        if self.0.load(Ordering::SeqCst) & ARMED != 0 {
            self.ring();
        }
    }

    fn futex(&self, operation: i32, value: u32, timeout: *const libc::timespec) {
        // SAFETY: waiting and waking only read the word and the timeout.
        unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), operation, value, timeout) };
    }
}
