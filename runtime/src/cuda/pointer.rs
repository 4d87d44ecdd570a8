//! Asking the driver about memory that the program has allocated by itself.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use uvm::cuda::sys::{CUmemorytype, CUpointer_attribute as Attribute, CUresult};
use uvm::cuda::{Context, check, sys as cu};
use uvm::fail;

use crate::Result;

/// Who can reach a range of memory that never moves.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Reach {
    Cpu,
    Gpu(&'static Context),
    /// It is pinned on the host.
    Both(&'static Context),
}

impl Reach {
    /// Who can reach `addresses`, which are not empty and not managed.
    pub(crate) fn of(addresses: Range<usize>) -> Result<Self> {
        if !is_driver_loaded() {
            return Ok(Self::Cpu);
        }
        let (first, last) = (Facts::of(addresses.start)?, Facts::of(addresses.end - 1)?);
        if first.card() != last.card() {
            fail!(
                InvalidValue,
                "{} bytes at {:#x} lie only partly in a GPU's memory",
                addresses.len(),
                addresses.start
            );
        }
        if let Some(ordinal) = first.card() {
            return Context::get(ordinal).map(Self::Gpu);
        }
        // The GPU reaches only what one call has pinned, and not always at the host's address.
        if first.kind != CUmemorytype::CU_MEMORYTYPE_HOST as u32
            || addresses.end > first.start + first.size
        {
            return Ok(Self::Cpu);
        }
        let (context, mut seen) = (Context::get(first.ordinal as usize)?, 0);
        let start = std::ptr::with_exposed_provenance_mut(addresses.start);
        // SAFETY: the call only writes `seen`.
        _ = context.status(|| unsafe { cu::cuMemHostGetDevicePointer_v2(&mut seen, start, 0) });
        Ok(if seen as usize == addresses.start { Self::Both(context) } else { Self::Cpu })
    }

    pub(crate) fn gpu(self) -> Option<&'static Context> {
        if let Self::Gpu(context) | Self::Both(context) = self { Some(context) } else { None }
    }
}

/// What the driver knows about an address. `kind` is zero if it knows nothing.
#[derive(Default)]
struct Facts {
    kind: u32,
    ordinal: i32,
    start: usize,
    size: usize,
}

impl Facts {
    fn of(address: usize) -> Result<Self> {
        let mut facts = Self::default();
        let mut attributes = [
            Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let mut places = [
            (&raw mut facts.kind).cast(),
            (&raw mut facts.ordinal).cast(),
            (&raw mut facts.start).cast(),
            (&raw mut facts.size).cast(),
        ];
        // SAFETY: each place has its attribute's type. These attributes need no current context.
        let status = unsafe {
            cu::cuPointerGetAttributes(
                4,
                attributes.as_mut_ptr(),
                places.as_mut_ptr(),
                address as _,
            )
        };
        match status {
            // A driver that has not started has allocated nothing.
            CUresult::CUDA_ERROR_NOT_INITIALIZED
            | CUresult::CUDA_ERROR_NO_DEVICE
            | CUresult::CUDA_ERROR_STUB_LIBRARY => Ok(Self::default()),
            _ => check(status, "asking CUDA about a pointer").map(|()| facts),
        }
    }

    /// The number of the GPU whose memory it is.
    fn card(&self) -> Option<usize> {
        (self.kind == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32).then_some(self.ordinal as usize)
    }
}

/// Whether anything in the process has loaded the driver. Asking does not load it.
fn is_driver_loaded() -> bool {
    static LOADED: AtomicBool = AtomicBool::new(false);
    if !LOADED.load(Ordering::Relaxed) {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        // SAFETY: no library is loaded, so no code runs. The handle is kept, and so is the driver.
        let handle = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), flags) };
        LOADED.fetch_or(!handle.is_null(), Ordering::Relaxed);
    }
    LOADED.load(Ordering::Relaxed)
}
