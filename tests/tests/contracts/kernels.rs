//! Kernels' arguments and grids, what migrates for them, and what they may not call.

use std::sync::Mutex;
use std::sync::atomic::Ordering;

use uvm_runtime::{Access, Launch, Location, MIB, Region, Runtime, ThreadDevice};
use uvm_tests::{Child, DEVICE, WORDS, exact, is_numbered, layout, numbered, present_pages};

use crate::support::{CHUNK, idle, on_device, refused, send, touch};

#[test]
fn a_kernel_has_several_outputs_and_a_later_one_reads_them() {
    let rt = exact(4).build().unwrap();
    let x = rt.alloc_with(1050, |index| index as u32).unwrap();
    let (mut squares, mut lengths) = (rt.zeroed::<u64>(1050).unwrap(), vec![0; 11]);
    let mut total = [0];
    let outcome = rt.stream(0).unwrap().scope(|s| {
        let (mut squares, mut lengths) = (s.lend(&mut squares), s.lend(&mut lengths));
        s.launch((squares.tiles(100), lengths.tiles(1), &x), |group, (tile, length, x)| {
            length[0] = tile.len();
            let inputs = &x[group.index() * 100..];
            tile.iter_mut().zip(inputs).for_each(|(out, &x)| *out = u64::from(x * x));
        });
        s.launch((s.lend(&mut total).tiles(1), squares.read()), |_, (total, squares)| {
            total[0] = squares.iter().sum::<u64>();
        });
    });
    outcome.unwrap();
    assert_eq!(total[0], 1049 * 1050 * 2099 / 6);
    assert_eq!(lengths, [[100; 10].as_slice(), &[50]].concat());
}

#[test]
fn an_atomic_view_takes_scattered_writes_while_its_chunks_are_evicted() {
    let rt = Runtime::builder().device(ThreadDevice::new(4 * MIB).workers(2)).build().unwrap();
    let mut bins = rt.zeroed::<u64>(5 * WORDS).unwrap();
    let outcome = rt.stream(0).unwrap().scope(|s| {
        s.launch((1000, s.lend(&mut bins).atomic()), |group, ((), bins)| {
            bins[group.index() * 7 % 10 * WORDS / 2].fetch_add(1, Ordering::Relaxed);
        })
    });
    outcome.unwrap();
    assert!(bins.iter().step_by(WORDS / 2).all(|&bin| bin == 100) && rt.counters().evictions > 0);
}

#[test]
fn arguments_that_make_no_grid_fail_the_scope_and_run_nothing() {
    let stream = exact(1).build().unwrap().stream(0).unwrap();
    let (mut a, mut b) = ([0u8; 10], [0u8; 10]);
    let differing = stream.scope(|s| {
        s.launch((s.lend(&mut a).tiles(5), s.lend(&mut b).tiles(4)), |_, _| unreachable!())
    });
    refused(differing, -30, "2 groups and another 3");
    refused(
        stream.scope(|s| s.launch(s.lend(&mut a).tiles(0), |_, _| unreachable!())),
        -30,
        "tile",
    );
    refused(stream.scope(|s| s.launch(&b[..], |_, _| unreachable!())), -30, "sets the grid");
    refused(stream.scope(|s| s.launch(usize::MAX, |_, _| unreachable!())), -30, "too many groups");
    stream.scope(|s| s.launch(s.lend(&mut a[..0]).tiles(4), |_, _| unreachable!())).unwrap();
    stream.scope(|s| s.launch(s.lend(&mut a).tiles(usize::MAX), |_, all| all.fill(1))).unwrap();
    assert_eq!(a, [1; 10]);
}

#[test]
fn each_group_of_a_three_dimensional_grid_runs_once() {
    static SEEN: Mutex<Vec<(usize, [usize; 3])>> = Mutex::new(Vec::new());
    let stream = exact(1).build().unwrap().stream(0).unwrap();
    stream.launch(Launch::new(), [7, 11, 13], |group| {
        assert_eq!((group.count(), group.grid().size()), (1001, [7, 11, 13]));
        SEEN.lock().unwrap().push((group.index(), group.position()));
    });
    stream.synchronize().unwrap();
    let mut seen = SEEN.lock().unwrap().clone();
    seen.sort_unstable();
    let rows = (0..13).flat_map(|z| (0..11).map(move |y| (y, z)));
    let positions = rows.flat_map(|(y, z)| (0..7).map(move |x| [x, y, z]));
    assert!(seen.into_iter().eq(positions.enumerate()));
}

#[test]
fn a_narrowed_launch_leaves_the_hosts_other_buffers_mapped() {
    let rt = exact(4).build().unwrap();
    let (named, other, stream) = (numbered(&rt, 1), numbered(&rt, 1), rt.stream(0).unwrap());
    let pages = present_pages(&other);
    let outcome = stream.scope(|s| {
        s.launch_with(Launch::new().only_named(), (1, &named), |_, ((), named)| {
            assert!(is_numbered(named) && is_numbered(&other));
        })
    });
    outcome.unwrap();
    assert_eq!([layout(&rt, &named), layout(&rt, &other)], ["0", "H"]);
    assert_eq!((present_pages(&other), rt.counters().faults), (pages, 1));

    // Without narrowing, what a kernel merely captures migrates too.
    on_device(&rt, 0, || touch(&other));
    assert_eq!(layout(&rt, &other), "0");
}

