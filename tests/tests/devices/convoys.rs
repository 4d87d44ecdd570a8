//! Short GPU kernels are queued on the driver's stream, and behave as if they had taken turns.
//!
//! Each test has a process of its own. Streams share the GPU's queues, and a launch that finds one
//! full waits with the driver locked. That must not be behind a kernel that waits for another test.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

use uvm_runtime::cuda::{Geometry, Params};
use uvm_runtime::{CHUNK_SIZE, DeviceKind, ErrorKind, Event, Launch, Managed, Runtime, Status};
use uvm_tests::{Child, eventually};

use crate::kit::{Kit, Words};

#[test]
#[ignore = "needs a GPU"]
fn each_kernel_has_run_if_and_only_if_its_event_says_so() {
    Child::new().check(|| {
        let kit = Kit::new(DeviceKind::Cuda, 4);
        let x = kit.rt.zeroed(8).unwrap();
        let mut ran = 0;
        for cancelled in (0..200).step_by(7) {
            let events: Vec<Event> = (0..200).map(|_| kit.add(&x, 1)).collect();
            events[cancelled].cancel().unwrap();
            let outcomes = events.iter().map(|event| event.wait().map_err(|error| error.kind()));
            let outcomes: Vec<_> = outcomes.collect();
            match outcomes[cancelled] {
                Ok(()) => assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}"),
                Err(kind) => {
                    assert_eq!(kind, ErrorKind::Cancelled);
                    assert!(
                        outcomes[cancelled + 1..].iter().all(|&it| it == Err(ErrorKind::Skipped))
                    );
                }
            }
            _ = kit.stream.synchronize();
            ran += events.iter().filter(|event| event.groups_run().unwrap() > 0).count() as u64;
            assert_eq!(x[0].load(Relaxed), ran);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn memory_can_be_freed_and_touched_between_queued_kernels() {
    Child::new().check(|| {
        let kit = Kit::new(DeviceKind::Cuda, 4);
        let x = kit.rt.zeroed(8).unwrap();
        for round in 1..=20 {
            // Freeing either kind waits for the kernels that the driver has.
            let (flags, other) = (kit.flags(), kit.rt.zeroed(8).unwrap());
            (0..20).for_each(|_| _ = kit.add(&other, 1));
            (0..50).for_each(|_| _ = kit.add(&x, 1));
            drop((flags, other));
            (0..50).for_each(|_| _ = kit.add(&x, 1));
            assert!(x[0].load(Relaxed) <= 100 * round);
            kit.stream.synchronize().unwrap();
            assert_eq!(x[7].load(Relaxed), 100 * round);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_slow_kernel_deep_in_a_long_convoy_holds_up_just_the_events_behind_it() {
    Child::new().check(|| {
        let kit = Kit::new(DeviceKind::Cuda, 4);
        let x = kit.rt.zeroed::<AtomicU64>(1).unwrap();
        let add = || {
            let params = Params::new().pointer(x.as_ptr()).value(1u64).value(1u64).value(1u64);
            kit.launch(Launch::new().writes(&x), ("add", Geometry::new(1, 1), params), 1, |_| {})
        };
        // Its control record is its own, since uvm's would end the convoy.
        let wait_for = |gate: &Words| {
            let params = Params::new().pointer(gate.as_ptr()).pointer(gate[2..].as_ptr());
            kit.launch(Launch::new().writes(&x), ("linger", Geometry::new(1, 1), params), 1, |_| {})
        };
        let [open, first, second] = [(); 3].map(|()| kit.rt.host_buffer::<AtomicU64>(4).unwrap());
        open[1].store(1, Relaxed);
        for place in 0..40 {
            // Both kernels must have been brief when they last ran.
            (0..3).for_each(|_| add().wait().and(wait_for(&open).wait()).unwrap());
            first.iter().chain(&second[..]).for_each(|word| word.store(0, Relaxed));
            wait_for(&first);
            let ahead: Vec<Event> = (0..place).map(|_| add()).collect();
            let slow = wait_for(&second);
            let behind: Vec<Event> = (0..100).map(|_| add()).chain([slow]).collect();
            first[1].store(1, Relaxed);
            ahead.iter().for_each(|event| event.wait().unwrap());
            thread::sleep(Duration::from_millis(5));
            let ended_early = behind.iter().filter(|event| event.is_finished()).count();
            second[1].store(1, Relaxed);
            kit.stream.synchronize().unwrap();
            assert_eq!(ended_early, 0, "behind {place} others");
        }
        assert_eq!(x[0].load(Relaxed), (0..40).map(|place| place + 103).sum::<u64>());
    });
}

/// Enough launches and waits for the stream's thread to leave the next ones to the program.
const STREAK: u64 = 300;

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_that_nobody_waits_for_ends_after_many_that_were_waited_for() {
    Child::new().check(|| {
        type Ending = fn(&Kit, Event, Managed<AtomicU64>);
        let endings: [Ending; 5] = [
            |_, event, _x| eventually(|| event.is_finished()),
            |_, _, x| eventually(|| x[0].load(Relaxed) == STREAK + 1),
            |_, event, x| {
                drop(x);
                eventually(|| event.is_finished());
            },
            |kit, event, x| {
                let other = kit.sibling();
                other.stream.wait_for(&event);
                assert_eq!(other.sum(&x[..1]), STREAK + 1);
            },
            |kit, event, _x| {
                kit.rt.synchronize().unwrap();
                assert!(event.is_finished());
            },
        ];
        for ending in endings {
            let kit = Kit::new(DeviceKind::Cuda, 4);
            let x = kit.rt.zeroed(8).unwrap();
            (0..STREAK).for_each(|_| kit.add(&x, 1).wait().unwrap());
            let event = kit.add(&x, 1);
            eventually(|| event.status().code() <= Status::Running.code());
            ending(&kit, event, x);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn no_write_is_lost_while_kernels_take_turns_with_a_host_that_never_stops() {
    Child::new().check(|| {
        let kit = Kit::with(Runtime::builder().cuda_device(4 * CHUNK_SIZE));
        let (x, stop) = (kit.rt.zeroed::<AtomicU64>(8).unwrap(), AtomicBool::new(false));
        let added = thread::scope(|scope| {
            let add = || {
                let turns = (0..).take_while(|_| !stop.load(Relaxed));
                turns.fold(0, |added, _: u64| {
                    x[0].fetch_add(1, Relaxed);
                    thread::sleep(Duration::from_micros(fastrand::u64(..500)));
                    added + 1
                })
            };
            let host = scope.spawn(add);
            let outcome = (0..10 * STREAK).try_for_each(|turn| {
                x[0].fetch_add(1, Relaxed);
                let event = kit.add(&x, 1);
                if turn % 2 == 0 { event.wait() } else { kit.stream.synchronize() }
            });
            stop.store(true, Relaxed);
            outcome.unwrap();
            host.join().unwrap()
        });
        assert_eq!((x[0].load(Relaxed), x[7].load(Relaxed)), (20 * STREAK + added, 10 * STREAK));
        assert!(kit.rt.counters().bytes_in_place > 0, "the guard never left the word on the host");
    });
}
