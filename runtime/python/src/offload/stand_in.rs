//! Ordinary tensors that one operation may read in place of a weight.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;
use uvm_offload::Step;

use super::{Object, Pager, Stage};

/// The package drops it when its weight gets other memory or another layout.
#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct StandIn {
    /// Programs copy one tensor's attributes to another, and wrappers pass requests for them on.
    weight: Py<PyWeakrefReference>,
    source: Source,
}

enum Source {
    /// The weight's own memory, once the pager has that on the device.
    Plain { alias: Py<PyAny>, pager: Py<Pager>, step: Step },
    /// The stage if it knows the weight by a number, or else a function that copies the weight.
    Packed { copy: Py<PyAny>, staged: Option<(Py<Stage>, usize)> },
}

#[pymethods]
impl StandIn {
    #[staticmethod]
    fn plain(
        weight: &Object<'_>,
        alias: Py<PyAny>,
        pager: Py<Pager>,
        step: Step,
    ) -> PyResult<Self> {
        Self::new(weight, Source::Plain { alias, pager, step })
    }

    #[staticmethod]
    fn packed(
        weight: &Object<'_>,
        copy: Py<PyAny>,
        staged: Option<(Py<Stage>, usize)>,
    ) -> PyResult<Self> {
        Self::new(weight, Source::Packed { copy, staged })
    }
}

impl StandIn {
    fn new(weight: &Object<'_>, source: Source) -> PyResult<Self> {
        Ok(Self { weight: PyWeakrefReference::new(weight)?.unbind(), source })
    }

    /// None if `tensor` is not a weight, or not one that can have a stand-in.
    pub(super) fn of<'py>(tensor: &Object<'py>) -> PyResult<Option<Bound<'py, Self>>> {
        let py = tensor.py();
        let is_own = |it: &Bound<'_, Self>| {
            it.get().weight.bind(py).upgrade().is_some_and(|weight| weight.is(tensor))
        };
        let latest = tensor.getattr_opt(intern!(py, "_uvm_stand_in"))?;
        if let Some(own) = latest.and_then(|it| it.cast_into().ok()).filter(is_own) {
            return Ok(Some(own));
        }
        let make = tensor.getattr_opt(intern!(py, "_uvm_make_stand_in"))?;
        let made = make.map(|make| make.call0()).transpose()?;
        Ok(made.and_then(|it| it.cast_into().ok()).filter(is_own))
    }

    /// The tensor, if the calling thread keeps the weight's own memory on the device already.
    pub(super) fn at_hand<'py>(&self, py: Python<'py>) -> PyResult<Option<&Object<'py>>> {
        let Source::Plain { alias, pager, step } = &self.source else { return Ok(None) };
        let Pager { pager, stream } = pager.get();
        Ok(pager.is_at_hand(step, stream.get(py)?).then(|| alias.bind(py)))
    }

    pub(super) fn is_packed(&self) -> bool {
        matches!(self.source, Source::Packed { .. })
    }

    /// Calls `operation`, which keeps nothing, with the tensor. Returns none if that does not fit.
    pub(super) fn read<'py>(
        &self,
        py: Python<'py>,
        operation: impl Fn(&Object<'py>) -> PyResult<Object<'py>>,
    ) -> PyResult<Option<Object<'py>>> {
        match &self.source {
            Source::Plain { alias, pager, step } => {
                pager.get().reading(py, step, || operation(alias.bind(py)))
            }
            Source::Packed { copy, staged } => {
                if let Some((stage, number)) = staged
                    && let Some(result) = stage.get().read(py, *number, &operation)?
                {
                    return Ok(Some(result));
                }
                operation(&copy.bind(py).call1((self.weight.bind(py).upgrade(),))?).map(Some)
            }
        }
    }
}
