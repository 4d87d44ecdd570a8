//! Everything that the engine knows, behind its one lock.
//!
//! Each table keeps its own state true and knows nothing of the others. Nothing here blocks, copies
//! memory or makes a system call. What must be passed on to pools and policies goes into the
//! [`Outbox`], which the executor empties.

mod chunks;
mod leads;
mod ledger;
mod progress;
pub(super) mod reservations;
mod runs;
mod state;

use std::collections::BTreeMap;
use std::fmt::Debug;

use rangemap::{RangeMap, RangeSet};

use self::chunks::ChunkTable;
use self::leads::Leads;
pub(super) use self::leads::{Lead, Settling};
pub(super) use self::ledger::{Ledger, Need};
use self::progress::Progress;
use self::reservations::Reservations;
use self::runs::Runs;
pub(super) use self::state::{ChunkState, Goal, Mapping, Step};
use crate::advice::HintMap;
use crate::device::Frame;
use crate::journal::Journal;
use crate::policy::{News, ThrashGuard, TurnGuard};
use crate::{Access, Chunk, Location, Span};

#[derive(Debug, Default)]
pub(super) struct Tables {
    /// The managed allocations by first chunk, each with whether it is being freed.
    pub(super) allocations: BTreeMap<Chunk, (Span, bool)>,
    pub(super) chunks: ChunkTable,
    pub(super) hints: HintMap,
    pub(super) devices: Vec<DeviceTables>,
    /// The device that has a page table of its own, if there is one.
    pub(super) gpu: Option<Location>,
    pub(super) reservations: Reservations,
    pub(super) runs: Runs,
    pub(super) progress: Progress,
    pub(super) leads: Leads,
    pub(super) journal: Journal,
    pub(super) outbox: Outbox,
    /// Freed allocations that the GPU still reaches, each with what frees its addresses when dropped.
    pub(super) unfinished_frees: Vec<(Span, Box<dyn Debug + Send>)>,
    version: u64,
    /// True from when the housekeeper is summoned until it finds nothing more to do.
    housekeeping: bool,
}

/// What is kept for a device and not for the host.
#[derive(Debug)]
pub(super) struct DeviceTables {
    pub(super) ledger: Ledger,
    /// The thrash guard of a thread device, and that of a GPU.
    pub(super) guard: Option<ThrashGuard>,
    pub(super) turns: Option<TurnGuard>,
    /// The number of loans so far. It is the clock of `last_used` and `turns`.
    pub(super) loans: u64,
    /// When each chunk was last lent or prefetched to the device.
    pub(super) last_used: RangeMap<Chunk, u64>,
    /// The chunks that were prefetched here and have not been used since.
    pub(super) unused: RangeSet<Chunk>,
}

#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// Frames that go back to their pools, each with whether it still has its pages.
    pub(super) freed: Vec<(Location, Frame, bool)>,
    /// What the eviction policies should hear.
    pub(super) news: Vec<(Location, News)>,
    /// What is to be fetched in the background.
    pub(super) leads: Vec<Lead>,
}

impl DeviceTables {
    pub(super) fn new(ledger: Ledger, guarded: bool) -> Self {
        let (guard, turns) = (guarded.then(ThrashGuard::default), guarded.then(TurnGuard::default));
        Self { ledger, guard, turns, loans: 0, last_used: RangeMap::new(), unused: RangeSet::new() }
    }
}

impl Tables {
    pub(super) fn new(devices: Vec<DeviceTables>, gpu: Option<Location>, journal: Journal) -> Self {
        Self { chunks: ChunkTable::new(gpu), devices, gpu, journal, ..Self::default() }
    }

    /// A number that changes whenever something happens that a thread may be waiting for.
    pub(super) fn version(&self) -> u64 {
        self.version + self.chunks.releases()
    }

    /// Changes the [version](Self::version).
    pub(super) fn announce(&mut self) {
        self.version += 1;
    }

    /// Whether the housekeeper should be woken now.
    pub(super) fn summon_housekeeper(&mut self) -> bool {
        !self.housekeeping && self.keep_housekeeper()
    }

