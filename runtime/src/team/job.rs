//! What `uvm run` and the PEs that it starts tell each other. This is not a stable interface.
//!
//! A PE inherits two descriptors, which `UVM_JOB` names. One is the segment, in whose roster it
//! records how far it has got. The other is a pipe that only the launcher could write to, so its
//! end tells the PE to go, even if the launcher was killed.

use std::fs::File;
use std::io::{self, PipeWriter, Read};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::atomic::Ordering;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use uvm::fail;

use super::segment::{MAX_PLACES, Segment, unavailable};
use crate::{ErrorKind, Result};

/// The most PEs that a job can have.
pub const MAX_PES: usize = MAX_PLACES;

/// Changes whenever the segment's layout or its use does.
const PROTOCOL: u64 = 1;

/// How far a PE has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It has not called init.
    Absent,
    /// The others may be waiting for it.
    Joined,
    /// It has finalized.
    Finalized,
    /// It has called for the whole job to end, with this status.
    Ending(u8),
}

impl Standing {
    fn read(segment: &Segment, pe: usize) -> Self {
        match segment.roster()[pe].load(Ordering::Acquire).to_le_bytes() {
            [0, ..] => Self::Absent,
            [1, ..] => Self::Joined,
            [2, ..] => Self::Finalized,
            [_, status, ..] => Self::Ending(status),
        }
    }

    /// Records this for `pe`, and says whether it is that PE's first record.
    pub(super) fn write(self, segment: &Segment, pe: usize) -> bool {
        let word = match self {
            Self::Absent => 0,
            Self::Joined => 1,
            Self::Finalized => 2,
            Self::Ending(status) => u32::from_le_bytes([3, status, 0, 0]),
        };
        // A standing only ever advances.
        segment.roster()[pe].fetch_max(word, Ordering::AcqRel) == 0
    }

    fn all(segment: &Segment) -> Vec<Self> {
        (0..segment.roster().len()).map(|pe| Self::read(segment, pe)).collect()
    }
}

/// The launcher's side of a job. Every process that the launcher starts inherits its descriptors.
#[derive(Debug)]
pub struct Job {
    segment: Segment,
    _lifeline: File,
    holder: Option<PipeWriter>,
    ticket: String,
}

impl Job {
    /// Prepares for `pes` PEs.
    pub fn new(pes: usize) -> Result<Self> {
        let segment = Segment::create(pes)?;
        let (reader, writer) = io::pipe().map_err(unavailable)?;
        let lifeline = File::from(OwnedFd::from(reader));
        let mut ticket = PROTOCOL.to_string();
        for file in [segment.file(), &lifeline] {
            fcntl(file, FcntlArg::F_SETFD(FdFlag::empty())).map_err(unavailable)?;
            let inode = file.metadata().map_err(unavailable)?.ino();
            ticket += &format!(",{},{inode}", file.as_raw_fd());
        }
        Ok(Self { segment, _lifeline: lifeline, holder: Some(writer), ticket })
    }

    /// Makes `command` the PE numbered `pe`.
    pub fn enlist(&self, command: &mut Command, pe: usize) {
        let pes = self.segment.roster().len();
        command.env("UVM_JOB", &self.ticket);
        command.env("UVM_PE", pe.to_string()).env("UVM_PES", pes.to_string());
    }

    /// How far each PE has got.
    pub fn standings(&self) -> Vec<Standing> {
        Standing::all(&self.segment)
    }

    /// Tells the PEs that have joined to exit.
    pub fn dismiss(&mut self) {
        self.holder = None;
    }
}

/// Joins the job that started this process, if one did. Returns its segment and this PE's rank.
pub(super) fn join() -> Result<Option<(Segment, usize)>> {
    let Some(ticket) = std::env::var("UVM_JOB").ok().filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let numbers =
        |text: &str| text.split(',').map(|n| n.parse().ok()).collect::<Option<Vec<u64>>>();
    let Some(&[PROTOCOL, file, file_inode, pipe, pipe_inode]) = numbers(&ticket).as_deref() else {
        fail!(InvalidValue, "UVM_JOB={ticket:?} was not set by this version of `uvm run`");
    };
    let number = |name| std::env::var(name).ok()?.parse::<usize>().ok();
    let Some((pe, pes)) = number("UVM_PE").zip(number("UVM_PES")).filter(|(pe, pes)| pe < pes)
    else {
        fail!(InvalidValue, "UVM_PE and UVM_PES are not as `uvm run` set them");
    };
    let (file, lifeline) = (inherit(file, file_inode)?, inherit(pipe, pipe_inode)?);
    let segment = Segment::open(file.try_clone().map_err(unavailable)?, pes)?;
    if !Standing::Joined.write(&segment, pe) {
        fail!(InvalidOperation, "another process has been PE {pe}: give each its own `uvm run`");
    }
    let watched = Segment::open(file, pes)?;
    uvm::spawn("uvm-lifeline", move || watch(lifeline, &watched, pe))?;
    Ok(Some((segment, pe)))
}

/// A copy of the inherited descriptor `number`, which this process's children do not inherit.
fn inherit(number: u64, inode: u64) -> Result<File> {
    let gone = || {
        ErrorKind::Unavailable.error(format_args!(
            "descriptor {number}, which `uvm run` passed on, was closed before this program \
             started: keep it open, or unset UVM_JOB to run alone"
        ))
    };
    let number = i32::try_from(number).map_err(|_| gone())?;
    // SAFETY: it is only duplicated, which fails if it is not open, until it proves to be ours.
    let original = unsafe { BorrowedFd::borrow_raw(number) };
    let file = File::from(original.try_clone_to_owned().map_err(|_| gone())?);
    if !file.metadata().is_ok_and(|metadata| metadata.ino() == inode) {
        return Err(gone());
    }
    fcntl(original, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).map_err(unavailable)?;
    Ok(file)
}

/// Ends the process when the launcher lets go of the lifeline.
fn watch(mut lifeline: File, segment: &Segment, pe: usize) {
    if lifeline.read_to_end(&mut Vec::new()).is_err() {
        return;
    }
    let standings = Standing::all(segment);
    let ending = standings.iter().find_map(|standing| match standing {
        Standing::Ending(status) => Some(i32::from(*status)),
        _ => None,
    });
    if standings[pe] == Standing::Joined {
        if ending.is_some() {
            flush_c_streams();
        }
        // SAFETY: this runs none of the program's code, so its other threads do not matter.
        unsafe { libc::_exit(ending.unwrap_or(1)) };
    }
}

pub(super) fn flush_c_streams() {
    // SAFETY: null stands for every stream, and each has a lock.
    unsafe { libc::fflush(std::ptr::null_mut()) };
}
