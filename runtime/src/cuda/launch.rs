//! Launching a kernel on a GPU: lend it its ranges, run it, and find out how it ended.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, OnceLock};

use uvm::cuda::{Marker, Running, sys as cu};
use uvm::{Borrower, Piece, ThreadId, fail};

use super::{Function, GpuStream};
use crate::stream::{Uses, Work};
use crate::{Access, Device, Event, Grid, Launch, Result, Status, Stream};

/// The shape of a launch. A CUDA block is a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Geometry {
    grid: Grid,
    block: Grid,
    shared_memory: usize,
}

impl Geometry {
    /// A `grid` of blocks, each with `block` threads.
    pub fn new(grid: impl Into<Grid>, block: impl Into<Grid>) -> Self {
        Self { grid: grid.into(), block: block.into(), shared_memory: 0 }
    }

    /// Gives each block `bytes` of dynamic shared memory.
    pub fn shared_memory(self, bytes: usize) -> Self {
        Self { shared_memory: bytes, ..self }
    }
}

/// A kernel's parameters, in order. They are copied.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Params(
    /// None stands for the control record.
    Vec<Option<Vec<u8>>>,
);

impl Params {
    /// No parameters.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a pointer. What it points to must also be named by the [`Launch`].
    pub fn pointer<T>(self, pointer: *const T) -> Self {
        self.value(pointer.expose_provenance())
    }

    /// Adds a number or a plain struct.
    pub fn value(self, value: impl bytemuck::NoUninit) -> Self {
        self.bytes(bytemuck::bytes_of(&value))
    }

    /// Adds one parameter, given as its bytes.
    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.push(Some(bytes.to_vec()));
        self
    }

    /// Adds the `uvm_control *` that [`uvm_device.cuh`](super::HEADER) needs.
    pub fn control(mut self) -> Self {
        self.0.push(None);
        self
    }
}

/// A kernel that is queued for a GPU.
pub(crate) struct GpuKernel {
    /// Set if the submitter started it. It goes first: dropping the others may wait for kernels.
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
    end: Result<Marker>,
    _running: Running,
    _loan: uvm::Loan,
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
    /// Starts the kernel on the submitter's thread, if that needs no waiting. Nothing is ahead of
    /// it, so the stream's thread may be asleep, and waking that can take longer than a kernel.
    pub(crate) fn start_if_ready(&mut self, event: &Event) {
        let engine = &self.device.runtime().shared.engine;
        let (Some(gpu_stream), Ok(pieces)) = (self.gpu_stream.get(), &self.pieces) else { return };
        if ptr::eq(gpu_stream.context, self.function.context())
            && self.geometry.grid.groups().is_ok_and(|groups| groups > 0)
            && let Some(running) = gpu_stream.context.try_run()
            && let Some(loan) = engine.lend_if_ready(self.device.index(), pieces)
        {
            self.flight = Some(self.take_off(gpu_stream, event, loan, running));
        }
    }

    pub(crate) fn execute(mut self, event: &Event) -> Result<()> {
        let (control, who) = (event.control()?, self.launch.describe());
        let traced = self.launch.begin(&self.device);
        let ran = self.launch_and_wait(event).map_err(|error| error.context(&who));
        let outcome = ran.and_then(|()| control.outcome(&who));
        crate::trace::end_kernel(traced, event, &outcome);
        outcome
    }

    fn launch_and_wait(mut self, event: &Event) -> Result<()> {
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
                self.take_off(gpu_stream, event, loan, context.run())
            }
        };
        let end = flight.end.as_ref().map_err(Clone::clone);
        end.and_then(|end| gpu_stream.watch(end, self.is_controlled().then_some(control)))
            .inspect_err(|_| _ = gpu_stream.kernels.synchronize("running"))?;
        if self.is_controlled() {
            return gpu_stream.collect(control);
        }
        control.count_groups(control.groups_total());
        Ok(())
    }

    fn is_controlled(&self) -> bool {
        self.params.0.contains(&None)
    }

    fn take_off(
        &self,
        gpu_stream: &GpuStream,
        event: &Event,
        loan: uvm::Loan,
        running: Running,
    ) -> Flight {
        event.advance(Status::Running);
        let ready = if self.is_controlled() { gpu_stream.reset() } else { Ok(()) };
        let end =
            ready.and_then(|()| self.start(gpu_stream)).and_then(|()| gpu_stream.kernels.mark());
        Flight { end, _running: running, _loan: loan }
    }

    fn start(&self, gpu_stream: &GpuStream) -> Result<()> {
        let Geometry { grid, block, shared_memory } = self.geometry;
        let narrow = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
        let ([gx, gy, gz], [bx, by, bz]) = (grid.size().map(narrow), block.size().map(narrow));
        let (function, shared) = (self.function.raw(), narrow(shared_memory));
        self.function.allow_shared_memory(shared_memory)?;
        let control = if self.is_controlled() { gpu_stream.control()? } else { 0 }.to_ne_bytes();
        let params = self.params.0.iter().map(|param| param.as_deref().unwrap_or(&control));
        let mut params: Vec<*mut c_void> =
            params.map(|bytes| bytes.as_ptr().cast_mut().cast()).collect();
        // SAFETY: the caller of `launch_cuda` vouched for the parameters and for the kernel.
        let launched = gpu_stream.context.call("starting", || unsafe {
            cu::cuLaunchKernel(
                function,
                gx,
                gy,
                gz,
                bx,
                by,
                bz,
                shared,
                gpu_stream.kernels.raw(),
                params.as_mut_ptr(),
                ptr::null_mut(),
            )
        });
        launched.map_err(|error| {
            error.context(format_args!("{:?} blocks of {:?} threads", grid.size(), block.size()))
        })
    }
}
