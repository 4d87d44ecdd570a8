//! What a job is asked to do, and the rules for which chunks it may take.

use std::collections::VecDeque;
use std::time::Duration;

use rangemap::RangeSet;

use crate::engine::tables::{ChunkState, Goal, Tables};
use crate::trace::record;
use crate::{Access, Chunk, Location, Span};

/// Why a job runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Cause {
    /// A thread on this side touched a chunk.
    Fault(Location),
    Prefetch,
    Hold,
    Loan,
    /// A run, a discard, a free or advice changes mappings and frees frames, and copies nothing.
    #[default]
    Upkeep,
}

impl Cause {
    pub(super) fn traced(self, evicted: bool) -> record::Cause {
        match self {
            Self::Fault(_) if !evicted => record::Cause::Fault,
            Self::Prefetch if !evicted => record::Cause::Prefetch,
            Self::Hold if !evicted => record::Cause::Hold,
            Self::Loan if !evicted => record::Cause::Loan,
            _ => record::Cause::Eviction,
        }
    }
}

/// What is to be done with the chunks of a leg.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Aim {
    /// Bring them to a location. Writing needs the only copy, and reading may add one.
    Bring(Location, Access),
    /// Let the GPU reach them on the host.
    InPlace,
    /// Leave unbacked the GPU's extents that begin with them.
    Release,
    /// Map those that have a parked copy at a location.
    Map(Location),
    Park,
    /// Leave one copy of each.
    Collapse,
    Erase,
}

/// What a job does about a chunk that it has come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(super) enum Turn {
    Skip,
    /// Come back to it when another job has let go of it.
    Wait,
    Go(Goal),
    Release,
}

/// Chunks with one aim.
#[derive(Clone, Debug)]
pub(crate) struct Leg {
    pub(crate) aim: Aim,
    /// All of them. The job never evicts these to make room for each other.
    pub(crate) chunks: RangeSet<Chunk>,
    /// How long to wait for running kernels, if they keep an extent from being withdrawn.
    pub(super) patience: Duration,
    /// False if a fault's chunks are to be left parked.
    maps: bool,
    /// Those still to do, the most urgent first.
    queue: VecDeque<Span>,
}

impl Leg {
    pub(crate) fn new(aim: Aim, spans: impl IntoIterator<Item = impl Into<Span>>) -> Self {
        let mut queue = VecDeque::<Span>::new();
        for span in spans.into_iter().map(Into::into).filter(|span| !span.is_empty()) {
            match queue.back_mut() {
                Some(last) if last.end() == span.start() => {
                    *last = (last.start()..span.end()).into()
                }
                _ => queue.push_back(span),
            }
        }
        let chunks = queue.iter().map(|span| span.range()).collect();
        Self { aim, chunks, patience: Duration::ZERO, maps: true, queue }
    }

