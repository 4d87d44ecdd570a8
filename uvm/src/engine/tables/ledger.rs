//! The accounts of one device's capacity, kept in whole extents (invariant 3).
//!
//! An extent is *occupied* while any of its chunks is resident. On a GPU it must be backed with
//! memory first, and afterwards it is *idle*: it keeps that memory, so that coming back costs
//! nothing, until it is retired. Backing and retiring are driver calls, which are made outside the
//! lock, so the extent is *changing* meanwhile and counts against the capacity throughout.
//!
//! An extent that the GPU reaches *in place* has none of its memory, and costs no capacity.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Chunk, Span};

/// What must happen before a chunk of some extent can become resident.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum Need {
    Nothing,
    /// The extent must be backed, and there is capacity for that.
    Backing,
    /// This idle extent must be retired first.
    Retirement(Span),
    /// Another job must finish changing an extent first.
    Patience,
    /// Other chunks must be evicted first.
    Eviction,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    capacity: usize,
    /// What plain memory has taken out of the capacity.
    aside: usize,
    /// What the pool had when the card last refused it more, until it is time to ask again.
    squeezed: Option<usize>,
    /// The number of chunks in a full extent, or none if the device needs no backing.
    extent_size: Option<usize>,
    /// The chunks that have a frame here, or have been promised one.
    residents: BTreeSet<Chunk>,
    /// The total size of the occupied extents.
    used: usize,
    /// Each idle extent, and whether [`Ledger::stale`] has seen it idle before.
    idle: BTreeMap<Chunk, (Span, bool)>,
    idle_size: usize,
    changing: Vec<Span>,
    in_place: BTreeMap<Chunk, Span>,
    /// The extents in place that keep frames pinned which no longer hold a chunk's bytes.
    wasteful: BTreeSet<Chunk>,
}

