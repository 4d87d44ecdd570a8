//! The three kinds of advice, and the query that reports them.

use uvm_runtime::{Advice, CHUNK_SIZE, Location, MIB, RangeInfo, Region, Runtime};
use uvm_tests::{Child, DEVICE, WORDS, exact, is_numbered, layout, movers, numbered};

use crate::support::{CHUNK, Gate, on_device, refused, send, touch};

const SECOND: Location = Location::Device(1);

fn two_devices() -> Runtime {
    exact(4).thread_device(8 * MIB).build().unwrap()
}

#[test]
fn no_advice_moves_anything_by_itself() {
    let rt = two_devices();
    let x = rt.zeroed::<u64>(3 * WORDS).unwrap();
    send(&rt, &x[..WORDS], Location::Host);
    send(&rt, &x[WORDS..2 * WORDS], DEVICE);
    for advice in [
        Advice::PreferredLocation(SECOND),
        Advice::PreferredLocation(Location::Host),
        Advice::AccessedBy(1),
        Advice::ReadMostly,
        Advice::UnsetReadMostly,
        Advice::UnsetAccessedBy(1),
        Advice::UnsetPreferredLocation,
    ] {
        rt.advise(&x, advice).unwrap();
        assert_eq!(layout(&rt, &x), "H0.", "{advice:?}");
    }
}

#[test]
fn reads_and_prefetches_of_read_mostly_data_duplicate_it() {
    let rt = two_devices();
    let x = numbered(&rt, 2);
    rt.advise(&x, Advice::ReadMostly).unwrap();
    send(&rt, &x, SECOND);
    for _ in 0..2 {
        assert!(on_device(&rt, 0, || is_numbered(&x)));
        assert!(on_device(&rt, 1, || is_numbered(&x)) && is_numbered(&x));
    }
    let info = rt.query(&x).unwrap();
    assert_eq!([Location::Host, DEVICE, SECOND].map(|at| info.bytes_at(at)), [2 * CHUNK_SIZE; 3]);
    assert_eq!((rt.counters().bytes_to_device, rt.counters().bytes_to_host), (4 * CHUNK, 0));
}

#[test]
fn a_host_read_duplicates_what_a_device_wrote() {
    let rt = two_devices();
    let mut x = rt.zeroed::<u64>(WORDS).unwrap();
    rt.advise(&x, Advice::ReadMostly).unwrap();
    on_device(&rt, 0, || x[3] = 9);
    assert_eq!((x[3], layout(&rt, &x).as_str()), (9, "*"));
}

#[test]
fn a_write_to_read_mostly_data_leaves_the_writers_copy() {
    for mover in movers() {
        let rt = exact(4).thread_device(8 * MIB).mover(mover).build().unwrap();
        let mut x = numbered(&rt, 2);
        rt.advise(&x, Advice::ReadMostly).unwrap();
        let sides = [(None, "H*"), (Some(0), "0*"), (Some(1), "1*"), (None, "H*")];
        for (value, (writer, expected)) in (100..).zip(sides) {
            (0..2).for_each(|device| on_device(&rt, device, || touch(&x)));
            touch(&x);
            match writer {
                Some(device) => on_device(&rt, device, || x[1] = value),
                None => x[1] = value,
            }
            assert_eq!(layout(&rt, &x), expected);
            let seen = [on_device(&rt, 0, || x[1]), on_device(&rt, 1, || x[1]), x[1]];
            assert_eq!(seen, [value; 3]);
        }
    }
}

#[test]
fn evicting_a_duplicate_copies_nothing() {
    let rt = exact(2).build().unwrap();
    let x = numbered(&rt, 5);
    rt.advise(&x, Advice::ReadMostly).unwrap();
    assert!(on_device(&rt, 0, || is_numbered(&x)));
    assert_eq!((rt.counters().evictions, rt.counters().bytes_to_host), (3, 0));
    assert!(layout(&rt, &x) == "HHH**" && is_numbered(&x));
}

