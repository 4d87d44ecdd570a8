//! A mixed workload that looks for lost writes, stale reads and hangs.
//!
//! Actors, each a thread with its own streams, share a few buffers that do not fit on the devices.
//! Each owns one word in every page of them, knows what it last wrote there, and checks it at every
//! visit, from the host or in a kernel. Meanwhile the others pull the same chunks away.
//!
//! The thread that reports never calls the runtime once the actors have started, so it can still
//! report when they are stuck.

mod actor;
mod visit;

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use serde::Serialize;
use uvm_runtime::cuda::Function;
use uvm_runtime::internal;
use uvm_runtime::{CHUNK_SIZE, Counters, DeviceKind, Managed, Region, Runtime};

use self::actor::{Actor, Step};
use self::visit::{WORDS, words};

const BUFFERS: usize = 4;
const TICK: Duration = Duration::from_millis(50);
/// A step that takes a minute has hung. Counting ticks leaves out time spent suspended.
const PATIENCE: u32 = 1200;
/// A run on a GPU that is this long and reaches nothing in place has not tested what it should.
const LONG_ENOUGH: Duration = Duration::from_secs(3);

/// What a run did, and what it found.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// Whether the run passed: nothing went wrong.
    pub ok: bool,
    /// The kind of device.
    pub device: String,
    /// The mover in use.
    pub mover: String,
    /// It fixes what each actor does, but not how they interleave.
    pub seed: u64,
    /// How long it ran.
    pub seconds: f64,
    /// The threads that drove the workload.
    pub actors: usize,
    /// Words written.
    pub writes: u64,
    /// Words compared with what was last written to them.
    pub checks: u64,
    /// Words that held something else, through a lost write or a stale read.
    pub lost_writes: u64,
    /// Chunks copied between pools.
    pub migrations: u64,
    /// Faults served.
    pub faults: u64,
    /// Chunks evicted.
    pub evictions: u64,
    /// Bytes that launches and loans let a GPU reach on the host.
    pub bytes_in_place: u64,
    /// Whether a step never ended.
    pub hung: bool,
    /// What went wrong.
    pub failures: Vec<String>,
}

impl Report {
    /// Fails a run that has passed without reaching anything in place.
    fn require_in_place(&mut self) {
        if self.ok && self.bytes_in_place == 0 {
            self.ok = false;
            self.failures.push("the GPU reached nothing in place, so that went untested".into());
        }
    }
}

/// What the actors share.
struct Shared {
    runtime: Runtime,
    buffers: Vec<Managed<AtomicU64>>,
    /// Chunks in each buffer.
    chunks: usize,
    /// The visit as a kernel, if the device is a GPU.
    gpu_visit: Option<Function>,
    stop: AtomicBool,
}

impl Shared {
    fn new(kind: DeviceKind) -> anyhow::Result<Arc<Self>> {
        // A GPU's pool must be this large before it is backed in extents of several chunks.
        let on_gpu = kind == DeviceKind::Cuda;
        let chunks = if on_gpu { 48 } else { 6 };
        let capacity = BUFFERS * chunks / 3 * CHUNK_SIZE;
        let builder = internal::builder(kind, capacity);
        let runtime = if on_gpu { builder } else { builder.thread_device(capacity) }.build()?;
        let load = || runtime.device(0)?.load_ptx(include_str!("visit.ptx"))?.function("visit");
        let gpu_visit = on_gpu.then(load).transpose()?;
        let buffers =
            (0..BUFFERS).map(|_| runtime.zeroed(chunks * WORDS)).collect::<Result<_, _>>()?;
        Ok(Arc::new(Self { runtime, buffers, chunks, gpu_visit, stop: AtomicBool::new(false) }))
    }

    fn region(&self, buffer: usize, chunks: &Range<usize>) -> Region {
        Region::of(&self.buffers[buffer][words(chunks)])
    }
}

/// What an actor has done, as of the start of its current step.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    step: Step,
    steps: u64,
    writes: u64,
    checks: u64,
    lost_writes: u64,
    counters: Counters,
}

/// An actor's thread, seen from outside.
struct Watched {
    /// None once it has ended or hung.
    thread: Option<JoinHandle<anyhow::Result<()>>>,
    posted: Arc<Mutex<Tally>>,
    seen: Tally,
    /// Ticks since it last began a step.
    silence: u32,
}

