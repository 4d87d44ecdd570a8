//! What each kind of launch costs when its data is on the host.
//!
//! An operand's *factor* is the launch's time over the time that the link needs for that operand. It
//! is about 1 for data that is read or written once, far more for the inputs of a matrix product,
//! and far less for a table in which a few things are looked up.

use std::thread;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::launch::{Kind, Operand};
use crate::cuda::{Context, Marker, sys as cu};

/// A kernel's first launch may include loading it, so one sample is not enough.
const SAMPLES: usize = 2;
/// Costs change with the data, so a kind is timed again after this many launches on the host.
const BETWEEN_SAMPLES: u32 = 8;
/// A factor below this means that the launch used only part of the operand.
const WHOLE: f32 = 0.9;
/// How long to wait for a sample. The kernel may itself be waiting for this thread.
const PATIENCE: Duration = Duration::from_secs(1);
/// A program whose grids keep changing must not fill the host's memory with kinds.
const MOST_KINDS: usize = 1 << 14;

/// The bytes that each of a launch's operands has on the host.
#[derive(Clone, Debug)]
pub(super) struct Absent(Vec<(Operand, usize)>);

impl Absent {
    /// Adds up `parts`, in which those of one operand are neighbours.
    pub(super) fn of(parts: impl IntoIterator<Item = (Operand, usize)>) -> Self {
        let mut totals = Vec::new();
        for (operand, bytes) in parts {
            match totals.last_mut() {
                Some((last, total)) if *last == operand => *total += bytes,
                _ => totals.push((operand, bytes)),
            }
        }
        Self(totals)
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.iter().map(|&(_, bytes)| bytes).sum()
    }

    /// The operands that a launch's time says something about.
    fn largest(&self) -> impl Iterator<Item = (Operand, usize)> {
        let most = self.0.iter().map(|&(_, bytes)| bytes).max().unwrap_or(0);
        self.0.iter().copied().filter(move |&(_, bytes)| bytes > most / 2)
    }
}

/// The marker ahead of a launch that is being timed.
#[derive(Debug)]
pub struct Stopwatch {
    start: Marker,
    absent: Absent,
}

/// A timed launch that may not have ended.
#[derive(Debug)]
pub(super) struct Running(Stopwatch, Marker);

/// What a launch reached on the host, and its time if that is known.
#[derive(Debug)]
pub(super) struct Sample(pub(super) Absent, pub(super) Option<Duration>);

impl Stopwatch {
    /// # Safety
    ///
    /// As [`Marker::timed`].
    pub(super) unsafe fn start(
        context: &'static Context,
        stream: cu::CUstream,
        absent: Absent,
    ) -> Option<Self> {
        // SAFETY: passed on to the caller.
        unsafe { Marker::timed(context, stream) }.ok().map(|start| Self { start, absent })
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
    fn has_ended(&self) -> bool {
        self.1.poll("a timed launch").is_some()
    }

    pub(super) fn wait(self) -> Sample {
        let began = Instant::now();
        while !self.has_ended() && began.elapsed() < PATIENCE {
            thread::yield_now();
        }
        let Self(Stopwatch { start, absent }, end) = self;
        Sample(absent, end.since(&start).ok())
    }
}

/// The latest two samples of one operand. The lesser counts, because a launch can be delayed.
#[derive(Debug, Default)]
struct Estimate {
    /// About the most that the operand has had on the host.
    bytes: usize,
    /// A factor is none if the launch could not be timed.
    latest: Vec<Option<f32>>,
}

impl Estimate {
    /// A sample with little data on the host mostly measures the rest of the kernel.
    fn is_too_small_for(&self, bytes: usize) -> bool {
        bytes / 2 > self.bytes
    }

    fn is_settled(&self) -> bool {
        self.latest.len() == SAMPLES
    }

    fn factor(&self) -> Option<f32> {
        self.latest.iter().flatten().copied().reduce(f32::min).filter(|_| self.is_settled())
    }

