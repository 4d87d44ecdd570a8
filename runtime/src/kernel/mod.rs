//! Kernels: closures that a thread device runs once for each group of a grid.

#![allow(unsafe_code)]

mod args;
mod control;
mod launch;
mod scope;

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crossbeam::utils::CachePadded;
use uvm::gang::Priority;
use uvm::{Run, Span, fail};

pub use args::{Args, Atomics, Lent, Readable, Reads, Tiles};
pub(crate) use control::Control;
pub use control::{Group, Termination};
pub use launch::{Grid, Launch};
pub use scope::Scope;

use crate::stream::{Uses, Work};
use crate::{Device, Error, ErrorKind, Event, MIB, Result, Status, Stream};

/// The error for a panic of `who`.
pub(crate) fn panicked(who: &str, payload: Box<dyn Any + Send>) -> Error {
    let text =
        payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
    let error = ErrorKind::KernelPanicked
        .error(format_args!("{who} panicked: {}", text.unwrap_or("(no message)")));
    // The payload's destructor may panic too, and nothing would catch that.
    std::mem::forget(panic::catch_unwind(AssertUnwindSafe(|| drop(payload))));
    error
}

type Body<'a> = Box<dyn Fn(&Group<'_>) + Send + Sync + 'a>;

/// A kernel that is queued for a thread device.
pub(crate) struct ThreadKernel {
    pub(crate) launch: Launch,
    /// A launch that is wrong fails in its turn, like any other command.
    grid: Result<Grid>,
    body: Body<'static>,
}

impl Stream {
    /// Queues a kernel that borrows nothing, and so needs no [scope](Self::scope). It runs once
    /// for each group of `grid`.
    ///
    /// This is the launch for raw pointers. Memory that is freed meanwhile stays valid until the
    /// kernel has ended: all of it, or with [`Launch::only_named`] the ranges that it names. So a
    /// kernel that runs for long should name its memory.
    ///
    /// ```
    /// # use uvm_runtime::{ErrorKind, Launch, Runtime};
    /// # let rt = Runtime::builder().thread_device(2 << 20).build()?;
    /// let stream = rt.stream(0)?;
    /// let watcher = stream.launch(Launch::named("watcher").only_named(), 1, |group| {
    ///     while !group.should_stop() {
    ///         std::thread::yield_now();
    ///     }
    /// });
    /// watcher.cancel()?;
    /// assert_eq!(stream.synchronize().unwrap_err().kind(), ErrorKind::Cancelled);
    /// # Ok::<(), uvm_runtime::Error>(())
    /// ```
    pub fn launch(
        &self,
        launch: Launch,
        grid: impl Into<Grid>,
        kernel: impl Fn(&Group<'_>) + Send + Sync + 'static,
    ) -> Event {
        let uses = if launch.narrow { launch.named_uses() } else { Uses::Anything };
        self.submit_kernel(launch, Ok(grid.into()), uses, Box::new(kernel))
    }

    fn submit_kernel(
        &self,
        mut launch: Launch,
        grid: Result<Grid>,
        uses: Uses,
        body: Body<'static>,
    ) -> Event {
        launch.note_caller(self.device());
        let groups = grid.as_ref().map_or(0, |grid| grid.groups().unwrap_or(0));
        self.submit(
            Event::for_kernel(groups),
            uses,
            Work::Kernel(ThreadKernel { launch, grid, body }),
        )
    }
}

impl ThreadKernel {
    pub(crate) fn execute(self, device: &Device, run: &mut Run, event: &Event) -> Result<()> {
        let (control, who) = (event.control()?, || self.launch.describe());
        let grid = self.grid.clone().map_err(|error| error.context(who()))?;
        let groups = grid.groups().map_err(|error| error.context(who()))?;
        let shared = &device.runtime().shared;
        let Some(workers) = &shared.workers[device.index()] else {
            fail!(InvalidOperation, "{} is a closure, which only a thread device can run", who());
        };

        let space = Span::covering(shared.engine.addresses());
        let named = self
            .launch
            .ranges
            .iter()
            .map(|(region, _)| Span::covering(region.addresses()).intersection(space));
        run.prepare(&named.filter(|span| !span.is_empty()).collect::<Vec<_>>(), self.launch.narrow);
        event.advance(Status::Running);

        let stride = self.stride(groups, workers.size());
        // Every worker writes these, so they are kept away from what the groups read.
        let (next, all_started) = &*CachePadded::<(AtomicUsize, AtomicUsize)>::default();
        let panic = OnceLock::new();
        workers.run(groups, Priority::Normal, &|| {
            let first = next.fetch_add(stride, Ordering::Relaxed);
            let mut started = 0;
            let ran = panic::catch_unwind(AssertUnwindSafe(|| {
                for index in (first..groups).take(stride).take_while(|_| !control.is_stopped()) {
                    started += 1;
                    (self.body)(&Group::new(index, grid, control));
                }
            }));
            if let Err(payload) = ran {
                _ = panic.set(panicked(&who(), payload));
                control.abort();
            }
            all_started.fetch_add(started, Ordering::Relaxed);
            started == stride
        });
        control.count_groups(all_started.load(Ordering::Relaxed));
        panic.into_inner().map_or_else(|| control.outcome(who), Err)
    }

    /// How many groups a worker takes at a time: enough to make taking them cheap, and few enough
    /// that the workers finish together and move through memory as one scan.
    fn stride(&self, groups: usize, workers: usize) -> usize {
        let largest = self.launch.ranges.iter().map(|(region, _)| region.bytes()).max();
        let bytes_per_group = largest.unwrap_or(0) / groups.max(1);
        (groups / (workers * 128)).min(MIB / bytes_per_group.max(1)).clamp(1, 1024)
    }
}
