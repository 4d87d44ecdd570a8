//! Calls that change the address space.

use std::ffi::c_void;
use std::fs::File;
use std::num::NonZeroUsize;
use std::ptr::{self, NonNull};
use std::sync::LazyLock;

use nix::sys::mman::{self, MRemapFlags, MapFlags, MmapAdvise, ProtFlags};
use procfs::KernelVersion;
use procfs::process::{MemoryPageFlags, PageInfo, Process};

use super::{Errno, spare};
use crate::{Access, CHUNK_SIZE, Chunk, Span};

/// The smallest size of a page.
const PAGE: usize = 4096;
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

/// Asks for huge pages, and keeps `span` out of forks, core dumps and `mlockall`.
///
/// Pages shared with a fork could never be moved again, a dump would walk terabytes, and a lock
/// would fill them.
fn prepare(span: Span) -> Result<(), Errno> {
    unlock(span);
    // SAFETY: none of this advice changes contents or access.
    let advise = |advice| unsafe { mman::madvise(pointer(span), span.bytes(), advice) };
    // This is how `madvise` reports that it could not have another mapping.
    let exhausted = |errno| if errno == Errno::EAGAIN { Errno::ENOMEM } else { errno };
    advise(MmapAdvise::MADV_DONTFORK).and(advise(MmapAdvise::MADV_DONTDUMP)).map_err(exhausted)?;
    // A kernel built without huge pages refuses this; everything still works, more slowly.
    _ = advise(MmapAdvise::MADV_HUGEPAGE);
    Ok(())
}

/// Undoes `mlock`. Locked pages that [`remap`] moves count against the program's limit for ever.
pub(crate) fn unlock(span: Span) {
    // SAFETY: this changes neither contents nor access.
    _ = unsafe { mman::munlock(pointer(span), span.bytes()) };
}

/// Undoes the program's locks and advice on `span`. They split a chunk's mapping or set it apart
/// from its frame's home, and the kernel then refuses to move its pages.
pub(crate) fn normalize(span: Span) {
    _ = prepare(span);
    for advice in [libc::MADV_NORMAL, libc::MADV_KEEPONFORK, libc::MADV_UNMERGEABLE] {
        // SAFETY: this advice changes neither contents nor access.
        unsafe { libc::madvise(pointer(span).as_ptr(), span.bytes(), advice) };
    }
}

