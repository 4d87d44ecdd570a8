//! Ending a kernel early, from inside it or from the host.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};

use bitflags::bitflags;
use uvm::fail;

use super::Grid;
use crate::Result;

bitflags! {
    /// The reasons for which a kernel has been asked to stop.
    #[derive(Clone, Copy, PartialEq)]
    struct Stop: u8 {
        const SUCCESS = 1;
        const FAILURE = 2;
        const CANCELLED = 4;
        /// One of its groups panicked.
        const ABORTED = 8;
    }
}

/// Beside the bits of a [`Stop`], it says that cancelling comes too late.
const COMMITTED: u8 = 16;

/// How a kernel ends itself. The discriminants are OpenCL's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Termination {
    /// It has its answer. The event completes.
    Success = 0,
    /// It found something wrong. The event fails, and so do the commands that depend on it.
    Failure = 1,
}

/// What a kernel's groups and its event share.
#[derive(Debug)]
pub(crate) struct Control {
    /// The bits of a [`Stop`].
    stop: AtomicU8,
    total: usize,
    started: AtomicUsize,
}

impl Control {
    pub(crate) fn new(groups: usize) -> Self {
        Self { stop: AtomicU8::new(0), total: groups, started: AtomicUsize::new(0) }
    }

    #[inline]
    fn stop(&self) -> Stop {
        Stop::from_bits_truncate(self.stop.load(Ordering::Relaxed))
    }

    #[inline]
    pub(crate) fn is_stopped(&self) -> bool {
        !self.stop().is_empty()
    }

    pub(crate) fn is_stopped_with_success(&self) -> bool {
        self.stop() == Stop::SUCCESS
    }

    pub(crate) fn terminate(&self, how: Termination) {
        let stop = if how == Termination::Success { Stop::SUCCESS } else { Stop::FAILURE };
        self.stop.fetch_or(stop.bits(), Ordering::Relaxed);
    }

    pub(crate) fn cancel(&self) {
        _ = self.stop.compare_exchange(
            0,
            Stop::CANCELLED.bits(),
            Ordering::Relaxed,
            Ordering::Relaxed,
        );
    }

    /// Has the kernel end as if it were never cancelled. Returns false if it has been already.
    #[must_use]
    pub(crate) fn commit(&self) -> bool {
        self.stop.fetch_or(COMMITTED, Ordering::Relaxed) & !COMMITTED == 0
    }

    pub(crate) fn abort(&self) {
        self.stop.fetch_or(Stop::ABORTED.bits(), Ordering::Relaxed);
    }

    pub(crate) fn count_groups(&self, started: usize) {
        self.started.fetch_add(started, Ordering::Relaxed);
    }

    pub(crate) fn groups_run(&self) -> usize {
        self.started.load(Ordering::Relaxed)
    }

    pub(crate) fn groups_total(&self) -> usize {
        self.total
    }

    /// How the kernel `who` has ended, once all its groups have. Failure wins over success.
    pub(crate) fn outcome(&self, who: impl FnOnce() -> String) -> Result<()> {
        match self.stop() {
            stop if stop.contains(Stop::CANCELLED) => fail!(Cancelled, "{} was cancelled", who()),
            stop if stop.contains(Stop::FAILURE) => {
                fail!(KernelFailed, "{} ended itself with failure", who())
            }
            _ => Ok(()),
        }
    }
}

/// One call of a kernel: its place in the grid, and the means to end the whole kernel.
#[derive(Debug)]
pub struct Group<'a> {
    index: usize,
    grid: Grid,
    control: &'a Control,
}

impl<'a> Group<'a> {
    pub(crate) fn new(index: usize, grid: Grid, control: &'a Control) -> Self {
        Self { index, grid, control }
    }

    /// The group's number, counted from 0 along x, then y, then z.
    #[inline]
    pub fn index(&self) -> usize {
        self.index
    }

    /// The number of groups in the grid.
    #[inline]
    pub fn count(&self) -> usize {
        self.control.total
    }

    /// The group's x, y and z.
    #[inline]
    pub fn position(&self) -> [usize; 3] {
        let [x, y, _] = self.grid.size();
        [self.index % x, self.index / x % y, self.index / x / y]
    }

    /// The grid.
    #[inline]
    pub fn grid(&self) -> Grid {
        self.grid
    }

    /// Ends the whole kernel: no further group starts, and running ones stop at their next
    /// [check](Self::should_stop). It returns, and the group should then return too.
    ///
    /// If some groups ask for success and others for failure, failure wins.
    pub fn terminate(&self, how: Termination) {
        self.control.terminate(how);
    }

    /// Whether the kernel has been terminated or cancelled. A long group should ask now and then.
    #[inline]
    pub fn should_stop(&self) -> bool {
        self.control.is_stopped()
    }
}
