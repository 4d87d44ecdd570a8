//! Short GPU kernels are queued on the driver's stream, and behave as if they had taken turns.

use std::sync::atomic::Ordering::Relaxed;

use uvm_runtime::{DeviceKind, ErrorKind, Event};

use crate::kit::Kit;

#[test]
#[ignore = "needs a GPU"]
fn each_kernel_has_run_if_and_only_if_its_event_says_so() {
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
                assert!(outcomes[cancelled + 1..].iter().all(|&it| it == Err(ErrorKind::Skipped)));
            }
        }
        _ = kit.stream.synchronize();
        ran += events.iter().filter(|event| event.groups_run().unwrap() > 0).count() as u64;
        assert_eq!(x[0].load(Relaxed), ran);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn memory_can_be_freed_and_touched_between_queued_kernels() {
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
}
