//! Typed managed memory.

use std::fmt;
use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut, Range, RangeBounds};
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;

use bytemuck::Pod;
use uvm::{Piece, ThreadId};

use super::{Element, Held, Hold, hold_in_pieces, indices, size_of_elements};
use crate::registry::OwnedAllocation;
use crate::{Error, Region, Result, Runtime, worker};

/// A slice in managed memory. Its chunks migrate to whichever side touches them.
///
/// It takes whole chunks, so keep small values in an [`Arena`](crate::Arena). To give it to a
/// system call, [hold](Self::hold) it first.
pub struct Managed<T> {
    /// None if there are no bytes.
    owned: Option<OwnedAllocation>,
    start: NonNull<T>,
    len: usize,
}

// SAFETY: it owns its elements, as a `Box<[T]>` does.
unsafe impl<T: Send> Send for Managed<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Managed<T> {}

impl Runtime {
    /// Allocates `len` elements that are all zero. No memory is used until they are touched.
    ///
    /// # Errors
    ///
    /// Fails if there are not enough free addresses.
    #[track_caller]
    pub fn zeroed<T: Element>(&self, len: usize) -> Result<Managed<T>> {
        let owned = match size_of_elements::<T>(len)? {
            0 => None,
            bytes => Some(OwnedAllocation::new(self, self.shared.engine.allocate(bytes)?)?),
        };
        let start = owned.as_ref().and_then(|owned| NonNull::new(owned.pointer().cast()));
        Ok(Managed { owned, start: start.unwrap_or(NonNull::dangling()), len })
    }

    /// Allocates `len` elements on the host, and sets each to `value(index)`.
    ///
    /// # Errors
    ///
    /// Fails if there are not enough free addresses, or the host has too little memory.
    #[track_caller]
    pub fn alloc_with<T: Element>(
        &self,
        len: usize,
        mut value: impl FnMut(usize) -> T,
    ) -> Result<Managed<T>> {
        let mut buffer = self.zeroed(len)?;
        // Populating it in one job is faster than by faults, and running out is then an error.
        if !worker::is_running_here() {
            drop(buffer.hold(..)?);
        }
        for (index, element) in buffer.iter_mut().enumerate() {
            // SAFETY: a reference is valid for writing. The zeros there are not to be dropped.
            unsafe { std::ptr::write(element, value(index)) };
        }
        Ok(buffer)
    }

    /// Allocates a copy of `values` on the host.
    ///
    /// # Errors
    ///
    /// As [`alloc_with`](Self::alloc_with).
    #[track_caller]
    pub fn alloc_from<T: Element + Copy>(&self, values: &[T]) -> Result<Managed<T>> {
        self.alloc_with(values.len(), |index| values[index])
    }
}

