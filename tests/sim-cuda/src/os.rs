//! The simulator's own memory. It makes raw system calls, which [`crate::interpose`] does not see.

use std::ops::Range;
use std::{fs, ptr};

use libc::{MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_NORESERVE, MAP_PRIVATE};
use syscalls::{Sysno, syscall};

use crate::GRANULE;

pub(crate) const PAGE: usize = 4096;

pub(crate) fn pointer(address: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}

/// An anonymous mapping, which is unmapped when this is dropped.
#[derive(Debug)]
pub(crate) struct Area {
    mapped: Range<usize>,
    pub(crate) start: usize,
}

impl Area {
    fn map(at: usize, bytes: usize, alignment: usize, protection: i32, flags: i32) -> Option<Self> {
        let length = bytes.checked_add(alignment - PAGE)?;
        let flags = flags | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        // SAFETY: no caller passes `MAP_FIXED`, so the mapping replaces nothing.
        let base =
            unsafe { syscall!(Sysno::mmap, at, length, protection, flags, -1i32, 0) }.ok()?;
        Some(Self { mapped: base..base + length, start: base.next_multiple_of(alignment) })
    }

    /// Addresses that the CPU cannot touch.
    pub(crate) fn placeholder(bytes: usize, alignment: usize) -> Option<Self> {
        Self::map(0, bytes, alignment, libc::PROT_NONE, 0)
    }

    /// A placeholder at exactly `range`, if the CPU has nothing mapped there.
    pub(crate) fn placeholder_at(range: &Range<usize>) -> Option<Self> {
        Self::map(range.start, range.len(), PAGE, libc::PROT_NONE, MAP_FIXED_NOREPLACE)
    }

    /// Readable and writable memory.
    pub(crate) fn memory(bytes: usize) -> Option<Self> {
        let alignment = if bytes < GRANULE { PAGE } else { GRANULE };
        let area = Self::map(0, bytes, alignment, libc::PROT_READ | libc::PROT_WRITE, 0)?;
        // SAFETY: the advice changes no contents.
        _ = unsafe { syscall!(Sysno::madvise, area.start, bytes, libc::MADV_HUGEPAGE) };
        Some(area)
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        // SAFETY: the mapping is this area's own.
        _ = unsafe { syscall!(Sysno::munmap, self.mapped.start, self.mapped.len()) };
    }
}

/// Faults in the pages of `range` for writing, as pinning does. Returns whether that worked.
pub(crate) fn populate(range: &Range<usize>) -> bool {
    let start = range.start / PAGE * PAGE;
    // SAFETY: the advice changes no contents.
    unsafe { syscall!(Sysno::madvise, start, range.end - start, libc::MADV_POPULATE_WRITE) }.is_ok()
}

/// The ranges that the process has mapped.
pub(crate) fn mappings() -> Vec<Range<usize>> {
    let hex = |text| usize::from_str_radix(text, 16).ok();
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let ranges = maps.lines().filter_map(|line| line.split(' ').next()?.split_once('-'));
    ranges.filter_map(|(start, end)| Some(hex(start)?..hex(end)?)).collect()
}
