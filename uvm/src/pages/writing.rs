//! Guessing whether the next touches of parked chunks will be writes.
//!
//! Before Linux reports a write to a chunk without pages, it clears a huge page and throws that away.
//! That takes several times as long as serving the fault. Advice against huge pages avoids it, but
//! then each fault leaves a page table to be freed, which makes reads a little slower. Only `mremap`
//! frees it: `UFFDIO_MOVE` would split the frame that arrives.

use std::sync::atomic::{AtomicU32, Ordering};

use super::Fault;
use crate::Access;

/// What the advice saves for one write, it costs for about this many reads.
const READS_PER_WRITE: u32 = 32;

/// How many more reads it takes before writes are no longer likely.
#[derive(Debug, Default)]
pub(super) struct Writing(AtomicU32);

impl Writing {
    pub(super) fn note(&self, fault: &Fault) {
        // A race only loses a count.
        let left = match fault.access {
            Access::Write if !fault.protected => READS_PER_WRITE,
            _ => self.0.load(Ordering::Relaxed).saturating_sub(1),
        };
        self.0.store(left, Ordering::Relaxed);
    }

    pub(super) fn is_likely(&self) -> bool {
        self.0.load(Ordering::Relaxed) > 0
    }
}
