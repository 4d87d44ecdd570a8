//! The executor: it owns the lock around the tables, and does what the planner decides.
//!
//! The tables are reached only through closures that cannot unlock them. Everything slow happens
//! between two such closures, on chunks that the planner has marked busy: system calls, driver
//! calls, copies and questions to policies.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::time::Instant;

use crossbeam::channel::Sender;

use super::planner::{
    Action, Cause, Change, ChangeKind, Job, Leg, Move, Next, Outcome, frames_needed,
    most_frames_needed,
};
use super::tables::{Lead, Settling, Tables};
use crate::device::{Completion, Frame, Hardware, Transfer, Vacant};
use crate::gang::Priority;
use crate::pages::{Placed, Shared};
use crate::policy::Advisers;
use crate::sync::{self, Condvar, Mutex, MutexGuard};
use crate::sys::thread::die;
use crate::trace::Tracer;
use crate::{Bytes, CHUNK_SIZE, Location, Result, fail, journal, machine};

pub(super) struct Executor {
    /// It is dropped first, so that the GPU lets go of addresses before the tables free them.
    pub(super) hardware: Hardware,
    tables: Mutex<Tables>,
    /// Notified when the tables' version changes.
    changed: Condvar,
    pub(super) advisers: Advisers,
    pub(super) tracer: Tracer,
    /// The largest read-ahead window.
    pub(super) read_ahead: usize,
    /// Rung when the housekeeper has work.
    bell: Sender<()>,
    /// Reaches the threads that fetch leads, if there are any.
    pub(super) leads: Option<Sender<Lead>>,
}

/// What a closure that is waiting on the tables says each time that it is called.
#[derive(Debug)]
pub(super) enum Poll<R> {
    Ready(R),
    /// Call it again when the tables have changed, and at this time at the latest.
    Pending(Option<Instant>),
}

impl Executor {
    pub(super) fn new(
        tables: Tables,
        hardware: Hardware,
        advisers: Advisers,
        tracer: Tracer,
        read_ahead: usize,
        bell: Sender<()>,
    ) -> Self {
        let (tables, changed) = (Mutex::new(tables), Condvar::new());
        Self { tables, changed, hardware, advisers, tracer, read_ahead, bell, leads: None }
    }