#[test]
fn read_mostly_overrides_the_other_advice_until_it_is_withdrawn() {
    for advice in [Advice::PreferredLocation(Location::Host), Advice::AccessedBy(0)] {
        let rt = two_devices();
        let x = numbered(&rt, 1);
        rt.advise(&x, Advice::ReadMostly).unwrap();
        rt.advise(&x, advice).unwrap();
        on_device(&rt, 0, || touch(&x));
        assert_eq!((layout(&rt, &x).as_str(), rt.counters().in_place_faults), ("*", 0));

        rt.advise(&x, Advice::UnsetReadMostly).unwrap();
        assert!(on_device(&rt, 0, || is_numbered(&x)));
        assert_eq!((layout(&rt, &x).as_str(), rt.counters().migrations), ("H", 1));
    }
}

#[test]
fn data_at_its_preferred_location_is_evicted_last() {
    let rt = exact(3).build().unwrap();
    let (kept, scanned) = (numbered(&rt, 2), numbered(&rt, 4));
    rt.advise(&kept, Advice::PreferredLocation(DEVICE)).unwrap();
    on_device(&rt, 0, || touch(&kept));
    on_device(&rt, 0, || touch(&scanned));
    assert_eq!([layout(&rt, &kept), layout(&rt, &scanned)], ["00", "HHH0"]);

    // Last is not never.
    send(&rt, &scanned[WORDS..], DEVICE);
    assert_eq!([layout(&rt, &kept), layout(&rt, &scanned)], ["HH", "H000"]);
    assert!(is_numbered(&kept));
}

#[test]
fn data_at_its_preferred_location_is_reached_there() {
    for (place, expected) in [(Location::Host, "HH"), (SECOND, "11")] {
        let rt = two_devices();
        let mut x = numbered(&rt, 2);
        rt.advise(&x, Advice::PreferredLocation(place)).unwrap();
        send(&rt, &x, place);
        let before = rt.counters();
        on_device(&rt, 0, || x[WORDS] = x[5]);
        assert_eq!(
            (layout(&rt, &x).as_str(), rt.counters().since(&before).migrations),
            (expected, 0)
        );
        assert_eq!(x[WORDS], 5);

        rt.advise(&x, Advice::UnsetPreferredLocation).unwrap();
        on_device(&rt, 0, || touch(&x));
        assert_eq!(layout(&rt, &x), "00");
    }
}

#[test]
fn a_prefetch_overrules_the_preferred_location() {
    let rt = two_devices();
    let x = numbered(&rt, 1);
    rt.advise(&x, Advice::PreferredLocation(Location::Host)).unwrap();
    send(&rt, &x, DEVICE);
    assert_eq!(layout(&rt, &x), "0");
}

#[test]
fn only_the_advised_device_reaches_a_range_in_place() {
    let rt = two_devices();
    let mut x = numbered(&rt, 3);
    rt.advise(&x[..2 * WORDS], Advice::AccessedBy(0)).unwrap();
    send(&rt, &x[WORDS..2 * WORDS], SECOND);
    on_device(&rt, 0, || x.iter_mut().step_by(WORDS).for_each(|word| *word += 1));
    assert_eq!(layout(&rt, &x), "H10");

    on_device(&rt, 1, || touch(&x));
    assert_eq!(layout(&rt, &x), "111");
    rt.advise(&x, Advice::UnsetAccessedBy(0)).unwrap();
    on_device(&rt, 0, || touch(&x));
    assert_eq!(layout(&rt, &x), "000");
    assert!((0..3).all(|chunk| x[chunk * WORDS] == (chunk * WORDS + 1) as u64));
}

#[test]
fn the_host_can_be_advised_to_reach_a_range_in_place() {
    let rt = two_devices();
    let mut x = numbered(&rt, 2);
    rt.advise(&x[..WORDS], Advice::AccessedByHost).unwrap();
    for round in 1..3 {
        on_device(&rt, 0, || x.iter_mut().step_by(WORDS).for_each(|word| *word += 1));
        assert_eq!(
            ([x[0], x[WORDS]], layout(&rt, &x).as_str()),
            ([round, WORDS as u64 + round], "0H")
        );
    }
    assert!(rt.query(&x[..1]).unwrap().accessed_by_host && !rt.query(&x).unwrap().accessed_by_host);
    rt.advise(&x, Advice::UnsetAccessedByHost).unwrap();
    assert_eq!((x[0], layout(&rt, &x).as_str()), (2, "HH"));
}

