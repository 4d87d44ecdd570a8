//! A device's capacity, counted in whole extents (invariant 3).
//!
//! An extent is *occupied* while any of its chunks has a frame. After that it is *idle*: it keeps
//! its memory, so that coming back is free, until another extent needs it.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::{Chunk, Span};

/// The extent of `chunk`. Extents of `size` chunks tile an allocation; its last may be short.
pub(super) fn extent_of(chunk: Chunk, allocation: Span, size: usize) -> Span {
    let offset = Span::from(allocation.start()..chunk).len();
    Span::new(allocation.start().after(offset - offset % size), size).intersection(allocation)
}

/// What must happen before a chunk of some extent can have a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(super) enum Need {
    /// The extent has its memory.
    Nothing,
    /// The extent must be backed, and there is memory for it.
    Backing,
    /// This idle extent must be retired first.
    Retirement(Span),
    /// Other chunks must leave first.
    Eviction,
}

#[derive(Debug)]
pub(super) struct Budget {
    capacity: usize,
    /// How many chunks of each occupied extent have a frame.
    occupied: FxHashMap<Chunk, usize>,
    occupied_size: usize,
    idle: BTreeMap<Chunk, Span>,
    idle_size: usize,
}

impl Budget {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            capacity,
            occupied: FxHashMap::default(),
            occupied_size: 0,
            idle: BTreeMap::new(),
            idle_size: 0,
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    /// The chunks' worth of capacity that is occupied.
    pub(super) fn used(&self) -> usize {
        self.occupied_size
    }

    /// The chunks' worth of capacity that can be had without evicting.
    pub(super) fn room(&self) -> usize {
        self.capacity - self.occupied_size
    }

    pub(super) fn need(&self, extent: Span) -> Need {
        if self.occupied.contains_key(&extent.start()) || self.idle.contains_key(&extent.start()) {
            Need::Nothing
        } else if extent.len() > self.room() {
            Need::Eviction
        } else {
            let short = extent.len() > self.room() - self.idle_size;
            self.idle
                .values()
                .next()
                .filter(|_| short)
                .map_or(Need::Backing, |&idle| Need::Retirement(idle))
        }
    }

    /// Counts one more frame in `extent`, which has its memory.
    pub(super) fn enter(&mut self, extent: Span) {
        let frames = self.occupied.entry(extent.start()).or_default();
        *frames += 1;
        if *frames == 1 {
            self.occupied_size += extent.len();
            self.forget(extent);
        }
        assert!(self.occupied_size + self.idle_size <= self.capacity, "a pool is over capacity");
    }

    /// Counts one frame fewer in `extent`.
    pub(super) fn leave(&mut self, extent: Span) {
        let frames = self.occupied.get_mut(&extent.start()).expect("the extent is occupied");
        *frames -= 1;
        if *frames == 0 {
            self.occupied.remove(&extent.start());
            self.occupied_size -= extent.len();
            self.idle.insert(extent.start(), extent);
            self.idle_size += extent.len();
        }
    }

    /// Stops counting `extent` as idle.
    pub(super) fn forget(&mut self, extent: Span) {
        self.idle_size -= self.idle.remove(&extent.start()).map_or(0, Span::len);
    }

    pub(super) fn idle_in(&self, span: Span) -> Vec<Span> {
        self.idle.range(span.range()).map(|(_, &extent)| extent).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn span(start: usize, count: usize) -> Span {
        Span::new(Chunk::containing(0).after(start), count)
    }

    #[test]
    fn extents_tile_an_allocation_from_its_start() {
        let extent = |index| extent_of(span(index, 1).start(), span(3, 10), 4);
        assert_eq!([3, 6, 7, 12].map(extent), [span(3, 4), span(3, 4), span(7, 4), span(11, 2)]);
    }

    #[test]
    fn one_chunk_is_charged_its_whole_extent_which_then_idles() {
        let mut budget = Budget::new(6);
        assert_eq!(budget.need(span(0, 4)), Need::Backing);
        budget.enter(span(0, 4));
        assert_eq!((budget.used(), budget.need(span(0, 4))), (4, Need::Nothing));
        assert_eq!(budget.need(span(4, 4)), Need::Eviction);
        budget.leave(span(0, 4));
        assert_eq!((budget.used(), budget.need(span(0, 4))), (0, Need::Nothing));
        assert_eq!(budget.need(span(8, 2)), Need::Backing);
        assert_eq!(budget.need(span(4, 4)), Need::Retirement(span(0, 4)));
    }

    #[test]
    fn backed_memory_never_exceeds_the_capacity() {
        let (mut random, mut budget) = (fastrand::Rng::with_seed(7), Budget::new(11));
        let (mut resident, mut backed) = (HashSet::new(), HashSet::<Span>::new());
        let mut admitted = 0;
        for _ in 0..20_000 {
            let chunk = span(random.usize(..23), 1).start();
            let extent = extent_of(chunk, span(0, 23), 4);
            if resident.remove(&chunk) {
                budget.leave(extent);
                continue;
            }
            while let Need::Retirement(idle) = budget.need(extent) {
                assert!(
                    backed.remove(&idle) && !idle.iter().any(|chunk| resident.contains(&chunk))
                );
                budget.forget(idle);
            }
            match budget.need(extent) {
                Need::Eviction => continue,
                need => assert_eq!(backed.insert(extent), need == Need::Backing),
            }
            budget.enter(extent);
            resident.insert(chunk);
            admitted += 1;
            assert!(backed.iter().map(|extent| extent.len()).sum::<usize>() <= 11);
        }
        assert!(admitted > 1000);
    }
}
