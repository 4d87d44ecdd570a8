//! The cases in which nothing migrates: what managed memory costs a kernel and a launch.

use std::time::Duration;

use anyhow::{Result, ensure};
use uvm_runtime::Location;

use super::rig::{Baseline, LAUNCHES};
use super::row::{gigabytes_per_second, time};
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
