//! What every kind of device does alike.

use std::io::{Read, Seek, Write};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use uvm_runtime::{
    Access, Advice, Batch, CHUNK_SIZE, DeviceKind, ErrorKind, Launch, Location, Reason, Region,
    Status, Termination,
};
use uvm_tests::{Child, DEVICE, WORDS, layout, present_pages};

use crate::kit::{Kit, MANY, is_numbered};

const CHUNK: u64 = CHUNK_SIZE as u64;

fn moved(kit: &Kit) -> (u64, u64) {
    let counters = kit.rt.counters();
    (counters.bytes_to_device / CHUNK, counters.bytes_to_host / CHUNK)
}

fn sum_below(count: usize) -> u64 {
    (count * (count - 1) / 2) as u64
}

pub(crate) fn a_kernel_takes_its_chunks_and_a_touch_brings_them_back(kind: DeviceKind) {
    let kit = Kit::new(kind, 8);
    let x = kit.numbered(3);
    kit.add(&x, 5).wait().unwrap();
    assert_eq!((layout(&kit.rt, &x).as_str(), present_pages(&x), moved(&kit)), ("000", 0, (3, 0)));
    assert_eq!(x[WORDS].load(Relaxed), WORDS as u64 + 5);
    assert_eq!((layout(&kit.rt, &x).as_str(), moved(&kit)), ("0H0", (3, 1)));
    assert!(is_numbered(&x, 5));
}

pub(crate) fn fresh_memory_reads_as_zero_on_the_device(kind: DeviceKind) {
    let kit = Kit::new(kind, 2);
    assert_eq!(kit.sum(&kit.numbered(2)), sum_below(2 * WORDS));
    let fresh = kit.rt.zeroed::<AtomicU64>(2 * WORDS).unwrap();
    assert_eq!((kit.sum(&fresh), moved(&kit)), (0, (2, 0)));
}

pub(crate) fn stored_pointers_work_on_both_sides(kind: DeviceKind) {
    let kit = Kit::new(kind, 8);
    let buffers = [2, 3].map(|chunks| kit.rt.zeroed::<AtomicU64>(chunks * WORDS).unwrap());
    let node = |n: usize| &buffers[n % 2][n * 5000..][..2];
    for n in 0..100 {
        node(n)[0].store(n as u64, Relaxed);
        node(n)[1].store(
            if n < 99 { node(n + 1).as_ptr().expose_provenance() as u64 } else { 0 },
            Relaxed,
        );
    }
    assert_eq!(kit.walk(node(0)), sum_below(100));
    assert!(layout(&kit.rt, &buffers[1]).starts_with("00"));
}

pub(crate) fn data_four_times_the_budget_cycles_through(kind: DeviceKind) {
    // Large enough for a GPU to use extents, with one that is short.
    let (pool, slice) = if kind == DeviceKind::Cuda { (128, 21) } else { (8, 3) };
    let kit = Kit::new(kind, pool);
    let x = kit.numbered(4 * pool + 1);
    for _ in 0..3 {
        x.chunks(slice * WORDS).for_each(|slice| _ = kit.add(slice, 1));
    }
    kit.stream.synchronize().unwrap();
    let counters = kit.rt.counters();
    assert!(
        counters.evictions >= 9 * pool as u64 && counters.peak_device_bytes <= pool as u64 * CHUNK,
        "{counters:?}"
    );
    assert!(is_numbered(&x, 3));
}

pub(crate) fn a_batch_sends_chunks_both_ways(kind: DeviceKind) {
    let kit = Kit::new(kind, 4);
    let (x, y) = (kit.numbered(4), kit.numbered(4));
    kit.stream.prefetch(&x, DEVICE).unwrap();
    let mut swap = Batch::new();
    swap.to_device(kit.stream.device(), &y, ..).to_host(&x, ..);
    kit.stream.prefetch_batch(&swap).unwrap().wait().unwrap();
    assert_eq!([layout(&kit.rt, &x), layout(&kit.rt, &y)], ["HHHH", "0000"]);
    assert_eq!((moved(&kit), kit.rt.counters().evictions), ((8, 4), 0));
    assert!(is_numbered(&x, 0) && kit.rt.counters().faults == 0 && is_numbered(&y, 0));
}

pub(crate) fn a_batch_larger_than_the_device_fills_it(kind: DeviceKind) {
    let kit = Kit::new(kind, 4);
    let (old, x) = (kit.numbered(2), kit.numbered(6));
    kit.stream.prefetch(&old, DEVICE).unwrap();
    kit.stream.prefetch(&x, DEVICE).unwrap().wait().unwrap();
    assert_eq!([layout(&kit.rt, &old), layout(&kit.rt, &x)], ["HH", "0000HH"]);
    assert!(is_numbered(&old, 0) && is_numbered(&x, 0));
}

