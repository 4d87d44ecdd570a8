//! The pager of `uvm.torch`.

#![allow(unsafe_code)]

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use uvm_offload::{CudaStream, ModuleId, Segment, Step, Use};

use super::Object;
use crate::call;
use crate::memory::Memory;
use crate::runtime::Device;

/// A function that returns the stream on which PyTorch computes, or none for a thread device.
#[derive(FromPyObject)]
pub(crate) struct CurrentStream(Option<Py<PyAny>>);

impl CurrentStream {
    pub(super) fn get(&self, py: Python<'_>) -> PyResult<Option<CudaStream>> {
        let handle = self.0.as_ref().map(|get| get.call0(py)?.extract::<usize>(py)).transpose()?;
        // SAFETY: PyTorch never destroys its streams, and the function asks for those of our GPU.
        Ok(handle.map(|handle| unsafe { CudaStream::new(handle) }))
    }
}

/// A use begins and ends within one native call, so Ctrl-C cannot come between.
#[pyclass(frozen, weakref, module = "uvm._native")]
pub(crate) struct Pager {
    pub(super) pager: uvm_offload::Pager,
    pub(super) stream: CurrentStream,
}

#[pymethods]
impl Pager {
    #[new]
    fn new(
        device: &Device,
        weights: &Bound<'_, Memory>,
        names: Vec<String>,
        root: ModuleId,
        expected: Vec<Step>,
        patience: f64,
        stream: CurrentStream,
    ) -> PyResult<Self> {
        let (device, buffer) = (device.0.clone(), weights.get().buffer.clone());
        let patience = Duration::from_secs_f64(patience);
        let new = || uvm_offload::Pager::new(device, buffer, names, root, expected, patience);
        Ok(Self { pager: call(weights.py(), new)?, stream })
    }

    fn budget(&self, py: Python<'_>) -> PyResult<usize> {
        call(py, || Ok(self.pager.budget()))
    }

    fn fits(&self, py: Python<'_>, step: Step) -> PyResult<bool> {
        call(py, || Ok(self.pager.fits(&step)))
    }

    fn keeps(&self, py: Python<'_>, step: Step) -> PyResult<bool> {
        call(py, || Ok(self.pager.keeps(&step)))
    }

    fn has_graphs(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, || Ok(self.pager.has_graphs()))
    }

    fn is_capturing(&self, py: Python<'_>) -> PyResult<bool> {
        let stream = self.stream.get(py)?;
        call(py, || Ok(self.pager.is_capturing(stream)))
    }

    fn foresee(&self, py: Python<'_>, step: Step) -> PyResult<()> {
        call(py, || {
            self.pager.foresee(step);
            Ok(())
        })
    }

    #[pyo3(signature = (step, written, operation, *args))]
    fn operate<'py>(
        &self,
        step: Step,
        written: Step,
        operation: &Object<'py>,
        args: &Bound<'py, PyTuple>,
    ) -> PyResult<Object<'py>> {
        let stream = self.stream.get(operation.py())?;
        let begun = call(operation.py(), || self.pager.operate(step, &written, stream))?;
        during(operation.py(), begun, || operation.call1(args))
    }

    #[pyo3(signature = (module, step, body, *args))]
    fn call<'py>(
        &self,
        module: ModuleId,
        step: Step,
        body: &Object<'py>,
        args: &Bound<'py, PyTuple>,
    ) -> PyResult<Object<'py>> {
        self.calling(body.py(), module, step, || body.call1(args))
    }

    /// Returns none, without calling `operation`, if `table` cannot be read where it is.
    #[pyo3(signature = (table, operation, *args))]
    fn look_up<'py>(
        &self,
        table: Step,
        operation: &Object<'py>,
        args: &Bound<'py, PyTuple>,
    ) -> PyResult<Option<Object<'py>>> {
        let stream = self.stream.get(operation.py())?;
        let begun = call(operation.py(), || self.pager.look_up(&table, stream))?;
        begun.map(|begun| during(operation.py(), begun, || operation.call1(args))).transpose()
    }

    fn expose(&self, py: Python<'_>, step: Step) -> PyResult<()> {
        let stream = self.stream.get(py)?;
        call(py, || self.pager.expose(step, stream))
    }

    fn rebudget(&self, py: Python<'_>, spare: isize) -> PyResult<bool> {
        let stream = self.stream.get(py)?;
        call(py, || self.pager.rebudget(spare, stream))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || {
            self.pager.close();
            Ok(())
        })
    }
}

impl Pager {
    /// Calls `body` as the call of `module`, whose own weights are `step`.
    pub(super) fn calling<T>(
        &self,
        py: Python<'_>,
        module: ModuleId,
        step: Step,
        body: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        let stream = self.stream.get(py)?;
        during(py, call(py, || self.pager.call(module, step, stream))?, body)
    }

    /// Calls `operation`, which reads `step`. Returns none if that does not fit.
    pub(super) fn reading<T>(
        &self,
        py: Python<'_>,
        step: &[Segment],
        operation: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<Option<T>> {
        let stream = self.stream.get(py)?;
        if self.pager.is_at_hand(step, stream) {
            return operation().map(Some);
        }
        let begun = call(py, || self.pager.try_operate(step.to_vec(), stream))?;
        begun.map(|begun| during(py, begun, operation)).transpose()
    }
}

/// Calls `body`, and ends `begun`. That may wait for another thread, which waits for the GPU.
fn during<T>(py: Python<'_>, begun: Use<'_>, body: impl FnOnce() -> T) -> T {
    let result = body();
    py.detach(|| drop(begun));
    result
}
