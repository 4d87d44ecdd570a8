//! The life of an allocation in a trace, from its record until it is added to its buffer's row.

use super::Replay;
use crate::report::chunks::{Chunks, Evidence};
use crate::report::model::{Buffer, CHUNK, Paging};
use crate::report::symbols::{Language, SourceId};
use crate::report::timeline;

/// How many freed allocations can still be charged for a fault.
const LINGERING: usize = 64;

/// An allocation that has not been freed, or only lately.
pub(super) struct Live {
    /// Its place in [`Timeline::allocations`].
    pub(super) id: usize,
    pub(super) runtime: u32,
    pub(super) source: SourceId,
    pub(super) is_managed: bool,
    pub(super) is_freed: bool,
    pub(super) paging: Paging,
    pub(super) chunks: Chunks,
}

/// What is known of the freed allocations that share a name.
pub(super) struct Freed {
    pub(super) row: Buffer,
    pub(super) evidence: Evidence,
    pub(super) runtime: u32,
    pub(super) language: Language,
}

impl Replay {
    pub(super) fn allocate(
        &mut self,
        runtime: u32,
        address: u64,
        bytes: u64,
        source: SourceId,
    ) -> &mut Live {
        let reused = self.start_of(address).unwrap_or(address)..address.saturating_add(bytes);
        let earlier = self.live.range(reused).filter(|(_, live)| live.is_freed).map(|(&at, _)| at);
        earlier.chain([address]).collect::<Vec<_>>().into_iter().for_each(|at| self.retire(at));
        let (id, name) = (self.timeline.allocations.len(), self.sources[source].label.clone());
        let (from, until) = (self.now, self.now);
        self.timeline.allocations.push(timeline::Allocation { name, address, bytes, from, until });
        let (paging, chunks) = Default::default();
        let live = Live { id, runtime, source, is_managed: true, is_freed: false, paging, chunks };
        self.live.entry(address).or_insert(live)
    }

    /// The allocation that `address` lies in. If its record was dropped, one is made up.
    pub(super) fn allocation(&mut self, runtime: u32, address: u64) -> &mut Live {
        let start = self.start_of(address).unwrap_or_else(|| {
            let (start, source) = (address - address % CHUNK, self.sources.unknown());
            self.allocate(runtime, start, CHUNK, source);
            start
        });
        self.live.get_mut(&start).expect("it was just found")
    }

    pub(super) fn start_of(&self, address: u64) -> Option<u64> {
        let (&start, live) = self.live.range(..=address).next_back()?;
        (address - start < self.timeline.allocations[live.id].bytes).then_some(start)
    }

    pub(super) fn free(&mut self, address: u64) {
        self.mark_freed(address);
        self.lingering.push_back(address);
        if self.lingering.len() > LINGERING
            && let Some(oldest) = self.lingering.pop_front()
            && self.live.get(&oldest).is_some_and(|live| live.is_freed)
        {
            self.retire(oldest);
        }
    }

    fn mark_freed(&mut self, address: u64) {
        let Some(live) = self.live.get_mut(&address).filter(|live| !live.is_freed) else { return };
        let allocation = &mut self.timeline.allocations[live.id];
        (live.is_freed, allocation.until) = (true, self.now);
        for demand in
            self.runtimes.get_mut(&live.runtime).into_iter().flat_map(|it| &mut it.demands)
        {
            demand.free(address..address.saturating_add(allocation.bytes));
        }
    }

    /// Adds the allocation at `address` to the row for its name.
    pub(super) fn retire(&mut self, address: u64) {
        self.mark_freed(address);
        let Some(Live { id, runtime, source, paging, chunks, .. }) = self.live.remove(&address)
        else {
            return;
        };
        let (allocation, source) = (&self.timeline.allocations[id], &self.sources[source]);
        let freed = self.freed.entry(allocation.name.clone()).or_insert_with_key(|name| Freed {
            row: Buffer { name: name.clone(), source: source.label.clone(), ..Buffer::default() },
            evidence: Evidence::default(),
            runtime,
            language: source.language,
        });
        freed.row.allocations += 1;
        freed.row.bytes = freed.row.bytes.max(allocation.bytes);
        freed.row.paging += paging;
        if paging.evictions > 0 {
            freed.runtime = runtime;
        }
        freed.evidence.merge(chunks.into_evidence());
    }
}
