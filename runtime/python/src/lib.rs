//! `uvm._native`: the runtime, as the Python package beside it sees it.
//!
//! This layer knows bytes, and the package adds shapes, dtypes and documentation. Whatever can wait
//! goes through [`call`], which releases the GIL. The runtime's threads never need it.

mod caller;
mod dlpack;
mod ledger;
mod loan;
mod memory;
mod offload;
mod place;
mod runtime;
mod stream;

use pyo3::prelude::*;
use uvm_runtime::internal;
use uvm_runtime::trace;
use uvm_runtime::{Error, Result};

mod exceptions {
    pyo3::import_exception!(uvm._errors, Error);
}

fn raise(error: Error) -> PyErr {
    exceptions::Error::new_err((error.to_string(), error.code()))
}

/// Runs `work` without the GIL, and turns its failure into a `uvm.Error`.
fn call<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    internal::check_process().and_then(|()| py.detach(work)).map_err(raise)
}

/// As [`call`], for a request that a trace should blame on the program's own line.
fn traced<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    if trace::is_enabled() { named(py, work) } else { call(py, work) }
}

/// As [`traced`], even with no trace. A loan needs its line for the warning that it is not ending.
fn named<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    trace::with_caller(caller::find(py)?, || call(py, work))
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;
    use uvm_runtime::internal;

    #[pymodule_export]
    use crate::{
        loan::Loan,
        memory::{Hold, Memory},
        offload::{Call, Pager, Shortcuts, Stage, StandIn, Unpacker, pack, packed_size, stride},
        runtime::{Device, DeviceConfig, Runtime},
        stream::{Event, Stream},
    };

    #[pymodule_export]
    const CHUNK_SIZE: usize = uvm_runtime::CHUNK_SIZE;

    #[pymodule_export]
    const PIECE: usize = uvm_offload::codec::PIECE;

    #[pymodule_export]
    const BLOCK_BYTES: usize = uvm_offload::codec::BLOCK_BYTES;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn parse_size(text: &str) -> PyResult<usize> {
        uvm_runtime::parse_size(text).map_err(crate::raise)
    }

    #[pyfunction]
    fn format_size(bytes: usize) -> String {
        internal::Bytes(bytes).to_string()
    }

    #[pyfunction]
    fn available_memory() -> usize {
        internal::machine::available_memory()
    }

    /// The package calls this before it hands out a view.
    #[pyfunction]
    fn check_process() -> PyResult<()> {
        internal::reclaim_signal();
        internal::check_process().map_err(crate::raise)
    }
}
