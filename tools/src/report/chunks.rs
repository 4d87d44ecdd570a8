//! Following the chunks of one allocation, to tell which of their copies were avoidable.
//!
//! A trace shows misses and the ranges that launches name, never hits. But a chunk on a device is
//! parked until one of those reaches it, so a chunk that neither did was surely not used.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use rangemap::RangeMap;
use uvm_runtime::internal::trace::record::{Answer, Cause, Fault, Migration, Place};

use super::model::CHUNK;
use super::symbols::SourceId;

/// The position of a record in the trace.
pub(super) type Turn = u64;
/// The turn at which a kernel that is still running will have ended.
pub(super) const ONGOING: Turn = Turn::MAX;
/// The moves of one chunk that make a ping-pong: there, back, there, back and there again.
pub(super) const ENOUGH_MOVES: u32 = 5;
/// About the nanoseconds in which a GPU reads a chunk over the fastest links. A trace cannot tell.
const LINK_TIME: u64 = 40_000;

/// A reason why a copy was avoidable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Waste {
    /// The chunk had been here before, and a fault had taken it away or brought it back.
    Bounce,
    /// The chunk came back to the device that had evicted it.
    Return(Place),
    /// A fault had to wait for it.
    Demand(Place),
    /// It went back to the host as it had come.
    Unchanged,
    /// It was prefetched, and went away unused.
    Unused(Place),
    /// One GPU launch had it brought, and only read it.
    Once(Place),
    /// Advice had a GPU reach it on the host again, though the host had not used it meanwhile.
    InPlace(Place),
}

#[derive(Debug, Default)]
pub(super) struct Tally {
    pub(super) chunks: u64,
    pub(super) faults: u64,
    pub(super) time: u64,
    /// The part of `time` that each line lost.
    pub(super) sources: BTreeMap<SourceId, u64>,
    /// The part of that which was the stalls of faults.
    pub(super) stalls: BTreeMap<SourceId, u64>,
}

impl Tally {
    fn merge(&mut self, more: Self) {
        self.chunks += more.chunks;
        self.faults += more.faults;
        self.time = self.time.saturating_add(more.time);
        more.sources.into_iter().for_each(|(source, time)| add(&mut self.sources, source, time));
        more.stalls.into_iter().for_each(|(source, time)| add(&mut self.stalls, source, time));
    }

    fn copy(&mut self, time: u64, source: Option<SourceId>) {
        self.chunks += 1;
        self.lose(time, source);
    }

    fn lose(&mut self, time: u64, source: Option<SourceId>) {
        self.time = self.time.saturating_add(time);
        source.inspect(|&source| add(&mut self.sources, source, time));
    }
}

fn add(times: &mut BTreeMap<SourceId, u64>, source: SourceId, time: u64) {
    let sum = times.entry(source).or_default();
    *sum = sum.saturating_add(time);
}

/// What findings are made from.
#[derive(Debug, Default)]
pub(super) struct Evidence {
    pub(super) tallies: BTreeMap<Waste, Tally>,
    /// The most times that any one chunk changed sides, evictions apart.
    pub(super) most_moves: u32,
    /// Chunks that went back to the host after a device had, or may have, written them.
    pub(super) changed: u64,
    /// Write faults of the host on chunks that had been to a device.
    pub(super) host_writes: u64,
    /// Whether any chunk was duplicated, which shows read-mostly advice.
    pub(super) read_mostly: bool,
    /// Chunks that came to a device, other than after an eviction from it.
    pub(super) arrivals: u64,
    /// The chunks that launches named, and those that a device's later run found there again.
    pub(super) uses: u64,
    /// The most launches in a row that reached one chunk in place by advice.
    pub(super) most_in_place: u32,
    /// The line of the first launch that faulted on it.
    pub(super) first_launch: Option<SourceId>,
}

impl Evidence {
    pub(super) fn merge(&mut self, other: Self) {
        for (waste, more) in other.tallies {
            self.tally(waste).merge(more);
        }
        self.most_moves = self.most_moves.max(other.most_moves);
        self.changed += other.changed;
        self.host_writes += other.host_writes;
        self.read_mostly |= other.read_mostly;
        self.arrivals += other.arrivals;
        self.uses = self.uses.saturating_add(other.uses);
        self.most_in_place = self.most_in_place.max(other.most_in_place);
        self.first_launch = self.first_launch.or(other.first_launch);
    }

