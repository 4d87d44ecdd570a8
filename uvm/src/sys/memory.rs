//! Calls that change the address space.

use std::ffi::c_void;
use std::fs::File;
use std::num::NonZeroUsize;
use std::ptr::{self, NonNull};

use memmap2::{MmapMut, MmapOptions};
use nix::sys::mman::{self, MRemapFlags, MapFlags, MmapAdvise, ProtFlags};

use super::{Errno, reserve};
use crate::{CHUNK_SIZE, Span};

const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

fn pointer(span: Span) -> NonNull<c_void> {
    let start = ptr::with_exposed_provenance_mut(span.start().address());
    NonNull::new(start).expect("nothing is mapped at address 0")
}

/// Reserves `span`, inaccessible. Fails with `EEXIST` if any of it is in use.
pub(crate) fn reserve(span: Span) -> Result<(), Errno> {
    // SAFETY: this flag never replaces a mapping.
    unsafe { map_inaccessible(span, MapFlags::MAP_FIXED_NOREPLACE) }
}

/// Replaces whatever is at `span` with a fresh reservation.
///
/// # Safety
///
/// The caller owns `span`, and nothing refers to its contents.
pub(crate) unsafe fn reset(span: Span) -> Result<(), Errno> {
    // SAFETY: passed on to the caller.
    unsafe { map_inaccessible(span, MapFlags::MAP_FIXED) }
}

unsafe fn map_inaccessible(span: Span, placement: MapFlags) -> Result<(), Errno> {
    let address = NonZeroUsize::new(span.start().address());
    let length = NonZeroUsize::new(span.bytes()).ok_or(Errno::EINVAL)?;
    let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE | placement;
    // SAFETY: the caller vouches for whatever `placement` may replace.
    unsafe { mman::mmap_anonymous(address, length, ProtFlags::PROT_NONE, flags) }?;
    prepare(span)
}

/// Replaces whatever is at `span` with a shared mapping of `file`, from its byte `offset` on.
///
/// # Safety
///
/// As [`reset`].
pub(crate) unsafe fn map_shared(span: Span, file: &File, offset: usize) -> Result<(), Errno> {
    let address = NonZeroUsize::new(span.start().address());
    let length = NonZeroUsize::new(span.bytes()).ok_or(Errno::EINVAL)?;
    let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
    // SAFETY: passed on to the caller.
    unsafe { mman::mmap(address, length, READ_WRITE, flags, file, offset as libc::off_t) }?;
    prepare(span)
}

/// Asks for huge pages, and keeps `span` out of forks and core dumps.
///
/// Pages shared with a fork could never be moved again, and a dump would walk terabytes.
fn prepare(span: Span) -> Result<(), Errno> {
    // SAFETY: none of this advice changes contents or access.
    let advise = |advice| unsafe { mman::madvise(pointer(span), span.bytes(), advice) };
    // This is how `madvise` reports that it could not have another mapping.
    let exhausted = |errno| if errno == Errno::EAGAIN { Errno::ENOMEM } else { errno };
    advise(MmapAdvise::MADV_DONTFORK).and(advise(MmapAdvise::MADV_DONTDUMP)).map_err(exhausted)?;
    // A kernel built without huge pages refuses this; everything still works, more slowly.
    _ = advise(MmapAdvise::MADV_HUGEPAGE);
    Ok(())
}

/// Gives up the reservation of `span`, so that a driver can take it.
///
/// # Safety
///
/// As [`reset`].
pub(crate) unsafe fn unmap(span: Span) -> Result<(), Errno> {
    // SAFETY: passed on to the caller.
    unsafe { mman::munmap(pointer(span), span.bytes()) }
}

/// Whether the kernel says that the page at `address` is not in memory.
pub(crate) fn is_absent(address: usize) -> bool {
    let (page, mut state) = (ptr::without_provenance_mut(address & !0xfff), 0);
    // SAFETY: one page is asked about, so one byte is written.
    unsafe { libc::mincore(page, 1, &mut state) == 0 && state & 1 == 0 }
}

