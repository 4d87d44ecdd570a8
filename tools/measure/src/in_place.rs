//! The cases in which a GPU reaches managed memory on the host.
//!
//! Each has a runtime of its own, so that it leaves no advice or pinned range to the other cases.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use uvm_runtime::internal;
use uvm_runtime::{Advice, CHUNK_SIZE, Counters, DeviceKind, MIB};

use super::data::Data;
use super::gpu::Gpu;
use super::migration::FEW_PAIRS;
use super::reading::Reading;
use super::rig::LAUNCHES;
use super::row::{gigabytes_per_second, time};
use super::{Bench, Row};

/// A sample is this many launches and waits, one after the other.
const ROUNDS: u32 = 10;

/// Managed data, and the GPU's baseline with the same words in its pinned memory.
struct Setup<'a> {
    gpu: &'a mut Gpu,
    data: Data,
    reading: Reading,
}

impl<'a> Setup<'a> {
    /// The data starts on the host, and is `pools` times as large as its device's pool.
    fn new(bench: &'a mut Bench, pools: usize, at_random: bool) -> Result<Self> {
        let pool = bench.size / CHUNK_SIZE / pools * CHUNK_SIZE;
        let data = Data::new(&internal::builder(bench.kind, pool).build()?, pools * pool)?;
        let gpu = bench.rig.as_gpu().context("this case needs a GPU")?;
        gpu.fill_pinned();
        Ok(Self { gpu, reading: Reading::new(data.bytes(), at_random), data })
    }

    /// The time of each of `rounds` launches over the data, and what they counted.
    fn launches(&self, rounds: u32) -> Result<(Duration, Counters)> {
        let before = self.data.runtime().counters();
        let took = self.gpu.read_managed(&self.data, self.reading, rounds)?;
        Ok((took / rounds, self.data.runtime().counters().since(&before)))
    }

    /// The time of a launch that moves nothing, and reaches about `missing` bytes in place.
    fn settled(&self, missing: usize) -> Result<Duration> {
        let (took, counted) = self.launches(ROUNDS)?;
        let in_place = (counted.bytes_in_place / u64::from(ROUNDS)) as usize;
        ensure!(counted.migrations == 0, "repeated launches still migrate: {counted:?}");
        // A pool that is not a whole number of extents cannot be filled.
        ensure!(
            (missing..missing + self.data.device().extent()).contains(&in_place),
            "a launch reached {in_place} bytes in place, and not {missing}"
        );
        Ok(took)
    }

    /// The time of a launch that makes `reading` of the pinned memory.
    fn baseline(&self, reading: Reading) -> Result<Duration> {
        Ok(self.gpu.read_pinned(reading, ROUNDS)? / ROUNDS)
    }

    /// Compares settled launches over more than the pool with `baseline` of the pinned memory.
    fn oversubscribed(self, baseline: Reading, description: &str) -> Result<Vec<Row>> {
        let missing = self.data.bytes() - self.data.device().capacity();
        let (first, counted) = self.launches(1)?;
        let mut row = Row::measure("ms", description, FEW_PAIRS, || {
            let (ours, plain) = (self.settled(missing)?, self.baseline(baseline)?);
            Ok((ours.as_secs_f64() * 1e3, plain.as_secs_f64() * 1e3))
        })?;
        row.details.insert("first_launch_us", first.as_secs_f64() * 1e6);
        row.details.insert("first_launch_moved_mib", counted.bytes_to_device as f64 / MIB as f64);
        self.data.verify().map(|()| vec![row])
    }
}

pub(super) fn read(bench: &mut Bench) -> Result<Vec<Row>> {
    let setup = Setup::new(bench, 1, false)?;
    let (data, bytes) = (&setup.data, setup.data.bytes());
    data.runtime().advise(&data.words, Advice::AccessedBy(0))?;
    let row = Row::measure("GB/s", "the same kernel on pinned memory", FEW_PAIRS, || {
        let (ours, plain) = (setup.settled(bytes)?, setup.baseline(setup.reading)?);
        Ok((gigabytes_per_second(bytes, ours), gigabytes_per_second(bytes, plain)))
    })?;
    data.verify().map(|()| vec![row])
}

pub(super) fn launch(bench: &mut Bench) -> Result<Vec<Row>> {
    let setup = Setup::new(bench, 2, false)?;
    let missing = Reading::new(setup.data.device().capacity(), false);
    setup.oversubscribed(missing, "once settled: the same kernel on one pool of pinned memory")
}

pub(super) fn random(bench: &mut Bench) -> Result<Vec<Row>> {
    let setup = Setup::new(bench, 4, true)?;
    let all = setup.reading;
    setup.oversubscribed(all, "once settled: the same kernel with all of it in pinned memory")
}

pub(super) fn ping_pong(bench: &mut Bench) -> Result<Vec<Row>> {
    let runtime = internal::builder(DeviceKind::Cuda, bench.size).build()?;
    let gpu = bench.rig.as_gpu().context("this case needs a GPU")?;
    let (stream, mut word, mut expected) = (runtime.stream(0)?, runtime.zeroed::<u64>(1)?, 0u64);
    let each = |took: Duration| (took / LAUNCHES).as_secs_f64() * 1e6;
    let mut row = Row::measure("us", "a bare launch and wait of the same kernel", 11, || {
        // Adding and tripling do not commute, so a turn that is lost or out of order shows.
        let turn = |_| {
            word[0] = word[0].wrapping_add(1);
            expected = expected.wrapping_add(1).wrapping_mul(3);
            gpu.triple(&stream, &mut word[0])
        };
        let ours = time(|| (0..LAUNCHES).try_for_each(turn))?;
        ensure!(word[0] == expected, "a turn was lost");
        Ok((each(ours), each(gpu.triple_plain(LAUNCHES)?)))
    })?;
    let counted = runtime.counters();
    ensure!(counted.bytes_in_place > 0, "the thrash guard never left the word on the host");
    row.details.insert("turns", f64::from(LAUNCHES) * (row.pairs + 1) as f64);
    row.details.insert("migrations", counted.migrations as f64);
    Ok(vec![row])
}