/// Calls `remap`, and calls it again if the program may have split the mapping of `chunk`.
pub(crate) fn retry_unsplit(
    chunk: Chunk,
    remap: impl Fn() -> Result<(), Errno>,
) -> Result<(), Errno> {
    match spare::spend_on(&remap) {
        Err(Errno::EFAULT | Errno::EINVAL | Errno::EAGAIN) => {
            normalize(chunk.into());
            remap()
        }
        outcome => outcome,
    }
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

/// A byte for each page of `span`, whose lowest bit says whether it is in memory.
fn presence(span: Span) -> Result<Vec<u8>, Errno> {
    let mut pages = vec![0; span.bytes() / procfs::page_size() as usize];
    // SAFETY: there is a byte for each page.
    let asked = unsafe { libc::mincore(pointer(span).as_ptr(), span.bytes(), pages.as_mut_ptr()) };
    Errno::result(asked).map(|_| pages)
}

/// Whether any page of `span` is in memory.
pub(crate) fn has_pages(span: Span) -> bool {
    presence(span).is_ok_and(|pages| pages.iter().fold(0, |any, page| any | page) & 1 == 1)
}

/// Whether any page of `span` has been dropped or unmapped. One that is swapped out has not.
pub(crate) fn has_holes(span: Span) -> bool {
    let look_closer = || {
        let page = |chunk: Chunk| chunk.address() / procfs::page_size() as usize;
        let mut map = Process::myself().ok()?.pagemap().ok()?;
        let is_hole = |page: &PageInfo| match page {
            PageInfo::MemoryPage(flags) => !flags.contains(MemoryPageFlags::PRESENT),
            PageInfo::SwapPage(_) => false,
        };
        Some(map.get_range_info(page(span.start())..page(span.end())).ok()?.iter().any(is_hole))
    };
    match presence(span) {
        Ok(pages) if pages.iter().fold(1, |all, page| all & page) == 1 => false,
        Ok(_) => look_closer() == Some(true),
        Err(errno) => errno == Errno::ENOMEM,
    }
}

/// Whether a [`remap`] that failed had moved the pages of `from` to `to` by then. Only pages that
/// are all swapped out need the page map, which a process that has changed its user cannot read.
pub(crate) fn has_moved(from: Span, to: Span) -> bool {
    !has_pages(from) && (has_pages(to) || has_holes(from) && !has_holes(to))
}

/// Whether the mapping at `address` allows `access`. No userfaultfd watches it.
pub(crate) fn is_allowed(address: usize, access: Access) -> bool {
    let advice = match access {
        Access::Read => libc::MADV_POPULATE_READ,
        Access::Write => libc::MADV_POPULATE_WRITE,
    };
    let page = ptr::without_provenance_mut(address - address % procfs::page_size() as usize);
    // SAFETY: this advice changes neither contents nor access.
    unsafe { libc::madvise(page, 1, advice) == 0 }
}

/// Allows `access` to `span` and no more, or with none, nothing at all.
///
/// # Safety
///
/// Any touch that this forbids is a fault that will be served.
pub(crate) unsafe fn allow(span: Span, access: Option<Access>) -> Result<(), Errno> {
    let protection = match access {
        None => ProtFlags::PROT_NONE,
        Some(Access::Read) => ProtFlags::PROT_READ,
        Some(Access::Write) => READ_WRITE,
    };
    // SAFETY: passed on to the caller.
    unsafe { mman::mprotect(pointer(span), span.bytes(), protection) }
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
    // The advice refuses memory that the program has locked.
    let plain = Errno::result(advise(libc::MADV_DONTNEED));
    let unlocked = |_| {
        unlock(span);
        Errno::result(advise(libc::MADV_DONTNEED))
    };
    plain.or_else(unlocked).map(drop)
}

/// Has the kernel merge the mappings in `span` that are alike. It tries only when a flag changes,
/// so a harmless one is set and cleared again.
pub(crate) fn merge_mappings(span: Span) {
    // SAFETY: this advice changes neither contents nor access.
    _ = unsafe { mman::madvise(pointer(span), span.bytes(), MmapAdvise::MADV_RANDOM) };
    normalize(span);
}

/// Moves the pages of `from` to `to`, which they replace. `from` stays mapped, and empty.
///
/// # Safety
///
/// The caller owns both spans. Nothing relies on the contents of `to`, and any touch of `from`
/// from now on is a fault that will be served.
pub(crate) unsafe fn remap(from: Span, to: Span) -> Result<(), Errno> {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
    let (source, target, bytes) = (from.start().address(), to.start().address(), from.bytes());
    // Libraries such as UCX replace the C library's `mremap` with one that drops the destination.
    // SAFETY: passed on to the caller.
    let arrived = unsafe { libc::syscall(libc::SYS_mremap, source, bytes, bytes, flags, target) };
    if Errno::result(arrived)? as usize != target {
        super::thread::die(format_args!(
            "mremap sent {source:#x} to {arrived:#x}, not {target:#x}"
        ));
    }
    Ok(())
}

/// Whether one call of [`remap`] may cross the end of a mapping, as it may from Linux 6.17 on. Older
/// kernels refuse that only after they have unmapped the destination.
pub(crate) fn remap_crosses_mappings() -> bool {
    static CROSSES: LazyLock<bool> = LazyLock::new(|| {
        KernelVersion::current().is_ok_and(|kernel| kernel >= KernelVersion::new(6, 17, 0))
    });
    *CROSSES
}

/// Anonymous memory in whole, aligned chunks, outside the space. Unmapped on drop.
#[derive(Debug)]
pub(crate) struct Segment {
    /// Its addresses, with those that were mapped for the sake of alignment.
    mapped: std::ops::Range<usize>,
    span: Span,
}

impl Segment {
    /// Maps `chunks` chunks, with mappings from the reserve if the process has no others.
    pub(crate) fn new(chunks: usize) -> Result<Self, Errno> {
        spare::spend_on(|| Self::optional(chunks))
    }

    /// The same for a caller that can do without, which leaves the reserve alone.
    pub(crate) fn optional(chunks: usize) -> Result<Self, Errno> {
        let (bytes, flags) =
            ((chunks + 1) * CHUNK_SIZE, MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE);
        // It grows from one unlocked page, so that `mlockall` neither fills nor refuses it.
        // SAFETY: the kernel chooses the addresses, and nothing else knows of them.
        let start = unsafe {
            let seed = mman::mmap_anonymous(None, NonZeroUsize::MIN, READ_WRITE, flags)?;
            _ = mman::munlock(seed, PAGE);
            _ = mman::madvise(seed, PAGE, MmapAdvise::MADV_DONTNEED);
            let grown = mman::mremap(seed, PAGE, bytes, MRemapFlags::MREMAP_MAYMOVE, None);
            grown.inspect_err(|_| _ = mman::munmap(seed, PAGE))?.as_ptr().expose_provenance()
        };
        // The seed may have brought a table of small pages along, so the chunks start after it.
        let (mapped, first) = (start..start + bytes, Chunk::containing(start).after(1));
        let segment = Self { span: Span::new(first, chunks), mapped };
        prepare(segment.span).map(|()| segment)
    }

    pub(crate) fn span(&self) -> Span {
        self.span
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: the mapping is this segment's own.
        unsafe { libc::munmap(ptr::without_provenance_mut(self.mapped.start), self.mapped.len()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_move_is_told_from_the_pages_in_memory_alone() {
        let segment = Segment::new(2).unwrap();
        let [from, to] = [0, 1].map(|index| Span::from(segment.span().start().after(index)));
        use_small_pages(segment.span());
        // With one page of the chunk in memory, the page map shows holes on both sides.
        // SAFETY: the segment is this test's own, and is writable.
        unsafe { pointer(from).cast::<u8>().write_volatile(1) };
        assert!(!has_moved(from, to));
        // SAFETY: nothing refers to either chunk.
        unsafe { remap(from, to) }.unwrap();
        assert!(has_moved(from, to) && !has_moved(to, from));
    }
}
