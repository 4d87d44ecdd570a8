//! A stream's commands, and the thread that runs them.
//!
//! The thread is itself one of its device's workers, so a small kernel costs one hand-off each way
//! and a kernel never waits for another stream's. A command is taken off the queue, and all that it
//! owns is dropped, before its event ends: a scope relies on that.
//!
//! A brief GPU kernel that is started as it joins an idle queue is *lone*, until another command
//! joins. It needs no hand-off at all, because whoever waits for it may end it.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;

use parking_lot::{Condvar, Mutex};
use uvm::Engine;
use uvm::gang::{HAND_OFF, spin_until};

use super::doze::Doze;
use super::event::{Attendant, GPU_PATIENCE};
use super::uses::{LastUsers, Uses};
use super::{Event, Roster, Work};
use crate::cuda::{Leader, Progress};
use crate::{Device, Error, Result, worker};

/// The most GPU kernels of one stream that the driver has at once.
const CONVOY: usize = 64;
/// Asking the driver about a kernel takes half as long as launching it. So a long convoy is asked
/// about, and made up again, this many kernels at a time.
const STRIDE: usize = 16;
/// A GPU kernel whose data is not ready is seldom alone, and finding that out delays it. So this
/// many commands, counting that one, simply take their turns.
const RESPITE: usize = 8;

struct Command {
    event: Event,
    uses: Uses,
    /// None once the command has started.
    work: Option<Work>,
    /// The memory that was freed while it could still use them.
    keeps: Vec<Arc<dyn Send + Sync>>,
}

#[derive(Default)]
struct State {
    /// The one that is running, if any, comes first.
    commands: VecDeque<Command>,
    /// How many commands have left the queue, which is also the number of the first one in it.
    ended: usize,
    users: LastUsers,
    /// Whether the queue is in its runtime's roster of busy queues.
    listed: bool,
    /// The stream has been dropped, so the thread ends when it runs out of commands.
    closed: bool,
    /// The thread has ended, after the last command.
    drained: bool,
    /// The stream's unreported failure, as of the last command that has ended.
    failure: Option<Error>,
    /// The event of the command that was queued last.
    latest: Option<Event>,
    /// How many scopes are open.
    scopes: usize,
    /// The number after that of the last GPU kernel that was started ahead of its turn.
    started: usize,
    /// That kernel, if the next command may follow it.
    leader: Option<Leader>,
    /// The number of the first command after the [`RESPITE`].
    hopeful: usize,
    /// Whether the queue has just one command, and that is a lone kernel.
    is_lone: bool,
    /// Whether a thread of the program's is ending a lone kernel. Later commands wait for that.
    is_taken: bool,
    doze: Doze,
}

impl State {
    fn is_idle(&self) -> bool {
        self.latest.as_ref().is_none_or(Event::is_finished)
    }

    /// Whether the stream's thread has a command to take, or is to end.
    fn needs_thread(&self) -> bool {
        let has_command = !self.commands.is_empty() && !self.doze.is_withheld();
        !self.is_taken && (has_command || self.closed)
    }

    /// Starts the first command if it is a GPU kernel that is ready. All before it have ended.
    fn start_first(&mut self) {
        let is_gpu =
            matches!(self.commands.front(), Some(Command { work: Some(Work::Gpu(_)), .. }));
        if is_gpu && self.started.max(self.hopeful) <= self.ended && self.failure.is_none() {
            self.start(0, None);
            if self.started <= self.ended {
                self.hopeful = self.ended + RESPITE;
            }
        }
    }

    /// Starts up to `count` GPU kernels behind those that the driver has.
    fn start_followers(&mut self, count: usize) {
        for _ in 0..count {
            let index = self.started.saturating_sub(self.ended);
            if self.failure.is_some() || !(1..self.commands.len().min(CONVOY)).contains(&index) {
                return;
            }
            // Freeing may wait for running kernels, and so must not come between two.
            let leader = self.leader.take().filter(|_| self.commands[index - 1].keeps.is_empty());
            let Some(leader) = leader else { return };
            self.start(index, Some(leader));
        }
    }

    /// Keeps the driver supplied with kernels, and finds out which of those that it has are over.
    fn tend_convoy(&mut self) {
        if self.started <= self.ended + 2 * STRIDE {
            self.start_followers(2);
        } else if self.ended.is_multiple_of(STRIDE) {
            if let Some(Leader { context, .. }) = self.leader {
                context.within(|| self.start_followers(2 * STRIDE));
            }
            let mut is_passed = false;
            for command in self.commands.range_mut(..STRIDE).rev() {
                let Some(Work::Gpu(kernel)) = &mut command.work else { break };
                is_passed = kernel.has_ended(is_passed);
                if !is_passed {
                    break;
                }
            }
        }
    }

