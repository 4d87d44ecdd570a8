//! The planner: from a job and the tables to the next thing to do.
//!
//! Faults, prefetches, holds, loans, runs and frees are all *jobs*. A job takes chunks from its
//! [legs](Leg), marks them busy, and leads each through the [steps](Step) to its goal.
//! [`Job::next`] returns one [`Action`] at a time, and [`Job::record`] takes its [`Outcome`]. Both
//! change only the tables, so a test can drive any number of jobs in any order.
//!
//! Copies go in *waves*, several of which may be in flight. While a pool is full, a wave carries
//! the evictions that make room for the next, so that both directions move at once.
//!
//! A job sleeps only when it has nothing in flight and nothing busy, so jobs cannot deadlock.

mod action;
mod evict;
mod extents;
mod leg;
mod placement;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

pub(super) use self::action::{Action, Move, Outcome};
use self::evict::RunnersUp;
use self::extents::Clearance;
pub(super) use self::extents::{Change, ChangeKind};
use self::leg::Turn;
pub(super) use self::leg::{Aim, Cause, Leg, frames_needed, most_frames_needed};
pub(super) use self::placement::{Application, Leaning, draft};
use super::tables::{ChunkState, Goal, Mapping, Step, Tables};
use crate::device::{Frame, Pace};
use crate::pages::{Placed, Refusal};
use crate::{Access, Chunk, Error, Location, Result, Span};

#[derive(Debug)]
#[must_use]
pub(super) enum Next {
    Do(Action),
    /// Ask again when the tables have changed.
    Sleep,
    /// After a failure every chunk is whole, either where it was or where it was going.
    Done(Result<()>),
}

/// A chunk that the job has made busy.
#[derive(Clone, Copy, Debug)]
struct Task {
    chunk: Chunk,
    goal: Goal,
    /// The step that it waits for, and the location of the frame which that step is about.
    step: Step,
    location: Location,
    /// Whether the chunk was mapped before that step.
    was_mapped: bool,
}

#[derive(Debug, Default)]
pub(super) struct Job {
    cause: Cause,
    pace: Pace,
    legs: Vec<Leg>,
    /// While a wave is being filled, the leg whose turn it is and how many heavy tasks it has added.
    boarding: Option<(usize, usize)>,
    tasks: Vec<Task>,
    /// The tasks whose frames the executor is parking or mapping now.
    paging: Vec<Task>,
    flying: VecDeque<Vec<Task>>,
    /// Chunks that wait for room. They are busy, so that no other job makes room for them too.
    homeless: FxHashSet<Chunk>,
    /// Chunks that would not move.
    stuck: FxHashSet<Chunk>,
    /// The number of victims that the policy was last asked for, and its answer.
    ranking: (usize, Option<Vec<Chunk>>),
    runners_up: RunnersUp,
    /// True if boarding again would get further, even though nothing has landed.
    replan: bool,
    /// True once running kernels have outlasted a withdrawal's patience. The job tries no other.
    kernels_persist: bool,
    /// The tables' version when boarding last began.
    seen: u64,
    failure: Option<Error>,
}

impl Job {
    pub(super) fn new(cause: Cause, pace: Pace) -> Self {
        Self { cause, pace, ..Self::default() }
    }

    pub(super) fn set_legs(&mut self, legs: Vec<Leg>) {
        self.legs = legs;
    }

    pub(super) fn next(&mut self, tables: &mut Tables) -> Next {
        loop {
            if self.boarding.is_none() && !self.tasks.is_empty() {
                match self.advance(tables) {
                    Some(action) => return Next::Do(action),
                    None => continue,
                }
            }
            if self.flying.len() < self.pace.depth {
                if let Some(action) = self.board(tables) {
                    return Next::Do(action);
                }
                if std::mem::take(&mut self.replan) || !self.tasks.is_empty() {
                    continue;
                }
            }
            if !self.flying.is_empty() {
                return Next::Do(Action::Land);
            }
            self.release_homeless(tables);
            if self.legs.iter().all(Leg::is_done) {
                return Next::Done(self.failure.take().map_or(Ok(()), Err));
            }
            // What an earlier leg waits for may have happened while a later one asked for victims.
            if self.seen == tables.version() {
                return Next::Sleep;
            }
        }
    }

