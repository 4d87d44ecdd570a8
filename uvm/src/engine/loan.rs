//! Loans: chunks that are kept on a device for work that cannot fault.
//!
//! A loan claims all its chunks in one step, and only when they fit beside those already lent. It
//! can then always evict its way in, and no two loans can each hold part of what the other needs.
//! A touch of a lent chunk that is not mapped waits until the loan ends.

use std::collections::BTreeMap;
use std::sync::Arc;

use rangemap::RangeSet;

use super::job::Leg;
use super::state::{Cause, Touch};
use super::{Engine, Locked, Piece, State};
use crate::pages::Fault;
use crate::sys::thread::die;
use crate::trace::record::{Event, Use};
use crate::{Access, Bytes, CHUNK_SIZE, Chunk, Location, Result, Span, ThreadId, fail};

/// On whose behalf a loan is made, which decides what it can safely wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Borrower {
    /// The calling thread, which ends the loan when it chooses.
    Caller,
    /// Work that this thread submitted, and that ends by itself.
    WorkOf(ThreadId),
}

/// Keeps pieces on a device until dropped.
#[derive(Debug)]
pub struct Loan {
    engine: Arc<Engine>,
    id: u64,
    _pieces: Vec<(Piece, Access)>,
}

#[derive(Debug)]
struct Record {
    device: Location,
    chunks: RangeSet<Chunk>,
    written: RangeSet<Chunk>,
    extents: RangeSet<Chunk>,
    /// The thread that has yet to end the loan. It must never wait for it.
    owner: Option<ThreadId>,
    /// Whether it has brought its chunks to a GPU that does not check accesses.
    repeatable: bool,
}

impl Record {
    fn overlaps(&self, span: Span) -> bool {
        !span.is_empty() && self.chunks.overlaps(&span.range())
    }

    fn access(&self, chunk: Chunk) -> Option<Access> {
        let written = self.written.contains(&chunk);
        self.chunks.contains(&chunk).then_some(if written { Access::Write } else { Access::Read })
    }
}

#[derive(Debug, Default)]
pub(super) struct Loans {
    records: BTreeMap<u64, Record>,
    issued: u64,
    /// A repeatable loan that ended when the engine was last locked. Its chunks still count it,
    /// until the lock is next taken. If that is to repeat it, as a loop of kernels does, neither
    /// loan costs time for each chunk.
    just_ended: Option<Record>,
    /// Threads that wait for a loan to end.
    waiting: Vec<ThreadId>,
}

impl Loans {
    fn add(&mut self, record: Record) -> u64 {
        self.issued += 1;
        self.records.insert(self.issued, record);
        self.issued
    }

    fn remove(&mut self, id: u64) -> Record {
        self.records.remove(&id).expect("a loan ends once")
    }

    /// Makes the loan that has just ended again, if `new` asks for the same.
    fn repeat(&mut self, new: &Record) -> Option<u64> {
        let same = |old: &mut Record| {
            (old.device, &old.chunks, &old.written) == (new.device, &new.chunks, &new.written)
        };
        let old = self.just_ended.take_if(same)?;
        Some(self.add(Record { owner: new.owner, ..old }))
    }

    fn owned_by(&self, thread: ThreadId) -> impl Iterator<Item = &Record> + Clone {
        self.records.values().filter(move |record| record.owner == Some(thread))
    }

    /// The loans that might never end if `thread` waited for them: its own and, if it has any, those
    /// of threads that could in turn be waiting for it.
    fn stalled_by(&self, thread: ThreadId) -> impl Iterator<Item = &Record> + Clone {
        let lends = self.owned_by(thread).next().is_some();
        let stalled = move |owner| owner == thread || (lends && self.waiting.contains(&owner));
        self.records.values().filter(move |record| record.owner.is_some_and(stalled))
    }
}

fn spans(set: &RangeSet<Chunk>) -> impl Iterator<Item = Span> {
    set.iter().cloned().map(Span::from)
}

/// The chunks' worth of capacity that `new` and those of `others` on its device take together.
fn footprint<'a>(new: &'a Record, others: impl Iterator<Item = &'a Record>) -> usize {
    let records = others.filter(|other| other.device == new.device).chain([new]);
    let extents = records.flat_map(|record| record.extents.iter().cloned()).collect();
    spans(&extents).map(Span::len).sum()
}

/// Whether `other` has a chunk of `new` on another device.
fn conflicts(new: &Record, other: &Record) -> bool {
    other.device != new.device && spans(&new.chunks).any(|span| other.overlaps(span))
}

