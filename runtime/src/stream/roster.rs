//! Sets of a runtime's queues.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Queue;

/// Some of a runtime's queues, by their numbers. Its lock is taken after a queue's.
#[derive(Debug, Default)]
pub(crate) struct Roster(Mutex<BTreeMap<usize, Weak<Queue>>>);

impl Roster {
    pub(crate) fn add(&self, queue: &Arc<Queue>) {
        self.0.lock().insert(queue.number(), Arc::downgrade(queue));
    }

    pub(crate) fn remove(&self, queue: &Queue) {
        self.0.lock().remove(&queue.number());
    }

    /// The queues, oldest first. A forked child has none, since it lacks their threads.
    pub(crate) fn members(&self) -> Vec<Arc<Queue>> {
        match uvm::Engine::check_process() {
            Ok(()) => self.0.lock().values().filter_map(Weak::upgrade).collect(),
            Err(_) => Vec::new(),
        }
    }
}