    fn add(&mut self, bytes: usize, factor: Option<f32>) {
        if self.is_too_small_for(bytes) {
            *self = Self { bytes, latest: Vec::new() };
        }
        if bytes >= self.bytes / 2 || !self.is_settled() {
            self.latest.insert(0, factor);
            self.latest.truncate(SAMPLES);
        }
    }
}

#[derive(Debug, Default)]
struct Cost {
    operands: FxHashMap<Operand, Estimate>,
    /// The least and the largest of their factors.
    extremes: Option<(f32, f32)>,
    running: Option<Running>,
    /// The launches that have reached the host since one was timed.
    untimed: u32,
    /// True if the last sample gave no time. Another could stall the program again.
    is_elusive: bool,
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

    /// An operand that has not been timed is taken to be like the worst of the kind's others, or
    /// else to be read once. If the kind seems sparse it is taken to be free, because only what is on
    /// the host is ever timed.
    ///
    /// The part that a launch uses of an operand differs from launch to launch, so all that are used
    /// in part count alike, and memory does not move because of chance.
    pub(super) fn factor(&self, kind: Kind, operand: Operand) -> f32 {
        let Some(Cost { operands, extremes: Some((least, worst)), .. }) = self.kinds.get(&kind)
        else {
            return if kind.seems_sparse { 0.0 } else { 1.0 };
        };
        let factor = operands.get(&operand).and_then(Estimate::factor).unwrap_or(*worst);
        if factor < WHOLE { *least } else { factor }
    }

    /// How long a launch of `kind` spends on what is `absent`.
    pub(super) fn estimate(&self, kind: Kind, absent: &Absent) -> Duration {
        let time = |&(operand, bytes)| self.link_time(bytes).mul_f32(self.factor(kind, operand));
        absent.0.iter().map(time).sum()
    }

    pub(super) fn link_time(&self, bytes: usize) -> Duration {
        Duration::from_secs_f32(bytes as f32 / self.link_speed)
    }

    /// Whether a launch of `kind` should leave what is `absent` on the host, to be timed.
    pub(super) fn is_unknown(&self, kind: Kind, absent: &Absent) -> bool {
        absent.largest().any(|(operand, bytes)| {
            let known = self.kinds.get(&kind).and_then(|cost| cost.operands.get(&operand));
            known.is_none_or(|it| !it.is_settled() || it.is_too_small_for(bytes))
        })
    }

    /// Hears of a launch that reaches the host, and says whether to time it.
    pub(super) fn should_time(&mut self, kind: Kind, absent: &Absent) -> bool {
        let is_unknown = self.is_unknown(kind, absent);
        let cost = self.cost(kind);
        let is_due = is_unknown || cost.untimed >= BETWEEN_SAMPLES && !cost.is_elusive;
        cost.untimed = if is_due { 0 } else { cost.untimed.saturating_add(1) };
        is_due
    }

    pub(super) fn keep_running(&mut self, kind: Kind, running: Running) {
        self.cost(kind).running = Some(running);
    }

    /// The timed launch of `kind`, if it has ended or the next sample is due. So what is learnt does
    /// not depend on how far the program is ahead of its GPU.
    pub(super) fn take_running(&mut self, kind: Kind, absent: &Absent) -> Option<Running> {
        self.kinds.get(&kind)?.running.as_ref()?;
        let is_unknown = self.is_unknown(kind, absent);
        let cost = self.cost(kind);
        let is_due = is_unknown || cost.untimed >= BETWEEN_SAMPLES;
        cost.running.take_if(|running| is_due || running.has_ended())
    }

    pub(super) fn add(&mut self, kind: Kind, Sample(absent, took): Sample) {
        let factor = took.map(|took| took.div_duration_f32(self.link_time(absent.bytes())));
        let cost = self.cost(kind);
        cost.is_elusive = took.is_none();
        for (operand, bytes) in absent.largest() {
            cost.operands.entry(operand).or_default().add(bytes, factor);
        }
        let factors = || cost.operands.values().filter_map(Estimate::factor);
        cost.extremes = factors().reduce(f32::min).zip(factors().reduce(f32::max));
    }

