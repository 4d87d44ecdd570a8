//! Threads, forks and dying.

use std::ffi::{CStr, c_void};
use std::fmt::{self, Display};
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::unistd;

use super::{Errno, lifetime, loader};
use crate::{Error, ErrorKind, MIB, Result};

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

/// Starts a thread that takes none of the program's signals. Its `name` begins with `uvm-`.
///
/// A signal handler may touch managed memory, so it must not run on a thread that a fault depends
/// on (invariant 4).
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    loader::link();
    let body = || lifetime::run_as_ours(body);
    let spawned = without_signals(|| thread::Builder::new().name(name.to_owned()).spawn(body));
    spawned.map_err(|error| cannot_start(name, error))
}

/// As [`spawn`], for a thread that is never joined and whose panic aborts the process.
///
/// It is safe to try when mappings have run out. The standard library's threads are not: each maps
/// a signal stack once it is running, and aborts the process if it cannot.
pub(crate) fn spawn_service(
    name: &'static CStr,
    body: impl FnOnce() + Send + 'static,
) -> Result<()> {
    type Start = (&'static CStr, Box<dyn FnOnce() + Send>);
    extern "C" fn run(start: *mut c_void) -> *mut c_void {
        // SAFETY: `start` is the box that was made below for this thread.
        let (name, body) = *unsafe { Box::from_raw(start.cast::<Start>()) };
        _ = prctl::set_name(name);
        if panic::catch_unwind(AssertUnwindSafe(|| lifetime::run_as_ours(body))).is_err() {
            die(format_args!("the thread {} panicked", name.to_string_lossy()));
        }
        ptr::null_mut()
    }
    let start = Box::into_raw(Box::<Start>::new((name, Box::new(body))));
    let (mut thread, mut attributes) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let attributes = attributes.as_mut_ptr();
    // SAFETY: the attributes are initialised before they are used. The new thread owns `start`.
    let code = without_signals(|| unsafe {
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setstacksize(attributes, 2 * MIB);
        libc::pthread_attr_setdetachstate(attributes, libc::PTHREAD_CREATE_DETACHED);
        let code = libc::pthread_create(thread.as_mut_ptr(), attributes, run, start.cast());
        libc::pthread_attr_destroy(attributes);
        code
    });
    if code != 0 {
        // SAFETY: no thread started, so the box is still ours.
        drop(unsafe { Box::from_raw(start) });
        return Err(cannot_start(&name.to_string_lossy(), Errno::from_raw(code)));
    }
    Ok(())
}

/// Calls `start` with the program's signals blocked. A thread that it starts inherits that mask, so
/// there is no moment at which the thread lacks it.
pub(super) fn without_signals<R>(start: impl FnOnce() -> R) -> R {
    let mut blocked = SigSet::all();
    for own in [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL, Signal::SIGFPE, Signal::SIGTRAP] {
        blocked.remove(own);
    }
    let before = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK).expect("the mask is valid");
    let started = start();
    before.thread_set_mask().expect("the mask is valid");
    started
}

fn cannot_start(name: &str, why: impl Display) -> Error {
    ErrorKind::OutOfResources.error(format_args!(
        "cannot start the thread {name}: {why}. Check `ulimit -u` and vm.max_map_count"
    ))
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
