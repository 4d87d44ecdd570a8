//! Loans that are made in the background, in the order that they are asked for.
//!
//! As a prefetch, such a loan has two advantages. It waits for room instead of giving up, and what
//! it brings cannot be evicted before it is used.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use crossbeam::channel::{self, Sender};
use parking_lot::Mutex;
use uvm_runtime::trace::{self, Caller};
use uvm_runtime::{Access, Device, Loan, Region, Result, internal};

use crate::CudaStream;

/// While one thread's copy runs, the other makes room for the next.
const THREADS: usize = 2;
/// How long to poll for a GPU's loan before sleeping. Polling takes no core from its copies, and a
/// core that has slept runs the program slowly for a while.
const GPU_PATIENCE: Duration = Duration::from_millis(5);

type Answer = OnceLock<Result<Mutex<Option<Loan>>>>;

/// Its threads end when it is dropped.
#[derive(Debug)]
pub(crate) struct Lender {
    requests: Sender<((Region, Access), Caller, Weak<Answer>)>,
    patience: Duration,
}

impl Lender {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let (requests, queue) = channel::unbounded::<(_, _, Weak<Answer>)>();
        for _ in 0..THREADS {
            let (device, queue) = (device.clone(), queue.clone());
            internal::spawn("uvm-lender", move || {
                for (range, caller, answer) in queue {
                    if let Some(answer) = answer.upgrade() {
                        let loan = trace::with_caller(caller, || device.lend(&[range]));
                        _ = answer.set(loan.map(Some).map(Mutex::new));
                    }
                }
            })?;
        }
        Ok(Self { requests, patience: device.ordinal().map_or(Duration::ZERO, |_| GPU_PATIENCE) })
    }

    /// A trace names `weight` in place of a source line.
    pub(crate) fn request(&self, region: Region, access: Access, weight: &str) -> Request {
        let (answer, caller) = (Arc::default(), Caller::Source { file: weight.into(), line: 0 });
        let request = ((region, access), caller, Arc::downgrade(&answer));
        self.requests.send(request).expect("the threads outlast the sender");
        Request(answer)
    }

    /// Waits until the loan has been made.
    pub(crate) fn wait(&self, Request(answer): &Request) -> Result<()> {
        if answer.get().is_none() {
            internal::gang::spin_until(self.patience, || answer.get().is_some());
        }
        answer.wait().as_ref().map(drop).map_err(Clone::clone)
    }
}

/// A loan that may not have been made yet. Dropping this withdraws it, or ends it at once.
#[derive(Debug)]
pub(crate) struct Request(Arc<Answer>);

impl Request {
    /// Ends the loan once the work so far on `stream` is done. Without a stream it ends now.
    pub(crate) fn end(self, stream: Option<CudaStream>) {
        let loan = self.0.get().and_then(|answer| answer.as_ref().ok()?.lock().take());
        if let Some((stream, loan)) = stream.zip(loan) {
            stream.end(loan);
        }
    }
}
