//! A GPU reaches on the host whatever is not worth having in its own memory, or cannot be there.
//!
//! Any running kernel keeps memory that is in place from moving, so each test has a process of its own.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread;
use std::time::Duration;

use uvm_runtime::{
    Access, Advice, CHUNK_SIZE, CudaDevice, DeviceKind, ErrorKind, Launch, Location, Region,
    Runtime, TIB,
};
use uvm_tests::{Child, DEVICE, WORDS, layout, present_pages};

use crate::kit::{Kit, is_numbered};

/// The capacity, in chunks, of a pool whose extents are four chunks.
const WITH_EXTENTS: usize = 128;

fn on_gpu(chunks: usize, test: impl FnOnce(Kit)) {
    Child::new().unprivileged().check(|| test(Kit::new(DeviceKind::Cuda, chunks)));
}

fn in_place(kit: &Kit, region: impl Into<Region>) -> usize {
    kit.rt.query(region).unwrap().bytes_in_place / CHUNK_SIZE
}

/// The chunks that migrate while `work` runs.
fn migrations(kit: &Kit, work: impl FnOnce()) -> u64 {
    let before = kit.rt.counters();
    work();
    kit.rt.counters().since(&before).migrations
}

#[test]
#[ignore = "needs a GPU"]
fn a_launch_larger_than_the_pool_settles_on_a_resident_part() {
    on_gpu(WITH_EXTENTS, |kit| {
        let (stale, x) = (kit.numbered(10), kit.numbered(2 * WITH_EXTENTS + 3));
        kit.add(&stale, 1).wait().unwrap();
        kit.add(&x, 1).wait().unwrap();
        let before = kit.rt.counters();
        assert_eq!(migrations(&kit, || (0..3).for_each(|_| kit.add(&x, 1).wait().unwrap())), 0);
        let outside = WITH_EXTENTS + 3;
        assert_eq!(
            (kit.rt.query(&x).unwrap().bytes_at(DEVICE), in_place(&kit, &x)),
            (WITH_EXTENTS * CHUNK_SIZE, outside)
        );
        assert_eq!(
            kit.rt.counters().since(&before).bytes_in_place,
            (3 * outside * CHUNK_SIZE) as u64
        );
        assert!(is_numbered(&x, 4) && is_numbered(&stale, 1));
        // The host has taken everything back, and written nothing.
        kit.add(&x, 1).wait().unwrap();
        assert!(is_numbered(&x, 5));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn prefetch_and_preferred_location_choose_the_resident_part() {
    on_gpu(2, |kit| {
        let x = kit.numbered(6);
        let launch = || kit.add(&x, 1).wait().map(|()| layout(&kit.rt, &x)).unwrap();
        assert_eq!(launch(), "00HHHH");
        kit.stream.prefetch(&x[4 * WORDS..], DEVICE).unwrap();
        assert_eq!(launch(), "HHHH00");
        kit.rt.advise(&x[2 * WORDS..3 * WORDS], Advice::PreferredLocation(DEVICE)).unwrap();
        assert_eq!([launch(), launch()], ["HH0H0H"; 2]);
        assert!(is_numbered(&x, 4));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_launch_or_loan_of_everything_follows_pointers_beyond_the_pool() {
    on_gpu(2, |kit| {
        let buffers = [3, 1, 4].map(|chunks| kit.rt.zeroed::<AtomicU64>(chunks * WORDS).unwrap());
        let node = |n: usize| &buffers[n % 3][n * 7919 % (buffers[n % 3].len() / 2) * 2..][..2];
        for n in 0..200 {
            let next = if n < 199 { node(n + 1).as_ptr().expose_provenance() as u64 } else { 0 };
            node(n)
                .iter()
                .zip([n as u64, next])
                .for_each(|(word, value)| word.store(value, Relaxed));
        }
        assert_eq!(kit.walk(node(0)), 199 * 100);

        let loan = kit.stream.device().lend_all().unwrap();
        buffers.iter().for_each(|buffer| {
            kit.add_as(Launch::new().only_named(), 1, buffer, 1).wait().unwrap()
        });
        drop(loan);
        assert_eq!([0, 1, 2].map(|n| node(n)[0].load(Relaxed)), [1, 2, 3]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn advice_keeps_data_on_the_host_but_a_loan_that_fits_is_resident() {
    on_gpu(WITH_EXTENTS, |kit| {
        for (advice, withdrawal) in [
            (Advice::AccessedBy(0), Advice::UnsetAccessedBy(0)),
            (Advice::PreferredLocation(Location::Host), Advice::UnsetPreferredLocation),
        ] {
            let x = kit.numbered(6);
            kit.rt.advise(&x[4 * WORDS..], advice).unwrap();
            let launch = || kit.add(&x, 1).wait().map(|()| layout(&kit.rt, &x)).unwrap();
            assert_eq!(launch(), "0000HH");
            drop(kit.stream.device().lend(&[((&x).into(), Access::Write)]).unwrap());
            assert_eq!((launch(), in_place(&kit, &x)), ("000000".into(), 0));
            // An extent is all in one place, so the chunk that the host took is joined by the other.
            assert_eq!(x[5 * WORDS].load(Relaxed), 5 * WORDS as u64 + 2);
            assert_eq!(launch(), "0000HH");
            kit.rt.advise(&x, withdrawal).unwrap();
            assert_eq!(launch(), "000000");
            assert!(is_numbered(&x, 4));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_held_range_is_reached_in_place_and_stays_usable() {
    on_gpu(WITH_EXTENTS, |kit| {
        let (x, flags) = (kit.numbered(6), kit.flags());
        kit.add(&x, 1).wait().unwrap();
        let held = kit.rt.hold(&x[..1]).unwrap();
        kit.add(&x, 1).wait().unwrap();
        assert_eq!(
            (layout(&kit.rt, &x).as_str(), present_pages(&x[..WORDS])),
            ("HHHH00", CHUNK_SIZE / 4096)
        );

        let running = kit.linger(Launch::new().writes(&x), &flags);
        let seen = x[0].load(Relaxed);
        // Once the hold has ended, a touch waits for the kernel like any other.
        drop(held);
        let present = present_pages(&x);
        flags[1].store(1, SeqCst);
        assert_eq!((seen, present, running.wait()), (2, 0, Ok(())));
        assert!(is_numbered(&x, 2));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_touch_of_memory_in_place_waits_for_the_kernel() {
    on_gpu(1, |kit| {
        let (x, flags) = (kit.numbered(2), kit.flags());
        kit.linger(Launch::new().writes(&x), &flags);
        thread::scope(|scope| {
            let toucher = scope.spawn(|| (x[WORDS].load(SeqCst), flags[1].load(SeqCst)));
            thread::sleep(Duration::from_millis(100));
            flags[1].store(1, SeqCst);
            assert_eq!(toucher.join().unwrap(), (WORDS as u64, 1));
        });
        assert_eq!(layout(&kit.rt, &x), "0H");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_thrash_guard_stops_a_shared_word_from_dragging_its_chunk() {
    Child::new().unprivileged().check(|| {
        for guarded in [true, false] {
            let kit =
                Kit::with(Runtime::builder().cuda_device(4 * CHUNK_SIZE).thrash_guard(guarded));
            let word = kit.rt.zeroed::<AtomicU64>(1).unwrap();
            let take_turns = |rounds| {
                for _ in 0..rounds {
                    word[0].fetch_add(1, Relaxed);
                    kit.add(&word, 1).wait().unwrap();
                }
            };
            take_turns(5);
            let before = kit.rt.counters();
            take_turns(6);
            let since = kit.rt.counters().since(&before);
            assert_eq!((since.migrations, since.faults), if guarded { (0, 0) } else { (12, 6) });
            assert_eq!(word[0].load(Relaxed), 22);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn nothing_waits_for_a_running_kernel_to_move_discard_or_free_what_is_in_place() {
    Child::new().unprivileged().check(|| {
        let kit =
            Kit::with(Runtime::builder().cuda_device(2 * CHUNK_SIZE).thread_device(2 * CHUNK_SIZE));
        let (other, flags, mut x) = (kit.sibling(), kit.flags(), kit.numbered(3));
        let add = |words: &[AtomicU64]| {
            other.add_as(Launch::new().writes(words).only_named(), 1, words, 1).wait()
        };
        kit.rt.advise(&x, Advice::AccessedBy(0)).and_then(|()| add(&x)).unwrap();
        kit.rt.advise(&x, Advice::UnsetAccessedBy(0)).unwrap();

        // A panic would wait for the kernel for ever, so it is stopped before anything is checked.
        let running = kit.linger(Launch::new().only_named(), &flags);
        let prefetched =
            [DEVICE, Location::Device(1)].map(|to| other.stream.prefetch(&x[..WORDS], to)?.wait());
        let (discarded, before) = (x.discard(2 * WORDS..), layout(&kit.rt, &x));
        let (added, after) = (add(&x), layout(&kit.rt, &x));
        let is_right = is_numbered(&x[..2 * WORDS], 2)
            && x[2 * WORDS..].iter().all(|word| word.load(Relaxed) == 1);
        let address = x.as_ptr();
        drop(x);
        let y = kit.numbered(3);
        let again = add(&y);
        flags[1].store(1, SeqCst);

        assert_eq!(
            (prefetched, discarded, added, again),
            ([Ok(()), Ok(())], Ok(()), Ok(()), Ok(()))
        );
        assert_eq!((before.as_str(), after.as_str(), running.wait()), ("1H.", "HHH", Ok(())));
        assert!(is_right && is_numbered(&y, 1) && y.as_ptr() != address);
        // The addresses come back once the GPU has let go of them.
        while kit.rt.zeroed::<AtomicU64>(3 * WORDS).unwrap().as_ptr() != address {
            thread::sleep(Duration::from_millis(20));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn what_the_host_cannot_pin_or_back_is_refused_with_both_sizes_and_nothing_is_lost() {
    Child::new().unprivileged().check(|| {
        let device = CudaDevice::new(0).capacity(2 * CHUNK_SIZE).pinned_limit(4 * CHUNK_SIZE);
        let kit = Kit::with(Runtime::builder().device(device));
        let (x, y) = (kit.numbered(7), kit.numbered(6));
        kit.add(&x, 1);
        let error = kit.stream.synchronize().unwrap_err();
        assert!(
            error.kind() == ErrorKind::OutOfHostMemory
                && error.to_string().contains("10 MiB")
                && error.to_string().contains("8 MiB"),
            "{error}"
        );
        assert_eq!(kit.rt.counters().migrations, 0);
        // Each of these needs the whole limit, so whatever else was pinned must give way.
        for words in [&y, &x[..6 * WORDS], &y] {
            kit.add(words, 1).wait().unwrap();
        }
        let buffer = kit.rt.host_buffer::<u8>(4 * CHUNK_SIZE).unwrap();
        // Advice cannot be followed now, which is no reason to refuse a launch that fits.
        kit.rt.advise(&x, Advice::AccessedBy(0)).unwrap();
        kit.add_every(WORDS, &x[5 * WORDS..], 0).wait().unwrap();
        drop(buffer);
        assert!(is_numbered(&x[..6 * WORDS], 1) && is_numbered(&y, 2));

        let kit = Kit::with(
            Runtime::builder()
                .device(CudaDevice::new(0).capacity(CHUNK_SIZE).pinned_limit(usize::MAX)),
        );
        let vast = kit.rt.zeroed::<u8>(2 * TIB).unwrap();
        let error = kit.stream.device().lend_all().unwrap_err();
        assert!(
            error.kind() == ErrorKind::OutOfHostMemory && error.to_string().contains("available"),
            "{error}"
        );
        assert_eq!(vast[TIB], 0);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn checking_catches_a_stray_access_to_what_was_in_place() {
    Child::new().env("UVM_CHECK", "1").check(|| {
        let kit = Kit::new(DeviceKind::Cuda, 1);
        let x = kit.numbered(2);
        kit.add(&x, 1).wait().unwrap();
        let stray = kit.add_as(Launch::new().writes(&x[..WORDS]), 1, &x, 1);
        assert_eq!(stray.wait().unwrap_err().kind(), ErrorKind::DeviceError);
    });
}
