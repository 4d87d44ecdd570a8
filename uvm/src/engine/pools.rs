//! Taking frames from pools and giving them back, with the accounts and the policy kept in step.

use std::collections::BTreeSet;

use rangemap::RangeSet;

use super::Locked;
use super::budget::{Budget, Need, extent_of};
use crate::device::Vacant;
use crate::policy::{EvictionPolicy, ThrashGuard};
use crate::{Bytes, CHUNK_SIZE, Chunk, Location, Result, Span, fail, machine};

/// What the engine tracks for a device and not for the host.
pub(super) struct DevicePool {
    pub(super) budget: Budget,
    /// The chunks that have a frame here, filled or not.
    pub(super) residents: BTreeSet<Chunk>,
    pub(super) policy: Box<dyn EvictionPolicy>,
    pub(super) guard: Option<ThrashGuard>,
    /// How many runs are under way.
    pub(super) runs: usize,
    /// Changes whenever all the workers are known to have finished what they were doing.
    pub(super) epoch: u64,
}

impl DevicePool {
    pub(super) fn new(capacity: usize, policy: Box<dyn EvictionPolicy>, guarded: bool) -> Self {
        let (budget, guard) = (Budget::new(capacity), guarded.then(ThrashGuard::default));
        Self { budget, residents: BTreeSet::new(), policy, guard, runs: 0, epoch: 0 }
    }
}

impl Locked<'_> {
    pub(super) fn pool(&self, location: Location) -> Option<&DevicePool> {
        self.pools.get(location.slot().checked_sub(1)?)
    }

    pub(super) fn pool_mut(&mut self, location: Location) -> Option<&mut DevicePool> {
        self.pools.get_mut(location.slot().checked_sub(1)?)
    }

    /// The extent that `chunk`, which is allocated, has at `location`.
    pub(super) fn extent(&self, chunk: Chunk, location: Location) -> Span {
        let allocation = self.allocation_of(chunk).expect("the chunk is allocated");
        extent_of(chunk, allocation, self.engine.memory(location).shape().extent)
    }

    /// Whether `chunk` can have a frame at `location` without an eviction.
    pub(super) fn has_room(&self, chunk: Chunk, location: Location) -> bool {
        let extent = self.extent(chunk, location);
        self.pool(location).is_none_or(|pool| pool.budget.need(extent) != Need::Eviction)
    }

    /// A frame for `chunk` at `location`, or none if the pool is full.
    pub(super) fn take_frame(
        &mut self,
        chunk: Chunk,
        location: Location,
    ) -> Result<Option<Vacant>> {
        let (memory, extent) = (self.engine.memory(location), self.extent(chunk, location));
        let Some(pool) = self.pool_mut(location) else {
            return memory.take(chunk).map(Some);
        };
        loop {
            match pool.budget.need(extent) {
                Need::Eviction => return Ok(None),
                Need::Nothing => break,
                Need::Backing => break memory.back(extent)?,
                Need::Retirement(idle) => {
                    memory.retire(idle);
                    pool.budget.forget(idle);
                }
            }
        }
        pool.budget.enter(extent);
        let vacant = memory.take(chunk).inspect_err(|_| pool.budget.leave(extent))?;
        pool.residents.insert(chunk);
        pool.policy.arrived(chunk);
        let used = pool.budget.used();
        self.journal.occupancy(used);
        Ok(Some(vacant))
    }

    /// Undoes [`take_frame`](Self::take_frame).
    pub(super) fn give_frame(
        &mut self,
        chunk: Chunk,
        location: Location,
        vacant: Vacant,
        evicted: bool,
    ) {
        self.engine.memory(location).give(vacant);
        let extent = self.extent(chunk, location);
        if let Some(pool) = self.pool_mut(location) {
            pool.budget.leave(extent);
            pool.residents.remove(&chunk);
            pool.policy.left(chunk, evicted);
        }
        self.journal.release(chunk, location, evicted);
    }

    /// Frees the parked copy of `chunk` at `location`, if there is one.
    pub(super) fn drop_copy(&mut self, chunk: Chunk, location: Location, evicted: bool) {
        if let Some(frame) = self.update(chunk, |state| state.remove_copy(location)) {
            self.give_frame(chunk, location, Vacant { frame, cold: false }, evicted);
        }
    }

    /// Frees every copy of `chunk` but the one at `kept`. They are parked.
    pub(super) fn drop_other_copies(&mut self, chunk: Chunk, kept: Location) {
        for (location, _) in self.chunk(chunk).copies().filter(|&(location, _)| location != kept) {
            self.drop_copy(chunk, location, false);
        }
    }

    /// Fails if bringing chunks to their locations would take more memory than the process can get.
    pub(super) fn check_memory<'a>(
        &self,
        wishes: impl IntoIterator<Item = (Location, &'a RangeSet<Chunk>)>,
    ) -> Result<()> {
        /// Asking the kernel costs more than it is worth for fewer frames than this.
        const TRIFLE: usize = 16;
        let growth = |(location, chunks): (Location, &RangeSet<Chunk>)| {
            let absent = |span: Span| {
                let present =
                    self.chunks_in(span).filter(|(_, state)| state.frame(location).is_some());
                span.len() - present.count()
            };
            let absent: usize = chunks.iter().cloned().map(Span::from).map(absent).sum();
            let room = self.pool(location).map_or(usize::MAX, |pool| pool.budget.room());
            self.engine.memory(location).growth(absent.min(room))
        };
        let frames: usize = wishes.into_iter().map(growth).sum();
        if frames >= TRIFLE {
            let (needed, available) = (frames * CHUNK_SIZE, machine::available_memory());
            if needed > available {
                fail!(
                    OutOfHostMemory,
                    "it needs {} more host memory, and only {} is available: ask for less at a time",
                    Bytes(needed),
                    Bytes(available)
                );
            }
        }
        Ok(())
    }
}
