//! The bytes on one side of a copy, which may have gaps.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use bytemuck::{Pod, Zeroable};
use uvm::{Result, fail};

use crate::{Source, racy};

/// Blocks of equal length at equal distances. Offsets count their bytes, and leave out the gaps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Blocks {
    start: usize,
    len: usize,
    stride: usize,
    count: usize,
}

impl Blocks {
    /// `count` blocks of `len` elements, which begin `stride` elements apart.
    ///
    /// # Errors
    ///
    /// Fails if they run past the end of memory.
    #[inline(always)]
    pub fn new<T>(start: *const T, len: usize, stride: usize, count: usize) -> Result<Self> {
        let start = start.expose_provenance();
        let [len, stride] = [len, stride].map(|elements| elements.saturating_mul(size_of::<T>()));
        if len == 0 || count == 0 {
            return Ok(Self { start, ..Self::default() });
        }
        let reach = len.max(stride).saturating_mul(count - 1).saturating_add(len);
        if start.saturating_add(reach) > isize::MAX as usize {
            fail!(InvalidValue, "the elements at {start:#x} run past the end of memory");
        }
        Ok(Self { start, len, stride, count })
    }

    /// The bytes of `source`, as one block.
    #[inline]
    pub(crate) fn of<T: Pod>(source: Source<'_, T>) -> Self {
        let addresses = source.addresses();
        Self { start: addresses.start, len: addresses.len(), stride: 0, count: 1 }
    }

    /// How many bytes they have.
    #[inline]
    pub(crate) fn size(self) -> usize {
        self.len * self.count
    }

    /// From the first byte to the last.
    #[inline]
    pub(crate) fn extent(self) -> Range<usize> {
        self.start..self.start + self.stride * self.count.saturating_sub(1) + self.len
    }

    /// The same shape, at `start`.
    #[inline]
    pub(crate) fn at(self, start: usize) -> Self {
        Self { start, ..self }
    }

    /// Overwrites these with `source`, which has as many blocks of the same length.
    ///
    /// # Safety
    ///
    /// These are writable and `source` is readable, and Rust refers to them only as slots.
    #[inline(always)]
    pub(crate) unsafe fn fill(self, source: Self) {
        assert!((self.len, self.count) == (source.len, source.count));
        for index in 0..self.count {
            let [to, from] = [self, source].map(|side| side.pointer(index, 0));
            // SAFETY: passed on to the caller.
            unsafe { racy::copy(to, from, self.len) };
        }
    }

    /// Fills `buffer` with the bytes from `offset` on, as far as there are any.
    ///
    /// # Safety
    ///
    /// They are readable.
    pub(crate) unsafe fn read(self, offset: usize, buffer: &mut [u8]) {
        for (from, part) in self.runs(offset, buffer.len()) {
            // SAFETY: passed on to the caller.
            unsafe { racy::copy(buffer[part.clone()].as_mut_ptr(), from, part.len()) };
        }
    }

    /// Overwrites the bytes from `offset` on with `buffer`, as far as there are any.
    ///
    /// # Safety
    ///
    /// They are writable, and Rust refers to them only as slots.
    pub(crate) unsafe fn write(self, offset: usize, buffer: &[u8]) {
        for (to, part) in self.runs(offset, buffer.len()) {
            // SAFETY: passed on to the caller.
            unsafe { racy::copy(to, buffer[part.clone()].as_ptr(), part.len()) };
        }
    }

    /// Cuts up to `len` bytes from `offset` on at the gaps. Gives where each run is, and which of
    /// those bytes it has.
    fn runs(self, offset: usize, len: usize) -> impl Iterator<Item = (*mut u8, Range<usize>)> {
        let (len, mut done) = (len.min(self.size().saturating_sub(offset)), 0);
        std::iter::from_fn(move || {
            (done < len).then(|| {
                let (index, within) = ((offset + done) / self.len, (offset + done) % self.len);
                let part = done..len.min(done + self.len - within);
                done = part.end;
                (self.pointer(index, within), part)
            })
        })
    }

    #[inline]
    fn pointer(self, index: usize, within: usize) -> *mut u8 {
        with_exposed_provenance_mut(self.start + index * self.stride + within)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_and_writes_skip_the_gaps_and_stop_at_the_end() {
        let mut memory: [u8; 12] = std::array::from_fn(|index| index as u8);
        let blocks = Blocks::new(memory.as_mut_ptr(), 2, 5, 3).unwrap();
        assert_eq!((blocks.size(), blocks.extent().len()), (6, 12));
        let mut buffer = [99; 7];
        // SAFETY: the blocks lie in `memory`, to which nothing else refers.
        unsafe {
            blocks.read(1, &mut buffer);
            blocks.write(3, &[20, 21, 22, 23]);
        }
        assert_eq!(buffer, [1, 5, 6, 10, 11, 99, 99]);
        assert_eq!(memory, [0, 1, 2, 3, 4, 5, 20, 7, 8, 9, 21, 22]);
    }

    #[test]
    fn sizes_that_overflow_are_refused() {
        let huge = usize::MAX / 4;
        for (len, stride, count) in [(huge, 1, 1), (1, huge, 2), (1, 1, huge), (huge / 64, 1, 64)] {
            assert!(Blocks::new(&0_u64, len, stride, count).is_err(), "{len} {stride} {count}");
        }
    }
}
