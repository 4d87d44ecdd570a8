//! Starting uvm's own threads.
//!
//! A new thread maps memory for itself once it runs, and the process aborts if that fails. So a
//! thread counts as started only when it has all the mappings that it will need.

use std::ffi::{CStr, c_void};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::{hint, ptr};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow, Signal};

use super::thread::die;
use super::{Errno, lifetime, loader, spare};
use crate::{Error, ErrorKind, MIB, Result};

/// The room that a heap needs: two mappings, and two more because the kernel stops splitting them
/// before it stops making them.
const MAPPINGS_PER_HEAP: usize = 4;
/// A thread's stack and its signal stack take two each.
const MAPPINGS_PER_THREAD: usize = MAPPINGS_PER_HEAP + 4;

/// Starts a thread that takes none of the program's signals. Its `name` begins with `uvm-`.
///
/// A signal handler may touch managed memory, so it must not run on a thread that a fault depends
/// on (invariant 4).
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    loader::link();
    let running = Arc::new(OnceLock::new());
    let report = Arc::clone(&running);
    let body = move || {
        _ = report.set(());
        lifetime::run_as_ours(body);
    };
    without_signals(|| {
        spare::check_room(MAPPINGS_PER_THREAD).map_err(|errno| cannot_start(name, errno))?;
        let spawned = thread::Builder::new().name(name.to_owned()).spawn(body);
        spawned.inspect(|_| *running.wait()).map_err(|error| cannot_start(name, error))
    })
}

/// As [`spawn`], for a thread that is never joined and whose panic aborts the process.
///
/// It is safe to try even while other threads take the last mappings. The standard library's threads
/// are not, because they cannot report that they have no signal stack or no heap.
pub(crate) fn spawn_service(
    name: &'static CStr,
    body: impl FnOnce() + Send + 'static,
) -> Result<()> {
    let has_heap = Arc::new(OnceLock::new());
    let service = Service { name, has_heap: Arc::clone(&has_heap), body: Box::new(body) };
    without_signals(|| service.start())
        .and_then(|()| has_heap.wait().then_some(()).ok_or(Errno::ENOMEM))
        .map_err(|errno| cannot_start(&name.to_string_lossy(), errno))
}

/// What a thread of [`spawn_service`] is given.
struct Service {
    name: &'static CStr,
    /// The thread sets this first. Without a heap it then ends.
    has_heap: Arc<OnceLock<bool>>,
    body: Box<dyn FnOnce() + Send>,
}

impl Service {
    fn start(self) -> Result<(), Errno> {
        extern "C" fn enter(service: *mut c_void) -> *mut c_void {
            // SAFETY: this is the box that was made below for this thread.
            unsafe { Box::from_raw(service.cast::<Service>()) }.run();
            ptr::null_mut()
        }
        let service = Box::into_raw(Box::new(self));
        let (mut thread, mut attributes) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the attributes are initialised before they are used. The new thread owns `service`.
        let code = unsafe {
            libc::pthread_attr_init(attributes);
            libc::pthread_attr_setstacksize(attributes, 2 * MIB);
            libc::pthread_attr_setdetachstate(attributes, libc::PTHREAD_CREATE_DETACHED);
            let code = libc::pthread_create(thread.as_mut_ptr(), attributes, enter, service.cast());
            libc::pthread_attr_destroy(attributes);
            code
        };
        if code != 0 {
            // SAFETY: no thread started, so the box is still ours.
            drop(unsafe { Box::from_raw(service) });
            return Err(Errno::from_raw(code));
        }
        Ok(())
    }

    fn run(self) {
        let Self { name, has_heap, body } = self;
        _ = prctl::set_name(name);
        if *has_heap.get_or_init(claim_heap)
            && panic::catch_unwind(AssertUnwindSafe(|| lifetime::run_as_ours(body))).is_err()
        {
            die(format_args!("the thread {} panicked", name.to_string_lossy()));
        }
    }
}

/// Has the allocator give the calling thread a heap, and says whether it could.
///
/// A thread that has none gets a new mapping for each block, so a block alone proves nothing. But if
/// there is still room for a heap afterwards, then there was for this one.
fn claim_heap() -> bool {
    hint::black_box(&mut Vec::<u8>::new()).try_reserve(1).is_ok()
        && spare::check_room(MAPPINGS_PER_HEAP).is_ok()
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
