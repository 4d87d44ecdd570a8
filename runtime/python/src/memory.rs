//! Ranges of bytes, and holds on them.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::exceptions::{PyBufferError, PyIndexError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use uvm_runtime::{RawBuffer, Region};

use crate::call;
use crate::dlpack::{self, Description};
use crate::ledger::Ledger;
use crate::loan::Loan;

/// Part of a buffer, which it keeps alive. It may be empty.
#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct Memory {
    pub(crate) buffer: RawBuffer,
    /// Shared by all the parts of the buffer.
    pub(crate) ledger: Arc<Ledger>,
    offset: usize,
    #[pyo3(get)]
    size: usize,
}

impl Memory {
    /// The first `size` bytes of `buffer`.
    pub(crate) fn new(buffer: RawBuffer, size: usize) -> Self {
        Self { buffer, ledger: Arc::default(), offset: 0, size }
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
        let (buffer, ledger) = (self.buffer.clone(), Arc::clone(&self.ledger));
        Ok(Self { buffer, ledger, offset: self.offset + offset, size })
    }

    /// Whether a block or a tensor keeps any of its chunks on a GPU.
    fn is_lent(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, || Ok(self.ledger.is_lent(self.into())))
    }

    /// Waits for the GPU work of ended blocks that a new use of this memory could race with.
    fn settle(&self, py: Python<'_>, writable: bool) -> PyResult<()> {
        call(py, || {
            self.ledger.conflicts(self.into(), writable).iter().try_for_each(|end| end.wait())
        })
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
