//! What the source of faults and every engine's page table have in common.

use parking_lot::Mutex;

use crate::Span;
use crate::pages::mappings::Allowance;
use crate::pages::writing::Writing;
use crate::sys::thread::die;
use crate::sys::uffd::Userfault;

/// The process's userfaultfd, and the state of its mappings.
#[derive(Debug)]
pub(super) struct Process {
    pub(super) uffd: Userfault,
    pub(super) allowance: Allowance,
    /// Held from a frame's arrival by `mremap` until it is registered. Two arrivals could otherwise
    /// merge, and registering one of them would then need a mapping that may not be there.
    pub(super) arriving: Mutex<()>,
    pub(super) writing: Writing,
}

impl Process {
    pub(super) fn new(uffd: Userfault) -> Self {
        let (allowance, arriving, writing) = Default::default();
        Self { uffd, allowance, arriving, writing }
    }

    pub(super) fn wake(&self, span: Span) {
        if let Err(errno) = self.uffd.wake(span) {
            die(format_args!("cannot wake the threads that wait at {:?}: {errno}", span.start()));
        }
    }
}
