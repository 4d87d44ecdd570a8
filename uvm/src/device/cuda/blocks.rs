//! The GPU's virtual memory calls: reserving addresses, and mapping blocks of its memory at them.

use std::mem;

use super::driver::{Context, driver_version};
use super::sys as cu;
use crate::space::ADDRESS_LIMIT;
use crate::{Access, Bytes, CHUNK_SIZE, Chunk, Result, Span, fail};

fn address(span: Span) -> cu::CUdeviceptr {
    span.start().address() as cu::CUdeviceptr
}

/// `CUmemLocation` is a type and an id, under field names that differ between CUDA versions.
fn location(kind: cu::CUmemLocationType, id: usize) -> cu::CUmemLocation {
    let words = [kind as u32, id as u32];
    // SAFETY: the first word is a valid type, and the second may be anything.
    unsafe { mem::transmute::<[u32; 2], cu::CUmemLocation>(words) }
}

fn card(context: &Context) -> cu::CUmemLocation {
    location(cu::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, context.ordinal())
}

/// Addresses that are reserved on the GPU, until this is dropped.
#[derive(Debug)]
pub(crate) struct Addresses {
    context: &'static Context,
    span: Span,
}

impl Addresses {
    /// Reserves `chunks` chunks wherever the driver likes.
    pub(crate) fn anywhere(context: &'static Context, chunks: usize) -> Result<Self> {
        Self::near(context, 0, chunks)
    }

    /// Reserves `span`, where the CPU has nothing mapped.
    pub(crate) fn at(context: &'static Context, span: Span) -> Result<Self> {
        let attempt = || Self::near(context, address(span), span.len());
        if let Some(addresses) = Some(attempt()?).filter(|offer| offer.span == span) {
            return Ok(addresses);
        }
        // The driver read the process's mappings when it started, perhaps with the whole space
        // among them, and reads them again only when it finds no room.
        _ = Self::anywhere(context, ADDRESS_LIMIT / CHUNK_SIZE);
        let offer = attempt()?;
        if offer.span != span {
            fail!(
                Unavailable,
                "managed memory needs the same addresses on the GPU, and its driver (CUDA {}.{}) \
                 was asked twice for {} at {:#x}, and offered {:#x} instead. Try another UVM_BASE, \
                 or driver 580, which is known to grant them",
                driver_version() / 1000,
                driver_version() % 1000 / 10,
                Bytes(span.bytes()),
                address(span),
                address(offer.span)
            );
        }
        Ok(offer)
    }

    fn near(context: &'static Context, hint: cu::CUdeviceptr, chunks: usize) -> Result<Self> {
        let mut got = 0;
        // SAFETY: the driver takes only addresses that are unused.
        let reserve =
            || unsafe { cu::cuMemAddressReserve(&mut got, chunks * CHUNK_SIZE, 0, hint, 0) };
        context.call("reserving addresses on the GPU", reserve)?;
        Ok(Self { context, span: Span::new(Chunk::containing(got as usize), chunks) })
    }

    pub(crate) fn span(&self) -> Span {
        self.span
    }
}

impl Drop for Addresses {
    fn drop(&mut self) {
        // SAFETY: the addresses are ours, and their blocks have been unmapped.
        _ = self
            .context
            .status(|| unsafe { cu::cuMemAddressFree(address(self.span), self.span.bytes()) });
    }
}

/// Memory that only the GPU's page table can map, and only whole.
#[derive(Debug)]
pub(crate) struct Block {
    context: &'static Context,
    handle: cu::CUmemGenericAllocationHandle,
    chunks: usize,
}

impl Block {
    /// A block on the card.
    pub(crate) fn new(context: &'static Context, chunks: usize) -> Result<Self> {
        Self::at(context, card(context), chunks, "taking memory on the GPU")
    }

    /// A block of pinned memory on the host, in the NUMA node that is nearest to the card.
    pub(crate) fn on_host(context: &'static Context, chunks: usize) -> Result<Self> {
        let node = context.attribute(cu::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID);
        let node = location(cu::CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA, node);
        Self::at(context, node, chunks, "taking host memory for the GPU with cuMemCreate")
    }

    fn at(
        context: &'static Context,
        location: cu::CUmemLocation,
        chunks: usize,
        doing: &str,
    ) -> Result<Self> {
        // SAFETY: zero is a valid value of every field.
        let mut properties: cu::CUmemAllocationProp = unsafe { mem::zeroed() };
        properties.type_ = cu::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = location;
        let mut handle = 0;
        // SAFETY: the call only writes `handle`.
        let create =
            || unsafe { cu::cuMemCreate(&mut handle, chunks * CHUNK_SIZE, &properties, 0) };
        context.call(doing, create)?;
        Ok(Self { context, handle, chunks })
    }

    pub(crate) fn chunks(&self) -> usize {
        self.chunks
    }

    /// Maps the block at `start`, which is reserved and has nothing mapped.
    pub(crate) fn map(&self, start: Chunk, access: Access) -> Result<View> {
        let (context, span) = (self.context, Span::new(start, self.chunks));
        // SAFETY: the driver refuses addresses that are not reserved, or are mapped already.
        context.call("mapping GPU memory", || unsafe {
            cu::cuMemMap(address(span), span.bytes(), 0, self.handle, 0)
        })?;
        let mut view = View { context, span, access: None };
        view.allow(access).map(|()| view)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the handle is ours. The driver keeps the memory until it is also unmapped.
        _ = self.context.status(|| unsafe { cu::cuMemRelease(self.handle) });
    }
}

/// A block at an address on the GPU, until this is dropped. The CPU's mapping there is unaffected.
#[derive(Debug)]
pub(crate) struct View {
    context: &'static Context,
    span: Span,
    access: Option<Access>,
}

impl View {
    pub(crate) fn is_writable(&self) -> bool {
        self.access == Some(Access::Write)
    }

    pub(crate) fn allow(&mut self, access: Access) -> Result<()> {
        let flags = match access {
            Access::Read => cu::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ,
            Access::Write => cu::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let rights = cu::CUmemAccessDesc { location: card(self.context), flags };
        // SAFETY: the span is this view's own mapping.
        let set =
            || unsafe { cu::cuMemSetAccess(address(self.span), self.span.bytes(), &rights, 1) };
        self.context.call("opening GPU memory", set)?;
        self.access = Some(access);
        Ok(())
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the span is this view's own mapping, and the engine has no frame in it.
        _ = self
            .context
            .status(|| unsafe { cu::cuMemUnmap(address(self.span), self.span.bytes()) });
    }
}
