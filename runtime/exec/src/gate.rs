//! Stopping all work on the GPU.
//!
//! No remap is atomic, and any kernel may touch any plain memory. So memory changes sides only while
//! the gate is closed: no call that queues work is under way, no graph is being captured, and every
//! context that has queued work is idle.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;
use std::{iter, ptr};

use crossbeam::channel::{self, Receiver, RecvTimeoutError, Sender};
use parking_lot::{Mutex, RwLock};
use uvm_runtime::internal::cuda::{Context, sys as cu};
use uvm_runtime::internal::gang::spin_until;
use uvm_runtime::internal::spawn;

use crate::driver::Status;

/// How long to wait for the GPU. Its work may be waiting for the thread that closes the gate.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long to poll for the GPU before sleeping. An idle GPU would wait for the core to wake.
const POLLING: Duration = Duration::from_millis(20);

static GATE: RwLock<()> = RwLock::new(());
static FROZEN: AtomicBool = AtomicBool::new(false);
static CAPTURES: AtomicUsize = AtomicUsize::new(0);
/// The contexts that have queued work, other than the runtime's.
static CONTEXTS: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// Keeps the gate from ever closing, as it must if the program can queue work without passing it.
pub(crate) fn freeze() {
    FROZEN.store(true, Ordering::Relaxed);
}

/// Calls `queue` while the gate is open.
pub(crate) fn pass<R>(queue: impl FnOnce() -> R) -> R {
    let _open = GATE.read();
    queue()
}

/// The calling thread's context.
pub(crate) fn current_context() -> cu::CUcontext {
    let mut context = ptr::null_mut();
    // SAFETY: the call only writes `context`.
    unsafe { cu::cuCtxGetCurrent(&mut context) };
    context
}

/// Notes that `context` queues work, or with `false`, that it is about to be destroyed.
pub(crate) fn note_context(context: cu::CUcontext, queues: bool) {
    let mut contexts = CONTEXTS.lock();
    contexts.retain(|&known| known != context.addr());
    contexts.extend((queues && !context.is_null()).then(|| context.expose_provenance()));
}

/// Has `begin` start a capture.
pub(crate) fn begin_capture(begin: impl FnOnce() -> Result<(), Status>) -> Result<(), Status> {
    pass(|| begin().inspect(|()| _ = CAPTURES.fetch_add(1, Ordering::Relaxed)))
}

/// Has `end` finish the capture of `stream`. A capture that has failed ends too.
///
/// # Safety
///
/// As [`is_captured`].
pub(crate) unsafe fn end_capture<R>(stream: cu::CUstream, end: impl FnOnce() -> R) -> R {
    // SAFETY: passed on to the caller.
    let (before, outcome, after) = unsafe { (is_captured(stream), end(), is_captured(stream)) };
    CAPTURES.fetch_sub(usize::from(before && !after), Ordering::Relaxed);
    outcome
}

/// Whether any stream is being captured. Waiting for the whole GPU would spoil that.
pub(crate) fn is_capturing() -> bool {
    CAPTURES.load(Ordering::Relaxed) > 0
}

/// Whether work on `stream` goes into a graph instead of running.
///
/// # Safety
///
/// `stream` is a live stream, or one of CUDA's default streams.
pub(crate) unsafe fn is_captured(stream: cu::CUstream) -> bool {
    let none = cu::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut status = none;
    if is_capturing() {
        // SAFETY: the caller vouches for the stream, and the call only writes `status`.
        unsafe { cu::cuStreamIsCapturing(stream, &mut status) };
    }
    status != none
}

/// Waits for the work that has been queued in `primary`, and in the other contexts.
pub(crate) fn drain(primary: &Context) -> Result<(), Status> {
    let others = CONTEXTS.lock().clone().into_iter().map(ptr::with_exposed_provenance_mut);
    // SAFETY: a context is forgotten before it is destroyed, and each push is undone.
    iter::once(primary.raw()).chain(others).try_for_each(|context| unsafe {
        Status::from(cu::cuCtxPushCurrent_v2(context)).result()?;
        let status = cu::cuCtxSynchronize();
        cu::cuCtxPopCurrent_v2(&mut ptr::null_mut());
        Status::from(status).result()
    })
}

/// Calls `change` while the GPU is idle and stays so, unless that cannot be had soon.
pub(crate) fn while_closed<R>(primary: &'static Context, change: impl FnOnce() -> R) -> Option<R> {
    static DRAINER: Mutex<Option<Drainer>> = Mutex::new(None);
    let mut drainer = DRAINER.try_lock()?;
    if drainer.is_none() {
        *drainer = Drainer::start(primary);
    }
    let drainer = drainer.as_mut()?;
    let is_allowed = || !FROZEN.load(Ordering::Relaxed) && !is_capturing();
    let _closed = (drainer.is_free() && is_allowed()).then(|| GATE.try_write_for(PATIENCE))??;
    (is_allowed() && drainer.drain()).then(change)
}

/// A thread that waits for the GPU, because the driver's own wait cannot time out.
struct Drainer {
    requests: Sender<()>,
    answers: Receiver<bool>,
    /// True if it has outlasted the patience of the last request, and has not answered that yet.
    late: bool,
}

impl Drainer {
    fn start(primary: &'static Context) -> Option<Self> {
        let ((requests, asked), (answer, answers)) = (channel::unbounded(), channel::unbounded());
        let serve = move || asked.iter().for_each(|()| _ = answer.send(drain(primary).is_ok()));
        spawn("uvm-drain", serve).ok().map(|_| Self { requests, answers, late: false })
    }

    fn is_free(&mut self) -> bool {
        self.late = self.late && self.answers.try_recv().is_err();
        !self.late
    }

    /// Says whether the GPU has become idle.
    fn drain(&mut self) -> bool {
        _ = self.requests.send(());
        spin_until(POLLING, || !self.answers.is_empty());
        let answer = self.answers.recv_timeout(PATIENCE);
        self.late = answer == Err(RecvTimeoutError::Timeout);
        answer == Ok(true)
    }
}
