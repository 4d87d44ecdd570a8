//! Moving extents between the card and the host, while the GPU is idle.
//!
//! The copies go through the blocks' aliases, so the program's addresses are remapped while they
//! run. That takes about as long as they do, so a copy that can start never waits for a remap.
//!
//! Any kernel may have written a victim, so all of it is copied back, or else compared with a
//! snapshot. An extent's old block keeps its bytes until the copy is known to be complete, so a
//! failure can be undone.
//!
//! Victims leave at less than the link's speed. The driver reads from the card to remap, and the card
//! asks the host for what arrives. Both wait behind a full queue of outbound data.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::forecast::Swap;
use super::snapshots::{Snapshot, Snapshots};
use super::supply::{Backing, Supply};
use super::table::{Extent, ExtentId, Table};
use crate::cuda::{Context, Marker, Stream, sys as cu};
use crate::device::cuda::blocks::{Addresses, Block};
use crate::journal::Journal;
use crate::trace::record::Cause;
use crate::{Access, CHUNK_SIZE, Chunk, ErrorKind, Location, Result, Span};

const DOING: &str = "moving memory between the host and the GPU";

/// In bytes a second. It stands in if the card is too full for the link to be measured.
const USUAL_LINK_SPEED: f32 = 25e9;
/// The share of the link's speed at which victims leave.
const PACE: f32 = 0.7;

/// A copy from the card to the host, of whole chunks.
#[derive(Clone, Copy, Debug)]
pub struct Departure {
    /// The address on the host.
    pub to: usize,
    /// The address on the card.
    pub from: usize,
    /// The size of both.
    pub bytes: usize,
    /// The most bytes that may be sent in a second.
    pub speed: f32,
    /// If there is one, only the parts that differ from it are sent.
    pub snapshot: Option<Snapshot>,
}

/// Queues a departure on a stream.
///
/// # Safety
///
/// The stream is one of that GPU's, which may use all the ranges until it has done the copy.
pub type PacedCopy = unsafe fn(&'static Context, cu::CUstream, Departure) -> Result<()>;

/// A stream for each direction.
#[derive(Debug)]
pub(super) struct Engines {
    context: &'static Context,
    inbound: Stream,
    outbound: Stream,
    paced_copy: PacedCopy,
    /// In bytes a second.
    pub(super) link_speed: f32,
}

/// An extent that has changed sides.
#[derive(Debug)]
pub(super) struct Moved {
    start: Option<Chunk>,
    pub(super) chunks: usize,
    inbound: bool,
    /// Its share of the exchange's time, for each chunk.
    took: Duration,
}

impl Moved {
    pub(super) fn record(&self, journal: &mut Journal, gpu: Location) {
        for chunk in self.start.into_iter().flat_map(|start| Span::new(start, self.chunks).iter()) {
            if self.inbound {
                journal.migration(
                    chunk,
                    [Location::Host, gpu],
                    Cause::Loan,
                    false,
                    self.took,
                    None,
                );
                journal.release(chunk, Location::Host, false);
            } else {
                journal.migration(
                    chunk,
                    [gpu, Location::Host],
                    Cause::Eviction,
                    false,
                    self.took,
                    None,
                );
                journal.release(chunk, gpu, true);
            }
        }
    }
}

/// One exchange.
struct Exchange<'a> {
    engines: &'a Engines,
    table: &'a mut Table,
    supply: &'a mut Supply,
    snapshots: &'a mut Snapshots,
    leaving: VecDeque<Leaving>,
    left: Vec<ExtentId>,
    /// The arrivals whose copies have been queued, each with its new block.
    coming: VecDeque<(ExtentId, Backing)>,
    /// Those that have been given that block. They are mapped last of all.
    arriving: Vec<ExtentId>,
    /// The victims that are not mapped yet.
    hidden: VecDeque<ExtentId>,
}

/// A victim whose copy has been queued.
struct Leaving {
    id: ExtentId,
    /// Its old block, which has its bytes until `copied` is reached.
    block: Backing,
    copied: Marker,
}

impl Engines {
    pub(super) fn new(context: &'static Context, paced_copy: PacedCopy) -> Result<Self> {
        let (inbound, outbound) = (Stream::new(context)?, Stream::new(context)?);
        let engines = Self { context, inbound, outbound, paced_copy, link_speed: USUAL_LINK_SPEED };
        Ok(Self { link_speed: engines.measure_link().unwrap_or(USUAL_LINK_SPEED), ..engines })
    }

