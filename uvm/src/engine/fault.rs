//! Serving one fault: who asked, where the chunk should be, and what comes along with it.

use std::sync::Once;

use super::ahead;
use super::executor::{Executor, Poll};
use super::planner::{Aim, Cause, Leg};
use super::tables::reservations::{Kind, Request, Stall, Verdict};
use super::tables::{Lead, Need, Tables};
use crate::pages::Fault;
use crate::policy::Miss;
use crate::sys::process::warn;
use crate::sys::thread::die;
use crate::trace::record::Answer;
use crate::{Chunk, Error, Location, Span, sync, trace};

/// A fault that is being served.
struct Serving {
    fault: Fault,
    side: Location,
    /// The number of jobs that have been run for it.
    attempts: u32,
    answer: Answer,
    /// The chunks whose waiting threads are to be woken.
    window: Span,
    /// The lead whose marker it has touched.
    lead: Option<Lead>,
}

/// What a fault needs next.
enum Finding {
    /// Nothing more: the touch would succeed, or its thread is no longer waiting.
    Served,
    /// Nothing, it seems, and yet the thread keeps faulting. The chunk has been marked busy, so that
    /// the cause can be looked for.
    Futile,
    /// Before Linux 6.13 a frame could carry stale write protection through `mremap`. The chunk has
    /// been marked busy, so that the protection can be lifted.
    Protected,
    /// A job. The chunk has been marked busy, so that other faults on it wait for this one.
    Miss(Miss),
    /// It waits in the queue, and whoever ends the chunk's last loan will serve it.
    Queued,
    /// It would wait for ever, if these threads really are waiting. Messages can be stale.
    Stalled { stalls: Vec<Stall>, certain: bool },
}

/// Makes the touch behind `fault` succeed and wakes its thread, or aborts (invariant 5).
pub(super) fn serve(executor: &Executor, fault: Fault) {
    let (pages, chunk) = (&executor.hardware.pages, fault.chunk());
    let traced = executor.tracer.begin_fault(&fault);
    let Some(mut serving) =
        executor.update(|tables| Serving::begin(tables, fault, executor.read_ahead))
    else {
        return pages.wake(chunk.into());
    };
    serving.lead.filter(|_| traced.is_some()).inspect(|lead| trace::resume_request(lead.request));
    let (mut failure, mut missed) = (None, None);
    let finding = loop {
        let miss = match executor.wait(|tables| serving.examine(tables, executor.read_ahead)) {
            Finding::Miss(miss) => miss,
            finding => break finding,
        };
        failure.take().inspect(|error| serving.report(error));
        missed = Some(miss);
        serving.window = match serving.lead {
            _ if executor.read_ahead <= 1 || serving.attempts > 0 => chunk.into(),
            Some(lead) => lead.span.intersection(miss.allocation),
            None => executor.advisers.window(&miss),
        };
        failure =
            executor.run(Cause::Fault(miss.side), |tables| vec![serving.plan(tables, &miss)]).err();
    };
    match finding {
        Finding::Protected => pages.allow_writes(chunk),
        Finding::Futile => pages.diagnose(fault),
        _ => {}
    }
    let owned = matches!(finding, Finding::Protected | Finding::Futile);
    let served = owned || matches!(finding, Finding::Served);
    executor.update(|tables| {
        if served {
            serving.go_on(tables, missed.filter(|_| executor.leads.is_some()));
            tables.journal.fault(&fault, serving.side, serving.answer, serving.window, traced);
        }
        // Only a real delivery counts, or late messages could keep cancelling each other.
        if served && tables.chunks.get(chunk).mapping.is_some() {
            tables.progress.waking(fault.thread, serving.window, sync::now());
        }
        tables.chunks.update(chunk, |state| {
            state.wanted -= 1;
            state.busy &= !owned;
        });
    });
    match finding {
        Finding::Queued => return,
        Finding::Stalled { stalls, certain: true } => die(format_args!(
            "{}, and would wait for ever: end the loan first",
            Stall::list(&stalls)
        )),
        // Each thread that is really waiting faults again.
        Finding::Stalled { stalls, .. } => {
            stalls.iter().flat_map(|stall| stall.waiter.spans()).for_each(|span| pages.wake(span))
        }
        _ => {}
    }
    pages.wake(serving.window);
}

