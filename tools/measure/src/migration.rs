//! The cases that move all the data from one side to the other.

use std::thread;
use std::time::Instant;

use anyhow::Result;
use uvm_runtime::internal;
use uvm_runtime::{Batch, Location};

use super::data::{Data, WORDS};
use super::rig::Baseline;
use super::row::{gigabytes_per_second, quantile, time};
use super::{Bench, Row};

const HOST: Location = Location::Host;
const DEVICE: Location = Location::Device(0);
const PAIRS: usize = 11;
/// For cases whose samples are slow.
pub(super) const FEW_PAIRS: usize = 5;

/// 1, 2, 4 and so on, up to all the cores.
pub(super) fn thread_counts() -> Vec<usize> {
    let cores = internal::machine::cores();
    (0..).map(|power| 1 << power).take_while(|&count| count < cores).chain([cores]).collect()
}

impl Bench {
    /// Compares the throughput that `sample` returns with that of `baseline`.
    pub(super) fn throughput(
        &mut self,
        baseline: Baseline,
        pairs: usize,
        mut sample: impl FnMut(&mut Self) -> Result<f64>,
    ) -> Result<Row> {
        Row::measure("GB/s", self.rig.describe(baseline), pairs, || {
            Ok((sample(self)?, gigabytes_per_second(self.size, self.rig.time(baseline)?)))
        })
    }

    /// Compares `work`, which brings all the data `to` one side, with the best copy.
    fn migration(
        &mut self,
        to: Location,
        work: impl Fn(&mut Data) -> Result<()>,
    ) -> Result<Vec<Row>> {
        Ok(vec![
            self.throughput(Baseline::BestCopy(to), PAIRS, |bench| {
                bench.data.migration(to, &work)
            })?,
        ])
    }
}

fn shuffled(data: &Data) -> Vec<usize> {
    let mut chunks: Vec<usize> = data.chunks().collect();
    fastrand::Rng::with_seed(1).shuffle(&mut chunks);
    chunks
}

fn read_in_order(data: &mut Data) -> Result<()> {
    data.chunks().for_each(|chunk| data.touch(chunk));
    Ok(())
}

pub(super) fn prefetch_to_device(bench: &mut Bench) -> Result<Vec<Row>> {
    bench.migration(DEVICE, |data| data.place(DEVICE))
}

pub(super) fn prefetch_to_host(bench: &mut Bench) -> Result<Vec<Row>> {
    bench.migration(HOST, |data| data.place(HOST))
}

pub(super) fn prefetch_scattered(bench: &mut Bench) -> Result<Vec<Row>> {
    let (data, mut batch) = (&bench.data, Batch::new());
    for chunk in shuffled(data) {
        batch.to_device(data.device(), &data.words, chunk * WORDS..(chunk + 1) * WORDS);
    }
    bench.migration(DEVICE, |data| Ok(data.stream.prefetch_batch(&batch)?.wait()?))
}

pub(super) fn fault_to_host(bench: &mut Bench) -> Result<Vec<Row>> {
    bench.migration(HOST, read_in_order)
}

/// One thread sums every word as it faults.
pub(super) fn fault_and_read(bench: &mut Bench) -> Result<Vec<Row>> {
    let sum = |words: &[u64]| {
        std::hint::black_box(words.iter().fold(0, |sum: u64, &word| sum.wrapping_add(word)));
        Ok(())
    };
    let (Bench { data, rig, size, .. }, mut limits) = (bench, Vec::new());
    let mut row = Row::measure("GB/s", "the same sum with the data on the host", PAIRS, || {
        let faulting = data.migration(HOST, |data| sum(&data.words))?;
        let (words, alone) = (&data.words[..], time(|| sum(&data.words))?);
        // Even a copy that the sum never waits for takes a share of the memory's speed.
        let beside_a_copy = time(|| {
            thread::scope(|scope| {
                scope.spawn(|| sum(words));
                rig.time(Baseline::LoneCopy).map(drop)
            })
        })?;
        limits.push(alone.div_duration_f64(beside_a_copy));
        Ok((faulting, gigabytes_per_second(*size, alone)))
    })?;
    row.details.insert("plain_ratio_beside_a_copy", quantile(&mut limits, 0.5));
    Ok(vec![row])
}

