//! Questions about pointers. The driver would describe an extent, or whichever side it is on now.

use std::ffi::c_void;
use std::ops::Range;

use uvm_runtime::internal::cuda::sys::CUpointer_attribute as Attribute;

use super::{Call, Outcome, Status, array, store};
use crate::server::Server;

/// `CU_MEMORYTYPE_DEVICE`, which CUDA gives for managed memory too.
const DEVICE_MEMORY: u32 = 2;

/// What is known about a pointer to memory that is served.
struct Pointer {
    server: &'static Server,
    address: usize,
    /// None if the memory has been freed.
    within: Option<(Range<usize>, u64)>,
    is_managed: bool,
}

impl Pointer {
    fn of(address: usize) -> Option<Self> {
        let server = Server::get()?;
        if let Some((range, allocation)) = server.allocation(address) {
            let within = Some((range, allocation.id));
            return Some(Self { server, address, within, is_managed: allocation.is_managed });
        }
        let mapping = server.plain.program_mapping(address).map(|it| (it.clone(), it.start as u64));
        server.owns(address).then_some(Self { server, address, within: mapping, is_managed: false })
    }

    /// Stores `attribute` in `place`. As in CUDA, a freed pointer has zeros.
    unsafe fn describe(&self, attribute: u32, place: *mut c_void) -> Outcome {
        use Attribute::*;
        let (range, id) = self.within.clone().unwrap_or_default();
        let (gpu, is_live) = (self.server.context, self.within.is_some());
        let words = [
            (CU_POINTER_ATTRIBUTE_CONTEXT, gpu.raw().addr()),
            (CU_POINTER_ATTRIBUTE_DEVICE_POINTER, self.address),
            (CU_POINTER_ATTRIBUTE_HOST_POINTER, if self.is_managed { self.address } else { 0 }),
            (CU_POINTER_ATTRIBUTE_BUFFER_ID, id as usize),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, range.start),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, range.len()),
            (CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, 0),
            (CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, 0),
            (CU_POINTER_ATTRIBUTE_MAPPING_SIZE, range.len()),
            (CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, range.start),
            (CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, id as usize),
        ];
        let numbers = [
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, DEVICE_MEMORY),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, self.is_managed.into()),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, gpu.ordinal() as u32),
            (CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, 3),
        ];
        // These are documented as booleans, and programs pass places as small as that.
        let switches = [
            (CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, false),
            (CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, false),
            (CU_POINTER_ATTRIBUTE_MAPPED, is_live),
            (CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE, false),
            (CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE, false),
        ];
        fn find<T: Copy + Default>(
            list: &[(Attribute, T)],
            wanted: u32,
            is_live: bool,
        ) -> Option<T> {
            let &(_, value) = list.iter().find(|(attribute, _)| *attribute as u32 == wanted)?;
            Some(if is_live { value } else { T::default() })
        }
        // SAFETY: the program passes a place of the attribute's type.
        let stored = unsafe {
            find(&words, attribute, is_live)
                .map(|word| store(place.cast(), word))
                .or_else(|| {
                    find(&numbers, attribute, is_live).map(|number| store(place.cast(), number))
                })
                .or_else(|| {
                    find(&switches, attribute, is_live).map(|switch| store(place.cast(), switch))
                })
        };
        stored.unwrap_or(Err(Status::INVALID_VALUE))
    }
}

pub(super) unsafe fn attribute(
    call: Call<'_>,
    place: *mut c_void,
    attribute: u32,
    address: usize,
) -> Outcome {
    let Some(pointer) = Pointer::of(address) else { return call.forward() };
    let wants_host = attribute == Attribute::CU_POINTER_ATTRIBUTE_HOST_POINTER as u32;
    if pointer.within.is_none() || wants_host && !pointer.is_managed {
        return Err(Status::INVALID_VALUE);
    }
    // SAFETY: passed on to the program.
    unsafe { pointer.describe(attribute, place) }
}

pub(super) unsafe fn attributes(
    call: Call<'_>,
    count: u32,
    attributes: *const u32,
    places: *const *mut c_void,
    address: usize,
) -> Outcome {
    let Some(pointer) = Pointer::of(address) else { return call.forward() };
    // SAFETY: the program passes `count` attributes, each with a place of its type.
    unsafe {
        let mut pairs =
            array(attributes, count as usize)?.iter().zip(array(places, count as usize)?);
        pairs.try_for_each(|(&attribute, &place)| pointer.describe(attribute, place))
    }
}

pub(super) unsafe fn range(
    call: Call<'_>,
    start: *mut usize,
    bytes: *mut usize,
    address: usize,
) -> Outcome {
    let Some(pointer) = Pointer::of(address) else { return call.forward() };
    let not_found = uvm_runtime::internal::cuda::sys::CUresult::CUDA_ERROR_NOT_FOUND;
    let (range, _) = pointer.within.ok_or(not_found)?;
    // SAFETY: the program passes places for them, either of which may be null.
    unsafe { _ = (store(start, range.start), store(bytes, range.len())) };
    Ok(())
}