impl Engine {
    /// Brings `pieces` to `device` and keeps them there. Waits for other loans to leave room.
    #[track_caller]
    pub fn lend(
        self: &Arc<Self>,
        device: usize,
        pieces: Vec<(Piece, Access)>,
        borrower: Borrower,
    ) -> Result<Loan> {
        let device = Location::Device(device);
        self.check_location(device)?;
        pieces.iter().try_for_each(|(piece, _)| piece.check_owner(self))?;
        let (thread, owner) = match borrower {
            Borrower::Caller => (ThreadId::current(), Some(ThreadId::current())),
            Borrower::WorkOf(thread) => (thread, None),
        };
        let _traced = self.tracer.begin(self.tracer.caller(), |request, thread, site| {
            let ranges = pieces.iter().map(Use::of).collect();
            Event::Loan { request, thread, site, device: device.into(), ranges }
        });

        let mut engine = self.lock()?;
        engine.progress.advanced(ThreadId::current());
        let record = engine.draft(device, &pieces, owner);
        engine.observe_pause();
        while !engine.can_claim(&record, thread)? {
            engine.wait_for_a_loan(thread);
        }
        let chunks = record.chunks.clone();
        let (id, legs) = engine.claim(record);
        let brought =
            engine.bring(Cause::Loan, legs).and_then(|()| engine.update_permits(device, &chunks));
        if brought.is_ok() {
            engine.fulfil(id);
        }
        engine.serve_deferred();
        drop(engine);
        let loan = Loan { engine: Arc::clone(self), id, _pieces: pieces };
        brought.map(|()| loan)
    }

    /// Lends `pieces`, which are this engine's, to work that the calling thread submits to a GPU,
    /// if there is nothing to wait for, move, check or trace, and nobody to overtake.
    pub fn lend_if_resident(
        self: &Arc<Self>,
        device: usize,
        pieces: &[(Piece, Access)],
    ) -> Option<Loan> {
        let device = Location::Device(device);
        let mut engine = self.try_lock_unsettled()?;
        let overtakes = engine.progress.is_paused() || !engine.loans.waiting.is_empty();
        if overtakes || self.tracer.is_on() || self.memory(device).shape().checked {
            return None;
        }
        let record = engine.draft(device, pieces, None);
        let id = engine.loans.repeat(&record).or_else(|| engine.claim_if_ready(record))?;
        engine.fulfil(id);
        Some(Loan { engine: Arc::clone(self), id, _pieces: pieces.to_vec() })
    }
}

impl Loan {
    /// Says that the loan will now end by itself, so that its thread may wait for it.
    pub fn disown(&mut self) {
        if let Ok(mut engine) = self.engine.lock()
            && let Some(record) = engine.loans.records.get_mut(&self.id)
        {
            record.owner = None;
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Ok(mut engine) = self.engine.lock() else { return };
        let record = engine.loans.remove(self.id);
        if record.repeatable && engine.deferred.is_empty() {
            engine.loans.just_ended = Some(record);
        } else {
            engine.unclaim(&record);
            // If the device has failed, its next use reports it.
            _ = engine.update_permits(record.device, &record.chunks);
            engine.park_idle_devices();
            engine.serve_deferred();
        }
        engine.announce();
    }
}

impl Locked<'_> {
    fn draft(
        &self,
        device: Location,
        pieces: &[(Piece, Access)],
        owner: Option<ThreadId>,
    ) -> Record {
        let mut record = Record {
            device,
            chunks: RangeSet::new(),
            written: RangeSet::new(),
            extents: RangeSet::new(),
            owner,
            repeatable: false,
        };
        for (span, access) in pieces.iter().map(|(piece, access)| (piece.span(), *access)) {
            let Some(last) = span.iter().next_back() else { continue };
            record.chunks.insert(span.range());
            record.written.extend((access == Access::Write).then(|| span.range()));
            record
                .extents
                .insert(self.extent(span.start(), device).start()..self.extent(last, device).end());
        }
        record
    }

    /// Whether `new` can be claimed now. Fails if waiting could never make it so.
    fn can_claim(&self, new: &Record, thread: ThreadId) -> Result<bool> {
        let device = new.device;
        let capacity = self.pool(device).map_or(0, |pool| pool.budget.capacity());
        let size = |chunks| Bytes(chunks * CHUNK_SIZE);
        let mut own = self.loans.stalled_by(thread);
        let (alone, with_own) = (footprint(new, std::iter::empty()), footprint(new, own.clone()));
        if with_own > capacity {
            let beside = match with_own - alone {
                0 => String::new(),
                more => format!(" beside the {} that must be returned first", size(more)),
            };
            fail!(
                OutOfDeviceMemory,
                "the ranges need {}{beside}, and {device} holds {}: name less at a time, or give it more memory",
                size(alone),
                size(capacity)
            );
        }
        if own.any(|other| conflicts(new, other)) {
            fail!(
                InvalidOperation,
                "one of the ranges is lent to another device: end that loan first"
            );
        }
        spans(&new.chunks).try_for_each(|span| self.check_unheld(span))?;

        let others = self.loans.records.values();
        // A waiting touch goes first, unless it waits for a loan that may be kept indefinitely.
        let kept = |chunk: Chunk| {
            others.clone().any(|other| other.owner.is_some() && other.overlaps(chunk.into()))
        };
        let mut touched = self.deferred.iter().map(Fault::chunk);
        Ok(footprint(new, others.clone()) <= capacity
            && !others.clone().any(|other| conflicts(new, other))
            && !touched.any(|chunk| new.chunks.contains(&chunk) && !kept(chunk)))
    }

