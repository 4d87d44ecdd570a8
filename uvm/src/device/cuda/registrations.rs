//! The host memory that is registered with the driver, which allows each byte only once.
//!
//! The same memory may be offered again: to another runtime, on any GPU, or after the program has
//! pinned it by itself. The later offers then share the first registration.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;

use parking_lot::Mutex;

use super::driver::{Context, Pause, check};
use super::sys::{self as cu, CUpointer_attribute as Attribute, CUresult};
use crate::{Result, fail};

/// By first address.
static REGISTERED: Mutex<BTreeMap<usize, Registration>> = Mutex::new(BTreeMap::new());

#[derive(Debug)]
struct Registration {
    end: usize,
    users: usize,
    context: &'static Context,
}

impl Context {
    /// Pins host memory and maps it for every GPU, until as many calls of [`unpin`](Self::unpin).
    pub(super) fn pin(&'static self, addresses: Range<usize>) -> Result<()> {
        let mut registered = REGISTERED.lock();
        let earlier = registered.range_mut(..=addresses.start).next_back();
        if let Some((_, earlier)) = earlier.filter(|(_, earlier)| addresses.end <= earlier.end) {
            earlier.users += 1;
            return Ok(());
        }
        let flags = cu::CU_MEMHOSTREGISTER_PORTABLE | cu::CU_MEMHOSTREGISTER_DEVICEMAP;
        let start = ptr::with_exposed_provenance_mut(addresses.start);
        // SAFETY: registering changes no contents, and the driver checks the addresses.
        match self.status(|| unsafe { cu::cuMemHostRegister_v2(start, addresses.len(), flags) }) {
            CUresult::CUDA_SUCCESS => {
                let registration = Registration { end: addresses.end, users: 1, context: self };
                registered.insert(addresses.start, registration);
                Ok(())
            }
            _ if !crate::is_in_space(addresses.start) && self.is_pinned(&addresses) => Ok(()),
            CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED => fail!(
                InvalidHostPointer,
                "a part of the {} bytes at {:#x} is pinned already: pin all of them, or none",
                addresses.len(),
                addresses.start
            ),
            status => check(status, "pinning host memory"),
        }
    }

    /// Undoes [`pin`](Self::pin). What the program has pinned by itself stays so.
    pub(super) fn unpin(&self, addresses: Range<usize>, _: &Pause<'_>) {
        let mut registered = REGISTERED.lock();
        let found = registered.range_mut(..=addresses.start).next_back();
        let Some((&start, found)) = found.filter(|(_, found)| addresses.end <= found.end) else {
            return;
        };
        found.users -= 1;
        if let Registration { users: 0, context, .. } = *found {
            registered.remove(&start);
            // The list stays locked, or a new pin would take this for the program's own.
            // SAFETY: `pin` registered it. This fails only once the context is dead, with its pins.
            _ = context.status(|| unsafe {
                cu::cuMemHostUnregister(ptr::with_exposed_provenance_mut(start))
            });
        }
    }

    /// Whether one call has pinned all of `addresses`.
    fn is_pinned(&self, addresses: &Range<usize>) -> bool {
        let (mut kind, mut start, mut size) = (0u32, 0usize, 0usize);
        let mut attributes = [
            Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let mut places = [(&raw mut kind).cast(), (&raw mut start).cast(), (&raw mut size).cast()];
        // SAFETY: each place has its attribute's type.
        _ = self.status(|| unsafe {
            cu::cuPointerGetAttributes(
                3,
                attributes.as_mut_ptr(),
                places.as_mut_ptr(),
                addresses.start as _,
            )
        });
        kind == cu::CUmemorytype::CU_MEMORYTYPE_HOST as u32 && addresses.end <= start + size
    }
}
