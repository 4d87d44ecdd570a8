//! Making sure that every touch finishes (invariant 2).
//!
//! Mapping a chunk and waking its thread is not enough: an eviction, a prefetch or a launch can
//! take the chunk away before the thread has run, and one instruction may need four chunks at once.
//! The sign is a thread that faults on a chunk it was given a moment ago. Such a thread is no
//! longer made to compete for a device's frames, and if it keeps losing, prefetches, launches and
//! loans pause for it. A pause changes when things move, never what moves.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use super::Locked;
use crate::pages::Fault;
use crate::{Chunk, Span, ThreadId};

/// The most chunks that one instruction can need.
const CHUNKS_PER_TOUCH: usize = 4;
/// Every so many repeated faults earn a thread a pause.
const REPEATS_PER_PAUSE: u32 = 4;
const PAUSE: Duration = Duration::from_millis(1);
/// Threads end unannounced, so all are forgotten when this many are remembered.
const MAX_THREADS: usize = 4096;
const MAX_WAKES: usize = 64;
/// Far more than the fault service has threads.
const MAX_LATE_MESSAGES: u32 = 256;

#[derive(Debug, Default)]
struct History {
    epoch: u64,
    chunks: VecDeque<Chunk>,
    repeats: u32,
    /// Faults in a row for which nothing could be done.
    futile: u32,
}

#[derive(Debug, Default)]
pub(super) struct Progress {
    threads: HashMap<ThreadId, History>,
    wakes: VecDeque<(Span, Instant)>,
    paused_until: Option<Instant>,
}

impl Progress {
    /// Notes `fault`, and says whether its thread faulted on that chunk lately, in the same epoch.
    pub(super) fn is_repeat(&mut self, fault: &Fault, epoch: u64) -> bool {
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

    /// Notes that nothing could be done for a fault of `thread`, and says whether that has now
    /// happened more often in a row than late messages could explain.
    pub(super) fn is_stuck(&mut self, thread: ThreadId) -> bool {
        self.threads.get_mut(&thread).is_some_and(|history| {
            history.futile = history.futile.saturating_add(1);
            history.futile > MAX_LATE_MESSAGES
        })
    }

    /// Notes that a chunk is being brought for `thread`.
    pub(super) fn serving(&mut self, thread: ThreadId) {
        self.threads.entry(thread).and_modify(|history| history.futile = 0);
    }

    /// `thread` has evidently got past its faults.
    pub(super) fn advanced(&mut self, thread: ThreadId) {
        self.threads.remove(&thread);
    }

    /// Notes that `thread`, and all the others that wait in `span`, are about to be woken.
    pub(super) fn waking(&mut self, thread: ThreadId, span: Span) {
        self.wakes.truncate(MAX_WAKES - 1);
        self.wakes.push_front((span, Instant::now()));
        let repeats = self.threads.get(&thread).map_or(0, |history| history.repeats);
        if repeats > 0 && repeats.is_multiple_of(REPEATS_PER_PAUSE) {
            self.pause();
        }
    }

    /// Whether the thread was woken after `fault` arrived. It will fault again if it needs to.
    pub(super) fn was_woken(&self, fault: &Fault) -> bool {
        let mut since = self.wakes.iter().take_while(|(_, time)| *time > fault.received);
        since.any(|(span, _)| span.contains(fault.chunk()))
    }

    pub(super) fn is_paused(&self) -> bool {
        self.paused_until.is_some_and(|until| until > Instant::now())
    }

    pub(super) fn pause(&mut self) {
        self.paused_until = Some(Instant::now() + PAUSE);
    }
}

impl Locked<'_> {
    /// Waits, unlocked, for the end of a pause that has begun.
    pub(super) fn observe_pause(&mut self) {
        let left = |until: Instant| until.checked_duration_since(Instant::now());
        match self.progress.paused_until.and_then(left) {
            Some(left) => self.unlocked(|| std::thread::sleep(left)),
            None => self.progress.paused_until = None,
        }
    }
}
