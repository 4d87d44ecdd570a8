//! Launching a kernel on a GPU: lend it its ranges, run it, and find out how it ended.

use std::ptr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use uvm::cuda::{Marker, Running};
use uvm::gang::HAND_OFF;
use uvm::{Borrower, Piece, ThreadId, fail};

use super::convoy::BRIEF;
use super::{Function, Geometry, GpuStream, Leader, Params};
use crate::stream::{Uses, Work};
use crate::{Access, Device, Event, Launch, Result, Status, Stream};

/// A kernel that is queued for a GPU.
pub(crate) struct GpuKernel {
    /// Set if it was started ahead of its turn. It goes first: dropping the others may wait for kernels.
    flight: Option<Flight>,
    launch: Launch,
    /// A launch that is wrong fails in its turn, like any other command.
    pieces: Result<Vec<(Piece, Access)>>,
    function: Function,
    geometry: Geometry,
    params: Params,
    submitter: ThreadId,
    device: Device,
    /// The stream's own, made on first use.
    gpu_stream: Arc<OnceLock<GpuStream>>,
}

/// A kernel that was handed to the driver. Its loan must outlast it, whatever else fails.
struct Flight {
    /// None once it is known to be reached.
    end: Option<Result<Marker>>,
    /// When it began to run. That is not known for one that follows another.
    since: Option<Instant>,
    _running: Running,
    _loan: uvm::Loan,
}

/// What a look finds of a kernel that the driver has. A fault is left for executing it to find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Running,
    /// It began too recently to have ended long ago.
    JustEnded,
    EndedUnseen,
}

impl Stream {
    /// Queues `function` on this stream's GPU.
    ///
    /// It may touch the ranges that `launch` names, or if that names none, all of the runtime's
    /// allocations. They may be of any size: what is worth having on the GPU is brought there first,
    /// and the rest is reached in place. A touch from the host waits until the kernel has ended. The
    /// event fails, before the kernel starts, if the host cannot back or pin what stays there.
    ///
    /// # Safety
    ///
    /// `params` match the kernel's signature. It touches no managed memory but those ranges, and
    /// writes none that is named only for reading. What it writes is not otherwise in use, except
    /// through atomics, until it has ended. `UVM_CHECK=1` makes a stray access an error.
    pub unsafe fn launch_cuda(
        &self,
        launch: Launch,
        function: &Function,
        geometry: Geometry,
        params: Params,
    ) -> Event {
        let pieces = if launch.ranges.is_empty() && !launch.narrow {
            Ok(self.device().everything())
        } else {
            self.device().pieces(&launch.ranges)
        };
        // Force-host memory need not be named, so the kernel may be using any of it.
        let uses = if launch.narrow { launch.named_uses() } else { Uses::Anything };
        let event = Event::for_kernel(geometry.grid.groups().unwrap_or(0));
        let (mut launch, function, submitter) =
            (launch.or_named(function.name()), function.clone(), ThreadId::current());
        launch.note_caller(self.device());
        self.submit(
            event,
            uses,
            Work::Gpu(Box::new(GpuKernel {
                launch,
                pieces,
                function,
                geometry,
                params,
                submitter,
                device: self.device().clone(),
                gpu_stream: Arc::clone(&self.gpu_stream),
                flight: None,
            })),
        )
    }
}

impl GpuKernel {
    /// Hands the kernel to the driver, if that needs no waiting. Nothing is ahead of it in its stream
    /// but the kernels that `leader` is the last of. Returns what the next kernel may follow.
    ///
    /// Any thread may call it. The stream's own may be asleep, and waking that can take longer than a
    /// kernel.
    pub(crate) fn start_if_ready(
        &mut self,
        event: &Event,
        leader: Option<Leader>,
    ) -> Option<Leader> {
        let engine = &self.device.runtime().shared.engine;
        let (gpu_stream, pieces) = (self.gpu_stream.get()?, self.pieces.as_ref().ok()?);
        let lent: Vec<_> = pieces.iter().map(|(piece, _)| piece.addresses()).collect();
        let may_start = ptr::eq(gpu_stream.context, self.function.context())
            && self.geometry.grid.groups().is_ok_and(|groups| groups > 0)
            && event.control().is_ok_and(|control| !control.is_stopped())
            && leader.as_ref().is_none_or(|leader| !self.is_controlled() && leader.lent == lent);
        let running = may_start.then(|| gpu_stream.context.try_run())??;
        let loan = engine.lend_if_ready(self.device.index(), pieces, self.submitter)?;
        match &leader {
            Some(leader) if !leader.commit() => return None,
            Some(_) => {}
            None => event.advance(Status::Running),
        }
        let flight = self.flight.insert(self.take_off(gpu_stream, loan, running));
        flight.since.take_if(|_| leader.is_some());
        let leads = matches!(flight.end, Some(Ok(_))) && !self.is_controlled();
        (leads && self.function.was_brief().load(Ordering::Relaxed)).then(|| Leader {
            context: gpu_stream.context,
            event: event.clone(),
            lent,
        })
    }