    fn start(&mut self, index: usize, leader: Option<Leader>) {
        if let Some(Command { event, work: Some(Work::Gpu(kernel)), .. }) =
            self.commands.get_mut(index)
        {
            self.leader = kernel.start_if_ready(event, leader);
            if kernel.has_started() {
                self.started = self.ended + index + 1;
            }
        }
    }
}

pub(crate) struct Queue {
    number: usize,
    /// The runtime's queues that a free has to ask. A queue joins when it gets a command, and leaves
    /// when a free finds it empty, so frees pay nothing for idle streams.
    busy: Arc<Roster>,
    state: Mutex<State>,
    pushed: Condvar,
    /// The length of `commands`, for reading without the lock.
    length: AtomicUsize,
}

impl Queue {
    /// `number` tells the queue from the others of its runtime.
    pub(crate) fn new(number: usize, busy: Arc<Roster>) -> Arc<Self> {
        let (state, pushed, length) = Default::default();
        Arc::new(Self { number, busy, state, pushed, length })
    }

    pub(crate) fn number(&self) -> usize {
        self.number
    }

    pub(crate) fn push(self: &Arc<Self>, event: Event, uses: Uses, mut work: Work) -> Event {
        if let Err(error) = Engine::check_process() {
            event.finish(Err(error));
            return event;
        }
        let mut state = self.state.lock();
        if state.drained {
            // Only `Runtime::synchronize` can still reach the queue of a stream that is gone.
            event.finish(Ok(()));
            return event;
        }
        if matches!(work, Work::Report) && state.scopes == 0 {
            work = Work::Synchronize;
        }
        // An empty queue is not enough: dropping the last command may wait for running kernels.
        let is_first = state.is_idle();
        if is_first && work.is_question() {
            event.finish(work.answer(&mut state.failure));
            return event;
        }
        if !std::mem::replace(&mut state.listed, true) {
            self.busy.add(self);
        }
        if matches!(work, Work::Gpu(_)) || state.latest.as_ref().is_some_and(Event::is_eager) {
            event.make_eager();
        }
        state.latest = Some(event.clone());
        state.commands.push_back(Command {
            event: event.clone(),
            uses,
            work: Some(work),
            keeps: Vec::new(),
        });
        // A backlog is left to the stream's thread, which starts many kernels at a time.
        if is_first {
            state.start_first();
        } else if state.started + 1 == state.ended + state.commands.len() {
            state.start_followers(1);
        }
        self.length.store(state.commands.len(), Ordering::Release);
        let is_lone = is_first && state.started > state.ended && state.leader.is_some();
        state.is_lone = is_lone;
        if is_lone {
            event.set_attendant(Arc::<Self>::downgrade(self));
        }
        state.doze.announce(is_lone);
        let must_wake = state.needs_thread();
        drop(state);
        if must_wake {
            self.pushed.notify_one();
        }
        event
    }

    pub(crate) fn synchronize(self: &Arc<Self>) -> Event {
        self.push(Event::new(), Uses::NOTHING, Work::Synchronize)
    }

    /// Like `synchronize`, but while a scope is open the failure is only reported, not cleared.
    /// Clearing it would let the scope's later commands run, which should be skipped.
    pub(crate) fn synchronize_from_outside(self: &Arc<Self>) -> Event {
        self.push(Event::new(), Uses::NOTHING, Work::Report)
    }

    /// Calls `body`, which does not unwind, with a scope open.
    pub(crate) fn scoped<R>(&self, body: impl FnOnce() -> R) -> R {
        self.state.lock().scopes += 1;
        let returned = body();
        // In a child that `body` forked, the lock may be held for ever.
        if Engine::check_process().is_ok() {
            self.state.lock().scopes -= 1;
        }
        returned
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.state.lock().is_idle()
    }

    /// The event of the command that was queued last.
    pub(super) fn latest(&self) -> Option<Event> {
        self.state.lock().latest.clone()
    }

    pub(crate) fn close(&self) {
        self.state.lock().closed = true;
        self.pushed.notify_one();
    }

    /// Keeps `memory` alive until the last command that uses its `addresses` has ended, and returns
    /// that command's event.
    pub(crate) fn keep_while_used(
        &self,
        addresses: Range<usize>,
        memory: &Arc<dyn Send + Sync>,
    ) -> Option<Event> {
        let State { commands, ended, users, listed, started, is_lone, doze, .. } =
            &mut *self.state.lock();
        if commands.is_empty() {
            *listed = false;
            self.busy.remove(self);
            return None;
        }
        let queued = *ended..*ended + commands.len();
        let uses = |number: usize| &commands[number - *ended].uses;
        let last = users.take(addresses, queued, uses)?;
        // As in `start_followers`.
        let last = &mut commands[last.max(started.saturating_sub(1)) - *ended];
        last.keeps.push(Arc::clone(memory));
        // Freeing may wait for running kernels, so it is left to the stream's thread.
        if std::mem::take(is_lone) {
            doze.announce(false);
            self.pushed.notify_one();
        }
        Some(last.event.clone())
    }

