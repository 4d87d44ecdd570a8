//! Memory that other PEs may be reading or writing, and copying to and from it.

use std::cell::UnsafeCell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::RefUnwindSafe;

use bytemuck::Pod;
use uvm::{AtomicElement, Result, fail};

use crate::blocks::Blocks;
use crate::racy;

/// An element of the symmetric heap, which any PE may change at any time.
///
/// If `T` has 1, 2, 4 or 8 bytes, each load and store is one atomic access. With any other size, or
/// during a put that is not [atomic](crate::Context::put), a load that races may see a mixture of
/// old and new bytes.
#[repr(transparent)]
pub struct Slot<T>(UnsafeCell<T>);

// SAFETY: every access is atomic, as a whole or byte by byte, and slots exist only for types of
// which any bytes are a value.
unsafe impl<T: Send> Sync for Slot<T> {}

impl<T> RefUnwindSafe for Slot<T> {}

impl<T: Pod> Slot<T> {
    /// Its value, with acquire ordering.
    pub fn load(&self) -> T {
        // SAFETY: the cell is readable.
        unsafe { racy::load(self.0.get()) }
    }

    /// Sets its value, with release ordering.
    pub fn store(&self, value: T) {
        // SAFETY: the cell is writable.
        unsafe { racy::store(self.0.get(), value) };
    }

    /// The same element as an atomic, for updates that race.
    pub fn atomic(&self) -> &T::Atomic
    where
        T: AtomicElement,
    {
        // SAFETY: the atomic has the integer's size and alignment, and every access is atomic.
        unsafe { &*self.0.get().cast() }
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for Slot<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.load().fmt(f)
    }
}

/// Elements that a call reads. Pass `&buffer` or `&buffer[start..end]`, of any kind of memory.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a, T> {
    start: *const T,
    len: usize,
    _borrow: PhantomData<&'a [T]>,
}

/// Elements that a call writes. Pass `&mut buffer` or `&mut buffer[start..end]`, or for symmetric
/// memory the same without `mut`.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a, T> {
    start: *mut T,
    len: usize,
    _borrow: PhantomData<&'a [Slot<T>]>,
}

impl<'a, T: Pod> Source<'a, T> {
    /// The `len` elements at `start`.
    ///
    /// # Safety
    ///
    /// They are initialised and stay readable for `'a`, and no `&mut` refers to them meanwhile.
    pub unsafe fn from_raw_parts(start: *const T, len: usize) -> Self {
        Self { start, len, _borrow: PhantomData }
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// Fails unless the other buffer of a copy, of `len` elements, is as long.
    pub(crate) fn check_len(self, len: usize) -> Result<()> {
        if self.len != len {
            fail!(InvalidValue, "one buffer has {} elements, and the other {len}", self.len);
        }
        Ok(())
    }

    pub(crate) fn addresses(self) -> Range<usize> {
        let start = self.start.expose_provenance();
        start..start + self.len * size_of::<T>()
    }

    pub(crate) fn bytes(self) -> Source<'a, u8> {
        Source { start: self.start.cast(), len: self.len * size_of::<T>(), _borrow: PhantomData }
    }

    /// Up to `len` elements, from `offset` on.
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        let len = len.min(self.len.saturating_sub(offset));
        Self { start: self.start.wrapping_add(offset), len, ..self }
    }
}

impl<'a, T: Pod> Target<'a, T> {
    /// The `len` elements at `start`.
    ///
    /// # Safety
    ///
    /// They are initialised and stay writable for `'a`, and meanwhile no reference, shared or
    /// `&mut`, refers to them, unless as [`Slot`]s or atomics.
    pub unsafe fn from_raw_parts(start: *mut T, len: usize) -> Self {
        Self { start, len, _borrow: PhantomData }
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    pub(crate) fn source(self) -> Source<'a, T> {
        Source { start: self.start, len: self.len, _borrow: PhantomData }
    }

    pub(crate) fn blocks(self) -> Blocks {
        Blocks::of(self.source())
    }

    pub(crate) fn bytes(self) -> Target<'a, u8> {
        Target { start: self.start.cast(), len: self.len * size_of::<T>(), _borrow: PhantomData }
    }

    /// Up to `len` elements, from `offset` on.
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        let len = self.source().part(offset, len).len;
        Self { start: self.start.wrapping_add(offset), len, ..self }
    }
}

impl Target<'_, u8> {
    /// Overwrites the start of this with `source`, which may overlap it.
    pub(crate) fn fill(self, source: Source<'_, u8>) {
        assert!(source.len <= self.len);
        // SAFETY: both are valid for that many bytes.
        unsafe { racy::copy(self.start, source.start, source.len) };
    }
}

macro_rules! plain_buffers {
    ($($buffer:ty $(, $length:ident)?;)*) => {$(
        impl<'a, T: Pod + Send + Sync $(, const $length: usize)?> From<&'a $buffer>
            for Source<'a, T>
        {
            fn from(buffer: &'a $buffer) -> Self {
                Self { start: buffer.as_ptr(), len: buffer.len(), _borrow: PhantomData }
            }
        }

        impl<'a, T: Pod + Send + Sync $(, const $length: usize)?> From<&'a mut $buffer>
            for Target<'a, T>
        {
            fn from(buffer: &'a mut $buffer) -> Self {
                Self { len: buffer.len(), start: buffer.as_mut_ptr(), _borrow: PhantomData }
            }
        }
    )*};
}

plain_buffers!([T]; [T; N], N; Vec<T>;);

impl<'a, T: Pod> From<&'a [Slot<T>]> for Target<'a, T> {
    fn from(slots: &'a [Slot<T>]) -> Self {
        let start = slots.as_ptr().cast::<T>().cast_mut();
        Self { start, len: slots.len(), _borrow: PhantomData }
    }
}

impl<'a, T: Pod> From<&'a [Slot<T>]> for Source<'a, T> {
    fn from(slots: &'a [Slot<T>]) -> Self {
        Target::from(slots).source()
    }
}