    fn measure_link(&self) -> Result<f32> {
        const CHUNKS: usize = 4;
        let context = self.context;
        let addresses = Addresses::anywhere(context, 2 * CHUNKS)?;
        let [to, from] = [0, CHUNKS].map(|offset| addresses.span().start().after(offset));
        let blocks = [Block::new(context, CHUNKS)?, Block::on_host(context, CHUNKS)?];
        let _views = [blocks[0].map(to, Access::Write)?, blocks[1].map(from, Access::Write)?];
        let [to, from] = [to, from].map(|start| start.address() as cu::CUdeviceptr);
        let mut best = Duration::MAX;
        for _ in 0..8 {
            // The GPU's own clock leaves out the wait for other processes' turns.
            // SAFETY: the stream is this context's.
            let now = || unsafe { Marker::timed(context, self.inbound.raw()) };
            // SAFETY: both blocks are this function's own, and outlive the copy.
            let (start, queued, end) = (now(), unsafe { self.fetch(to, from, CHUNKS) }, now());
            queued.and(self.inbound.synchronize(DOING))?;
            best = best.min(end?.since(&start?)?);
        }
        Ok((CHUNKS * CHUNK_SIZE) as f32 / best.as_secs_f32())
    }

    /// Moves what it can of `swap`, which may be out of date, and returns what has moved.
    ///
    /// # Safety
    ///
    /// As [`Plain::exchange`](super::Plain::exchange).
    pub(super) unsafe fn exchange(
        &self,
        table: &mut Table,
        supply: &mut Supply,
        snapshots: &mut Snapshots,
        Swap { mut arrivals, mut victims }: Swap<ExtentId>,
    ) -> (Vec<Moved>, Result<()>) {
        arrivals.retain(|&id| table.is_absent(id));
        victims.retain(|&id| table.get(id).is_some_and(|extent| extent.is_resident()));
        // A block is slow to make, so each arrival should find a victim of its size next in line.
        for ids in [&mut arrivals, &mut victims] {
            ids.sort_by_key(|&id| Reverse(table.get(id).map(Extent::chunks)));
        }
        // Those that are only compared are soon done, and should not queue behind the others.
        victims.sort_by_key(|&id| snapshots.of(id).is_none());
        let (leaving, left, coming, arriving, hidden) = Default::default();
        let (engines, started) = (self, Instant::now());
        let mut exchange =
            Exchange { engines, table, supply, snapshots, leaving, left, coming, arriving, hidden };
        let outcome = exchange.run(&arrivals, &victims);
        let outcome = outcome.and(exchange.land());

        let Exchange { left, arriving, .. } = exchange;
        arrivals.iter().chain(&victims).for_each(|&id| table.extent(id).show());
        if outcome.is_err() {
            snapshots.release();
        }
        let ids = left.iter().map(|&id| (id, false)).chain(arriving.iter().map(|&id| (id, true)));
        let extents: Vec<_> =
            ids.filter_map(|(id, inbound)| Some((table.get(id)?, inbound))).collect();
        let chunks: usize = extents.iter().map(|(extent, _)| extent.chunks()).sum();
        let took = started.elapsed() / chunks.max(1) as u32;
        let moved = extents.into_iter().map(|(extent, inbound)| Moved {
            start: extent.start(),
            chunks: extent.chunks(),
            inbound,
            took,
        });
        (moved.collect(), outcome)
    }

    /// # Safety
    ///
    /// Both ranges are mapped, and nothing else uses them, until the stream has done the copy.
    unsafe fn fetch(
        &self,
        to: cu::CUdeviceptr,
        from: cu::CUdeviceptr,
        chunks: usize,
    ) -> Result<()> {
        let stream = &self.inbound;
        // SAFETY: passed on to the caller.
        let copy = || unsafe { cu::cuMemcpyAsync(to, from, chunks * CHUNK_SIZE, stream.raw()) };
        self.context.call(DOING, copy)
    }
}

