//! Ranges of bytes, and holds on them.

use parking_lot::Mutex;
use pyo3::exceptions::{PyBufferError, PyIndexError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use uvm_runtime::{RawBuffer, Region};

use crate::dlpack::{self, Description};
use crate::loan::Loan;

/// Part of a buffer, which it keeps alive. It may be empty.
#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct Memory {
    buffer: RawBuffer,
    offset: usize,
    #[pyo3(get)]
    size: usize,
}

impl Memory {
    /// The first `size` bytes of `buffer`.
    pub(crate) fn new(buffer: RawBuffer, size: usize) -> Self {
        Self { buffer, offset: 0, size }
    }

    fn pointer(&self) -> *mut u8 {
        self.buffer.as_ptr().wrapping_add(self.offset)
    }
}

impl From<&Memory> for Region {
    fn from(memory: &Memory) -> Self {
        Self::new(memory.pointer(), memory.size)
    }
}

#[pymethods]
impl Memory {
    #[getter]
    fn address(&self) -> usize {
        self.pointer().expose_provenance()
    }

    #[getter]
    fn is_force_host(&self) -> bool {
        self.buffer.is_force_host()
    }

    fn part(&self, offset: usize, size: usize) -> PyResult<Self> {
        if offset.checked_add(size).is_none_or(|end| end > self.size) {
            let why = format!("{size} bytes from {offset} on are not within {}", self.size);
            return Err(PyIndexError::new_err(why));
        }
        Ok(Self { buffer: self.buffer.clone(), offset: self.offset + offset, size })
    }

    /// A DLPack capsule. Its tensor keeps the memory alive, and `loan` from ending.
    fn export<'py>(
        &self,
        py: Python<'py>,
        description: Description,
        loan: Option<&Loan>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        if description.size() != Some(self.size) {
            return Err(PyBufferError::new_err("the shape does not match the memory"));
        }
        let owner = (loan.map(Loan::share).transpose()?, self.buffer.clone());
        dlpack::export(py, self.pointer(), description, Box::new(owner))
    }
}

#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct Hold(Mutex<Option<uvm_runtime::Hold>>);

impl From<uvm_runtime::Hold> for Hold {
    fn from(hold: uvm_runtime::Hold) -> Self {
        Self(Mutex::new(Some(hold)))
    }
}

#[pymethods]
impl Hold {
    fn release(&self, py: Python<'_>) {
        py.detach(|| *self.0.lock() = None);
    }
}