impl Ledger {
    pub(crate) fn new(capacity: usize, extent_size: Option<usize>) -> Self {
        Self { capacity, extent_size, ..Self::default() }
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    /// The number of chunks that the occupied extents span.
    #[cfg(test)]
    pub(crate) fn used(&self) -> usize {
        self.used
    }

    /// The number of chunks that can come without an eviction.
    pub(crate) fn room(&self) -> usize {
        self.ceiling().saturating_sub(self.used)
    }

    /// The capacity, or less while the card has no more memory to give.
    pub(crate) fn ceiling(&self) -> usize {
        self.squeezed.unwrap_or(self.capacity)
    }

    /// Lowers the ceiling to the memory that the pool has now, until it [relaxes](Self::relax).
    pub(crate) fn squeeze(&mut self) {
        self.squeezed = Some(self.used + self.idle_size);
    }

    pub(crate) fn relax(&mut self) {
        self.squeezed = None;
    }

    /// The number of chunks that no extent has, or is about to have.
    pub(crate) fn vacancy(&self) -> usize {
        let changing: usize = self.changing.iter().map(|extent| extent.len()).sum();
        self.room().saturating_sub(self.idle_size + changing)
    }

    /// Takes `chunks` out of the capacity if they are [vacant](Self::vacancy).
    #[must_use]
    pub(crate) fn set_aside(&mut self, chunks: usize) -> bool {
        let is_vacant = chunks <= self.vacancy();
        if is_vacant {
            self.squeezed = self.squeezed.map(|ceiling| ceiling - chunks);
            (self.capacity, self.aside) = (self.capacity - chunks, self.aside + chunks);
        }
        is_vacant
    }

    /// Undoes [`set_aside`](Self::set_aside).
    pub(crate) fn give_back(&mut self, chunks: usize) {
        self.squeezed = self.squeezed.map(|ceiling| ceiling + chunks);
        (self.capacity, self.aside) = (self.capacity + chunks, self.aside - chunks);
    }

    /// Changes the capacity, unless the extents have more than that.
    #[must_use]
    pub(crate) fn resize(&mut self, capacity: usize) -> bool {
        self.relax();
        let fits = self.capacity - self.vacancy() <= capacity;
        if fits {
            self.capacity = capacity;
        }
        fits
    }

    /// The number of chunks that are in use, plain memory included.
    pub(crate) fn occupancy(&self) -> usize {
        self.used + self.aside
    }

    pub(crate) fn residents(&self) -> &BTreeSet<Chunk> {
        &self.residents
    }

    /// The extent of `chunk`. Extents tile an allocation from its start, so its last may be short.
    pub(crate) fn extent(&self, chunk: Chunk, allocation: Span) -> Span {
        let size = self.extent_size.unwrap_or(1);
        let offset = Span::from(allocation.start()..chunk).len();
        Span::new(allocation.start().after(offset - offset % size), size).intersection(allocation)
    }

    pub(crate) fn is_occupied(&self, extent: Span) -> bool {
        self.residents.range(extent.range()).next().is_some()
    }

    pub(crate) fn is_idle(&self, extent: Span) -> bool {
        self.idle.contains_key(&extent.start())
    }

    /// Whether any of the whole extents in `span` is in place.
    pub(crate) fn is_in_place(&self, span: Span) -> bool {
        self.in_place.range(span.range()).next().is_some()
    }

    /// Notes that the chunks of `extent`, which has no GPU memory, are about to be anchored.
    pub(crate) fn put_in_place(&mut self, extent: Span) {
        self.in_place.insert(extent.start(), extent);
    }

    /// Notes that `extent`, which is in place, is worth withdrawing for the sake of its frames.
    pub(crate) fn note_waste(&mut self, extent: Span) {
        self.wasteful.insert(extent.start());
    }

    /// Notes that `extent` is no longer in place.
    pub(crate) fn withdraw(&mut self, extent: Span) {
        self.in_place.remove(&extent.start());
        self.wasteful.remove(&extent.start());
    }

    /// Whether any extent in `span` is changing.
    pub(crate) fn is_changing(&self, span: Span) -> bool {
        self.changing.iter().any(|extent| extent.overlaps(span))
    }

    pub(crate) fn need(&self, extent: Span) -> Need {
        if self.is_occupied(extent) || self.is_idle(extent) {
            Need::Nothing
        } else if self.is_changing(extent) {
            Need::Patience
        } else if extent.len() > self.room() {
            Need::Eviction
        } else if extent.len() > self.vacancy() {
            self.idle.values().next().map_or(Need::Patience, |&(idle, _)| Need::Retirement(idle))
        } else {
            self.extent_size.map_or(Need::Nothing, |_| Need::Backing)
        }
    }

    /// Makes `chunk` resident. Its extent needs [nothing](Need::Nothing).
    pub(crate) fn enter(&mut self, chunk: Chunk, extent: Span) {
        if !self.is_occupied(extent) {
            self.used += extent.len();
            self.stop_idling(extent);
        }
        self.residents.insert(chunk);
        assert!(self.used + self.idle_size <= self.capacity, "a pool is over capacity");
    }

    pub(crate) fn leave(&mut self, chunk: Chunk, extent: Span) {
        assert!(self.residents.remove(&chunk), "a chunk left a pool that it was not in");
        if !self.is_occupied(extent) {
            self.used -= extent.len();
            self.start_idling(extent);
        }
    }

    /// Notes that `extent` is about to be backed, retired or withdrawn.
    pub(crate) fn begin_change(&mut self, extent: Span) {
        self.stop_idling(extent);
        self.changing.push(extent);
    }

    /// Notes that the change is over, and whether it left `extent` backed.
    pub(crate) fn end_change(&mut self, extent: Span, backed: bool) {
        self.changing.retain(|&other| other != extent);
        if backed {
            self.start_idling(extent);
        }
    }

    /// Whether [`stale`](Self::stale) or [`relax`](Self::relax) could have anything to do.
    pub(crate) fn needs_upkeep(&self) -> bool {
        !self.idle.is_empty() || !self.wasteful.is_empty() || self.squeezed.is_some()
    }

    /// The extents that begin in `span`, and are idle, in place or changing.
    pub(crate) fn releasable(&self, span: Span) -> impl Iterator<Item = Span> {
        let idle = self.idle.range(span.range()).map(|(_, (extent, _))| extent);
        let changing = self.changing.iter().filter(move |extent| span.contains(extent.start()));
        idle.chain(self.in_place.range(span.range()).map(|(_, extent)| extent))
            .chain(changing)
            .copied()
    }

    /// The extents that have been idle ever since the previous call, and the wasteful ones.
    pub(crate) fn stale(&mut self) -> Vec<Span> {
        let aged =
            |(extent, seen): &mut (Span, bool)| std::mem::replace(seen, true).then_some(*extent);
        let wasteful = self.wasteful.iter().filter_map(|start| self.in_place.get(start).copied());
        self.idle.values_mut().filter_map(aged).chain(wasteful).collect()
    }

    fn start_idling(&mut self, extent: Span) {
        if self.extent_size.is_some() {
            self.idle.insert(extent.start(), (extent, false));
            self.idle_size += extent.len();
        }
    }

    fn stop_idling(&mut self, extent: Span) {
        self.idle_size -= self.idle.remove(&extent.start()).map_or(0, |(idle, _)| idle.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(start: usize, count: usize) -> Span {
        Span::new(Chunk::containing(0).after(start), count)
    }

    fn back(ledger: &mut Ledger, extent: Span) {
        assert_eq!(ledger.need(extent), Need::Backing);
        ledger.begin_change(extent);
        assert_eq!(ledger.need(extent), Need::Patience);
        ledger.end_change(extent, true);
    }

    #[test]
    fn extents_tile_an_allocation_from_its_start() {
        let extent = |index| Ledger::new(8, Some(4)).extent(span(index, 1).start(), span(3, 10));
        assert_eq!([3, 6, 7, 12].map(extent), [span(3, 4), span(3, 4), span(7, 4), span(11, 2)]);
    }

    #[test]
    fn one_chunk_is_charged_its_whole_extent_until_that_has_been_retired() {
        let (mut ledger, first, second) = (Ledger::new(6, Some(4)), span(0, 4), span(4, 4));
        back(&mut ledger, first);
        ledger.enter(first.start(), first);
        assert_eq!((ledger.used(), ledger.need(second)), (4, Need::Eviction));
        ledger.leave(first.start(), first);
        assert_eq!((ledger.used(), ledger.need(first)), (0, Need::Nothing));
        assert_eq!(ledger.need(span(8, 2)), Need::Backing);
        assert_eq!(ledger.need(second), Need::Retirement(first));
        ledger.begin_change(first);
        assert_eq!(ledger.need(second), Need::Patience);
        ledger.end_change(first, false);
        assert_eq!(ledger.need(second), Need::Backing);
    }

    #[test]
    fn only_what_no_extent_has_can_be_set_aside() {
        let (mut ledger, first, second) = (Ledger::new(9, Some(4)), span(0, 4), span(4, 4));
        back(&mut ledger, first);
        assert!(!ledger.set_aside(6) && ledger.set_aside(2));
        assert_eq!(ledger.need(second), Need::Retirement(first));
        ledger.give_back(1);
        assert_eq!((ledger.need(second), ledger.occupancy()), (Need::Backing, 1));
    }

    #[test]
    fn an_extent_is_stale_only_if_nothing_used_it_between_two_looks() {
        let (mut ledger, [used, unused]) = (Ledger::new(8, Some(4)), [span(0, 4), span(4, 4)]);
        back(&mut ledger, used);
        back(&mut ledger, unused);
        assert_eq!(ledger.stale(), []);
        ledger.enter(used.start(), used);
        ledger.leave(used.start(), used);
        assert_eq!(ledger.stale(), [unused]);
    }
}
