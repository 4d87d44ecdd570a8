//! Loans never wait for each other in a circle, and never stand in the way without cause.

use std::sync::Barrier;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use uvm_runtime::{Access, Advice, Batch, CHUNK_SIZE, Loan, Region, Result, Runtime};
use uvm_tests::{DEVICE, WORDS, exact, is_numbered, layout, numbered};

use crate::intercept::Gate;
use crate::support::{amid, isolated, send};
use crate::usage::settle;

fn lend(rt: &Runtime, device: usize, region: impl Into<Region>) -> Result<Loan> {
    rt.device(device)?.lend(&[(region.into(), Access::Read)])
}

/// Has two threads each lend one chunk and then call `next`. Returns how many of those calls failed.
fn cross(rt: &Runtime, words: &[u64], next: impl Fn(usize) -> Result<()> + Sync) -> usize {
    let both = Barrier::new(2);
    let borrow = |index: usize| {
        let _loan = lend(rt, 0, &words[index * WORDS..][..WORDS]).unwrap();
        both.wait();
        next(index)
    };
    thread::scope(|threads| {
        let borrowers = [0, 1].map(|index| threads.spawn(move || borrow(index)));
        borrowers.into_iter().filter_map(|borrower| borrower.join().unwrap().err()).count()
    })
}

#[test]
fn two_threads_that_each_need_the_others_loan_to_end_do_not_both_wait() {
    isolated(|| {
        let rt = exact(2).thread_device(2 * CHUNK_SIZE).build().unwrap();
        let words = numbered(&rt, 4);
        let chunk = |index: usize| &words[index * WORDS..][..WORDS];
        // One goes on without the room that it wanted.
        assert_eq!(cross(&rt, &words, |index| lend(&rt, 0, chunk(2 + index)).map(drop)), 0);
        assert!(cross(&rt, &words, |index| lend(&rt, 1, chunk(1 - index)).map(drop)) > 0);
        assert!(cross(&rt, &words, |index| rt.hold(chunk(1 - index)).map(drop)) > 0);
        assert!(is_numbered(&words));
    });
}

#[test]
fn a_loan_to_one_device_does_not_pin_a_copy_on_another() {
    isolated(|| {
        let rt = exact(1).thread_device(CHUNK_SIZE).build().unwrap();
        let (shared, other) = (numbered(&rt, 1), numbered(&rt, 1));
        rt.advise(&shared, Advice::ReadMostly).unwrap();
        send(&rt, &shared, DEVICE);
        let _loans = (lend(&rt, 1, &shared).unwrap(), lend(&rt, 0, &other).unwrap());
        assert_eq!(layout(&rt, &other), "0");
        assert!(is_numbered(&shared) && is_numbered(&other));
    });
}

#[test]
fn loans_to_two_full_devices_always_get_their_room() {
    isolated(|| {
        let rt = exact(1).thread_device(CHUNK_SIZE).build().unwrap();
        let words = numbered(&rt, 3);
        let borrow = || {
            let chunk = &words[fastrand::usize(..3) * WORDS..][..WORDS];
            drop(lend(&rt, fastrand::usize(..2), chunk).unwrap());
        };
        amid(2, borrow, || (0..400).for_each(|_| borrow()));
        assert!(is_numbered(&words));
    });
}

#[test]
fn two_loans_that_swap_chunks_between_full_devices_both_get_in() {
    isolated(|| {
        let gate = Gate::install();
        let rt = exact(1).thread_device(CHUNK_SIZE).build().unwrap();
        let (buffers, stream) = ([numbered(&rt, 1), numbered(&rt, 1)], rt.stream(0).unwrap());
        let mut batch = Batch::new();
        for (device, buffer) in rt.devices().zip(&buffers) {
            batch.to_device(&device, buffer, ..);
        }
        let swap = |index: usize| drop(lend(&rt, 1 - index, &buffers[index]).unwrap());
        // Both loans claim their chunks before either can move.
        thread::scope(|threads| {
            gate.halfway(
                || stream.prefetch_batch(&batch).unwrap(),
                |_| {
                    (0..2).for_each(|index| _ = threads.spawn(move || swap(index)));
                    settle();
                },
            );
        });
        assert_eq!(buffers.each_ref().map(|buffer| layout(&rt, buffer)), ["1", "0"]);
        assert!(buffers.iter().all(|buffer| is_numbered(buffer)));
    });
}

#[test]
fn a_read_mostly_range_that_is_lent_to_a_thread_device_can_still_be_written() {
    isolated(|| {
        let rt = exact(1).build().unwrap();
        let word = rt.alloc_with(1, |_| AtomicU64::new(1)).unwrap();
        rt.advise(&word, Advice::ReadMostly).unwrap();
        let loan = lend(&rt, 0, &word).unwrap();
        word[0].fetch_add(1, Relaxed);
        drop(loan);
        assert_eq!(word[0].load(Relaxed), 2);
    });
}