impl Watched {
    fn start(
        work: impl FnOnce(&Mutex<Tally>) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<Self> {
        let posted = Arc::new(Mutex::default());
        let board = Arc::clone(&posted);
        let thread = thread::Builder::new().name("actor".into()).spawn(move || work(&board));
        let thread = Some(thread.context("cannot start a thread")?);
        Ok(Self { thread, posted, seen: Tally::default(), silence: 0 })
    }

    /// Called once a tick. Fails, once, if the actor has failed or been silent for `patience` ticks.
    fn poll(&mut self, patience: u32) -> anyhow::Result<()> {
        let ended = self.thread.take_if(|thread| thread.is_finished());
        let tally = *self.posted.lock().expect("posting cannot panic");
        self.silence = if tally.steps == self.seen.steps { self.silence + 1 } else { 0 };
        self.seen = tally;
        if let Some(thread) = ended {
            self.silence = 0;
            return thread.join().unwrap_or_else(|_| Err(anyhow!("it panicked")));
        }
        match self.thread.take_if(|_| self.silence >= patience) {
            Some(_abandoned) => Err(Hung(TICK * patience).into()),
            None => Ok(()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it hung: no progress in {0:?}")]
struct Hung(Duration);

/// Runs the workload for `duration`, or until something goes wrong, and calls `progress` meanwhile.
///
/// After a hang, the threads that hung are left behind.
///
/// # Errors
///
/// Fails only if the workload cannot start. What it finds is in the report.
pub fn run(
    kind: DeviceKind,
    duration: Duration,
    seed: u64,
    progress: impl FnMut(&Report),
) -> anyhow::Result<Report> {
    let shared = Shared::new(kind)?;
    let mut seeds = fastrand::Rng::with_seed(seed);
    let actors = (0..internal::machine::cores().clamp(4, 32))
        .map(|index| Actor::new(Arc::clone(&shared), index, seeds.fork()))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let (device, mover) = (kind.to_string(), shared.runtime.mover().to_string());
    let mut report = Report { device, mover, seed, actors: actors.len(), ..Report::default() };
    let watched = actors.into_iter().map(|actor| Watched::start(|board| actor.run(board)));
    let watched = watched.collect::<anyhow::Result<_>>();
    let watched = watched.inspect_err(|_| shared.stop.store(true, Relaxed))?;
    supervise(watched, &shared.stop, duration, PATIENCE, &mut report, progress);
    if kind == DeviceKind::Cuda && duration >= LONG_ENOUGH {
        report.require_in_place();
    }
    Ok(report)
}

/// Keeps `report` current until every actor has ended or hung, and tells them when to `stop`.
fn supervise(
    mut actors: Vec<Watched>,
    stop: &AtomicBool,
    duration: Duration,
    patience: u32,
    report: &mut Report,
    mut progress: impl FnMut(&Report),
) {
    let started = Instant::now();
    while actors.iter().any(|actor| actor.thread.is_some()) {
        thread::sleep(TICK);
        for (index, actor) in actors.iter_mut().enumerate() {
            if let Err(error) = actor.poll(patience) {
                report.hung |= error.is::<Hung>();
                report.failures.push(format!("actor {index}, {}: {error:#}", actor.seen.step));
            }
        }
        let each = |field: fn(&Tally) -> u64| actors.iter().map(move |actor| field(&actor.seen));
        report.seconds = started.elapsed().as_secs_f64();
        report.writes = each(|tally| tally.writes).sum();
        report.checks = each(|tally| tally.checks).sum();
        report.lost_writes = each(|tally| tally.lost_writes).sum();
        report.migrations = each(|tally| tally.counters.migrations).fold(0, u64::max);
        report.faults = each(|tally| tally.counters.faults).fold(0, u64::max);
        report.evictions = each(|tally| tally.counters.evictions).fold(0, u64::max);
        report.bytes_in_place = each(|tally| tally.counters.bytes_in_place).fold(0, u64::max);
        report.ok = report.failures.is_empty();
        progress(report);
        stop.store(started.elapsed() >= duration || !report.ok, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_run_must_reach_something_in_place() {
        for (bytes_in_place, passes) in [(0, false), (1, true)] {
            let mut report = Report { ok: true, bytes_in_place, ..Report::default() };
            report.require_in_place();
            assert_eq!((report.ok, report.failures.is_empty()), (passes, passes));
        }
    }

    #[test]
    fn a_stuck_actor_is_reported_and_left_behind() {
        let (_release, stuck) = mpsc::channel::<()>();
        let (posted, begun) = mpsc::channel();
        let actor = Watched::start(move |board| {
            board.lock().unwrap().step = Step::Prefetch;
            posted.send(())?;
            Ok(stuck.recv()?)
        });
        begun.recv().unwrap();
        let (stop, mut report) = (AtomicBool::new(false), Report::default());
        supervise(vec![actor.unwrap()], &stop, Duration::MAX, 2, &mut report, |_| ());
        assert!(report.hung && !report.ok && stop.into_inner());
        assert_eq!(report.failures, ["actor 0, prefetching: it hung: no progress in 100ms"]);
    }
}