    /// Calls `change` under the lock.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut Tables) -> R) -> R {
        self.apply(&mut self.tables.lock(), change)
    }

    /// The same, once the leads that are under way have been fetched.
    pub(super) fn settled<R>(&self, change: impl FnOnce(&mut Tables) -> R) -> R {
        let (mut settling, mut change) = (Settling::default(), Some(change));
        self.wait(|tables| match change.take_if(|_| settling.is_over(&tables.leads)) {
            Some(change) => Poll::Ready(change(tables)),
            None => Poll::Pending(None),
        })
    }

    /// As [`update`](Self::update), unless another thread has the lock.
    pub(super) fn try_update<R>(&self, change: impl FnOnce(&mut Tables) -> R) -> Option<R> {
        Some(self.apply(&mut self.tables.try_lock()?, change))
    }

    /// Calls `poll` under the lock until it is ready, and sleeps in between.
    pub(super) fn wait<R>(&self, mut poll: impl FnMut(&mut Tables) -> Poll<R>) -> R {
        let mut tables = self.tables.lock();
        loop {
            match self.apply(&mut tables, &mut poll) {
                Poll::Ready(result) => return result,
                Poll::Pending(deadline) => tables = sync::wait(&self.changed, tables, deadline),
            }
        }
    }

    fn apply<R>(
        &self,
        tables: &mut MutexGuard<'_, Tables>,
        change: impl FnOnce(&mut Tables) -> R,
    ) -> R {
        let version = tables.version();
        let result = without_unwinding(|| change(tables));
        // A frame is back in its pool before anyone can use the room that it left (invariant 3).
        for (location, frame, intact) in tables.outbox.freed.drain(..) {
            self.hardware.place(location).pool.give(frame, intact);
        }
        for (device, news) in tables.outbox.news.drain(..) {
            self.advisers.post(device, news);
        }
        for lead in tables.outbox.leads.drain(..) {
            let leads = self.leads.as_ref().expect("leads begin only if there is a thread");
            leads.send(lead).expect("the thread outlasts the sender");
        }
        if tables.summon_housekeeper() {
            _ = self.bell.try_send(());
        }
        if tables.version() != version {
            self.changed.notify_all();
        }
        result
    }

    /// Runs the job whose legs `plan` returns. No other thread sees the tables between `plan` and
    /// the job's first step. Unless it serves a fault, it first waits for the leads under way.
    pub(super) fn run(
        &self,
        cause: Cause,
        plan: impl FnOnce(&mut Tables) -> Vec<Leg>,
    ) -> Result<()> {
        self.carry_out(Execution::new(self, cause), plan)
    }

    /// The same for a job that nothing waits for yet.
    pub(super) fn run_in_background(
        &self,
        cause: Cause,
        plan: impl FnOnce(&mut Tables) -> Vec<Leg>,
    ) -> Result<()> {
        self.carry_out(
            Execution { priority: Priority::Background, ..Execution::new(self, cause) },
            plan,
        )
    }

    /// The same for a job whose chunks no lead can be fetching.
    pub(super) fn run_at_once(&self, cause: Cause, leg: Leg) -> Result<()> {
        self.carry_out(Execution { awaits_leads: false, ..Execution::new(self, cause) }, |_| {
            vec![leg]
        })
    }

    fn carry_out(
        &self,
        mut execution: Execution<'_>,
        plan: impl FnOnce(&mut Tables) -> Vec<Leg>,
    ) -> Result<()> {
        let (mut plan, mut settling) = (Some(plan), Settling::default());
        let mut decide = |execution: &mut Execution<'_>, tables: &mut Tables| {
            if execution.awaits_leads && !settling.is_over(&tables.leads) {
                return Poll::Pending(None);
            }
            plan.take().into_iter().for_each(|plan| execution.job.set_legs(plan(tables)));
            execution.decide(tables)
        };
        let result = without_unwinding(|| {
            loop {
                match self.wait(|tables| decide(&mut execution, tables)) {
                    Some(result) => break result,
                    None => execution.act(),
                }
            }
        });
        self.tidy();
        result
    }

    /// Passes on what the tables have put off: news for the policies, and spare memory for the system.
    pub(super) fn tidy(&self) {
        self.advisers.deliver();
        self.hardware.places.iter().for_each(|place| place.pool.trim());
    }

    /// Fails if running `legs` would take more memory than the process can get.
    pub(super) fn check_memory(&self, legs: &[Leg]) -> Result<()> {
        /// Asking the kernel costs more than it is worth for fewer frames than this.
        const TRIFLE: usize = 16;
        let growth = |needed: fn(&Tables, &[Leg]) -> Vec<usize>| -> usize {
            let frames = self.update(|tables| needed(tables, legs)).into_iter();
            frames.zip(&self.hardware.places).map(|(more, place)| place.pool.growth(more)).sum()
        };
        // The first copy waits for this, and the exact count takes a while.
        let frames = if growth(most_frames_needed) < TRIFLE { 0 } else { growth(frames_needed) };
        if frames >= TRIFLE {
            let (needed, available) = (frames * CHUNK_SIZE, machine::available_memory());
            if needed > available {
                fail!(
                    OutOfHostMemory,
                    "it needs {} more host memory, and only {} is available: ask for less at a time",
                    Bytes(needed),
                    Bytes(available)
                );
            }
        }
        Ok(())
    }

    /// Sleeps for what is left of a faulting thread's head start.
    pub(super) fn allow_head_start(&self) {
        self.update(|tables| tables.progress.head_start(sync::now()))
            .into_iter()
            .for_each(sync::sleep);
    }
}

