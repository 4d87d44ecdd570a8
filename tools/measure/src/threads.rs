//! The thread device's kernels and baselines.

use std::hint::black_box;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use memmap2::{Advice, MmapMut};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use uvm_runtime::internal;
use uvm_runtime::internal::gang::{Gang, Priority};
use uvm_runtime::{CHUNK_SIZE, Device, Stream};

use super::data::{Data, WORDS, pattern};
use super::rig::{Baseline, LAUNCHES, Rig};
use super::row::time;
use super::textbook;

/// The words that one group of the streaming kernel takes.
const TILE: usize = WORDS / 4;

/// Ordinary memory in aligned huge pages, touched already.
struct HugePages {
    mapping: MmapMut,
    bytes: Range<usize>,
}

impl HugePages {
    fn new(size: usize) -> Result<Self> {
        let mapping = MmapMut::map_anon(size + CHUNK_SIZE)?;
        // Without huge pages the pools have none either, so the comparison stays fair.
        _ = mapping.advise(Advice::HugePage);
        let start = mapping.as_ptr().align_offset(CHUNK_SIZE);
        let mut pages = Self { mapping, bytes: start..start + size };
        pages.words().iter_mut().enumerate().for_each(|(index, word)| *word = pattern(index));
        Ok(pages)
    }

    fn words(&mut self) -> &mut [u64] {
        bytemuck::cast_slice_mut(&mut self.mapping[self.bytes.clone()])
    }
}

#[derive(Clone, Copy, Debug)]
struct Method {
    non_temporal: bool,
    threads: usize,
}

pub(super) struct Threads {
    from: HugePages,
    to: HugePages,
    best: Method,
    lone: Method,
    workers: Gang,
}

impl Threads {
    pub(super) fn new(device: &Device, size: usize) -> Result<Self> {
        let (from, to) = (HugePages::new(size)?, HugePages::new(size)?);
        let (any, workers) = (
            Method { non_temporal: false, threads: 1 },
            Gang::new("baseline", device.workers(), || ())?,
        );
        let mut rig = Self { from, to, best: any, lone: any, workers };
        rig.lone = rig.fastest(&[1]);
        rig.best = rig.fastest(&super::migration::thread_counts());
        Ok(rig)
    }

    fn fastest(&mut self, counts: &[usize]) -> Method {
        let methods = counts.iter().flat_map(|&threads| {
            [false, true].map(|non_temporal| Method { non_temporal, threads })
        });
        methods
            .min_by_key(|&method| (0..3).map(|_| self.copy(method)).min())
            .expect("there is a core")
    }

    /// The time from when the threads are all running until the last has finished.
    fn copy(&mut self, Method { non_temporal, threads }: Method) -> Duration {
        let (from, to) = (&*self.from.words(), self.to.words());
        // `memcpy` is at its best on the largest pieces; the other balances better on small ones.
        let piece = if non_temporal { WORDS } else { from.len().div_ceil(threads) };
        let (pieces, waiting) =
            (Mutex::new(from.chunks(piece).zip(to.chunks_mut(piece))), AtomicUsize::new(threads));
        let work = || {
            waiting.fetch_sub(1, Ordering::Relaxed);
            while waiting.load(Ordering::Relaxed) > 0 {
                thread::yield_now();
            }
            let started = Instant::now();
            for (from, to) in std::iter::from_fn(|| pieces.lock().ok()?.next()) {
                if non_temporal {
                    // SAFETY: the pieces are whole, aligned chunks of different buffers.
                    unsafe {
                        internal::copy::stream(
                            from.as_ptr().cast(),
                            to.as_mut_ptr().cast(),
                            CHUNK_SIZE,
                        )
                    };
                } else {
                    to.copy_from_slice(black_box(from));
                }
            }
            (started, Instant::now())
        };
        let (started, ended) = thread::scope(|scope| {
            let others: Vec<_> = (1..threads).map(|_| scope.spawn(work)).collect();
            let own = work();
            let spans =
                others.into_iter().map(|other| other.join().expect("copying does not panic"));
            spans.fold(own, |a, b| (a.0.min(b.0), a.1.max(b.1)))
        });
        ended - started
    }
}

#[inline(never)]
fn increment(words: &mut [u64]) {
    words.iter_mut().for_each(|word| *word = word.wrapping_add(1));
}

impl Rig for Threads {
    fn describe(&self, baseline: Baseline) -> String {
        let copy = |Method { non_temporal, threads }| {
            let (how, plural) = (
                if non_temporal { "non-temporal copy" } else { "memcpy" },
                if threads == 1 { "" } else { "s" },
            );
            format!("{how} on {threads} thread{plural}")
        };
        match baseline {
            Baseline::BestCopy(_) => copy(self.best),
            Baseline::BothWays => format!("{}, each way", copy(self.best)),
            Baseline::LoneCopy => copy(self.lone),
            Baseline::Textbook => "a handler that answers with a 2 MiB UFFDIO_COPY".into(),
            Baseline::Kernel => "the same loop and threads on ordinary huge pages".into(),
            Baseline::Launches => "a blocking channel round trip between two cores".into(),
        }
    }

    fn time(&mut self, baseline: Baseline) -> Result<Duration> {
        match baseline {
            Baseline::BestCopy(_) => Ok(self.copy(self.best)),
            // The threads are shared, so the two directions can only take turns.
            Baseline::BothWays => Ok(self.copy(self.best) + self.copy(self.best)),
            Baseline::LoneCopy => Ok(self.copy(self.lone)),
            Baseline::Textbook => textbook::fault_in(self.from.words()),
            Baseline::Kernel => {
                let tiles: Vec<_> = self.to.words().chunks_mut(TILE).map(Mutex::new).collect();
                let each = |tile: usize| {
                    increment(&mut tiles[tile].lock().expect("adding does not panic"))
                };
                let started = Instant::now();
                self.workers.for_each(tiles.len(), usize::MAX, Priority::Normal, each);
                Ok(started.elapsed())
            }
            Baseline::Launches => round_trips(),
        }
    }

    fn increment(&self, data: &mut Data, chunks: Range<usize>) -> Result<()> {
        let words = &mut data.words[chunks.start * WORDS..chunks.end * WORDS];
        data.stream.scope(|s| s.launch(s.lend(words).tiles(TILE), |_, tile| increment(tile)))?;
        Ok(())
    }

    fn launch_nothing(&self, stream: &Stream) -> Result<()> {
        stream.scope(|s| s.launch(1, |_, ()| ()))?;
        Ok(())
    }
}

fn round_trips() -> Result<Duration> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    let cores: Vec<usize> =
        (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect();
    ensure!(cores.len() > 1, "the baseline of this case needs two cores");
    let pin = |core| {
        let mut only = CpuSet::new();
        only.set(core).and_then(|()| sched_setaffinity(Pid::from_raw(0), &only))
    };
    let ((ask, asked), (answer, answered)) = (mpsc::channel(), mpsc::channel());
    let (near, far) = (cores[0], cores[cores.len() - 1]);
    thread::scope(|scope| {
        scope.spawn(move || pin(far).map(|()| asked.iter().try_for_each(|()| answer.send(()))));
        let asker = scope.spawn(move || {
            pin(near)?;
            let trip = || {
                ask.send(()).ok().and_then(|()| answered.recv().ok()).context("cannot pin a thread")
            };
            trip()?;
            time(|| (0..LAUNCHES).try_for_each(|_| trip()))
        });
        asker.join().expect("asking does not panic")
    })
}