    /// Returns the loan's id, and the legs that bring those of its chunks that are not ready.
    fn claim(&mut self, record: Record) -> (u64, Vec<Leg>) {
        let (device, mappable) = (record.device, self.engine.is_mappable(record.device));
        let read = record
            .chunks
            .iter()
            .flat_map(|range| record.written.gaps(range))
            .map(Span::from)
            .collect();
        let parts: [(_, Vec<Span>); 2] =
            [(Access::Write, spans(&record.written).collect()), (Access::Read, read)];
        let legs = parts.map(|(access, spans)| {
            let mut absent = RangeSet::new();
            for span in spans {
                self.update_all(span, |chunk, state| {
                    state.lend(device);
                    if mappable || !state.is_ready(device, access) {
                        absent.insert(Span::from(chunk).range());
                    }
                });
            }
            Leg::new(device, access, absent.into_iter().map(Span::from))
        });
        (self.loans.add(record), legs.into())
    }

    /// Claims `record` if all its chunks are ready, which claiming finds out in the same pass.
    fn claim_if_ready(&mut self, record: Record) -> Option<u64> {
        self.settle();
        self.can_claim(&record, ThreadId::current()).ok().filter(|&can| can)?;
        let (id, legs) = self.claim(record);
        if legs.iter().all(|leg| leg.chunks.is_empty()) {
            return Some(id);
        }
        let record = self.loans.remove(id);
        self.unclaim(&record);
        None
    }

    fn unclaim(&mut self, record: &Record) {
        spans(&record.chunks).for_each(|span| self.update_all(span, |_, state| state.end_loan()));
    }

    /// Frees the chunks of a loan that has just ended. Whoever takes the lock does this first.
    pub(super) fn settle(&mut self) {
        if let Some(record) = self.loans.just_ended.take() {
            self.unclaim(&record);
        }
    }

    /// Notes that the loan `id` has all its chunks.
    fn fulfil(&mut self, id: u64) {
        let State { loans, pools, .. } = &mut *self.state;
        let record = loans.records.get_mut(&id).expect("nobody else can end it yet");
        let shape = self.engine.memory(record.device).shape();
        record.repeatable = !shape.mappable && !shape.checked;
        spans(&record.chunks).for_each(|span| pools[record.device.slot() - 1].policy.used(span));
    }

    fn update_permits(&self, device: Location, chunks: &RangeSet<Chunk>) -> Result<()> {
        let memory = self.engine.memory(device);
        if !memory.shape().checked {
            return Ok(());
        }
        spans(chunks).flat_map(Span::iter).try_for_each(|chunk| {
            let records = self.loans.records.values().filter(|record| record.device == device);
            memory.permit(chunk, records.filter_map(|record| record.access(chunk)).max())
        })
    }

    /// Waits, unlocked and on behalf of `thread`, until no chunk of `span` is lent.
    pub(super) fn wait_for_loans(&mut self, span: Span, thread: ThreadId) -> Result<()> {
        while self.loans.records.values().any(|record| record.overlaps(span)) {
            if self.loans.stalled_by(thread).any(|record| record.overlaps(span)) {
                fail!(InvalidOperation, "the range is lent to a device: end the loan first");
            }
            self.wait_for_a_loan(thread);
        }
        Ok(())
    }

    fn wait_for_a_loan(&mut self, thread: ThreadId) {
        self.loans.waiting.push(thread);
        self.wait();
        if let Some(index) = self.loans.waiting.iter().position(|&waiting| waiting == thread) {
            self.loans.waiting.swap_remove(index);
        }
    }

    /// Sets `fault` aside until its chunk's loans have ended, or says that it should be retried.
    pub(super) fn defer(&mut self, fault: Fault) -> Option<Span> {
        if self.loans.owned_by(fault.thread).any(|record| record.overlaps(fault.chunk().into())) {
            // The message may be from before the loan. A real touch keeps coming back.
            if !self.progress.is_stuck(fault.thread) {
                return Some(fault.chunk().into());
            }
            die(format_args!(
                "thread {} touched {:#x}, which it has lent to a device, and would wait for ever: end the loan first",
                fault.thread, fault.address
            ));
        }
        // A signal makes a waiting thread fault again.
        self.deferred
            .retain(|earlier| earlier.thread != fault.thread || earlier.chunk() != fault.chunk());
        self.deferred.push(fault);
        None
    }

    /// Serves the faults that no longer have to wait. Unlocks meanwhile.
    fn serve_deferred(&mut self) {
        let ready = |engine: &Self, fault: &Fault| engine.touch(fault) != Touch::Defer;
        while let Some(index) = self.deferred.iter().position(|fault| ready(self, fault)) {
            let fault = self.deferred.remove(index);
            if let Some(span) = self.serve(fault, self.engine.tracer.begin_fault(&fault)) {
                self.progress.pause();
                self.engine.pages.wake(span);
            }
            self.announce();
        }
    }
}
