//! One thread of the workload, and the steps that it picks from at random.

use std::fmt;
use std::io::{Read, Write};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use anyhow::bail;
use fastrand::Rng;
use uvm_runtime::{
    Access, Advice, Batch, ErrorKind, HostBuffer, Launch, Location, Region, Result, Stream,
};

use super::visit::{PAGES, Visit, WORDS, stamp};
use super::{BUFFERS, Shared, Tally};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Step {
    #[default]
    Host,
    Kernel,
    Prefetch,
    Hold,
    Lend,
    Advise,
    Recycle,
    Audit,
}

impl Step {
    fn choose(random: &mut Rng) -> Self {
        match random.u8(..100) {
            0..42 => Self::Host,
            42..74 => Self::Kernel,
            74..88 => Self::Prefetch,
            88..92 => Self::Hold,
            92..95 => Self::Lend,
            95..99 => Self::Advise,
            _ => Self::Recycle,
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "on the host",
            Self::Kernel => "in a kernel",
            Self::Prefetch => "prefetching",
            Self::Hold => "under a hold",
            Self::Lend => "lending",
            Self::Advise => "advising",
            Self::Recycle => "in a buffer of its own",
            Self::Audit => "in its last check",
        })
    }
}

pub(super) struct Actor {
    shared: Arc<Shared>,
    index: usize,
    random: Rng,
    /// One for each device.
    streams: Vec<Stream>,
    /// How often its words in each shared chunk have been written.
    versions: Vec<Vec<u64>>,
    wrong: Arc<HostBuffer<'static, AtomicU64>>,
    tally: Tally,
}

impl Actor {
    pub(super) fn new(shared: Arc<Shared>, index: usize, random: Rng) -> anyhow::Result<Self> {
        let streams = shared.runtime.devices().map(|device| device.stream());
        let streams = streams.collect::<Result<_>>()?;
        let wrong = Arc::new(shared.runtime.host_buffer(PAGES)?);
        let (versions, tally) = (vec![vec![0; shared.chunks]; BUFFERS], Tally::default());
        Ok(Self { shared, index, random, streams, versions, wrong, tally })
    }

    /// Takes steps until it is told to stop, then checks all its words. It posts its tally on `board`.
    pub(super) fn run(mut self, board: &Mutex<Tally>) -> anyhow::Result<()> {
        let post = |tally| *board.lock().expect("reading cannot panic") = tally;
        loop {
            let stop = self.shared.stop.load(Relaxed);
            self.tally.step = if stop { Step::Audit } else { Step::choose(&mut self.random) };
            self.tally.steps += 1;
            post(self.tally);
            let outcome = self.take(self.tally.step);
            self.tally.counters = self.shared.runtime.counters();
            if stop || outcome.is_err() {
                post(self.tally);
                return outcome;
            }
        }
    }

    fn take(&mut self, step: Step) -> anyhow::Result<()> {
        let shared = Arc::clone(&self.shared);
        let (buffer, chunks) = self.choose_chunks();
        let region = Region::of(&shared.buffers[buffer][words(&chunks)]);
        let device = self.random.usize(..self.streams.len());
        let writes = if self.random.bool() { self.random.u64(1..=32) } else { 0 };
        match step {
            Step::Host => self.visit(buffer, chunks, writes, None)?,
            Step::Kernel => self.visit(buffer, chunks, writes, Some(device))?,
            Step::Prefetch => self.prefetch(device)?,
            Step::Hold => {
                let _hold = shared.runtime.hold(region)?;
                self.visit(buffer, chunks, writes, None)?;
            }
            Step::Lend => {
                let access = if writes == 0 { Access::Read } else { Access::Write };
                let first = Region::new(shared.buffers[buffer][words(&chunks)].as_ptr(), 1);
                unless_held(self.streams[device].device().lend(&[(first, access)]))?;
            }
            Step::Advise => shared.runtime.advise(region, self.choose_advice(device))?,
            Step::Recycle => self.recycle(device)?,
            Step::Audit => {
                (0..BUFFERS).try_for_each(|each| self.visit(each, 0..shared.chunks, 0, None))?
            }
        }
        Ok(())
    }

    /// A buffer, and up to three chunks of it. Its first few are favoured, so that actors collide.
    fn choose_chunks(&mut self) -> (usize, Range<usize>) {
        let chunks = if self.random.u8(..3) == 0 { 3 } else { self.shared.chunks };
        let first = self.random.usize(..chunks);
        (self.random.usize(..BUFFERS), first..chunks.min(first + self.random.usize(1..=3)))
    }

    /// Advice is withdrawn twice as often as it is given, so that most chunks have none.
    fn choose_advice(&mut self, device: usize) -> Advice {
        let place = if self.random.bool() { Location::Host } else { Location::Device(device) };
        let (given, withdrawn) = match self.random.u8(..3) {
            0 => (Advice::ReadMostly, Advice::UnsetReadMostly),
            1 => (Advice::PreferredLocation(place), Advice::UnsetPreferredLocation),
            _ => (Advice::AccessedBy(device), Advice::UnsetAccessedBy(device)),
        };
        if self.random.u8(..3) == 0 { given } else { withdrawn }
    }