pub(crate) fn read_mostly_data_is_duplicated_and_never_copied_back(kind: DeviceKind) {
    let kit = Kit::new(kind, 2);
    let x = kit.numbered(4);
    kit.rt.advise(&x, Advice::ReadMostly).unwrap();
    let (first, second) = x.split_at(2 * WORDS);
    assert_eq!(kit.sum(first) + kit.sum(second), sum_below(4 * WORDS));
    assert!(is_numbered(&x, 0));
    assert_eq!((layout(&kit.rt, &x).as_str(), moved(&kit)), ("HH**", (4, 0)));

    second[0].fetch_add(7, Relaxed);
    assert_eq!(layout(&kit.rt, &x), "HHH*");
    assert_eq!(kit.sum(second), sum_below(4 * WORDS) - sum_below(2 * WORDS) + 7);
    kit.add(second, 1).wait().unwrap();
    assert_eq!(layout(&kit.rt, &x), "HH00");
    assert_eq!(second[0].load(Relaxed), 2 * WORDS as u64 + 8);
    assert_eq!(layout(&kit.rt, &x), "HH*0");
}

pub(crate) fn a_discard_copies_nothing(kind: DeviceKind) {
    let kit = Kit::new(kind, 4);
    let mut x = kit.numbered(3);
    kit.add(&x, 1).wait().unwrap();
    x.discard(1..).unwrap();
    assert_eq!((layout(&kit.rt, &x).as_str(), moved(&kit)), ("0..", (3, 0)));
    assert_eq!(kit.sum(&x[WORDS..]), 0);
    assert!(is_numbered(&x[..WORDS], 1));
}

pub(crate) fn force_host_memory_is_used_in_place(kind: DeviceKind) {
    #[derive(bytemuck::Zeroable)]
    #[repr(align(4096))]
    struct Page([AtomicU64; 512]);

    let kit = Kit::new(kind, 1);
    let large = kit.rt.host_buffer::<AtomicU64>(2 * WORDS).unwrap();
    let mut own = [<Page as bytemuck::Zeroable>::zeroed()];
    let borrowed = kit.rt.use_host_memory(&mut own).unwrap();
    for words in [&large[..], &borrowed[0].0] {
        kit.add(words, 2).wait().unwrap();
        assert!(words.iter().all(|word| word.load(Relaxed) == 2));
    }
    assert_eq!(
        (kit.rt.counters().faults, moved(&kit), layout(&kit.rt, &large).as_str()),
        (0, (0, 0), "HH")
    );
}

pub(crate) fn a_held_range_stays_for_system_calls(kind: DeviceKind) {
    let kit = Kit::new(kind, 4);
    let mut x = kit.rt.alloc_with(2 * CHUNK_SIZE, |index| index as u8).unwrap();
    kit.stream.prefetch(&x, DEVICE).unwrap().wait().unwrap();
    let whole = Region::from(&x);
    let mut held = x.hold_mut(..CHUNK_SIZE).unwrap();
    kit.stream.prefetch(whole, DEVICE).unwrap().wait().unwrap();
    assert_eq!(layout(&kit.rt, whole), "H0");
    drop(kit.stream.device().lend(&[(whole, Access::Read)]).unwrap());
    assert_eq!(layout(&kit.rt, whole), "H0");

    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&held[100..200]).and_then(|()| file.rewind()).unwrap();
    file.read_exact(&mut held[..100]).unwrap();
    drop(held);
    assert!(x[..100].iter().copied().eq(100..200));
}

