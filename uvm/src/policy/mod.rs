//! The choices that affect speed and nothing else: what to evict, and what to fetch early.
//!
//! A policy only gives hints. The engine ignores any that name the wrong chunks, and decides by
//! itself when it gets none. A custom policy runs on a thread of its own, so it may block, panic or
//! touch managed memory: it is then passed over, and the fault goes on without it.

mod adaptive;
mod advisers;
mod contest;
mod fifo;
mod isolated;
mod sequential;
mod thrash;
mod turns;

pub(crate) use adaptive::Adaptive;
pub(crate) use advisers::{Advisers, News, Ranker};
pub(crate) use fifo::Fifo;
pub(crate) use isolated::Isolated;
pub(crate) use sequential::Sequential;
pub(crate) use thrash::ThrashGuard;
pub(crate) use turns::{FEW, TurnGuard};

use crate::{Access, Chunk, Location, Span};

/// Chooses which chunks leave a full device. Each device has its own.
///
/// A policy hears of arrivals and departures, but not of touches that do not fault.
pub trait EvictionPolicy: Send + 'static {
    /// `chunk` has entered the pool.
    fn arrived(&mut self, chunk: Chunk);

    /// `chunk` has left the pool: `evicted` to make room, or else moved or freed by the program.
    fn left(&mut self, chunk: Chunk, evicted: bool);

    /// A launch or a loan has named `chunks`, which fit in the pool.
    fn used(&mut self, chunks: Span) {
        _ = chunks;
    }

    /// Ranks up to `count` resident chunks, the best to evict first, to make room for `incoming`.
    ///
    /// This is only a question. Some of them may be impossible to evict just now, in which case it
    /// is asked again with a larger count. [`left`](Self::left) says which ones went.
    fn victims(&mut self, incoming: Chunk, count: usize) -> Vec<Chunk>;
}

/// Chooses which chunks come along when one faults.
pub trait ReadAheadPolicy: Send + 'static {
    /// The chunks to bring with `miss.chunk`. Those outside its allocation are ignored, and so are
    /// any beyond the first `miss.limit`.
    fn window(&mut self, miss: &Miss) -> Span;
}

/// A fault, as a [`ReadAheadPolicy`] sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Miss {
    /// The chunk that was touched.
    pub chunk: Chunk,
    /// The allocation that it belongs to.
    pub allocation: Span,
    /// Who touched it.
    pub side: Location,
    /// How it was touched.
    pub access: Access,
    /// The largest window that will be honoured.
    pub limit: usize,
    /// Whether each chunk that comes evicts another.
    pub(crate) is_crowded: bool,
}

impl Miss {
    /// The host's read of `chunk`, with all of `allocation` as the limit, for testing a policy.
    pub fn new(chunk: Chunk, allocation: Span) -> Self {
        let (side, access) = (Location::Host, Access::Read);
        Self { chunk, allocation, side, access, limit: allocation.len(), is_crowded: false }
    }
}
