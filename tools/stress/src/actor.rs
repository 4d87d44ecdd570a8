//! One thread of the workload, and the steps that it picks from at random.

use std::fmt;
use std::io::{Read, Write};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use anyhow::bail;
use fastrand::Rng;
use uvm_runtime::{Access, Advice, Batch, HostBuffer, Launch, Location, Region, Result, Stream};

use super::visit::{self, GpuVisit, PAGES, Visit, WORDS, stamp, words};
use super::{BUFFERS, Shared, Tally};

/// The most chunks that one kernel visits.
const MAX_VISITS: usize = 12;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Step {
    #[default]
    Host,
    Kernel,
    LargeKernel,
    Prefetch,
    Hold,
    Lend,
    LargeLoan,
    Advise,
    Recycle,
    Audit,
}

impl Step {
    fn choose(random: &mut Rng) -> Self {
        match random.u8(..100) {
            0..40 => Self::Host,
            40..70 => Self::Kernel,
            70..72 => Self::LargeKernel,
            72..86 => Self::Prefetch,
            86..90 => Self::Hold,
            90..93 => Self::Lend,
            93..94 => Self::LargeLoan,
            94..98 => Self::Advise,
            _ => Self::Recycle,
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "on the host",
            Self::Kernel => "in a kernel",
            Self::LargeKernel => "in a kernel larger than the pool",
            Self::Prefetch => "prefetching",
            Self::Hold => "under a hold",
            Self::Lend => "lending",
            Self::LargeLoan => "lending more than the pool",
            Self::Advise => "advising",
            Self::Recycle => "in a buffer of its own",
            Self::Audit => "in its last check",
        })
    }
}

/// A shared chunk: the index of its buffer, and its index in that.
type Spot = (usize, usize);

/// Who makes a visit.
enum Visitor {
    Host,
    /// A kernel on this device.
    Kernel(usize, Launch),
}

pub(super) struct Actor {
    shared: Arc<Shared>,
    index: usize,
    random: Rng,
    /// One for each device.
    streams: Vec<Stream>,
    /// How often its words in each shared chunk have been written.
    versions: Vec<Vec<u64>>,
    /// A [`Visit::wrong`] for each visit of a kernel.
    wrong: Arc<HostBuffer<'static, AtomicU64>>,
    /// Where a GPU reads its visits from.
    table: HostBuffer<'static, GpuVisit>,
    tally: Tally,
}

impl Actor {
    pub(super) fn new(shared: Arc<Shared>, index: usize, random: Rng) -> anyhow::Result<Self> {
        let streams = shared.runtime.devices().map(|device| device.stream());
        let streams = streams.collect::<Result<_>>()?;
        let wrong = Arc::new(shared.runtime.host_buffer(MAX_VISITS * PAGES)?);
        let table = shared.runtime.host_buffer(MAX_VISITS)?;
        let (versions, tally) = (vec![vec![0; shared.chunks]; BUFFERS], Tally::default());
        Ok(Self { shared, index, random, streams, versions, wrong, table, tally })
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
        let region = shared.region(buffer, &chunks);
        let spots: Vec<Spot> = chunks.clone().map(|chunk| (buffer, chunk)).collect();
        let device = self.random.usize(..self.streams.len());
        let writes = if self.random.bool() { self.random.u64(1..=32) } else { 0 };
        let access = if writes == 0 { Access::Read } else { Access::Write };
        match step {
            Step::Host => self.visit(&spots, writes, Visitor::Host),
            Step::Kernel => {
                let kernel = self.kernel(device, &[(region, access)]);
                self.visit(&spots, writes, kernel)
            }
            Step::LargeKernel => {
                let (ranges, spots) = self.choose_large(access);
                let kernel = self.kernel(device, &ranges);
                self.visit(&spots, writes, kernel)
            }
            Step::Prefetch => Ok(self.prefetch(device)?),
            Step::Hold => {
                // The hold has some of the chunks, so that a device's ranges overlap it in part.
                let held = self.random.usize(1..=spots.len());
                let _hold = shared
                    .runtime
                    .hold(shared.region(buffer, &(chunks.start..chunks.start + held)))?;
                self.visit(&spots[..held], writes, Visitor::Host)?;
                match self.random.u8(..3) {
                    0 => return Ok(()),
                    1 => {
                        let kernel = self.kernel(device, &[(region, access)]);
                        self.visit(&spots, writes, kernel)?;
                    }
                    _ => self.lend(device, &[(region, access)], &spots, writes, held)?,
                }
                self.visit(&spots, writes, Visitor::Host)
            }
            Step::Lend => self.lend(device, &[(region, access)], &spots, writes, 0),
            Step::LargeLoan => {
                let (ranges, spots) = self.choose_large(access);
                self.lend(device, &ranges, &spots, writes, 0)
            }
            Step::Advise => Ok(self.advise(buffer, region, device)?),
            Step::Recycle => self.recycle(device),
            Step::Audit => (0..BUFFERS)
                .flat_map(|buffer| (0..shared.chunks).map(move |chunk| (buffer, chunk)))
                .try_for_each(|spot| self.visit(&[spot], 0, Visitor::Host)),
        }
    }

