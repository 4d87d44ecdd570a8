//! Making sure that every touch finishes (invariant 2).
//!
//! Mapping a chunk and waking its thread is not enough: an eviction, a prefetch or a launch can
//! take the chunk away before the thread has run, and one instruction may need four chunks at once.
//! The sign of that is a thread that keeps faulting on chunks which it was given a moment ago. It
//! then no longer has to compete for a device's frames. If it keeps losing, it gets a *head start*:
//! prefetches, launches and loans wait briefly. That changes when things move, never what moves.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use crate::pages::Fault;
use crate::{Chunk, Span, ThreadId};

/// The most chunks that one instruction can need.
const CHUNKS_PER_TOUCH: usize = 4;
const LOSING_REPEATS: u32 = 3;
/// A thread earns a head start each time that it has repeated this many faults.
const REPEATS_PER_HEAD_START: u32 = 4;
const HEAD_START: Duration = Duration::from_millis(1);
/// Threads end unannounced, so all are forgotten when this many are remembered.
const MAX_THREADS: usize = 4096;
const MAX_WAKES: usize = 64;
/// More messages than can be on their way for one thread.
const MAX_LATE_MESSAGES: u32 = 256;
/// More than it takes to wake a thread, and then for it to touch one word of a chunk.
const WAKING: Duration = Duration::from_micros(300);
const GLANCE: Duration = Duration::from_micros(20);

#[derive(Debug, Default)]
struct History {
    epoch: u64,
    chunks: VecDeque<Chunk>,
    repeats: u32,
    /// The number of faults in a row for which nothing could be done.
    futile: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Progress {
    threads: HashMap<ThreadId, History>,
    wakes: VecDeque<(Span, Instant)>,
    head_start_ends: Option<Instant>,
}

impl Progress {
    /// Notes `fault`, and says whether its thread faulted on that chunk lately, in the same epoch.
    pub(crate) fn is_repeat(&mut self, fault: &Fault, epoch: u64) -> bool {
        if self.threads.len() >= MAX_THREADS {
            self.threads.clear();
        }
        let history = self.threads.entry(fault.thread).or_default();
        if history.epoch != epoch {
            *history = History { epoch, ..History::default() };
        }
        let repeat = history.chunks.contains(&fault.chunk());
        history.repeats = if repeat { history.repeats.wrapping_add(1) } else { 0 };
        if !repeat {
            history.futile = 0;
            history.chunks.truncate(CHUNKS_PER_TOUCH - 1);
            history.chunks.push_front(fault.chunk());
        }
        repeat
    }

    /// Whether `thread` has repeated more faults in a row than a short loop would.
    pub(crate) fn is_losing(&self, thread: ThreadId) -> bool {
        self.threads.get(&thread).is_some_and(|history| history.repeats >= LOSING_REPEATS)
    }

    /// Notes that nothing could be done for a fault of `thread`, and says whether that has now
    /// happened more often in a row than late messages could explain.
    pub(crate) fn is_stuck(&mut self, thread: ThreadId) -> bool {
        self.threads.get_mut(&thread).is_some_and(|history| {
            history.futile = history.futile.saturating_add(1);
            history.futile > MAX_LATE_MESSAGES
        })
    }

    /// Notes that a chunk is being brought for `thread`.
    pub(crate) fn serving(&mut self, thread: ThreadId) {
        self.threads.entry(thread).and_modify(|history| history.futile = 0);
    }

    /// Notes that `thread` has got past its faults, since it is making calls.
    pub(crate) fn advanced(&mut self, thread: ThreadId) {
        self.threads.remove(&thread);
    }

    /// Notes that `thread`, and all the others that wait in `span`, are about to be woken.
    pub(crate) fn waking(&mut self, thread: ThreadId, span: Span, now: Instant) {
        self.wakes.truncate(MAX_WAKES - 1);
        self.wakes.push_front((span, now));
        let repeats = self.threads.get(&thread).map_or(0, |history| history.repeats);
        if repeats > 0 && repeats.is_multiple_of(REPEATS_PER_HEAD_START) {
            self.give_head_start(now);
        }
    }

    /// Whether the thread was woken after `fault` arrived. It will fault again if it needs to.
    pub(crate) fn was_woken(&self, fault: &Fault) -> bool {
        let mut since = self.wakes.iter().take_while(|(_, time)| *time > fault.received);
        since.any(|(span, _)| span.contains(fault.chunk()))
    }

    /// Whether, before `fault`, the program really worked on what it was given next to `window`.
    pub(crate) fn dwelt_beside(&self, window: Span, fault: &Fault) -> bool {
        let adjoins = |span: Span| span.end() == window.start() || span.start() == window.end();
        let latest = self.wakes.iter().find(|&&(span, _)| adjoins(span));
        latest.is_some_and(|&(span, woken)| {
            fault.received > woken + WAKING + GLANCE * span.len() as u32
        })
    }

    pub(crate) fn give_head_start(&mut self, now: Instant) {
        self.head_start_ends = Some(now + HEAD_START);
    }

    /// What is left of a head start, if one is under way.
    pub(crate) fn head_start(&self, now: Instant) -> Option<Duration> {
        self.head_start_ends?.checked_duration_since(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Access;
    use crate::engine::rig::{chunk, fault};

    #[test]
    fn only_a_thread_that_keeps_faulting_on_the_same_few_chunks_earns_a_head_start() {
        for (chunks, earned) in [(CHUNKS_PER_TOUCH, true), (CHUNKS_PER_TOUCH + 1, false)] {
            let (mut progress, now) = (Progress::default(), Instant::now());
            for fault in (0..20).map(|index| fault(1, chunk(index % chunks), Access::Read)) {
                progress.is_repeat(&fault, 0);
                progress.waking(fault.thread, fault.chunk().into(), now);
            }
            assert_eq!(progress.head_start(now).is_some(), earned);
            assert_eq!(progress.head_start(now + 2 * HEAD_START), None);
        }
    }

    #[test]
    fn a_scan_dwells_if_it_takes_longer_than_a_glance_at_each_chunk() {
        let (mut progress, mut fault) = (Progress::default(), fault(1, chunk(40), Access::Read));
        let [below, given, above, apart] = [0, 32, 64, 97].map(|it| Span::new(chunk(it), 32));
        progress.waking(fault.thread, given, fault.received);
        fault.received += WAKING + 32 * GLANCE;
        assert!(!progress.dwelt_beside(above, &fault));
        fault.received += GLANCE;
        let dwelt = [below, above, apart].map(|window| progress.dwelt_beside(window, &fault));
        assert_eq!(dwelt, [true, true, false]);
    }

    #[test]
    fn a_message_from_before_a_wake_up_of_its_chunk_is_late() {
        let (mut progress, fault) = (Progress::default(), fault(1, chunk(0), Access::Read));
        progress.waking(fault.thread, chunk(0).into(), fault.received);
        progress.waking(fault.thread, chunk(1).into(), fault.received + HEAD_START);
        assert!(!progress.was_woken(&fault));
        progress.waking(fault.thread, chunk(0).into(), fault.received + HEAD_START);
        assert!(progress.was_woken(&fault));
    }
}
