//! The engine's allocations that the heap takes its chunks from.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rangemap::RangeSet;
use uvm::{Allocation, Engine, Piece};

use crate::{CHUNK_SIZE, GIB, Result};

#[derive(Debug)]
struct Segment {
    allocation: Arc<Allocation>,
    /// The addresses of the chunks that blocks may lie in.
    active: RangeSet<usize>,
}

/// Each chunk of a segment is *active*, *vacant*, or on its way from the first to the second. A
/// vacant chunk has no frame, and no launch backs it.
#[derive(Debug, Default)]
pub(super) struct Segments {
    by_start: BTreeMap<usize, Segment>,
    vacant: BTreeSet<usize>,
}

impl Segments {
    /// Makes a chunk active. A new segment is half as large as the others together, up to 1 GiB,
    /// so there are few of them.
    #[track_caller]
    pub(super) fn activate(&mut self, engine: &Arc<Engine>) -> Result<usize> {
        if self.vacant.is_empty() {
            let sizes = self.by_start.values().map(|segment| segment.allocation.addresses().len());
            let bytes = (sizes.sum::<usize>() / 2).clamp(CHUNK_SIZE, GIB);
            let allocation = Arc::new(match engine.allocate(bytes) {
                Ok(allocation) => allocation,
                Err(_) => engine.allocate(CHUNK_SIZE)?,
            });
            let addresses = allocation.addresses();
            self.vacant.extend(addresses.clone().step_by(CHUNK_SIZE));
            self.by_start.insert(addresses.start, Segment { allocation, active: RangeSet::new() });
        }
        let chunk = self.vacant.pop_first().expect("a chunk is vacant");
        self.segment(chunk).active.insert(chunk..chunk + CHUNK_SIZE);
        Ok(chunk)
    }

    /// Takes an active chunk out of use, and returns it so that its frames can be freed.
    pub(super) fn deactivate(&mut self, chunk: usize) -> Piece {
        let (segment, addresses) = (self.segment(chunk), chunk..chunk + CHUNK_SIZE);
        segment.active.remove(addresses.clone());
        segment.allocation.piece(addresses).expect("the chunk is in its segment")
    }

    /// Makes a deactivated chunk vacant. A segment that is all vacant is forgotten, and goes with
    /// its last piece.
    pub(super) fn vacate(&mut self, chunk: &Piece) {
        self.vacant.insert(chunk.addresses().start);
        let segment = chunk.allocation().addresses();
        if self.vacant.range(segment.clone()).count() == segment.len() / CHUNK_SIZE {
            self.by_start.remove(&segment.start);
            segment.step_by(CHUNK_SIZE).for_each(|chunk| _ = self.vacant.remove(&chunk));
        }
    }

    /// The allocation that `address` lies in.
    pub(super) fn containing(&self, address: usize) -> Option<&Arc<Allocation>> {
        let (_, Segment { allocation, .. }) = self.by_start.range(..=address).next_back()?;
        allocation.addresses().contains(&address).then_some(allocation)
    }

    /// The active chunks.
    pub(super) fn active(&self) -> impl Iterator<Item = Piece> {
        self.by_start.values().flat_map(|Segment { allocation, active }| {
            active.iter().filter_map(|addresses| allocation.piece(addresses.clone()))
        })
    }

    fn segment(&mut self, chunk: usize) -> &mut Segment {
        self.by_start.range_mut(..=chunk).next_back().expect("the chunk is in a segment").1
    }
}