    /// Runs commands until the queue is closed and empty. If a failure is still unreported then,
    /// it is passed to `leave_failure` before any other thread can see that the queue has drained.
    pub(crate) fn serve(&self, device: &Device, leave_failure: impl Fn(Error)) {
        let _worker = worker::become_worker(&device.runtime().shared.engine, device.index());
        let (mut run, mut polls) = (None, true);
        loop {
            if polls {
                spin_until(HAND_OFF, || self.length.load(Ordering::Acquire) > 0);
            }
            let Some((event, work, mut failure)) = self.next(&leave_failure) else { break };
            let is_question = work.is_question();
            let outcome = work.perform(&event, &mut failure, device, &mut run);

            // Kernels back to back share a run, which saves parking and mapping between them.
            let kernel_follows = || {
                matches!(
                    self.state.lock().commands.get(1),
                    Some(Command { work: Some(Work::Kernel(_)), .. })
                )
            };
            run.take_if(|_| !kernel_follows() || failure.is_some());

            polls = !self.retire(&event, outcome, failure, is_question);
        }
        self.busy.remove(self);
    }

    /// Takes the first command off the queue, and ends its `event`. Says whether the stream's thread
    /// may doze.
    fn retire(
        &self,
        event: &Event,
        outcome: Result<()>,
        failure: Option<Error>,
        is_question: bool,
    ) -> bool {
        let mut state = self.state.lock();
        let finished = state.commands.pop_front();
        (state.ended, state.failure, state.is_lone) = (state.ended + 1, failure, false);
        if !is_question {
            state.doze.count();
        }
        self.length.store(state.commands.len(), Ordering::Release);
        let may_doze = state.doze.is_earned();
        drop(state);
        drop(finished);
        event.finish(outcome);
        may_doze
    }

    /// Ends the kernel of `event`, if it is lone and the stream's thread has not taken it. It is
    /// pending while the GPU runs that kernel.
    fn end_lone_kernel(&self, event: &Event) -> Poll<()> {
        let mut state = self.state.lock();
        if !state.is_lone || event.is_finished() {
            return Poll::Ready(());
        }
        let State { commands, is_taken, doze, .. } = &mut *state;
        let work = &mut commands[0].work;
        let Some(Work::Gpu(kernel)) = work else {
            doze.attend();
            return Poll::Ready(());
        };
        let progress = kernel.progress();
        if progress != Progress::EndedUnseen {
            doze.attend();
        }
        if *is_taken || progress == Progress::Running {
            return Poll::Pending;
        }
        let Some(Work::Gpu(kernel)) = work.take() else { unreachable!("it was just there") };
        *is_taken = true;
        drop(state);

        // A kernel is started ahead of its turn only if nothing has failed.
        let outcome = kernel.execute(event);
        self.retire(event, outcome.clone(), outcome.err(), false);
        let mut state = self.state.lock();
        state.is_taken = false;
        if state.needs_thread() {
            self.pushed.notify_one();
        }
        Poll::Ready(())
    }

    /// The failure that no synchronisation has reported.
    pub(crate) fn unreported(&self) -> Option<Error> {
        self.state.lock().failure.clone()
    }

    /// Waits for a command, and returns it with the stream's failure.
    fn next(&self, leave_failure: impl Fn(Error)) -> Option<(Event, Work, Option<Error>)> {
        let mut state = self.state.lock();
        loop {
            match state.doze.look() {
                _ if state.needs_thread() => break,
                Some(period) => _ = self.pushed.wait_for(&mut state, period),
                None => self.pushed.wait(&mut state),
            }
        }
        state.doze.wake();
        state.drained = state.commands.is_empty();
        state.failure.iter().filter(|_| state.drained).cloned().for_each(leave_failure);
        state.start_first();
        state.tend_convoy();
        let failure = state.failure.clone();
        let command = state.commands.front_mut()?;
        Some((command.event.clone(), command.work.take()?, failure))
    }
}

impl Attendant for Queue {
    fn attend(&self, event: &Event) {
        spin_until(GPU_PATIENCE, || self.end_lone_kernel(event).is_ready());
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("length", &self.length).finish_non_exhaustive()
    }
}
