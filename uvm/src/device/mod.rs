//! What the engine needs of the hardware, as three traits.
//!
//! A [`Pool`] hands out frames, a [`Link`] copies between them, and a [`DevicePageTable`] says what
//! a GPU finds at each address. The engine decides what moves, and keeps the accounts.

pub(crate) mod cuda;
pub(crate) mod frames;
pub(crate) mod lanes;

use std::fmt::{self, Debug};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use crate::frame::Frame;
use crate::gang::Priority;
use crate::pages::{PageTable, Placed};
use crate::space::SliceGuard;
use crate::{Access, Bytes, CHUNK_SIZE, Chunk, Location, Result, Span, fail};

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

/// A frame that was just taken from its pool.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Vacant {
    pub(crate) frame: Frame,
    /// True if it reads as zero. Otherwise it may hold another chunk's bytes.
    pub(crate) zeroed: bool,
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

/// How to keep a link busy.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pace {
    /// The number of chunks to copy in one wave.
    pub(crate) wave: usize,
    /// The number of waves to keep in flight.
    pub(crate) depth: usize,
}

/// The frames of one location.
pub(crate) trait Pool: Debug + Send + Sync {
    /// A frame for each of `chunks`, ready to be filled, or else none at all.
    fn take(&self, chunks: &[Chunk], priority: Priority) -> Result<Vec<Vacant>>;

    /// Takes back a frame that is at home or, if it is not `intact`, whose pages are gone.
    ///
    /// The engine calls this under its lock, so it makes no system call.
    fn give(&self, frame: Frame, intact: bool);

    /// Returns spare memory to the system.
    fn trim(&self);

    /// The number of frames of host memory that it would add to hand out `frames` more.
    fn growth(&self, frames: usize) -> usize;
}

/// Whatever copies between a pool and CPU memory.
pub(crate) trait Link: Debug + Send + Sync {
    fn pace(&self) -> Pace;

    /// Starts `transfers`.
    ///
    /// # Safety
    ///
    /// Every frame is at home, and nothing else uses it until the completion has returned.
    #[allow(unsafe_code)]
    unsafe fn start(&self, transfers: &[Transfer], priority: Priority) -> Completion;
}

/// The page table of a device that does not share the CPU's, and cannot fault.
///
/// No change to it is atomic, so the engine changes only extents that no loan covers.
pub(crate) trait DevicePageTable: Debug + Send + Sync {
    /// Reserves `slice`, where the CPU has nothing mapped, for the engine's allocations.
    fn reserve(&self, slice: Span) -> Result<SliceGuard>;

    /// Puts the device's own memory at `extent`, before any of its chunks takes a frame.
    fn back(&self, extent: Span) -> Result<()>;

    /// Undoes [`back`](Self::back). None of the extent's chunks has a frame.
    fn retire(&self, extent: Span);

    /// Whether accesses fail unless they are [permitted](Self::permit).
    fn is_checked(&self) -> bool;

    /// Lets the device's work do with `chunk` what `allowed` says at that moment, and no more.
    fn permit(&self, chunk: Chunk, allowed: &dyn Fn() -> Option<Access>) -> Result<()>;

    /// Lets the device reach the frames of `run` at their chunks' addresses, wherever the CPU has
    /// them from now on. The chunks are consecutive, in one extent that is not backed, and have their
    /// frames' own pages mapped writable.
    fn anchor(&self, run: &[Placed]) -> Result<()>;

    /// Undoes every [`anchor`](Self::anchor) in `extent`, and says whether it could: it cannot while
    /// any kernel runs, and waits for `patience` at most.
    fn withdraw(&self, extent: Span, patience: Duration) -> bool;

    /// The most bytes that can be anchored at once.
    fn pinnable(&self) -> usize;

    /// Lets the device's work reach force-host memory, until [`detach`](Self::detach).
    fn attach(&self, addresses: Range<usize>) -> Result<()>;

    fn detach(&self, addresses: Range<usize>);
}

/// The parts that make up one location.
#[derive(Debug)]
pub(crate) struct Place {
    pub(crate) pool: Arc<dyn Pool>,
    pub(crate) link: Arc<dyn Link>,
    /// A location without one has frames of CPU memory, which the CPU's page table can map.
    pub(crate) table: Option<Arc<dyn DevicePageTable>>,
}

/// Everything that an engine acts on.
#[derive(Debug)]
pub(crate) struct Hardware {
    pub(crate) pages: Arc<dyn PageTable>,
    /// Indexed by [`Location::slot`].
    pub(crate) places: Vec<Place>,
}

impl Hardware {
    pub(crate) fn place(&self, location: Location) -> &Place {
        &self.places[location.slot()]
    }

    /// The page table of `gpu`.
    pub(crate) fn table(&self, gpu: Location) -> &dyn DevicePageTable {
        self.place(gpu).table.as_deref().expect("a GPU has a page table")
    }

    /// The device that has a page table of its own, if there is one.
    pub(crate) fn gpu(&self) -> Option<(Location, &dyn DevicePageTable)> {
        let mut places = self.places.iter().enumerate();
        places.find_map(|(slot, place)| Some((Location::from_slot(slot), place.table.as_deref()?)))
    }

    /// The location whose link copies from `from` to `to`. A GPU does its own copies.
    pub(crate) fn carrier(&self, from: Option<Location>, to: Location) -> Location {
        let mut ends = from.into_iter().chain([to]);
        ends.find(|&end| self.place(end).table.is_some()).unwrap_or(Location::Host)
    }

    /// The pace for every job. A link that copies by itself needs its waves to overlap.
    pub(crate) fn pace(&self) -> Pace {
        let paces = self.places.iter().map(|place| place.link.pace());
        paces.max_by_key(|pace| pace.depth).expect("there is always a host")
    }
}