    /// A buffer, and up to three chunks of it. Its first few are favoured, so that actors collide.
    fn choose_chunks(&mut self) -> (usize, Range<usize>) {
        let chunks = if self.random.u8(..3) == 0 { 3 } else { self.shared.chunks };
        let first = self.random.usize(..chunks);
        (self.random.usize(..BUFFERS), first..chunks.min(first + self.random.usize(1..=3)))
    }

    /// Whole buffers that exceed the pool, and chunks from all over them. Sometimes it returns no
    /// ranges, which stands for all of the runtime's memory.
    fn choose_large(&mut self, access: Access) -> (Vec<(Region, Access)>, Vec<Spot>) {
        let (first, count) = (self.random.usize(..BUFFERS), self.random.usize(2..=BUFFERS));
        let buffers = (first..first + count).map(|buffer| buffer % BUFFERS);
        let chunks = 0..self.shared.chunks;
        let all =
            buffers.clone().flat_map(|buffer| chunks.clone().map(move |chunk| (buffer, chunk)));
        let spots = self.random.choose_multiple(all, MAX_VISITS);
        let ranges = buffers.map(|buffer| (self.shared.region(buffer, &chunks), access));
        (if self.random.u8(..3) == 0 { Vec::new() } else { ranges.collect() }, spots)
    }

    /// Advice is withdrawn more widely than it is given, so that most extents have none and migrate.
    fn advise(&mut self, buffer: usize, region: Region, device: usize) -> Result<()> {
        let place = if self.random.bool() { Location::Host } else { Location::Device(device) };
        let (given, withdrawn) = match self.random.u8(..4) {
            0 => (Advice::ReadMostly, Advice::UnsetReadMostly),
            1 => (Advice::PreferredLocation(place), Advice::UnsetPreferredLocation),
            2 => (Advice::AccessedBy(device), Advice::UnsetAccessedBy(device)),
            _ => (Advice::AccessedByHost, Advice::UnsetAccessedByHost),
        };
        match self.random.u8(..4) {
            0 | 1 => self.shared.runtime.advise(region, given),
            2 => self.shared.runtime.advise(region, withdrawn),
            _ => self.shared.runtime.advise(&self.shared.buffers[buffer], withdrawn),
        }
    }

    /// A kernel on `device` that names `ranges`. If there are none, it may touch anything.
    fn kernel(&mut self, device: usize, ranges: &[(Region, Access)]) -> Visitor {
        let name = |launch: Launch, &(region, access): &_| launch.uses(region, access);
        let launch = ranges.iter().fold(Launch::named("visit"), name);
        let narrow = !ranges.is_empty() && self.random.bool();
        Visitor::Kernel(device, if narrow { launch.only_named() } else { launch })
    }

    /// Lends `ranges`, or everything if there are none, and visits `spots` in a kernel that relies
    /// on the loan. The host then visits the first `held` of them, which need not wait for the loan.
    fn lend(
        &mut self,
        device: usize,
        ranges: &[(Region, Access)],
        spots: &[Spot],
        writes: u64,
        held: usize,
    ) -> anyhow::Result<()> {
        let borrower = self.streams[device].device();
        let _loan = if ranges.is_empty() { borrower.lend_all() } else { borrower.lend(ranges) }?;
        self.visit(spots, writes, Visitor::Kernel(device, Launch::named("lent").only_named()))?;
        self.visit(&spots[..held], writes, Visitor::Host)
    }

    /// Visits shared chunks, and notes the writes.
    fn visit(&mut self, spots: &[Spot], writes: u64, visitor: Visitor) -> anyhow::Result<()> {
        let shared = Arc::clone(&self.shared);
        let find = |&(buffer, chunk): &Spot| {
            (&shared.buffers[buffer][words(&(chunk..chunk + 1))], self.versions[buffer][chunk])
        };
        self.make(&spots.iter().map(find).collect::<Vec<_>>(), writes, visitor)?;
        spots.iter().for_each(|&(buffer, chunk)| self.versions[buffer][chunk] += writes);
        Ok(())
    }

