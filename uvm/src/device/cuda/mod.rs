//! An NVIDIA GPU as a pool.
//!
//! The GPU has a page table of its own, so a chunk's frame there is simply the chunk's address,
//! backed by a block of GPU memory that covers its extent. Blocks are recycled, because creating
//! one costs about as much as copying a chunk.
//!
//! With checking on, an extent is one chunk. Its block is copied through an address of its own, and
//! appears at the chunk's address only while a loan allows it, so any other access fails.

#![allow(unsafe_code)]

mod blocks;
mod copies;
pub(crate) mod driver;
mod pins;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use cudarc::driver::sys::CUresult::CUDA_SUCCESS;
use parking_lot::Mutex;

use self::blocks::{Block, Reservation, View};
use self::driver::{Context, Stream};
use self::pins::Pins;
use super::frames::Pinner;
use super::{Completion, Frame, Memory, Shape, Transfer, Vacant, capacity_in_chunks};
use crate::gang::Priority;
use crate::space::SliceGuard;
use crate::{
    Access, Bytes, CHUNK_SIZE, Chunk, CudaDevice, DeviceInfo, DeviceKind, GIB, Result, Span, fail,
    machine,
};

/// Mapping costs little more for this many chunks than for one.
const MAX_EXTENT: usize = 16;
/// A pool has this many extents at least, so that rounding to them wastes little of it.
const MIN_EXTENTS: usize = 32;

#[derive(Debug)]
pub(crate) struct Gpu {
    context: &'static Context,
    capacity: usize,
    extent: usize,
    checked: bool,
    pins: Arc<Pins>,
    /// By priority, then by direction, so that neither waits for the other.
    streams: [[Stream; 2]; 2],
    memory: Mutex<Backing>,
}

#[derive(Debug, Default)]
struct Backing {
    /// By first chunk.
    extents: HashMap<Chunk, Extent>,
    spare: Vec<Block>,
    /// The size of all blocks, in chunks.
    total: usize,
}

/// The fields are in the order that they must be dropped.
#[derive(Debug)]
struct Extent {
    /// At the chunks' own address.
    view: Option<View>,
    /// With checking on, where the block is copied.
    alias: Option<(View, Reservation)>,
    block: Block,
}

impl Gpu {
    pub(crate) fn open(config: &CudaDevice) -> Result<(Self, DeviceInfo)> {
        let context = Context::get(config.ordinal)?;
        let name = context.name()?;
        if context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)
            == 0
        {
            fail!(Unavailable, "{name} lacks CUDA's virtual memory calls");
        }
        let (free, total) = context.memory()?;
        // Libraries and kernels need memory of their own.
        let bytes = config.capacity.unwrap_or(free - (free / 10).max(GIB).min(free / 2));
        if bytes > total {
            fail!(
                OutOfDeviceMemory,
                "a capacity of {} is more than {name} has, {}",
                Bytes(bytes),
                Bytes(total)
            );
        }
        let capacity = capacity_in_chunks(bytes)?;
        let pins = Pins::new(
            context,
            config.pinned_limit.unwrap_or_else(|| machine::available_memory() / 2),
        )?;
        let pair = || -> Result<_> { Ok([Stream::new(context)?, Stream::new(context)?]) };
        let (checked, streams) = (config.check, [pair()?, pair()?]);
        let extent = if checked { 1 } else { extent_size(capacity) };
        let info = DeviceInfo {
            kind: DeviceKind::Cuda,
            name,
            capacity: capacity * CHUNK_SIZE,
            extent: extent * CHUNK_SIZE,
            workers: context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
            cache_line: 128,
            host_atomics: context
                .attribute(Attribute::CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED)
                != 0,
            context: Some(context),
        };
        Ok((
            Self {
                context,
                capacity,
                extent,
                checked,
                pins: Arc::new(pins),
                streams,
                memory: Mutex::default(),
            },
            info,
        ))
    }

    pub(crate) fn pinner(&self) -> Arc<dyn Pinner> {
        self.pins.clone()
    }

    /// A block of `chunks` chunks, recycled if possible, without exceeding the capacity.
    fn block(&self, backing: &mut Backing, chunks: usize) -> Result<Block> {
        if let Some(index) = backing.spare.iter().rposition(|block| block.chunks() == chunks) {
            return Ok(backing.spare.swap_remove(index));
        }
        while backing.total + chunks > self.capacity
            && let Some(block) = backing.spare.pop()
        {
            backing.total -= block.chunks();
        }
        Block::new(self.context, chunks).inspect(|_| backing.total += chunks)
    }
}

