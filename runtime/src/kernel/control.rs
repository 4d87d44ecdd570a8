//! Ending a kernel early, from inside it or from the host.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};

use uvm::fail;

use super::Grid;
use crate::Result;

const SUCCESS: u8 = 1;
const FAILURE: u8 = 2;
const CANCELLED: u8 = 4;
const ABORTED: u8 = 8;

/// How a kernel ends itself. The discriminants are OpenCL's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Termination {
    /// It has its answer. The event completes.
    Success = 0,
    /// It found something wrong. The event fails, and so do the commands that depend on it.
    Failure = 1,
}

/// Keeps a value on a cache line of its own.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Apart<T>(T);

/// What a kernel's groups and its event share.
#[derive(Debug)]
pub(crate) struct Control {
    /// Every request to stop that has been made. Groups read it all the time.
    stop: AtomicU8,
    total: usize,
    run: Apart<AtomicUsize>,
}

impl Control {
    pub(crate) fn new(groups: usize) -> Self {
        Self { stop: AtomicU8::new(0), total: groups, run: Apart::default() }
    }

    #[inline]
    pub(crate) fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed) != 0
    }

    pub(crate) fn is_stopped_with_success(&self) -> bool {
        self.stop.load(Ordering::Relaxed) == SUCCESS
    }

    pub(crate) fn terminate(&self, how: Termination) {
        self.stop.fetch_or(
            if how == Termination::Success { SUCCESS } else { FAILURE },
            Ordering::Relaxed,
        );
    }

    pub(crate) fn cancel(&self) {
        _ = self.stop.compare_exchange(0, CANCELLED, Ordering::Relaxed, Ordering::Relaxed);
    }

    pub(crate) fn abort(&self) {
        self.stop.fetch_or(ABORTED, Ordering::Relaxed);
    }

    pub(crate) fn count_groups(&self, started: usize) {
        self.run.0.fetch_add(started, Ordering::Relaxed);
    }

    pub(crate) fn groups_run(&self) -> usize {
        self.run.0.load(Ordering::Relaxed)
    }

    pub(crate) fn groups_total(&self) -> usize {
        self.total
    }

    /// How the kernel `who` has ended, once all its groups have. Failure wins over success.
    pub(crate) fn outcome(&self, who: &str) -> Result<()> {
        match self.stop.load(Ordering::Relaxed) {
            stop if stop & CANCELLED != 0 => fail!(Cancelled, "{who} was cancelled"),
            stop if stop & FAILURE != 0 => fail!(KernelFailed, "{who} ended itself with failure"),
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
