//! Chunks go where they are touched, as the kernel's own books confirm.

use std::fs;

use uvm_runtime::{CHUNK_SIZE, DEFAULT_BASE, Location, MIB, Runtime, TIB};
use uvm_tests::{
    Child, DEVICE, WORDS, exact, is_numbered, layout, movers, numbered, present_pages,
};

const CHUNK: u64 = CHUNK_SIZE as u64;

/// The start, end and permissions of each mapping.
fn mappings() -> Vec<(usize, usize, String)> {
    let parse = |line: &str| {
        let (range, rest) = line.split_once(' ').unwrap();
        let (start, end) = range.split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap());
        (start, end, rest[..4].to_owned())
    };
    fs::read_to_string("/proc/self/maps").unwrap().lines().map(parse).collect()
}

#[test]
fn the_range_is_reserved_and_addresses_are_reused() {
    Child::new().unprivileged().check(|| {
        let reserved = (DEFAULT_BASE, DEFAULT_BASE + 3 * TIB, "---p".to_owned());
        assert!(!mappings().contains(&reserved));
        let rt = exact(1).build().unwrap();
        assert_eq!(DEFAULT_BASE, 0x900_0000_0000);
        assert!(mappings().contains(&reserved));

        let mut first = rt.zeroed::<u8>(3 * MIB).unwrap();
        first.fill(7);
        assert!(mappings().contains(&(DEFAULT_BASE + 4 * MIB, reserved.1, reserved.2.clone())));
        drop(first);
        assert!(mappings().contains(&reserved));

        let second = rt.zeroed::<u8>(4 * MIB).unwrap();
        assert_eq!(second.as_ptr().addr(), DEFAULT_BASE);
        assert!(second.iter().all(|&byte| byte == 0), "a recycled frame shows old bytes");
    });
}

#[test]
fn a_chunk_on_the_device_is_absent_for_the_host() {
    for mover in movers() {
        let rt = exact(4).mover(mover).build().unwrap();
        let mut x = numbered(&rt, 3);
        let all = present_pages(&x[..WORDS]);
        assert!(all > 0);

        let touch = |s: &uvm_runtime::Stream, x: &mut [u64]| {
            s.scope(|s| s.launch(s.lend(x).tiles(WORDS), |_, tile| tile[0] += 1)).unwrap()
        };
        touch(&rt.stream(0).unwrap(), &mut x[WORDS..]);
        assert_eq!((layout(&rt, &x).as_str(), present_pages(&x[WORDS..])), ("H00", 0));

        assert_eq!(x[WORDS], WORDS as u64 + 1);
        assert_eq!((layout(&rt, &x).as_str(), present_pages(&x[WORDS..])), ("HH0", all));
        let counters = rt.counters();
        assert_eq!((counters.bytes_to_device, counters.bytes_to_host), (2 * CHUNK, CHUNK));
        assert_eq!((counters.faults, counters.device_faults), (3, 2));
    }
}

#[test]
fn chunks_migrate_between_devices() {
    for mover in movers() {
        let rt = exact(4).thread_device(8 * MIB).mover(mover).build().unwrap();
        let x = numbered(&rt, 3);
        for (device, expected) in [(0, "000"), (1, "111")] {
            let stream = rt.stream(device).unwrap();
            stream.scope(|s| s.launch(1, |_, ()| assert!(is_numbered(&x)))).unwrap();
            assert_eq!(layout(&rt, &x), expected);
        }
        let counters = rt.counters();
        assert_eq!((counters.bytes_between_devices, counters.bytes_to_host), (3 * CHUNK, 0));
        assert!(is_numbered(&x));
    }
}

#[test]
fn a_full_pool_evicts_and_loses_nothing() {
    for mover in movers() {
        let rt = exact(4).mover(mover).build().unwrap();
        let mut x = rt.zeroed::<u64>(10 * WORDS).unwrap();
        let stream = rt.stream(0).unwrap();
        let number = |tile: &mut [u64]| (0..).zip(tile).for_each(|(index, word)| *word = index);
        stream
            .scope(|s| s.launch(s.lend(&mut x).tiles(10 * WORDS), move |_, x| number(x)))
            .unwrap();
        assert_eq!(layout(&rt, &x), "HHHHHH0000");
        let counters = rt.counters();
        assert_eq!((counters.evictions, counters.bytes_to_host), (6, 6 * CHUNK));
        assert_eq!((counters.bytes_to_device, counters.peak_device_bytes), (0, 4 * CHUNK));
        assert!(is_numbered(&x));
    }
}

#[test]
fn read_ahead_follows_a_scan() {
    let rt = Runtime::builder().thread_device(128 * MIB).read_ahead(16).build().unwrap();
    let x = numbered(&rt, 54);
    rt.stream(0).unwrap().prefetch(&x, DEVICE).unwrap().wait().unwrap();
    assert!(is_numbered(&x));
    // Windows of 1, 1, 4, 16, 16 and 16.
    assert_eq!((rt.counters().faults, rt.counters().bytes_to_host), (6, 54 * CHUNK));
}

#[test]
fn a_launch_parks_the_hosts_chunks_without_moving_them() {
    let rt = exact(4).build().unwrap();
    let x = numbered(&rt, 2);
    rt.stream(0).unwrap().scope(|s| s.launch(1, |_, ()| ())).unwrap();
    assert_eq!(present_pages(&x), 0);
    assert!(is_numbered(&x));
    let counters = rt.counters();
    assert_eq!((counters.faults, counters.remap_faults, counters.migrations), (2, 2, 0));
    assert_eq!(rt.query(&x).unwrap().bytes_at(Location::Host), 2 * CHUNK_SIZE);
}