/// The chunks in a full extent of a pool that holds `capacity`.
fn extent_size(capacity: usize) -> usize {
    1 << (capacity / MIN_EXTENTS).clamp(1, MAX_EXTENT).ilog2()
}

impl Memory for Gpu {
    fn shape(&self) -> Shape {
        // One wave is on the link while the next is parked and the last is mapped.
        let Self { checked, extent, .. } = *self;
        Shape { mappable: false, checked, extent, wave: MAX_EXTENT, depth: 3 }
    }

    fn claim(&self, slice: Span) -> Result<SliceGuard> {
        Ok(Box::new(Reservation::at(self.context, slice)?))
    }

    fn back(&self, extent: Span) -> Result<()> {
        let backing = &mut *self.memory.lock();
        let block = self.block(backing, extent.len())?;
        let mapped = if self.checked {
            Reservation::anywhere(self.context, extent.len()).and_then(|alias| {
                Ok((None, Some((block.map(alias.span().start(), Access::Write)?, alias))))
            })
        } else {
            block.map(extent.start(), Access::Write).map(|view| (Some(view), None))
        };
        match mapped {
            Ok((view, alias)) => {
                _ = backing.extents.insert(extent.start(), Extent { view, alias, block })
            }
            Err(error) => {
                backing.spare.push(block);
                return Err(error);
            }
        }
        Ok(())
    }

    fn retire(&self, extent: Span) {
        let backing = &mut *self.memory.lock();
        backing.spare.extend(backing.extents.remove(&extent.start()).map(|extent| extent.block));
    }

    fn take(&self, chunk: Chunk) -> Result<Vacant> {
        let alias =
            || Some(self.memory.lock().extents.get(&chunk)?.alias.as_ref()?.1.span().start());
        Ok(Vacant {
            frame: Frame::at(self.checked.then(alias).flatten().unwrap_or(chunk)),
            cold: false,
        })
    }

    unsafe fn start(&self, transfers: &[Transfer], priority: Priority) -> Completion {
        const DOING: &str = "copying between the host and the GPU";
        let mut outcome = Ok(());
        let mut markers = Vec::new();
        for (inbound, stream) in [false, true].into_iter().zip(&self.streams[priority as usize]) {
            let wave: Vec<_> = transfers.iter().filter(|t| t.inbound == inbound).collect();
            if wave.is_empty() {
                continue;
            }
            let queued = self.context.call(DOING, || {
                // SAFETY: passed on to the caller.
                let queued = unsafe { copies::enqueue(&wave, stream) };
                queued.err().map_or(CUDA_SUCCESS, |error| error.0)
            });
            match queued.and_then(|()| stream.mark()) {
                Ok(marker) => markers.push(marker),
                // Some copies may be under way, and must be over before their frames are reused.
                Err(error) => outcome = stream.synchronize(DOING).and(Err(error)),
            }
        }
        Box::new(move || {
            markers.iter().fold(outcome, |outcome, marker| outcome.and(marker.wait(DOING))).map_err(
                |error| {
                    error.kind().error(format_args!(
                        "{error}. After a GPU error, what only the GPU had is lost"
                    ))
                },
            )
        })
    }

    fn permit(&self, chunk: Chunk, access: Option<Access>) -> Result<()> {
        let backing = &mut *self.memory.lock();
        let Some(extent) = backing.extents.get_mut(&chunk) else { return Ok(()) };
        match (&mut extent.view, access) {
            (Some(view), Some(access)) => view.allow(access)?,
            (view, access) => {
                *view = access.map(|access| extent.block.map(chunk, access)).transpose()?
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extents_are_a_small_share_of_the_pool() {
        assert_eq!([1, 63, 64, 200, 511, 512, 40_000].map(extent_size), [1, 1, 2, 4, 8, 16, 16]);
    }
}