    /// Chunks that came back to a device that had evicted them.
    pub(super) fn returns(&self) -> u64 {
        let returns = self.tallies.iter().filter(|(waste, _)| matches!(waste, Waste::Return(_)));
        returns.map(|(_, tally)| tally.chunks).sum()
    }

    fn tally(&mut self, waste: Waste) -> &mut Tally {
        self.tallies.entry(waste).or_default()
    }
}

/// The reasons why one copy was avoidable.
type Blame = [Option<Waste>; 2];

/// A set of places.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Places(pub(super) u16);

impl Places {
    pub(super) fn contains(self, place: Place) -> bool {
        self.with(place, true) == self
    }

    fn with(self, place: Place, present: bool) -> Self {
        let bit = 1u16.wrapping_shl((i32::from(place.0) + 1) as u32);
        Self(if present { self.0 | bit } else { self.0 & !bit })
    }
}

/// A chunk's stay on the device that it last went to.
#[derive(Clone, Copy, Debug)]
struct Visit {
    device: Place,
    since: Turn,
    sample: Option<u32>,
    /// If a prefetch brought it, what that took and who asked.
    prefetch: Option<(u64, Option<SourceId>)>,
    /// If a GPU launch brought it, that launch's line.
    launch: Option<SourceId>,
}

#[derive(Debug, Default)]
struct Chunk {
    places: Places,
    visit: Option<Visit>,
    /// The device that evicted it, and what that took, until it is back there.
    evicted: Option<(Place, u64)>,
    moves: u32,
    moved_by_fault: bool,
    /// The launches that have reached it in place by advice, since the host last used it.
    in_place: u32,
    /// If a fault brought it, what the stalls of those that joined in count towards.
    blame: Blame,
}

#[derive(Debug, Default)]
pub(super) struct Chunks {
    /// By address.
    chunks: HashMap<u64, Chunk>,
    /// When each device could last have used each address.
    used: BTreeMap<Place, RangeMap<u64, Turn>>,
    /// When each address was last named to a device.
    named: RangeMap<u64, Turn>,
    /// When any device was last known to write each address.
    written: RangeMap<u64, Turn>,
    /// By request, the chunks that a fault has copied. Its own record comes after theirs.
    brought: HashMap<u64, Vec<(u64, Blame)>>,
    /// Each chunk's part of [`Waste::Demand`], which counts only if it never comes to bounce.
    demands: HashMap<(u64, Place), Tally>,
    bouncing: HashSet<u64>,
    evidence: Evidence,
}

/// Where a chunk is, and where it would be too if nothing were ever evicted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Whereabouts {
    pub(super) places: Places,
    pub(super) wanted: Places,
}

impl Chunks {
    pub(super) fn into_evidence(mut self) -> Evidence {
        for ((address, to), tally) in self.demands {
            if !self.bouncing.contains(&address) {
                self.evidence.tally(Waste::Demand(to)).merge(tally);
            }
        }
        self.evidence
    }

    pub(super) fn whereabouts(&self, address: u64) -> Whereabouts {
        self.chunks.get(&address).map_or_else(Whereabouts::default, |chunk| Whereabouts {
            places: chunk.places,
            wanted: chunk.evicted.map_or(chunk.places, |(from, _)| chunk.places.with(from, true)),
        })
    }

    /// `device` may use the chunks that `addresses` overlaps, until `turn`.
    pub(super) fn expose(&mut self, device: Place, addresses: Range<u64>, write: bool, turn: Turn) {
        if device != Place::HOST && !addresses.is_empty() {
            let chunks = addresses.start - addresses.start % CHUNK..addresses.end;
            self.used.entry(device).or_default().insert(chunks.clone(), turn);
            self.written.extend(write.then_some((chunks, turn)));
        }
    }

    /// A launch or a loan has named `addresses`, which are not none.
    pub(super) fn name(&mut self, addresses: Range<u64>, turn: Turn) {
        let chunks = addresses.start - addresses.start % CHUNK..addresses.end;
        let count = (chunks.end - chunks.start).div_ceil(CHUNK);
        self.evidence.uses = self.evidence.uses.saturating_add(count);
        self.named.insert(chunks, turn);
    }

