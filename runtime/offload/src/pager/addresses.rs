//! Weights whose addresses are given out, for kernels that the framework does not know.
//!
//! Those kernels cannot be seen, so the latest addresses of each thread are kept readable. What
//! finds no room on a GPU is lent in place. That takes no room, and the segment is not asked for
//! meanwhile, so no request waits behind such a loan.

use std::{iter, thread};

use uvm_runtime::{Result, internal};

use super::Pager;
use super::state::{State, union};
use crate::{CudaStream, Segment, Step};

/// One kernel is taken to have the addresses of this many weights at most.
const ADDRESSES: usize = 8;

impl Pager {
    /// Makes `step`, and the few that the calling thread exposed before it, readable through their
    /// addresses. That lasts until any weight is next used, or the thread's module returns.
    pub fn expose(&self, step: Step, stream: Option<CudaStream>) -> Result<()> {
        let (mut state, thread) = (self.state.lock(), thread::current().id());
        let stream = self.note_capture(&mut state, &step, stream)?;
        if state.keeps(&step) {
            return Ok(());
        }
        if self.device.ordinal().is_none() && state.claims.is_empty() {
            return self.hold(&mut state, step);
        }
        let latest = state.addresses.entry(thread).or_default();
        latest.retain(|earlier| *earlier != step);
        latest.push_front(step);
        latest.truncate(ADDRESSES);
        let mut resident = union(latest.iter().flatten());
        self.follow(&mut state, stream)?;
        self.end_in_place(&mut state);
        resident.retain(|segment| !state.in_place.contains_key(segment));
        if !state.fits(&resident) {
            let in_use = state.in_use();
            let homeless = resident.extract_if(.., |it| in_use.binary_search(it).is_err());
            // A thread device faults on them instead.
            for segment in homeless.filter(|_| stream.is_some()) {
                self.lend_in_place(&mut state, segment)?;
            }
        }
        state.exposed.remove(&thread);
        self.wait_for_room(&mut state, &resident, stream)?;
        state.exposed.insert(thread, resident.clone());
        let brought = self.bring(&mut state, &resident);
        brought.map(drop).inspect_err(|_| _ = state.exposed.remove(&thread))
    }

    /// Keeps `step` on the host. Its address may be for a system call, which cannot fault.
    fn hold(&self, state: &mut State, step: Step) -> Result<()> {
        state.exposed.clear();
        self.keep(state, iter::empty());
        for segment in step {
            state.holds.insert(segment, self.device.runtime().hold(self.region(segment))?);
        }
        Ok(())
    }

    fn lend_in_place(&self, state: &mut State, segment: Segment) -> Result<()> {
        if let Some(request) = state.requests[segment].take() {
            // One that is under way cannot be withdrawn, and would wait behind the new loan.
            _ = self.lender.wait(&request);
            request.end(self.busy_stream(state));
        }
        state.requested = None;
        let loan = internal::lend_in_place(&self.device, self.region(segment))?;
        state.in_place.insert(segment, loan);
        Ok(())
    }

    /// Ends the loans in place of segments that are in use, or whose addresses have lapsed.
    pub(super) fn end_in_place(&self, state: &mut State) {
        if state.in_place.is_empty() {
            return;
        }
        let (in_use, stream) = (state.in_use(), self.busy_stream(state));
        let given = union(state.addresses.values().flatten().flatten());
        let is_over = |it: &Segment, _: &mut _| in_use.contains(it) || !given.contains(it);
        for (_, loan) in state.in_place.extract_if(is_over) {
            state.requested = None;
            if let Some(stream) = stream {
                stream.end(loan);
            }
        }
    }
}