pub(crate) fn host_writers_race_with_kernels_and_migration(kind: DeviceKind) {
    const CHUNKS: usize = 8;
    const STEP: usize = WORDS / 4;
    let kit = Kit::new(kind, 4);
    let counters = kit.rt.zeroed::<AtomicU64>(CHUNKS * WORDS).unwrap();
    kit.rt.advise(&counters[..2 * WORDS], Advice::ReadMostly).unwrap();
    let tally: Vec<_> = (0..CHUNKS * 4).map(|_| AtomicU64::new(0)).collect();
    let stop = AtomicBool::new(false);
    let pair = || {
        let first = fastrand::usize(..CHUNKS - 1);
        (&counters[first * WORDS..][..2 * WORDS], &tally[first * 4..][..8])
    };
    let host = || {
        while !stop.load(Relaxed) {
            let (words, tally) = pair();
            std::hint::black_box(words[0].load(Relaxed));
            for counter in (0..8).cycle().take(2000) {
                words[counter * STEP].fetch_add(1, Relaxed);
                tally[counter].fetch_add(1, Relaxed);
            }
        }
    };
    let device = || {
        let kit = kit.sibling();
        for _ in 0..300 {
            let (words, tally) = pair();
            kit.add_every(STEP, words, 3);
            tally.iter().for_each(|sum| _ = sum.fetch_add(3, Relaxed));
            let to = if fastrand::bool() { DEVICE } else { Location::Host };
            kit.stream.prefetch(pair().0, to).unwrap();
            kit.stream.synchronize().unwrap();
        }
    };
    thread::scope(|scope| {
        (0..3).for_each(|_| _ = scope.spawn(host));
        let ended = [scope.spawn(device), scope.spawn(device)].map(|device| device.join());
        stop.store(true, Relaxed);
        assert!(ended.iter().all(Result::is_ok));
    });
    let sums: Vec<_> = counters.iter().step_by(STEP).map(|sum| sum.load(Relaxed)).collect();
    assert_eq!(sums, tally.into_iter().map(AtomicU64::into_inner).collect::<Vec<_>>());
    assert!(kit.rt.counters().migrations > 100);
}

pub(crate) fn a_loan_keeps_its_chunks_resident(kind: DeviceKind) {
    let kit = Kit::new(kind, 3);
    let (x, y) = (kit.numbered(2), kit.numbered(2));
    let lend = |words: &[AtomicU64]| kit.stream.device().lend(&[(words.into(), Access::Write)]);
    let loan = lend(&x).unwrap();
    kit.stream.prefetch(&y, DEVICE).unwrap();
    kit.stream.prefetch(&x, Location::Host).unwrap();
    kit.add(&x, 1).wait().unwrap();
    assert_eq!([layout(&kit.rt, &x), layout(&kit.rt, &y)], ["00", "0H"]);
    drop(lend(&y).unwrap());
    assert_eq!([layout(&kit.rt, &x), layout(&kit.rt, &y)], ["00", "0H"]);
    loan.end_after_all().wait().unwrap();
    drop(lend(&y).unwrap());
    assert!(is_numbered(&x, 1) && is_numbered(&y, 0));
}

pub(crate) fn kernels_end_themselves(kind: DeviceKind) {
    use Termination::{Failure, Success};
    let kit = Kit::new(kind, 2);
    let x = kit.numbered(1);
    for (ways, reason, status) in [
        (&[][..], Reason::Completion, 0),
        (&[Success], Reason::ControlledSuccess, 0),
        (&[Failure], Reason::ControlledFailure, -1108),
        (&[Failure, Success], Reason::ControlledFailure, -1108),
    ] {
        let (event, behind) = (kit.end(ways), kit.add(&x, 1));
        assert_eq!(kit.stream.synchronize().map_or_else(|error| error.code(), |()| 0), status);
        assert_eq!((event.reason(), event.status().code()), (Ok(reason), status));
        assert_eq!(event.groups_run().unwrap() == MANY, ways.is_empty());
        assert_eq!(behind.status().code(), if status == 0 { 0 } else { -14 });
    }
    assert!(is_numbered(&x, 2));
}

pub(crate) fn the_host_cancels_a_running_kernel(kind: DeviceKind) {
    let kit = Kit::new(kind, 1);
    let event = kit.linger(Launch::new(), &kit.sibling().flags());
    assert_eq!(event.status(), Status::Running);
    event.cancel().unwrap();
    assert_eq!(
        (event.wait().unwrap_err().kind(), event.reason()),
        (ErrorKind::Cancelled, Ok(Reason::Error))
    );
}

/// In a process of its own: other tests' CUDA calls may wait for the kernel that lingers here.
pub(crate) fn events_order_streams(kind: DeviceKind) {
    Child::new().check(|| order_streams(kind));
}

fn order_streams(kind: DeviceKind) {
    let kit = Kit::new(kind, 4);
    let (other, x, y, flags) = (kit.sibling(), kit.numbered(2), kit.numbered(2), kit.flags());
    let first = kit.linger(Launch::new(), &flags);
    // Copies and faults go on beside a running kernel.
    other.stream.prefetch(&y, DEVICE).unwrap().wait().unwrap();
    assert!(is_numbered(&y, 0));
    other.stream.wait_for(&first);
    let second = other.add(&x, 1);
    assert_eq!(second.status(), Status::Queued);
    flags[1].store(1, SeqCst);
    second.wait().unwrap();
    assert!(
        first.is_finished()
            && !second.elapsed_since(&first).unwrap().is_zero()
            && is_numbered(&x, 1)
    );
}
