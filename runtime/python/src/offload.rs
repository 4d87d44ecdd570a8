//! The pager and the codec of `uvm.torch`.

#![allow(unsafe_code)]

use std::time::Duration;
use std::{ptr, slice};

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use uvm_offload::{CudaStream, ModuleId, Step, Use, codec};

use crate::call;
use crate::memory::Memory;
use crate::runtime::Device;

/// A function that returns the stream on which PyTorch computes, or none for a thread device.
#[derive(FromPyObject)]
pub(crate) struct CurrentStream(Option<Py<PyAny>>);

impl CurrentStream {
    fn get(&self, py: Python<'_>) -> PyResult<Option<CudaStream>> {
        let handle = self.0.as_ref().map(|get| get.call0(py)?.extract::<usize>(py)).transpose()?;
        // SAFETY: PyTorch never destroys its streams, and the function asks for those of our GPU.
        Ok(handle.map(|handle| unsafe { CudaStream::new(handle) }))
    }
}

/// A use begins and ends within one native call, so Ctrl-C cannot come between.
#[pyclass(frozen, weakref, module = "uvm._native")]
pub(crate) struct Pager {
    pager: uvm_offload::Pager,
    stream: CurrentStream,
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

    fn is_calling(&self) -> bool {
        self.pager.is_calling()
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
        operation: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let stream = self.stream.get(operation.py())?;
        during(
            call(operation.py(), || self.pager.operate(step, &written, stream))?,
            operation,
            args,
        )
    }

    #[pyo3(signature = (module, step, body, *args))]
    fn call<'py>(
        &self,
        module: ModuleId,
        step: Step,
        body: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let stream = self.stream.get(body.py())?;
        during(call(body.py(), || self.pager.call(module, step, stream))?, body, args)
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

/// Calls `body`, and ends `begun`. That may wait for another thread, which waits for the GPU.
fn during<'py>(
    begun: Use<'_>,
    body: &Bound<'py, PyAny>,
    args: &Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    let result = body.call1(args);
    body.py().detach(|| drop(begun));
    result
}

/// The address and the size of memory that the caller keeps alive, and leaves alone, during a call.
#[derive(Clone, Copy, FromPyObject)]
pub(crate) struct Extent(usize, usize);

impl Extent {
    /// # Safety
    ///
    /// It is on the host and aligned for `T`, which is an integer, and `'a` ends with the call.
    unsafe fn read<'a, T>(self) -> &'a [T] {
        // SAFETY: passed on to the caller.
        unsafe {
            slice::from_raw_parts(ptr::with_exposed_provenance(self.0), self.1 / size_of::<T>())
        }
    }

    /// # Safety
    ///
    /// As [`read`](Self::read).
    unsafe fn write<'a, T>(self) -> &'a mut [T] {
        let start = ptr::with_exposed_provenance_mut(self.0);
        // SAFETY: passed on to the caller.
        unsafe { slice::from_raw_parts_mut(start, self.1 / size_of::<T>()) }
    }
}

#[pyfunction]
pub(crate) fn stride(py: Python<'_>, numbers: Extent) -> usize {
    // SAFETY: the package passes a CPU tensor of 16-bit numbers.
    py.detach(|| codec::stride(unsafe { numbers.read() }))
}

#[pyfunction]
pub(crate) fn packed_size(py: Python<'_>, numbers: Extent, stride: usize) -> usize {
    // SAFETY: the package passes a CPU tensor of 16-bit numbers.
    py.detach(|| codec::packed_size(unsafe { numbers.read() }, stride))
}

#[pyfunction]
pub(crate) fn pack(py: Python<'_>, numbers: Extent, stride: usize, to: Extent) {
    // SAFETY: the package passes a CPU tensor of 16-bit numbers, and an array that it holds.
    py.detach(|| unsafe { codec::pack(numbers.read(), stride, to.write()) });
}

/// Unpacks on one device.
#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct Unpacker(Option<codec::Unpacker>);

#[pymethods]
impl Unpacker {
    #[new]
    fn new(py: Python<'_>, device: &Device) -> PyResult<Self> {
        let load = || device.0.ordinal().map(|_| codec::Unpacker::new(&device.0)).transpose();
        call(py, load).map(Self)
    }

    /// Unpacks while `pager` has `step` on the device. Returns false if that does not fit.
    fn unpack(
        &self,
        pager: &Bound<'_, Pager>,
        step: Step,
        packed: Extent,
        stride: usize,
        to: Extent,
    ) -> PyResult<bool> {
        let (py, Pager { pager, stream }) = (pager.py(), pager.get());
        let stream = stream.get(py)?;
        call(py, || {
            if !pager.fits(&step) {
                return Ok(false);
            }
            let _lent = pager.operate(step, &[], stream)?;
            // SAFETY: the package passes aligned memory of the device, which is in the step or is a
            // tensor's. Loans end, and PyTorch reuses tensors, in the order of the stream.
            unsafe {
                match self.0.as_ref().zip(stream) {
                    Some((kernel, stream)) => kernel.queue(stream, packed.0, stride, to.0, to.1)?,
                    None => codec::unpack(packed.read(), stride, to.write()),
                }
            }
            Ok(true)
        })
    }
}
