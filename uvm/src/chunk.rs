//! Names for pieces of memory and for the places they can be.

use std::fmt;
use std::ops::Range;

/// The size of a chunk, the unit of migration: 2 MiB.
pub const CHUNK_SIZE: usize = 2 << 20;

/// The most devices that one runtime can have.
pub(crate) const MAX_DEVICES: usize = 15;

/// 2 MiB of addresses, aligned. Chunks are ordered by address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Chunk(usize);

impl Chunk {
    const LAST: usize = usize::MAX / CHUNK_SIZE;

    /// The chunk that `address` lies in.
    pub const fn containing(address: usize) -> Self {
        Self(address / CHUNK_SIZE)
    }

    /// The address of its first byte.
    pub const fn address(self) -> usize {
        self.0 * CHUNK_SIZE
    }

    /// The chunk `count` places up, or the last there is.
    #[must_use]
    pub fn after(self, count: usize) -> Self {
        Self(self.0.saturating_add(count).min(Self::LAST))
    }

    /// The chunk `count` places down, or the first there is.
    #[must_use]
    pub fn before(self, count: usize) -> Self {
        Self(self.0.saturating_sub(count))
    }
}

impl fmt::Debug for Chunk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.address())
    }
}

/// Consecutive chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    start: Chunk,
    end: Chunk,
}

impl Span {
    pub(crate) const EVERYTHING: Self = Self { start: Chunk(0), end: Chunk(Chunk::LAST) };

    /// `count` chunks, beginning with `start`.
    pub fn new(start: Chunk, count: usize) -> Self {
        Self { start, end: start.after(count) }
    }

    /// Every chunk that `addresses` overlaps.
    pub fn covering(addresses: Range<usize>) -> Self {
        let start = Chunk::containing(addresses.start);
        if addresses.is_empty() {
            return Self::new(start, 0);
        }
        (start..Chunk::containing(addresses.end - 1).after(1)).into()
    }

    /// The chunks that lie wholly inside `addresses`.
    pub(crate) fn inside(addresses: Range<usize>) -> Self {
        let start = Chunk::containing(addresses.start.saturating_add(CHUNK_SIZE - 1));
        (start..Chunk::containing(addresses.end)).into()
    }

    /// The first chunk.
    pub fn start(self) -> Chunk {
        self.start
    }

    /// The chunk just past the last.
    pub fn end(self) -> Chunk {
        self.end
    }

    /// The number of chunks.
    pub fn len(self) -> usize {
        self.end.0 - self.start.0
    }

    /// Whether there are no chunks.
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    /// Whether `chunk` is one of them.
    pub fn contains(self, chunk: Chunk) -> bool {
        self.range().contains(&chunk)
    }

    /// The chunks that are also in `other`.
    #[must_use]
    pub fn intersection(self, other: Self) -> Self {
        (self.start.max(other.start)..self.end.min(other.end)).into()
    }

    /// The chunks, in order of address.
    pub fn iter(self) -> impl DoubleEndedIterator<Item = Chunk> + ExactSizeIterator {
        (self.start.0..self.end.0).map(Chunk)
    }

    /// The chunks as a range, for looking them up in ordered collections.
    pub fn range(self) -> Range<Chunk> {
        self.start..self.end
    }

    /// The addresses that the chunks occupy.
    pub fn addresses(self) -> Range<usize> {
        self.start.address()..self.end.address()
    }

    pub(crate) fn bytes(self) -> usize {
        self.len() * CHUNK_SIZE
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        !self.intersection(other).is_empty()
    }
}

impl From<Range<Chunk>> for Span {
    fn from(range: Range<Chunk>) -> Self {
        Self { start: range.start, end: range.end.max(range.start) }
    }
}

impl From<Chunk> for Span {
    fn from(chunk: Chunk) -> Self {
        Self::new(chunk, 1)
    }
}

/// A place with a pool of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Location {
    /// The host.
    Host,
    /// A device, numbered from 0 in the order that the runtime was given them.
    Device(usize),
}

impl Location {
    /// The position of this location's pool: the host's first, then each device's.
    pub(crate) fn slot(self) -> usize {
        match self {
            Self::Host => 0,
            Self::Device(device) => device + 1,
        }
    }

    /// The device's number, unless this is the host.
    pub(crate) fn device(self) -> Option<usize> {
        self.slot().checked_sub(1)
    }

    pub(crate) fn from_slot(slot: usize) -> Self {
        slot.checked_sub(1).map_or(Self::Host, Self::Device)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::Device(device) => write!(f, "device {device}"),
        }
    }
}

/// What is done to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Access {
    /// It is only read.
    Read,
    /// It is written, and perhaps read too.
    Write,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn covering_widens_and_inside_narrows() {
        let addresses = CHUNK_SIZE + 1..4 * CHUNK_SIZE + 1;
        assert_eq!(Span::covering(addresses.clone()), Span::new(Chunk(1), 4));
        assert_eq!(Span::inside(addresses), Span::new(Chunk(2), 2));
        assert!(Span::covering(5..5).is_empty());
        assert!(Span::inside(1..CHUNK_SIZE).is_empty());
    }

    #[test]
    fn arithmetic_saturates() {
        assert_eq!(Chunk(3).before(9), Chunk(0));
        let huge = Span::new(Chunk(3), usize::MAX);
        assert_eq!(huge.addresses().end, usize::MAX - (CHUNK_SIZE - 1));
    }
}
