//! Small values that share chunks.

use std::thread;

use uvm_runtime::{Arena, CHUNK_SIZE, MIB, Region};
use uvm_tests::{exact, layout};

use crate::support::{CHUNK, on_device, refused};

fn footprint(arena: &Arena) -> usize {
    arena.regions().iter().map(|region| region.bytes()).sum()
}

#[test]
fn forty_scalars_take_one_chunk() {
    let rt = exact(1).build().unwrap();
    for (arena, place, moved) in [(rt.host_arena(), "H", 0), (rt.arena(), "0", CHUNK)] {
        assert_eq!(footprint(&arena), 0);
        let mut scalars: Vec<&mut u32> = (0..40).map(|value| arena.alloc(value).unwrap()).collect();
        on_device(&rt, 0, || scalars.iter_mut().for_each(|scalar| **scalar *= 2));
        assert_eq!((footprint(&arena), rt.counters().bytes_to_device), (CHUNK_SIZE, moved));
        assert_eq!(layout(&rt, arena.regions()[0]), place);
        assert!(scalars.iter().map(|scalar| **scalar).eq((0..80).step_by(2)));
    }
}

#[test]
fn values_are_aligned_zeroed_and_apart_whichever_threads_ask() {
    let arena = exact(1).build().unwrap().arena();
    let take = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let one = |_| {
            let (size, align) = (random.usize(1..40_000), 1 << random.u32(..14));
            let start = arena.alloc_raw(size, align).unwrap();
            // SAFETY: the arena has just given out these bytes.
            let bytes = unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), size) };
            assert!(start.addr().get().is_multiple_of(align) && bytes.iter().all(|&b| b == 0));
            bytes.fill(1);
            Region::of(bytes)
        };
        (0..100).map(one).collect::<Vec<_>>()
    };
    let mut taken = thread::scope(|s| {
        [1, 2, 3].map(|seed| s.spawn(move || take(seed))).map(|t| t.join().unwrap()).concat()
    });
    taken.sort_by_key(|region| region.address());
    assert!(taken.windows(2).all(|pair| pair[0].address() + pair[0].bytes() <= pair[1].address()));
    assert!(footprint(&arena) <= 8 * MIB);
}

#[test]
fn a_large_value_does_not_strand_the_room_for_small_ones() {
    let arena = exact(1).build().unwrap().arena();
    for _ in 0..3 {
        arena.alloc(1u8).unwrap();
        assert_eq!(arena.zeroed::<u8>(4 * MIB).unwrap().len(), 4 * MIB);
    }
    assert_eq!(footprint(&arena), 14 * MIB);
}

#[test]
fn its_memory_goes_with_it() {
    let rt = exact(1).build().unwrap();
    let arena = rt.arena();
    assert!(arena.zeroed::<u64>(0).unwrap().is_empty());
    let region = arena.regions()[0];
    drop(arena);
    refused(rt.query(region), -30, "not in a live allocation");
}

#[test]
fn bad_sizes_and_alignments_are_refused() {
    let arena = exact(1).build().unwrap().arena();
    for align in [0, 3, 2 * CHUNK_SIZE] {
        refused(arena.alloc_raw(8, align), -30, "alignment");
    }
    for size in [0, usize::MAX, 1 << 50] {
        refused(arena.alloc_raw(size, 8), -61, "");
    }
    refused(arena.zeroed::<u64>(usize::MAX), -61, "overflow");
    assert_eq!(*arena.alloc(5).unwrap(), 5);
}
