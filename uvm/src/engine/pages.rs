//! Changes to the page table: parking frames, mapping them, and write-protecting duplicates.

#![allow(unsafe_code)]

use super::Locked;
use super::state::Mapping;
use crate::device::{Frame, Vacant};
pub(super) use crate::pages::Refusal;
use crate::pages::{Placed, Shared};
use crate::{Chunk, Location, Result};

impl Locked<'_> {
    /// Parks those of `chunks` that are mapped, after which no thread can write them (invariant 1).
    /// Returns the ones that are still mapped.
    pub(super) fn park(&mut self, chunks: impl IntoIterator<Item = Chunk>) -> Vec<Refusal> {
        let placed = |chunk| self.placed(chunk, self.chunk(chunk).mapped_at()?);
        let frames = chunks.into_iter().filter_map(placed).collect();
        self.shift(None, frames)
    }

    /// Parks what is exposed in the pools of devices that are not running.
    pub(super) fn park_idle_devices(&mut self) {
        let idle = self.pools.iter().zip(&self.exposed[1..]).filter(|(pool, _)| pool.runs == 0);
        let chunks: Vec<Chunk> = idle.flat_map(|(_, exposed)| exposed).copied().collect();
        // What will not move is reached in place, which is just as right.
        self.park(chunks);
    }

    /// Lets threads use `chunks`, which each have a copy at `location`. It wakes nobody.
    pub(super) fn map(&mut self, location: Location, chunks: &[Chunk]) -> Result<()> {
        if !self.engine.is_mappable(location) {
            return Ok(());
        }
        let (mut sole, mut duplicates) = (Vec::new(), Vec::new());
        for &chunk in chunks {
            let state = self.chunk(chunk);
            match (state.mapping, state.is_duplicated()) {
                (None, false) => sole.extend(self.placed(chunk, location)),
                (None, true) => duplicates.extend(self.placed(chunk, location)),
                (Some(mapping), false) if !mapping.writable => self.allow_writes(chunk),
                (Some(_), _) => {}
            }
        }
        let mut refusals = self.shift(Some(location), sole);
        refusals.extend(self.map_duplicates(location, duplicates));
        refusals.first().map_or(Ok(()), |&refusal| Err(refusal.into()))
    }

    /// Lifts the write protection of `chunk`, whose mapped copy is its only one.
    pub(super) fn allow_writes(&mut self, chunk: Chunk) {
        self.engine.pages.allow_writes(chunk);
        self.update(chunk, |state| state.mapping.as_mut().map(|mapping| mapping.writable = true));
    }

    /// Leaves the copy at `kept` as the only one.
    pub(super) fn collapse(&mut self, chunk: Chunk, kept: Location) -> Result<(), Refusal> {
        if self.chunk(chunk).mapped_at().is_some_and(|mapped| mapped != kept)
            && let Some(&refusal) = self.park([chunk]).first()
        {
            return Err(refusal);
        }
        self.drop_other_copies(chunk, kept);
        Ok(())
    }

    /// Frees every copy of `chunks`, none of which is busy, so that they read as zero.
    ///
    /// # Safety
    ///
    /// Nothing relies on their contents.
    pub(super) unsafe fn erase(&mut self, chunks: &[Chunk]) {
        for Refusal { chunk, .. } in self.park(chunks.iter().copied()) {
            // Whoever pinned these pages keeps them, and the pool gets an empty home back.
            if let Some(placed) =
                self.chunk(chunk).mapped_at().and_then(|at| self.placed(chunk, at))
            {
                // SAFETY: the chunk is ours, and the caller has given up its contents.
                unsafe { self.engine.pages.abandon(placed) };
            }
            let lost = self.update(chunk, |state| {
                let location = state.mapping.take()?.location();
                Some((location, state.remove_copy(location)?))
            });
            if let Some((location, frame)) = lost {
                self.give_frame(chunk, location, Vacant { frame, cold: true }, false);
            }
        }
        for &chunk in chunks {
            for (location, _) in self.chunk(chunk).copies() {
                self.drop_copy(chunk, location, false);
            }
        }
    }

    fn placed(&self, chunk: Chunk, location: Location) -> Option<Placed> {
        Some(Placed { chunk, frame: self.chunk(chunk).frame(location)? })
    }

    /// Maps `frames`, which are at `location`, or parks them if there is none.
    fn shift(&mut self, location: Option<Location>, mut frames: Vec<Placed>) -> Vec<Refusal> {
        frames.sort_unstable();
        frames.dedup();
        let pages = &self.engine.pages;
        // SAFETY: the state says that these are the chunks' frames and where they are. A frame
        // that is being copied is parked and busy, and nobody maps a busy chunk.
        let refusals =
            unsafe { if location.is_some() { pages.map(&frames) } else { pages.park(&frames) } };
        let refused: std::collections::BTreeSet<_> = refusals.iter().map(|r| r.chunk).collect();
        frames.retain(|placed| !refused.contains(&placed.chunk));
        let mapping = location.map(|location| Mapping::new(location, true));
        for run in frames.chunk_by(|a, b| b.chunk == a.chunk.after(1)) {
            self.update_all(crate::Span::new(run[0].chunk, run.len()), |_, state| {
                state.mapping = mapping;
                state.unused &= mapping.is_none();
            });
        }
        refusals
    }

    /// Maps frames at `location` that have other copies, read-only.
    fn map_duplicates(&mut self, location: Location, mut frames: Vec<Placed>) -> Vec<Refusal> {
        frames.sort_unstable();
        frames.dedup();
        let usable = |&(at, _): &(Location, Frame)| at != location && self.engine.is_mappable(at);
        let witness = |chunk| self.chunk(chunk).copies().find(usable).map(|(_, frame)| frame);
        let frames: Vec<_> = frames.into_iter().map(|at| (at, witness(at.chunk))).collect();
        // SAFETY: the frames are parked, and the lock keeps everyone from them.
        let outcomes = unsafe { self.engine.pages.share(&frames) };
        let mut refusals = Vec::new();
        for ((Placed { chunk, .. }, _), outcome) in frames.into_iter().zip(outcomes) {
            if let Shared::Refused(refusal) = outcome {
                refusals.push(refusal);
                continue;
            }
            self.update(chunk, |state| {
                state.mapping = Some(Mapping::new(location, false));
                state.unused = false;
            });
            if matches!(outcome, Shared::Written) {
                self.drop_other_copies(chunk, location);
                self.allow_writes(chunk);
            }
        }
        refusals
    }
}