    /// Visits `chunks`, each of which comes with how often the actor's words in it were written.
    fn make(
        &mut self,
        chunks: &[(&[AtomicU64], u64)],
        writes: u64,
        visitor: Visitor,
    ) -> anyhow::Result<()> {
        let (actor, wrong) = (self.index, Arc::clone(&self.wrong));
        let visits: Vec<_> = (chunks.iter().zip(0..))
            .map(|(&(chunk, version), index)| Visit {
                chunk,
                actor,
                version,
                writes,
                wrong: &wrong[index * PAGES..][..PAGES],
            })
            .collect();
        match (visitor, &self.shared.gpu_visit) {
            (Visitor::Host, _) => visits.iter().for_each(|visit| visit.make(0..PAGES)),
            (Visitor::Kernel(device, launch), None) => {
                visit::make_on_threads(&visits, &self.streams[device], launch)?;
            }
            (Visitor::Kernel(device, launch), Some(kernel)) => {
                visit::make_on_gpu(
                    &visits,
                    &self.streams[device],
                    launch,
                    kernel,
                    &mut self.table,
                )?;
            }
        }
        self.tally.writes += writes * (visits.len() * PAGES) as u64;
        self.tally.checks += writes.max(1) * (visits.len() * PAGES) as u64;
        self.judge(visits.iter().flat_map(|visit| {
            (0..PAGES).map(|page| (visit.word(page), visit.wrong[page].load(Relaxed)))
        }))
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
    /// addresses must show nothing of their past, to the host or to a kernel. Half of these buffers
    /// are advised to stay on the host, so that kernels reach them in place.
    fn recycle(&mut self, device: usize) -> anyhow::Result<()> {
        let mut own = self.shared.runtime.zeroed::<AtomicU64>(2 * WORDS)?;
        let place = if self.random.bool() { Location::Host } else { Location::Device(device) };
        if place == Location::Host {
            self.shared.runtime.advise(&own, Advice::AccessedBy(device))?;
        }
        if self.random.bool() {
            self.visit_own(&own, [0, 0], 0, device)?;
        }
        self.check_all(&own, 0)?;
        let version = self.tally.steps;
        own.iter().for_each(|word| word.store(stamp(word, version), Relaxed));
        self.tally.writes += own.len() as u64;
        self.visit_own(&own, [version; 2], 0, device)?;
        self.streams[device].prefetch(&own, place)?.wait()?;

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
        self.streams[device].prefetch(&own, place)?;
        own.discard(..WORDS)?;
        if self.random.bool() {
            self.visit_own(&own, [0, version], 0, device)?;
        }
        self.check_all(&own[..WORDS], 0)?;
        self.check_all(&own[WORDS..], version)?;

        // A kernel that still had the discarded pages would write where the host cannot see it.
        self.visit_own(&own, [0, version], 1, device)?;
        self.make(&[(&own[..WORDS], 1), (&own[WORDS..], version + 1)], 0, Visitor::Host)?;
        self.streams[device].prefetch(&own, place)?;
        drop(own);
        Ok(self.streams[device].synchronize()?)
    }

    /// Visits both chunks of a buffer of its own in a kernel.
    fn visit_own(
        &mut self,
        own: &[AtomicU64],
        versions: [u64; 2],
        writes: u64,
        device: usize,
    ) -> anyhow::Result<()> {
        let kernel = self.kernel(device, &[(own.into(), Access::Write)]);
        self.make(&own.chunks(WORDS).zip(versions).collect::<Vec<_>>(), writes, kernel)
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
            let visitor =
                || device.map_or(Visitor::Host, |device| Visitor::Kernel(device, Launch::new()));
            let spots = [(1, 2), (0, 0)];
            actor.visit(&spots, 3, visitor()).unwrap();
            let chunk = &shared.buffers[0][..WORDS];
            let word =
                Visit { chunk, actor: index, version: 0, writes, wrong: &[] }.word(PAGES - 1);
            word.store(stamp(word, 2), Relaxed);

            let error = actor.visit(&spots, writes, visitor()).unwrap_err().to_string();
            assert!(error.contains(&format!("{word:p} and 0 more")), "{error}");
            assert_eq!(actor.tally.lost_writes, 1);
        }
    }
}