    /// Visits `chunks` of `buffer`, in a kernel on `device` or else from this thread.
    fn visit(
        &mut self,
        buffer: usize,
        chunks: Range<usize>,
        writes: u64,
        device: Option<usize>,
    ) -> anyhow::Result<()> {
        let (shared, wrong) = (Arc::clone(&self.shared), Arc::clone(&self.wrong));
        for chunk in chunks {
            let visit = Visit {
                chunk: &shared.buffers[buffer][words(&(chunk..chunk + 1))],
                actor: self.index,
                version: self.versions[buffer][chunk],
                writes,
                wrong: &wrong,
            };
            match device {
                None => visit.make(0..PAGES),
                Some(device) if unless_held(self.launch(device, visit))? => {}
                Some(_) => continue,
            }
            self.versions[buffer][chunk] += writes;
            self.tally.writes += writes * PAGES as u64;
            self.tally.checks += writes.max(1) * PAGES as u64;
            let errors = wrong.iter().enumerate();
            self.judge(errors.map(|(page, bits)| (visit.word(page), bits.load(Relaxed))))?;
        }
        Ok(())
    }

    fn launch(&mut self, device: usize, visit: Visit<'_>) -> Result<()> {
        let access = if visit.writes == 0 { Access::Read } else { Access::Write };
        let mut launch = Launch::named("visit").uses(visit.chunk, access);
        if self.random.bool() {
            launch = launch.only_named();
        }
        match &self.shared.gpu_visit {
            Some(kernel) => visit.make_on_gpu(&self.streams[device], launch, kernel),
            None => visit.make_on_threads(&self.streams[device], launch),
        }
    }

    fn prefetch(&mut self, device: usize) -> Result<()> {
        let mut batch = Batch::new();
        for _ in 0..self.random.usize(1..=3) {
            let (buffer, chunks) = self.choose_chunks();
            let buffer = &self.shared.buffers[buffer];
            match self.streams.get(self.random.usize(..=self.streams.len())) {
                Some(stream) => batch.to_device(stream.device(), buffer, words(&chunks)),
                None => batch.to_host(buffer, words(&chunks)),
            };
        }
        self.streams[device].prefetch_batch(&batch)?.wait()
    }

    /// Takes a buffer of its own through a whole life, checking every word: recycled frames and
    /// addresses must show nothing of their past.
    fn recycle(&mut self, device: usize) -> anyhow::Result<()> {
        let mut own = self.shared.runtime.zeroed::<AtomicU64>(2 * WORDS)?;
        self.check_all(&own, 0)?;
        let version = self.tally.steps;
        own.iter().for_each(|word| word.store(stamp(word, version), Relaxed));
        self.tally.writes += own.len() as u64;
        self.streams[device].prefetch(&own, Location::Device(device))?.wait()?;

        // The operating system reads and rewrites a piece that spans both chunks.
        let mut held = own.hold_mut(WORDS - 128..WORDS + 128)?;
        let (mut reader, mut writer) = std::io::pipe()?;
        for word in held.iter_mut().map(AtomicU64::get_mut) {
            writer.write_all(bytemuck::bytes_of(word))?;
            *word = 0;
            reader.read_exact(bytemuck::bytes_of_mut(word))?;
        }
        drop(held);

        // The discard and the free each race with a prefetch.
        self.streams[device].prefetch(&own, Location::Device(device))?;
        own.discard(..WORDS)?;
        self.check_all(&own[..WORDS], 0)?;
        self.check_all(&own[WORDS..], version)?;
        self.streams[device].prefetch(&own, Location::Device(device))?;
        drop(own);
        Ok(self.streams[device].synchronize()?)
    }

    fn check_all(&mut self, words: &[AtomicU64], version: u64) -> anyhow::Result<()> {
        self.tally.checks += words.len() as u64;
        self.judge(words.iter().map(|word| (word, word.load(Relaxed) ^ stamp(word, version))))
    }

    /// Takes words with the bits of each that were wrong, and fails if there are any.
    fn judge<'a>(
        &mut self,
        words: impl Iterator<Item = (&'a AtomicU64, u64)>,
    ) -> anyhow::Result<()> {
        let mut wrong = words.filter(|&(_, bits)| bits != 0);
        let Some((first, bits)) = wrong.next() else { return Ok(()) };
        let others = wrong.count();
        self.tally.lost_writes += 1 + others as u64;
        bail!(
            "the word at {first:p} and {others} more did not hold what was last written: \
             the bits {bits:#x} differ"
        )
    }
}

/// The indices of the words in `chunks`.
fn words(chunks: &Range<usize>) -> Range<usize> {
    chunks.start * WORDS..chunks.end * WORDS
}

/// Whether a loan or a GPU launch went ahead. Another actor's hold rightly refuses it.
fn unless_held<T>(outcome: Result<T>) -> Result<bool> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::InvalidOperation => Ok(false),
        _ => outcome.map(|_| true),
    }
}

#[cfg(test)]
mod tests {
    use uvm_runtime::DeviceKind;

    use super::*;

    #[test]
    fn every_kind_of_visit_notices_a_word_that_went_back_one_write() {
        let shared = Shared::new(DeviceKind::Threads).unwrap();
        let visits = [(0, None), (1, None), (0, Some(0)), (2, Some(1))];
        for (index, (writes, device)) in visits.into_iter().enumerate() {
            let mut actor = Actor::new(Arc::clone(&shared), index, Rng::with_seed(1)).unwrap();
            actor.visit(0, 0..1, 3, device).unwrap();
            let chunk = &shared.buffers[0][..WORDS];
            let word =
                Visit { chunk, actor: index, version: 0, writes, wrong: &[] }.word(PAGES - 1);
            word.store(stamp(word, 2), Relaxed);

            let error = actor.visit(0, 0..1, writes, device).unwrap_err().to_string();
            assert!(error.contains(&format!("{word:p} and 0 more")), "{error}");
            assert_eq!(actor.tally.lost_writes, 1);
        }
    }
}