    pub(crate) fn has_started(&self) -> bool {
        self.flight.is_some()
    }

    /// Whether a kernel that was started has ended well. It has if it `is_passed` by a later one.
    pub(crate) fn has_ended(&mut self, is_passed: bool) -> bool {
        self.flight.as_mut().is_some_and(|Flight { end, .. }| {
            end.take_if(|end| end.as_ref().is_ok_and(|end| is_passed || end.is_reached()));
            end.is_none()
        })
    }

    /// Looks at a kernel that was started with none ahead of it. If it has ended, executing it needs
    /// no waiting.
    pub(crate) fn progress(&mut self) -> Progress {
        let Some(Flight { since: Some(since), .. }) = self.flight else {
            return Progress::Running;
        };
        let (has_ended, age) = (self.has_ended(false), since.elapsed());
        if age >= BRIEF {
            self.function.was_brief().store(false, Ordering::Relaxed);
        }
        match has_ended {
            false => Progress::Running,
            true if age < HAND_OFF => Progress::JustEnded,
            true => Progress::EndedUnseen,
        }
    }

    pub(crate) fn execute(mut self, event: &Event) -> Result<()> {
        let (control, traced) = (event.control()?, self.launch.begin(&self.device));
        let ran = self.launch_and_wait(event);
        let who = || self.launch.describe();
        let outcome = ran.map_err(|error| error.context(who())).and_then(|()| control.outcome(who));
        crate::trace::end_kernel(traced, event, &outcome);
        outcome
    }

    fn launch_and_wait(&mut self, event: &Event) -> Result<()> {
        let (context, control) = (self.device.context()?, event.control()?);
        if !ptr::eq(context, self.function.context()) {
            fail!(InvalidValue, "it was loaded on another GPU");
        }
        let gpu_stream = match self.gpu_stream.get() {
            Some(gpu_stream) => gpu_stream,
            None => GpuStream::new(context)
                .map(|gpu_stream| self.gpu_stream.get_or_init(|| gpu_stream))?,
        };
        let pieces = std::mem::replace(&mut self.pieces, Ok(Vec::new()))?;
        let flight = match self.flight.take() {
            Some(flight) => flight,
            None if self.geometry.grid.groups()? == 0 || control.is_stopped() => return Ok(()),
            None => {
                let (engine, borrower) =
                    (&self.device.runtime().shared.engine, Borrower::WorkOf(self.submitter));
                let loan = engine.lend(self.device.index(), pieces, borrower)?;
                self.take_off(gpu_stream, loan, context.run())
            }
        };
        event.advance(Status::Running);
        if let Some(end) = &flight.end {
            let since = flight.since.unwrap_or_else(Instant::now);
            let end = end.as_ref().map_err(Clone::clone);
            end.and_then(|end| gpu_stream.watch(end, self.is_controlled().then_some(control)))
                .inspect_err(|_| _ = gpu_stream.kernels.synchronize("running"))?;
            self.function.was_brief().store(since.elapsed() < BRIEF, Ordering::Relaxed);
        }
        if self.is_controlled() {
            return gpu_stream.collect(control);
        }
        control.count_groups(control.groups_total());
        Ok(())
    }

    fn is_controlled(&self) -> bool {
        self.params.has_control()
    }

    fn take_off(&self, gpu_stream: &GpuStream, loan: uvm::Loan, running: Running) -> Flight {
        let end = gpu_stream.context.within(|| {
            let ready = if self.is_controlled() { gpu_stream.reset() } else { Ok(()) };
            ready.and_then(|()| self.start(gpu_stream)).and_then(|()| gpu_stream.kernels.mark())
        });
        Flight { end: Some(end), since: Some(Instant::now()), _running: running, _loan: loan }
    }

    fn start(&self, gpu_stream: &GpuStream) -> Result<()> {
        let control = if self.is_controlled() { gpu_stream.control()? } else { 0 };
        // SAFETY: the caller of `launch_cuda` vouched for the parameters and for the kernel.
        unsafe {
            self.function.start(gpu_stream.kernels.raw(), self.geometry, &self.params, control)
        }
    }
}
