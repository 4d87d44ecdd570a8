//! The two operations that a pass mostly does with weights. Dispatching one to Python would take
//! several times as long as the operation does.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::{Object, StandIn};

/// The parts of PyTorch that the shortcuts use, or stand for. `_shortcuts.py` describes them.
#[derive(FromPyObject)]
struct Torch {
    tensor: Py<PyAny>,
    layer: Py<PyAny>,
    forward: Py<PyAny>,
    functional: Py<PyAny>,
    linear: Py<PyAny>,
    mul: Py<PyAny>,
    global_hooks: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    interceptors: Vec<Py<PyAny>>,
    has_function_mode: Py<PyAny>,
    has_curious_mode: Py<PyAny>,
    clear_autocast_cache: Py<PyAny>,
    set_compiler: Py<PyAny>,
}

/// Each is taken only if the program could not tell.
#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct Shortcuts(Torch);

/// All that the call of a `Linear` layer would do.
pub(super) struct Product<'py> {
    linear: Object<'py>,
    rows: Object<'py>,
    weight: Bound<'py, StandIn>,
    bias: Option<Bound<'py, StandIn>>,
}

#[pymethods]
impl Shortcuts {
    #[new]
    fn new(torch: Torch) -> Self {
        Self(torch)
    }

    /// Whether a mode, a transform or a tracer is given this thread's operations.
    fn is_intercepted(&self, py: Python<'_>) -> PyResult<bool> {
        for interceptor in &self.0.interceptors {
            if ask(py, interceptor)? {
                return Ok(true);
            }
        }
        Ok(ask(py, &self.0.has_function_mode)? && ask(py, &self.0.has_curious_mode)?)
    }

    /// Returns `weight * other`, or none if that has to be dispatched.
    fn scale<'py>(
        &self,
        weight: &Object<'py>,
        other: &Object<'py>,
    ) -> PyResult<Option<Object<'py>>> {
        let (py, mul) = (weight.py(), self.0.mul.bind(weight.py()));
        if !other.get_type().is(&self.0.tensor) || self.is_watched(py)? {
            return Ok(None);
        }
        let Some(weight) = StandIn::of(weight)? else { return Ok(None) };
        weight.get().read(py, |weight| mul.call1((weight, other)))
    }
}

impl Shortcuts {
    /// None if calling `module` might do anything but apply its weights to one ordinary tensor.
    pub(super) fn product<'py>(
        &self,
        module: &Object<'py>,
        inputs: &Bound<'py, PyTuple>,
    ) -> PyResult<Option<Product<'py>>> {
        let (py, torch) = (module.py(), &self.0);
        let Some(rows) = inputs.iter().next().filter(|_| inputs.len() == 1) else {
            return Ok(None);
        };
        if !module.get_type().is(&torch.layer) || !rows.get_type().is(&torch.tensor) {
            return Ok(None);
        }
        let own = module.getattr(intern!(py, "__dict__"))?.cast_into::<PyDict>()?;
        if self.is_patched(&own)? || self.is_hooked(&own)? || self.is_watched(py)? {
            return Ok(None);
        }
        // How PyTorch multiplies other rows depends on whether the weight requires a gradient.
        let is_contiguous = rows.call_method0(intern!(py, "is_contiguous"));
        if !is_contiguous.and_then(|it| it.is_truthy()).unwrap_or(false) {
            return Ok(None);
        }
        let parameters =
            own.as_any().get_item(intern!(py, "_parameters"))?.cast_into::<PyDict>()?;
        let weight = parameters.get_item(intern!(py, "weight"))?;
        let Some((weight, bias)) = weight.zip(parameters.get_item(intern!(py, "bias"))?) else {
            return Ok(None);
        };
        let Some(weight) = StandIn::of(&weight)? else { return Ok(None) };
        let bias = match bias.is_none() {
            true => Some(None),
            false => StandIn::of(&bias)?.map(Some),
        };
        Ok(bias.map(|bias| Product { linear: torch.linear.bind(py).clone(), rows, weight, bias }))
    }

    /// Keeps `torch.compile` out of `body`, in a fraction of the time that its own way takes.
    pub(super) fn uncompiled<T>(
        &self,
        py: Python<'_>,
        body: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<T> {
        let compiler = self.0.set_compiler.call1(py, (py.None(),))?;
        let result = body();
        if !compiler.is_none(py) {
            self.0.set_compiler.call1(py, (compiler,))?;
        }
        result
    }

    /// Autocast would keep a converted copy of every weight.
    pub(super) fn clear_autocast_cache(&self, py: Python<'_>) -> PyResult<()> {
        self.0.clear_autocast_cache.call0(py).map(drop)
    }

    fn is_patched(&self, layer: &Bound<'_, PyDict>) -> PyResult<bool> {
        let (py, torch) = (layer.py(), &self.0);
        Ok(layer.contains(intern!(py, "forward"))?
            || !torch.layer.getattr(py, intern!(py, "forward"))?.is(&torch.forward)
            || !torch.functional.getattr(py, intern!(py, "linear"))?.is(&torch.linear))
    }

    fn is_hooked(&self, layer: &Object<'_>) -> PyResult<bool> {
        let (py, global) = (layer.py(), self.0.global_hooks.bind(layer.py()));
        Ok(layer.get_item(intern!(py, "_forward_hooks"))?.is_truthy()?
            || layer.get_item(intern!(py, "_forward_pre_hooks"))?.is_truthy()?
            || global.getattr(intern!(py, "_global_forward_hooks"))?.is_truthy()?
            || global.getattr(intern!(py, "_global_forward_pre_hooks"))?.is_truthy()?)
    }

    /// Whether anything but a weight needs to see this thread's operations.
    fn is_watched(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(ask(py, &self.0.is_grad_enabled)? || self.is_intercepted(py)?)
    }
}

fn ask(py: Python<'_>, question: &Py<PyAny>) -> PyResult<bool> {
    question.bind(py).call0()?.is_truthy()
}

impl<'py> Product<'py> {
    /// Whether it reads a copy, and no weight's own memory.
    pub(super) fn is_of_a_copy(&self) -> bool {
        self.weight.get().is_packed() && self.bias.is_none()
    }

    /// Returns none if the weights cannot be had at once.
    pub(super) fn compute(&self) -> PyResult<Option<Object<'py>>> {
        let py = self.rows.py();
        // Waiting for one weight while keeping another could be waiting for ever.
        let bias = match self.bias.as_ref().map(|bias| bias.get().at_hand(py)).transpose()? {
            Some(None) => return Ok(None),
            bias => bias.flatten(),
        };
        self.weight.get().read(py, |weight| self.linear.call1((&self.rows, weight, bias)))
    }
}
