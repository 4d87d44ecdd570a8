//! Threads, forks and dying.

use std::fmt::{self, Display};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::unistd;

use crate::{ErrorKind, Result};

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

/// Starts a thread that takes none of the program's signals.
///
/// A signal handler may touch managed memory, so it must not run on a thread that a fault depends
/// on (invariant 4).
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let mut blocked = SigSet::all();
    for own in [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL, Signal::SIGFPE, Signal::SIGTRAP] {
        blocked.remove(own);
    }
    // The new thread inherits the mask, so there is no moment at which it lacks it.
    let before = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK).expect("the mask is valid");
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(body);
    before.thread_set_mask().expect("the mask is valid");
    spawned.map_err(|error| {
        ErrorKind::OutOfResources.error(format_args!(
            "cannot start the thread {name}: {error}. Check `ulimit -u` and vm.max_map_count"
        ))
    })
}

static FORKED: AtomicBool = AtomicBool::new(false);

/// Whether this process is a fork of one that had reserved the space.
///
/// Such a child has no managed memory and none of the threads, and its copy of the userfaultfd
/// acts on the parent. It must leave all of it alone.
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
