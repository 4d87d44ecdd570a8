//! The cases with more data than the device holds.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use uvm_runtime::internal;
use uvm_runtime::{CHUNK_SIZE, DeviceKind, Eviction, Location, MIB, Runtime};

use super::data::{Data, WORDS, pattern};
use super::migration::FEW_PAIRS;
use super::rig::Baseline;
use super::row::{gigabytes_per_second, time};
use super::{Bench, Row};

/// A batch that fills a full device, so that as much goes out as comes in. The figure is each way.
pub(super) fn prefetch_evicting(bench: &mut Bench) -> Result<Vec<Row>> {
    let other = Data::new(bench.data.runtime(), bench.size)?;
    let row = bench.throughput(Baseline::BothWays, FEW_PAIRS, |Bench { data, size, .. }| {
        other.place(Location::Device(0))?;
        let before = data.runtime().counters();
        let took = time(|| data.place(Location::Device(0)))?;
        let moved = data.runtime().counters().since(&before);
        ensure!(
            [moved.bytes_to_device, moved.bytes_to_host] == [*size as u64; 2],
            "not everything moved: {moved:?}"
        );
        Ok(gigabytes_per_second(*size, took))
    })?;
    other.verify().map(|()| vec![row])
}

pub(super) fn sweep(bench: &mut Bench) -> Result<Vec<Row>> {
    const SWEEPS: usize = 10;
    /// On a GPU a sweep is this many launches, since a single one would evict nothing.
    const SLICES: usize = 32;
    let chunks = bench.size / CHUNK_SIZE / 5 * 5;
    let pool = chunks / 5 * 4;
    let slice = if bench.kind == DeviceKind::Cuda { chunks.div_ceil(SLICES) } else { chunks };
    let optimum = |sweeps| fewest_misses(&(0..chunks).collect::<Vec<_>>().repeat(sweeps), pool);
    let least = (optimum(SWEEPS + 1) - optimum(1)) * CHUNK_SIZE;

    let row = Row::measure("MiB", "the offline optimum (Belady)", FEW_PAIRS, || {
        // A new runtime each time, so that the policy has learned nothing.
        let runtime =
            internal::builder(bench.kind, pool * CHUNK_SIZE).thrash_guard(false).build()?;
        let mut data = Data::new(&runtime, chunks * CHUNK_SIZE)?;
        let mut brought = Vec::new();
        for _ in 0..=SWEEPS {
            for first in data.chunks().step_by(slice) {
                bench.rig.increment(&mut data, first..chunks.min(first + slice))?;
            }
            data.added += 1;
            brought.push(runtime.counters().bytes_to_device);
        }
        data.verify()?;
        Ok(((brought[SWEEPS] - brought[0]) as f64 / MIB as f64, least as f64 / MIB as f64))
    })?;
    Ok(vec![row])
}

/// The misses of a pool that always evicts what is needed last, which is Belady's optimum.
pub fn fewest_misses<T: Eq + std::hash::Hash>(touches: &[T], pool: usize) -> usize {
    let mut upcoming = std::collections::HashMap::new();
    let mut next_use = vec![0; touches.len()];
    for (time, chunk) in touches.iter().enumerate().rev() {
        next_use[time] = upcoming.insert(chunk, time).unwrap_or(touches.len() + time);
    }
    // Each resident is known by the time of its next use.
    let mut residents = BTreeSet::new();
    let miss = |&time: &usize| {
        let missed = !residents.remove(&time);
        if residents.len() == pool {
            residents.pop_last();
        }
        residents.insert(next_use[time]);
        missed
    };
    (0..touches.len()).filter(miss).count()
}

pub(super) fn hot(bench: &mut Bench) -> Result<Vec<Row>> {
    const SHIFTS: usize = 4;
    let pool = bench.size / CHUNK_SIZE / 8;
    let brought = |eviction, touches: &[usize]| {
        let builder = internal::builder(bench.kind, pool * CHUNK_SIZE).thrash_guard(false);
        let data = Data::new(&builder.eviction(eviction).build()?, 2 * pool * CHUNK_SIZE)?;
        data.stream
            .scope(|s| s.launch(1, |_, ()| touches.iter().for_each(|&chunk| data.touch(chunk))))?;
        data.verify().map(|()| data.runtime().counters().bytes_to_device as f64 / MIB as f64)
    };
    let mut random = fastrand::Rng::with_seed(1);
    let row = Row::measure("MiB", "the fifo policy", FEW_PAIRS, || {
        let mut touches = Vec::new();
        for _ in 0..SHIFTS {
            let start = random.usize(..=2 * pool - pool / 2);
            let mut touch = |_| match random.u8(..10) {
                0 => random.usize(..2 * pool),
                _ => start + random.usize(..pool / 2),
            };
            touches.extend((0..16 * pool).map(&mut touch));
        }
        Ok((brought(Eviction::default(), &touches)?, brought(Eviction::Fifo, &touches)?))
    })?;
    Ok(vec![row])
}

pub(super) fn random(bench: &mut Bench) -> Result<Vec<Row>> {
    let small = internal::builder(bench.kind, bench.size / 2).build()?;
    bench.data.place(Location::Host)?;
    let row = Row::measure("ms", "the same with a pool that fits", FEW_PAIRS, || {
        // Longer than the thrash guard stays closed, so that it has to notice again.
        std::thread::sleep(Duration::from_millis(500));
        Ok((gather(&small, bench.size)?, gather(bench.data.runtime(), bench.size)?))
    })?;
    Ok(vec![row])
}

/// The milliseconds that a kernel takes to read one random word for each cache line of `size` new
/// bytes, which start on the host.
fn gather(runtime: &Runtime, size: usize) -> Result<f64> {
    let (data, wrong) = (Data::new(runtime, size)?, AtomicUsize::new(0));
    let words = &data.words[..];
    let kernel = |seed: usize| {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let indices = (0..WORDS / 8).map(|_| random.usize(..words.len()));
        wrong.fetch_add(
            indices.filter(|&index| words[index] != pattern(index)).count(),
            Ordering::Relaxed,
        );
    };
    let took = time(|| {
        Ok(data
            .stream
            .scope(|s| s.launch(data.chunks().len(), |group, ()| kernel(group.index())))?)
    })?;
    ensure!(wrong.into_inner() == 0, "a gather read a wrong word");
    Ok(took.as_secs_f64() * 1e3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_optimum_matches_the_textbook_example() {
        let touches = [7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1];
        assert_eq!(fewest_misses(&touches, 3), 9);
    }
}
