//! No write is lost, whatever runs at once.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use uvm_runtime::{Advice, CHUNK_SIZE, Location, Mover, Runtime, ThreadDevice};
use uvm_tests::{Child, WORDS, movers};

const CHUNKS: usize = 12;
/// Counters are spread through each chunk, so that some lie ahead of a copy and some behind it.
const PER_CHUNK: usize = 8;
const COUNTERS: usize = CHUNKS * PER_CHUNK;

/// Adds to random counters, and to a tally of the same in ordinary memory.
fn add(counters: &[AtomicU64], tally: &[AtomicU64]) {
    for _ in 0..8 {
        let chunk = fastrand::usize(..CHUNKS);
        for _ in 0..2000 {
            let counter = chunk * PER_CHUNK + fastrand::usize(..PER_CHUNK);
            counters[counter * WORDS / PER_CHUNK].fetch_add(1, Relaxed);
            tally[counter].fetch_add(1, Relaxed);
        }
    }
}

fn every_sum_is_exact(mover: Mover, advice: Option<Advice>) {
    let device = ThreadDevice::new(3 * CHUNK_SIZE).workers(3);
    let builder = Runtime::builder().device(device.clone()).device(device);
    let rt = builder.mover(mover).thrash_guard(false).build().unwrap();
    let counters = rt.zeroed::<AtomicU64>(CHUNKS * WORDS).unwrap();
    advice.into_iter().for_each(|advice| rt.advise(&counters, advice).unwrap());
    let tally: Vec<_> = (0..COUNTERS).map(|_| AtomicU64::new(0)).collect();
    let stop = AtomicBool::new(false);
    let until_stopped = |work: &dyn Fn()| {
        while !stop.load(Relaxed) {
            work();
        }
    };

    thread::scope(|threads| {
        let (rt, counters, tally) = (&rt, &counters, &tally);
        for device in 0..2 {
            threads.spawn(move || until_stopped(&|| add(counters, tally)));
            threads.spawn(move || {
                let stream = rt.stream(device).unwrap();
                until_stopped(&|| {
                    _ = stream.scope(|s| s.launch(3, |_, ()| add(counters, tally))).unwrap()
                });
            });
        }
        // A reader, so that read-mostly chunks are duplicated and mapped while others write.
        threads.spawn(move || {
            until_stopped(&|| {
                _ = std::hint::black_box(counters[fastrand::usize(..CHUNKS) * WORDS].load(Relaxed))
            });
        });
        let stream = rt.stream(0).unwrap();
        while rt.counters().migrations < 4000 || rt.counters().evictions < 200 {
            let first = fastrand::usize(..CHUNKS - 2) * WORDS;
            let to = fastrand::choice([Location::Host, Location::Device(0), Location::Device(1)]);
            stream
                .prefetch(&counters[first..first + 3 * WORDS], to.unwrap())
                .unwrap()
                .wait()
                .unwrap();
        }
        stop.store(true, Relaxed);
    });

    let sums: Vec<_> =
        counters.iter().step_by(WORDS / PER_CHUNK).map(|sum| sum.load(Relaxed)).collect();
    let expected: Vec<_> = tally.into_iter().map(AtomicU64::into_inner).collect();
    assert_eq!(sums, expected, "with {mover}");
    let totals = rt.counters();
    assert!(totals.device_faults > 0 && totals.faults > totals.device_faults, "{totals:?}");
    assert!(totals.peak_device_bytes <= 3 * CHUNK_SIZE as u64);
}

#[test]
fn host_threads_and_two_devices_add_to_counters_that_keep_moving() {
    Child::new()
        .unprivileged()
        .check(|| movers().into_iter().for_each(|mover| every_sum_is_exact(mover, None)));
}

#[test]
fn the_same_while_reads_keep_duplicating_them() {
    let advice = Some(Advice::ReadMostly);
    Child::new().check(|| movers().into_iter().for_each(|mover| every_sum_is_exact(mover, advice)));
}
