//! Making the executable's global and static variables symmetric.
//!
//! Their pages are copied into the segment, which is then mapped in their place. Other PEs reach
//! them as they reach the heap, by their offset from the first page, so it does not matter where
//! each executable was loaded.
//!
//! A forked child must not share them. So a private copy is made just before each fork, and the
//! child moves it into place before any other code runs there.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use libc::{PF_R, PF_W, PT_GNU_RELRO, PT_INTERP, PT_LOAD, PT_NOTE};
use memmap2::{MmapMut, MmapOptions};
use nix::errno::Errno;
use uvm::{CHUNK_SIZE, Result};

use crate::segment::{Segment, unavailable};

/// Where the executable keeps its variables.
#[derive(Clone, Debug, Default)]
pub(crate) struct Globals {
    /// The pages that are writable, in rising order.
    variables: Vec<Range<usize>>,
    /// The bytes that are not.
    constants: Vec<Range<usize>>,
    /// The same for PEs that run the same executable.
    pub(crate) program: u64,
}

impl Globals {
    /// Finds none in an executable that has the C library linked in. That library resets its own
    /// variables in a forked child, before the child can be given a copy of them.
    pub(crate) fn find() -> Self {
        let (base, headers) = program_headers();
        let of_type = |kind| headers.iter().filter(move |header| header.p_type == kind);
        let addresses = |header: &libc::Elf64_Phdr| {
            let start = base + header.p_vaddr as usize;
            start..start + header.p_memsz as usize
        };
        if of_type(PT_INTERP).count() == 0 {
            return Self::default();
        }
        // The loader makes these read-only, in whole pages, once it has relocated them.
        let relocated: Vec<_> = of_type(PT_GNU_RELRO).map(addresses).collect();
        let page = page_size();
        let (mut variables, mut constants) = (Vec::new(), relocated.clone());
        for header in of_type(PT_LOAD) {
            let Range { start, end } = addresses(header);
            if header.p_flags == PF_R | PF_W {
                let fixed = relocated.iter().find(|fixed| fixed.start < end && start < fixed.end);
                let start = fixed.map_or(start, |fixed| fixed.end);
                variables.push(start - start % page..end.next_multiple_of(page));
            } else if header.p_flags & (PF_R | PF_W) == PF_R {
                constants.push(start..end);
            }
        }
        variables.retain(|pages| !pages.is_empty());

        let mut program = DefaultHasher::new();
        of_type(PT_LOAD).for_each(|header| (header.p_vaddr, header.p_memsz).hash(&mut program));
        // One of the notes has the linker's hash of the whole file.
        for note in of_type(PT_NOTE).map(addresses).filter(|note| contains(&constants, note)) {
            // SAFETY: they lie in a segment that is readable, and never changes.
            unsafe { std::slice::from_raw_parts(pointer::<u8>(note.start), note.len()) }
                .hash(&mut program);
        }
        Self { variables, constants, program: program.finish() }
    }

    /// From the first variable's page to the last one's.
    #[inline]
    pub(crate) fn extent(&self) -> Range<usize> {
        let ends = self.variables.first().zip(self.variables.last());
        ends.map_or(0..0, |(first, last)| first.start..last.end)
    }

    #[inline]
    pub(crate) fn are_variables(&self, addresses: &Range<usize>) -> bool {
        contains(&self.variables, addresses)
    }

    pub(crate) fn are_constants(&self, addresses: &Range<usize>) -> bool {
        contains(&self.constants, addresses)
    }

    /// Moves the variables into `segment`, which has room for their extent at `offset`.
    pub(crate) fn share(&self, segment: &Arc<Segment>, offset: usize) -> Result<()> {
        let extent = self.extent();
        if extent.is_empty() {
            return Ok(());
        }
        // Using the constructor keeps it in a program that links this library statically.
        std::hint::black_box(&WATCH_FORKS);
        let window = segment.window(offset..offset + extent.len(), false)?;
        let file = segment.file().map_err(unavailable)?.as_raw_fd();
        let share = |pages: Range<usize>| {
            let (start, at) = (pointer(pages.start), pages.start - extent.start);
            let (both, shared) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED);
            // SAFETY: writers are held, so the pages that are mapped here have the same contents.
            unsafe {
                Errno::result(libc::mprotect(start, pages.len(), libc::PROT_READ))?;
                copy_sparsely(window.as_mut_ptr().expose_provenance() + at, pages.clone());
                let at = (offset + at) as libc::off_t;
                let mapped =
                    libc::mmap(start, pages.len(), both, shared | libc::MAP_FIXED, file, at);
                Errno::result(mapped).inspect_err(|_| _ = libc::mprotect(start, pages.len(), both))
            }
            .map(drop)
        };
        // A little at a time, because a system call that writes to read-only pages fails.
        let mut steps = self.variables.iter().flat_map(|pages| {
            pages.clone().step_by(CHUNK_SIZE).map(|start| start..pages.end.min(start + CHUNK_SIZE))
        });
        exclude_forks();
        let outcome = uvm::holding_writers(extent.clone(), || steps.try_for_each(share));
        let is_whole = outcome.is_ok();
        _ = SHARED.set(Shared {
            globals: self.clone(),
            segment: segment.clone(),
            offset,
            is_whole,
        });
        allow_forks();
        outcome.map_err(|errno| unavailable(errno).context("sharing the global variables"))
    }
}