    /// Advice has had `device` reach the chunk at `address` on the host, for the line `source`.
    pub(super) fn reach(&mut self, address: u64, device: Place, source: Option<SourceId>) {
        let chunk = self.chunks.entry(address).or_default();
        chunk.in_place = chunk.in_place.saturating_add(1);
        self.evidence.most_in_place = self.evidence.most_in_place.max(chunk.in_place);
        if chunk.in_place > 1 {
            self.tally(address, Waste::InPlace(device)).copy(LINK_TIME, source);
        }
    }

    /// `launch` is the line of the kernel that took the fault, if one did.
    pub(super) fn fault(
        &mut self,
        fault: &Fault,
        (source, launch): (SourceId, Option<SourceId>),
        turn: Turn,
    ) {
        let address = fault.address - fault.address % CHUNK;
        self.evidence.first_launch = self.evidence.first_launch.or(launch);
        let is_reuse = fault.side != Place::HOST && fault.answer == Answer::Remapped;
        self.evidence.uses = self.evidence.uses.saturating_add(is_reuse.into());
        self.expose(fault.side, fault.window.0..fault.window.1, false, turn);
        if fault.write && self.written.get(&address) != Some(&ONGOING) {
            self.expose(fault.side, address..address.saturating_add(CHUNK), true, turn);
        }
        let brought = self.brought.remove(&fault.request).unwrap_or_default();
        self.blame_stall(&brought, fault.stall, source);

        let Some(chunk) = self.chunks.get_mut(&address) else { return };
        chunk.in_place = 0;
        let rewrites = fault.write && fault.side == Place::HOST && chunk.moves > 0;
        self.evidence.host_writes += u64::from(rewrites);
        let blame = match fault.answer {
            Answer::Fetched | Answer::Joined if brought.is_empty() => chunk.blame,
            Answer::Guarded => [Some(Waste::Return(fault.side)), None],
            _ => return,
        };
        self.blame_stall(&[(address, blame)], fault.stall, source);
    }

    pub(super) fn populate(&mut self, address: u64, to: Place) {
        self.evidence.arrivals += u64::from(to != Place::HOST);
        let places = Places::default().with(to, true);
        self.chunks.insert(address, Chunk { places, ..Chunk::default() });
    }

    /// `source` is the line of the request, unless that is a fault. `launch` is that of the GPU launch
    /// that made the request, if one did.
    pub(super) fn migrate(
        &mut self,
        migration: &Migration,
        [source, launch]: [Option<SourceId>; 2],
        turn: Turn,
    ) {
        let Migration { address, from, to, cause, duration, sample, .. } = *migration;
        self.evidence.read_mostly |= migration.duplicate;
        if !migration.duplicate {
            self.depart(migration, source);
        }
        let chunk = self.chunks.entry(address).or_default();
        chunk.places = chunk.places.with(to, true).with(from, migration.duplicate);
        if cause == Cause::Eviction {
            (chunk.evicted, chunk.blame) = (Some((from, duration)), [None; 2]);
            return;
        }
        if to != Place::HOST {
            let prefetch = (cause == Cause::Prefetch).then_some((duration, source));
            chunk.visit = Some(Visit { device: to, since: turn, sample, prefetch, launch });
        }

        let by_fault = cause == Cause::Fault;
        let eviction = chunk.evicted.take().filter(|&(device, _)| device == to);
        let wastes = if eviction.is_some() {
            [Some(Waste::Return(to)), None]
        } else {
            self.evidence.arrivals += u64::from(to != Place::HOST);
            chunk.moves = chunk.moves.saturating_add(1);
            let unplanned = std::mem::replace(&mut chunk.moved_by_fault, by_fault) || by_fault;
            let bounce = unplanned && chunk.moves > 2;
            if bounce {
                self.evidence.most_moves = self.evidence.most_moves.max(chunk.moves);
                self.bouncing.extend((chunk.moves >= ENOUGH_MOVES).then_some(address));
            }
            [bounce.then_some(Waste::Bounce), by_fault.then_some(Waste::Demand(to))]
        };
        // A fault's stall covers its copies and its evictions.
        let time = duration.saturating_add(eviction.map_or(0, |(_, time)| time));
        chunk.blame = if by_fault { wastes } else { [None; 2] };
        for waste in wastes.into_iter().flatten() {
            self.tally(address, waste).copy(if by_fault { 0 } else { time }, source);
        }
        if by_fault {
            self.brought.entry(migration.request).or_default().push((address, wastes));
        }
    }