    /// Takes a wave's worth of chunks from each leg. It may need an action first, and then resumes.
    fn board(&mut self, tables: &mut Tables) -> Option<Action> {
        if self.boarding.is_none() {
            self.release_homeless(tables);
            self.seen = tables.version();
        }
        let (first, mut load) = self.boarding.take().unwrap_or_default();
        for leg in first..self.legs.len() {
            if let Some(action) = self.board_leg(tables, leg, &mut load) {
                self.boarding = Some((leg, load));
                return Some(action);
            }
            (load, self.ranking) = (0, (0, None));
        }
        None
    }

    fn board_leg(&mut self, tables: &mut Tables, leg: usize, load: &mut usize) -> Option<Action> {
        let (mut later, mut homeless, mut action) = (Vec::new(), Vec::new(), None);
        // A link that copies by itself is idle until the first wave has been parked.
        let is_idle =
            self.cause == Cause::Prefetch && self.pace.depth > 1 && self.flying.is_empty();
        let wave = if is_idle { self.pace.wave.div_ceil(4) } else { self.pace.wave };
        while homeless.len() < self.pace.wave * self.pace.depth
            && let Some(chunk) = self.legs[leg].pop()
        {
            if self.homeless.remove(&chunk) {
                tables.chunks.update(chunk, |state| state.busy = false);
            }
            let (patience, full, boarded) =
                (self.legs[leg].patience, *load >= wave, self.tasks.len());
            let (goal, clearance) =
                match (self.legs[leg].turn(tables, self.cause, chunk), tables.gpu) {
                    (Turn::Skip, _) => continue,
                    (Turn::Wait, _) => (None, Clearance::Later),
                    (Turn::Release, gpu) => {
                        (None, self.clear_for_release(tables, chunk, gpu?, patience))
                    }
                    (Turn::Go(Goal::InPlace { .. }), _) if full => (None, Clearance::Granted),
                    (Turn::Go(goal @ Goal::InPlace { .. }), gpu) => {
                        (Some(goal), self.clear_for_anchor(tables, chunk, gpu?))
                    }
                    (Turn::Go(goal), _) => match destination(tables, chunk, goal) {
                        Some(to) => (Some(goal), self.clear_for_frame(tables, chunk, to, patience)),
                        None => (Some(goal), Clearance::Granted),
                    },
                };
            match (clearance, goal) {
                (Clearance::Denied, _) => {}
                (Clearance::Later, _) => later.push(chunk),
                // A full wave looks on for chunks without room, so as to carry their evictions.
                (Clearance::Full, _) => homeless.push(chunk),
                (Clearance::Granted, Some(goal)) if !full => _ = self.admit(tables, chunk, goal),
                (clearance, _) => {
                    if let (Clearance::After(change), false) = (clearance, full) {
                        change.begin(tables);
                        action = Some(Action::Change(change));
                    }
                    self.legs[leg].put_back(&[chunk]);
                    break;
                }
            }
            *load += self.tasks[boarded..].iter().filter(|task| task.is_heavy(tables)).count();
        }
        self.legs[leg].put_back(&homeless);
        self.legs[leg].put_off(&later);
        if action.is_none() && !homeless.is_empty() {
            action = self.make_room(tables, leg, &homeless);
        }
        // With nothing under way the job may be about to sleep, and must keep nothing busy.
        if !self.tasks.is_empty() || !self.flying.is_empty() {
            homeless.retain(|&chunk| !tables.chunks.get(chunk).busy);
            homeless
                .iter()
                .for_each(|&chunk| tables.chunks.update(chunk, |state| state.busy = true));
            self.homeless.extend(homeless);
        }
        action
    }

    /// Starts leading `chunk` to `goal`, and returns the first step that needs the executor.
    fn admit(&mut self, tables: &mut Tables, chunk: Chunk, goal: Goal) -> Option<Step> {
        destination(tables, chunk, goal).inspect(|&to| tables.enter(chunk, to));
        self.resume(tables, chunk, goal)
    }

    /// Takes the steps that only change the tables. The chunk stays busy if there are others.
    fn resume(&mut self, tables: &mut Tables, chunk: Chunk, goal: Goal) -> Option<Step> {
        let evicted = matches!(goal, Goal::Evicted(_));
        let take_step = |state: &mut ChunkState| {
            let step = state.step(goal);
            state.busy = step.is_some();
            state.evicted |= evicted && step.is_none();
            (step, state.mapping.is_some())
        };
        let (step, was_mapped) = loop {
            match tables.chunks.update(chunk, take_step) {
                (Some((Step::Free, location)), _) => tables.free(chunk, location, evicted, true),
                next => break next,
            }
        };
        self.tasks.extend(step.map(|(step, location)| Task {
            chunk,
            goal,
            step,
            location,
            was_mapped,
        }));
        step.map(|(step, _)| step)
    }

