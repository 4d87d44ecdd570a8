//! Finding the line of the program that called the package.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString};
use uvm_runtime::trace::Caller;

/// The file and line of the innermost frame that is not the package's. Every loan calls this, so
/// it runs no Python code.
pub(crate) fn find(py: Python<'_>) -> PyResult<Caller> {
    static GET_FRAME: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let mut frame = GET_FRAME.import(py, "sys", "_getframe")?.call0()?;
    while !frame.is_none() {
        if !is_ours(&frame)? {
            let file = frame.getattr(intern!(py, "f_code"))?.getattr(intern!(py, "co_filename"))?;
            let line: Option<u32> = frame.getattr(intern!(py, "f_lineno"))?.extract()?;
            let file = file.cast::<PyString>()?.to_string_lossy().into_owned();
            return Ok(Caller::Source { file, line: line.unwrap_or(0) });
        }
        frame = frame.getattr(intern!(py, "f_back"))?;
    }
    Ok(Caller::Source { file: "<unknown>".to_owned(), line: 0 })
}

/// Whether `frame` is in the package, or in `contextlib`, which calls the package's generators.
fn is_ours(frame: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = frame.py();
    let globals = frame.getattr(intern!(py, "f_globals"))?;
    let name = globals.cast::<PyDict>()?.get_item(intern!(py, "__name__"))?;
    let name = name.as_ref().and_then(|name| name.cast::<PyString>().ok()?.to_str().ok());
    Ok(matches!(name.and_then(|name| name.split('.').next()), Some("uvm" | "contextlib")))
}
