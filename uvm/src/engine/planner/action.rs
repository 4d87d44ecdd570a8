//! What the planner asks of the executor, and what it hears back.

use std::time::Duration;

use rangemap::RangeSet;

use super::Change;
use crate::device::Frame;
use crate::pages::{Placed, Refusal};
use crate::{Chunk, Location, Result};

/// Something slow, for the executor to do outside the lock.
#[derive(Debug)]
pub(crate) enum Action {
    /// Park these frames. If `force`, drop the pages of those that will not move.
    Park {
        frames: Vec<Placed>,
        force: bool,
    },
    Map(Vec<Placed>),
    /// Map these frames write-protected. Each may come with a parked frame that has the same bytes.
    Share(Vec<(Placed, Option<Frame>)>),
    Unprotect(Vec<Placed>),
    /// Map the first frames with their own pages, and check that the second are mapped so.
    Expose(Vec<Placed>, Vec<Placed>),
    /// Let the GPU reach these exposed frames, whose chunks are consecutive and in one extent.
    Anchor(Location, Vec<Placed>),
    Change(Change),
    /// Ask a device's policy for `count` victims. The chunks that are `lent` cannot go.
    Rank {
        device: Location,
        lent: RangeSet<Chunk>,
        incoming: Chunk,
        count: usize,
    },
    /// Start a wave.
    Copy(Vec<Move>),
    /// Wait for the oldest wave in flight.
    Land,
}

/// One frame to take and fill.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Move {
    pub(crate) chunk: Chunk,
    pub(crate) from: Option<(Location, Frame)>,
    pub(crate) to: Location,
    /// The frame to fill, if the chunk has an anchor. Otherwise one is taken from the pool.
    pub(crate) into: Option<Frame>,
}

/// How an [`Action`] ended.
#[derive(Debug)]
pub(crate) enum Outcome {
    /// The page table has changed, except for the `refused` chunks. Those in `written` were
    /// written before they could be protected.
    Paged {
        refused: Vec<Refusal>,
        written: Vec<Chunk>,
    },
    Anchored(Result<()>),
    /// Whether the change was made.
    Changed(Change, Result<bool>),
    Ranked(Vec<Chunk>),
    Started,
    /// The filled frames in the order of their moves, each with a sample of its bytes for the trace.
    Landed(Result<Vec<(Frame, Option<u32>)>>, Duration),
}