    pub(crate) fn patient(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    pub(crate) fn unmapped(self) -> Self {
        Self { maps: false, ..self }
    }

    pub(crate) fn spans(&self) -> impl Iterator<Item = Span> {
        self.chunks.iter().cloned().map(Span::from)
    }

    /// The location that the chunks are brought to, if they are.
    pub(crate) fn destination(&self) -> Option<Location> {
        if let Aim::Bring(to, _) = self.aim { Some(to) } else { None }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn pop(&mut self) -> Option<Chunk> {
        let span = self.queue.front_mut()?;
        let first = span.start();
        *span = (first.after(1)..span.end()).into();
        if span.is_empty() {
            self.queue.pop_front();
        }
        Some(first)
    }

    pub(super) fn put_back(&mut self, chunks: &[Chunk]) {
        chunks.iter().rev().for_each(|&chunk| self.queue.push_front(chunk.into()));
    }

    pub(super) fn put_off(&mut self, chunks: &[Chunk]) {
        self.queue.extend(chunks.iter().copied().map(Span::from));
    }

    pub(super) fn abandon(&mut self) {
        self.queue.clear();
    }

    pub(super) fn turn(&self, tables: &mut Tables, cause: Cause, chunk: Chunk) -> Turn {
        let (reserved, state) = (tables.reserved_at(chunk), tables.chunks.get(chunk));
        let (goal, patient) = match self.aim {
            Aim::Erase => (Goal::Erased, true),
            Aim::Release => return Turn::Release,
            Aim::InPlace => {
                (Goal::InPlace { held: tables.reservations.is_held(chunk), exposed: false }, true)
            }
            // Only a fault's chunks can be freed under it: the other jobs keep theirs alive.
            _ if tables.live_allocation(chunk).is_none() => return Turn::Skip,
            Aim::Bring(location, access) => {
                let (allowed, mapped, patient) = match cause {
                    Cause::Hold => (true, true, true),
                    Cause::Loan => {
                        (reserved != Some(Location::Host), tables.is_mappable(location), true)
                    }
                    // The run has ended, so the message was stale.
                    Cause::Fault(side) if !tables.runs.is_active(side) => return Turn::Skip,
                    // Read-ahead is not worth waiting for.
                    Cause::Fault(_) => (reserved.is_none_or(|at| at == location), self.maps, false),
                    _ if reserved.is_none() && state.wanted > 0 => return Turn::Wait,
                    _ => (reserved.is_none(), location == Location::Host, true),
                };
                if !allowed {
                    return Turn::Skip;
                }
                let sole = access == Access::Write || !tables.hints.get(chunk).read_mostly;
                (Goal::At { location, sole, mapped }, patient)
            }
            Aim::Park if state.mapping.is_none() => return Turn::Skip,
            Aim::Park if reserved == tables.gpu && tables.is_lent_in_place(chunk) => {
                (Goal::Parked, true)
            }
            Aim::Park if reserved.is_some() => {
                tables.chunks.update(chunk, |state| state.reserved = true);
                return Turn::Skip;
            }
            _ if reserved.is_some() => return Turn::Skip,
            Aim::Park => (Goal::Parked, true),
            Aim::Map(location) if state.frame(location).is_none() => return Turn::Skip,
            Aim::Map(location) => (Goal::At { location, sole: false, mapped: true }, false),
            Aim::Collapse => {
                let preferred =
                    tables.hints.get(chunk).preferred().filter(|&at| state.frame(at).is_some());
                let Some(location) = preferred.or(state.residency().locations().next()) else {
                    return Turn::Skip;
                };
                (Goal::At { location, sole: true, mapped: false }, false)
            }
        };
        match (state.busy, patient) {
            (false, _) => Turn::Go(goal),
            (true, true) => Turn::Wait,
            (true, false) => Turn::Skip,
        }
    }
}

/// For each location, about how many more frames its pool will have in use once `legs` are done.
///
/// That counts the evictions which they cause, and the frames which their chunks leave behind.
pub(crate) fn frames_needed(tables: &Tables, legs: &[Leg]) -> Vec<usize> {
    count_frames(tables, legs, |span| tables.chunks.within(span))
}

/// No less than [`frames_needed`], found without visiting any chunk.
pub(crate) fn most_frames_needed(tables: &Tables, legs: &[Leg]) -> Vec<usize> {
    count_frames(tables, legs, |_| std::iter::empty())
}

/// `touched` gives the chunks of a span that are known to have frames already.
fn count_frames<'a, I: Iterator<Item = (Chunk, &'a ChunkState)>>(
    tables: &Tables,
    legs: &[Leg],
    touched: impl Fn(Span) -> I,
) -> Vec<usize> {
    let places = tables.devices.len() + 1;
    let (mut arriving, mut departing) = (vec![0; places], vec![0; places]);
    for leg in legs {
        let (to, access) = match leg.aim {
            Aim::Bring(to, access) => (to, access),
            Aim::InPlace => (Location::Host, Access::Write),
            _ => continue,
        };
        let mut space = tables.device(to).map_or(usize::MAX, |device| device.ledger.capacity());
        for span in leg.spans() {
            let span = Span::new(span.start(), span.len().min(space));
            space -= span.len();
            arriving[to.slot()] += span.len();
            for (chunk, state) in touched(span) {
                let moves = access == Access::Write || !tables.hints.get(chunk).read_mostly;
                let left = state.residency().locations().filter(|&at| moves || at == to);
                left.for_each(|at| departing[at.slot()] += 1);
            }
        }
    }
    for (device, ledger) in tables.devices.iter().map(|device| &device.ledger).enumerate() {
        let (device, room) = (Location::Device(device), ledger.room());
        let evicted = arriving[device.slot()].saturating_sub(departing[device.slot()] + room);
        departing[device.slot()] += evicted;
        // Evicting a duplicate takes no frame.
        arriving[Location::Host.slot()] += evicted.min(tables.chunks.sole_copies(device));
    }
    arriving.into_iter().zip(departing).map(|(more, fewer)| more.saturating_sub(fewer)).collect()
}
