//! The owners of memory: managed buffers, force-host buffers, arenas, and their untyped form.

#![allow(unsafe_code)]

mod arena;
mod hold;
mod host;
mod managed;
mod raw;

use std::ops::{Bound, Range, RangeBounds};
use std::slice;

use uvm::fail;

pub use arena::Arena;
pub use hold::{Held, Hold, hold_in_pieces};
pub use host::HostBuffer;
pub use managed::Managed;
pub use raw::{BufferFlags, RawBuffer};

use crate::{CHUNK_SIZE, Element, Result};

/// What a slice has, and dereferencing to one does not pass on.
macro_rules! like_a_slice {
    ($($buffer:ty),*) => {$(
        impl<T: Element> AsRef<[T]> for $buffer {
            fn as_ref(&self) -> &[T] {
                self
            }
        }

        impl<T: Element> AsMut<[T]> for $buffer {
            fn as_mut(&mut self) -> &mut [T] {
                self
            }
        }

        impl<'a, T: Element> IntoIterator for &'a $buffer {
            type Item = &'a T;
            type IntoIter = slice::Iter<'a, T>;

            fn into_iter(self) -> Self::IntoIter {
                self.iter()
            }
        }

        impl<'a, T: Element> IntoIterator for &'a mut $buffer {
            type Item = &'a mut T;
            type IntoIter = slice::IterMut<'a, T>;

            fn into_iter(self) -> Self::IntoIter {
                self.iter_mut()
            }
        }
    )*};
}

like_a_slice!(Managed<T>, HostBuffer<'_, T>);

/// The size of `len` elements.
fn size_of_elements<T>(len: usize) -> Result<usize> {
    const { assert!(align_of::<T>() <= CHUNK_SIZE, "buffers are aligned to 2 MiB at most") };
    match len.checked_mul(size_of::<T>()) {
        Some(bytes) => Ok(bytes),
        None => {
            fail!(InvalidBufferSize, "{len} elements of {} bytes overflow a size", size_of::<T>())
        }
    }
}

/// The indices that `range` stands for among `len` elements, unless it is out of bounds.
fn indices(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => Some(start),
        Bound::Excluded(&start) => start.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.checked_add(1),
        Bound::Excluded(&end) => Some(end),
        Bound::Unbounded => Some(len),
    };
    match start.zip(end) {
        Some((start, end)) if start <= end && end <= len => Ok(start..end),
        _ => {
            let [start, end] = [start, end].map(|bound| bound.unwrap_or(usize::MAX));
            fail!(InvalidValue, "the range {start}..{end} is out of bounds for a length of {len}")
        }
    }
}
