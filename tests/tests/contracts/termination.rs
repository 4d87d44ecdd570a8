//! Kernels that end early, the reasons and statuses that say so, and what a failure skips.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};

use uvm_runtime::{Batch, Event, Launch, MIB, Region, Runtime, Stream, Termination, ThreadDevice};
use uvm_tests::{DEVICE, eventually, exact, is_numbered, layout, numbered};

use crate::support::{Gate, fail, idle, on_device, refused};

fn stream_with(workers: usize) -> Stream {
    let device = ThreadDevice::new(4 * MIB).workers(workers);
    Runtime::builder().device(device).build().unwrap().stream(0).unwrap()
}

/// The reason and the status of a kernel, once it has ended.
fn ending(event: &Event) -> (i32, i32) {
    _ = event.wait();
    assert_eq!(event.query(0x41ED), event.reason().map(|reason| reason as i32));
    assert_eq!(event.query(0x11D3), Ok(event.status().code()));
    (event.query(0x41ED).unwrap(), event.status().code())
}

#[test]
fn devices_and_kernels_use_opencls_values() {
    assert_eq!(stream_with(1).device().query(0x41EE), Ok(1 | 2 | 4));
    assert_eq!([Termination::Success as i32, Termination::Failure as i32], [0, 1]);
}

#[test]
fn a_kernel_that_runs_to_its_end_completes() {
    let stream = stream_with(3);
    for groups in [0, 1, 1000] {
        let event = stream.launch(Launch::new(), groups, |group| assert!(!group.should_stop()));
        assert_eq!(ending(&event), (0, 0));
        assert_eq!((event.groups_run(), event.groups_total()), (Ok(groups), Ok(groups)));
    }
}

#[test]
fn no_group_starts_after_a_kernel_has_ended_itself() {
    for (how, expected) in [(Termination::Success, (1, 0)), (Termination::Failure, (2, -1108))] {
        let (stream, started) = (stream_with(1), Arc::new(AtomicUsize::new(0)));
        let counter = Arc::clone(&started);
        let event = stream.launch(Launch::new(), 1 << 40, move |group| {
            if counter.fetch_add(1, Ordering::Relaxed) == 41 {
                group.terminate(how);
            }
        });
        assert_eq!(ending(&event), expected);
        assert_eq!((started.load(Ordering::Relaxed), event.groups_run()), (42, Ok(42)));
        assert_eq!(stream.synchronize().map_or_else(|error| error.code(), |()| 0), expected.1);
    }
}

#[test]
fn running_groups_stop_at_their_next_check() {
    let (stream, all_running) = (stream_with(3), Barrier::new(3));
    let event = stream.launch(Launch::new(), 100_000, move |group| {
        if all_running.wait().is_leader() {
            group.terminate(Termination::Success);
        }
        eventually(|| group.should_stop());
    });
    assert_eq!((ending(&event), event.groups_run()), ((1, 0), Ok(3)));
}

#[test]
fn failure_wins_whichever_comes_first() {
    use Termination::{Failure, Success};
    for order in [[Success, Failure], [Failure, Success]] {
        let (stream, both_running) = (stream_with(2), Barrier::new(2));
        let event = stream.launch(Launch::new(), 2, move |group| {
            both_running.wait();
            eventually(|| group.index() == 0 || group.should_stop());
            group.terminate(order[group.index()]);
        });
        assert_eq!(ending(&event), (2, -1108));
    }
}

#[test]
fn other_kernels_are_untouched() {
    let stream = stream_with(2);
    let (other, meeting) = (stream.device().stream().unwrap(), Arc::new(Barrier::new(2)));
    let waiting = Arc::clone(&meeting);
    let bystander = other.launch(Launch::new(), 50, move |group| {
        if group.index() == 0 {
            (0..2).for_each(|_| _ = waiting.wait());
        }
        assert!(!group.should_stop());
    });
    meeting.wait();
    let success = stream.launch(Launch::new(), 9, |group| group.terminate(Termination::Success));
    let next = stream.launch(Launch::new(), 9, |group| assert!(!group.should_stop()));
    let endings = [success, next, fail(&stream)].map(|event| ending(&event));
    meeting.wait();
    assert_eq!(endings, [(1, 0), (0, 0), (2, -1108)]);
    assert_eq!((ending(&bystander), bystander.groups_run()), ((0, 0), Ok(50)));
}

#[test]
fn a_panic_is_an_error_that_keeps_its_message_and_leaves_the_runtime_usable() {
    let stream = stream_with(2);
    let mut x = numbered(stream.runtime(), 1);
    for _ in 0..3 {
        let event = stream.launch(Launch::named("fragile"), 1 << 40, |group| {
            assert!(group.index() != 7, "group {} gave up", group.index());
        });
        assert_eq!(ending(&event), (3, -2001));
        refused(stream.synchronize(), -2001, "kernel \"fragile\" panicked: group 7 gave up");
    }
    let odd = stream.scope(|s| s.launch(1, |_, ()| std::panic::panic_any(7)));
    refused(odd, -2001, "termination.rs");
    on_device(stream.runtime(), 0, || x[1] += 1);
    assert_eq!(x[1], 2);
}

#[test]
fn a_panic_wins_over_success() {
    let event = stream_with(1).launch(Launch::new(), 1, |group| {
        group.terminate(Termination::Success);
        panic!("afterwards");
    });
    assert_eq!(ending(&event), (3, -2001));
}

