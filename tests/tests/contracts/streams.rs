//! The order of commands, and what their events tell.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use uvm_runtime::{Group, Launch, MIB, Status, Termination};
use uvm_tests::{eventually, exact};

use crate::support::{Gate, fail, idle, on_device, refused};

#[test]
fn commands_run_in_order_and_calls_return_at_once() {
    let stream = exact(1).build().unwrap().stream(0).unwrap();
    let ((sender, order), gate) = (mpsc::channel(), Gate::close(&stream));
    for number in 0..100 {
        let sender = sender.clone();
        stream.launch(Launch::new(), 3, move |_| sender.send(number).unwrap());
    }
    let end = stream.record();
    assert!(order.try_recv().is_err() && !stream.is_idle() && !end.is_finished());
    drop(gate);
    end.wait().unwrap();
    assert!(order.try_iter().eq((0..300).map(|group| group / 3)) && stream.is_idle());
}

#[test]
fn a_stream_waits_for_another_only_when_told_to() {
    let rt = exact(1).thread_device(2 * MIB).build().unwrap();
    let [blocked, free, waiting] = [0, 0, 1].map(|device| rt.stream(device).unwrap());
    let gate = Gate::close(&blocked);
    let (wait, behind) = (waiting.wait_for(&gate.event), idle(&waiting));
    free.launch(Launch::new(), 100, |_| ()).wait().unwrap();
    eventually(|| wait.status() != Status::Queued);
    assert_eq!(behind.status(), Status::Queued);
    drop(gate);
    behind.wait().unwrap();
}

#[test]
fn a_stream_can_wait_for_its_own_event_and_for_another_runtimes() {
    let [ours, theirs] = [(); 2].map(|()| exact(1).build().unwrap().stream(0).unwrap());
    let (own, foreign) = (idle(&ours), idle(&theirs));
    ours.wait_for(&own);
    ours.wait_for(&foreign);
    ours.synchronize().unwrap();
    assert_eq!([own.status(), foreign.status()], [Status::Complete, Status::Complete]);
}

#[test]
fn the_runtime_synchronises_every_stream() {
    let rt = exact(1).build().unwrap();
    let streams = [(); 3].map(|()| rt.stream(0).unwrap());
    let pause = |_: &Group<'_>| thread::sleep(Duration::from_millis(5));
    let events = streams.each_ref().map(|stream| stream.launch(Launch::new(), 1, pause));
    rt.synchronize().unwrap();
    assert!(events.iter().all(|event| event.status() == Status::Complete));
}

#[test]
fn many_threads_can_wait_for_one_event() {
    let stream = exact(1).build().unwrap().stream(0).unwrap();
    let gate = Gate::close(&stream);
    let event = stream.launch(Launch::new(), 1, |group| group.terminate(Termination::Failure));
    thread::scope(|s| {
        (0..4).for_each(|_| _ = s.spawn(|| refused(event.wait(), -1108, "failure")));
        drop(gate);
    });
}

#[test]
fn times_lie_between_the_work_and_the_clock_around_it() {
    const WORK: Duration = Duration::from_millis(10);
    let stream = exact(1).build().unwrap().stream(0).unwrap();
    let gate = Gate::close(&stream);
    let (start, kernel) =
        (stream.record(), stream.launch(Launch::new(), 1, |_| thread::sleep(WORK)));
    refused(kernel.duration(), -59, "has not ended");
    refused(kernel.elapsed_since(&start), -59, "has not ended");
    thread::sleep(WORK);

    let clock = Instant::now();
    drop(gate);
    kernel.wait().unwrap();
    let bounds = WORK..=clock.elapsed();
    assert!(bounds.contains(&kernel.duration().unwrap()));
    assert!(bounds.contains(&kernel.elapsed_since(&start).unwrap()));
    assert_eq!(start.elapsed_since(&kernel), Ok(Duration::ZERO));
}

#[test]
fn dropping_a_stream_finishes_its_commands() {
    let stream = exact(1).build().unwrap().stream(0).unwrap();
    let event = stream.launch(Launch::new(), 4, |_| thread::sleep(Duration::from_millis(5)));
    drop(stream);
    assert_eq!((event.status(), event.groups_run()), (Status::Complete, Ok(4)));
}

#[test]
fn a_scope_that_panics_waits_for_its_kernels_first() {
    let stream = exact(1).build().unwrap().stream(0).unwrap();
    let finished = AtomicBool::new(false);
    let unwound = panic::catch_unwind(AssertUnwindSafe(|| {
        stream.scope(|s| {
            s.launch(1, |_, ()| {
                thread::sleep(Duration::from_millis(50));
                finished.store(true, Ordering::Relaxed);
            });
            panic::resume_unwind(Box::new("the body"));
        })
    }));
    assert_eq!(unwound.unwrap_err().downcast_ref(), Some(&"the body"));
    assert!(finished.load(Ordering::Relaxed));
}

#[test]
fn a_scope_drops_its_closures_whether_they_ran_or_not() {
    let (stream, token) = (exact(1).build().unwrap().stream(0).unwrap(), Arc::new(()));
    let outcome = stream.scope(|s| {
        for _ in 0..2 {
            let token = Arc::clone(&token);
            std::mem::forget(s.launch(1, move |group, ()| {
                std::hint::black_box(&token);
                group.terminate(Termination::Failure);
            }));
        }
    });
    assert_eq!((outcome.is_err(), Arc::strong_count(&token)), (true, 1));
}

#[test]
fn a_dropped_streams_failure_is_reported_once_by_the_runtime() {
    let rt = exact(1).build().unwrap();
    fail(&rt.stream(0).unwrap());
    refused(rt.synchronize(), -1108, "doomed");
    rt.synchronize().unwrap();

    // A kernel that drops a stream does not wait for it.
    let stream = rt.stream(0).unwrap();
    let (gate, failed) = (Gate::close(&stream), fail(&stream));
    on_device(&rt, 0, || drop(stream));
    drop(gate);
    assert!(failed.wait().is_err());
    refused(rt.synchronize(), -1108, "doomed");
    rt.synchronize().unwrap();
}

#[test]
fn synchronising_the_runtime_leaves_a_failure_to_an_open_scope() {
    let rt = exact(1).build().unwrap();
    let (stream, ran) = (rt.stream(0).unwrap(), AtomicBool::new(false));
    let scoped = stream.scope(|s| {
        s.launch(1, |group, ()| group.terminate(Termination::Failure));
        assert_eq!(rt.synchronize().unwrap_err().code(), -1108);
        s.launch(1, |_, ()| ran.store(true, Ordering::Relaxed));
    });
    assert_eq!((scoped.unwrap_err().code(), ran.into_inner()), (-1108, false));
    fail(&stream);
    assert!(rt.synchronize().is_err() && stream.synchronize().is_ok());
}