/// Makes a reserved `span` readable and writable.
pub(crate) fn open(span: Span) -> Result<(), Errno> {
    // SAFETY: allowing more access invalidates nothing.
    unsafe { mman::mprotect(pointer(span), span.bytes(), READ_WRITE) }
}

/// Backs `span` with small pages as it is touched, so that a small buffer stays small.
pub(crate) fn use_small_pages(span: Span) {
    // SAFETY: this advice changes neither contents nor access.
    _ = unsafe { mman::madvise(pointer(span), span.bytes(), MmapAdvise::MADV_NOHUGEPAGE) };
}

/// Backs every page of `span` with memory now.
pub(crate) fn populate(span: Span) -> Result<(), Errno> {
    let start = pointer(span).as_ptr();
    // SAFETY: this advice changes neither contents nor access.
    Errno::result(unsafe { libc::madvise(start, span.bytes(), libc::MADV_POPULATE_WRITE) })?;
    Ok(())
}

/// Gives the pages of `span` back to the kernel.
///
/// # Safety
///
/// The caller owns `span`, and nothing relies on its contents.
pub(crate) unsafe fn drop_pages(span: Span) -> Result<(), Errno> {
    // SAFETY: passed on to the caller.
    let advise = |advice| unsafe { libc::madvise(pointer(span).as_ptr(), span.bytes(), advice) };
    // The plain advice refuses memory that the program has locked.
    let plain = Errno::result(advise(libc::MADV_DONTNEED));
    plain.or_else(|_| Errno::result(advise(libc::MADV_DONTNEED_LOCKED))).map(drop)
}

/// Has the kernel merge the mappings in `span` that are alike. It tries only when a flag changes,
/// so a harmless one is set and cleared again.
pub(crate) fn merge_mappings(span: Span) {
    for advice in [MmapAdvise::MADV_RANDOM, MmapAdvise::MADV_NORMAL] {
        // SAFETY: this advice changes neither contents nor access.
        _ = unsafe { mman::madvise(pointer(span), span.bytes(), advice) };
    }
}

/// Moves the pages of `from` to `to`, which they replace. `from` stays mapped, and empty.
///
/// # Safety
///
/// The caller owns both spans. Nothing relies on the contents of `to`, and any touch of `from`
/// from now on is a fault that will be served.
pub(crate) unsafe fn remap(from: Span, to: Span) -> Result<(), Errno> {
    let flags = MRemapFlags::MREMAP_MAYMOVE
        | MRemapFlags::MREMAP_FIXED
        | MRemapFlags::from_bits_retain(libc::MREMAP_DONTUNMAP);
    // SAFETY: passed on to the caller.
    unsafe { mman::mremap(pointer(from), from.bytes(), to.bytes(), flags, Some(pointer(to))) }?;
    Ok(())
}

/// Anonymous memory in whole, aligned chunks, outside the space. Unmapped on drop.
#[derive(Debug)]
pub(crate) struct Segment {
    _mapping: MmapMut,
    span: Span,
}

impl Segment {
    /// Maps `chunks` chunks, with mappings from the reserve if the process has no others.
    pub(crate) fn new(chunks: usize) -> Result<Self, Errno> {
        reserve::spend_on(|| Self::optional(chunks))
    }

    /// The same for a caller that can do without, which leaves the reserve alone.
    pub(crate) fn optional(chunks: usize) -> Result<Self, Errno> {
        let mut mapping = MmapOptions::new()
            .len((chunks + 1) * CHUNK_SIZE)
            .no_reserve_swap()
            .map_anon()
            .map_err(|error| Errno::from_raw(error.raw_os_error().unwrap_or(libc::ENOMEM)))?;
        let start = mapping.as_mut_ptr().expose_provenance();
        let span = Span::new(Span::inside(start..start + mapping.len()).start(), chunks);
        prepare(span)?;
        Ok(Self { _mapping: mapping, span })
    }

    pub(crate) fn span(&self) -> Span {
        self.span
    }
}
