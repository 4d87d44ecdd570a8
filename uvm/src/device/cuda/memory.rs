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
use std::sync::Arc;

use parking_lot::Mutex;

use super::blocks::{Addresses, Block, View};
use super::driver::Context;
use super::pins::Pins;
use crate::device::{DevicePageTable, Frame, Pool, Vacant};
use crate::gang::Priority;
use crate::space::SliceGuard;
use crate::{Access, Chunk, Result, Span};

#[derive(Debug)]
pub(super) struct Memory {
    context: &'static Context,
    checked: bool,
    pins: Arc<Pins>,
    /// The extents that are backed, by first chunk.
    extents: Mutex<HashMap<Chunk, Extent>>,
    spare: Mutex<Vec<Block>>,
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
        Self { context, checked, pins, extents: Mutex::default(), spare: Mutex::default() }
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
        Block::new(self.context, chunks)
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

    fn permit(&self, span: Span, allowed: &dyn Fn(Chunk) -> Option<Access>) -> Result<()> {
        for chunk in span.iter().take_while(|_| self.checked) {
            // Asked with the extents locked, so that of two racing calls the later answer is applied last.
            let mut extents = self.extents.lock();
            let Some(Extent { view, block, .. }) = extents.get_mut(&chunk) else { continue };
            match (view, allowed(chunk)) {
                (Some(view), Some(access)) => view.allow(access)?,
                (view, access) => {
                    *view = access.map(|access| block.map(chunk, access)).transpose()?
                }
            }
        }
        Ok(())
    }

    fn attach(&self, addresses: Range<usize>) -> Result<()> {
        self.pins.attach(addresses)
    }

    fn detach(&self, addresses: Range<usize>) {
        self.pins.detach(addresses);
    }
}