    fn release_homeless(&mut self, tables: &mut Tables) {
        self.homeless
            .drain()
            .for_each(|chunk| tables.chunks.update(chunk, |state| state.busy = false));
    }

    /// One action for all the tasks that wait for the same step. Copies come last.
    fn advance(&mut self, tables: &mut Tables) -> Option<Action> {
        let mut steps = self.tasks.iter().map(|task| task.step);
        let Some(step) = steps.find(|&step| step != Step::Fill) else {
            let moves = self.tasks.iter().map(|task| task.planned_move(tables)).collect();
            self.flying.push_back(std::mem::take(&mut self.tasks));
            return Some(Action::Copy(moves));
        };
        self.paging = std::mem::take(&mut self.tasks);
        self.tasks.extend(self.paging.extract_if(.., |task| task.step != step));
        if let (Step::Anchor, Some(gpu)) = (step, tables.gpu) {
            // One call pins one run of chunks, and is undone whole, so it keeps to one extent.
            self.paging.sort_unstable_by_key(|task| task.chunk);
            let (first, end) =
                (self.paging[0].chunk, tables.extent(self.paging[0].chunk, gpu).end());
            let run = self
                .paging
                .iter()
                .zip(Span::from(first..end).iter())
                .take_while(|(task, next)| task.chunk == *next)
                .count();
            self.tasks.extend(self.paging.drain(run..));
        }

        if let Step::Map | Step::Share | Step::Expose = step {
            // The run that faulted may have ended, and the host must not find its chunks mapped.
            if matches!(self.cause, Cause::Fault(side) if !tables.runs.is_active(side)) {
                self.paging.drain(..).for_each(|task| task.cancel(tables));
                return None;
            }
            let access = if step == Step::Share { Access::Read } else { Access::Write };
            for &Task { chunk, location, .. } in &self.paging {
                tables
                    .chunks
                    .update(chunk, |state| state.mapping = Some(Mapping { location, access }));
                tables.note_use(chunk.into(), location);
            }
        }
        let frames = self.paging.iter().filter_map(|&Task { chunk, location, .. }| {
            Some(Placed { chunk, frame: tables.chunks.get(chunk).frame(location)? })
        });
        let with_witness = |placed: Placed| {
            let mut copies = tables.chunks.get(placed.chunk).copies();
            let witness =
                copies.find(|&(at, frame)| frame != placed.frame && tables.is_mappable(at));
            (placed, witness.map(|(_, frame)| frame))
        };
        Some(match step {
            Step::Park => Action::Park {
                frames: frames.collect(),
                force: self.paging[0].goal == Goal::Erased,
            },
            Step::Map => Action::Map(frames.collect()),
            Step::Share => Action::Share(frames.map(with_witness).collect()),
            Step::Unprotect => Action::Unprotect(frames.collect()),
            Step::Expose => {
                let (mapped, unmapped): (Vec<_>, Vec<_>) =
                    frames.zip(&self.paging).partition(|(_, task)| task.was_mapped);
                let [unmapped, mapped] = [unmapped, mapped]
                    .map(|list| list.into_iter().map(|(placed, _)| placed).collect());
                Action::Expose(unmapped, mapped)
            }
            Step::Anchor => Action::Anchor(tables.gpu?, frames.collect()),
            Step::Fill | Step::Free => unreachable!("neither changes the page table"),
        })
    }

    /// Brings the tables up to date with the action that [`next`](Self::next) last returned.
    pub(super) fn record(&mut self, tables: &mut Tables, outcome: Outcome) {
        match outcome {
            Outcome::Paged { refused, written } => {
                let refused: FxHashMap<_, _> =
                    refused.into_iter().map(|refusal| (refusal.chunk, refusal)).collect();
                for mut task in std::mem::take(&mut self.paging) {
                    match &mut task.goal {
                        // The other copies lack that write.
                        Goal::At { sole, .. } => *sole |= written.contains(&task.chunk),
                        Goal::InPlace { exposed, .. } => *exposed |= task.step == Step::Expose,
                        _ => {}
                    }
                    self.paged(tables, task, refused.get(&task.chunk).copied());
                }
            }
            Outcome::Anchored(Ok(())) => {
                for Task { chunk, goal, .. } in std::mem::take(&mut self.paging) {
                    tables.chunks.update(chunk, |state| state.anchor = state.frame(Location::Host));
                    self.resume(tables, chunk, goal);
                }
            }
            Outcome::Anchored(Err(error)) => {
                self.paging.drain(..).for_each(|task| task.cancel(tables));
                self.fail(error);
            }
            Outcome::Changed(change, made) => self.changed(tables, change, made),
            Outcome::Ranked(victims) => self.ranking.1 = Some(victims),
            Outcome::Started => {}
            Outcome::Landed(frames, took) => {
                let wave = self.flying.pop_front().expect("a wave was in flight");
                let share = took / wave.len() as u32;
                match frames {
                    Ok(frames) => wave
                        .into_iter()
                        .zip(frames)
                        .for_each(|(task, filled)| self.landed(tables, task, filled, share)),
                    Err(error) => {
                        wave.into_iter().for_each(|task| task.cancel(tables));
                        self.fail(error);
                    }
                }
            }
        }
    }

