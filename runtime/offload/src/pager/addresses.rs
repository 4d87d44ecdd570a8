//! Weights whose addresses are given out, for kernels that the framework does not know.
//!
//! Those kernels cannot be seen, so the latest addresses of each thread are kept on the device. They
//! are never lent in place: the driver would copy from such an address with the CPU, and wait for
//! the loan for ever.

use std::{iter, thread};

use uvm_runtime::Result;
use uvm_runtime::internal::fail;

use super::Pager;
use super::state::{State, union};
use crate::habits::Reading;
use crate::{CudaStream, Step};

/// One kernel is taken to have the addresses of this many weights at most.
const ADDRESSES: usize = 8;

impl Pager {
    /// Makes `step`, and the few that the calling thread exposed before it, readable through their
    /// addresses, as far as they fit. That lasts until other weights need the room, or the thread's
    /// module returns.
    pub fn expose(&self, step: Step, stream: Option<CudaStream>) -> Result<()> {
        let (mut state, thread) = (self.state.lock(), thread::current().id());
        let stream = self.note_capture(&mut state, &step, stream)?;
        if state.keeps(&step) {
            return Ok(());
        }
        if self.device.ordinal().is_none() && state.claims.is_empty() {
            return self.hold(&mut state, step);
        }
        if !state.fits(&step) {
            if state.captured.is_empty() {
                // Saving asks for every address, and uses none.
                return Ok(());
            }
            fail!(
                OutOfDeviceMemory,
                "a CUDA graph keeps the packed weights on the device, and leaves no room for this one \
                 to be unpacked there: raise the budget, or call remove() first"
            );
        }
        self.follow(&mut state, stream)?;
        let mut latest = state.addresses.remove(&thread).unwrap_or_default();
        latest.retain(|earlier| *earlier != step);
        latest.push_front(step);
        while latest.len() > ADDRESSES || !state.fits(&union(latest.iter().flatten())) {
            latest.pop_back();
        }
        let resident = union(latest.iter().flatten());
        state.addresses.insert(thread, latest);
        if state.exposed.get(&thread) == Some(&resident) {
            return Ok(());
        }
        state.exposed.remove(&thread);
        self.wait_for_room(&mut state, &resident, stream)?;
        state.exposed.insert(thread, resident.clone());
        state.note(&resident, Reading::Whole);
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
}
