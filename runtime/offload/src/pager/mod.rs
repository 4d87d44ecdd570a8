//! Keeping the segments of the weights on the device while they are needed.
//!
//! Every segment that should be there is lent, or has been asked for, so the runtime can evict only
//! what the pager has let go. There are never more of them than the device holds, so each request is
//! granted once the GPU has finished with what was let go before it.
//!
//! No lock is held while the program computes, so its threads may wait for each other.

mod addresses;
mod graphs;
mod loans;
mod lookups;
mod state;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{iter, mem, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};
use uvm_runtime::internal::trace::record::Purpose;
use uvm_runtime::internal::{self, Bytes, fail};
use uvm_runtime::{Access, Device, Loan, RawBuffer, Result};

use self::state::{Claim, State, union};
use crate::habits::{Habits, Reading};
use crate::lender::{Lender, Request};
use crate::plan::Plan;
use crate::{CudaStream, ModuleId, Segment, Step};

/// The pager gives up no memory below this many segments.
const FEWEST_SEGMENTS: usize = 2;

/// Moves the segments of one model's weights.
///
/// Each call takes the stream on which the calling thread computes, if the device is a GPU. The
/// segments of a step may be given in any order, and more than once.
#[derive(Debug)]
pub struct Pager {
    device: Device,
    weights: RawBuffer,
    /// What a trace calls each segment.
    names: Vec<String>,
    /// The segments that the weights were in at first.
    everything: Step,
    /// How long to wait for room that other threads' modules keep. They may be waiting for us.
    patience: Duration,
    lender: Lender,
    state: Mutex<State>,
    use_ended: Condvar,
    /// How many of the claims are for calls. It changes only under the lock.
    calls: AtomicUsize,
}

/// Keeps a step on the device until it is dropped.
#[derive(Debug)]
#[must_use]
pub struct Use<'a> {
    pager: &'a Pager,
    claim: u64,
    stream: Option<CudaStream>,
    position: Option<usize>,
    writes: Vec<Request>,
    in_place: Option<Loan>,
}

impl Pager {
    /// Pages `weights`, which has a segment for each of the `names`, for the model `root`. Its first
    /// pass is `expected` to use each weight.
    pub fn new(
        device: Device,
        weights: RawBuffer,
        names: Vec<String>,
        root: ModuleId,
        expected: Vec<Step>,
        patience: Duration,
    ) -> Result<Self> {
        internal::declare(device.runtime(), Purpose::Offload);
        let capacity = device.capacity() / device.extent();
        let everything = union(expected.iter().flatten());
        let expected = expected.iter().map(|step| union(step.iter())).collect();
        let habits = Habits::new(root, expected, capacity);
        let state = Mutex::new(State {
            capacity,
            plan: habits.usual_plan(),
            habits: Some(habits),
            requests: names.iter().map(|_| None).collect(),
            ..State::default()
        });
        let (lender, use_ended) = (Lender::new(&device)?, Condvar::new());
        let calls = AtomicUsize::new(0);
        Ok(Self { device, weights, names, everything, patience, lender, state, use_ended, calls })
    }

    /// The most bytes that it keeps on the device.
    pub fn budget(&self) -> usize {
        self.state.lock().capacity * self.device.extent()
    }

    /// Whether the device holds `step` beside what the calling thread is using.
    pub fn fits(&self, step: &[Segment]) -> bool {
        self.state.lock().fits(step)
    }

    /// Whether the calling thread is using all of `step` already.
    pub fn keeps(&self, step: &[Segment]) -> bool {
        self.state.lock().keeps(step)
    }

    /// Whether an operation on `stream` may read `step` with no more ado, as part of a use that the
    /// calling thread has begun on that stream. This never waits, and says no instead.
    pub fn is_at_hand(&self, step: &[Segment], stream: Option<CudaStream>) -> bool {
        let is_kept = self.state.try_lock().is_some_and(|state| state.keeps_on(step, stream));
        is_kept && internal::check_process().is_ok() && !self.is_capturing(stream)
    }