    /// Whether the housekeeper has work to look after.
    pub(super) fn keep_housekeeper(&mut self) -> bool {
        let gpu = self.gpu.and_then(|gpu| self.device(gpu));
        self.housekeeping = gpu.is_some_and(|gpu| {
            gpu.ledger.needs_upkeep()
                || self.reservations.has_touches()
                || !self.unfinished_frees.is_empty()
        });
        self.housekeeping
    }

    pub(super) fn device(&self, location: Location) -> Option<&DeviceTables> {
        self.devices.get(location.device()?)
    }

    pub(super) fn device_mut(&mut self, location: Location) -> Option<&mut DeviceTables> {
        self.devices.get_mut(location.device()?)
    }

    /// The ledger of `device`, which is not the host.
    pub(super) fn ledger(&mut self, device: Location) -> &mut Ledger {
        &mut self.device_mut(device).expect("the host has no capacity").ledger
    }

    /// Whether frames at `location` are CPU memory, which can be mapped at a chunk's address.
    pub(super) fn is_mappable(&self, location: Location) -> bool {
        self.gpu != Some(location)
    }

    /// The allocation of `chunk`, unless that is being freed. No job starts to move such a chunk.
    pub(super) fn live_allocation(&self, chunk: Chunk) -> Option<Span> {
        let (_, &(span, dying)) = self.allocations.range(..=chunk).next_back()?;
        (span.contains(chunk) && !dying).then_some(span)
    }

    /// The extent that `chunk`, which is allocated, has at `location`.
    pub(super) fn extent(&self, chunk: Chunk, location: Location) -> Span {
        let (_, &(allocation, _)) =
            self.allocations.range(..=chunk).next_back().expect("it is allocated");
        self.device(location).map_or(chunk.into(), |device| device.ledger.extent(chunk, allocation))
    }

    /// What must happen before `chunk` can have a frame at `location`.
    pub(super) fn need(&self, chunk: Chunk, location: Location) -> Need {
        let need = |device: &DeviceTables| device.ledger.need(self.extent(chunk, location));
        self.device(location).map_or(Need::Nothing, need)
    }

    /// Where a reservation keeps `chunk`. A thread device's loan keeps only what it has brought.
    pub(super) fn reserved_at(&self, chunk: Chunk) -> Option<Location> {
        let has = |&device: &Location| {
            let brought = self.chunks.get(chunk).frame(device).is_some();
            !self.is_mappable(device)
                || (brought && self.reservations.keeps_resident(device, chunk.into()))
        };
        let borrower = || self.reservations.loan_of(chunk).map(|(device, _)| device).filter(has);
        self.reservations.is_held(chunk).then_some(Location::Host).or_else(borrower)
    }

    /// Whether a loan has the GPU reach `chunk` in place.
    pub(super) fn is_lent_in_place(&self, chunk: Chunk) -> bool {
        let borrower = self.reservations.loan_of(chunk).map(|(device, _)| device);
        self.chunks.get(chunk).anchor.is_some() && borrower.is_some() && borrower == self.gpu
    }

    /// The parts of `span` that a job must visit before `device` can use them with `access`.
    pub(super) fn not_resident(&self, span: Span, device: Location, access: Access) -> Vec<Span> {
        if self.is_mappable(device) { vec![span] } else { self.chunks.unready(span, access) }
    }

    /// The other location at which advice has `side` use `chunk`.
    pub(super) fn advised_place(&self, chunk: Chunk, side: Location) -> Option<Location> {
        let hints = Some(self.hints.get(chunk)).filter(|hints| hints.may_leave_in_place())?;
        let birthplace = hints.preferred().filter(|&place| place == Location::Host);
        let place = self.chunks.get(chunk).residency().locations().next().or(birthplace)?;
        (hints.leaves_in_place(side, place) && self.is_mappable(place)).then_some(place)
    }

    /// Charges `location` for a frame that `chunk` is about to get.
    pub(super) fn enter(&mut self, chunk: Chunk, location: Location) {
        let extent = self.extent(chunk, location);
        let Some(DeviceTables { ledger, .. }) = self.device_mut(location) else { return };
        ledger.enter(chunk, extent);
        let used = ledger.occupancy();
        self.journal.occupancy(used);
        self.outbox.news.push((location, News::Arrived(chunk)));
    }

