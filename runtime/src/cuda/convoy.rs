//! When a GPU kernel may be handed to the driver before the one ahead of it has ended.
//!
//! That saves the round trip between them. A kernel that has been handed over can no longer be
//! skipped, so the one ahead has no control record, and from then on cannot be cancelled. Only a
//! fault of the GPU can still fail it, and that fails all the kernels that the driver has.
//!
//! The two must name the same memory. The follower's loan begins early, so it may not name more. Nor
//! may it name less: the leader could then be the last to own an allocation, and freeing one waits
//! for running kernels.

use std::ops::Range;
use std::time::Duration;

use uvm::cuda::Context;

use crate::Event;

/// A kernel leads only if its last run was this short. Behind a longer one a round trip is little,
/// and a program can expect to be in time with cancelling.
pub(super) const BRIEF: Duration = Duration::from_millis(1);

/// A kernel that the driver has, and that the next may follow.
#[derive(Debug)]
pub(crate) struct Leader {
    pub(crate) context: &'static Context,
    pub(super) event: Event,
    pub(super) lent: Vec<Range<usize>>,
}

impl Leader {
    /// Makes it too late to cancel the kernel. Returns false if that has been done already.
    #[must_use]
    pub(super) fn commit(&self) -> bool {
        self.event.control().is_ok_and(|control| control.commit())
    }
}