    fn cost(&mut self, kind: Kind) -> &mut Cost {
        if self.kinds.len() > MOST_KINDS {
            self.kinds.clear();
        }
        self.kinds.entry(kind).or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WEIGHTS: Operand = Operand(0);
    const OUTPUT: Operand = Operand(1);

    fn only(operand: Operand, bytes: usize) -> Absent {
        Absent::of([(operand, bytes)])
    }

    fn sample(operand: Operand, bytes: usize, seconds: u64) -> Sample {
        Sample(only(operand, bytes), Some(Duration::from_secs(seconds)))
    }

    fn costs() -> (Costs, Kind) {
        (Costs::new(1024.0), Kind::new(1, [1; 6], 0))
    }

    #[test]
    fn a_factor_is_the_least_of_two_samples_of_about_the_largest_size() {
        let (mut costs, kind) = costs();
        costs.add(kind, sample(WEIGHTS, 128, 50));
        assert!(costs.factor(kind, WEIGHTS) == 1.0 && costs.is_unknown(kind, &only(WEIGHTS, 128)));
        costs.add(kind, sample(WEIGHTS, 128, 2));
        assert_eq!(costs.factor(kind, WEIGHTS), 16.0);
        assert!(!costs.is_unknown(kind, &only(WEIGHTS, 200)));

        assert!(costs.is_unknown(kind, &only(WEIGHTS, 1024)));
        (0..2).for_each(|_| costs.add(kind, sample(WEIGHTS, 1024, 3)));
        (0..2).for_each(|_| costs.add(kind, sample(WEIGHTS, 128, 2)));
        assert_eq!(costs.estimate(kind, &only(WEIGHTS, 2048)).as_secs(), 6);
    }

    #[test]
    fn a_large_table_seems_free_to_a_small_launch_until_that_has_been_timed() {
        let (mut costs, table) = (Costs::new(1024.0), 256 * crate::MIB);
        let [small, wide] = [2, 132].map(|blocks| Kind::new(1, [blocks, 1, 1, 32, 1, 1], table));
        assert_eq!([small, wide].map(|kind| costs.factor(kind, WEIGHTS)), [0.0, 1.0]);
        (0..2).for_each(|_| costs.add(small, sample(WEIGHTS, 1024, 5)));
        assert_eq!(costs.factor(small, WEIGHTS), 5.0);
    }

    #[test]
    fn operands_that_are_used_in_part_all_count_alike() {
        let (mut costs, kind) = costs();
        for (operand, bytes) in [(WEIGHTS, 2048), (OUTPUT, 4096)] {
            (0..2).for_each(|_| costs.add(kind, sample(operand, bytes, 1)));
        }
        assert_eq!([WEIGHTS, OUTPUT].map(|operand| costs.factor(kind, operand)), [0.25; 2]);
    }

    #[test]
    fn a_launch_that_could_not_be_timed_is_left_alone() {
        let ((mut costs, kind), absent) = (costs(), only(WEIGHTS, 1024));
        (0..2).for_each(|_| costs.add(kind, Sample(absent.clone(), None)));
        assert!((0..100).all(|_| !costs.should_time(kind, &absent)));
    }

    #[test]
    fn an_operand_that_has_shrunk_since_its_first_sample_still_becomes_known() {
        let (mut costs, kind) = costs();
        [1024, 128].into_iter().for_each(|bytes| costs.add(kind, sample(WEIGHTS, bytes, 1)));
        assert!(!costs.is_unknown(kind, &only(WEIGHTS, 128)));
    }

    #[test]
    fn an_operand_that_is_written_once_does_not_hide_one_that_is_reused() {
        let (mut costs, kind) = costs();
        (0..2).for_each(|_| costs.add(kind, sample(OUTPUT, 1024, 1)));
        assert!(costs.is_unknown(kind, &only(WEIGHTS, 1024)));
        (0..2).for_each(|_| costs.add(kind, sample(WEIGHTS, 1024, 32)));
        let factors = [OUTPUT, WEIGHTS, Operand(2)].map(|operand| costs.factor(kind, operand));
        assert_eq!(factors, [1.0, 32.0, 32.0]);
    }

    #[test]
    fn a_launch_that_stays_on_the_host_is_timed_again_and_may_turn_out_slower() {
        let ((mut costs, kind), absent) = (costs(), only(WEIGHTS, 1024));
        (0..2).for_each(|_| costs.add(kind, sample(WEIGHTS, 1024, 1)));
        for _ in 0..SAMPLES {
            let skipped = (0..100).position(|_| costs.should_time(kind, &absent));
            assert_eq!(skipped, Some(BETWEEN_SAMPLES as usize));
            costs.add(kind, sample(WEIGHTS, 1024, 32));
        }
        assert_eq!(costs.factor(kind, WEIGHTS), 32.0);
    }
}