#[test]
fn every_side_that_reads_read_mostly_data_gets_a_copy_of_its_own() {
    for order in [[None, Some(0), Some(1)], [Some(0), Some(1), None], [Some(1), None, Some(0)]] {
        let rt = two_devices();
        let x = rt.zeroed::<u64>(WORDS).unwrap();
        rt.advise(&x, Advice::ReadMostly).unwrap();
        for (readers, side) in (1..).zip(order) {
            side.map_or_else(|| touch(&x), |device| on_device(&rt, device, || touch(&x)));
            assert_eq!(rt.query(&x).unwrap().chunks[0].locations().count(), readers, "{order:?}");
        }
    }
}

#[test]
fn the_last_prefetch_is_known_as_soon_as_it_is_queued() {
    let rt = two_devices();
    let (x, stream) = (numbered(&rt, 1), rt.stream(0).unwrap());
    let gate = Gate::close(&stream);
    let asked = [DEVICE, SECOND].map(|to| {
        stream.prefetch(&x, to).and_then(|_| rt.query(&x)).map(|info| info.last_prefetch)
    });
    drop(gate);
    assert_eq!(asked, [Ok(Some(DEVICE)), Ok(Some(SECOND))]);
}

#[test]
fn a_query_reports_what_all_of_its_chunks_share() {
    let rt = two_devices();
    let x = numbered(&rt, 3);
    let summary = |words: &[u64]| {
        let RangeInfo { read_mostly, preferred_location, accessed_by, last_prefetch, .. } =
            rt.query(words).unwrap();
        (read_mostly, preferred_location, accessed_by, last_prefetch)
    };
    assert_eq!(summary(&x), (false, None, vec![], None));

    let straddling = &x[WORDS - 1..=WORDS];
    rt.advise(straddling, Advice::ReadMostly).unwrap();
    rt.advise(straddling, Advice::PreferredLocation(SECOND)).unwrap();
    rt.advise(straddling, Advice::AccessedBy(0)).unwrap();
    rt.advise(&x, Advice::AccessedBy(1)).unwrap();
    send(&rt, &x, SECOND);
    send(&rt, straddling, DEVICE);
    let before = rt.counters();
    assert_eq!(summary(&x[..2 * WORDS]), (true, Some(SECOND), vec![0, 1], Some(DEVICE)));
    assert_eq!(summary(&x[2 * WORDS..]), (false, None, vec![1], Some(SECOND)));
    assert_eq!(summary(&x), (false, None, vec![1], None));
    assert_eq!((layout(&rt, &x).as_str(), rt.counters()), ("**1", before));

    // The target is remembered after the data has moved on.
    touch(&x);
    assert_eq!((summary(&x[2 * WORDS..]).3, layout(&rt, &x).as_str()), (Some(SECOND), "**H"));
}

#[test]
fn advice_ends_with_its_allocation() {
    Child::new().check(|| {
        let rt = two_devices();
        let first = numbered(&rt, 1);
        let (address, fresh) = (first.as_ptr(), rt.query(&first).unwrap());
        rt.advise(&first, Advice::ReadMostly).unwrap();
        send(&rt, &first, DEVICE);
        drop(first);
        let second = numbered(&rt, 1);
        assert_eq!((second.as_ptr(), rt.query(&second).unwrap()), (address, fresh));
    });
}

#[test]
fn bad_ranges_and_devices_are_refused() {
    let rt = two_devices();
    let x = numbered(&rt, 1);
    for device in [2, usize::MAX] {
        let preferred = Advice::PreferredLocation(Location::Device(device));
        for advice in [preferred, Advice::AccessedBy(device), Advice::UnsetAccessedBy(device)] {
            refused(rt.advise(&x, advice), -30, "no device");
        }
    }
    let past_the_end = [CHUNK_SIZE + 1, usize::MAX].map(|bytes| Region::new(x.as_ptr(), bytes));
    for region in past_the_end.into_iter().chain([Region::of(&[0u8])]) {
        refused(rt.advise(region, Advice::ReadMostly), -30, "advise");
        refused(rt.query(region), -30, "query");
    }
    assert!(!rt.query(&x).unwrap().read_mostly);
}
