//! Untyped buffers, created with OpenCL's flags and under its rules.

use std::ops::BitOr;
use std::sync::Arc;

use uvm::{Placement, fail};

use crate::registry::OwnedAllocation;
use crate::{Region, Result, Runtime};

/// How [`Runtime::create_buffer`] makes a buffer. The bits have OpenCL's values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BufferFlags(u64);

impl BufferFlags {
    /// Managed memory that reads as zero.
    pub const NONE: Self = Self(0);
    /// The buffer is the caller's own memory, uncopied. Such memory is always force-host.
    pub const USE_HOST_POINTER: Self = Self(1 << 3);
    /// The buffer starts as a copy of the caller's memory.
    pub const COPY_HOST_POINTER: Self = Self(1 << 5);
    /// The buffer stays on the host for life, and kernels reach it there.
    pub const FORCE_HOST: Self = Self(1 << 20);

    /// The flags with these bits. Unknown ones are refused by the call that they are given to.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The bits.
    pub const fn bits(self) -> u64 {
        self.0
    }

    /// Whether all of `other` are set.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for BufferFlags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Bytes of managed or force-host memory. The memory lasts until the buffer, its clones and its
/// sub-buffers are all gone.
#[derive(Clone, Debug)]
pub struct RawBuffer {
    owned: Arc<OwnedAllocation>,
    offset: usize,
    size: usize,
}

impl Runtime {
    /// Creates a buffer of `size` bytes.
    ///
    /// # Errors
    ///
    /// | Kind | When |
    /// |---|---|
    /// | `InvalidValue` | a flag is unknown, or both host-pointer flags are set |
    /// | `InvalidHostPointer` | `host` is null with a host-pointer flag, or not null without one; it is to be used, and is not aligned to the devices' largest cache line |
    /// | `InvalidBufferSize` | `size` is 0 or too large; `host` is to be used, and `size` is not a multiple of that cache line |
    ///
    /// # Safety
    ///
    /// With either host-pointer flag, `host` points to `size` readable bytes. With
    /// [`USE_HOST_POINTER`](BufferFlags::USE_HOST_POINTER) they are writable too, and stay so for
    /// as long as anything uses the buffer.
    #[track_caller]
    pub unsafe fn create_buffer(
        &self,
        flags: BufferFlags,
        size: usize,
        host: *mut u8,
    ) -> Result<RawBuffer> {
        let known = BufferFlags::USE_HOST_POINTER
            | BufferFlags::COPY_HOST_POINTER
            | BufferFlags::FORCE_HOST;
        let (uses, copies) = (
            flags.contains(BufferFlags::USE_HOST_POINTER),
            flags.contains(BufferFlags::COPY_HOST_POINTER),
        );
        if !known.contains(flags) {
            fail!(InvalidValue, "the buffer flags {:#x} are unknown", flags.0 & !known.0);
        }
        if uses && copies {
            fail!(InvalidValue, "use-host-pointer and copy-host-pointer cannot be combined");
        }
        if size == 0 {
            fail!(InvalidBufferSize, "a buffer cannot have size 0");
        }
        match (uses || copies, host.is_null()) {
            (true, true) => {
                fail!(InvalidHostPointer, "the flags need a host pointer, and it is null")
            }
            (false, false) => fail!(
                InvalidHostPointer,
                "a host pointer needs use-host-pointer or copy-host-pointer"
            ),
            _ => {}
        }

        if copies {
            let freed = |error| crate::ErrorKind::InvalidHostPointer.error(error);
            crate::runtime::check_not_freed(host.addr()).map_err(freed)?;
        }
        let engine = &self.shared.engine;
        let allocation = if uses {
            let addresses = self.check_host_memory(host.expose_provenance(), size)?;
            // SAFETY: passed on to the caller.
            unsafe { engine.borrow_host(addresses) }
        } else if flags.contains(BufferFlags::FORCE_HOST) {
            engine.allocate_host(size)
        } else {
            engine.allocate(size)
        };
        let buffer = RawBuffer {
            owned: Arc::new(OwnedAllocation::new(self, allocation?)?),
            offset: 0,
            size,
        };
        if copies {
            // SAFETY: the caller vouches for `host`, and the buffer is new and as large.
            unsafe { host.copy_to_nonoverlapping(buffer.as_ptr(), size) };
        }
        Ok(buffer)
    }

    fn check_host_memory(&self, start: usize, size: usize) -> Result<std::ops::Range<usize>> {
        let line = self.host_alignment();
        if !start.is_multiple_of(line) {
            fail!(
                InvalidHostPointer,
                "{start:#x} is not aligned to the devices' largest cache line, {line} bytes"
            );
        }
        if !size.is_multiple_of(line) {
            fail!(
                InvalidBufferSize,
                "size {size} is not a multiple of the devices' largest cache line, {line} bytes"
            );
        }
        match start.checked_add(size).filter(|&end| isize::try_from(end).is_ok()) {
            Some(end) => Ok(start..end),
            None => {
                fail!(InvalidBufferSize, "{size} bytes at {start:#x} run past the end of memory")
            }
        }
    }

    /// The largest cache line among the devices. The address and the size of memory that is
    /// [used as a buffer](Self::use_host_memory) must be multiples of it.
    pub fn host_alignment(&self) -> usize {
        self.devices().map(|device| device.cache_line()).max().unwrap_or(1)
    }
}

impl RawBuffer {
    /// The address of its first byte, which is the same on the host and on every device.
    pub fn as_ptr(&self) -> *mut u8 {
        self.owned.pointer().wrapping_add(self.offset)
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether it stays on the host.
    pub fn is_force_host(&self) -> bool {
        self.owned.allocation.placement() != Placement::Managed
    }

    /// The `size` bytes from `origin` on, sharing this buffer's memory and placement.
    ///
    /// # Errors
    ///
    /// `InvalidValue` if any flag is set or the region is out of bounds, and `InvalidBufferSize`
    /// if it is empty.
    pub fn sub_buffer(&self, flags: BufferFlags, origin: usize, size: usize) -> Result<Self> {
        if flags != BufferFlags::NONE {
            fail!(
                InvalidValue,
                "a sub-buffer has its parent's placement, so it cannot have the flags {:#x}",
                flags.0
            );
        }
        if origin.checked_add(size).is_none_or(|end| end > self.size) {
            fail!(
                InvalidValue,
                "{size} bytes from {origin} on are out of bounds for a buffer of {}",
                self.size
            );
        }
        if size == 0 {
            fail!(InvalidBufferSize, "a sub-buffer cannot have size 0");
        }
        Ok(Self { owned: Arc::clone(&self.owned), offset: self.offset + origin, size })
    }

    /// Drops the buffer. If it is the last to share its memory, this also waits for the queued work
    /// that uses it, except inside a kernel. Plain dropping does not wait for it.
    #[doc(hidden)]
    pub fn release(self) {
        if let Some(owned) = Arc::into_inner(self.owned) {
            owned.runtime.release_after_use(owned.allocation.addresses(), owned.allocation.clone());
        }
    }
}

impl From<&RawBuffer> for Region {
    fn from(buffer: &RawBuffer) -> Self {
        Self::new(buffer.as_ptr(), buffer.size)
    }
}
