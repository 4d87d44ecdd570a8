//! The program's own CUDA streams: queueing on them, and ending loans when their work is done.
//!
//! One thread polls for all such loans. A blocking wait for one would hold up loans on other streams, and
//! a stream callback may neither call the driver nor learn of an error.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, ThreadId};
use std::time::Duration;

use parking_lot::Mutex;
use uvm::cuda::{Context, Marker, sys as cu};

use super::in_order::InOrder;
use super::{Function, Geometry, Params};
use crate::{Device, Event, Loan, Result, Status};

/// Makes what is queued on `later` from now on wait for what is on `earlier` so far.
///
/// # Safety
///
/// Both are live streams of `gpu`.
pub unsafe fn order_streams(
    gpu: &Device,
    earlier: cu::CUstream,
    later: cu::CUstream,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe { Marker::record(gpu.context()?, earlier)?.precede(later) }
}

/// Whether the work on `stream` goes into a graph, instead of running.
///
/// # Safety
///
/// It is null or a live stream of `gpu`.
pub unsafe fn is_capturing(gpu: &Device, stream: cu::CUstream) -> Result<bool> {
    let none = cu::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut status = none;
    // The default stream cannot be captured.
    if !stream.is_null() {
        // SAFETY: the caller vouches for the stream, and the call only writes `status`.
        let ask = || unsafe { cu::cuStreamIsCapturing(stream, &mut status) };
        gpu.context()?.call("asking about a CUDA stream", ask)?;
    }
    Ok(status != none)
}

/// Queues `function`, which takes no control record, on `stream`. Nothing is lent to it.
///
/// # Safety
///
/// `stream` is a live stream of the function's GPU, and `params` match the kernel. The GPU may use
/// what that touches until it has ended.
pub unsafe fn launch_on(
    stream: cu::CUstream,
    function: &Function,
    geometry: Geometry,
    params: &Params,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe { function.start(stream, geometry, params, 0) }
}

/// Tells one CUDA stream from every other, which its handle does not: a destroyed stream's handle
/// is reused, and the default streams have the same handles on every GPU and thread.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct StreamId {
    gpu: usize,
    /// The driver's number, which it never gives to another stream.
    number: u64,
    /// The thread that the stream belongs to, if it is a per-thread default stream.
    thread: Option<ThreadId>,
}

impl StreamId {
    /// The value of `CU_STREAM_PER_THREAD`.
    const PER_THREAD: usize = 2;

    /// # Safety
    ///
    /// `stream` is a live stream of `context`, or one of CUDA's default streams.
    unsafe fn of(context: &Context, stream: cu::CUstream) -> Result<Self> {
        let mut number = 0;
        // SAFETY: the caller vouches for the stream, and the call only writes `number`.
        context.call("identifying a CUDA stream", || unsafe {
            cu::cuStreamGetId(stream, &mut number)
        })?;
        let thread = (stream.addr() == Self::PER_THREAD).then(|| thread::current().id());
        Ok(Self { gpu: context.ordinal(), number, thread })
    }
}

/// A loan that ends when its stream reaches `marker`.
struct Ending {
    loan: uvm::Loan,
    stream: StreamId,
    marker: Marker,
    event: Event,
}

impl Loan {
    /// Ends the loan once the work queued so far on `stream`, a `cudaStream_t` or `CUstream`, is
    /// done. It returns at once. From now on this thread may touch the ranges too, and will wait.
    ///
    /// The event ends with the loan, and fails if that work does.
    ///
    /// # Errors
    ///
    /// Fails, ending the loan at once, on a thread device and if the GPU has failed.
    ///
    /// # Safety
    ///
    /// `stream` is null or a live stream of the GPU's primary context.
    pub unsafe fn end_after(self, stream: *mut c_void) -> Result<Event> {
        static ENDINGS: Watcher<Ending> = Watcher::new(poll_until_done);
        let Self { mut loan, device } = self;
        let (context, raw) = (device.context()?, stream.cast());
        // SAFETY: passed on to the caller.
        let (stream, marker) =
            unsafe { (StreamId::of(context, raw)?, Marker::record(context, raw)?) };
        loan.disown();
        let event = Event::new();
        event.advance(Status::Running);

        ENDINGS.hand_in(Ending { loan, stream, marker, event: event.clone() });
        Ok(event)
    }

    /// Ends the loan once all the work queued so far on the GPU is done, whatever its stream. This
    /// is for when the streams are not known. On a thread device the loan ends at once.
    ///
    /// It returns at once, as [`end_after`](Self::end_after) does.
    pub fn end_after_all(self) -> Event {
        static ENDINGS: Watcher<(Loan, Event)> = Watcher::new(|first, others| {
            // One wait serves all the loans of a GPU that were handed in before it began.
            let mut synchronized = HashMap::new();
            for (loan, event) in [first].into_iter().chain(others.try_iter()).collect::<Vec<_>>() {
                let outcome = loan.device.context().and_then(|context| {
                    let wait = || context.synchronize(DOING);
                    synchronized.entry(context.ordinal()).or_insert_with(wait).clone()
                });
                drop(loan);
                event.finish(outcome);
            }
        });
        let (mut loan, event) = (self, Event::new());
        if loan.device.ordinal().is_none() {
            drop(loan);
            event.finish(Ok(()));
        } else {
            loan.loan.disown();
            event.advance(Status::Running);
            ENDINGS.hand_in((loan, event.clone()));
        }
        event
    }
}

/// A thread, started on first use, that waits for the work of the loans that it is handed.
struct Watcher<T> {
    queue: Mutex<Option<Sender<T>>>,
    /// Waits for the given item and ends it. It may take more items from the queue meanwhile.
    finish: fn(T, &Receiver<T>),
}

impl<T: Send + 'static> Watcher<T> {
    const fn new(finish: fn(T, &Receiver<T>)) -> Self {
        Self { queue: Mutex::new(None), finish }
    }

    fn hand_in(&self, item: T) {
        let (finish, mut queue) = (self.finish, self.queue.lock());
        if queue.is_none() {
            let (sender, receiver) = mpsc::channel();
            let watch = move || receiver.iter().for_each(|first| finish(first, &receiver));
            *queue = uvm::spawn("uvm-loans", watch).ok().map(|_detached| sender);
        }
        let unsent = match &*queue {
            Some(queue) => queue.send(item).err().map(|unsent| unsent.0),
            None => Some(item),
        };
        drop(queue);
        // Without the thread, the caller waits: a loan must outlast its work.
        unsent.into_iter().for_each(|item| finish(item, &mpsc::channel().1));
    }
}

const DOING: &str = "the work that a loan was for";

fn poll_until_done(first: Ending, arrivals: &Receiver<Ending>) {
    let mut pending = InOrder::new();
    pending.push(first.stream, first);
    while !pending.is_empty() {
        arrivals.try_iter().for_each(|ending| pending.push(ending.stream, ending));
        let end = |ending: Ending, outcome| {
            drop(ending.loan);
            ending.event.finish(outcome);
        };
        pending.finish_ready(|ending| ending.marker.poll(DOING), end);
        thread::sleep(Duration::from_micros(20));
    }
}