#[test]
fn only_a_kernel_that_has_ended_has_a_reason() {
    let stream = stream_with(1);
    let (x, gate) = (numbered(stream.runtime(), 1), Gate::close(&stream));
    let (running, queued) = (gate.event.clone(), idle(&stream));
    let others = [stream.record(), stream.prefetch(&x, DEVICE).unwrap(), stream.wait_for(&queued)];
    assert_eq!([running.status().code(), queued.status().code()], [1, 3]);
    for event in [&running, &queued] {
        refused(event.query(0x41ED), -59, "has not ended");
    }
    others.iter().for_each(|event| refused(event.query(0x41ED), -58, "not a kernel"));

    drop(gate);
    stream.synchronize().unwrap();
    others.iter().for_each(|event| refused(event.query(0x41ED), -58, "not a kernel"));
    refused(queued.query(0x41EE), -30, "0x41ee");
}

#[test]
fn a_failure_skips_the_kernels_prefetches_and_discards_behind_it() {
    let rt = exact(2).build().unwrap();
    let (x, stream) = (numbered(&rt, 1), rt.stream(0).unwrap());
    let earlier = idle(&stream);
    fail(&stream).wait().unwrap_err();
    let skipped = [
        stream.launch(Launch::new(), 1, |_| unreachable!()),
        stream.prefetch(&x, DEVICE).unwrap(),
        stream.prefetch_batch(Batch::new().to_device(stream.device(), &x, ..)).unwrap(),
        // SAFETY: nothing reads `x` until the stream has been synchronised.
        unsafe { stream.discard(&x) }.unwrap(),
    ];
    refused(stream.synchronize(), -1108, "doomed");
    for event in &skipped {
        assert_eq!(event.status().code(), -14);
        refused(event.wait(), -14, "doomed");
    }
    assert_eq!((ending(&earlier), skipped[0].groups_run()), ((0, 0), Ok(0)));
    assert!(layout(&rt, &x) == "H" && is_numbered(&x));
}

#[test]
fn a_failure_skips_what_waits_for_it_on_other_streams() {
    let rt = exact(2).thread_device(4 * MIB).build().unwrap();
    let [first, second, third] = [0, 1, 0].map(|device| rt.stream(device).unwrap());
    let earlier = idle(&second);
    second.wait_for(&fail(&first));
    let dependent = idle(&second);
    third.wait_for(&dependent);
    let remote = idle(&third);
    assert_eq!([earlier, dependent, remote].map(|event| ending(&event).1), [0, -14, -14]);
    for (stream, code) in [(&first, -1108), (&second, -14), (&third, -14)] {
        refused(stream.synchronize(), code, "doomed");
        assert_eq!(ending(&idle(stream)), (0, 0));
    }
}

#[test]
fn waits_releases_and_frees_run_after_a_failure() {
    let rt = exact(2).build().unwrap();
    let (stream, other) = (rt.stream(0).unwrap(), rt.stream(0).unwrap());
    let (mut held, freed) = (numbered(&rt, 1), numbered(&rt, 1));
    let (region, gate) = (Region::from(&freed), Gate::close(&other));
    fail(&stream).wait().unwrap_err();
    let wait = stream.wait_for(&gate.event);
    let releases = [stream.release(rt.hold(&held).unwrap()), stream.release(freed)];
    eventually(|| wait.status().code() == 2);
    assert!(!wait.is_finished() && !releases[0].is_finished());

    drop(gate);
    assert_eq!([wait.wait(), releases[0].wait(), releases[1].wait()], [Ok(()), Ok(()), Ok(())]);
    held.discard(..).unwrap();
    refused(rt.query(region), -30, "not in a live allocation");
}

#[test]
fn synchronising_returns_the_first_failure_once() {
    let stream = stream_with(1);
    let failed = fail(&stream);
    stream.launch(Launch::new(), 1, |_| panic!("the second"));
    refused(stream.runtime().synchronize(), -1108, "doomed");
    assert_eq!((ending(&idle(&stream)), stream.synchronize()), ((0, 0), Ok(())));
    assert_eq!(ending(&failed), (2, -1108));
}

#[test]
fn a_scope_reports_its_failure_even_if_another_call_took_it() {
    let stream = stream_with(1);
    let outcome = stream.scope(|s| {
        s.launch(1, |group, ()| group.terminate(Termination::Failure));
        refused(stream.synchronize(), -1108, "failure");
        s.launch(1, |_, ()| ()).wait().unwrap();
    });
    refused(outcome, -1108, "failure");

    fail(&stream);
    let outcome = stream.scope(|s| {
        s.launch(1, |_, ()| unreachable!());
        stream.synchronize().unwrap_err();
    });
    refused(outcome, -14, "doomed");
    stream.scope(|s| s.launch(1, |_, ()| ())).unwrap();
}

#[test]
fn the_host_can_cancel_a_running_kernel() {
    let stream = stream_with(2);
    let event = stream.launch(Launch::new(), 1 << 40, |group| eventually(|| group.should_stop()));
    let behind = idle(&stream);
    eventually(|| event.status().code() == 1);
    event.cancel().unwrap();
    assert_eq!((ending(&event), ending(&behind).1), ((3, -2002), -14));
    assert!(event.groups_run().unwrap() <= 2);
    refused(stream.synchronize(), -2002, "cancelled");
}

#[test]
fn a_kernel_cancelled_in_the_queue_never_starts_and_one_that_has_ended_is_unchanged() {
    let stream = stream_with(1);
    let (ended, gate) = (idle(&stream), Gate::close(&stream));
    let queued = stream.launch(Launch::new(), 5, |_| unreachable!());
    [&ended, &queued].iter().for_each(|event| event.cancel().unwrap());
    refused(stream.record().cancel(), -58, "not a kernel");
    drop(gate);
    assert_eq!((ending(&ended), ending(&queued), queued.groups_run()), ((0, 0), (3, -2002), Ok(0)));
}
