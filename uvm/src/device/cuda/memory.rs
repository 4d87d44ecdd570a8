//! A GPU's pool and page table.
//!
//! A chunk's frame on the GPU is simply the chunk's address, backed by a block of GPU memory that
//! covers its extent. A retired extent's block is kept until the next trim, because it is usually
//! retired for the sake of another, and creating a block costs about as much as copying a chunk.
//!
//! With checking on, an extent is one chunk. Its block is copied through an address of its own, and
//! appears at the chunk's address only while a loan allows it, so any other access fails.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::Mutex;

use super::blocks::{Addresses, Block, View};
use super::driver::Context;
use super::pins::Pins;
use crate::device::{DevicePageTable, Frame, Pool, Vacant};
use crate::gang::Priority;
use crate::pages::Placed;
use crate::space::SliceGuard;
use crate::{Access, Chunk, ErrorKind, Result, Span, warn};

#[derive(Debug)]
pub(super) struct Memory {
    context: &'static Context,
    checked: bool,
    pins: Arc<Pins>,
    /// The extents that are backed, by first chunk.
    extents: Mutex<HashMap<Chunk, Extent>>,
    spare: Mutex<Vec<Block>>,
    warned: Once,
}

/// The fields are in the order that they must be dropped.
#[derive(Debug)]
struct Extent {
    /// The block at the chunks' own address.
    view: Option<View>,
    /// With checking on, the block at the address through which it is copied.
    alias: Option<(View, Addresses)>,
    block: Block,
}

impl Memory {
    pub(super) fn new(context: &'static Context, checked: bool, pins: Arc<Pins>) -> Self {
        Self {
            context,
            checked,
            pins,
            extents: Mutex::default(),
            spare: Mutex::default(),
            warned: Once::new(),
        }
    }

    /// A block of `chunks` chunks. The spare ones are released before a new one is made, so that
    /// the GPU's memory stays within the capacity.
    fn block(&self, chunks: usize) -> Result<Block> {
        let mut spare = self.spare.lock();
        if let Some(index) = spare.iter().rposition(|block| block.chunks() == chunks) {
            return Ok(spare.swap_remove(index));
        }
        spare.clear();
        drop(spare);
        Block::new(self.context, chunks).inspect_err(|error| {
            if error.kind() == ErrorKind::OutOfDeviceMemory {
                self.warned.call_once(|| warn("something else has taken the GPU's memory, so less fits on it than its capacity allows. The rest is reached on the host, which is slower"));
            }
        })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.pins.withdraw(Span::EVERYTHING, Duration::MAX);
    }
}

impl Pool for Memory {
    fn take(&self, chunks: &[Chunk], _: Priority) -> Result<Vec<Vacant>> {
        let alias = |chunk| Some(self.extents.lock().get(&chunk)?.alias.as_ref()?.1.span().start());
        let home = |chunk| self.checked.then(|| alias(chunk)).flatten().unwrap_or(chunk);
        Ok(chunks
            .iter()
            .map(|&chunk| Vacant { frame: Frame::at(home(chunk)), zeroed: false })
            .collect())
    }

    /// The frame stays with its extent, until that is retired.
    fn give(&self, _: Frame, _: bool) {}

    fn trim(&self) {
        self.spare.try_lock().into_iter().for_each(|mut spare| spare.clear());
    }

    fn growth(&self, _: usize) -> usize {
        0
    }
}

impl DevicePageTable for Memory {
    fn reserve(&self, slice: Span) -> Result<SliceGuard> {
        Ok(Box::new(Addresses::at(self.context, slice)?))
    }

    fn back(&self, extent: Span) -> Result<()> {
        let block = self.block(extent.len())?;
        let (view, alias) = if self.checked {
            let alias = Addresses::anywhere(self.context, extent.len())?;
            (None, Some((block.map(alias.span().start(), Access::Write)?, alias)))
        } else {
            (Some(block.map(extent.start(), Access::Write)?), None)
        };
        self.extents.lock().insert(extent.start(), Extent { view, alias, block });
        Ok(())
    }

    fn retire(&self, extent: Span) {
        let retired = self.extents.lock().remove(&extent.start());
        let block = retired.map(|extent| extent.block);
        self.spare.lock().extend(block);
    }

    fn is_checked(&self) -> bool {
        self.checked
    }

    fn permit(&self, chunk: Chunk, allowed: &dyn Fn() -> Option<Access>) -> Result<()> {
        // Asked with the extents locked, so that of two racing calls the later answer is applied last.
        let mut extents = self.extents.lock();
        let Some(Extent { view, block, .. }) = extents.get_mut(&chunk) else { return Ok(()) };
        match (view, allowed()) {
            // Changing the rights of a mapping harms the kernels that are using it, even to add one.
            (Some(view), Some(Access::Write)) if !view.is_writable() => {
                let _pause = self.context.pause();
                view.allow(Access::Write)?;
            }
            (Some(_), Some(_)) => {}
            (view, access) => *view = access.map(|access| block.map(chunk, access)).transpose()?,
        }
        Ok(())
    }

    fn anchor(&self, run: &[Placed]) -> Result<()> {
        self.pins.anchor(run)
    }

    fn withdraw(&self, extent: Span, patience: Duration) -> bool {
        self.pins.withdraw(extent, patience)
    }

    fn pinnable(&self) -> usize {
        self.pins.pinnable()
    }

    fn attach(&self, addresses: Range<usize>) -> Result<()> {
        self.pins.attach(addresses)
    }

    fn detach(&self, addresses: Range<usize>) {
        self.pins.detach(addresses);
    }
}