    /// Whether any thread is in a module.
    pub fn is_calling(&self) -> bool {
        self.calls.load(Ordering::Relaxed) > 0
    }

    /// Has `step` follow the next operation's segments to the device, if there is room. It is wanted
    /// until another is foreseen, or a module's call ends.
    pub fn foresee(&self, step: Step) {
        self.state.lock().foreseen = step;
    }

    /// Waits until `step` is on the device, for an operation. What is `written` will be copied back.
    pub fn operate(
        &self,
        step: Step,
        written: &[Segment],
        stream: Option<CudaStream>,
    ) -> Result<Use<'_>> {
        if !written.is_empty() && self.is_capturing(stream) {
            fail!(InvalidOperation, "a CUDA graph cannot write offloaded weights: try `uvm exec`");
        }
        self.begin_operation(self.state.lock(), step, &union(written.iter()), stream)
    }

    /// The same for an operation that only reads. Returns none if `step` does not [fit](Self::fits).
    pub fn try_operate(&self, step: Step, stream: Option<CudaStream>) -> Result<Option<Use<'_>>> {
        let state = self.state.lock();
        state.fits(&step).then(|| self.begin_operation(state, step, &[], stream)).transpose()
    }

    /// Begins the call of `module`, whose own weights are `step`. They are kept if they fit.
    pub fn call(
        &self,
        module: ModuleId,
        step: Step,
        stream: Option<CudaStream>,
    ) -> Result<Use<'_>> {
        let mut state = self.state.lock();
        let stream = self.note_capture(&mut state, &step, stream)?;
        if !self.is_calling() {
            let plan = state.habits.as_mut().map(|habits| habits.begin_pass(module));
            state.begin_pass(plan.unwrap_or_default());
        }
        let claim = Claim::new(if state.fits(&step) { step } else { Step::new() }, true, stream);
        state.note(&claim.step, Reading::Whole);
        self.begin(state, claim, &[])
    }

    /// Changes the budget to what the weights take now and `spare` bytes, or to the nearest that is
    /// possible. Says whether that was a change. Memory is free for others when it returns.
    pub fn rebudget(&self, spare: isize, stream: Option<CudaStream>) -> Result<bool> {
        let (mut state, size) = (self.state.lock(), self.device.extent());
        let resident = self.device.runtime().query(&self.weights)?.bytes_at(self.device.location());
        let wanted = resident.saturating_add_signed(spare) / size;
        // Giving memory up waits for the GPU, which a capture forbids.
        let least = match self.is_capturing(stream) {
            true => state.capacity,
            false => state.in_use().len().max(FEWEST_SEGMENTS),
        };
        self.resize(&mut state, wanted.max(least), stream)
    }

    /// Stops keeping anything on the device but what is in use. No graph may be launched again.
    pub fn close(&self) {
        let mut state = self.state.lock();
        self.end_graphs(&mut state);
        state.habits = None;
        state.begin_pass(Arc::default());
        self.update(&mut state);
    }

    fn resize(&self, state: &mut State, wanted: usize, stream: Option<CudaStream>) -> Result<bool> {
        let size = self.device.extent();
        let capacity = wanted.min(self.device.capacity() / size);
        if capacity == state.capacity {
            return Ok(false);
        }
        state.habits.iter_mut().for_each(|habits| habits.resize(capacity));
        state.plan = Arc::new(Plan::new(state.plan.steps().to_vec(), capacity));
        if capacity < mem::replace(&mut state.capacity, capacity) {
            self.follow(state, stream)?;
            self.update(state);
        }
        // The loans that were let go end when the GPU gets to them.
        while !internal::resize(&self.device, capacity * size)? {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(true)
    }

    fn begin_operation(
        &self,
        mut state: MutexGuard<'_, State>,
        step: Step,
        written: &[Segment],
        stream: Option<CudaStream>,
    ) -> Result<Use<'_>> {
        let stream = self.note_capture(&mut state, &step, stream)?;
        let is_kept = written.is_empty() && state.keeps(&step);
        let claim = Claim::new(if is_kept { Step::new() } else { step }, false, stream);
        state.note(&claim.step, Reading::Whole);
        self.begin(state, claim, written)
    }

    fn begin(
        &self,
        mut state: MutexGuard<'_, State>,
        claim: Claim,
        written: &[Segment],
    ) -> Result<Use<'_>> {
        let (step, number, stream) = (claim.step.clone(), claim.number, claim.stream);
        self.wait_for_room(&mut state, &step, stream)?;
        self.calls.fetch_add(claim.is_call.into(), Ordering::Relaxed);
        state.claims.push(claim);
        let brought = if step.is_empty() { Ok(None) } else { self.bring(&mut state, &step) };
        drop(state);
        let (position, writes, in_place) = Default::default();
        let mut begun = Use { pager: self, claim: number, stream, position, writes, in_place };
        begun.position = brought?;
        begun.writes.extend(written.iter().map(|&segment| self.request(segment, Access::Write)));
        begun.writes.iter().try_for_each(|it| self.lender.wait(it)).map(|()| begun)
    }

    fn wait_for_room(
        &self,
        state: &mut MutexGuard<'_, State>,
        step: &[Segment],
        stream: Option<CudaStream>,
    ) -> Result<()> {
        while !state.has_room_for(state.used().chain(step)) {
            if !state.exposed.is_empty() {
                self.follow(state, stream)?;
                state.exposed.clear();
                continue;
            }
            // Memory that was given up is taken back before anything fails.
            let needed = state.needed_with(step);
            if needed > state.capacity && self.resize(state, needed, stream)? {
                continue;
            }
            // An operation is sure to end, and a call is not.
            let is_stuck = !state.fits(step)
                || self.use_ended.wait_for(state, self.patience).timed_out()
                    && state.claims.iter().all(|claim| claim.is_call);
            if is_stuck {
                fail!(
                    OutOfDeviceMemory,
                    "running modules or CUDA graphs fill the budget of {} with their own weights, and \
                     more are needed: raise the budget",
                    Bytes(state.capacity * self.device.extent())
                );
            }
        }
        Ok(())
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        if internal::check_process().is_ok() {
            // The last kernels may still be reading what is about to be freed.
            let mut state = self.state.lock();
            self.end_graphs(&mut state);
            let State { captured, requests, .. } = &mut *state;
            captured.iter().for_each(|&segment| mem::forget(requests[segment].take()));
            self.keep(&mut state, iter::empty());
        }
    }
}

