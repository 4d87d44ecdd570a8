//! Blocks from `malloc`, which share chunks.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::{ptr, slice, thread};

use uvm_runtime::{Access, Advice, CHUNK_SIZE, KIB, Launch, MIB, Region, Runtime, Status, Stream};
use uvm_tests::{Child, DEVICE, exact, layout, present_pages};

use crate::support::{Gate, on_device, refused, send};

fn malloc(rt: &Runtime, bytes: usize) -> usize {
    rt.malloc(bytes).unwrap().as_ptr().expose_provenance()
}

fn free(rt: &Runtime, block: usize) -> uvm_runtime::Result<()> {
    // SAFETY: these tests use a freed block only from work that was queued before.
    unsafe { rt.free_raw(ptr::with_exposed_provenance_mut(block)) }
}

fn region(block: usize, bytes: usize) -> Region {
    Region::new(ptr::with_exposed_provenance::<u8>(block), bytes)
}

fn contents<'a, T>(block: usize, len: usize) -> &'a mut [T] {
    // SAFETY: these tests pass a block that is theirs alone, and integers for `T`.
    unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(block), len) }
}

/// Whether `block` would be the next block of 64 bytes. The lowest one available always is.
fn is_available(rt: &Runtime, block: usize) -> bool {
    malloc(rt, 64) == block
}

/// Frees `block` inside a kernel, where that does not wait.
fn free_at_once(stream: &Stream, block: usize) {
    let rt = stream.runtime().clone();
    stream
        .launch(Launch::new().only_named(), 1, move |_| free(&rt, block).unwrap())
        .wait()
        .unwrap();
}

#[test]
fn a_list_is_built_on_one_side_and_walked_and_freed_on_the_other() {
    let rt = exact(2).build().unwrap();
    let build = || {
        (1..=100_000).fold(0, |next, value| {
            let node = malloc(&rt, 64);
            contents(node, 2).copy_from_slice(&[next, value]);
            node
        })
    };
    let consume = |mut node: usize| {
        let (mut sum, mut chunks) = (0, BTreeSet::new());
        while node != 0 {
            let [next, value] = contents::<usize>(node, 2).try_into().unwrap();
            chunks.insert(node / CHUNK_SIZE);
            free(&rt, node).unwrap();
            (node, sum) = (next, sum + value);
        }
        (sum, chunks.len())
    };
    let head = build();
    assert_eq!(on_device(&rt, 0, || consume(head)), (5_000_050_000, 4));
    assert_eq!(consume(on_device(&rt, 0, build)), (5_000_050_000, 4));
}

#[test]
fn allocating_and_freeing_touch_and_move_nothing() {
    let rt = exact(2).build().unwrap();
    let first = malloc(&rt, 64);
    contents(first, 64).fill(7u8);
    send(&rt, region(first, 64), DEVICE);
    let before = rt.counters();
    let blocks: Vec<_> = (0..10_000).map(|index| malloc(&rt, index % 2000)).collect();
    blocks.into_iter().for_each(|block| free(&rt, block).unwrap());
    assert_eq!((rt.counters(), layout(&rt, region(first, 64)).as_str()), (before, "0"));
}

#[test]
fn every_size_works() {
    let rt = exact(2).build().unwrap();
    let sizes = [0, 0, 1, 17, 256, 257, 9 * KIB, MIB, MIB + 1, 5 * MIB];
    let blocks = sizes.map(|bytes| (malloc(&rt, bytes), bytes));
    assert_ne!(blocks[0].0, blocks[1].0);
    (1u8..).zip(blocks).for_each(|(mark, (block, bytes))| contents(block, bytes).fill(mark));
    for (mark, (block, bytes)) in (1u8..).zip(blocks) {
        assert!(contents::<u8>(block, bytes).iter().all(|&byte| byte == mark));
        free(&rt, block).unwrap();
    }
    refused(rt.malloc(usize::MAX), -61, "");
}

#[test]
fn only_the_start_of_a_live_block_of_this_runtime_can_be_freed() {
    let (rt, other) = (exact(1).build().unwrap(), exact(1).build().unwrap());
    let (block, neighbour) = (malloc(&rt, 64), malloc(&rt, 64));
    free(&rt, 0).unwrap();
    refused(free(&rt, block + 16), -30, "16 bytes into the block");
    refused(free(&rt, neighbour + 64), -30, "not the start");
    refused(free(&other, block), -30, "this runtime");
    for block in [block, neighbour] {
        free(&rt, block).unwrap();
        refused(free(&rt, block), -30, "has not freed");
        refused(rt.query(region(block, 1)), -30, "not in a live allocation");
    }
}

