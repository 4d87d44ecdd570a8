//! A loan that is shared by a `with` block and the tensors made in it.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use uvm_runtime::Event;

use crate::call;

/// Set when the last share has gone. The event then follows the device's remaining work.
type Ending = Arc<OnceLock<Event>>;

/// What the block and the tensors share.
pub(crate) struct Claim {
    loan: Option<uvm_runtime::Loan>,
    ending: Ending,
}

impl Drop for Claim {
    fn drop(&mut self) {
        // A tensor may have been used on any stream, even one that no longer exists.
        if let Some(loan) = self.loan.take() {
            _ = self.ending.set(loan.end_after_all());
        }
    }
}

#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct Loan {
    /// The block's share.
    claim: Mutex<Option<Arc<Claim>>>,
    ending: Ending,
}

impl From<uvm_runtime::Loan> for Loan {
    fn from(loan: uvm_runtime::Loan) -> Self {
        let ending = Ending::default();
        let claim = Claim { loan: Some(loan), ending: Arc::clone(&ending) };
        Self { claim: Mutex::new(Some(Arc::new(claim))), ending }
    }
}

impl Loan {
    pub(crate) fn share(&self) -> PyResult<Arc<Claim>> {
        let ended = || PyBufferError::new_err("the `with` block that lent this array has ended");
        self.claim.lock().clone().ok_or_else(ended)
    }
}

#[pymethods]
impl Loan {
    /// Gives up the block's share.
    fn close(&self, py: Python<'_>) {
        let claim = self.claim.lock().take();
        py.detach(|| drop(claim));
    }

    /// Whether the block or a tensor still has a share.
    fn is_shared(&self) -> bool {
        self.ending.get().is_none()
    }

    fn is_finished(&self) -> bool {
        self.ending.get().is_some_and(Event::is_finished)
    }

    /// Waits for the end of a loan that is no longer shared.
    fn settle(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.ending.get().map_or(Ok(()), Event::wait))
    }
}
