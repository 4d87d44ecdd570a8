//! The thrash guard: it notices when migrating to a full device has stopped paying.
//!
//! Random touches over more data than fits would move 2 MiB each way for every few bytes used.
//! There are two signs of that: scattered misses that mostly return to evicted chunks, and one
//! chunk that returns again and again within a run. On either, the device reaches chunks in place
//! for a while, and then tries migrating again.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use crate::{Chunk, Span};

/// The score at which the guard closes. A scattered return adds two, any other miss takes one off.
const TRIGGER: u32 = 32;
/// Returns of one chunk, within one run, at which the guard closes.
const RETURNS: u32 = 4;
/// How long it stays closed.
const PAUSE: Duration = Duration::from_millis(500);
/// Windows remembered, to tell a scan from scattered misses even without read-ahead.
const RECENT: usize = 4;

#[derive(Debug, Default)]
pub(crate) struct ThrashGuard {
    score: u32,
    returns: HashMap<Chunk, u32>,
    recent: VecDeque<Span>,
    closed_until: Option<Instant>,
}

impl ThrashGuard {
    /// Hears of a miss on a full pool, and says whether to answer it in place.
    #[must_use]
    pub(crate) fn miss(
        &mut self,
        chunk: Chunk,
        window: Span,
        returning: bool,
        now: Instant,
    ) -> bool {
        if self.closed_until.is_some_and(|until| now < until) {
            return true;
        }
        let adjoins = |last: &Span| last.end() == chunk || last.start() == chunk.after(1);
        let scanning = window.len() > 1 || self.recent.iter().any(adjoins);
        self.recent.truncate(RECENT - 1);
        self.recent.push_front(window);

        self.score = if returning && !scanning {
            self.score + 2
        } else {
            self.score.saturating_sub(window.len() as u32)
        };
        let returns =
            returning.then(|| *self.returns.entry(chunk).and_modify(|n| *n += 1).or_insert(1));
        let thrashing = self.score >= TRIGGER || returns >= Some(RETURNS);
        if thrashing {
            *self = Self { closed_until: Some(now + PAUSE), ..Self::default() };
        }
        thrashing
    }

    /// A new run begins, in which it is natural for every chunk to return once more.
    pub(crate) fn next_run(&mut self) {
        self.returns.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn returns(guard: &mut ThrashGuard, index: usize, now: Instant) -> bool {
        let chunk = Chunk::containing(0).after(index);
        guard.miss(chunk, chunk.into(), true, now)
    }

    #[test]
    fn scattered_returns_close_the_guard_for_a_while() {
        let (mut guard, now) = (ThrashGuard::default(), Instant::now());
        assert_eq!((0..100).position(|i| returns(&mut guard, i * 7, now)), Some(15));
        assert!(returns(&mut guard, 1, now + PAUSE / 2));
        assert!(!returns(&mut guard, 1, now + PAUSE));
    }

    #[test]
    fn sweeps_leave_it_open_unless_one_run_repeats_them() {
        let (mut guard, now) = (ThrashGuard::default(), Instant::now());
        for _ in 0..50 {
            guard.next_run();
            assert!(!(0..40).any(|i| returns(&mut guard, i, now)));
        }
        assert!((0..160).any(|i| returns(&mut guard, i % 40, now)));
    }
}
