//! Serving one fault: who asked, where the chunk should be, and what comes along with it.

use std::sync::Once;
use std::time::Instant;

use super::job::Leg;
use super::state::{Cause, Touch};
use super::{Engine, Locked};
use crate::pages::Fault;
use crate::policy::Miss;
use crate::sys::process::warn;
use crate::sys::thread::die;
use crate::trace::Faulting;
use crate::trace::record::Answer;
use crate::{Chunk, Error, Location, Result, Span};

impl crate::space::Owner for Engine {
    /// Makes the touch behind `fault` succeed and wakes its thread, or aborts (invariant 5).
    fn serve(&self, fault: Fault) {
        let traced = self.tracer.begin_fault(&fault);
        let served = self.lock().ok().and_then(|mut engine| engine.serve(fault, traced));
        if let Some(span) = served {
            self.pages.wake(span);
        }
    }
}

/// The attempt after a failed one uses the chunk where it is, and is the last.
fn report_failure(fault: &Fault, error: &Error, attempts: u32) {
    static WARNED: Once = Once::new();
    if attempts > 1 {
        die(format_args!("cannot serve the touch of {:#x}: {error}", fault.address));
    }
    WARNED.call_once(|| warn(format_args!("a chunk that was touched could not migrate: {error}")));
}

impl Locked<'_> {
    /// Returns the chunks whose waiting threads should be woken, unless the fault has to wait for
    /// a loan. Unlocks meanwhile.
    pub(super) fn serve(&mut self, fault: Fault, traced: Option<Faulting>) -> Option<Span> {
        let chunk = fault.chunk();
        let worker = self.workers.get(&fault.thread).map(|&device| (device, &self.pools[device]));
        let (side, epoch) = match worker {
            Some((device, pool)) if pool.runs > 0 => (Location::Device(device), pool.epoch),
            _ => (Location::Host, worker.map_or(0, |(_, pool)| pool.epoch)),
        };
        let idle_worker = worker.is_some() && side == Location::Host;
        let repeat = self.progress.is_repeat(&fault, epoch);
        if idle_worker && !repeat {
            // Almost surely a message that outlived its run. A real one will come again.
            return Some(chunk.into());
        }

        let (mut answer, mut woken) = (Answer::Joined, Span::from(chunk));
        let mut attempts = 0;
        while let Some(allocation) = self.live_allocation_of(chunk) {
            match self.touch(&fault) {
                Touch::Proceed => {
                    // Before Linux 6.13 a frame could carry stale protection through `mremap`.
                    if fault.protected && answer == Answer::Joined {
                        self.allow_writes(chunk);
                    } else if self.progress.is_stuck(fault.thread)
                        && self.engine.pages.is_absent(fault.address)
                    {
                        die(format_args!(
                            "the page at {:#x} was dropped behind uvm's back, as by madvise: use discard",
                            fault.address
                        ));
                    }
                    break;
                }
                _ if self.progress.was_woken(&fault) || !self.is_active(side) => break,
                Touch::Wait => self.wait_for_chunk(chunk),
                Touch::Defer => return self.defer(fault),
                Touch::Collapse => {
                    self.chunk(chunk)
                        .mapped_at()
                        .into_iter()
                        .for_each(|kept| self.drop_other_copies(chunk, kept));
                    self.allow_writes(chunk);
                    answer = Answer::Remapped;
                }
                Touch::Miss => {
                    self.progress.serving(fault.thread);
                    let miss = Miss {
                        chunk,
                        allocation,
                        side,
                        access: fault.access,
                        limit: self.window_limit(side),
                    };
                    let (to, verdict, window) = self.decide(&miss, repeat, attempts > 0);
                    let outcome = self.fetch(&miss, to, window);
                    (answer, woken, attempts) = (verdict, window, attempts + 1);
                    if let Err(error) = outcome
                        && self.touch(&fault) == Touch::Miss
                    {
                        report_failure(&fault, &error, attempts);
                    }
                }
            }
        }
        self.journal.fault(&fault, side, answer, woken, traced);
        // Only a real delivery counts, or late messages could keep cancelling each other.
        if self.chunk(chunk).mapping.is_some() {
            self.progress.waking(fault.thread, woken);
        }
        Some(woken)
    }

    pub(super) fn touch(&self, fault: &Fault) -> Touch {
        self.chunk(fault.chunk()).touch(fault.access)
    }

    /// Whether threads may be running on `side`.
    pub(super) fn is_active(&self, side: Location) -> bool {
        self.pool(side).is_none_or(|pool| pool.runs > 0)
    }

    /// Waits, unlocked, keeping prefetches and evictions off `chunk` so that the fault goes next.
    fn wait_for_chunk(&mut self, chunk: Chunk) {
        self.wanted.push(chunk);
        self.wait();
        if let Some(index) = self.wanted.iter().position(|&wanted| wanted == chunk) {
            self.wanted.swap_remove(index);
        }
        // Other faults wake on this too, and would pass it back and forth while the chunk is busy.
        if !self.chunk(chunk).busy && self.chunk(chunk).holds == 0 {
            self.announce();
        }
    }

    /// The largest window: a scan must not flush a full pool in a few steps.
    fn window_limit(&self, side: Location) -> usize {
        let share = self.pool(side).map(|pool| pool.budget.room().max(pool.budget.capacity() / 8));
        self.engine.read_ahead.min(share.unwrap_or(usize::MAX)).max(1)
    }

    /// Where the chunk should be used, why, and the window around it.
    ///
    /// `repeat` says that the thread faulted on it a moment ago, and `failed` that bringing it has
    /// been tried already.
    fn decide(&mut self, miss: &Miss, repeat: bool, failed: bool) -> (Location, Answer, Span) {
        let Miss { chunk, side, .. } = *miss;
        let reachable = self.reachable(chunk, side);
        if failed {
            return (
                reachable,
                if reachable == side { Answer::Fetched } else { Answer::InPlace },
                chunk.into(),
            );
        }
        let window = self.window(miss);
        let state = self.chunk(chunk);
        let (to, answer) = if state.frame(side).is_some() {
            (side, Answer::Remapped)
        } else if let Some(place) = self.advised_place(chunk, side) {
            (place, Answer::InPlace)
        } else if self.has_room(chunk, side) {
            (side, Answer::Fetched)
        } else if repeat && state.evicted {
            (reachable, Answer::InPlace)
        } else {
            let returning = state.evicted;
            let guard = self.pool_mut(side).and_then(|pool| pool.guard.as_mut());
            match guard.is_some_and(|guard| guard.miss(chunk, window, returning, Instant::now())) {
                true => (reachable, Answer::Guarded),
                false => (side, Answer::Fetched),
            }
        };
        (to, answer, window)
    }

    /// The policy's window, cut down to what is allowed and stretched to include the miss.
    fn window(&mut self, miss: &Miss) -> Span {
        if self.engine.read_ahead <= 1 {
            return miss.chunk.into();
        }
        let hint = self.read_ahead.window(miss).intersection(miss.allocation);
        if hint.is_empty() {
            return miss.chunk.into();
        }
        let start = hint.start().clamp(miss.chunk.before(miss.limit - 1), miss.chunk);
        let end = hint.end().clamp(miss.chunk.after(1), start.after(miss.limit));
        (start..end).into()
    }

    /// Where `side` can use `chunk` without any room being made for it.
    fn reachable(&self, chunk: Chunk, side: Location) -> Location {
        let state = self.chunk(chunk);
        let mut copies = state.copies().map(|(location, _)| location);
        let parked = state
            .frame(side)
            .map(|_| side)
            .or_else(|| copies.find(|&at| self.engine.is_mappable(at)));
        state.mapped_at().or(parked).unwrap_or(Location::Host)
    }

    /// The other location at which advice has `side` use `chunk`.
    fn advised_place(&self, chunk: Chunk, side: Location) -> Option<Location> {
        let hints = self.hints.get(chunk);
        let birthplace = hints.preferred().filter(|&place| place == Location::Host);
        let place =
            self.chunk(chunk).copies().next().map(|(location, _)| location).or(birthplace)?;
        (hints.leaves_in_place(side, place) && self.engine.is_mappable(place)).then_some(place)
    }

    /// Maps the missed chunk at `to`, with the parked chunks of `window` that belong there too.
    fn fetch(&mut self, miss: &Miss, to: Location, window: Span) -> Result<()> {
        let advised = self.advised_place(miss.chunk, miss.side);
        let belongs = |&chunk: &Chunk| {
            let state = self.chunk(chunk);
            let alike = self.advised_place(chunk, miss.side) == advised;
            state.mapping.is_none() && alike && (to == miss.side || state.frame(to).is_some())
        };
        let above = Span::from(miss.chunk.after(1)..window.end()).iter();
        let below = Span::from(window.start()..miss.chunk).iter();
        let chunks = [miss.chunk].into_iter().chain(above.chain(below).filter(belongs));
        let leg = Leg::new(to, miss.access, chunks.map(Span::from));
        self.bring(Cause::Fault(miss.side), vec![leg])
    }
}
