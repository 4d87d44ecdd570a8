//! The thrash guard of a GPU: it notices when kernels and the host take turns with a few chunks.
//!
//! A flag or a residual that both sides use drags 2 MiB across the link, each way, for every launch.
//! After a few such trips the guard has the GPU reach the chunk in place. That can be slower still,
//! if the kernel reuses the chunk or its neighbours. So the guard watches how long the launches
//! take, and if they have become slower it lets go, and needs many more trips the next time.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Chunk, Span};

/// A launch that fetches more chunks than this is moving data, not taking turns.
pub(crate) const FEW: usize = 4;
/// The number of trips after which a chunk is first guarded, and its growth after each mistake.
const TRIPS: u64 = 4;
const BACK_OFF: u64 = 16;
/// Trips that are more loans apart than this do not add up.
const APART: u64 = 8;
/// A chunk is guarded for this many launches, in case the host has stopped using it.
const TERM: u64 = 4096;
/// About the time that the host's side of a trip takes, which launches do not show.
const RETURN_TRIP: Duration = Duration::from_micros(100);
/// The most chunks that are watched at once.
const WATCHED: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct TurnGuard(BTreeMap<Chunk, Watch>);

#[derive(Debug)]
struct Watch {
    trips: u64,
    needed: u64,
    /// When a launch last fetched or, while it is guarded, used the chunk. Time is counted in loans.
    last: u64,
    /// The longest launch since the trips began, leaving out the first.
    slowest: Duration,
    /// The number of launches that have used it since it was guarded.
    guarded: Option<u64>,
    /// One bit for each of the last eight of those, set if it was slower than before.
    slow: u8,
}

impl TurnGuard {
    /// The chunks of `span` that should be reached in place.
    pub(crate) fn guarded(&self, span: Span) -> impl Iterator<Item = Chunk> {
        self.0
            .range(span.range())
            .filter(|(_, watch)| watch.guarded.is_some())
            .map(|(&chunk, _)| chunk)
    }

    /// Hears that a launch at time `now` takes `chunk` from the host, which was not evicted there.
    pub(crate) fn fetching(&mut self, chunk: Chunk, now: u64) {
        if self.0.len() == WATCHED && !self.0.contains_key(&chunk) {
            let oldest = self.0.iter().min_by_key(|(_, watch)| watch.last).map(|(&chunk, _)| chunk);
            oldest.map(|oldest| self.0.remove(&oldest));
        }
        let watch = self.0.entry(chunk).or_insert(Watch::new(TRIPS));
        if now - watch.last > APART {
            *watch = Watch::new(watch.needed);
        }
        (watch.trips, watch.last) = (watch.trips + 1, now);
    }

    /// Hears that a launch which named `span` has ended at time `now`, and `took` this long.
    pub(crate) fn ended(&mut self, span: Span, took: Duration, now: u64) {
        for watch in self.0.range_mut(span.range()).map(|(_, watch)| watch) {
            let Some(launches) = watch.guarded else {
                watch.slowest =
                    watch.slowest.max(if watch.trips > 1 { took } else { Duration::ZERO });
                watch.guarded = (watch.trips >= watch.needed).then_some(0);
                continue;
            };
            let slow = took > watch.slowest + watch.slowest / 4 + RETURN_TRIP;
            (watch.guarded, watch.slow, watch.last) =
                (Some(launches + 1), watch.slow << 1 | u8::from(slow), now);
            if launches >= 8 && watch.slow.count_ones() >= 4 {
                *watch = Watch { last: now, ..Watch::new(watch.needed.saturating_mul(BACK_OFF)) };
            } else if launches >= TERM {
                *watch = Watch { last: now, ..Watch::new(watch.needed) };
            }
        }
    }

    /// Forgets `span`, which the program has prefetched or freed.
    pub(crate) fn forget(&mut self, span: Span) {
        self.0.retain(|&chunk, _| !span.contains(chunk));
    }
}

impl Watch {
    fn new(needed: u64) -> Self {
        Self { trips: 0, needed, last: 0, slowest: Duration::ZERO, guarded: None, slow: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 launches reach the chunk in place, if the host takes it after every
    /// `period`th. A launch takes 200 µs with the chunk resident, and `in_place` µs otherwise.
    fn guarded_launches(period: u64, in_place: impl Fn(u64) -> u64) -> usize {
        let (mut guard, chunk) = (TurnGuard::default(), Chunk::containing(1 << 40));
        let launch = |now: &u64| {
            let guarded = guard.guarded(chunk.into()).next().is_some();
            if !guarded && now.is_multiple_of(period) {
                guard.fetching(chunk, *now);
            }
            guard.ended(
                chunk.into(),
                Duration::from_micros(if guarded { in_place(*now) } else { 200 }),
                *now,
            );
            guarded
        };
        (0..1000).filter(launch).count()
    }

    #[test]
    fn turns_are_guarded_and_rare_visits_are_not() {
        assert_eq!(guarded_launches(1, |_| 20), 996);
        assert_eq!(guarded_launches(APART + 1, |_| 20), 0);
    }

    #[test]
    fn it_lets_go_of_a_chunk_that_is_slower_in_place_but_not_for_one_slow_launch() {
        assert_eq!(guarded_launches(1, |_| 5000), 18);
        assert_eq!(guarded_launches(1, |now| if now % 5 == 0 { 5000 } else { 20 }), 996);
    }
}
