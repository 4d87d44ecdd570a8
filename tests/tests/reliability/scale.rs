//! Huge allocations, many allocations and long runs cost only what they use.

use std::collections::VecDeque;

use uvm_runtime::Location::Host;
use uvm_runtime::{
    Access, Advice, CHUNK_SIZE, DEFAULT_BASE, DEFAULT_SPAN, ErrorKind, KIB, MIB, Managed, Mover,
    Runtime,
};
use uvm_tests::{DEVICE, WORDS, exact, is_numbered, layout, numbered};

use crate::support::{send, with_each_mover, with_userfaultfd};
use crate::usage::{Usage, eventually, settle, shuns_huge_pages, threads};

#[test]
fn the_first_and_last_chunk_of_three_tebibytes_migrate() {
    with_each_mover(|mover| {
        let before = Usage::now();
        let rt = exact(2).mover(mover).build().unwrap();
        let mut all = rt.zeroed::<u8>(DEFAULT_SPAN).unwrap();
        assert!(Usage::now().memory < before.memory + 16 * MIB);
        assert_eq!(all.as_ptr().addr(), DEFAULT_BASE);
        assert_eq!(rt.zeroed::<u8>(1).unwrap_err().kind(), ErrorKind::OutOfResources);

        let ends = [0, DEFAULT_SPAN - 1];
        (all[ends[0]], all[ends[1]]) = (3, 5);
        let launched = rt.stream(0).unwrap().scope(|s| {
            s.launch(s.lend(&mut all).tiles(DEFAULT_SPAN), |_, all| all.swap(ends[0], ends[1]));
        });
        launched.unwrap();
        assert_eq!(ends.map(|end| layout(&rt, &all[end..=end])), ["0", "0"]);
        assert_eq!(ends.map(|end| all[end]), [5, 3]);
        assert_eq!(rt.counters().migrations, 4);
        assert_eq!(Usage::now().frames, 4 * CHUNK_SIZE);

        all.discard(..).unwrap();
        assert_eq!(ends.map(|end| all[end]), [0, 0]);
        drop((all, rt));
        settle();
    });
}

#[test]
fn a_hundred_thousand_allocations_leave_nothing_behind() {
    with_each_mover(|mover| {
        let rt = exact(1).mover(mover).warm_reserve(CHUNK_SIZE).build().unwrap();
        let churn = |count: usize| {
            let mut alive = VecDeque::new();
            for index in 0..count {
                let mut bytes = rt.zeroed::<u8>(fastrand::usize(1..3 * CHUNK_SIZE)).unwrap();
                if index % 500 == 0 {
                    assert_eq!(std::mem::replace(&mut bytes[0], 1), 0);
                    rt.advise(&bytes, Advice::ReadMostly).unwrap();
                    continue;
                }
                alive.push_back(bytes);
                if alive.len() > 1000 {
                    alive.swap_remove_back(fastrand::usize(..1000));
                }
            }
        };
        let usage_after = |count| {
            churn(count);
            settle();
            Usage::now()
        };
        let (before, after) = (usage_after(2000), usage_after(100_000));
        assert_no_growth(before, after);
        assert_eq!(rt.zeroed::<u8>(DEFAULT_SPAN).unwrap().as_ptr().addr(), DEFAULT_BASE);
    });
}

#[test]
fn a_hundred_thousand_allocations_can_be_alive_at_once() {
    with_each_mover(|mover| {
        let rt = exact(1).mover(mover).build().unwrap();
        let mut all: Vec<Managed<u8>> = (0..100_000).map(|_| rt.zeroed(1).unwrap()).collect();
        (all[0][0], all[99_999][0]) = (1, 2);
        send(&rt, &all[99_999], DEVICE);
        assert_eq!((all[0][0], all[50_000][0], all[99_999][0]), (1, 0, 2));
    });
}

