//! The memory that the PEs of one machine share, and rounds in it.
//!
//! It is one sparse file without a name, so it goes with the last process that has it. It holds the
//! launcher's roster, then a mailbox for each slot of each PE, then a heap for each PE. A PE's
//! position in it is its place.
//!
//! In a round:
//!
//! 1. A member fills its own mailbox, counts itself in at the first member's, and sleeps.
//! 2. The last to arrive then has all the mailboxes. It folds their inputs into the first member's
//!    result, and hands each member its mailbox back with the merged note in it.
//! 3. The result stays until the team's next round, which needs every reader to arrive. A team's
//!    last round has no result, so its slots can be used again at once.

use std::cell::UnsafeCell;
use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering};

use crossbeam::utils::CachePadded;
use memmap2::{Advice, MmapOptions, MmapRaw};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use uvm::{Bytes, CHUNK_SIZE, Error, ErrorKind, Kept, Result, fail};

use crate::round::{Note, PIECE, Round, Seat};
use crate::table::SLOTS;

/// The most PEs that share a segment.
pub(crate) const MAX_PLACES: usize = 1024;

const WAITING: u32 = 0;
const ASLEEP: u32 = 1;
const DONE: u32 = 2;

/// How often a member looks before it sleeps, if every PE can have a core: a few
/// microseconds, which is what waking it would cost.
const SPINS: usize = 200;

type Roster = [AtomicU32; MAX_PLACES];

#[repr(C)]
struct Mailbox {
    arrived: CachePadded<AtomicU32>,
    state: CachePadded<AtomicU32>,
    letter: UnsafeCell<Letter>,
    result: UnsafeCell<[u8; PIECE]>,
}

#[repr(C)]
struct Letter {
    note: Note,
    /// On the way in, the length of the input. On the way back, that of the result.
    len: usize,
    input: [u8; PIECE],
}

#[derive(Debug)]
pub(crate) struct Segment {
    file: Kept,
    control: MmapRaw,
    places: usize,
    spins: usize,
}

impl Segment {
    pub(crate) fn create(places: usize) -> Result<Self> {
        let file = memfd_create(c"uvm-team", MFdFlags::MFD_CLOEXEC).map_err(unavailable)?;
        Self::open(file.into(), places)
    }

    pub(crate) fn open(file: File, places: usize) -> Result<Self> {
        if places > MAX_PLACES {
            fail!(InvalidValue, "one machine can run {MAX_PLACES} PEs, not {places}");
        }
        let bytes = size_of::<Roster>() + places * SLOTS * size_of::<Mailbox>();
        let bytes = bytes.next_multiple_of(CHUNK_SIZE);
        grow(&file, bytes)?;
        let control = MmapOptions::new().len(bytes).map_raw(&file).map_err(unavailable)?;
        // A core dump would fill every hole.
        control.advise(Advice::DontDump).map_err(unavailable)?;
        let spins = if places <= uvm::machine::cores() { SPINS } else { 0 };
        Ok(Self { file: Kept::new(file).map_err(unavailable)?, control, places, spins })
    }

    pub(crate) fn file(&self) -> io::Result<&File> {
        self.file.get()
    }

    /// A word for each PE, in which it tells the launcher how far it has got.
    pub(crate) fn roster(&self) -> &[AtomicU32] {
        // SAFETY: the mapping begins with a roster, and any bytes are one.
        let roster = unsafe { &*self.control.as_ptr().cast::<Roster>() };
        &roster[..self.places]
    }

    /// Makes room for heaps of `size` bytes.
    pub(crate) fn add_heaps(&self, size: usize) -> Result<()> {
        grow(self.file().map_err(unavailable)?, self.heap_offset(self.places, size))
    }

    /// Where in the file the heap of `place` begins.
    pub(crate) fn heap_offset(&self, place: usize, size: usize) -> usize {
        self.control.len() + place * size
    }

    /// Gives back the memory behind `len` bytes of the file. They read as zero.
    pub(crate) fn erase(&self, offset: usize, len: usize) -> Result<()> {
        let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        fallocate(self.file().map_err(unavailable)?, mode, offset as i64, len as i64)
            .map_err(unavailable)
    }

    fn mailbox(&self, place: usize, slot: usize) -> &Mailbox {
        assert!(place < self.places && slot < SLOTS);
        // SAFETY: that many mailboxes follow the roster, aligned, and any bytes are one.
        unsafe {
            let first = self.control.as_ptr().add(size_of::<Roster>()).cast::<Mailbox>();
            &*first.add(place * SLOTS + slot)
        }
    }

