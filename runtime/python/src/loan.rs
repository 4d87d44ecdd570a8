//! A loan that is shared by a `with` block and the tensors made in it.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use uvm_runtime::Region;

use crate::ledger::Ledger;

/// What the block and the tensors share. The loan begins to end when this is dropped.
pub(crate) struct SharedLoan {
    loan: Option<uvm_runtime::Loan>,
    region: Region,
    writable: bool,
    /// None for a thread device, whose loans do not keep the host out.
    ledger: Option<Arc<Ledger>>,
}

impl Drop for SharedLoan {
    fn drop(&mut self) {
        if let Some((loan, ledger)) = self.loan.take().zip(self.ledger.as_ref()) {
            ledger.end(self.region, self.writable, loan);
        }
    }
}

/// The block's share of a loan, until the block ends.
#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct Loan(Mutex<Option<Arc<SharedLoan>>>);

impl Loan {
    pub(crate) fn new(
        loan: uvm_runtime::Loan,
        region: Region,
        writable: bool,
        ledger: Option<Arc<Ledger>>,
    ) -> Self {
        ledger.iter().for_each(|ledger| ledger.begin(region));
        Self(Mutex::new(Some(Arc::new(SharedLoan { loan: Some(loan), region, writable, ledger }))))
    }

    pub(crate) fn share(&self) -> PyResult<Arc<SharedLoan>> {
        let ended = || PyBufferError::new_err("the `with` block that lent this array has ended");
        self.0.lock().clone().ok_or_else(ended)
    }
}

#[pymethods]
impl Loan {
    /// Gives up the block's share.
    fn close(&self, py: Python<'_>) {
        let share = self.0.lock().take();
        py.detach(|| drop(share));
    }
}
