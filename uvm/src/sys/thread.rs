//! Threads' ids, forks and dying.

use std::fmt::{self, Display};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::unistd;

/// The kernel's name for a thread, as a fault message gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ThreadId(pub(crate) i32);

impl ThreadId {
    /// The calling thread.
    pub fn current() -> Self {
        thread_local!(static CURRENT: ThreadId = ThreadId(unistd::gettid().as_raw()));
        CURRENT.with(|id| *id)
    }

    pub(crate) fn number(self) -> u32 {
        self.0.unsigned_abs()
    }
}

impl Display for ThreadId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

static FORKED: AtomicBool = AtomicBool::new(false);

/// Whether this process is a fork of one that had reserved the space.
///
/// Such a child has no managed memory and none of the threads, and its copy of the userfaultfd
/// acts on the parent. It must leave all of it alone.
#[inline]
pub fn forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

pub(crate) fn watch_for_forks() {
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    static WATCH: Once = Once::new();
    // SAFETY: the handler only stores to an atomic, which is allowed in a forked child.
    WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

/// Says why the process cannot go on, and aborts it (invariant 5).
pub(crate) fn die(why: impl Display) -> ! {
    super::process::warn(format_args!("fatal: {why}"));
    std::process::abort()
}
