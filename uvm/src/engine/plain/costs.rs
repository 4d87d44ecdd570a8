//! What each kind of launch costs when its data is on the host.
//!
//! A kind's *factor* is its time over the time that the link needs for that data. It is about 1 for
//! a kernel that reads its data once, far more for a matrix product, and far less for a lookup.

use std::thread;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::forecast::Kind;
use crate::cuda::{Context, Marker, sys as cu};

/// The least of this many samples counts, because a kernel's first launch may include loading it.
const SAMPLES: u32 = 2;
/// How long to wait for a sample. The kernel may itself be waiting for this thread.
const PATIENCE: Duration = Duration::from_secs(1);
/// A program whose grids keep changing must not fill the host's memory with kinds.
const MOST_KINDS: usize = 1 << 14;

/// The marker ahead of a launch that is being timed.
#[derive(Debug)]
pub struct Stopwatch {
    start: Marker,
    bytes: usize,
}

/// A timed launch that may not have ended.
#[derive(Debug)]
pub(super) struct Running(Stopwatch, Marker);

/// The bytes that a launch reached on the host, and its time if that is known.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample(pub(super) usize, pub(super) Option<Duration>);

impl Stopwatch {
    /// # Safety
    ///
    /// As [`Marker::timed`].
    pub(super) unsafe fn start(
        context: &'static Context,
        stream: cu::CUstream,
        bytes: usize,
    ) -> Option<Self> {
        // SAFETY: passed on to the caller.
        unsafe { Marker::timed(context, stream) }.ok().map(|start| Self { start, bytes })
    }

    /// # Safety
    ///
    /// As [`Marker::timed`].
    pub(super) unsafe fn stop(
        self,
        context: &'static Context,
        stream: cu::CUstream,
    ) -> Option<Running> {
        // SAFETY: passed on to the caller.
        unsafe { Marker::timed(context, stream) }.ok().map(|end| Running(self, end))
    }
}

impl Running {
    pub(super) fn wait(self) -> Sample {
        let (Self(Stopwatch { start, bytes }, end), began) = (self, Instant::now());
        while end.poll("a timed launch").is_none() && began.elapsed() < PATIENCE {
            thread::yield_now();
        }
        Sample(bytes, end.since(&start).ok())
    }
}

#[derive(Debug, Default)]
struct Cost {
    /// The bytes of the first sample.
    bytes: usize,
    samples: u32,
    factor: Option<f32>,
    running: Option<Running>,
}

impl Cost {
    /// A sample with little data on the host mostly measures the rest of the kernel.
    fn is_too_small_for(&self, bytes: usize) -> bool {
        bytes / 2 > self.bytes
    }
}

#[derive(Debug)]
pub(super) struct Costs {
    /// In bytes a second.
    link_speed: f32,
    kinds: FxHashMap<Kind, Cost>,
}

impl Costs {
    pub(super) fn new(link_speed: f32) -> Self {
        Self { link_speed, kinds: FxHashMap::default() }
    }

    /// A kind that has not been timed is taken to read its data once.
    pub(super) fn factor(&self, kind: Kind) -> f32 {
        let known = self.kinds.get(&kind).filter(|cost| cost.samples >= SAMPLES);
        known.and_then(|cost| cost.factor).unwrap_or(1.0)
    }

    /// How long a launch of `kind` spends on `bytes` that are on the host.
    pub(super) fn estimate(&self, kind: Kind, bytes: usize) -> Duration {
        self.link_time(bytes).mul_f32(self.factor(kind))
    }

    pub(super) fn link_time(&self, bytes: usize) -> Duration {
        Duration::from_secs_f32(bytes as f32 / self.link_speed)
    }

    /// Whether a launch of `kind` with `bytes` on the host should stay as it is, and be timed.
    pub(super) fn wants_sample(&self, kind: Kind, bytes: usize) -> bool {
        let known = self.kinds.get(&kind);
        known.is_none_or(|cost| cost.samples < SAMPLES || cost.is_too_small_for(bytes))
    }

    pub(super) fn keep_running(&mut self, kind: Kind, running: Running) {
        if self.kinds.len() >= MOST_KINDS {
            self.kinds.clear();
        }
        self.kinds.entry(kind).or_default().running = Some(running);
    }

    pub(super) fn take_running(&mut self, kind: Kind) -> Option<Running> {
        self.kinds.get_mut(&kind)?.running.take()
    }

    pub(super) fn add(&mut self, kind: Kind, Sample(bytes, took): Sample) {
        let cost = self.kinds.entry(kind).or_default();
        if cost.is_too_small_for(bytes) {
            *cost = Cost { bytes, ..Cost::default() };
        }
        let factor = took.map(|took| took.as_secs_f32() * self.link_speed / bytes as f32);
        cost.factor = cost.factor.into_iter().chain(factor).reduce(f32::min);
        cost.samples += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_factor_is_the_least_of_two_samples_of_about_the_largest_size() {
        let (mut costs, kind) = (Costs::new(1000.0), Kind::new(1, [1; 6], 0));
        let sample = |bytes, seconds| Sample(bytes, Some(Duration::from_secs(seconds)));
        costs.add(kind, sample(100, 50));
        assert_eq!((costs.factor(kind), costs.wants_sample(kind, 100)), (1.0, true));
        costs.add(kind, sample(100, 2));
        assert_eq!((costs.factor(kind), costs.wants_sample(kind, 150)), (20.0, false));

        assert!(costs.wants_sample(kind, 1000));
        (0..2).for_each(|_| costs.add(kind, sample(1000, 3)));
        assert_eq!((costs.factor(kind), costs.estimate(kind, 2000).as_secs()), (3.0, 6));
    }
}