impl Exchange<'_> {
    fn run(&mut self, arrivals: &[ExtentId], victims: &[ExtentId]) -> Result<()> {
        for &victim in victims {
            self.start_eviction(victim, victims)?;
        }
        for &arrival in arrivals {
            let chunks = self.table.extent(arrival).chunks();
            while self.is_better_after_eviction(chunks) && self.advance()? {}
            self.start_arrival(arrival)?;
        }
        while self.advance()? {}
        let Self { engines, table, supply, snapshots, left, arriving, .. } = self;
        let Engines { context, inbound, outbound, .. } = engines;
        // SAFETY: the GPU is idle, the victims have left, and `land` waits for the streams.
        unsafe { snapshots.renew(context, [outbound, inbound], table, supply, [left, arriving]) };
        arriving.iter().try_for_each(|&id| table.extent(id).try_show())
    }

    /// Whether an arrival of `chunks` lacks room, or may get a block of its size from a victim.
    fn is_better_after_eviction(&self, chunks: usize) -> bool {
        let next = self.leaving.front().map(|victim| victim.block.chunks());
        self.supply.room() < chunks || !self.supply.has_spare(chunks) && next >= Some(chunks)
    }

    /// Frees the block of the next victim or, rather than wait for that, remaps one extent. Returns
    /// false if neither is left to do.
    ///
    /// Arrivals come last. Unmapping their homes is what a copy beside it slows the most.
    fn advance(&mut self) -> Result<bool> {
        let may_wait = self.hidden.is_empty() && self.coming.is_empty();
        if let Some(victim) = self.leaving.front().filter(|it| may_wait || it.copied.is_reached()) {
            victim.copied.wait(DOING)?;
            let Leaving { id, block, .. } = self.leaving.pop_front().expect("it has a front");
            self.supply.keep(block);
            self.left.push(id);
        } else if let Some(id) = self.hidden.pop_front() {
            self.table.extent(id).try_show()?;
        } else if let Some((id, block)) = self.coming.pop_front() {
            self.table.rebind(id, Some(block));
            self.arriving.push(id);
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// A victim for which the host has no room stays.
    fn start_eviction(&mut self, id: ExtentId, victims: &[ExtentId]) -> Result<()> {
        let chunks = self.table.extent(id).chunks();
        let snapshot = self.snapshots.of(id).filter(|_| self.table.extent(id).home.is_some());
        if self.table.extent(id).home.is_none() {
            match self.supply.on_host(chunks, self.table.spare_homes(victims)) {
                Ok(home) => self.table.extent(id).home = Some(home),
                Err(error) if error.kind() == ErrorKind::DeviceError => return Err(error),
                Err(_) => return Ok(()),
            }
        }
        let Engines { context, outbound, paced_copy, link_speed, .. } = self.engines;
        let extent = self.table.extent(id);
        let (Some(home), Some(block)) = (&mut extent.home, &mut extent.block) else {
            unreachable!("a victim is resident, and has just been given a home")
        };
        let (to, from) = (home.alias()? as usize, block.alias()? as usize);
        let (bytes, speed) = (chunks * CHUNK_SIZE, PACE * link_speed);
        let departure = Departure { to, from, bytes, speed, snapshot };
        // SAFETY: the GPU is idle, and all three blocks are kept until the copy is over.
        unsafe { paced_copy(context, outbound.raw(), departure) }?;
        let copied = outbound.mark()?;
        let block = self.table.rebind(id, None).expect("a victim is resident");
        self.leaving.push_back(Leaving { id, block, copied });
        self.hidden.push_back(id);
        Ok(())
    }

    fn start_arrival(&mut self, id: ExtentId) -> Result<()> {
        let extent = self.table.extent(id);
        let chunks = extent.chunks();
        let Some(mut block) = self.supply.on_card(chunks)? else { return Ok(()) };
        let from = extent.home.as_mut().expect("an absent extent has a home").alias()?;
        // SAFETY: the GPU is idle, and both blocks are kept until the copy is over.
        unsafe { self.engines.fetch(block.alias()?, from, chunks) }?;
        self.coming.push_back((id, block));
        Ok(())
    }

    /// Waits for the copies. An extent whose copy may have failed goes back to where it was, and so
    /// does an arrival that cannot be mapped.
    fn land(&mut self) -> Result<()> {
        let Engines { inbound, outbound, .. } = self.engines;
        let (sent, fetched) = (outbound.synchronize(DOING), inbound.synchronize(DOING));
        self.coming.clear();
        for Leaving { id, block, .. } in self.leaving.drain(..) {
            self.table.rebind(id, Some(block));
        }
        let is_lost =
            |id: &mut ExtentId| fetched.is_err() || self.table.extent(*id).try_show().is_err();
        for id in self.arriving.extract_if(.., is_lost).collect::<Vec<_>>() {
            self.table.rebind(id, None);
        }
        sent.and(fetched)
    }
}
