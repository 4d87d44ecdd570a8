//! Spare chunks of memory, which hold a frame's bytes for a moment.

use parking_lot::Mutex;

use crate::frame::Frame;
use crate::sys::Errno;
use crate::sys::memory::Segment;

/// Hands out one frame to each thread that asks, and keeps a few for the next time.
#[derive(Debug)]
pub(super) struct Scratch {
    spare: Mutex<Vec<Segment>>,
    most_kept: usize,
}

impl Scratch {
    pub(super) fn new(most_kept: usize) -> Self {
        Self { spare: Mutex::default(), most_kept }
    }

    /// Calls `work` with a frame that nothing else uses. It never waits for another caller.
    pub(super) fn with<R>(&self, work: impl FnOnce(Frame) -> R) -> Result<R, Errno> {
        let kept = self.spare.lock().pop();
        let segment = kept.map_or_else(|| Segment::optional(1), Ok)?;
        let result = work(Frame::at(segment.span().start()));
        let mut spare = self.spare.lock();
        if spare.len() < self.most_kept {
            spare.push(segment);
        }
        Ok(result)
    }
}
