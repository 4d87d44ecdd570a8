//! The chunk table: every chunk's state, with the indexes that spare launches from visiting each.

use std::collections::BTreeSet;

use rangemap::RangeSet;
use rustc_hash::FxHashMap;

use super::state::ChunkState;
use crate::chunk::MAX_DEVICES;
use crate::{Access, Chunk, Location, Residency, Span};

#[derive(Debug, Default)]
pub(crate) struct ChunkTable {
    /// Untouched chunks are left out, so that allocating terabytes costs nothing.
    states: FxHashMap<Chunk, (ChunkState, Entry)>,
    /// The keys of `states`, in order.
    touched: BTreeSet<Chunk>,
    /// The mapped chunks that a run may park, grouped by where they have copies.
    mapped: FxHashMap<Residency, BTreeSet<Chunk>>,
    gpu: Option<Location>,
    /// The chunks that the GPU can read in its own memory now, those that it can also write there,
    /// and those that it can use in place.
    ready: [RangeSet<Chunk>; 3],
    /// For each location, the number of chunks that have their only copy there.
    sole: [usize; MAX_DEVICES + 1],
    releases: u64,
}

/// What the indexes record about one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Entry {
    untouched: bool,
    is_mapped: bool,
    ready: [bool; 3],
    residency: Residency,
}

impl Entry {
    const UNTOUCHED: Self = Self {
        untouched: true,
        is_mapped: false,
        ready: [false; 3],
        residency: Residency::NOWHERE,
    };

    #[inline]
    fn of(state: &ChunkState, gpu: Option<Location>) -> Self {
        let access = gpu.and_then(|gpu| state.ready_for(gpu));
        Self {
            untouched: state.is_untouched(),
            is_mapped: state.mapping.is_some() && !state.reserved,
            ready: [access.is_some(), access == Some(Access::Write), state.is_ready_in_place()],
            residency: state.residency(),
        }
    }

    /// Its group among the mapped chunks.
    fn mapped(self) -> Option<Residency> {
        self.is_mapped.then_some(self.residency)
    }
}

impl ChunkTable {
    pub(crate) fn new(gpu: Option<Location>) -> Self {
        Self { gpu, ..Self::default() }
    }

    pub(crate) fn get(&self, chunk: Chunk) -> &ChunkState {
        self.states.get(&chunk).map_or(&ChunkState::UNTOUCHED, |(state, _)| state)
    }

    /// The chunks of `span` that are not untouched, in order.
    pub(crate) fn within(&self, span: Span) -> impl Iterator<Item = (Chunk, &ChunkState)> {
        self.touched.range(span.range()).map(|&chunk| (chunk, self.get(chunk)))
    }

    /// The mapped chunks of `span` whose copies are in places that `chosen` accepts.
    pub(crate) fn mapped(
        &self,
        span: Span,
        chosen: impl Fn(Residency) -> bool,
    ) -> impl Iterator<Item = Chunk> {
        let groups = self.mapped.iter().filter(move |(residency, _)| chosen(**residency));
        groups.flat_map(move |(_, chunks)| chunks.range(span.range()).copied())
    }

    /// The parts of `span` that the GPU cannot use in place now.
    pub(crate) fn unanchored(&self, span: Span) -> Vec<Span> {
        self.ready[2].gaps(&span.range()).map(Span::from).collect()
    }

    /// The parts of `span` that the GPU cannot use with `access` in its own memory now.
    pub(crate) fn unready(&self, span: Span, access: Access) -> Vec<Span> {
        self.ready[access as usize].gaps(&span.range()).map(Span::from).collect()
    }

    /// The number of chunks whose only copy is at `location`.
    pub(crate) fn sole_copies(&self, location: Location) -> usize {
        self.sole[location.slot()]
    }

    /// How often a job or a fault has let go of a chunk.
    pub(crate) fn releases(&self) -> u64 {
        self.releases
    }

