//! The lines of a trace. `docs/trace-format.md` describes each field, and is a promise.
//!
//! Times are in nanoseconds. Readers put up with the fields, record types, answers and causes that
//! they do not know, so adding one needs no new [`VERSION`].

#![allow(missing_docs)]

use serde::{Deserialize, Serialize};

use crate::{Access, Location, Span};

/// The header's `format`.
pub const FORMAT: &str = "uvm-trace";
/// The header's `version`.
pub const VERSION: u64 = 1;

/// The first line.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    pub format: String,
    pub version: u64,
    pub pid: u32,
    pub program: String,
}

/// What a runtime is used for, if the program did not build it itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Purpose {
    Exec,
    Offload,
    #[serde(other)]
    Unknown,
}

/// Every other line.
#[derive(Clone, Debug, Serialize)]
pub struct Record {
    #[serde(flatten)]
    pub event: Event,
    pub time: u64,
    /// Numbered from 1 within the process. Records about the trace itself have 0.
    pub runtime: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Event {
    Runtime {
        devices: Vec<Device>,
        eviction: Option<String>,
    },
    Purpose {
        purpose: Purpose,
    },
    Module(Module),
    Allocation {
        address: u64,
        bytes: u64,
        managed: bool,
        site: Caller,
    },
    Name {
        address: u64,
        name: String,
    },
    Free {
        address: u64,
    },
    Fault(Fault),
    Batch {
        request: u64,
        thread: u32,
        site: Caller,
        entries: Vec<Entry>,
    },
    Kernel(Kernel),
    Hold {
        request: u64,
        thread: u32,
        site: Caller,
        address: u64,
        bytes: u64,
    },
    Loan {
        request: u64,
        thread: u32,
        site: Caller,
        device: Place,
        ranges: Vec<Use>,
    },
    Done {
        request: u64,
        duration: u64,
        reason: Option<String>,
    },
    Populate {
        address: u64,
        to: Place,
        request: u64,
    },
    Migration(Migration),
    Release {
        address: u64,
        from: Place,
        evicted: bool,
        request: u64,
    },
    InPlace {
        address: u64,
        bytes: u64,
        device: Place,
        reason: Reason,
        request: u64,
    },
    Peak {
        bytes: u64,
    },
    Dropped {
        records: u64,
    },
    End,
    Exit,
    #[serde(other)]
    Unknown,
}

/// Where in the program a call was made.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Caller {
    /// The address that the call returns to. Reports look it up in the debug information.
    Address(usize),
    /// A line of source.
    Source {
        /// The file's path.
        file: String,
        /// The line, counted from 1.
        line: u32,
    },
}

/// A [`Location`]: -1 for the host, or a device's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place(pub i8);

impl Place {
    pub const HOST: Self = Self(-1);

    pub fn location(self) -> Location {
        usize::try_from(self.0).map_or(Location::Host, Location::Device)
    }
}

impl From<Location> for Place {
    fn from(location: Location) -> Self {
        Self(location.slot() as i8 - 1)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Device {
    pub kind: String,
    pub name: String,
    pub capacity: u64,
}

/// Executable addresses, and the file that they are mapped from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Module {
    pub address: u64,
    pub bytes: u64,
    pub path: String,
    pub offset: u64,
    pub stamp: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub request: u64,
    pub thread: u32,
    pub side: Place,
    pub write: bool,
    pub address: u64,
    pub stall: u64,
    pub answer: Answer,
    /// The addresses that were considered along with it, as a start and an end.
    pub window: (u64, u64),
    pub pc: Option<u64>,
    /// The words near the top of the stack that point to code, each after its offset.
    #[serde(default)]
    pub stack: Vec<(u64, u64)>,
}

/// How a fault was answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Answer {
    /// The chunk was copied to the toucher's side, or first created there.
    Fetched,
    /// The chunk was on the toucher's side already.
    Remapped,
    /// The toucher uses the chunk where it is.
    InPlace,
    /// As `InPlace`, because the device was thrashing.
    Guarded,
    /// Work that was already under way brought the chunk.
    Joined,
    /// An answer of a later version.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub address: u64,
    pub bytes: u64,
    pub to: Place,
}

impl Entry {
    pub(crate) fn new(span: Span, to: Location) -> Self {
        Self { address: span.start().address() as u64, bytes: span.bytes() as u64, to: to.into() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kernel {
    pub request: u64,
    pub thread: u32,
    pub site: Caller,
    pub name: Option<String>,
    pub device: Place,
    pub ranges: Vec<Use>,
}

/// A range that a kernel or a loan names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Use {
    pub address: u64,
    pub bytes: u64,
    pub write: bool,
}

impl Use {
    pub fn new(address: usize, bytes: usize, access: Access) -> Self {
        Self { address: address as u64, bytes: bytes as u64, write: access == Access::Write }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Migration {
    pub address: u64,
    pub from: Place,
    pub to: Place,
    pub cause: Cause,
    pub request: u64,
    /// The source keeps its copy.
    pub duplicate: bool,
    /// The chunk's share of the time that its wave took.
    pub duration: u64,
    /// A hash of a few of the chunk's bytes, if the host is at either end.
    pub sample: Option<u32>,
}

/// Why a GPU reaches chunks in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Reason {
    /// There was no room for them on the GPU, or they could not be moved while kernels ran.
    Capacity,
    Advice,
    Hold,
    /// The thrash guard saw the host and the GPU take turns with them.
    Guard,
    /// A reason of a later version.
    #[serde(other)]
    Unknown,
}

/// Why a chunk migrated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Cause {
    Fault,
    Prefetch,
    Hold,
    Loan,
    /// To make room for the chunks of its request.
    Eviction,
    /// A cause of a later version.
    #[serde(other)]
    Unknown,
}
