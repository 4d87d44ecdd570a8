//! What happened when, in the little detail that pictures need.

use uvm_runtime::internal::trace::record::{Cause, Migration, Place};

use super::chunks::Places;
use super::symbols::SourceId;

#[derive(Debug, Default)]
pub(super) struct Timeline {
    /// In the order that they were made, which is how the other lists name them.
    pub(super) allocations: Vec<Allocation>,
    /// By [`SourceId`].
    pub(super) sources: Vec<String>,
    pub(super) changes: Vec<Change>,
    pub(super) faults: Vec<Touch>,
    pub(super) requests: Vec<Request>,
    pub(super) waves: Vec<Wave>,
    pub(super) pools: Vec<Occupancy>,
}

#[derive(Debug)]
pub(super) struct Allocation {
    pub(super) name: String,
    pub(super) address: u64,
    pub(super) bytes: u64,
    pub(super) from: u64,
    pub(super) until: u64,
}

/// From `time` on, the chunk at `address` is in `places`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Change {
    pub(super) time: u64,
    pub(super) address: u64,
    pub(super) places: Places,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Touch {
    pub(super) start: u64,
    pub(super) stall: u64,
    pub(super) address: u64,
    pub(super) allocation: usize,
    pub(super) source: SourceId,
    pub(super) thread: u32,
    pub(super) side: Place,
    pub(super) write: bool,
    pub(super) evictions: u32,
}

/// A kernel, a batch, a hold or a loan.
#[derive(Clone, Debug)]
pub(super) struct Request {
    pub(super) kind: &'static str,
    /// Only kernels have one.
    pub(super) name: Option<String>,
    pub(super) start: u64,
    pub(super) end: u64,
    pub(super) thread: u32,
    pub(super) source: SourceId,
}

/// Chunks that were copied the same way at the same time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Wave {
    pub(super) start: u64,
    pub(super) end: u64,
    pub(super) chunks: u32,
    pub(super) from: Place,
    pub(super) to: Place,
    pub(super) cause: Cause,
    /// Its request and each chunk's share of its time, which together tell it from the next.
    key: (u64, u64),
}

#[derive(Debug)]
pub(super) struct Occupancy {
    pub(super) name: String,
    pub(super) place: Place,
    /// In bytes, unless it is the host's.
    pub(super) capacity: Option<u64>,
    /// Times, and the chunks that it held from then on.
    pub(super) steps: Vec<(u64, u64)>,
}

impl Timeline {
    pub(super) fn migration(&mut self, time: u64, migration: &Migration) {
        let Migration { from, to, cause, request, duration, .. } = *migration;
        let key = (request, duration);
        let mut landing = self.waves.iter_mut().rev().take_while(|wave| wave.key == key);
        match landing.find(|wave| (wave.from, wave.to, wave.cause) == (from, to, cause)) {
            Some(wave) => {
                wave.start = wave.start.saturating_sub(duration);
                wave.chunks = wave.chunks.saturating_add(1);
            }
            None => {
                let start = time.saturating_sub(duration);
                self.waves.push(Wave { start, end: time, chunks: 1, from, to, cause, key });
            }
        }
    }
}
