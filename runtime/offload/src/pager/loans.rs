//! Asking for the loans that the state calls for, and ending the others behind the GPU's work.

use std::mem;
use std::sync::Arc;

use uvm_runtime::{Access, Region, Result};

use super::Pager;
use super::state::{State, union};
use crate::lender::Request;
use crate::{CudaStream, Segment};

impl Pager {
    /// Waits until `step`, which is in use, is on the device. Returns its position in the plan.
    pub(super) fn bring(&self, state: &mut State, step: &[Segment]) -> Result<Option<usize>> {
        let position = state.plan.find(step, state.position);
        state.position = position.unwrap_or(state.position);
        self.update(state);
        for &segment in step {
            let granted =
                state.requests[segment].as_ref().map_or(Ok(()), |it| self.lender.wait(it));
            // The next use asks again.
            granted.inspect_err(|_| state.requests[segment] = None)?;
        }
        Ok(position)
    }

    /// Brings the requests in line with what is in use, and with the plan.
    pub(super) fn update(&self, state: &mut State) {
        let plan = Arc::clone(&state.plan);
        let mut passing = union(state.used().filter(|&&segment| !plan.pins(segment)));
        passing.extend(state.coming());
        // Most steps change nothing, and looking at every segment would make a pass quadratic.
        let is_same = |(old, passed): &(_, _)| Arc::ptr_eq(old, &plan) && *passed == passing;
        if state.requested.as_ref().is_some_and(is_same)
            && state.used().all(|&segment| state.requests[segment].is_some())
        {
            return;
        }
        let wanted = state.wanted(&self.everything);
        self.keep(state, wanted.into_iter());
        state.requested = state.holds.is_empty().then_some((plan, passing));
    }

    /// Lets go of the segments that are not `wanted`, and asks for the missing ones in order.
    pub(super) fn keep(&self, state: &mut State, wanted: impl Iterator<Item = Segment> + Clone) {
        state.requested = None;
        let mut is_wanted = vec![false; state.requests.len()];
        wanted.clone().for_each(|segment| is_wanted[segment] = true);
        let stream = self.if_busy(state.stream);
        let unwanted = state.requests.iter_mut().zip(is_wanted).filter(|&(_, wanted)| !wanted);
        unwanted.filter_map(|(request, _)| request.take()).for_each(|it| it.end(stream));
        for segment in wanted {
            state.requests[segment].get_or_insert_with(|| self.request(segment, Access::Read));
        }
    }

    pub(super) fn follow(&self, state: &mut State, stream: Option<CudaStream>) -> Result<()> {
        if stream.is_none() || stream == state.stream {
            return Ok(());
        }
        self.order_streams(mem::replace(&mut state.stream, stream), stream)
    }

    /// Makes the work on `later` from now on wait for what is running on `earlier`.
    pub(crate) fn order_streams(
        &self,
        earlier: Option<CudaStream>,
        later: Option<CudaStream>,
    ) -> Result<()> {
        let streams = self.if_busy(earlier).zip(later);
        streams.map_or(Ok(()), |(earlier, later)| later.follow(earlier, &self.device))
    }

    pub(super) fn request(&self, segment: Segment, access: Access) -> Request {
        self.lender.request(self.region(segment), access, &self.names[segment])
    }

    pub(super) fn region(&self, segment: Segment) -> Region {
        let (size, offset) = (self.device.extent(), segment * self.device.extent());
        Region::new(
            self.weights.as_ptr().wrapping_add(offset),
            size.min(self.weights.size() - offset),
        )
    }
}
