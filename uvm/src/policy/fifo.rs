//! First in, first out.

use std::collections::BTreeMap;

use super::{EvictionPolicy, Ranker};
use crate::Chunk;

/// The resident chunks, in order of arrival and of address.
#[derive(Debug, Default)]
pub(crate) struct Fifo {
    by_age: BTreeMap<u64, Chunk>,
    by_address: BTreeMap<Chunk, u64>,
    clock: u64,
}

impl Fifo {
    pub(crate) fn oldest_first(&self) -> impl DoubleEndedIterator<Item = Chunk> {
        self.by_age.values().copied()
    }

    pub(crate) fn within(
        &self,
        range: impl std::ops::RangeBounds<Chunk>,
    ) -> impl DoubleEndedIterator<Item = Chunk> {
        self.by_address.range(range).map(|(&chunk, _)| chunk)
    }

    /// A number for the latest arrival of `chunk`, which is greater for later ones.
    pub(crate) fn arrival(&self, chunk: Chunk) -> Option<u64> {
        self.by_address.get(&chunk).copied()
    }

    /// How many chunks have arrived after `chunk`.
    pub(crate) fn age(&self, chunk: Chunk) -> Option<u64> {
        self.arrival(chunk).map(|arrival| self.clock - arrival)
    }
}

impl Ranker for Fifo {}

impl EvictionPolicy for Fifo {
    fn arrived(&mut self, chunk: Chunk) {
        self.clock += 1;
        if let Some(earlier) = self.by_address.insert(chunk, self.clock) {
            self.by_age.remove(&earlier);
        }
        self.by_age.insert(self.clock, chunk);
    }

    fn left(&mut self, chunk: Chunk, _evicted: bool) {
        if let Some(arrival) = self.by_address.remove(&chunk) {
            self.by_age.remove(&arrival);
        }
    }

    fn victims(&mut self, _incoming: Chunk, count: usize) -> Vec<Chunk> {
        self.oldest_first().take(count).collect()
    }
}
