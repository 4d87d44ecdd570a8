//! Living within `vm.max_map_count` while frames move with `mremap`.
//!
//! A frame that arrives somewhere is a mapping of its own until the kernel merges it with its
//! neighbours. At a chunk's address that happens by itself if the neighbours' frames have the next
//! homes. At home it happens only when [`Homes`] asks for it. [`Allowance`] says when the mappings
//! that remain are too many.

use parking_lot::Mutex;
use rangemap::RangeMap;

use crate::sys::{memory, spare};
use crate::{Chunk, Span, machine};

/// The most mappings that one move adds: it can split one in three.
const MAPPINGS_PER_MOVE: usize = 2;
/// While mappings are short, they are counted again after this many chunks have been copied. Those
/// copies take about ten times as long as the count.
const COPIES_PER_COUNT: usize = 256;
/// The moves that other threads may make while one thread counts.
const MOVES_DURING_COUNT: usize = 256;
/// A segment's homes are merged after this many frames have been parked in it.
const PARKS_PER_MERGE: usize = 64;

/// Decides whether the process can afford another move. Counting mappings is slow, so each count
/// settles the answer for many moves.
#[derive(Debug, Default)]
pub(super) struct Allowance(Mutex<Verdict>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Verdict {
    short: bool,
    /// How many more chunks it holds for.
    chunks: usize,
}

impl Verdict {
    const SHORT: Self = Self { short: true, chunks: COPIES_PER_COUNT };

    fn for_count(mappings: usize, limit: usize) -> Self {
        // An eighth is kept for parking and for the rest of the process. Only half of the other
        // free mappings are handed out at once, as the program may be taking some too.
        let room = (limit - limit / 8).saturating_sub(mappings);
        if room <= limit / 32 {
            return Self::SHORT;
        }
        Self { short: false, chunks: (room / 2).div_ceil(MAPPINGS_PER_MOVE) }
    }
}

impl Allowance {
    /// Says whether one chunk may be mapped by moving its frame.
    pub(super) fn take(&self) -> bool {
        self.take_with(|| {
            // Without `/proc` the only sign of a shortage is a move that fails.
            let counted = machine::mappings().zip(machine::max_map_count());
            let (mappings, limit) = counted.unwrap_or((0, machine::USUAL_MAX_MAP_COUNT));
            let verdict = Verdict::for_count(mappings, limit);
            if !verdict.short {
                spare::fill();
            }
            verdict
        })
    }

    fn take_with(&self, count: impl FnOnce() -> Verdict) -> bool {
        let mut verdict = self.0.lock();
        if verdict.chunks == 0 {
            verdict.chunks = MOVES_DURING_COUNT;
            drop(verdict);
            let counted = count();
            verdict = self.0.lock();
            *verdict = counted;
        }
        verdict.chunks -= 1;
        !verdict.short
    }

    /// Notes that the kernel refused a move for want of a mapping.
    pub(super) fn exhaust(&self) {
        *self.0.lock() = Verdict::SHORT;
    }
}

/// The segments in which an engine's pools park frames.
#[derive(Debug, Default)]
pub(super) struct Homes(Mutex<Segments>);

#[derive(Debug, Default)]
struct Segments {
    /// Each segment's index in `parks`. A new segment replaces those that were at its addresses.
    indices: RangeMap<Chunk, usize>,
    /// How many frames have been parked in each since it was last merged.
    parks: Vec<usize>,
}

impl Homes {
    pub(super) fn add(&self, segment: Span) {
        let segments = &mut *self.0.lock();
        segments.indices.insert(segment.range(), segments.parks.len());
        segments.parks.push(0);
    }

    /// Notes that a frame has arrived at `home`, and merges that segment's mappings now and then.
    pub(super) fn note_arrival(&self, home: Chunk) {
        let mut segments = self.0.lock();
        let Some((range, &index)) = segments.indices.get_key_value(&home) else { return };
        let segment = Span::from(range.clone());
        segments.parks[index] = (segments.parks[index] + 1) % PARKS_PER_MERGE;
        if segments.parks[index] == 0 {
            drop(segments);
            memory::merge_mappings(segment);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = machine::USUAL_MAX_MAP_COUNT;

    #[test]
    fn moves_stop_short_of_the_limit_after_few_counts_and_resume_when_there_is_room() {
        let (allowance, mut mappings, mut counts) = (Allowance::default(), 100, 0);
        let mut take = |mappings| {
            allowance.take_with(|| {
                counts += 1;
                Verdict::for_count(mappings, LIMIT)
            })
        };
        while take(mappings) {
            mappings += MAPPINGS_PER_MOVE;
        }
        assert!((LIMIT * 3 / 4..LIMIT * 7 / 8).contains(&mappings), "{mappings}");
        assert_eq!((1..).find(|_| take(100)), Some(COPIES_PER_COUNT));
        assert!(counts < 10, "{counts}");
    }
}
