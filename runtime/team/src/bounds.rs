//! Which addresses of the symmetric heap are allocated. Every put asks, so asking takes no lock.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memmap2::{MmapOptions, MmapRaw};
use uvm::{KIB, Result, fail};

use crate::segment::unavailable;

/// Allocations take whole pages, which are what a GPU pins and what the kernel takes back.
pub(crate) const UNIT: usize = 4 * KIB;

#[derive(Debug)]
pub(crate) struct Bounds {
    pub(crate) heap: Range<usize>,
    /// For each unit, the end of what was asked for by the allocation that has it, or else 0.
    ends: MmapRaw,
}

impl Bounds {
    pub(crate) fn new(heap: Range<usize>) -> Result<Self> {
        let bytes = (heap.len() / UNIT).max(1) * size_of::<AtomicUsize>();
        let ends = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
        Ok(Self { heap, ends: ends.map_err(unavailable)?.into() })
    }

    /// Records that the allocation of `units` ends at `end`, or with 0 that it is gone.
    pub(crate) fn set(&self, units: Range<usize>, end: usize) {
        units.step_by(UNIT).for_each(|address| self.end_of(address).store(end, Relaxed));
    }

    /// Fails unless `addresses`, which begin in the heap, lie in one allocation.
    #[inline]
    pub(crate) fn check(&self, addresses: &Range<usize>) -> Result<()> {
        let limit = self.end_of(addresses.start).load(Relaxed);
        if addresses.end <= limit { Ok(()) } else { refuse(addresses.clone(), limit) }
    }

    #[inline]
    fn end_of(&self, address: usize) -> &AtomicUsize {
        assert!(self.heap.contains(&address));
        // SAFETY: the mapping has a word for each unit of the heap, and every access is atomic.
        unsafe {
            &*self.ends.as_ptr().cast::<AtomicUsize>().add((address - self.heap.start) / UNIT)
        }
    }
}

#[cold]
fn refuse(Range { start, end }: Range<usize>, limit: usize) -> Result<()> {
    if start >= limit {
        fail!(InvalidValue, "{start:#x} is not in a live allocation of the symmetric heap");
    }
    let len = end - start;
    fail!(
        InvalidValue,
        "{len} bytes at {start:#x} run past the end of their allocation, at {limit:#x}"
    )
}