    /// Runs `round`, whose members are all here, at `place(pe)`.
    ///
    /// # Safety
    ///
    /// No other thread of this PE runs a round in the same slot meanwhile.
    pub(crate) unsafe fn round(&self, round: Round<'_>, place: impl Fn(usize) -> usize) -> Note {
        let mailbox = |seat: &Seat| self.mailbox(place(seat.pe), seat.slot);
        let (mine, first) = (mailbox(&round.seats[round.rank]), mailbox(&round.seats[0]));

        // SAFETY: between rounds a mailbox is its member's.
        let letter = unsafe { &mut *mine.letter.get() };
        (letter.note, letter.len) = (*round.note, round.input.len());
        super::Target::from(&mut letter.input).fill(round.input);
        mine.state.store(WAITING, Ordering::Relaxed);

        if first.arrived.fetch_add(1, Ordering::AcqRel) as usize + 1 == round.seats.len() {
            first.arrived.store(0, Ordering::Relaxed);
            // SAFETY: by step 2, all the mailboxes are ours, and by step 3 nobody reads the result.
            unsafe { conclude(&round, round.seats.iter().map(mailbox), &first.result) };
        }
        mine.wait(self.spins);

        // SAFETY: the mailbox has been handed back.
        let Letter { note, len, .. } = unsafe { &*mine.letter.get() };
        if *len > 0 {
            // SAFETY: step 3.
            let result = unsafe { &*first.result.get() };
            round.output.fill(result[..*len].into());
        }
        *note
    }
}

/// Step 2.
///
/// # Safety
///
/// Nothing else uses the `mailboxes` until they are handed back, nor `result` until the first is.
unsafe fn conclude<'a>(
    round: &Round<'_>,
    mailboxes: impl Iterator<Item = &'a Mailbox> + Clone,
    result: &UnsafeCell<[u8; PIECE]>,
) {
    // SAFETY: passed on to the caller.
    let letters = mailboxes.clone().map(|mailbox| unsafe { &*mailbox.letter.get() });
    let mut note = letters.clone().next().expect("a team has a member").note;
    let mut len = 0;
    if letters.clone().all(|letter| note.merge(&letter.note)) {
        for letter in letters.filter(|letter| letter.len > 0) {
            // SAFETY: passed on to the caller.
            let result = unsafe { &mut *result.get() };
            let (result, input) = (&mut result[..letter.len], &letter.input[..letter.len]);
            match std::mem::replace(&mut len, letter.len) {
                0 => result.copy_from_slice(input),
                _ => (round.fold)(result, input),
            }
        }
    }
    for mailbox in mailboxes {
        // SAFETY: passed on to the caller.
        let letter = unsafe { &mut *mailbox.letter.get() };
        (letter.note, letter.len) = (note, len);
        mailbox.hand_back();
    }
}

impl Mailbox {
    fn wait(&self, spins: usize) {
        let is_done = || self.state.load(Ordering::Acquire) == DONE;
        (0..spins).take_while(|_| !is_done()).for_each(|_| std::hint::spin_loop());
        _ = self.state.compare_exchange(WAITING, ASLEEP, Ordering::Relaxed, Ordering::Relaxed);
        while !is_done() {
            self.futex(libc::FUTEX_WAIT, ASLEEP);
        }
    }

    fn hand_back(&self) {
        if self.state.swap(DONE, Ordering::Release) == ASLEEP {
            self.futex(libc::FUTEX_WAKE, 1);
        }
    }

    fn futex(&self, operation: i32, value: u32) {
        let forever = std::ptr::null::<libc::timespec>();
        // SAFETY: waiting and waking only read the word. Its callers expect to be woken early.
        unsafe { libc::syscall(libc::SYS_futex, self.state.as_ptr(), operation, value, forever) };
    }
}

/// PEs that grow the file at the same time all ask for the same size, so it never shrinks.
fn grow(file: &File, bytes: usize) -> Result<()> {
    if file.metadata().map_err(unavailable)?.len() >= bytes as u64 {
        return Ok(());
    }
    // Going past this limit would raise a signal.
    if getrlimit(Resource::RLIMIT_FSIZE).is_ok_and(|(limit, _)| limit < bytes as u64) {
        fail!(OutOfResources, "teams need a sparse file of {}: raise `ulimit -f`", Bytes(bytes));
    }
    file.set_len(bytes as u64).map_err(unavailable)
}

pub(crate) fn unavailable(error: impl Into<io::Error>) -> Error {
    ErrorKind::Unavailable.error(format_args!("the PEs' shared memory: {}", error.into()))
}
