//! Calling a module with its own weights on the device, for kernels that take their addresses.

use pyo3::exceptions::PyReferenceError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyWeakrefReference};
use pyo3::{PyTraverseError, PyVisit, intern};
use uvm_offload::Step;

use super::{Object, Pager, Shortcuts};

/// What PyTorch calls in place of a module's hooks and `forward`.
#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct Call {
    /// A strong reference would keep the GPU's memory until Python next collects cycles.
    module: Py<PyWeakrefReference>,
    /// What `Module.compile` has made of it.
    compiled: Option<Py<PyAny>>,
    /// Those of its own weights.
    homes: Vec<Py<PyAny>>,
    pager: Py<Pager>,
    shortcuts: Py<Shortcuts>,
    /// Takes over a call from outside the model, and has [`run`](Self::run) do it.
    run_pass: Py<PyAny>,
}

#[pymethods]
impl Call {
    #[new]
    fn new(
        module: &Object<'_>,
        homes: Vec<Py<PyAny>>,
        pager: Py<Pager>,
        shortcuts: Py<Shortcuts>,
        run_pass: Py<PyAny>,
    ) -> PyResult<Self> {
        let compiled = module.getattr("_compiled_call_impl")?.extract()?;
        let module = PyWeakrefReference::new(module)?.unbind();
        Ok(Self { module, compiled, homes, pager, shortcuts, run_pass })
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let (py, call) = (this.py(), this.get());
        call.shortcuts.get().uncompiled(py, || match call.pager.get().pager.is_calling() {
            true => call.within_pass(args, kwargs),
            false => call.run_pass.bind(py).call1((this, args, kwargs)),
        })
    }

    /// What is compiled refers to the module, whose attributes have this.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.compiled)
    }

    fn run<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let module = self.module(args.py())?;
        self.keeping(&module, || self.body(&module, args, kwargs))
    }
}

impl Call {
    fn within_pass<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let module = self.module(args.py())?;
        let body = || self.body(&module, args, kwargs);
        if self.homes.is_empty() {
            return body();
        }
        let product = match kwargs.is_none_or(|it| it.is_empty()) && self.compiled.is_none() {
            true => self.shortcuts.get().product(&module, args)?,
            false => None,
        };
        let Some(product) = product else { return self.keeping(&module, body) };
        let compute = || product.compute()?.map_or_else(body, Ok);
        if product.is_of_a_copy() { compute() } else { self.keeping(&module, compute) }
    }

    fn module<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let gone = || PyReferenceError::new_err("the offloaded module no longer exists");
        self.module.bind(py).upgrade().ok_or_else(gone)
    }

    fn body<'py>(
        &self,
        module: &Object<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        match &self.compiled {
            Some(compiled) => compiled.bind(module.py()).call(args, kwargs),
            None => module.call_method(intern!(module.py(), "_call_impl"), args, kwargs),
        }
    }

    fn keeping<'py>(
        &self,
        module: &Object<'py>,
        body: impl FnOnce() -> PyResult<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let (py, mut step) = (module.py(), Step::new());
        for home in &self.homes {
            step.extend(home.bind(py).getattr(intern!(py, "usual_step"))?.extract::<Step>()?);
        }
        let result = self.pager.get().calling(py, module.as_ptr().addr(), step, body)?;
        self.shortcuts.get().clear_autocast_cache(py).map(|()| result)
    }
}