    pub(super) fn release(&mut self, address: u64, from: Place, evicted: bool) {
        if let Some(visit) = self.end_visit(address, from) {
            self.blame_if_unused(address, visit, 0);
        }
        if let Some(chunk) = self.chunks.get_mut(&address) {
            chunk.places = chunk.places.with(from, false);
            if evicted {
                chunk.evicted = Some((from, 0));
            } else if chunk.places == Places::default() {
                *chunk = Chunk::default();
            }
        }
    }

    /// `device` was too full to take the chunk at `address`, which is as if it had evicted it.
    pub(super) fn refuse(&mut self, address: u64, device: Place) {
        if let Some(chunk) = self.chunks.get_mut(&address).filter(|it| !it.places.contains(device))
        {
            chunk.evicted.get_or_insert((device, 0));
        }
    }

    /// The program has ended, so what it has not used yet it never will.
    pub(super) fn end(&mut self) {
        let visits = self.chunks.iter_mut().filter_map(|(&at, it)| Some((at, it.visit.take()?)));
        for (address, visit) in visits.collect::<Vec<_>>() {
            self.blame_if_unused(address, visit, 0);
        }
    }

    /// Shares `stall` among the `chunks` that it waited for. It is one fault for each reason.
    fn blame_stall(&mut self, chunks: &[(u64, Blame)], stall: u64, source: SourceId) {
        let (mut rest, mut counted) = (stall, Vec::new());
        // The last were read ahead, so they are the least likely to bounce and be left out.
        for (index, &(address, blame)) in chunks.iter().enumerate().rev() {
            let share = rest / (index as u64 + 1);
            rest -= share;
            for waste in blame.into_iter().flatten() {
                let is_first = !counted.contains(&waste);
                counted.extend(is_first.then_some(waste));
                let tally = self.tally(address, waste);
                tally.faults += u64::from(is_first);
                tally.lose(share, Some(source));
                add(&mut tally.stalls, source, share);
            }
        }
    }

    fn tally(&mut self, address: u64, waste: Waste) -> &mut Tally {
        match waste {
            Waste::Demand(to) => self.demands.entry((address, to)).or_default(),
            _ => self.evidence.tally(waste),
        }
    }

    fn depart(&mut self, migration: &Migration, source: Option<SourceId>) {
        let Migration { address, from, to, duration, sample, .. } = *migration;
        let Some(visit) = self.end_visit(address, from) else { return };
        if self.blame_if_unused(address, visit, duration) || to != Place::HOST {
            return;
        }
        let written = self.written.get(&address).is_some_and(|&turn| turn >= visit.since);
        if written || sample.is_none() || sample != visit.sample {
            self.evidence.changed += 1;
        } else {
            self.tally(address, Waste::Unchanged).copy(duration, source);
            let is_named_again = self.named.get(&address).is_some_and(|&turn| turn > visit.since);
            if visit.launch.is_some() && !is_named_again {
                self.tally(address, Waste::Once(from)).copy(duration, visit.launch);
            }
        }
    }

    fn end_visit(&mut self, address: u64, device: Place) -> Option<Visit> {
        self.chunks.get_mut(&address)?.visit.take_if(|visit| visit.device == device)
    }

    /// Says whether `visit`, whose end took `leaving`, was a prefetch that nothing used.
    fn blame_if_unused(&mut self, address: u64, visit: Visit, leaving: u64) -> bool {
        let last_use = self.used.get(&visit.device).and_then(|used| used.get(&address));
        let unused = visit.prefetch.filter(|_| last_use.is_none_or(|&turn| turn < visit.since));
        if let Some((time, source)) = unused {
            self.tally(address, Waste::Unused(visit.device))
                .copy(time.saturating_add(leaving), source);
        }
        unused.is_some()
    }
}
