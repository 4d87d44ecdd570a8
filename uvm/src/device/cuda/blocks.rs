//! The GPU's virtual memory calls: reserving addresses, and mapping blocks of its memory at them.

use std::mem;

use cudarc::driver::sys as cu;

use super::driver::Context;
use crate::space::ADDRESS_LIMIT;
use crate::{Access, CHUNK_SIZE, Chunk, Result, Span, fail};

fn address(span: Span) -> cu::CUdeviceptr {
    span.start().address() as cu::CUdeviceptr
}

/// `CUmemLocation` is a type and an id, under field names that differ between CUDA versions.
fn location(context: &Context) -> cu::CUmemLocation {
    let words =
        [cu::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32, context.ordinal() as u32];
    // SAFETY: the first word is a valid type, and the second may be anything.
    unsafe { mem::transmute::<[u32; 2], cu::CUmemLocation>(words) }
}

/// Addresses that are reserved on the GPU, until this is dropped.
#[derive(Debug)]
pub(super) struct Addresses {
    context: &'static Context,
    span: Span,
}

impl Addresses {
    /// Reserves `chunks` chunks wherever the driver likes.
    pub(super) fn anywhere(context: &'static Context, chunks: usize) -> Result<Self> {
        Self::near(context, 0, chunks)
    }

    /// Reserves `span`, where the CPU has nothing mapped.
    pub(super) fn at(context: &'static Context, span: Span) -> Result<Self> {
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
                "the GPU's driver will not reserve the addresses at {:#x}, and offers {:#x}: \
                 try another UVM_BASE",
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

    pub(super) fn span(&self) -> Span {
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

/// Memory on the GPU, which can be mapped only whole.
#[derive(Debug)]
pub(super) struct Block {
    context: &'static Context,
    handle: cu::CUmemGenericAllocationHandle,
    chunks: usize,
}

impl Block {
    pub(super) fn new(context: &'static Context, chunks: usize) -> Result<Self> {
        // SAFETY: zero is a valid value of every field.
        let mut properties: cu::CUmemAllocationProp = unsafe { mem::zeroed() };
        properties.type_ = cu::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = location(context);
        let mut handle = 0;
        // SAFETY: the call only writes `handle`.
        let create =
            || unsafe { cu::cuMemCreate(&mut handle, chunks * CHUNK_SIZE, &properties, 0) };
        context.call("taking memory on the GPU", create)?;
        Ok(Self { context, handle, chunks })
    }

    pub(super) fn chunks(&self) -> usize {
        self.chunks
    }

    /// Maps the block at `start`, which is reserved and has nothing mapped.
    pub(super) fn map(&self, start: Chunk, access: Access) -> Result<View> {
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
pub(super) struct View {
    context: &'static Context,
    span: Span,
    access: Option<Access>,
}

impl View {
    pub(super) fn is_writable(&self) -> bool {
        self.access == Some(Access::Write)
    }

    pub(super) fn allow(&mut self, access: Access) -> Result<()> {
        let flags = match access {
            Access::Read => cu::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ,
            Access::Write => cu::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let rights = cu::CUmemAccessDesc { location: location(self.context), flags };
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