/// One job, which takes turns to [decide](Self::decide) under the lock and to [act](Self::act) outside it.
pub(super) struct Execution<'a> {
    executor: &'a Executor,
    pub(super) job: Job,
    priority: Priority,
    awaits_leads: bool,
    /// The chunks of this action are the job's alone, and their frames are where the action says
    /// (invariant 6). Every `unsafe` block here relies on that.
    action: Option<Action>,
    outcome: Option<Outcome>,
    flying: VecDeque<Wave>,
    /// If the job is traced, when it last began, woke or landed a wave.
    clock: Option<Instant>,
}

/// A wave whose copies have been started.
struct Wave {
    moves: Vec<Move>,
    /// The frames that were taken for the moves, in order. Only a failure leaves any without one.
    frames: Vec<Option<Frame>>,
    completions: Vec<Completion>,
}

impl<'a> Execution<'a> {
    pub(super) fn new(executor: &'a Executor, cause: Cause) -> Self {
        let priority = if cause == Cause::Prefetch { Priority::Normal } else { Priority::Urgent };
        let job = Job::new(cause, executor.hardware.pace());
        Self {
            executor,
            job,
            priority,
            awaits_leads: !matches!(cause, Cause::Fault(_)),
            action: None,
            outcome: None,
            flying: VecDeque::new(),
            clock: None,
        }
    }

    /// Records the last outcome, and gets the next action. It is ready with a result once the job is done.
    pub(super) fn decide(&mut self, tables: &mut Tables) -> Poll<Option<Result<()>>> {
        match self.outcome.take() {
            Some(outcome) => self.job.record(tables, outcome),
            None => self.clock = self.executor.tracer.is_on().then(Instant::now),
        }
        match self.job.next(tables) {
            Next::Do(action) => self.action = Some(action),
            Next::Sleep => return Poll::Pending(None),
            Next::Done(result) => return Poll::Ready(Some(result)),
        }
        Poll::Ready(None)
    }

    pub(super) fn act(&mut self) {
        let Executor { hardware, advisers, .. } = self.executor;
        let (pages, paged) =
            (&hardware.pages, |refused| Outcome::Paged { refused, written: Vec::new() });
        self.outcome = self.action.take().map(|action| match action {
            // SAFETY: see `action`. Only chunks that are being erased are forced.
            Action::Park { frames, force } => unsafe {
                let refused = pages.park(&frames);
                let is_stuck = |placed: &Placed| {
                    force && refused.iter().any(|refusal| refusal.chunk == placed.chunk)
                };
                frames.into_iter().filter(is_stuck).for_each(|placed| pages.abandon(placed));
                paged(refused)
            },
            // SAFETY: see `action`.
            Action::Map(frames) => paged(unsafe { pages.map(&frames) }),
            Action::Share(frames) => {
                let (mut refused, mut written) = (Vec::new(), Vec::new());
                // SAFETY: see `action`.
                for ((placed, _), shared) in frames.iter().zip(unsafe { pages.share(&frames) }) {
                    match shared {
                        Shared::Intact => {}
                        Shared::Written => written.push(placed.chunk),
                        Shared::Refused(refusal) => refused.push(refusal),
                    }
                }
                Outcome::Paged { refused, written }
            }
            Action::Unprotect(frames) => {
                frames.iter().for_each(|placed| pages.allow_writes(placed.chunk));
                paged(Vec::new())
            }
            Action::Expose(unmapped, mapped) => {
                // SAFETY: see `action`.
                paged(unsafe { pages.map_own_pages(&unmapped, &mapped) })
            }
            Action::Anchor(gpu, run) => Outcome::Anchored(hardware.table(gpu).anchor(&run)),
            Action::Change(change @ Change { gpu, extent, kind }) => {
                let table = hardware.table(gpu);
                let made = match kind {
                    ChangeKind::Back => table.back(extent).map(|()| true),
                    ChangeKind::Retire => {
                        table.retire(extent);
                        Ok(true)
                    }
                    ChangeKind::Withdraw(patience) => Ok(table.withdraw(extent, patience)),
                };
                Outcome::Changed(change, made)
            }
            Action::Rank { device, lent, incoming, count } => {
                Outcome::Ranked(advisers.victims(device, &lent, incoming, count))
            }
            Action::Copy(moves) => {
                self.executor.tidy();
                let mut wave =
                    Wave { frames: vec![None; moves.len()], moves, completions: Vec::new() };
                if let Err(error) = self.take_off(&mut wave) {
                    wave.completions.push(Box::new(|| Err(error)));
                }
                self.flying.push_back(wave);
                Outcome::Started
            }
            Action::Land => self.land(),
        });
    }