/// Serves the faults in the queue that no loan keeps waiting any longer.
pub(super) fn serve_queued(executor: &Executor) {
    while let Some((ticket, fault)) =
        executor.update(|tables| tables.reservations.next_free_touch())
    {
        // It keeps its place in the queue meanwhile, so that the next loan does not overtake it.
        serve(executor, fault);
        executor.update(|tables| {
            tables.reservations.leave(ticket);
            tables.progress.give_head_start(sync::now());
            tables.announce();
        });
    }
}

impl Serving {
    /// Returns none for a message that has almost surely outlived its run. A real one comes again.
    fn begin(tables: &mut Tables, fault: Fault, read_ahead: usize) -> Option<Self> {
        let (employer, epoch) = tables.runs.employer(fault.thread);
        let (running, repeat) =
            (tables.runs.is_active(employer), tables.progress.is_repeat(&fault, epoch));
        (running || repeat).then(|| {
            tables.chunks.update(fault.chunk(), |state| state.wanted += 1);
            let (side, window) =
                (if running { employer } else { Location::Host }, fault.chunk().into());
            let lead = tables.leads.reach(fault.chunk(), side).filter(|lead| {
                let is_there = tables.chunks.get(lead.marker()).frame(side).is_some();
                is_there || tables.leads.is_fetching(lead.span)
            });
            lead.inspect(|&lead| ahead::after_lead(tables, lead, read_ahead));
            Self { fault, side, attempts: 0, answer: Answer::Joined, window, lead }
        })
    }

    /// Accounts for the lead that the fault has reached, or begins one after what it has `missed`.
    fn go_on(&mut self, tables: &mut Tables, missed: Option<Miss>) {
        match (self.lead, missed, self.answer) {
            (Some(_), _, Answer::Remapped) => self.answer = Answer::Fetched,
            (None, Some(miss), Answer::Fetched) => {
                ahead::after_window(tables, &self.fault, &miss, self.window)
            }
            _ => {}
        }
    }

    fn examine(&self, tables: &mut Tables, read_ahead: usize) -> Poll<Finding> {
        let (fault, side, chunk) = (self.fault, self.side, self.fault.chunk());
        let Some(allocation) = tables.live_allocation(chunk) else {
            return Poll::Ready(Finding::Served);
        };
        let state = tables.chunks.get(chunk);
        let busy = state.busy;
        if state.allows(fault.access) {
            let protected = fault.protected && self.attempts == 0;
            if !protected && !tables.progress.is_stuck(fault.thread) {
                return Poll::Ready(Finding::Served);
            }
            tables.chunks.update(chunk, |state| state.busy = true);
            return Poll::Ready(if protected { Finding::Protected } else { Finding::Futile });
        }
        if tables.progress.was_woken(&fault) || !tables.runs.is_active(side) {
            return Poll::Ready(Finding::Served);
        }
        if let Some(gpu) = tables.reserved_at(chunk).filter(|&at| !tables.is_mappable(at)) {
            return Poll::Ready(self.queue(tables, gpu));
        }
        if busy || tables.leads.is_fetching(chunk.into()) {
            return Poll::Pending(None);
        }
        tables.chunks.update(chunk, |state| state.busy = true);
        tables.progress.serving(fault.thread);
        // A scan must not flush a full pool in a few steps.
        let ledger = tables.device(side).map(|device| &device.ledger);
        let share = ledger.map(|ledger| ledger.room().max(ledger.capacity() / 8));
        let is_crowded = ledger.is_some_and(|ledger| ledger.room() == 0);
        let limit = read_ahead.min(share.unwrap_or(usize::MAX)).max(1);
        let access = fault.access;
        Poll::Ready(Finding::Miss(Miss { chunk, allocation, side, access, limit, is_crowded }))
    }