#[test]
fn calls_on_a_block_act_on_its_chunk_and_a_discard_spares_it() {
    let rt = exact(1).build().unwrap();
    let (a, b) = (malloc(&rt, MIB), malloc(&rt, MIB));
    assert_eq!((a % CHUNK_SIZE, b), (0, a + MIB));
    contents(b, MIB).fill(9u8);
    send(&rt, region(a, 8), DEVICE);
    rt.advise(region(a, MIB), Advice::PreferredLocation(DEVICE)).unwrap();
    rt.set_name(region(a, MIB), "small").unwrap();
    assert_eq!(layout(&rt, region(b, 1)), "0");
    assert_eq!(rt.query(region(b, 1)).unwrap().preferred_location, Some(DEVICE));

    let stream = rt.stream(0).unwrap();
    // SAFETY: nothing uses the first block, and a range beyond it is refused.
    let discard = |bytes| unsafe { stream.discard(region(a, bytes)) };
    discard(MIB).unwrap().wait().unwrap();
    refused(discard(2 * MIB), -30, "past the end");
    assert!(contents::<u8>(b, MIB).iter().all(|&byte| byte == 9));
}

#[test]
fn a_block_is_not_reused_under_queued_work() {
    for narrow in [false, true] {
        let rt = exact(1).build().unwrap();
        let (stream, freeing) = (rt.stream(0).unwrap(), rt.stream(0).unwrap());
        let (used, unused, gate) = (malloc(&rt, 64), malloc(&rt, 64), Gate::close(&stream));
        let launch = Launch::new().writes(region(used, 64));
        stream.launch(if narrow { launch.only_named() } else { launch }, 1, |_| ());
        free_at_once(&freeing, used);
        refused(free(&rt, used), -30, "has not freed");
        free_at_once(&freeing, unused);
        assert_eq!((is_available(&rt, unused), is_available(&rt, used)), (narrow, false));
        drop(gate);
        stream.synchronize().unwrap();
        assert!(is_available(&rt, used));
    }
}

#[test]
fn a_free_waits_for_queued_work() {
    let rt = exact(1).build().unwrap();
    let (stream, block) = (rt.stream(0).unwrap(), malloc(&rt, 64));
    let event = stream.launch(Launch::new(), 1, move |_| contents(block, 64).fill(1u8));
    free(&rt, block).unwrap();
    assert!(event.status() == Status::Complete && is_available(&rt, block));
}

#[test]
fn a_block_is_not_reused_under_a_loan_or_a_hold() {
    let rt = exact(1).build().unwrap();
    let lend = |block| rt.device(0).unwrap().lend(&[(region(block, 8), Access::Write)]).unwrap();
    let keepers: [&dyn Fn(usize) -> Box<dyn Send>; 2] =
        [&|block| Box::new(lend(block)), &|block| Box::new(rt.hold(region(block, 8)).unwrap())];
    for keep in keepers {
        let (block, neighbour) = (malloc(&rt, 64), malloc(&rt, 64));
        let keeper = keep(block);
        free(&rt, block).and(free(&rt, neighbour)).unwrap();
        assert!(is_available(&rt, neighbour) && !is_available(&rt, block));
        drop(keeper);
        assert!(is_available(&rt, block));
    }
}

#[test]
fn emptied_chunks_are_given_back_but_for_one() {
    Child::new().check(|| {
        let rt = exact(1).build().unwrap();
        let blocks: Vec<_> = (0..40).map(|_| malloc(&rt, MIB)).collect();
        blocks.iter().for_each(|&block| contents(block, 1).fill(1u8));
        let backed = || blocks.iter().filter(|&&at| present_pages(region(at, MIB)) > 0).count() / 2;
        assert_eq!(backed(), 20);
        blocks[..39].iter().for_each(|&block| free(&rt, block).unwrap());
        assert_eq!(backed(), 2);
        free(&rt, blocks[39]).unwrap();
        assert_eq!(backed(), 1);
        assert_eq!(rt.zeroed::<u8>(64 * MIB).unwrap().as_ptr().addr(), blocks[2]);

        let faults = rt.counters().faults;
        for _ in 0..10 {
            let block = malloc(&rt, 64);
            contents(block, 64).fill(1u8);
            free(&rt, block).unwrap();
        }
        assert_eq!(rt.counters().faults, faults);
    });
}

#[test]
fn threads_free_each_others_blocks() {
    let (rt, shared) = (exact(1).build().unwrap(), Arc::new(Mutex::new(Vec::new())));
    let churn = |mark: u8| {
        let mut random = fastrand::Rng::with_seed(mark.into());
        for _ in 0..3000 {
            let bytes = random.usize(..1 << 20) >> random.u8(..20);
            let block = malloc(&rt, bytes);
            contents(block, bytes).fill(mark);
            let mut blocks = shared.lock().unwrap();
            blocks.push((block, bytes, mark));
            if blocks.len() > 100 {
                let (block, bytes, mark) = blocks.swap_remove(random.usize(..100));
                drop(blocks);
                assert!(contents::<u8>(block, bytes).iter().all(|&byte| byte == mark));
                free(&rt, block).unwrap();
            }
        }
    };
    thread::scope(|scope| (1..=4).for_each(|mark| _ = scope.spawn(move || churn(mark))));
}
