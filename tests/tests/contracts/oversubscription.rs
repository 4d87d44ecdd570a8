//! Working sets larger than the device: loops, hot sets that move, and random touches.

use uvm_runtime::{Builder, CHUNK_SIZE, Counters, Eviction, Runtime, ThreadDevice};
use uvm_tests::{Child, WORDS, eventually, numbered};

use crate::support::{CHUNK, on_device, touch};

const POOL: usize = 32;
const LOOP: usize = POOL * 5 / 4;

/// A runtime with one worker, whose touches therefore come in a known order.
fn pool_of(chunks: usize) -> Builder {
    Runtime::builder().device(ThreadDevice::new(chunks * CHUNK_SIZE).workers(1))
}

/// What happens in `passes` kernels that each go over `words`.
fn sweep(rt: &Runtime, words: &[u64], passes: usize) -> Counters {
    let before = rt.counters();
    (0..passes).for_each(|_| on_device(rt, 0, || touch(words)));
    rt.counters().since(&before)
}

#[test]
fn under_fifo_a_loop_brings_everything_in_again_on_every_pass() {
    let rt = pool_of(8).eviction(Eviction::Fifo).build().unwrap();
    let counters = sweep(&rt, &numbered(&rt, 10), 5);
    assert_eq!((counters.bytes_to_device, counters.thrash_faults), (5 * 10 * CHUNK, 0));
}

#[test]
fn by_default_a_loop_comes_near_the_optimum_and_a_hot_set_is_followed() {
    for builder in [pool_of(POOL), pool_of(POOL).read_ahead(0)] {
        let rt = builder.thrash_guard(false).build().unwrap();
        let x = numbered(&rt, LOOP);
        sweep(&rt, &x, 2);
        let optimum = 10 * (LOOP - POOL) as u64 * CHUNK;
        let moved = sweep(&rt, &x, 10).bytes_to_device;
        assert!((optimum..=optimum * 3 / 2).contains(&moved), "{moved} against {optimum}");

        for start in [0, 24, 12] {
            let hot = &x[start * WORDS..][..POOL / 2 * WORDS];
            sweep(&rt, hot, 12);
            assert_eq!(sweep(&rt, hot, 1).bytes_to_device, 0, "from chunk {start}");
        }
    }
}

/// Adds to words at random, over twice the pool.
fn scatter(builder: Builder) -> Counters {
    const TOUCHES: usize = 600;
    let rt = builder.build().unwrap();
    let (mut x, mut model) = (numbered(&rt, 16), [0; 16]);
    let mut random = fastrand::Rng::with_seed(1);
    on_device(&rt, 0, || {
        for chunk in (0..TOUCHES).map(|_| random.usize(..16)) {
            x[chunk * WORDS] += 1;
            model[chunk] += 1;
        }
    });
    let counters = rt.counters();
    assert!((0..16).all(|chunk| x[chunk * WORDS] == (chunk * WORDS + model[chunk]) as u64));
    assert_eq!(counters.peak_device_bytes, 8 * CHUNK);
    counters
}

#[test]
fn the_thrash_guard_is_on_by_default_and_stops_random_touches_from_migrating() {
    let (guarded, unguarded) = (scatter(pool_of(8)), scatter(pool_of(8).thrash_guard(false)));
    assert!(guarded.thrash_faults > 0 && guarded.in_place_faults >= guarded.thrash_faults);
    assert_eq!(unguarded.thrash_faults, 0);
    assert!(guarded.migrations * 3 < unguarded.migrations, "{guarded:?} against {unguarded:?}");
}

#[test]
fn the_thrash_guard_lets_chunks_migrate_again_after_a_while() {
    let rt = pool_of(2).build().unwrap();
    let x = numbered(&rt, 8);
    on_device(&rt, 0, || (0..20).for_each(|_| touch(&x)));
    assert!(rt.counters().thrash_faults > 0);
    eventually(|| sweep(&rt, &x, 1).bytes_to_device > 0);
}

#[test]
fn one_copy_that_needs_four_chunks_finishes_on_a_device_of_one() {
    Child::new().check(|| {
        let device = ThreadDevice::new(CHUNK_SIZE).workers(4);
        let rt = Runtime::builder().device(device).thrash_guard(false).build().unwrap();
        let from = rt.alloc_with(5 * CHUNK_SIZE, |index| (index % 251) as u8).unwrap();
        let mut to = rt.zeroed::<u8>(5 * CHUNK_SIZE).unwrap();
        // Each tile begins with eight bytes that straddle two chunks.
        let (from, tiles) = (&from[CHUNK_SIZE - 4..], &mut to[CHUNK_SIZE - 4..5 * CHUNK_SIZE - 4]);
        let copied = rt.stream(0).unwrap().scope(|s| {
            s.launch(s.lend(tiles).tiles(CHUNK_SIZE), |group, tile| {
                tile[..8].copy_from_slice(&from[group.index() * CHUNK_SIZE..][..8]);
            })
        });
        copied.unwrap();
        assert!(
            tiles.chunks(CHUNK_SIZE).zip(from.chunks(CHUNK_SIZE)).all(|(a, b)| a[..8] == b[..8])
        );
    });
}
