//! Sets of a runtime's queues.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Queue;

/// Some of a runtime's queues, by their numbers. Its lock is taken after a queue's.
#[derive(Debug, Default)]
pub(crate) struct Roster {
    queues: Mutex<BTreeMap<usize, Weak<Queue>>>,
    /// Whether there are any, for reading without the lock.
    occupied: AtomicBool,
}

impl Roster {
    pub(crate) fn add(&self, queue: &Arc<Queue>) {
        let mut queues = self.queues.lock();
        queues.insert(queue.number(), Arc::downgrade(queue));
        self.occupied.store(true, Ordering::Release);
    }

    pub(crate) fn remove(&self, queue: &Queue) {
        let mut queues = self.queues.lock();
        queues.remove(&queue.number());
        self.occupied.store(!queues.is_empty(), Ordering::Release);
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.occupied.load(Ordering::Acquire)
    }

    /// The queues, oldest first. A forked child has none, since it lacks their threads.
    pub(crate) fn members(&self) -> Vec<Arc<Queue>> {
        match uvm::Engine::check_process() {
            Ok(()) => self.queues.lock().values().filter_map(Weak::upgrade).collect(),
            Err(_) => Vec::new(),
        }
    }
}
