//! When a GPU kernel may be handed to the driver before the one ahead of it has ended.
//!
//! That saves the round trip between them, and must change nothing else. A kernel that has been
//! handed over can no longer be skipped, so the one ahead must be unable to fail: it has no control
//! record, and from then on cannot be cancelled. And the follower's loan begins early, so it may name
//! only memory that is lent to the leader anyway.

use std::ops::Range;
use std::time::Duration;

use crate::Event;

/// A kernel leads only if its last run was this short. Behind a longer one a round trip is nothing,
/// and a program can expect to be in time with cancelling.
pub(super) const BRIEF: Duration = Duration::from_micros(500);

/// A kernel that the driver has, and that the next may follow.
#[derive(Debug)]
pub(crate) struct Leader {
    pub(super) event: Event,
    pub(super) lent: Vec<Range<usize>>,
}

impl Leader {
    /// Whether a kernel that names `ranges` may follow.
    pub(super) fn covers(&self, ranges: &[Range<usize>]) -> bool {
        ranges.iter().enumerate().all(|(index, range)| {
            // Launches that name everything list it in the same order.
            let (before, from) = self.lent.split_at(index.min(self.lent.len()));
            from.iter().chain(before).any(|lent| lent.start <= range.start && range.end <= lent.end)
        })
    }

    /// Makes it too late to cancel the kernel. Returns false if that has been done already.
    #[must_use]
    pub(super) fn commit(&self) -> bool {
        self.event.control().is_ok_and(|control| control.commit())
    }
}