    /// Takes a frame for each move of `wave`, and starts filling them whole (invariant 7).
    fn take_off(&self, wave: &mut Wave) -> Result<()> {
        let hardware = &self.executor.hardware;
        let mut transfers = vec![Vec::new(); hardware.places.len()];
        for (slot, place) in hardware.places.iter().enumerate() {
            let arrivals =
                || wave.moves.iter().enumerate().filter(|(_, planned)| planned.to.slot() == slot);
            let unanchored = arrivals().filter(|(_, planned)| planned.into.is_none());
            let chunks: Vec<_> = unanchored.map(|(_, planned)| planned.chunk).collect();
            let mut taken = place.pool.take(&chunks, self.priority)?.into_iter();
            for (index, &Move { from, to, into, .. }) in arrivals() {
                let vacant =
                    into.map(|frame| Vacant { frame, zeroed: false }).or_else(|| taken.next());
                let vacant = vacant.expect("the pool gave a frame for each chunk");
                wave.frames[index] = Some(vacant.frame);
                if from.is_some() || !vacant.zeroed {
                    let carrier = hardware.carrier(from.map(|(from, _)| from), to);
                    let (from, inbound) = (from.map(|(_, frame)| frame), carrier == to);
                    transfers[carrier.slot()].push(Transfer { from, to: vacant.frame, inbound });
                }
            }
        }
        // The host goes last, because its copies are over by the time that they have started.
        for (place, list) in
            hardware.places.iter().zip(transfers).rev().filter(|(_, list)| !list.is_empty())
        {
            // SAFETY: the destinations were just taken. The sources are parked, and see `action`: their
            // chunks stay busy until the wave has landed.
            wave.completions.push(unsafe { place.link.start(&list, self.priority) });
        }
        Ok(())
    }

    fn land(&mut self) -> Outcome {
        let Wave { moves, frames, completions } =
            self.flying.pop_front().expect("a wave is in flight");
        // Every copy must be over before any frame is used again, even after a failure.
        let outcomes: Vec<_> = completions.into_iter().map(|completion| completion()).collect();
        let outcome: Result<()> = outcomes.into_iter().collect();
        let lap = |since: &mut Instant| std::mem::replace(since, Instant::now()).elapsed();
        let took = self.clock.as_mut().map(lap).unwrap_or_default();
        let filled =
            moves.iter().zip(frames).filter_map(|(planned, frame)| Some((planned, frame?)));
        if let Err(error) = outcome {
            filled.filter(|(planned, _)| planned.into.is_none()).for_each(|(planned, frame)| {
                self.executor.hardware.place(planned.to).pool.give(frame, true)
            });
            return Outcome::Landed(Err(error), took);
        }
        let sampled = |(planned, frame): (&Move, Frame)| {
            let ends = planned
                .from
                .filter(|_| self.clock.is_some())
                .map(|from| [from, (planned.to, frame)]);
            let on_host =
                ends.into_iter().flatten().find(|&(location, _)| location == Location::Host);
            // SAFETY: both ends are full and parked, and stay so while the chunk is busy.
            (frame, on_host.map(|(_, frame)| unsafe { journal::sample(frame) }))
        };
        Outcome::Landed(Ok(filled.map(sampled).collect()), took)
    }
}

/// Aborts if `work` panics. Chunks could be half moved or busy for good, so going on could lose
/// writes or hang faults.
fn without_unwinding<R>(work: impl FnOnce() -> R) -> R {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
        .unwrap_or_else(|_| die("the migration engine panicked"))
}