    /// Changes a chunk's state, and keeps the indexes true.
    pub(crate) fn update<R>(
        &mut self,
        chunk: Chunk,
        change: impl FnOnce(&mut ChunkState) -> R,
    ) -> R {
        let untouched = || (ChunkState::UNTOUCHED, Entry::UNTOUCHED);
        let (state, indexed) = self.states.entry(chunk).or_insert_with(untouched);
        let (was_busy, was_wanted) = (state.busy, state.wanted);
        let result = change(state);
        self.releases += u64::from((was_busy && !state.busy) || state.wanted < was_wanted);
        let after = Entry::of(state, self.gpu);
        if after != *indexed {
            let before = std::mem::replace(indexed, after);
            self.reindex(chunk, before, after);
        }
        if after.untouched {
            self.states.remove(&chunk);
        }
        result
    }

    fn reindex(&mut self, chunk: Chunk, before: Entry, after: Entry) {
        match (before.untouched, after.untouched) {
            (true, false) => _ = self.touched.insert(chunk),
            (false, true) => _ = self.touched.remove(&chunk),
            _ => {}
        }
        if before.mapped() != after.mapped() {
            before.mapped().map(|group| self.mapped.entry(group).or_default().remove(&chunk));
            after.mapped().map(|group| self.mapped.entry(group).or_default().insert(chunk));
        }
        for (index, ready) in self.ready.iter_mut().enumerate() {
            match (before.ready[index], after.ready[index]) {
                (false, true) => ready.insert(Span::from(chunk).range()),
                (true, false) => ready.remove(Span::from(chunk).range()),
                _ => {}
            }
        }
        if before.residency != after.residency {
            before.residency.only().inspect(|at| self.sole[at.slot()] -= 1);
            after.residency.only().inspect(|at| self.sole[at.slot()] += 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::device::Frame;
    use crate::engine::tables::Mapping;

    const GPU: Location = Location::Device(0);

    fn toggle(state: &mut ChunkState, what: u8) {
        let location = [Location::Host, GPU][usize::from(what % 2)];
        match what {
            0 | 1 if state.mapping.is_some() => state.mapping = None,
            0 | 1 if state.frame(location).is_some() => _ = state.remove_copy(location),
            0 | 1 => state.add_copy(location, Frame::at(Chunk::containing(1 << 30))),
            2 => {
                state.mapping =
                    state.frame(location).map(|_| Mapping { location, access: Access::Read })
            }
            3 => state.busy ^= true,
            4 => state.anchor = state.frame(location).xor(state.anchor),
            _ => state.reserved ^= true,
        }
    }

    proptest! {
        #[test]
        fn the_indexes_agree_with_the_states(changes in prop::collection::vec((0..6usize, 0..6u8), 0..200)) {
            let (mut table, all) = (ChunkTable::new(Some(GPU)), Span::new(Chunk::containing(1 << 40), 6));
            for (index, what) in changes {
                table.update(all.start().after(index), |state| toggle(state, what));
                let having = |test: &dyn Fn(&ChunkState) -> bool| -> Vec<Chunk> {
                    all.iter().filter(|&chunk| test(table.get(chunk))).collect()
                };
                let touched: Vec<_> = table.within(all).map(|(chunk, _)| chunk).collect();
                prop_assert_eq!(table.states.len(), touched.len());
                prop_assert_eq!(touched, having(&|state| !state.is_untouched()));
                prop_assert_eq!(
                    table.mapped(all, |copies| !copies.contains(GPU)).collect::<Vec<_>>(),
                    having(&|state| state.mapping.is_some() && !state.reserved && state.frame(GPU).is_none())
                );
                for access in [Access::Read, Access::Write] {
                    let unready: Vec<_> = table.unready(all, access).into_iter().flat_map(Span::iter).collect();
                    prop_assert_eq!(unready, having(&|state| state.ready_for(GPU) < Some(access)));
                }
                let unanchored: Vec<_> = table.unanchored(all).into_iter().flat_map(Span::iter).collect();
                prop_assert_eq!(unanchored, having(&|state| !state.is_ready_in_place()));
                let sole = having(&|state| state.residency().only() == Some(GPU));
                prop_assert_eq!(table.sole_copies(GPU), sole.len());
            }
        }
    }
}
