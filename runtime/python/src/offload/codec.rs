//! Packing and unpacking weights.

#![allow(unsafe_code)]

use std::ops::Range;
use std::{ptr, slice};

use pyo3::prelude::*;
use uvm_offload::Step;
use uvm_offload::codec::{self, Job};

use super::Pager;
use crate::call;
use crate::runtime::Device;

/// The address and the size of memory that the caller keeps alive, and leaves alone, during a call.
#[derive(Clone, Copy, FromPyObject)]
pub(crate) struct Extent(usize, usize);

impl Extent {
    pub(super) fn addresses(self) -> Range<usize> {
        self.0..self.0 + self.1
    }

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
pub(crate) struct Unpacker(pub(super) codec::Unpacker);

#[pymethods]
impl Unpacker {
    #[new]
    fn new(py: Python<'_>, device: &Device) -> PyResult<Self> {
        call(py, || codec::Unpacker::new(&device.0)).map(Self)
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
        let job = Job { packed: packed.addresses(), stride, numbers: to.addresses() };
        call(py, || {
            let Some(_lent) = pager.try_operate(step, stream)? else { return Ok(false) };
            // SAFETY: the package passes aligned memory of the device, which is in the step or is a
            // tensor's. Loans end, and PyTorch reuses tensors, in the order of the stream.
            unsafe { self.0.run(&[job], stream) }.map(|()| true)
        })
    }
}
