//! What every call goes through: the driver's lock, the current context and the sticky error.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::{Result, Status, control, stream};

/// The handle of the only context.
pub(crate) const CONTEXT: usize = 0xc0de;

/// Every call passes through this lock, and some hold it while they wait for the GPU.
static GATE: Mutex<()> = Mutex::new(());
/// The error that ended the context.
static FATAL: OnceLock<Status> = OnceLock::new();
/// The process that called `cuInit`. The driver does not work in a forked child.
pub(crate) static STARTED_BY: OnceLock<u32> = OnceLock::new();

thread_local! {
    /// The thread's stack of current contexts.
    pub(crate) static CURRENT: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

/// What a call needs before it does anything.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Needs {
    Nothing,
    Driver,
    Context,
}

/// Runs the `body` of the entry point called `name`.
pub(crate) fn call(name: &'static str, needs: Needs, body: impl FnOnce() -> Result) -> Status {
    let checked = || {
        if needs >= Needs::Driver && STARTED_BY.get() != Some(&std::process::id()) {
            return Err(Status::CUDA_ERROR_NOT_INITIALIZED);
        }
        if needs == Needs::Context {
            drop(GATE.lock());
            // A thread that is ending may have lost its stack already.
            if CURRENT.try_with(|stack| stack.borrow().is_empty()) == Ok(true) {
                return Err(Status::CUDA_ERROR_INVALID_CONTEXT);
            }
            alive()?;
        }
        match control::count(name.trim_end_matches("_v2")) {
            // A real wait fails only when the work is over, and callers rely on that.
            Some(error) if name.ends_with("Synchronize") => body().and(Err(error)),
            Some(error) => Err(error),
            None => body(),
        }
    };
    checked().err().unwrap_or(Status::CUDA_SUCCESS)
}

/// Runs `body` with the driver locked, so that other threads' calls block.
pub(crate) fn locked<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let _gate = GATE.lock();
    body()
}

/// Waits for all work on the GPU with the driver locked, and then runs `body`.
pub(crate) fn when_idle<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    locked(|| stream::synchronize_all().and_then(|()| body()))
}

/// Fails if the context has been killed.
pub(crate) fn alive() -> Result {
    FATAL.get().map_or(Ok(()), |&error| Err(error))
}

/// Ends the context with `error`, unless it has ended already. Returns the error that sticks.
pub(crate) fn kill(error: Status, why: impl Display) -> Status {
    *FATAL.get_or_init(|| {
        eprintln!("simulated CUDA driver: {why}, which ends the context with {error:?}");
        error
    })
}

/// Objects of one kind, by handle. Handles are never reused, so a stale one is refused.
pub(crate) struct Handles<T>(Mutex<BTreeMap<usize, T>>);

impl<T: Clone> Handles<T> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub(crate) fn add(&self, object: T) -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(0x10000);
        let handle = NEXT.fetch_add(16, Relaxed);
        self.0.lock().insert(handle, object);
        handle
    }

    pub(crate) fn get(&self, handle: usize) -> Result<T> {
        self.0.lock().get(&handle).cloned().ok_or(Status::CUDA_ERROR_INVALID_HANDLE)
    }

    pub(crate) fn remove(&self, handle: usize) -> Result<T> {
        self.0.lock().remove(&handle).ok_or(Status::CUDA_ERROR_INVALID_HANDLE)
    }
}