#[inline]
fn contains(ranges: &[Range<usize>], addresses: &Range<usize>) -> bool {
    ranges.iter().any(|range| range.start <= addresses.start && addresses.end <= range.end)
}

fn page_size() -> usize {
    // SAFETY: this only reads a value that the kernel gave the process.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// Where the executable was loaded, and its program headers.
fn program_headers() -> (usize, &'static [libc::Elf64_Phdr]) {
    type Found = (usize, &'static [libc::Elf64_Phdr]);
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the first object is the executable, whose headers stay, and `out` is `found`.
        unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            *out.cast::<Found>() = ((*info).dlpi_addr as usize, headers);
        }
        1
    }
    let mut found: Found = (0, &[]);
    // SAFETY: the callback is given what it expects.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut found).cast()) };
    found
}

/// Copies the words of `from` that are not zero, so that untouched pages take no memory at `to`.
/// It calls no function, since a sanitizer's `memcpy` would object to the gaps between variables.
///
/// # Safety
///
/// `from` is readable, and as many bytes are writable at `to`. Both are aligned to a word.
unsafe fn copy_sparsely(to: usize, from: Range<usize>) {
    for offset in (0..from.len()).step_by(size_of::<u64>()) {
        // SAFETY: passed on to the caller.
        unsafe {
            let word = pointer::<u64>(from.start + offset).read_volatile();
            if word != 0 {
                pointer::<u64>(to + offset).write_volatile(word);
            }
        }
    }
}

struct Shared {
    globals: Globals,
    segment: Arc<Segment>,
    offset: usize,
    /// False if sharing failed, which leaves some pages out of the segment.
    is_whole: bool,
}

static SHARED: OnceLock<Shared> = OnceLock::new();
/// Set while the variables are being shared, and during a fork.
static IS_BUSY: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The variables as they were when this thread began to fork.
    static SNAPSHOT: Cell<Option<io::Result<MmapMut>>> = const { Cell::new(None) };
}

/// Handlers that are registered first run last before a fork, and first in the child. So these are
/// registered when the library is loaded, ahead of the program's constructors.
#[used]
// SAFETY: the section holds pointers to functions that need no arguments.
#[unsafe(link_section = ".init_array.00100")]
static WATCH_FORKS: extern "C" fn() = {
    extern "C" fn watch() {
        // SAFETY: the child's handler makes only system calls, unless it aborts.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
    watch
};

fn exclude_forks() {
    while IS_BUSY.swap(true, Ordering::Acquire) {
        std::thread::yield_now();
    }
}

fn allow_forks() {
    IS_BUSY.store(false, Ordering::Release);
}

/// The variables, if this process shares them.
fn shared() -> Option<&'static Shared> {
    SHARED.get().filter(|_| !uvm::forked())
}

extern "C" fn before_fork() {
    exclude_forks();
    shared().inspect(|shared| SNAPSHOT.set(Some(shared.snapshot())));
}

extern "C" fn in_parent() {
    shared().inspect(|_| SNAPSHOT.set(None));
    allow_forks();
}

extern "C" fn in_child() {
    if let Some(shared) = shared()
        && let Some(snapshot) = SNAPSHOT.take()
        && let Err(error) = snapshot.and_then(|snapshot| shared.restore(snapshot))
    {
        uvm::warn(format_args!("fork: cannot copy the global variables for the child: {error}"));
        std::process::abort();
    }
    allow_forks();
}

impl Shared {
    fn snapshot(&self) -> io::Result<MmapMut> {
        let extent = self.globals.extent();
        let mut copy = MmapOptions::new().len(extent.len()).no_reserve_swap().map_anon()?;
        let to = copy.as_mut_ptr().expose_provenance();
        // Reading a hole in the segment would fill it.
        let filled = self.segment.filled(self.offset..self.offset + extent.len());
        let runs = match filled.ok().filter(|_| self.is_whole) {
            Some(runs) => {
                let address = |offset| offset - self.offset + extent.start;
                runs.into_iter().map(|run| address(run.start)..address(run.end)).collect()
            }
            None => vec![extent.clone()],
        };
        for run in runs {
            for pages in &self.globals.variables {
                let from = run.start.max(pages.start)..run.end.min(pages.end);
                // SAFETY: variables are readable, and the copy is as long as their extent.
                unsafe { copy_sparsely(to + (from.start - extent.start), from) };
            }
        }
        Ok(copy)
    }

    fn restore(&self, snapshot: MmapMut) -> io::Result<()> {
        let start = std::mem::ManuallyDrop::new(snapshot).as_ptr().addr();
        for pages in &self.globals.variables {
            let (from, len) = (start + (pages.start - self.globals.extent().start), pages.len());
            let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            // SAFETY: the child has one thread, and the pages that replace its variables are a copy
            // of them. The call is direct because UCX's `mremap` drops the last argument.
            Errno::result(unsafe {
                libc::syscall(libc::SYS_mremap, from, len, len, flags, pages.start)
            })?;
        }
        Ok(())
    }
}