#[test]
fn memory_stays_within_the_touched_chunks_the_pool_and_the_reserve() {
    const TOUCHED: usize = 12;
    const POOL: usize = 4;
    const RESERVE: usize = 2;
    with_each_mover(|mover| {
        let rt = exact(POOL).mover(mover).warm_reserve(RESERVE * CHUNK_SIZE).build().unwrap();
        let words = numbered(&rt, TOUCHED);
        let within = |chunks: usize| {
            settle();
            let frames = Usage::now().frames / CHUNK_SIZE;
            assert!(frames <= chunks, "{frames} frames, for {chunks} at most");
        };
        for piece in words.chunks(POOL * WORDS) {
            send(&rt, piece, DEVICE);
            within(TOUCHED + RESERVE);
        }
        assert!(is_numbered(&words));
        within(TOUCHED + POOL + RESERVE);
        drop(words);
        within(POOL + RESERVE);
        drop(rt);
        within(0);
    });
}

#[track_caller]
fn assert_no_growth(before: Usage, after: Usage) {
    // Collections keep their room, and a fault's record can outlive its thread.
    let steady = after.heap <= before.heap + 64 * KIB
        && after.memory <= before.memory + 8 * MIB
        && after.frames <= before.frames
        && after.small_frames <= before.small_frames
        && after.mappings <= before.mappings + 16
        && after.descriptors == before.descriptors;
    assert!(steady, "from {before:?}\nto {after:?}");
}

/// A little of everything that a program does, in the same order each time.
fn work(rt: &Runtime, kept: &mut Managed<u64>) {
    let stream = rt.stream(0).unwrap();
    let mut passing = rt.zeroed::<u64>(WORDS).unwrap();
    let flag = rt.host_buffer::<u8>(1).unwrap();
    let launched = stream.scope(|s| {
        s.launch(s.lend(kept).tiles(3 * WORDS), |_, all| {
            all.iter_mut().step_by(WORDS).for_each(|word| *word += 1 + u64::from(flag[0]));
        });
    });
    launched.unwrap();
    passing[0] = kept[0];
    drop(rt.device(0).unwrap().lend(&[((&passing).into(), Access::Write)]).unwrap());
    rt.advise(&*kept, Advice::ReadMostly).unwrap();
    for place in [DEVICE, Host] {
        stream.prefetch(&*kept, place).unwrap().wait().unwrap();
    }
    kept[1] = kept[WORDS];
    rt.advise(&*kept, Advice::UnsetReadMostly).unwrap();
    drop(passing.hold(..).unwrap());
    passing.discard(..).unwrap();
}

#[test]
fn a_long_run_gains_no_memory_descriptors_threads_or_mappings_and_loses_no_huge_pages() {
    const ROUNDS: u64 = 250;
    with_each_mover(|mover| {
        let rt = exact(2).mover(mover).warm_reserve(64 * MIB).build().unwrap();
        // Every frame that the run can need gets its pages now.
        let spare = numbered(&rt, 8);
        send(&rt, &spare, DEVICE);
        drop(spare);
        let mut kept = rt.zeroed::<u64>(3 * WORDS).unwrap();
        let mut usage_after = |rounds| {
            (0..rounds).for_each(|_| work(&rt, &mut kept));
            settle();
            (Usage::now(), threads("comm").len())
        };
        let ((before, running), (after, _)) = (usage_after(20), usage_after(ROUNDS));
        assert_no_growth(before, after);
        eventually("the streams' threads have ended", || threads("comm").len() <= running);
        assert!(kept.iter().step_by(WORDS).all(|&word| word == 20 + ROUNDS));
        assert!(rt.counters().migrations > 5 * ROUNDS);
    });
}

#[test]
fn a_host_that_writes_is_spared_the_clearing_of_huge_pages_and_keeps_its_own() {
    with_userfaultfd(|| {
        let rt = exact(8).mover(Mover::Mremap).warm_reserve(64 * MIB).build().unwrap();
        let mut data = numbered(&rt, 8);
        let mut round = |writes: bool| {
            send(&rt, &data, DEVICE);
            let is_spared = shuns_huge_pages(data.as_ptr().addr());
            for index in (0..data.len()).step_by(WORDS) {
                match writes {
                    true => *std::hint::black_box(&mut data[index]) = index as u64,
                    false => assert_eq!(data[index], index as u64),
                }
            }
            is_spared
        };
        round(true);
        let before = Usage::now();
        assert!(round(true) && round(false));
        assert!(Usage::now().small_frames <= before.small_frames);
        assert!((0..8).any(|_| !round(false)), "reads pay for it for ever");
        assert!(is_numbered(&data));
    });
}
