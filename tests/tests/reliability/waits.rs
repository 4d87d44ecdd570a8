//! Whatever waits for a loan gets its turn, or is told that it never will.

use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{hint, thread};

use nix::sys::signal::Signal;
use uvm_runtime::{Access, CHUNK_SIZE, ErrorKind, Loan, Runtime};
use uvm_tests::{Child, WORDS, exact, layout, numbered};

use crate::support::{READY, amid, assert_error, assert_killed, isolated};
use crate::usage::settle;

#[track_caller]
fn lend(rt: &Runtime, words: &[u64]) -> Loan {
    rt.device(0).unwrap().lend(&[(words.into(), Access::Write)]).unwrap()
}

fn gpu() -> Runtime {
    Runtime::builder().cuda_device(4 * CHUNK_SIZE).build().unwrap()
}

#[test]
fn a_hold_and_a_large_loan_get_their_turn_among_loans_that_always_overlap() {
    isolated(|| {
        let rt = exact(2).build().unwrap();
        let (words, made) = (numbered(&rt, 3), AtomicUsize::new(0));
        // Each loan lasts until two more have been made, or until it is plain that none is coming.
        let overlap = || {
            let (_loan, turn) = (lend(&rt, &words[..WORDS]), made.fetch_add(1, SeqCst));
            (0..50)
                .take_while(|_| made.load(SeqCst) < turn + 3)
                .for_each(|_| thread::sleep(Duration::from_millis(1)));
        };
        amid(4, overlap, || {
            for _ in 0..3 {
                let start = made.load(SeqCst);
                while made.load(SeqCst) < start + 8 {
                    thread::yield_now();
                }
                drop(rt.hold(&words[..1]).unwrap());
                let _loan = lend(&rt, &words[WORDS..]);
                assert_eq!(layout(&rt, &words), "H00");
            }
        });
    });
}

#[test]
fn a_waiting_hold_does_not_stop_the_work_that_its_loan_is_waiting_for() {
    isolated(|| {
        let rt = exact(1).build().unwrap();
        let words = numbered(&rt, 1);
        thread::scope(|threads| {
            let _loan = lend(&rt, &words);
            threads.spawn(|| drop(rt.hold(&words).unwrap()));
            settle();
            threads.spawn(|| drop(lend(&rt, &words))).join().unwrap();
        });
    });
}

#[test]
fn loans_succeed_beside_brief_holds() {
    isolated(|| {
        let rt = exact(1).build().unwrap();
        let words = numbered(&rt, 1);
        amid(
            1,
            || drop(rt.hold(&words).unwrap()),
            || (0..500).for_each(|_| drop(lend(&rt, &words))),
        );
    });
}

#[test]
#[ignore = "needs a GPU"]
fn two_threads_that_touch_each_others_loans_abort_and_name_both() {
    let ended = Child::new().unprivileged().run(|| {
        let (rt, both) = (gpu(), Barrier::new(2));
        let words = [numbered(&rt, 1), numbered(&rt, 1)];
        let touch = |_loan: Loan, index: usize| (both.wait(), hint::black_box(words[index][0]));
        println!("{READY}");
        thread::scope(|threads| {
            threads.spawn(|| touch(lend(&rt, &words[0]), 1));
            threads.spawn(|| touch(lend(&rt, &words[1]), 0));
        });
    });
    let first = line!() - 4;
    let named =
        [first, first + 1].map(|line| ended.output.contains(&format!("{}:{line}", file!())));
    assert_eq!(named, [true; 2], "{ended:?}");
    assert_killed(ended, Signal::SIGABRT, "would wait for ever");
}

#[test]
#[ignore = "needs a GPU"]
fn a_call_fails_rather_than_a_touch_that_it_waits_for() {
    isolated(|| {
        let (rt, both) = (gpu(), Barrier::new(2));
        let (first, second) = (numbered(&rt, 1), numbered(&rt, 1));
        for touch_first in [true, false] {
            let go = |early| (both.wait(), (early != touch_first).then(settle));
            thread::scope(|threads| {
                threads.spawn(|| {
                    let _loan = lend(&rt, &first);
                    go(true);
                    assert_eq!(hint::black_box(&second)[1], 1);
                });
                let _loan = lend(&rt, &second);
                go(false);
                assert_error(
                    &rt.hold(&first).unwrap_err(),
                    ErrorKind::InvalidOperation,
                    "end the loan first",
                );
            });
        }
    });
}

/// A touch and a hold each wait for a loan of their own, so there are two warnings.
#[test]
#[ignore = "needs a GPU"]
fn a_long_wait_for_a_loan_that_nobody_is_ending_warns_once_with_its_line() {
    let ended = Child::new().unprivileged().run(|| {
        let rt = gpu();
        let (touched, held) = (numbered(&rt, 1), numbered(&rt, 1));
        thread::scope(|threads| {
            let _first = lend(&rt, &touched);
            let _second = lend(&rt, &held);
            (0..2).for_each(|_| _ = threads.spawn(|| assert_eq!(hint::black_box(&touched)[1], 1)));
            (0..2).for_each(|_| _ = threads.spawn(|| drop(rt.hold(&held).unwrap())));
            thread::sleep(Duration::from_secs(14));
        });
    });
    let first = line!() - 7;
    let warnings =
        [first, first + 1].map(|line| ended.output.matches(&format!("{}:{line}", file!())).count());
    assert!(ended.status.success() && warnings == [1, 1], "{ended:?}");
}
