//! Changes to the page table: parking frames, mapping them, and write-protecting duplicates.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

use super::Locked;
use super::state::Mapping;
use crate::device::{Frame, Transfer, Vacant};
use crate::gang::Priority;
use crate::mover::{Direction, Stuck};
use crate::sys::thread::die;
use crate::sys::{self, Errno, memory};
use crate::{CHUNK_SIZE, Chunk, Error, Location, Result, Span, copy};

/// A chunk, and its frame that is to be mapped or parked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Placed {
    chunk: Chunk,
    location: Location,
    frame: Frame,
}

/// A chunk whose frame the kernel would not move.
#[derive(Clone, Copy, Debug)]
pub(super) struct Refusal {
    pub(super) chunk: Chunk,
    errno: Errno,
}

impl Refusal {
    /// Whether its pages are pinned by I/O. That passes, and is no reason to fail a hint.
    pub(super) fn is_pinned(self) -> bool {
        self.errno == Errno::EBUSY
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        sys::explain(format_args!("moving the chunk at {:?}", refusal.chunk), refusal.errno)
    }
}

impl Locked<'_> {
    /// Parks those of `chunks` that are mapped, after which no thread can write them (invariant 1).
    /// Returns the ones that are still mapped.
    pub(super) fn park(&mut self, chunks: impl IntoIterator<Item = Chunk>) -> Vec<Refusal> {
        let placed = |chunk| self.placed(chunk, self.chunk(chunk).mapped_at()?);
        let frames = chunks.into_iter().filter_map(placed).collect();
        self.shift(Direction::Park, frames)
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
        let mut refusals = self.shift(Direction::Map, sole);
        refusals.extend(self.map_duplicates(duplicates)?);
        refusals.first().map_or(Ok(()), |&refusal| Err(refusal.into()))
    }

    /// Lifts the write protection of `chunk`, whose mapped copy is its only one.
    pub(super) fn allow_writes(&mut self, chunk: Chunk) {
        if let Err(errno) = self.engine.space.uffd().unprotect(chunk.into()) {
            die(format_args!("cannot make {chunk:?} writable: {errno}"));
        }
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
            // SAFETY: the chunk is ours, and the caller has given up its contents.
            if let Err(errno) = unsafe { memory::drop_pages(chunk.into()) } {
                die(format_args!("cannot free the pages of {chunk:?}: {errno}"));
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
        Some(Placed { chunk, location, frame: self.chunk(chunk).frame(location)? })
    }

    /// Moves `frames` in as few calls as their homes allow. Mapped ones arrive writable.
    fn shift(&mut self, direction: Direction, mut frames: Vec<Placed>) -> Vec<Refusal> {
        let (mover, uffd) = (self.engine.mover, self.engine.space.uffd());
        let mut refusals = Vec::new();
        frames.sort_unstable();
        frames.dedup();
        let consecutive = |a: &Placed, b: &Placed| {
            (b.chunk, b.location) == (a.chunk.after(1), a.location)
                && b.frame.home() == a.frame.home().after(1)
        };
        for mut run in frames.chunk_by(consecutive) {
            while let Some(first) = run.first() {
                let chunks = Span::new(first.chunk, run.len());
                // SAFETY: the state says that these are the chunks' frames and where they are. A
                // frame that is being copied is parked and busy, and nobody maps a busy chunk.
                let outcome = unsafe { mover.shift(uffd, direction, chunks, first.frame.home()) };
                let done = outcome.map_or_else(|stuck| stuck.done, |()| run.len());
                let mapping =
                    (direction == Direction::Map).then(|| Mapping::new(first.location, true));
                self.update_all(Span::new(first.chunk, done), |_, state| {
                    state.mapping = mapping;
                    state.unused &= mapping.is_none();
                });
                if let Err(Stuck { errno, .. }) = outcome {
                    refusals.push(Refusal { chunk: run[done].chunk, errno });
                }
                run = run.get(done + 1..).unwrap_or_default();
            }
        }
        refusals
    }

    /// Maps frames that have other copies, read-only.
    ///
    /// A frame arrives writable and can only then be protected, so a write can slip in between.
    /// Each one is therefore compared with a witness that stayed parked, and one that differs
    /// becomes the only copy. The lock keeps everyone from the others until then.
    fn map_duplicates(&mut self, frames: Vec<Placed>) -> Result<Vec<Refusal>> {
        let engine = self.engine;
        let mut snapshots = Vec::new();
        let refusals = self.witnesses(&frames, &mut snapshots).map(|witnesses| {
            let refusals = self.shift(Direction::Map, frames.clone());
            let mut mapped: Vec<_> = frames.into_iter().zip(witnesses).collect();
            mapped.retain(|(placed, _)| self.chunk(placed.chunk).mapping.is_some());

            let protect =
                |placed: &Placed| engine.space.uffd().protect(placed.chunk.into()).is_ok();
            let intact: Vec<AtomicBool> =
                mapped.iter().map(|(placed, _)| protect(placed).into()).collect();
            engine.lanes.for_each(mapped.len(), mapped.len(), Priority::Urgent, |index| {
                let (placed, witness) = mapped[index];
                let pages = std::ptr::with_exposed_provenance(placed.chunk.address());
                // SAFETY: the chunk is mapped and protected, and the witness is parked. Both stay
                // so while the lock is held, so reading them can neither fault nor race.
                let same = || unsafe { copy::same(pages, witness.pointer(), CHUNK_SIZE) };
                intact[index]
                    .store(intact[index].load(Ordering::Relaxed) && same(), Ordering::Relaxed);
            });
            for ((Placed { chunk, location, .. }, _), intact) in mapped.into_iter().zip(intact) {
                if intact.into_inner() {
                    self.update(chunk, |state| state.mapping = Some(Mapping::new(location, false)));
                } else {
                    self.drop_other_copies(chunk, location);
                    self.allow_writes(chunk);
                }
            }
            refusals
        });
        snapshots.into_iter().for_each(|vacant| engine.memory(Location::Host).give(vacant));
        refusals
    }

    /// For each of `frames`, another frame in CPU memory with the same bytes. Where the chunk has
    /// no such copy, one is made and added to `snapshots`.
    fn witnesses(&self, frames: &[Placed], snapshots: &mut Vec<Vacant>) -> Result<Vec<Frame>> {
        let host = self.engine.memory(Location::Host);
        let (mut witnesses, mut transfers) = (Vec::new(), Vec::new());
        for placed in frames {
            let usable =
                |&(at, _): &(Location, Frame)| at != placed.location && self.engine.is_mappable(at);
            if let Some((_, frame)) = self.chunk(placed.chunk).copies().find(usable) {
                witnesses.push(frame);
                continue;
            }
            let vacant = host.take(placed.chunk)?;
            snapshots.push(vacant);
            witnesses.push(vacant.frame);
            transfers.push(Transfer { from: Some(placed.frame), to: vacant.frame, inbound: true });
        }
        let cold: Vec<Frame> = snapshots.iter().filter(|v| v.cold).map(|v| v.frame).collect();
        host.warm(&cold, Priority::Urgent)?;
        snapshots.iter_mut().for_each(|vacant| vacant.cold = false);
        // SAFETY: the sources are parked and the lock keeps them so; the snapshots are ours.
        let completion = unsafe { host.start(&transfers, Priority::Urgent) };
        completion().map(|()| witnesses)
    }
}