    /// Undoes [`enter`](Self::enter).
    pub(super) fn leave(&mut self, chunk: Chunk, location: Location, evicted: bool) {
        let extent = self.extent(chunk, location);
        let Some(device) = self.device_mut(location) else { return };
        device.ledger.leave(chunk, extent);
        device.unused.remove(Span::from(chunk).range());
        self.outbox.news.push((location, News::Left { chunk, evicted }));
    }

    /// Frees the parked copy of `chunk` at `location`. `intact` says that its frame has its pages.
    pub(super) fn free(&mut self, chunk: Chunk, location: Location, evicted: bool, intact: bool) {
        let (frame, anchor) = self.chunks.update(chunk, |state| {
            let frame = state.remove_copy(location);
            let anchor = state.anchor.filter(|&anchor| anchor == frame);
            // The GPU still reaches the pages that were dropped, so the frame is never used again.
            state.anchor.take_if(|anchor| *anchor == frame && !intact);
            (frame, anchor)
        });
        if let Some(gpu) = self.gpu.filter(|_| anchor.is_some()) {
            let extent = self.extent(chunk, gpu);
            self.ledger(gpu).note_waste(extent);
        }
        self.outbox.freed.extend(anchor.is_none().then_some((location, frame, intact)));
        self.leave(chunk, location, evicted);
        self.journal.release(chunk, location, evicted);
    }

    /// Notes that the GPU no longer reaches `chunk` in place. The frame is free, unless it holds the chunk.
    pub(super) fn drop_anchor(&mut self, chunk: Chunk) {
        let spare = self.chunks.update(chunk, |state| {
            state.anchor.take().filter(|_| state.frame(Location::Host).is_none())
        });
        self.outbox.freed.extend(spare.map(|frame| (Location::Host, frame, true)));
    }

    /// Forgets the freed allocations that the GPU no longer reaches, and returns their addresses.
    pub(super) fn finish_frees(&mut self) -> Vec<Box<dyn Debug + Send>> {
        let gpu = self.gpu.and_then(|gpu| self.devices.get(gpu.device()?));
        let is_over = |(span, _): &mut (Span, _)| {
            gpu.is_none_or(|gpu| gpu.ledger.releasable(*span).next().is_none())
        };
        let (spans, addresses): (Vec<_>, _) = self.unfinished_frees.extract_if(.., is_over).unzip();
        spans.into_iter().for_each(|span| self.forget(span));
        addresses
    }

    /// Forgets the allocation at `span`, none of whose chunks has a frame.
    pub(super) fn forget(&mut self, span: Span) {
        self.allocations.remove(&span.start());
        self.hints.clear(span);
        for device in &mut self.devices {
            device.last_used.remove(span.range());
            device.turns.iter_mut().for_each(|turns| turns.forget(span));
        }
    }

    /// Notes that the program has asked for `span` to be prefetched to `location`.
    pub(super) fn note_prefetch(&mut self, span: Span, location: Location) {
        self.devices
            .iter_mut()
            .flat_map(|device| &mut device.turns)
            .for_each(|turns| turns.forget(span));
        if let Some(device) = self.device_mut(location) {
            device.last_used.insert(span.range(), device.loans + 1);
        }
    }

    /// Notes that one loan has lent `spans` to `device`.
    pub(super) fn note_loan(&mut self, spans: impl Iterator<Item = Span>, device: Location) {
        let Some(DeviceTables { loans, last_used, unused, .. }) = self.device_mut(device) else {
            return;
        };
        *loans += 1;
        for span in spans {
            last_used.insert(span.range(), *loans);
            unused.remove(span.range());
        }
    }

    /// Notes that work on `device` is using `span`.
    pub(super) fn note_use(&mut self, span: Span, device: Location) {
        if let Some(device) = self.device_mut(device).filter(|device| !device.unused.is_empty()) {
            device.unused.remove(span.range());
        }
    }
}
