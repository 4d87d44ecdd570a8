//! What a pager knows, behind its lock: who needs which segments, and what has been asked for.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, ThreadId};

use rustc_hash::FxHashMap;
use uvm_runtime::Hold;

use crate::habits::{Habits, Reading};
use crate::lender::Request;
use crate::plan::Plan;
use crate::{CudaStream, Segment, Step};

#[derive(Debug, Default)]
pub(super) struct State {
    /// In segments.
    pub(super) capacity: usize,
    /// None once the pager is closed.
    pub(super) habits: Option<Habits>,
    pub(super) plan: Arc<Plan>,
    /// Of the step that is running, or else is expected next.
    pub(super) position: usize,
    /// Each thread's claims, the innermost last.
    pub(super) claims: Vec<Claim>,
    /// What each thread has lately been given the addresses of, the latest first.
    pub(super) addresses: FxHashMap<ThreadId, VecDeque<Step>>,
    /// The segments of those, unless they have had to make room.
    pub(super) exposed: FxHashMap<ThreadId, Step>,
    /// What CUDA graphs may use, at any time.
    pub(super) captured: Step,
    /// What is likely to be used soon, whatever the plan says.
    pub(super) foreseen: Step,
    /// Keeps exposed segments on the host, until the next pass. The plan rests meanwhile.
    pub(super) holds: FxHashMap<Segment, Hold>,
    /// By segment.
    pub(super) requests: Vec<Option<Request>>,
    /// The plan that they were made for, and what was wanted beside its pinned segments.
    pub(super) requested: Option<(Arc<Plan>, Vec<Segment>)>,
    /// The stream that all work on the weights so far is on, or is waited for by.
    pub(super) stream: Option<CudaStream>,
}

/// Segments that a thread needs: for an operation, or for the call of a module.
#[derive(Debug)]
pub(super) struct Claim {
    pub(super) number: u64,
    pub(super) thread: ThreadId,
    pub(super) step: Step,
    pub(super) is_call: bool,
    /// The loans outlast the work that is on this when the claim ends.
    pub(super) stream: Option<CudaStream>,
}

impl Claim {
    pub(super) fn new(step: Step, is_call: bool, stream: Option<CudaStream>) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let (number, thread) = (MADE.fetch_add(1, Ordering::Relaxed), thread::current().id());
        Self { number, thread, step: union(step.iter()), is_call, stream }
    }
}

impl State {
    /// The steps that the calling thread is using.
    fn own(&self) -> impl Iterator<Item = &Step> + Clone {
        let thread = thread::current().id();
        self.claims.iter().filter(move |claim| claim.thread == thread).map(|claim| &claim.step)
    }

    /// What the calling thread cannot wait for the end of.
    fn unavoidable(&self) -> impl Iterator<Item = &Segment> + Clone {
        self.own().flatten().chain(&self.captured)
    }

    /// The size of `step` together with that.
    pub(super) fn needed_with(&self, step: &[Segment]) -> usize {
        union(self.unavoidable().chain(step)).len()
    }

    pub(super) fn fits(&self, step: &[Segment]) -> bool {
        self.has_room_for(self.unavoidable().chain(step))
    }

    /// Whether the device holds all of `segments`. Repeats are looked for only if they matter.
    pub(super) fn has_room_for<'a>(
        &self,
        segments: impl Iterator<Item = &'a Segment> + Clone,
    ) -> bool {
        segments.clone().count() <= self.capacity || union(segments).len() <= self.capacity
    }

    pub(super) fn keeps(&self, step: &[Segment]) -> bool {
        step.iter().all(|segment| self.own().any(|own| own.binary_search(segment).is_ok()))
    }

    /// Whether the calling thread has one claim on all of `step`, for work on `stream`.
    pub(super) fn keeps_on(&self, step: &[Segment], stream: Option<CudaStream>) -> bool {
        let thread = thread::current().id();
        let mut own = self.claims.iter().filter(|it| (it.thread, it.stream) == (thread, stream));
        own.any(|claim| step.iter().all(|segment| claim.step.binary_search(segment).is_ok()))
    }

    /// The segments that are in use, some of them more than once.
    pub(super) fn used(&self) -> impl Iterator<Item = &Segment> + Clone {
        let claimed = self.claims.iter().map(|claim| &claim.step);
        claimed.chain(self.exposed.values()).flatten().chain(&self.captured)
    }

    pub(super) fn in_use(&self) -> Step {
        union(self.used())
    }

    /// The segments that are expected next, other than pinned ones.
    pub(super) fn coming(&self) -> impl Iterator<Item = Segment> {
        self.plan.window(self.position).chain(self.foreseen.iter().copied())
    }

    /// What should be on the device now, the most urgent first. If `everything` fits, whatever has
    /// come of it stays.
    pub(super) fn wanted(&self, everything: &[Segment]) -> Vec<Segment> {
        let mut is_listed = vec![false; self.requests.len()];
        let may_stay = self.habits.is_some() && everything.len() <= self.capacity;
        let staying = everything.iter().copied().take_while(|_| may_stay);
        let staying = staying.filter(|&segment| self.requests[segment].is_some());
        let planned = self.plan.pinned().iter().copied().chain(self.coming()).chain(staying);
        let wanted = self.in_use().into_iter().chain(planned.take_while(|_| self.holds.is_empty()));
        let wanted = wanted.filter(|&segment| !mem::replace(&mut is_listed[segment], true));
        wanted.take(self.capacity).collect()
    }

    /// Adds `step`, which is in ascending order, to what is learnt of this pass.
    pub(super) fn note(&mut self, step: &[Segment], reading: Reading) {
        if let Some(habits) = self.habits.as_mut().filter(|_| !step.is_empty()) {
            habits.note(step, reading);
        }
    }

    pub(super) fn begin_pass(&mut self, plan: Arc<Plan>) {
        self.holds.clear();
        self.foreseen.clear();
        if !Arc::ptr_eq(&plan, &self.plan) || self.position >= plan.steps().len() {
            (self.plan, self.position) = (plan, 0);
        }
    }
}

pub(super) fn union<'a>(segments: impl Iterator<Item = &'a Segment>) -> Step {
    let mut step: Step = segments.copied().collect();
    step.sort_unstable();
    step.dedup();
    step
}
