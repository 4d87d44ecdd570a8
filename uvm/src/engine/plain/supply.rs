//! The blocks that back plain memory. Each is charged for as long as it lives.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::cuda::{Context, sys as cu};
use crate::device::cuda::blocks::{Addresses, Block, View};
use crate::engine::Engine;
use crate::{Access, Bytes, CHUNK_SIZE, Chunk, ErrorKind, GIB, Location, Result, fail, machine};

/// Host memory that is left to the rest of the machine, whatever the limit. Homes cannot be swapped.
const HOST_RESERVE: usize = GIB;

/// A block, on either side. The fields are in the order that they must be dropped.
#[derive(Debug)]
pub(super) struct Backing {
    /// A second mapping, through which the block is copied while the program's addresses change.
    alias: Option<(View, Addresses)>,
    block: Block,
    context: &'static Context,
    _charge: Charge,
}

impl Backing {
    pub(super) fn chunks(&self) -> usize {
        self.block.chunks()
    }

    pub(super) fn map(&self, start: Chunk) -> Result<View> {
        self.block.map(start, Access::Write)
    }

    /// The address of its alias, which is made on first use.
    pub(super) fn alias(&mut self) -> Result<cu::CUdeviceptr> {
        let (_, addresses) = match &mut self.alias {
            Some(alias) => alias,
            None => {
                let addresses = Addresses::anywhere(self.context, self.chunks())?;
                self.alias.insert((self.map(addresses.span().start())?, addresses))
            }
        };
        Ok(addresses.span().start().address() as cu::CUdeviceptr)
    }
}

/// A number of chunks, and the account that gets them back on drop.
#[derive(Debug)]
enum Charge {
    Card(usize, Arc<Engine>, Location),
    Host(usize, Arc<AtomicUsize>),
}

impl Drop for Charge {
    fn drop(&mut self) {
        match self {
            Self::Card(chunks, engine, gpu) => {
                _ = engine.update(|tables| tables.ledger(*gpu).give_back(*chunks));
            }
            Self::Host(chunks, total) => _ = total.fetch_sub(*chunks, Ordering::Relaxed),
        }
    }
}

#[derive(Debug)]
pub(super) struct Supply {
    engine: Arc<Engine>,
    gpu: Location,
    context: &'static Context,
    /// The bytes of the card that stay free.
    margin: usize,
    /// Blocks on the card that victims have left. They keep their aliases for the next arrivals.
    spare: Vec<Backing>,
    /// The chunks of all homes, and the most that there may be.
    on_host: Arc<AtomicUsize>,
    host_limit: usize,
}

impl Supply {
    pub(super) fn new(
        engine: Arc<Engine>,
        gpu: Location,
        context: &'static Context,
        host_limit: usize,
        margin: usize,
    ) -> Self {
        let (spare, on_host) = Default::default();
        Self { engine, gpu, context, margin, spare, on_host, host_limit }
    }

    /// The number of chunks that can come to the card without an eviction.
    pub(super) fn room(&self) -> usize {
        let vacant = self.engine.update(|tables| tables.ledger(self.gpu).vacancy()).unwrap_or(0);
        vacant + self.spare.iter().map(Backing::chunks).sum::<usize>()
    }

    /// Fails if `chunks` more could fit nowhere, beside the `absent` ones that are on the host.
    pub(super) fn check(&self, chunks: usize, absent: usize) -> Result<()> {
        match chunks.saturating_sub(self.room()) {
            overflow if overflow > self.host_limit.saturating_sub(absent) => self.refuse(),
            _ => Ok(()),
        }
    }

    fn refuse<T>(&self) -> Result<T> {
        let limit = Bytes(self.host_limit * CHUNK_SIZE);
        fail!(OutOfDeviceMemory, "the GPU is full, and the host may take only {limit}")
    }

    /// A block on the card, or none if there is no room.
    pub(super) fn on_card(&mut self, chunks: usize) -> Result<Option<Backing>> {
        if let Some(index) = self.spare.iter().rposition(|spare| spare.chunks() == chunks) {
            return Ok(Some(self.spare.swap_remove(index)));
        }
        if self.room() < chunks {
            return Ok(None);
        }
        let set_aside = || {
            self.engine.update(|tables| {
                let granted = tables.ledger(self.gpu).set_aside(chunks);
                let occupancy = tables.ledger(self.gpu).occupancy();
                tables.journal.occupancy(occupancy);
                granted
            })
        };
        while !set_aside()? {
            if self.spare.pop().is_none() {
                return Ok(None);
            }
        }
        let charge = Charge::Card(chunks, Arc::clone(&self.engine), self.gpu);
        let is_free = self.context.memory()?.0 >= chunks * CHUNK_SIZE + self.margin;
        match is_free.then(|| Block::new(self.context, chunks)) {
            Some(Ok(block)) => Ok(Some(self.backing(block, charge))),
            Some(Err(error)) if error.kind() != ErrorKind::OutOfDeviceMemory => Err(error),
            // Another process has taken the memory. The housekeeper lets us ask again later.
            _ => {
                drop(charge);
                self.engine.update(|tables| tables.ledger(self.gpu).squeeze()).map(|()| None)
            }
        }
    }

    /// Whether a victim has left a block of just this size.
    pub(super) fn has_spare(&self, chunks: usize) -> bool {
        self.spare.iter().any(|spare| spare.chunks() == chunks)
    }

    /// Keeps a block on the card for the next call of [`on_card`](Self::on_card).
    pub(super) fn keep(&mut self, block: Backing) {
        self.spare.push(block);
    }

    /// A block on the host. To stay within the limit, it takes as many of `spare_homes` as it must.
    pub(super) fn on_host(
        &self,
        chunks: usize,
        mut spare_homes: impl Iterator<Item = Backing>,
    ) -> Result<Backing> {
        let is_allowed = || self.on_host.load(Ordering::Relaxed) + chunks <= self.host_limit;
        let is_available = || machine::available_memory() >= chunks * CHUNK_SIZE + HOST_RESERVE;
        while !(is_allowed() && is_available()) {
            match spare_homes.next() {
                Some(home) if home.chunks() == chunks => return Ok(home),
                Some(_) => {}
                None if is_allowed() => {
                    fail!(OutOfHostMemory, "the GPU and the host are both full")
                }
                None => return self.refuse(),
            }
        }
        let block = Block::on_host(self.context, chunks)?;
        self.on_host.fetch_add(chunks, Ordering::Relaxed);
        Ok(self.backing(block, Charge::Host(chunks, Arc::clone(&self.on_host))))
    }

    fn backing(&self, block: Block, charge: Charge) -> Backing {
        Backing { alias: None, block, context: self.context, _charge: charge }
    }
}