#[test]
fn another_runtimes_worker_counts_as_the_host() {
    let (rt, other) = (exact(2).build().unwrap(), exact(2).build().unwrap());
    let x = numbered(&rt, 1);
    send(&rt, &x, DEVICE);
    assert!(on_device(&other, 0, || is_numbered(&x)));
    assert_eq!((layout(&rt, &x).as_str(), rt.counters().device_faults), ("H", 0));
    assert_eq!(other.counters().faults, 0);
}

#[test]
fn blocking_calls_are_refused_inside_a_kernel() {
    Child::new().check(|| {
        let rt = exact(2).build().unwrap();
        let (mut x, stream) = (numbered(&rt, 1), rt.stream(0).unwrap());
        let (event, file) = (idle(&stream), tempfile::tempfile().unwrap());
        on_device(&rt, 0, || {
            let outcomes = [
                event.wait(),
                stream.synchronize(),
                rt.synchronize(),
                stream.scope(|_| unreachable!()),
                rt.hold(&x).map(drop),
                x.hold(..).map(drop),
                x.discard(..),
                x.write_at(.., &file, 0),
                x.read_at(.., &file, 0),
                stream.device().lend(&[(Region::from(&x), Access::Read)]).map(drop),
            ];
            outcomes.into_iter().for_each(|outcome| refused(outcome, -59, "inside a kernel"));
        });
        assert!(is_numbered(&x));
    });
}

#[test]
fn a_kernel_can_allocate_ask_and_queue() {
    Child::new().check(|| {
        let rt = exact(2).build().unwrap();
        let stream = rt.stream(0).unwrap();
        let (x, queued) = on_device(&rt, 0, || {
            let x = numbered(&rt, 1);
            assert_eq!((layout(&rt, &x).as_str(), rt.counters().device_faults), ("0", 1));
            drop(rt.stream(0).unwrap());
            let queued = stream.prefetch(&x, Location::Host).unwrap();
            (x, queued)
        });
        queued.wait().unwrap();
        assert!(layout(&rt, &x) == "H" && is_numbered(&x));
    });
}

#[test]
fn a_loan_keeps_its_ranges_on_a_thread_device_and_usable() {
    let rt = exact(3).build().unwrap();
    let (mut lent, crowd, device) = (numbered(&rt, 2), numbered(&rt, 3), rt.device(0).unwrap());
    let loan = device.lend(&[(Region::from(&lent), Access::Write)]).unwrap();
    assert_eq!((layout(&rt, &lent).as_str(), rt.counters().bytes_to_device), ("00", 2 * CHUNK));

    send(&rt, &lent, Location::Host);
    assert!(on_device(&rt, 0, || is_numbered(&crowd)));
    lent[0] = 5;
    on_device(&rt, 0, || lent[0] += 1);
    assert_eq!([layout(&rt, &lent), layout(&rt, &crowd)], ["00", "HH0"]);

    drop(loan);
    assert_eq!((lent[0], layout(&rt, &lent).as_str()), (6, "H0"));
}

#[test]
fn a_loan_that_could_only_wait_for_itself_is_refused() {
    Child::new().check(|| {
        let rt = exact(2).thread_device(8 * MIB).build().unwrap();
        let mut x = numbered(&rt, 3);
        let lend = |device, words: &[u64]| rt.device(device)?.lend(&[(words.into(), Access::Read)]);

        refused(lend(0, &[1, 2]), -30, "not in a live allocation");
        let hold = rt.hold(&x[..1]).unwrap();
        drop(lend(1, &x).unwrap());
        assert_eq!(layout(&rt, &x), "H11", "what is held stays");
        drop(hold);
        drop(lend(0, &x).unwrap());
        assert_eq!(layout(&rt, &x), "001", "so does what there is no room for");

        let _loan = lend(0, &x[..2 * WORDS]).unwrap();
        drop(lend(0, &x[2 * WORDS..]).unwrap());
        assert_eq!(layout(&rt, &x), "001");
        refused(lend(1, &x), -59, "another device");
        refused(rt.hold(&x), -59, "end the loan first");
        refused(x.discard(..), -59, "end the loan first");
        assert!(is_numbered(&x));
    });
}

#[test]
fn a_scoped_grid_must_agree_with_the_other_arguments() {
    let rt = exact(1).build().unwrap();
    let (mut rows, stream) = (rt.zeroed::<usize>(6).unwrap(), rt.stream(0).unwrap());
    let filled = stream.scope(|s| {
        s.launch(([2, 3], s.lend(&mut rows).tiles(1)), |g, ((), row)| row[0] = g.position()[1])
    });
    assert!(filled.is_ok() && rows.as_ref() == [0, 0, 1, 1, 2, 2]);
    refused(stream.scope(|s| s.launch(([2, 3], 5), |_, _| ())), -30, "6 groups and another 5");
    refused(stream.scope(|s| s.launch(([2, 3], [3, 2]), |_, _| ())), -30, "another [3, 2]");
}
