//! Streams of prefetches and copies, and their events.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::time::Duration;

use pyo3::prelude::*;
use uvm_runtime::{Batch, internal};

use crate::memory::Memory;
use crate::place::{Place, location};
use crate::{call, traced};

#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct Stream(ManuallyDrop<uvm_runtime::Stream>);

impl From<uvm_runtime::Stream> for Stream {
    fn from(stream: uvm_runtime::Stream) -> Self {
        Self(ManuallyDrop::new(stream))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the field.
        let stream = unsafe { ManuallyDrop::take(&mut self.0) };
        // Dropping a stream waits for its commands.
        Python::try_attach(|py| py.detach(|| drop(stream)));
    }
}

impl Stream {
    /// Queues `command`, and keeps `owners` until it has ended. PyO3 puts off the release of an
    /// object that is dropped without the GIL, so the stream's thread does not need it.
    fn queue(
        &self,
        py: Python<'_>,
        owners: Py<PyAny>,
        command: impl FnOnce() -> uvm_runtime::Result<uvm_runtime::Event> + Send,
    ) -> PyResult<Event> {
        traced(py, || command().inspect(|_| _ = self.0.release(owners))).map(Event)
    }
}

#[pymethods]
impl Stream {
    fn prefetch_batch(&self, py: Python<'_>, entries: Vec<(Py<Memory>, Place)>) -> PyResult<Event> {
        traced(py, || {
            let mut batch = Batch::new();
            for (memory, place) in &entries {
                batch.add(memory.get(), location(*place));
            }
            self.0.prefetch_batch(&batch)
        })
        .map(Event)
    }

    /// `owners` keep both ranges allocated.
    fn copy(
        &self,
        py: Python<'_>,
        to: usize,
        source: usize,
        nbytes: usize,
        owners: Py<PyAny>,
    ) -> PyResult<Event> {
        // SAFETY: the package passes the ranges of `owners`, which outlast the command.
        self.queue(py, owners, || unsafe { self.0.copy(pointer(to), pointer(source), nbytes) })
    }

    /// `owner` keeps the range allocated.
    fn fill(
        &self,
        py: Python<'_>,
        to: usize,
        nbytes: usize,
        pattern: &[u8],
        owner: Py<PyAny>,
    ) -> PyResult<Event> {
        // SAFETY: the package passes the range of `owner`, which outlasts the command.
        self.queue(py, owner, || unsafe { self.0.fill(pointer(to), nbytes, pattern) })
    }

    fn wait_for_gpu_at(&self, py: Python<'_>, address: usize) -> PyResult<()> {
        call(py, || internal::wait_for_gpu_at(self.0.runtime(), address))
    }

    fn wait_for(&self, py: Python<'_>, event: &Event) -> PyResult<Event> {
        call(py, || Ok(Event(self.0.wait_for(&event.0))))
    }

    fn record(&self, py: Python<'_>) -> PyResult<Event> {
        call(py, || Ok(Event(self.0.record())))
    }

    fn is_idle(&self) -> bool {
        self.0.is_idle()
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.0.synchronize())
    }
}

#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct Event(uvm_runtime::Event);

#[pymethods]
impl Event {
    fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    /// Sleeps until the command has ended, and leaves its failure unreported. Ctrl-C interrupts it.
    fn sleep(&self, py: Python<'_>) -> PyResult<()> {
        const BETWEEN_SIGNALS: Duration = Duration::from_millis(50);
        while !call(py, || Ok(internal::ends_within(&self.0, BETWEEN_SIGNALS)))? {
            py.check_signals()?;
        }
        Ok(())
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.0.wait())
    }

    /// In seconds.
    fn duration(&self, py: Python<'_>) -> PyResult<f64> {
        call(py, || Ok(self.0.duration()?.as_secs_f64()))
    }
}
