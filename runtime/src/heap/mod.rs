//! Small blocks of managed memory that share chunks: [`Runtime::malloc`](crate::Runtime::malloc).
//!
//! [`blocks`] packs them, in chunks that come from [`segments`]. This file decides when a freed
//! block may be handed out again, which is once two kinds of user have gone:
//!
//! - A [`Pin`] keeps one block. Every piece that names the block has one, and so every hold, loan
//!   and prefetch of it. A free gives one to the queued commands that may use the block.
//! - A [`Sweep`] stands for a launch or a loan of all memory. Whatever is freed while it lasts
//!   waits for it, but not for later ones.
//!
//! No thread touches managed memory, or waits for a device, while it has the heap's lock.

#![allow(unsafe_code)]

pub(crate) mod blocks;
mod segments;

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use uvm::{Allocation, Engine, Piece, ThreadId, fail};

use self::blocks::Blocks;
pub(crate) use self::blocks::LARGEST;
use self::segments::Segments;
use crate::Result;

#[derive(Default)]
pub(crate) struct Heap(Mutex<State>);

#[derive(Default)]
struct State {
    blocks: Blocks,
    segments: Segments,
    /// How many pins each block has, for those that have any.
    pins: FxHashMap<usize, usize>,
    /// The number of the latest sweep.
    latest_sweep: u64,
    /// The sweeps that have not ended.
    sweeps: BTreeSet<u64>,
    /// What waits for sweeps, oldest first, each with the last sweep that it waits for.
    deferred: VecDeque<(u64, Deferred)>,
    /// Chunks whose frames are to be freed, once the lock is released.
    emptied: Vec<Piece>,
}

enum Deferred {
    /// A freed block, which counts as pinned meanwhile.
    Block(usize),
    /// An emptied chunk. Discarding it now would wait for a sweep's loan.
    Chunk(Piece),
}

/// What [`Heap::free`] did.
pub(crate) enum Freed {
    /// The address is not in a live block.
    Unknown,
    /// The block is available again.
    Released,
    /// The block will be available when this pin and its other users have gone.
    Pinned(Pin),
}

impl Heap {
    /// Takes a block for at most [`LARGEST`] bytes, and returns its address.
    #[track_caller]
    pub(crate) fn allocate(&self, engine: &Arc<Engine>, bytes: usize) -> Result<usize> {
        Engine::check_process()?;
        let mut state = self.0.lock();
        loop {
            if let Some(block) = state.blocks.take(bytes) {
                return Ok(block);
            }
            let chunk = state.segments.activate(engine)?;
            state.blocks.add_chunk(chunk);
        }
    }

    /// Frees the block that starts at `address`. `queued` says that commands may be using it.
    pub(crate) fn free(self: &Arc<Self>, address: usize, queued: bool) -> Result<Freed> {
        Engine::check_process()?;
        self.update(|state| {
            let Some(block) = state.blocks.live(address) else { return Ok(Freed::Unknown) };
            if block.start != address {
                fail!(
                    InvalidValue,
                    "{address:#x} is not the start of an allocation: it is {} bytes into the block at {:#x}",
                    address - block.start,
                    block.start
                );
            }
            if !queued && state.sweeps.is_empty() && !state.pins.contains_key(&address) {
                state.release(address);
                return Ok(Freed::Released);
            }
            state.blocks.retire(address);
            if !state.sweeps.is_empty() {
                state.pin(address);
                state.deferred.push_back((state.latest_sweep, Deferred::Block(address)));
            }
            state.pin(address);
            Ok(Freed::Pinned(Pin { heap: Arc::clone(self), block }))
        })
    }

    /// The live block that `address` lies in, and the allocation that has its chunk.
    pub(crate) fn pin(self: &Arc<Self>, address: usize) -> Option<(Pin, Arc<Allocation>)> {
        let mut state = self.0.lock();
        let block = state.blocks.live(address)?;
        let allocation = Arc::clone(state.segments.containing(address)?);
        state.pin(block.start);
        Some((Pin { heap: Arc::clone(self), block }, allocation))
    }

    /// The allocation that `address` lies in.
    pub(crate) fn containing(&self, address: usize) -> Option<Arc<Allocation>> {
        self.0.lock().segments.containing(address).cloned()
    }

    /// Every chunk that blocks lie in. No block is handed out twice while the pieces last.
    pub(crate) fn all(self: &Arc<Self>) -> Vec<Piece> {
        let mut state = self.0.lock();
        let pieces: Vec<Piece> = state.segments.active().collect();
        if pieces.is_empty() {
            return pieces;
        }
        state.latest_sweep += 1;
        let number = state.latest_sweep;
        state.sweeps.insert(number);
        drop(state);
        let sweep = Arc::new(Sweep { heap: Arc::clone(self), number });
        pieces.into_iter().map(|piece| piece.keeping(sweep.clone())).collect()
    }

    /// Makes a change, and then gives back the chunks that it emptied.
    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.0.lock();
        let (changed, emptied) = (change(&mut state), std::mem::take(&mut state.emptied));
        drop(state);
        for chunk in emptied {
            // SAFETY: no block lies in the chunk, and none can until it is vacant. If the discard
            // is refused, the frames stay until the chunk is used again or its segment goes.
            _ = unsafe { chunk.discard(ThreadId::current()) };
            self.0.lock().segments.vacate(&chunk);
        }
        changed
    }
}

impl State {
    fn pin(&mut self, block: usize) {
        *self.pins.entry(block).or_default() += 1;
    }

    fn unpin(&mut self, block: usize) {
        let pins = self.pins.get_mut(&block).expect("the block is pinned");
        *pins -= 1;
        if *pins == 0 {
            self.pins.remove(&block);
            if self.blocks.live(block).is_none() {
                self.release(block);
            }
        }
    }

    fn release(&mut self, block: usize) {
        let Some(chunk) = self.blocks.release(block) else { return };
        let chunk = self.segments.deactivate(chunk);
        if self.sweeps.is_empty() {
            self.emptied.push(chunk);
        } else {
            self.deferred.push_back((self.latest_sweep, Deferred::Chunk(chunk)));
        }
    }

    fn end_sweep(&mut self, number: u64) {
        self.sweeps.remove(&number);
        let oldest = self.sweeps.first().copied().unwrap_or(u64::MAX);
        while self.deferred.front().is_some_and(|&(awaited, _)| awaited < oldest) {
            match self.deferred.pop_front().expect("it has just been seen").1 {
                Deferred::Block(block) => self.unpin(block),
                Deferred::Chunk(chunk) => self.emptied.push(chunk),
            }
        }
    }
}

/// Keeps a block from being handed out again.
#[derive(Debug)]
pub(crate) struct Pin {
    heap: Arc<Heap>,
    block: Range<usize>,
}

impl Pin {
    pub(crate) fn addresses(&self) -> Range<usize> {
        self.block.clone()
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        // A forked child may have inherited the heap locked.
        if !uvm::forked() {
            self.heap.update(|state| state.unpin(self.block.start));
        }
    }
}

/// Keeps every block that is freed during its life from being handed out again.
#[derive(Debug)]
struct Sweep {
    heap: Arc<Heap>,
    number: u64,
}

impl Drop for Sweep {
    fn drop(&mut self) {
        if !uvm::forked() {
            self.heap.update(|state| state.end_sweep(self.number));
        }
    }
}

impl fmt::Debug for Heap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Heap").finish_non_exhaustive()
    }
}