    fn paged(&mut self, tables: &mut Tables, task: Task, refusal: Option<Refusal>) {
        let Task { chunk, goal, step, location, .. } = task;
        let abandoned = refusal.is_some() && goal == Goal::Erased;
        match (step, refusal.is_none() || abandoned) {
            (Step::Park, true) | (Step::Map | Step::Share, false) => {
                tables.chunks.update(chunk, |state| (state.mapping, state.reserved) = (None, false))
            }
            (Step::Expose, false) if !task.was_mapped => {
                tables.chunks.update(chunk, |state| state.mapping = None)
            }
            (Step::Unprotect, _) => {
                let mapping = Some(Mapping { location, access: Access::Write });
                tables.chunks.update(chunk, |state| state.mapping = mapping)
            }
            _ => {}
        }
        if abandoned {
            tables.free(chunk, location, false, false);
        }
        let Some(refusal) = refusal.filter(|_| !abandoned) else {
            self.resume(tables, chunk, goal);
            return;
        };
        task.cancel(tables);
        self.stuck.insert(chunk);
        // Pages are pinned only while I/O lasts, which is no reason to fail a hint.
        let essential = matches!(
            (self.cause, goal),
            (Cause::Hold | Cause::Loan, Goal::At { .. } | Goal::InPlace { .. })
        );
        if essential || !refusal.is_pinned() || step != Step::Park {
            self.fail(refusal.into());
        }
    }

    fn landed(
        &mut self,
        tables: &mut Tables,
        task: Task,
        (frame, sample): (Frame, Option<u32>),
        took: Duration,
    ) {
        let (Move { chunk, from, to, .. }, evicted) =
            (task.planned_move(tables), matches!(task.goal, Goal::Evicted(_)));
        tables.chunks.update(chunk, |state| {
            state.add_copy(to, frame);
            state.evicted = evicted;
        });
        match from {
            Some((from, _)) => {
                let duplicate = matches!(task.goal, Goal::At { sole: false, .. });
                tables.journal.migration(
                    chunk,
                    [from, to],
                    self.cause.traced(evicted),
                    duplicate,
                    took,
                    sample,
                );
            }
            None => tables.journal.populate(chunk, to),
        }
        if let Some(device) = tables.device_mut(to).filter(|_| self.cause == Cause::Prefetch) {
            device.unused.insert(Span::from(chunk).range());
        }
        self.resume(tables, chunk, task.goal);
    }

    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.legs.iter_mut().for_each(Leg::abandon);
    }
}

impl Task {
    /// Whether it takes long enough to count towards a wave.
    fn is_heavy(&self, tables: &Tables) -> bool {
        let copies = matches!(self.goal, Goal::Evicted(_) | Goal::InPlace { .. })
            || self.step == Step::Share;
        copies || destination(tables, self.chunk, self.goal).is_some()
    }

    fn planned_move(&self, tables: &Tables) -> Move {
        let (state, to) = (tables.chunks.get(self.chunk), self.location);
        let into = state.anchor.filter(|_| to == Location::Host);
        Move { chunk: self.chunk, from: state.copies().next(), to, into }
    }

    /// Lets go of the chunk, which is whole, and of the room that was taken for it.
    fn cancel(self, tables: &mut Tables) {
        destination(tables, self.chunk, self.goal)
            .inspect(|&to| tables.leave(self.chunk, to, false));
        tables.chunks.update(self.chunk, |state| state.busy = false);
    }
}

/// The location that `chunk` needs a new frame at to reach `goal`, unless that is an eviction's.
fn destination(tables: &Tables, chunk: Chunk, goal: Goal) -> Option<Location> {
    let Goal::At { location, .. } = goal else { return None };
    tables.chunks.get(chunk).frame(location).is_none().then_some(location)
}
