//! `cargo bench --bench growth [-- CASE…]`: how the time of `n` operations grows with `n`.
//!
//! Each case is timed at `10n` and at `n`, in a new runtime each time. The ratio is 10 if the
//! operations cost the same however many there are, and 100 if each visits all the others.

use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use anyhow::Result;
use uvm_measure::{Row, Target};
use uvm_runtime::{Access, CHUNK_SIZE, Launch, MIB, Managed, Region, Runtime, Stream};

/// Prepares for `n` operations, and says how long they then take.
type Case = fn(&Runtime, usize) -> Result<Duration>;

/// Each case's name, and its `n`.
const CASES: [(&str, usize, Case); 7] = [
    ("allocations", 2000, allocations),
    ("allocations-in-holes", 2000, allocations_in_holes),
    ("live-loans", 1000, live_loans),
    ("live-holds", 1000, live_holds),
    ("queued-launches", 2000, queued_launches),
    ("frees-beside-launches", 2000, frees_beside_launches),
    ("frees-beside-streams", 100, frees_beside_streams),
];
const PAIRS: usize = 5;
const TARGET: Target = Target::AtMost(15.0);

fn main() -> Result<()> {
    // Cargo passes `--bench`, except when it only checks that this builds and starts.
    let (flags, names): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|arg| arg.starts_with('-'));
    // A name that is unknown here may be another benchmark's.
    let chosen = |name: &str| names.is_empty() || names.iter().any(|known| known == name);
    let cases: Vec<_> = CASES.into_iter().filter(|case| chosen(case.0)).collect();
    if cases.is_empty() || !flags.iter().any(|flag| flag == "--bench") {
        return Ok(());
    }
    println!("{}", Row::HEADING);
    for (name, n, case) in cases {
        let milliseconds = |n| -> Result<f64> {
            let rt = Runtime::builder().thread_device(32 * MIB).build()?;
            Ok(case(&rt, n)?.as_secs_f64() * 1e3)
        };
        let started = Instant::now();
        let pair = || Ok((milliseconds(10 * n)?, milliseconds(n)?));
        let mut row = Row::measure("ms", format!("a tenth as many: {n}"), PAIRS, pair)?;
        row.finish(name, Some(TARGET), started.elapsed());
        println!("{row}");
    }
    Ok(())
}

fn allocations(rt: &Runtime, n: usize) -> Result<Duration> {
    time(|| buffers(rt, n, 1).map(drop))
}

fn allocations_in_holes(rt: &Runtime, n: usize) -> Result<Duration> {
    let _between_the_holes: Vec<_> = buffers(rt, 2 * n, 1)?.into_iter().step_by(2).collect();
    time(|| buffers(rt, n, 2))
}

fn live_loans(rt: &Runtime, n: usize) -> Result<Duration> {
    let device = rt.device(0)?;
    reservations(rt, n, |region| device.lend(&[(region, Access::Read)]))
}

fn live_holds(rt: &Runtime, n: usize) -> Result<Duration> {
    reservations(rt, n, |region| rt.hold(region))
}

/// Reserves `n` small ranges, spread over eight chunks, and then ends the reservations in order.
fn reservations<T>(
    rt: &Runtime,
    n: usize,
    reserve: impl Fn(Region) -> uvm_runtime::Result<T>,
) -> Result<Duration> {
    let data = rt.alloc_with(8 * CHUNK_SIZE, |_| 1u8)?;
    // This does the migration, which is the same for any `n`, before the clock starts.
    drop(reserve((&data).into())?);
    let regions = data.chunks(data.len() / n).take(n).map(Region::of);
    time(|| Ok(regions.map(reserve).collect::<Result<Vec<T>, _>>().map(drop)?))
}

fn queued_launches(rt: &Runtime, n: usize) -> Result<Duration> {
    let (stream, data) = (rt.stream(0)?, buffers(rt, n, 1)?);
    time(|| while_held_up(&stream, || launch_on_each(&stream, &data)))
}

fn frees_beside_launches(rt: &Runtime, n: usize) -> Result<Duration> {
    let (stream, used, unused) = (rt.stream(0)?, buffers(rt, n, 1)?, buffers(rt, n, 1)?);
    while_held_up(&stream, || {
        launch_on_each(&stream, &used);
        let started = Instant::now();
        drop((used, unused));
        started.elapsed()
    })
}

fn frees_beside_streams(rt: &Runtime, n: usize) -> Result<Duration> {
    let streams = (0..n).map(|_| rt.stream(0)).collect::<Result<Vec<_>, _>>()?;
    streams.iter().try_for_each(Stream::synchronize)?;
    time(|| (0..n).try_for_each(|_| buffers(rt, 1, 1).map(drop)))
}

fn buffers(rt: &Runtime, count: usize, chunks: usize) -> Result<Vec<Managed<u8>>> {
    (0..count).map(|_| Ok(rt.zeroed(chunks * CHUNK_SIZE)?)).collect()
}

/// Queues an empty kernel for each buffer, which names only that buffer.
fn launch_on_each(stream: &Stream, buffers: &[Managed<u8>]) {
    for buffer in buffers {
        stream.launch(Launch::new().reads(buffer).only_named(), 1, |_| ());
    }
}

/// Calls `body` while a kernel keeps `stream` from running anything else, and then drains it.
fn while_held_up<T>(stream: &Stream, body: impl FnOnce() -> T) -> Result<T> {
    let gate = Arc::new(Barrier::new(2));
    let waiting = Arc::clone(&gate);
    stream.launch(Launch::new().only_named(), 1, move |_| _ = waiting.wait());
    let result = body();
    gate.wait();
    stream.synchronize()?;
    Ok(result)
}

/// How long `work` takes, not counting the drop of its result.
fn time<T>(work: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let started = Instant::now();
    let _result = work()?;
    Ok(started.elapsed())
}
