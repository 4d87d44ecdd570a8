//! Everything that the engine knows, behind its one lock.
//!
//! Each table keeps its own state true and knows nothing of the others. Nothing here blocks, copies
//! memory or makes a system call. What must be passed on to pools and policies goes into the
//! [`Outbox`], which the executor empties.

mod chunks;
mod ledger;
mod progress;
pub(super) mod reservations;
mod runs;
mod state;

use std::collections::BTreeMap;

use rangemap::RangeSet;

use self::chunks::ChunkTable;
pub(super) use self::ledger::{Ledger, Need};
use self::progress::Progress;
use self::reservations::Reservations;
use self::runs::Runs;
pub(super) use self::state::{Goal, Mapping, Step};
use crate::advice::HintMap;
use crate::device::Frame;
use crate::journal::Journal;
use crate::policy::{News, ThrashGuard};
use crate::{Chunk, Location, Span};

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
    pub(super) journal: Journal,
    pub(super) outbox: Outbox,
    version: u64,
    /// True from when the housekeeper is summoned until it finds nothing more to do.
    housekeeping: bool,
}

/// What is kept for a device and not for the host.
#[derive(Debug)]
pub(super) struct DeviceTables {
    pub(super) ledger: Ledger,
    pub(super) guard: Option<ThrashGuard>,
    /// The chunks that were prefetched here and have not been used since.
    pub(super) unused: RangeSet<Chunk>,
}

#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// Frames that go back to their pools, each with whether it still has its pages.
    pub(super) freed: Vec<(Location, Frame, bool)>,
    /// What the eviction policies should hear.
    pub(super) news: Vec<(Location, News)>,
}

impl DeviceTables {
    pub(super) fn new(ledger: Ledger, guarded: bool) -> Self {
        Self { ledger, guard: guarded.then(ThrashGuard::default), unused: RangeSet::new() }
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
        self.housekeeping =
            gpu.is_some_and(|gpu| gpu.ledger.has_idle() || self.reservations.has_touches());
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
            !self.is_mappable(device) || self.chunks.get(chunk).frame(device).is_some()
        };
        let borrower = || self.reservations.loan_of(chunk).map(|(device, _)| device).filter(has);
        self.reservations.is_held(chunk).then_some(Location::Host).or_else(borrower)
    }

    /// Charges `location` for a frame that `chunk` is about to get.
    pub(super) fn enter(&mut self, chunk: Chunk, location: Location) {
        let extent = self.extent(chunk, location);
        let Some(DeviceTables { ledger, .. }) = self.device_mut(location) else { return };
        ledger.enter(chunk, extent);
        let used = ledger.used();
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
        let frame = self.chunks.update(chunk, |state| state.remove_copy(location));
        self.outbox.freed.push((location, frame, intact));
        self.leave(chunk, location, evicted);
        self.journal.release(chunk, location, evicted);
    }

    /// Notes that work on `device` is using `span`.
    pub(super) fn note_use(&mut self, span: Span, device: Location) {
        if let Some(device) = self.device_mut(device).filter(|device| !device.unused.is_empty()) {
            device.unused.remove(span.range());
        }
    }
}
