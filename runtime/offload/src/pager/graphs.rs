//! CUDA graphs. Their launches cannot be seen, so from a capture on all the weights stay.

use uvm_runtime::Result;
use uvm_runtime::internal::{self, Bytes, fail};

use super::Pager;
use super::state::{State, union};
use crate::{CudaStream, Segment};

impl Pager {
    /// Whether a CUDA graph may be using the weights.
    pub fn has_graphs(&self) -> bool {
        !self.state.lock().captured.is_empty()
    }

    /// Whether the work on `stream` goes into a graph, instead of running.
    pub fn is_capturing(&self, stream: Option<CudaStream>) -> bool {
        stream.is_some_and(|stream| stream.is_capturing(&self.device))
    }

    /// `stream`, if its work so far may be using the weights. One that is being captured cannot be
    /// waited for, and PyTorch waits for the GPU before a capture.
    pub(super) fn if_busy(&self, stream: Option<CudaStream>) -> Option<CudaStream> {
        stream.filter(|&stream| !self.is_capturing(Some(stream)))
    }

    /// If `stream` is being captured, keeps `step` and all the weights for good, or fails. Returns
    /// the stream only if its work really runs.
    pub(super) fn note_capture(
        &self,
        state: &mut State,
        step: &[Segment],
        stream: Option<CudaStream>,
    ) -> Result<Option<CudaStream>> {
        if !self.is_capturing(stream) {
            return Ok(stream);
        }
        let captured = union(state.captured.iter().chain(&self.everything).chain(step));
        let needed = union(state.in_use().iter().chain(&captured)).len();
        if needed > state.capacity {
            let [needed, budget] =
                [needed, state.capacity].map(|it| Bytes(it * self.device.extent()));
            fail!(
                InvalidOperation,
                "a CUDA graph needs all the weights on the device, and they take {needed}: raise the \
                 budget of {budget}, compress them, or try `uvm exec`"
            );
        }
        state.captured = captured;
        Ok(None)
    }

    /// Waits for the graphs that are running, on whatever stream, and lets their segments go. They
    /// stay if the GPU cannot be waited for, as during another capture.
    pub(super) fn end_graphs(&self, state: &mut State) {
        let (runtime, address) = (self.device.runtime(), self.weights.as_ptr().addr());
        if !state.captured.is_empty() && internal::wait_for_gpu_at(runtime, address).is_ok() {
            state.captured.clear();
        }
    }
}
