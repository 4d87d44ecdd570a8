//! The cases in which nothing migrates: what managed memory costs a kernel and a launch.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use uvm_runtime::Location;

use super::rig::{Baseline, LAUNCHES};
use super::row::{gigabytes_per_second, quantile, time};
use super::{Bench, Row};

pub(super) fn resident_kernel(Bench { rig, data, size, .. }: &mut Bench) -> Result<Vec<Row>> {
    /// Each sample is this many launches and waits, one after the other.
    const ROUNDS: usize = 5;
    data.place(Location::Device(0))?;
    let before = data.runtime().counters();
    let row = Row::measure("GB/s", rig.describe(Baseline::Kernel), 11, || {
        let ours = time(|| (0..ROUNDS).try_for_each(|_| rig.increment(data, data.chunks())))?;
        data.added += ROUNDS as u64;
        let plain = (0..ROUNDS).map(|_| rig.time(Baseline::Kernel)).sum::<Result<_>>()?;
        Ok((
            gigabytes_per_second(ROUNDS * *size, ours),
            gigabytes_per_second(ROUNDS * *size, plain),
        ))
    })?;
    ensure!(
        data.runtime().counters().migrations == before.migrations,
        "the data did not stay resident"
    );
    Ok(vec![row])
}

pub(super) fn launch(Bench { rig, data, .. }: &mut Bench) -> Result<Vec<Row>> {
    let each = |took: Duration| (took / LAUNCHES).as_secs_f64() * 1e6;
    let row = Row::measure("us", rig.describe(Baseline::Launches), 11, || {
        let ours = time(|| (0..LAUNCHES).try_for_each(|_| rig.launch_nothing(&data.stream)))?;
        Ok((each(ours), each(rig.time(Baseline::Launches)?)))
    })?;
    Ok(vec![row])
}

pub(super) fn launch_queued(Bench { rig, data, .. }: &mut Bench) -> Result<Vec<Row>> {
    const COUNT: u32 = 5 * LAUNCHES;
    let gpu = rig.as_gpu().context("this case needs a GPU")?;
    let rate = |took: Duration| f64::from(COUNT) / took.as_secs_f64() / 1e3;
    let mut limits = Vec::new();
    let mut row = Row::measure("1/ms", "a bare CUDA stream", 11, || {
        let [ours, bare, with_events] = gpu.queued_launches(&data.stream, COUNT)?.map(rate);
        limits.push(with_events / bare);
        Ok((ours, bare))
    })?;
    row.details.insert("bare_ratio_with_events", quantile(&mut limits, 0.5));
    Ok(vec![row])
}