pub(super) fn fault_to_host_write(bench: &mut Bench) -> Result<Vec<Row>> {
    bench.migration(HOST, |data| {
        for index in data.chunks().map(|chunk| chunk * WORDS) {
            let word = data.expected(index);
            *std::hint::black_box(&mut data.words[index]) = word;
        }
        Ok(())
    })
}

pub(super) fn fault_to_device(bench: &mut Bench) -> Result<Vec<Row>> {
    bench.migration(DEVICE, |data| {
        let data = &*data;
        data.stream
            .scope(|s| s.launch(data.chunks().len(), |group, ()| data.touch(group.index())))?;
        Ok(())
    })
}

pub(super) fn fault_random(bench: &mut Bench) -> Result<Vec<Row>> {
    let (order, mut stalls) = (shuffled(&bench.data), Vec::new());
    let mut row = bench.throughput(Baseline::LoneCopy, PAIRS, |bench| {
        bench.data.migration(HOST, |data| {
            for &chunk in &order {
                let started = Instant::now();
                data.touch(chunk);
                stalls.push(started.elapsed().as_secs_f64() * 1e6);
            }
            Ok(())
        })
    })?;
    let stalls = &mut stalls[order.len()..];
    row.details =
        [("p50_stall_us", quantile(stalls, 0.5)), ("p99_stall_us", quantile(stalls, 0.99))].into();
    Ok(vec![row])
}

pub(super) fn fault_vs_textbook(bench: &mut Bench) -> Result<Vec<Row>> {
    let sample = |bench: &mut Bench| bench.data.migration(HOST, read_in_order);
    Ok(vec![bench.throughput(Baseline::Textbook, FEW_PAIRS, sample)?])
}

/// Several host threads share the chunks, and each touches its own in shuffled order.
pub(super) fn fault_threads(bench: &mut Bench) -> Result<Vec<Row>> {
    let order = shuffled(&bench.data);
    let row = |threads: usize| {
        let touch_all = |data: &mut Data| {
            let data = &*data;
            thread::scope(|scope| {
                for share in order.chunks(order.len().div_ceil(threads)) {
                    scope.spawn(|| share.iter().for_each(|&chunk| data.touch(chunk)));
                }
            });
            Ok(())
        };
        let row = bench.throughput(Baseline::BestCopy(HOST), FEW_PAIRS, |bench| {
            bench.data.migration(HOST, touch_all)
        })?;
        Ok(Row { case: format!("-{threads}"), ..row })
    };
    thread_counts().into_iter().map(row).collect()
}

pub(super) fn traced(bench: &mut Bench) -> Result<Vec<Row>> {
    let file = tempfile::NamedTempFile::new()?;
    let mut traced = Data::new(
        &internal::builder(bench.kind, bench.size).trace(file.path()).build()?,
        bench.size,
    )?;
    let row = Row::measure("GB/s", "the same with tracing off", PAIRS, || {
        Ok((traced.migration(HOST, read_in_order)?, bench.data.migration(HOST, read_in_order)?))
    })?;
    traced.verify().map(|()| vec![row])
}

/// The first migration of a new runtime, whose device has yet to get its memory.
pub(super) fn cold(bench: &mut Bench) -> Result<Vec<Row>> {
    let sample = |bench: &mut Bench| {
        let mut data = Data::new(&internal::builder(bench.kind, bench.size).build()?, bench.size)?;
        let rate = data.migration(DEVICE, |data| data.place(DEVICE))?;
        data.verify().map(|()| rate)
    };
    Ok(vec![bench.throughput(Baseline::BestCopy(DEVICE), FEW_PAIRS, sample)?])
}
