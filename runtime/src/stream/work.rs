//! What a command does, and how a failure carries over to the commands behind it.

use std::panic::{self, AssertUnwindSafe};

use uvm::Run;

use super::{Event, Status};
use crate::cuda::GpuKernel;
use crate::kernel::{self, ThreadKernel};
use crate::{Device, Error, ErrorKind, Result};

pub(crate) enum Work {
    /// Skipped after a failure.
    Kernel(ThreadKernel),
    /// Skipped after a failure.
    Gpu(Box<GpuKernel>),
    /// Skipped after a failure.
    Task(Box<dyn FnOnce() -> Result<()> + Send>),
    Wait(Event),
    Release(Box<dyn Send>),
    /// Ends with the stream's failure, and clears it.
    Synchronize,
    /// Ends with the stream's failure, and keeps it. With no scope open, it becomes `Synchronize`.
    Report,
}

impl Work {
    /// Whether all that it does is to tell of the stream's failure.
    pub(super) fn is_question(&self) -> bool {
        matches!(self, Self::Synchronize | Self::Report)
    }

    /// How a question ends.
    pub(super) fn answer(&self, failure: &mut Option<Error>) -> Result<()> {
        let told = if matches!(self, Self::Synchronize) { failure.take() } else { failure.clone() };
        told.map_or(Ok(()), Err)
    }

    /// Does it, and keeps the stream's unreported `failure` up to date. A thread kernel joins `run`,
    /// or begins it.
    pub(super) fn perform(
        self,
        event: &Event,
        failure: &mut Option<Error>,
        device: &Device,
        run: &mut Option<Run>,
    ) -> Result<()> {
        event.advance(Status::Submitted);
        if self.is_question() {
            return self.answer(failure);
        }
        let skipped = |cause: &Error| {
            ErrorKind::Skipped.error(format_args!("skipped after an earlier failure: {cause}"))
        };
        // Dropping a closure runs the program's code too.
        let performed = panic::catch_unwind(AssertUnwindSafe(|| match (self, &*failure) {
            (Self::Gpu(kernel), _) if kernel.has_started() => kernel.execute(event),
            (Self::Kernel(_) | Self::Gpu(_) | Self::Task(_), Some(cause)) => Err(skipped(cause)),
            (Self::Kernel(mut kernel), None) => {
                let traced = kernel.launch.begin(device);
                let engine = &device.runtime().shared.engine;
                let run = run.get_or_insert_with(|| engine.start_run(device.index()));
                let outcome = kernel.execute(device, run, event);
                crate::trace::end_kernel(traced, event, &outcome);
                outcome
            }
            (Self::Gpu(kernel), None) => kernel.execute(event),
            (Self::Task(task), None) => {
                event.advance(Status::Running);
                task()
            }
            (Self::Wait(other), _) => {
                if let Err(cause) = other.wait_anywhere() {
                    failure.get_or_insert_with(|| skipped(&cause));
                }
                Ok(())
            }
            (Self::Release(value), _) => {
                drop(value);
                Ok(())
            }
            (Self::Synchronize | Self::Report, _) => Ok(()),
        }));
        let outcome =
            performed.unwrap_or_else(|payload| Err(kernel::panicked("a command", payload)));
        if let Err(error) = &outcome {
            failure.get_or_insert_with(|| error.clone());
        }
        outcome
    }
}
