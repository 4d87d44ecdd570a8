//! The stage, on which packed weights are unpacked ahead of their use.

#![allow(unsafe_code)]

use parking_lot::Mutex;
use pyo3::prelude::*;
use uvm_offload::{Packing, Step};
use uvm_runtime::internal;

use super::codec::Extent;
use super::{Object, Pager, Unpacker};
use crate::{call, raise};

/// One thread uses it at a time, within one native call. The others do without, and never wait.
#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct Stage {
    pager: Py<Pager>,
    state: Mutex<State>,
}

struct State {
    stage: uvm_offload::Stage,
    /// From a weight's number and an offset, makes a tensor in the room. It keeps the room alive.
    view: Option<Py<PyAny>>,
    /// The latest of those for each weight, with its offset.
    views: Vec<Option<(usize, Py<PyAny>)>>,
}

#[pymethods]
impl Stage {
    /// Each weight is its step, its pieces, their stride and its size.
    #[new]
    fn new(
        pager: Py<Pager>,
        unpacker: &Unpacker,
        weights: Vec<(Step, Extent, usize, usize)>,
    ) -> Self {
        let views = weights.iter().map(|_| None).collect();
        let packing = |(step, packed, stride, size)| Packing {
            step,
            packed: Extent::addresses(packed),
            stride,
            size,
        };
        let weights = weights.into_iter().map(packing).collect();
        // SAFETY: the package passes weights of `pager`, which is the only one that it is given.
        let stage = unsafe { uvm_offload::Stage::new(unpacker.0.clone(), weights) };
        Self { pager, state: Mutex::new(State { stage, view: None, views }) }
    }

    /// Returns false, and keeps the room that it has, if another thread is using that.
    fn begin_pass(&self, room: Extent, view: Object<'_>) -> PyResult<bool> {
        let (py, Pager { pager, stream }) = (view.py(), self.pager.get());
        let Some(mut state) = self.state.try_lock() else { return Ok(false) };
        let (stream, State { stage, view: latest, views }) = (stream.get(py)?, &mut *state);
        // SAFETY: the package passes a tensor that it has made for this on the current
        // stream, and tells PyTorch of each later stream. `view` keeps it, and is kept in any case.
        let begun = call(py, || unsafe { stage.begin_pass(pager, room.addresses(), stream) });
        if !latest.replace(view.clone().unbind()).is_some_and(|earlier| earlier.is(&view)) {
            views.fill_with(|| None);
        }
        begun.map(|()| true)
    }

    /// Lets go of the room, unless another thread is using it. Says whether it has.
    fn release(&self) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        state.view = None;
        state.views.fill_with(|| None);
        true
    }
}

impl Stage {
    /// Calls `operation` with the unpacked `weight`. Returns none if that cannot be staged now.
    pub(super) fn read<'py, T>(
        &self,
        py: Python<'py>,
        weight: usize,
        operation: impl FnOnce(&Object<'py>) -> PyResult<T>,
    ) -> PyResult<Option<T>> {
        internal::check_process().map_err(raise)?;
        let Pager { pager, stream } = self.pager.get();
        let Some(mut state) = self.state.try_lock() else { return Ok(None) };
        let State { stage, view: Some(view), views } = &mut *state else { return Ok(None) };
        if !stage.takes(pager, weight, stream.get(py)?) {
            return Ok(None);
        }
        let offset = match stage.find(weight) {
            Some(offset) => offset,
            None if call(py, || stage.fill(pager, weight))? => 0,
            None => return Ok(None),
        };
        let (_, tensor) = match &mut views[weight] {
            Some(latest) if latest.0 == offset => latest,
            other => other.insert((offset, view.call1(py, (weight, offset))?)),
        };
        operation(tensor.bind(py)).map(Some)
    }
}
