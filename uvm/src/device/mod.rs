//! The memory side of a location, behind one trait.
//!
//! The engine decides what moves and keeps the accounts. A [`Memory`] hands out frames and copies
//! between them.

pub(crate) mod cuda;
pub(crate) mod frames;

use std::fmt::{self, Debug};
use std::num::NonZeroU32;
use std::ops::Range;

use crate::gang::Priority;
use crate::space::SliceGuard;
use crate::{Access, Bytes, CHUNK_SIZE, Chunk, Result, Span, fail};

/// What a device is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceKind {
    /// CPU threads.
    Threads,
    /// An NVIDIA GPU.
    Cuda,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Threads => "threads",
            Self::Cuda => "cuda",
        })
    }
}

/// The facts about a device that never change.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What it is made of.
    pub kind: DeviceKind,
    /// A name for people.
    pub name: String,
    /// The most that its pool holds, in bytes.
    pub capacity: usize,
    /// The unit in which its capacity is taken and freed, in bytes.
    pub extent: usize,
    /// The threads that run one kernel, or a GPU's multiprocessors.
    pub workers: usize,
    /// The size of its cache line.
    pub cache_line: usize,
    /// Whether its atomics on host memory are atomic against the host's too.
    pub host_atomics: bool,
    /// Its CUDA context, if it is a GPU.
    pub context: Option<&'static cuda::driver::Context>,
}

/// A pool's capacity in whole chunks, of which it needs one at least.
pub(crate) fn capacity_in_chunks(bytes: usize) -> Result<usize> {
    if bytes < CHUNK_SIZE {
        fail!(InvalidValue, "a device needs at least 2 MiB of memory, not {}", Bytes(bytes));
    }
    Ok(bytes / CHUNK_SIZE)
}

/// A frame, known by the address at which its pool copies to and from it: its home.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Frame(NonZeroU32);

impl Frame {
    pub(crate) fn at(home: Chunk) -> Self {
        let number = u32::try_from(home.address() / CHUNK_SIZE).ok().and_then(NonZeroU32::new);
        Self(number.expect("frames lie between 2 MiB and 8 PiB"))
    }

    pub(crate) fn home(self) -> Chunk {
        Chunk::containing(self.0.get() as usize * CHUNK_SIZE)
    }

    pub(crate) fn pointer(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.home().address())
    }
}

/// A frame that was just taken from its pool.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Vacant {
    pub(crate) frame: Frame,
    /// It has no pages yet. After [`Memory::warm`] it reads as zero.
    pub(crate) cold: bool,
}

/// One frame to fill.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    /// The frame to copy, or none to fill with zeros.
    pub(crate) from: Option<Frame>,
    pub(crate) to: Frame,
    /// Whether `to` belongs to the pool that does the copying.
    pub(crate) inbound: bool,
}

/// Waits for transfers that were started. They are over when it returns, whatever it returns.
pub(crate) type Completion = Box<dyn FnOnce() -> Result<()> + Send>;

/// How the engine should drive a pool.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    /// Whether frames are CPU memory, which can be mapped at a chunk's address.
    pub(crate) mappable: bool,
    /// Whether it wants to hear, through [`Memory::permit`], what is lent.
    pub(crate) checked: bool,
    /// Chunks in a full extent.
    pub(crate) extent: usize,
    /// Chunks to copy in one wave.
    pub(crate) wave: usize,
    /// Waves to keep in flight.
    pub(crate) depth: usize,
}

/// The frames of one location.
pub(crate) trait Memory: Debug + Send + Sync {
    fn shape(&self) -> Shape;

    /// Reserves `slice`, where the CPU has nothing mapped, in the device's own page table. Only a
    /// device that is not mappable has one.
    fn claim(&self, _slice: Span) -> Result<SliceGuard> {
        Ok(Box::new(()))
    }

    /// Sets memory aside for `extent`, before any of its chunks takes a frame.
    fn back(&self, _extent: Span) -> Result<()> {
        Ok(())
    }

    /// Takes back the memory of `extent`, none of whose chunks has a frame.
    fn retire(&self, _extent: Span) {}

    /// A frame for `chunk`. Its contents are arbitrary.
    fn take(&self, chunk: Chunk) -> Result<Vacant>;

    /// Gives pages to cold frames. This is slow, so the engine calls it unlocked.
    fn warm(&self, _frames: &[Frame], _priority: Priority) -> Result<()> {
        Ok(())
    }

    /// Takes back a frame that is at home, or that is cold because its pages are gone.
    fn give(&self, _vacant: Vacant) {}

    /// How many more frames of host memory this pool would need to hand out `frames` of them.
    fn growth(&self, _frames: usize) -> usize {
        0
    }

    /// Starts `transfers`, whose other ends are this pool's frames or mappable ones.
    ///
    /// # Safety
    ///
    /// Every frame is warm and at home, and nothing else uses it until the completion returns.
    #[allow(unsafe_code)]
    unsafe fn start(&self, transfers: &[Transfer], priority: Priority) -> Completion;

    /// Tells the device what loans now allow its work to do with `chunk`.
    fn permit(&self, _chunk: Chunk, _access: Option<Access>) -> Result<()> {
        Ok(())
    }

    /// Lets the device's work reach force-host memory, until [`Memory::detach`].
    fn attach(&self, _addresses: Range<usize>) -> Result<()> {
        Ok(())
    }

    fn detach(&self, _addresses: Range<usize>) {}
}
