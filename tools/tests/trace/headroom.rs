//! The least that any eviction policy could have moved.

use serde_json::{Value, json};
use uvm_runtime::{CHUNK_SIZE, Eviction, Runtime};
use uvm_tests::WORDS;

use crate::{Trace, bump_on_device, device, items, named, read, read_on_device};

/// What came to a FIFO device of four chunks, the least that could have, and the curve, in chunks.
fn headroom(program: impl FnOnce(&Runtime)) -> Value {
    let (trace, _) = Trace::of(device(4).eviction(Eviction::Fifo), program);
    let device = trace.json()["headroom"][0].take();
    let chunks = |bytes: &Value| bytes.as_u64().unwrap() / CHUNK_SIZE as u64;
    let point =
        |point: &Value| [chunks(&point["capacity"]), chunks(&point["least_bytes_to_device"])];
    let curve: Vec<_> = items(&device["curve"]).iter().map(point).collect();
    json!([chunks(&device["bytes_to_device"]), chunks(&device["least_bytes_to_device"]), curve])
}

#[test]
fn sweeps_that_name_their_ranges_get_the_optimum_for_each_size() {
    let found = headroom(|rt| {
        let mut grid = named(rt, "grid", 6);
        (0..3).for_each(|_| bump_on_device(rt, &mut grid));
    });
    let curve = [[1, 18], [2, 15], [3, 12], [4, 10], [5, 8], [6, 6], [8, 6], [16, 6]];
    assert_eq!(found, json!([18, 10, curve]));
}

#[test]
fn launches_that_name_nothing_get_no_curve() {
    let found = headroom(|rt| {
        let grid = named(rt, "grid", 6);
        (0..3).for_each(|_| read_on_device(rt, &grid));
    });
    assert_eq!(found, json!([18, 10, []]));
}

#[test]
fn what_the_host_takes_back_must_come_again_and_what_starts_on_the_device_need_not_come() {
    let found = headroom(|rt| {
        let mut fresh = rt.zeroed::<u64>(2 * WORDS).unwrap();
        for _ in 0..3 {
            bump_on_device(rt, &mut fresh);
            read(&fresh);
        }
    });
    assert_eq!([&found[0], &found[1], &found[2][3]], [&json!(4), &json!(4), &json!([4, 4])]);
}
