//! A long scan has its next window fetched in the background, and nothing else can tell.

use std::hint::black_box;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use uvm_runtime::{CHUNK_SIZE, Location, Managed, Runtime};
use uvm_tests::{DEVICE, WORDS, is_numbered, layout, numbered};

const CHUNKS: usize = 160;
/// A scan's windows have 1, 1, 4 and 32 chunks, and the leads after them 32 each, unless
/// it overtakes them.
const EARNING: usize = 38;

fn on_the_device() -> (Runtime, Managed<u64>) {
    let rt = Runtime::builder().thread_device(CHUNKS * CHUNK_SIZE).read_ahead(64).build().unwrap();
    let x = numbered(&rt, CHUNKS);
    rt.stream(0).unwrap().prefetch(&x, DEVICE).unwrap().wait().unwrap();
    (rt, x)
}

/// Stands for the work on one chunk, without which nothing is fetched in the background.
fn work() {
    thread::sleep(Duration::from_micros(200));
}

fn scan(x: &[u64], chunks: impl Iterator<Item = usize>) {
    for chunk in chunks {
        assert_eq!(black_box(x[chunk * WORDS]), (chunk * WORDS) as u64);
        work();
    }
}

#[test]
fn the_link_stays_one_window_in_front_of_a_scan_in_either_direction() {
    let (rt, x) = on_the_device();
    let on_host = |count| "H".repeat(count) + &"0".repeat(CHUNKS - count);
    scan(&x, 0..EARNING);
    assert_eq!(layout(&rt, &x), on_host(EARNING + 32));
    scan(&x, EARNING..EARNING + 32);
    assert_eq!(layout(&rt, &x), on_host(EARNING + 64));

    rt.stream(0).unwrap().prefetch(&x, DEVICE).unwrap().wait().unwrap();
    let before = rt.counters();
    scan(&x, (0..CHUNKS).rev());
    let counted = rt.counters().since(&before);
    assert_eq!((counted.migrations, counted.remap_faults), (CHUNKS as u64, 0));
    assert!(counted.faults <= 4 + (CHUNKS - EARNING).div_ceil(32) as u64);
    assert!(is_numbered(&x));
}

#[test]
fn what_is_fetched_ahead_cannot_undo_a_later_prefetch() {
    let (rt, x) = on_the_device();
    let stream = rt.stream(0).unwrap();
    for end in [EARNING, EARNING + 1, EARNING + 33].repeat(3) {
        scan(&x, 0..end);
        stream.prefetch(&x, DEVICE).unwrap().wait().unwrap();
        assert_eq!(rt.query(&x).unwrap().bytes_at(Location::Host), 0);
    }
    scan(&x, 0..EARNING);
    drop(x);
    assert!(rt.zeroed::<u64>(CHUNKS * WORDS).unwrap().iter().step_by(WORDS).all(|&word| word == 0));
}

#[test]
fn no_write_is_lost_when_scans_race_with_each_other_and_with_prefetches() {
    const ROUNDS: u64 = 12;
    let rt = Runtime::builder().thread_device(CHUNKS * CHUNK_SIZE).read_ahead(64).build().unwrap();
    let x = rt.zeroed::<AtomicU64>(CHUNKS * WORDS).unwrap();
    let add = |chunk: usize| {
        x[chunk * WORDS].fetch_add(1, Relaxed);
        work();
    };
    let (moving, computing) = (rt.stream(0).unwrap(), rt.stream(0).unwrap());
    for round in 0..ROUNDS {
        let [from, to] =
            if round % 2 == 0 { [DEVICE, Location::Host] } else { [Location::Host, DEVICE] };
        moving.prefetch(&x, from).unwrap().wait().unwrap();
        thread::scope(|threads| {
            threads.spawn(|| (0..CHUNKS).rev().for_each(add));
            threads
                .spawn(|| computing.scope(|s| s.launch(CHUNKS, |it, ()| add(it.index()))).unwrap());
            (0..CHUNKS / 2).for_each(add);
            moving.prefetch(&x, to).unwrap();
            (CHUNKS / 2..CHUNKS).for_each(add);
        });
    }
    assert!(x.iter().step_by(WORDS).all(|word| word.load(Relaxed) == 3 * ROUNDS));
}