    /// Puts the fault in the queue, behind the loans of its chunk to `gpu`.
    fn queue(&self, tables: &mut Tables, gpu: Location) -> Finding {
        let (fault, now) = (self.fault, sync::now());
        // A signal makes a waiting thread fault again.
        tables.reservations.forget_touch(fault.thread, fault.chunk());
        let request = Request::new(fault.thread, fault.chunk().into(), Kind::Touch(fault, gpu));
        let ticket = tables.reservations.join(request, now);
        tables.announce();
        let Verdict::Never(_, stalls) = tables.reservations.verdict(ticket, now) else {
            return Finding::Queued;
        };
        for waiter in stalls.iter().map(|stall| &stall.waiter) {
            waiter
                .spans()
                .for_each(|span| tables.reservations.forget_touch(waiter.thread, span.start()));
        }
        Finding::Stalled { stalls, certain: tables.progress.is_stuck(fault.thread) }
    }

    /// Decides where the missed chunk is to be used, and which chunks of the window belong there too.
    fn plan(&mut self, tables: &mut Tables, miss: &Miss) -> Leg {
        let Miss { chunk, side, .. } = *miss;
        tables.chunks.update(chunk, |state| state.busy = false);
        let (to, answer) = self.decide(tables, chunk);
        (self.answer, self.attempts) = (answer, self.attempts + 1);

        let advised = tables.advised_place(chunk, side);
        let belongs = |&other: &Chunk| {
            let state = tables.chunks.get(other);
            let alike = tables.advised_place(other, side) == advised;
            state.mapping.is_none() && alike && (to == side || state.frame(to).is_some())
        };
        let above = Span::from(chunk.after(1)..self.window.end()).iter();
        let below = Span::from(self.window.start()..chunk).iter();
        Leg::new(
            Aim::Bring(to, miss.access),
            [chunk].into_iter().chain(above.chain(below).filter(belongs)),
        )
    }

    fn decide(&self, tables: &mut Tables, chunk: Chunk) -> (Location, Answer) {
        let (side, state) = (self.side, tables.chunks.get(chunk));
        let parked = state.residency().locations().find(|&at| tables.is_mappable(at));
        // Where the chunk can be used without any room being made for it.
        let reachable = state
            .mapped_at()
            .or(state.frame(side).map(|_| side))
            .or(parked)
            .unwrap_or(Location::Host);
        let reserved = tables.reserved_at(chunk).filter(|&at| tables.is_mappable(at));
        let returning = state.evicted;
        if let Some(place) = reserved {
            (place, if place == side { Answer::Remapped } else { Answer::InPlace })
        } else if self.attempts > 0 {
            (reachable, if reachable == side { Answer::Fetched } else { Answer::InPlace })
        } else if state.frame(side).is_some() {
            (side, Answer::Remapped)
        } else if let Some(place) = tables.advised_place(chunk, side) {
            (place, Answer::InPlace)
        } else if tables.need(chunk, side) != Need::Eviction {
            (side, Answer::Fetched)
        } else if returning && tables.progress.is_losing(self.fault.thread) {
            (reachable, Answer::InPlace)
        } else {
            let guard = tables.device_mut(side).and_then(|device| device.guard.as_mut());
            match guard.is_some_and(|guard| guard.miss(chunk, self.window, returning, sync::now()))
            {
                true => (reachable, Answer::Guarded),
                false => (side, Answer::Fetched),
            }
        }
    }

    /// Reports a job that failed to deliver. The next attempt uses the chunk where it is, and is the last.
    fn report(&self, error: &Error) {
        static WARNED: Once = Once::new();
        if self.attempts > 1 {
            die(format_args!("cannot serve the touch of {:#x}: {error}", self.fault.address));
        }
        WARNED.call_once(|| {
            warn(format_args!("a chunk that was touched could not migrate: {error}"))
        });
    }
}
