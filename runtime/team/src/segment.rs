//! The memory that the PEs of one machine share, and rounds in it.
//!
//! It is one sparse file without a name, so it goes with the last process that has it. It holds a
//! header, then a mailbox for each slot of each PE, then a heap for each PE, and then each one's
//! global variables. A PE's position in it is its place.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crossbeam::utils::CachePadded;
use memmap2::{Advice, MmapOptions, MmapRaw};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sched::sched_getaffinity;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{Pid, Whence, lseek};
use uvm::{Bytes, CHUNK_SIZE, Error, ErrorKind, Kept, Result, fail};

use crate::bell::Bell;
use crate::mailbox::Mailbox;
use crate::table::SLOTS;

/// The most PEs that share a segment.
pub(crate) const MAX_PLACES: usize = 1024;
const MAX_CPUS: usize = libc::CPU_SETSIZE as usize;

/// How long a PE looks before it sleeps, if each has a processor. Waking it would take as long.
const SPIN: Duration = Duration::from_micros(50);
/// A plain store rings no bell, so a PE that waits for a value looks again after this part of the
/// time that it has waited, within these limits.
const NAP_DIVISOR: u32 = 8;
const NAPS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(20)];

/// Any bytes are a header.
#[repr(C)]
struct Header {
    roster: [Entry; MAX_PLACES],
    /// A bit for each processor that some PE may run on.
    cpus: [AtomicU64; MAX_CPUS / 64],
    /// Each PE's bell rings when its memory is written to.
    bells: [CachePadded<Bell>; MAX_PLACES],
}

/// What a PE tells the launcher.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Entry {
    /// How far it has got.
    pub(crate) standing: AtomicU32,
    /// The id of one of its threads, which the kernel marks when the process ends.
    pub(crate) life: AtomicU32,
}

#[derive(Debug)]
pub(crate) struct Segment {
    file: Kept,
    control: MmapRaw,
    places: usize,
    is_crowded: OnceLock<bool>,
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
        let bytes = size_of::<Header>() + places * SLOTS * size_of::<Mailbox>();
        let bytes = bytes.next_multiple_of(CHUNK_SIZE);
        grow(&file, bytes)?;
        let control = MmapOptions::new().len(bytes).map_raw(&file).map_err(unavailable)?;
        // A core dump would fill every hole.
        control.advise(Advice::DontDump).map_err(unavailable)?;
        let file = Kept::new(file).map_err(unavailable)?;
        Ok(Self { file, control, places, is_crowded: OnceLock::new() })
    }

    pub(crate) fn file(&self) -> io::Result<&File> {
        self.file.get()
    }

    #[inline]
    pub(crate) fn places(&self) -> usize {
        self.places
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the mapping begins with a header.
        unsafe { &*self.control.as_ptr().cast() }
    }

    pub(crate) fn roster(&self) -> &[Entry] {
        &self.header().roster[..self.places]
    }

    #[inline]
    pub(crate) fn bell(&self, place: usize) -> &Bell {
        &self.header().bells[place]
    }

    /// Makes room for heaps of `size` bytes, and for `globals` more bytes of each PE.
    pub(crate) fn make_room(&self, size: usize, globals: usize) -> Result<()> {
        grow(self.file().map_err(unavailable)?, self.globals_offset(self.places, size, globals))
    }

    /// Where in the file the global variables of `place` begin, after [`Self::make_room`].
    pub(crate) fn globals_offset(&self, place: usize, size: usize, globals: usize) -> usize {
        self.heap_offset(self.places, size) + place * globals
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

    /// Maps the bytes of the file at `offsets`. If `is_dense`, all of them will be touched.
    pub(crate) fn window(&self, offsets: Range<usize>, is_dense: bool) -> Result<MmapRaw> {
        let mut options = MmapOptions::new();
        if is_dense {
            options.populate();
        }
        let file = self.file().map_err(unavailable)?;
        options.offset(offsets.start as u64).len(offsets.len()).map_raw(file).map_err(unavailable)
    }

    /// The parts of `offsets` at which the file has memory.
    pub(crate) fn filled(&self, mut offsets: Range<usize>) -> io::Result<Vec<Range<usize>>> {
        let (file, mut runs) = (self.file()?, Vec::new());
        let seek = |from: usize, what| match lseek(file, from as libc::off_t, what) {
            Err(Errno::ENXIO) => Ok(offsets.end),
            found => found.map(|offset| offsets.end.min(offset as usize)),
        };
        while offsets.start < offsets.end {
            let start = seek(offsets.start, Whence::SeekData)?;
            offsets.start = seek(start, Whence::SeekHole)?;
            runs.push(start..offsets.start);
        }
        Ok(runs)
    }

    pub(crate) fn mailbox(&self, place: usize, slot: usize) -> &Mailbox {
        assert!(place < self.places && slot < SLOTS);
        // SAFETY: that many mailboxes follow the header, which is aligned as they are.
        unsafe {
            let first = self.control.as_ptr().add(size_of::<Header>()).cast::<Mailbox>();
            &*first.add(place * SLOTS + slot)
        }
    }

    /// Says which processors this PE may run on. A launcher may have bound each to its own.
    pub(crate) fn offer_cpus(&self) {
        for cpu in own_cpus() {
            self.header().cpus[cpu / 64].fetch_or(1 << (cpu % 64), Ordering::Relaxed);
        }
    }

    /// Decides whether the PEs outnumber their processors, once they have all offered theirs.
    pub(crate) fn count_cpus(&self) {
        let words = self.header().cpus.iter().map(|word| word.load(Ordering::Relaxed));
        let cpus = words.map(u64::count_ones).sum::<u32>() as usize;
        // A cgroup's quota is what makes this less.
        let quota = Some(uvm::machine::cores()).filter(|&cores| cores < own_cpus().count());
        _ = self.is_crowded.set(self.places > quota.unwrap_or(cpus));
    }

    pub(crate) fn is_crowded(&self) -> bool {
        self.is_crowded.get() != Some(&false)
    }

    /// Says whether `is_over` holds now, or comes to hold in the time that is worth spinning for.
    #[inline]
    pub(crate) fn spin(&self, mut is_over: impl FnMut() -> bool) -> bool {
        if self.is_crowded() {
            return is_over();
        }
        let mut began = None;
        loop {
            // Reading the clock takes longer than most waits.
            for _ in 0..64 {
                if is_over() {
                    return true;
                }
                std::hint::spin_loop();
            }
            if began.get_or_insert_with(Instant::now).elapsed() > SPIN {
                return false;
            }
        }
    }

    /// Sleeps until `is_over`, which looks at the memory of the PE at `place`.
    pub(crate) fn wait_until(&self, place: usize, mut is_over: impl FnMut() -> bool) {
        let bell = self.bell(place);
        while !self.spin(&mut is_over) {
            let (rings, began) = (bell.arm(), Instant::now());
            while bell.rings() == rings {
                if is_over() {
                    return;
                }
                bell.sleep(rings, Some((began.elapsed() / NAP_DIVISOR).clamp(NAPS[0], NAPS[1])));
            }
        }
    }
}

fn own_cpus() -> impl Iterator<Item = usize> {
    // The call fails on a machine with more processors than a set can name.
    let set = sched_getaffinity(Pid::from_raw(0));
    (0..MAX_CPUS).filter(move |&cpu| set.and_then(|set| set.is_set(cpu)).unwrap_or(true))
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