impl Drop for Use<'_> {
    fn drop(&mut self) {
        if internal::check_process().is_err() {
            return;
        }
        if let Some((stream, loan)) = self.stream.zip(self.in_place.take()) {
            stream.end(loan);
        }
        let (pager, mut state) = (self.pager, self.pager.state.lock());
        let index = state.claims.iter().rposition(|claim| claim.number == self.claim);
        let claim = state.claims.remove(index.expect("each use has a claim"));
        pager.calls.fetch_sub(claim.is_call.into(), Ordering::Relaxed);
        let was_exposed = claim.is_call && state.addresses.remove(&claim.thread).is_some();
        if was_exposed {
            state.exposed.remove(&claim.thread);
        }
        let was_foreseen = claim.is_call && !mem::take(&mut state.foreseen).is_empty();
        let lets_go = was_exposed || was_foreseen || !claim.step.is_empty();
        if lets_go || !claim.is_call {
            // A GPU that has failed does no more work, and says so when it is next used.
            _ = pager.follow(&mut state, self.stream);
        }
        if lets_go {
            self.writes.drain(..).for_each(|request| request.end(self.stream));
            state.position = state.position.max(self.position.map_or(0, |position| position + 1));
            pager.update(&mut state);
            pager.use_ended.notify_all();
        }
    }
}
