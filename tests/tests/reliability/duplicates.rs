//! Mapping one copy of a chunk that has others.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::{ptr, thread};

use uvm_runtime::Location::Host;
use uvm_runtime::{Advice, Builder, CHUNK_SIZE, Runtime};
use uvm_tests::{DEVICE, WORDS, exact, is_numbered, layout, movers, numbered};

use crate::intercept::Call;
use crate::support::{send, with_userfaultfd};
use crate::usage::{Usage, settle};

/// Writes to the second of three chunks after its frame has arrived and before it is protected.
fn slip_a_write_in(builder: Builder) {
    static TARGET: AtomicUsize = AtomicUsize::new(0);
    Call::PROTECT.intercept(|[_, _, request, ..]| {
        // SAFETY: the caller is waiting in the call, whose request begins with the address.
        let address = unsafe { *ptr::with_exposed_provenance::<usize>(request as usize) };
        if TARGET.compare_exchange(address, 0, Relaxed, Relaxed).is_ok() {
            // SAFETY: the address is that of a live atomic.
            unsafe { &*ptr::with_exposed_provenance::<AtomicU64>(address) }.store(7, Relaxed);
        }
        Ok(())
    });
    let rt = builder.build().unwrap();
    let words = rt.alloc_with(3 * WORDS, |_| AtomicU64::new(1)).unwrap();
    send(&rt, &words, DEVICE);
    rt.advise(&words, Advice::ReadMostly).unwrap();
    TARGET.store(words[WORDS..].as_ptr().expose_provenance(), Relaxed);
    send(&rt, &words, Host);
    assert_eq!((TARGET.load(Relaxed), layout(&rt, &words).as_str()), (0, "*H*"));

    rt.advise(&words, Advice::UnsetReadMostly).unwrap();
    send(&rt, &words, DEVICE);
    assert_eq!([0, WORDS, WORDS + 1].map(|index| words[index].load(Relaxed)), [1, 7, 1]);
}

#[test]
fn a_write_before_the_protection_leaves_one_copy() {
    // A thread can have only one filter that asks.
    with_userfaultfd(|| {
        for mover in movers() {
            thread::spawn(move || slip_a_write_in(exact(3).mover(mover))).join().unwrap();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_write_before_the_protection_is_seen_when_the_other_copy_is_on_a_gpu() {
    with_userfaultfd(|| slip_a_write_in(Runtime::builder().cuda_device(4 * CHUNK_SIZE)));
}

#[test]
#[ignore = "needs a GPU"]
fn duplicating_from_a_gpu_needs_one_spare_frame_for_each_lane() {
    const CHUNKS: usize = 32;
    const LANES: usize = 2;
    static PEAK: AtomicUsize = AtomicUsize::new(0);
    with_userfaultfd(|| {
        Call::PROTECT.intercept(|_| {
            PEAK.fetch_max(Usage::now().frames, Relaxed);
            Ok(())
        });
        let builder = Runtime::builder().cuda_device(CHUNKS * CHUNK_SIZE).copy_lanes(LANES);
        let rt = builder.warm_reserve(CHUNKS * CHUNK_SIZE).build().unwrap();
        let words = numbered(&rt, CHUNKS);
        send(&rt, &words, DEVICE);
        rt.advise(&words, Advice::ReadMostly).unwrap();
        // Frames beyond the reserve are unpinned and freed in the background.
        settle();
        let before = Usage::now().frames;
        send(&rt, &words, Host);
        assert!(layout(&rt, &words) == "*".repeat(CHUNKS) && is_numbered(&words));
        let spare = (PEAK.load(Relaxed) - before) / CHUNK_SIZE;
        assert!((1..=LANES).contains(&spare), "{spare} spare frames");
    });
}
