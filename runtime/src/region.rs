//! Naming memory by its addresses.

use std::ops::Range;

/// A range of addresses. It borrows nothing, and a call that needs it to be valid checks that.
///
/// Calls take `impl Into<Region>`, so pass `&buffer` or `&buffer[start..end]`. Neither touches the
/// memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    address: usize,
    bytes: usize,
}

impl Region {
    /// The `bytes` bytes at `start`.
    pub fn new<T>(start: *const T, bytes: usize) -> Self {
        Self { address: start.addr(), bytes }
    }

    /// The memory that `elements` occupy. For one value, pass [`std::slice::from_ref`] of it.
    pub fn of<T>(elements: &[T]) -> Self {
        Self::new(elements.as_ptr(), size_of_val(elements))
    }

    /// The address of its first byte.
    pub fn address(self) -> usize {
        self.address
    }

    /// Its size.
    pub fn bytes(self) -> usize {
        self.bytes
    }

    /// Its addresses. If they would overflow, they run to the top, where nothing is allocated.
    pub(crate) fn addresses(self) -> Range<usize> {
        self.address..self.address.saturating_add(self.bytes)
    }

    pub(crate) fn spanning(addresses: Range<usize>) -> Self {
        Self { address: addresses.start, bytes: addresses.len() }
    }
}

impl<T> From<&[T]> for Region {
    fn from(slice: &[T]) -> Self {
        Self::of(slice)
    }
}

impl<T> From<&mut [T]> for Region {
    fn from(slice: &mut [T]) -> Self {
        Self::of(slice)
    }
}
