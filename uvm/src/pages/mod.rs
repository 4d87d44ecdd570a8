//! The CPU's page table: putting frames at their chunks' addresses, and hearing of touches.
//!
//! A [`FaultSource`] belongs to the process, and each engine gets a [`PageTable`] from it. Both
//! are implemented with a userfaultfd in [`userfault`], and with `SIGSEGV` in [`signals`] for where
//! that is denied. No other module depends on which.

#![allow(unsafe_code)]

mod copies;
mod mappings;
mod mover;
mod scratch;
mod signals;
mod userfault;
mod writing;

use std::fmt::{self, Debug};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Instant;

pub use self::mover::Mover;
use crate::frame::Frame;
use crate::gang::Gang;
use crate::sys::{self, Errno};
use crate::{Access, Chunk, Error, Result, Span, ThreadId, fail};

/// How a process hears of touches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Faults {
    /// Through a userfaultfd.
    Userfaultfd,
    /// Through `SIGSEGV`.
    Signal,
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Userfaultfd => "userfaultfd",
            Self::Signal => "signal",
        })
    }
}

impl FromStr for Faults {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_ascii_lowercase().as_str() {
            "userfaultfd" => Ok(Self::Userfaultfd),
            "signal" | "signals" => Ok(Self::Signal),
            _ => fail!(
                InvalidValue,
                "{name:?} is not a source of faults: choose userfaultfd or signal"
            ),
        }
    }
}

/// A thread that is waiting for a chunk. The message may be a duplicate, or out of date.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fault {
    pub(crate) address: usize,
    pub(crate) access: Access,
    /// The page was there, but write-protected.
    pub(crate) protected: bool,
    pub(crate) thread: ThreadId,
    /// Its stack pointer and program counter, if they came with the message.
    pub(crate) registers: Option<(u64, u64)>,
    pub(crate) received: Instant,
}

impl Fault {
    pub(crate) fn chunk(&self) -> Chunk {
        Chunk::containing(self.address)
    }
}

/// A chunk and one of its frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Placed {
    pub(crate) chunk: Chunk,
    pub(crate) frame: Frame,
}

impl Placed {
    /// Whether `next` has both the next chunk and the next home, so that one call can move the two.
    fn is_followed_by(&self, next: &Self) -> bool {
        (next.chunk, next.frame.home()) == (self.chunk.after(1), self.frame.home().after(1))
    }
}

/// A chunk whose frame did not move. It is whole, where it was.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refusal {
    pub(crate) chunk: Chunk,
    pub(crate) errno: Errno,
}

impl Refusal {
    /// Stands for a chunk whose pages or mapping the program has changed behind uvm's back.
    const REPLACED: Errno = Errno::ESTALE;

    /// Whether its pages are pinned by I/O. That passes, and is no reason to fail a hint.
    pub(crate) fn is_pinned(self) -> bool {
        self.errno == Errno::EBUSY
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        sys::explain(format_args!("moving the chunk at {:?}", refusal.chunk), refusal.errno)
    }
}

/// How [`PageTable::share`] ended for a chunk.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Shared {
    /// It is mapped read-only, with the same bytes as its other copies.
    Intact,
    /// It is mapped, but a write slipped in or it could not be protected. The engine drops the
    /// other copies and calls [`PageTable::allow_writes`].
    Written,
    Refused(Refusal),
}

/// The changes that an engine makes to the CPU's page table.
///
/// Each change is atomic against the program's threads: a write lands in the frame or faults. Many
/// threads may call at once, on different chunks. Frames are given in any order, each once.
///
/// # Safety
///
/// For the whole of an `unsafe` call the caller owns the chunks and frames that it passes, and
/// nothing copies those frames (invariant 6). The chunks belong to a live allocation, and the
/// frames to a pool whose homes this table has adopted.
pub(crate) trait PageTable: Debug + Send + Sync {
    /// Makes a pool's new homes fit for parking frames in.
    fn adopt(&self, homes: Span) -> Result<()>;

    /// Sends mapped frames home, after which a touch of their chunks faults.
    unsafe fn park(&self, frames: &[Placed]) -> Vec<Refusal>;

    /// Maps parked frames. They arrive writable. It wakes nobody.
    unsafe fn map(&self, frames: &[Placed]) -> Vec<Refusal>;

    /// As [`map`](Self::map), but always with the frame's own pages, so that a GPU can pin them at
    /// the chunk's address. The chunks in `mapped` are mapped writable already, and those of them
    /// that were mapped by copying are refused with `ENOMEM`.
    unsafe fn map_own_pages(&self, unmapped: &[Placed], mapped: &[Placed]) -> Vec<Refusal>;

    /// Maps parked frames that have other copies, read-only, and gives a result for each in order.
    ///
    /// The second of each pair is another parked frame in CPU memory with the same bytes, if there
    /// is one. It saves a copy.
    unsafe fn share(&self, frames: &[(Placed, Option<Frame>)]) -> Vec<Shared>;

    /// Lifts the write protection of a mapped chunk. It aborts if it cannot.
    fn allow_writes(&self, chunk: Chunk);

    /// Drops the pages of a mapped chunk that would not park. Its frame is then cold. It aborts if
    /// it cannot.
    unsafe fn abandon(&self, placed: Placed);

    /// Looks into a thread that keeps faulting on a chunk which is mapped for it, and is the caller's.
    /// If the program has caused that, it sees to it that the thread stops.
    fn diagnose(&self, fault: Fault);

    /// Makes the threads that wait in `span` try their touch again.
    fn wake(&self, span: Span);
}

/// The process's stream of faults. Its methods abort if the stream breaks (invariant 5).
pub(crate) trait FaultSource: Debug + Send + Sync {
    fn kind(&self) -> Faults;

    /// Turns a reserved, inaccessible `span` into chunks whose touches are reported.
    fn watch(&self, span: Span) -> Result<(), Errno>;

    /// Notes that `span` is about to be an inaccessible reservation again.
    fn unwatch(&self, span: Span);

    /// The next fault, if one has arrived.
    fn take(&self) -> Option<Fault>;

    /// Sleeps until a fault may have arrived.
    fn wait(&self);

    /// Makes the threads that wait in `span` try their touch again.
    fn wake(&self, span: Span);

    /// Lets the thread go on after a fault outside the space, in a pool's homes.
    fn dismiss(&self, fault: Fault);

    /// Whether the faults of system calls go unreported, as they do for ordinary users.
    fn is_user_mode_only(&self) -> bool;

    /// A page table that moves frames with `wanted`, or else with the best mover that works here.
    fn page_table(
        &'static self,
        wanted: Option<Mover>,
        lanes: Arc<Gang>,
    ) -> Result<(Arc<dyn PageTable>, Mover)>;
}

/// Opens the `wanted` source of the faults in `space`, or else the best that this process is allowed.
pub(crate) fn open(
    space: Span,
    wanted: Option<Faults>,
    user_mode_only: bool,
) -> Result<Box<dyn FaultSource>> {
    let opened = (wanted != Some(Faults::Signal)).then(|| userfault::Source::open(user_mode_only));
    match opened {
        Some(Ok(source)) => Ok(Box::new(source)),
        Some(Err(error)) if wanted.is_some() => Err(error),
        _ => Ok(Box::new(signals::Source::open(space))),
    }
}
