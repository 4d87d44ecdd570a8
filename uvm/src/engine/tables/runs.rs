//! Which threads belong to which device, and which devices are running.

use rustc_hash::FxHashMap;

use crate::chunk::MAX_DEVICES;
use crate::{Location, Residency, ThreadId};

#[derive(Debug, Default)]
pub(crate) struct Runs {
    workers: FxHashMap<ThreadId, Location>,
    /// The number of runs under way on each device, indexed by [`Location::slot`].
    running: [usize; MAX_DEVICES + 1],
    /// For each device, a number that changes whenever all its workers are known to be idle.
    epochs: [u64; MAX_DEVICES + 1],
}

impl Runs {
    pub(crate) fn enlist(&mut self, thread: ThreadId, device: Location) {
        self.workers.insert(thread, device);
    }

    pub(crate) fn dismiss(&mut self, thread: ThreadId) {
        self.workers.remove(&thread);
    }

    /// The location that `thread` works for, and that location's epoch.
    pub(crate) fn employer(&self, thread: ThreadId) -> (Location, u64) {
        let location = self.workers.get(&thread).copied().unwrap_or(Location::Host);
        (location, self.epochs[location.slot()])
    }

    /// Whether threads may be running on `side`.
    pub(crate) fn is_active(&self, side: Location) -> bool {
        side == Location::Host || self.running[side.slot()] > 0
    }

    /// Whether no thread may be running in any of these locations.
    pub(crate) fn are_idle(&self, locations: Residency) -> bool {
        !locations.locations().any(|location| self.is_active(location))
    }

    pub(crate) fn start(&mut self, device: Location) {
        self.running[device.slot()] += 1;
    }

    /// Notes that a kernel is about to start, and says whether it is alone on its device.
    pub(crate) fn next_kernel(&mut self, device: Location) -> bool {
        let alone = self.running[device.slot()] == 1;
        self.epochs[device.slot()] += u64::from(alone);
        alone
    }

    pub(crate) fn end(&mut self, device: Location) {
        self.running[device.slot()] -= 1;
        self.epochs[device.slot()] += u64::from(!self.is_active(device));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_lasts_while_any_run_may_have_workers_busy() {
        let (mut runs, device, worker) = (Runs::default(), Location::Device(2), ThreadId(7));
        runs.enlist(worker, device);
        (0..2).for_each(|_| runs.start(device));
        assert!(!runs.next_kernel(device));
        runs.end(device);
        assert_eq!((runs.is_active(device), runs.employer(worker)), (true, (device, 0)));
        runs.end(device);
        assert_eq!((runs.is_active(device), runs.employer(worker)), (false, (device, 1)));
        runs.dismiss(worker);
        assert_eq!(runs.employer(worker), (Location::Host, 0));
    }
}
