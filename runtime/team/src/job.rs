//! What `uvm run` and the PEs that it starts tell each other. This is not a stable interface.
//!
//! `UVM_JOB` names two of the launcher's descriptors. One is the segment, in whose roster a PE
//! records how far it has got. The other is a pipe that only the launcher could write to, so its
//! end tells the PE to go, even if the launcher was killed.

use std::fs::File;
use std::io::{self, PipeWriter, Read};
use std::os::fd::OwnedFd;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use uvm::{ErrorKind, Result, fail};

use crate::descriptor::Descriptor;
use crate::segment::{MAX_PLACES, Segment, unavailable};
use crate::stdio;

/// The most PEs that a job can have.
pub const MAX_PES: usize = MAX_PLACES;

/// Changes whenever the segment's layout or its use does.
const PROTOCOL: u64 = 2;

/// How far a PE has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It has not called init.
    Absent,
    /// The others may be waiting for it.
    Joined,
    /// It has finalized, or init has failed on every PE.
    Finalized,
    /// It has called for the whole job to end, with this status.
    Ending(u8),
}

impl Standing {
    fn read(segment: &Segment, pe: usize) -> Self {
        match segment.roster()[pe].standing.load(Ordering::Acquire).to_le_bytes() {
            [0, ..] => Self::Absent,
            [1, ..] => Self::Joined,
            [2, ..] => Self::Finalized,
            [_, status, ..] => Self::Ending(status),
        }
    }

    /// Records this for `pe`.
    pub(crate) fn write(self, segment: &Segment, pe: usize) {
        let word = match self {
            Self::Absent => 0,
            Self::Joined => 1,
            Self::Finalized => 2,
            Self::Ending(status) => u32::from_le_bytes([3, status, 0, 0]),
        };
        // A standing only ever advances.
        segment.roster()[pe].standing.fetch_max(word, Ordering::AcqRel);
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
        for file in [segment.file().map_err(unavailable)?, &lifeline] {
            fcntl(file, FcntlArg::F_SETFD(FdFlag::empty())).map_err(unavailable)?;
            let words: [u64; 4] = bytemuck::cast(Descriptor::of(file).map_err(unavailable)?);
            ticket.extend(words.map(|word| format!(",{word}")));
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

    /// Whether the process that joined as `pe` has ended. It need not be the launcher's child.
    pub fn has_ended(&self, pe: usize) -> bool {
        self.segment.roster()[pe].life.load(Ordering::Acquire) & libc::FUTEX_OWNER_DIED != 0
    }

    /// Tells the PEs that have joined to exit.
    pub fn dismiss(&mut self) {
        self.holder = None;
    }
}

/// Joins the job that started this process, if one did. Returns its segment and this PE's rank.
pub(crate) fn join() -> Result<Option<(Segment, usize)>> {
    let Some(ticket) = std::env::var("UVM_JOB").ok().filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let Some([file, pipe]) = read_ticket(&ticket) else {
        fail!(InvalidValue, "UVM_JOB={ticket:?} was not set by this version of `uvm run`");
    };
    let number = |name| std::env::var(name).ok()?.parse::<usize>().ok();
    let Some((pe, pes)) = number("UVM_PE").zip(number("UVM_PES")).filter(|(pe, pes)| pe < pes)
    else {
        fail!(InvalidValue, "UVM_PE and UVM_PES are not as `uvm run` set them");
    };
    let open = |descriptor: Descriptor, writable| {
        descriptor.open(writable).map_err(|error| {
            ErrorKind::Unavailable.error(format_args!(
                "cannot reach the `uvm run` that UVM_JOB names: {error}. Unset it to run alone"
            ))
        })
    };
    let (file, lifeline) = (open(file, true)?, open(pipe, false)?);
    let segment = Segment::open(file.try_clone().map_err(unavailable)?, pes)?;
    let watched = Segment::open(file, pes)?;
    let lifeline = uvm::Kept::new(lifeline).map_err(unavailable)?;
    let (tell, is_first) = mpsc::channel();
    uvm::spawn("uvm-lifeline", move || {
        let watched = Box::leak(Box::new(watched));
        if claim(&watched.roster()[pe].life) {
            Standing::Joined.write(watched, pe);
            _ = tell.send(());
            watch(lifeline, watched, pe);
            // The launcher takes this thread's end for the process's.
            loop {
                std::thread::park();
            }
        }
    })?;
    if is_first.recv().is_err() {
        fail!(InvalidOperation, "another process has been PE {pe}: unset UVM_JOB to run alone");
    }
    Ok(Some((segment, pe)))
}

fn read_ticket(ticket: &str) -> Option<[Descriptor; 2]> {
    let words: Vec<u64> = ticket.split(',').map(|word| word.parse().ok()).collect::<Option<_>>()?;
    <[u64; 8]>::try_from(words.strip_prefix(&[PROTOCOL])?).ok().map(bytemuck::cast)
}

/// Writes the calling thread's id to `life`, unless another's has been there, and has the kernel
/// mark that word when the thread ends. The kernel takes it for a robust lock that is being taken.
fn claim(life: &'static AtomicU32) -> bool {
    // The kernel's `robust_list_head`: a list, an offset, and the lock that is being taken.
    let head = Box::leak(Box::new([0, 0, life.as_ptr().expose_provenance()]));
    head[0] = head.as_ptr().expose_provenance();
    // SAFETY: the list is empty, both it and the word stay, and the thread takes no robust mutex.
    unsafe { libc::syscall(libc::SYS_set_robust_list, head.as_ptr(), size_of_val(head)) };
    let id = nix::unistd::gettid().as_raw().unsigned_abs();
    life.compare_exchange(0, id, Ordering::AcqRel, Ordering::Acquire).is_ok()
}

/// Ends the process when the launcher lets go of the lifeline.
fn watch(mut lifeline: uvm::Kept, segment: &Segment, pe: usize) {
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
            stdio::flush();
        }
        // SAFETY: this runs none of the program's code, so its other threads do not matter.
        unsafe { libc::_exit(ending.unwrap_or(1)) };
    }
}
