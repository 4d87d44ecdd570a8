//! Typed force-host memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, RangeBounds};

use super::{BufferFlags, Element, RawBuffer, indices, size_of_elements};
use crate::{Region, Result, Runtime};

/// A slice that stays on the host for life. Kernels reach it there.
///
/// Nothing ever moves it, and system calls on it always work. It suits flags, counters and data
/// that both sides use a little of. The lifetime is that of the memory it borrows, if any.
pub struct HostBuffer<'a, T> {
    raw: RawBuffer,
    elements: PhantomData<&'a mut [T]>,
}

impl Runtime {
    /// Allocates `len` force-host elements that are all zero.
    ///
    /// # Errors
    ///
    /// Fails if that makes no bytes, or there are not enough free addresses.
    #[track_caller]
    pub fn host_buffer<T: Element>(&self, len: usize) -> Result<HostBuffer<'static, T>> {
        let size = size_of_elements::<T>(len)?;
        // SAFETY: there is no host pointer.
        unsafe { self.create_buffer(BufferFlags::FORCE_HOST, size, std::ptr::null_mut()) }
            .map(HostBuffer::new)
    }

    /// Allocates a force-host copy of `values`.
    ///
    /// # Errors
    ///
    /// As [`host_buffer`](Self::host_buffer).
    #[track_caller]
    pub fn host_buffer_from<T: Element + Copy>(
        &self,
        values: &[T],
    ) -> Result<HostBuffer<'static, T>> {
        let mut buffer = self.host_buffer(values.len())?;
        buffer.copy_from_slice(values);
        Ok(buffer)
    }

    /// Makes `memory` itself a force-host buffer, without copying it.
    ///
    /// # Errors
    ///
    /// Fails unless its address and its size are multiples of [`host_alignment`](Self::host_alignment),
    /// and if it is empty or is part of another buffer.
    #[track_caller]
    pub fn use_host_memory<'a, T: Element>(
        &self,
        memory: &'a mut [T],
    ) -> Result<HostBuffer<'a, T>> {
        let flags = BufferFlags::FORCE_HOST | BufferFlags::USE_HOST_POINTER;
        // SAFETY: the result borrows `memory`, and safe code reaches it through nothing else.
        unsafe { self.create_buffer(flags, size_of_val(memory), memory.as_mut_ptr().cast()) }
            .map(HostBuffer::new)
    }
}

impl<T: Element> HostBuffer<'_, T> {
    fn new(raw: RawBuffer) -> Self {
        Self { raw, elements: PhantomData }
    }

    /// The elements `range` as a buffer of their own, in the same memory.
    ///
    /// # Errors
    ///
    /// Fails if `range` is out of bounds or empty.
    pub fn sub_buffer(&mut self, range: impl RangeBounds<usize>) -> Result<HostBuffer<'_, T>> {
        let (range, size) = (indices(range, self.len())?, size_of::<T>());
        self.raw
            .sub_buffer(BufferFlags::NONE, range.start * size, range.len() * size)
            .map(HostBuffer::new)
    }
}

impl<T: Element> Deref for HostBuffer<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `raw` is a whole number of valid elements, of a size above 0. Any buffer that
        // shares them is mutably borrowed by this one.
        unsafe {
            std::slice::from_raw_parts(self.raw.as_ptr().cast(), self.raw.size() / size_of::<T>())
        }
    }
}

impl<T: Element> DerefMut for HostBuffer<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed mutably.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.raw.as_ptr().cast(),
                self.raw.size() / size_of::<T>(),
            )
        }
    }
}

impl<T> From<&HostBuffer<'_, T>> for Region {
    fn from(buffer: &HostBuffer<'_, T>) -> Self {
        Self::from(&buffer.raw)
    }
}

impl<T> fmt::Debug for HostBuffer<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostBuffer")
            .field("start", &self.raw.as_ptr())
            .field("size", &self.raw.size())
            .finish()
    }
}
