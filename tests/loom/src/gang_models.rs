//! A gang lends a borrowed closure to its helpers. They must all be out of it when the call returns.

use std::sync::Arc;
use std::thread;

use crate::Plain;
use crate::gang::{Gang, Priority};

fn share(gang: &Gang, priority: Priority) {
    let items = [Plain::default(), Plain::default()];
    let alive = Plain::default();
    gang.run(2, priority, &{
        let next = std::sync::atomic::AtomicUsize::new(0);
        let (items, alive) = (items.clone(), alive.clone());
        move || {
            assert_eq!(alive.get(), 0, "the step was called after the gang returned");
            let index = next.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
            items.get(index).map(Plain::add).is_some()
        }
    });
    alive.set(1);
    assert_eq!(items.map(|item| item.get()), [1, 1]);
}

pub(crate) fn work_is_done_once_and_over_on_return() {
    share(&Gang::new("helper", 3, || ()).unwrap(), Priority::Normal);
}

pub(crate) fn urgent_work_calls_the_helper_away() {
    let gang = Arc::new(Gang::new("helper", 2, || ()).unwrap());
    let shared = Arc::clone(&gang);
    let urgent = thread::spawn(move || share(&shared, Priority::Urgent));
    share(&gang, Priority::Normal);
    urgent.join().unwrap();
}