impl<T: Element> Managed<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of the first element, which is the same on the host and on every device.
    pub fn as_ptr(&self) -> *const T {
        self.start.as_ptr()
    }

    /// The same, for writing.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.start.as_ptr()
    }

    /// Keeps the elements `range` on the host, so that system calls can read them.
    ///
    /// ```
    /// # let rt = uvm_runtime::Runtime::builder().thread_device(2 << 20).build()?;
    /// # let file = tempfile::NamedTempFile::new()?;
    /// let mut text = rt.alloc_from(b"hello world")?;
    /// std::fs::write(file.path(), text.hold(6..)?)?;
    /// text.read_at(..5, file.as_file(), 0)?; // holds by itself
    /// assert_eq!(&text[..], b"world world");
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if `range` is out of bounds, and as [`Runtime::hold`] does.
    #[track_caller]
    pub fn hold(&self, range: impl RangeBounds<usize>) -> Result<Held<&[T]>> {
        let range = indices(range, self.len)?;
        Ok(Held::new(Hold::new(self.piece(range.clone()).as_ref())?, &self[range]))
    }

    /// Keeps the elements `range` on the host, so that system calls can read and write them.
    ///
    /// # Errors
    ///
    /// As [`hold`](Self::hold).
    #[track_caller]
    pub fn hold_mut(&mut self, range: impl RangeBounds<usize>) -> Result<Held<&mut [T]>> {
        let range = indices(range, self.len)?;
        Ok(Held::new(Hold::new(self.piece(range.clone()).as_ref())?, &mut self[range]))
    }

    /// Frees, without copying them anywhere, the chunks that hold only elements of `range`. They
    /// read as zero afterwards. A range that reaches the buffer's end includes its last chunk.
    ///
    /// ```
    /// # use uvm_runtime::{MIB, Runtime};
    /// # let rt = Runtime::builder().thread_device(2 * MIB).build()?;
    /// let mut scratch = rt.alloc_with(5 * MIB, |_| 1u8)?;
    /// scratch.discard(MIB..)?;
    /// assert_eq!([scratch[MIB], scratch[2 * MIB], scratch[4 * MIB]], [1, 0, 0]);
    /// # Ok::<(), uvm_runtime::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if `range` is out of bounds, inside a kernel, and if one of the chunks is held.
    pub fn discard(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        worker::refuse_inside("discard")?;
        let range = indices(range, self.len)?;
        let Some(owned) = self.owned.as_ref().filter(|_| !range.is_empty()) else { return Ok(()) };
        let mut addresses = self.addresses(range.clone());
        if range.end == self.len {
            addresses.end = owned.allocation.addresses().end;
        }
        // SAFETY: the buffer is borrowed mutably, and all zeros is a `T`.
        let discard = |piece: Piece| unsafe { piece.discard(ThreadId::current()) };
        owned.allocation.piece(addresses).map_or(Ok(()), discard)
    }

    /// # Panics
    ///
    /// Panics if `range` is out of bounds.
    pub(crate) fn piece(&self, range: impl RangeBounds<usize>) -> Option<Piece> {
        let range = indices(range, self.len).unwrap_or_else(|error| panic!("{error}"));
        self.owned.as_ref()?.allocation.piece(self.addresses(range))
    }

    fn addresses(&self, range: Range<usize>) -> Range<usize> {
        let address = |index| self.as_ptr().addr() + index * size_of::<T>();
        address(range.start)..address(range.end)
    }
}

impl<T: Element + Pod> Managed<T> {
    /// Fills the elements `range` from `file`, starting at its byte `offset`.
    ///
    /// # Errors
    ///
    /// Fails as [`hold`](Self::hold) does, if reading fails, and if the file ends too soon.
    #[track_caller]
    pub fn read_at(
        &mut self,
        range: impl RangeBounds<usize>,
        file: &File,
        offset: u64,
    ) -> Result<()> {
        let range = indices(range, self.len)?;
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self[range]);
        transfer("reading", Region::of(bytes), offset, |piece, at| {
            file.read_exact_at(&mut bytes[piece], at)
        })
    }

    /// Writes the elements `range` to `file`, starting at its byte `offset`.
    ///
    /// # Errors
    ///
    /// Fails as [`hold`](Self::hold) does, and if writing fails.
    #[track_caller]
    pub fn write_at(&self, range: impl RangeBounds<usize>, file: &File, offset: u64) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(&self[indices(range, self.len)?]);
        transfer("writing", Region::of(bytes), offset, |piece, at| {
            file.write_all_at(&bytes[piece], at)
        })
    }
}

/// Calls `io` with each held piece of `region` and its position in a file.
#[track_caller]
fn transfer(
    doing: &str,
    region: Region,
    offset: u64,
    mut io: impl FnMut(Range<usize>, u64) -> io::Result<()>,
) -> Result<()> {
    let mut outcome = Ok(());
    hold_in_pieces(region, |piece| {
        outcome = io(piece.clone(), offset.saturating_add(piece.start as u64));
        outcome.is_ok()
    })?;
    outcome.map_err(|error| {
        let bytes = region.bytes();
        Error::from_io(&error).context(format_args!("{doing} {bytes} bytes at offset {offset}"))
    })
}

impl<T: Element> Deref for Managed<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `owned` keeps `len` elements alive, which start as zeros. Migration never
        // changes what they hold.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T: Element> DerefMut for Managed<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<T: Element> From<&Managed<T>> for Region {
    fn from(buffer: &Managed<T>) -> Self {
        Self::spanning(buffer.addresses(0..buffer.len))
    }
}

/// Shows where the buffer is. Showing its elements would migrate them.
impl<T> fmt::Debug for Managed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Managed").field("start", &self.start).field("len", &self.len).finish()
    }
}
