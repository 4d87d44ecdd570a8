//! Allocating, mapping and registering memory, and asking about pointers.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use cudarc::driver::sys::{CUmemorytype, CUpointer_attribute as Attribute};

use super::device::check_device;
use super::{Out, range};
use crate::driver::{self, CONTEXT, Handles};
use crate::os::{self, Area, PAGE};
use crate::pages::Pin;
use crate::table::{self, Access, Backing, Block, Mapping};
use crate::{GRANULE, Result, Status, require};

static BLOCKS: Handles<Arc<Block>> = Handles::new();

/// `CUmemLocation`.
#[repr(C)]
struct Location {
    kind: u32,
    id: c_int,
}

impl Location {
    /// `CU_MEM_LOCATION_TYPE_HOST_NUMA`.
    const HOST_NODE: u32 = 3;

    /// Fails unless it is the card.
    fn check(&self) -> Result {
        require(self.kind == 1).and_then(|()| check_device(self.id))
    }
}

/// The beginning of `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Rights {
    location: Location,
    flags: u32,
}

/// Waits for the GPU, and removes the mapping that begins at `start` if it `is_right_kind`.
fn free(call: &str, start: usize, is_right_kind: fn(&Backing) -> bool, unknown: Status) -> Result {
    let check = |table: &table::Table| {
        let mapping = table.find(start).ok_or(unknown)?;
        require(mapping.range.start == start && is_right_kind(&mapping.backing))
    };
    check(&table::lock())?;
    driver::when_idle(|| {
        let mut table = table::lock();
        check(&table).map(|()| _ = table.remove(start, call))
    })
}

/// Stores an attribute of the pointer `address` in `value`. Unknown pointers have zeros.
///
/// # Safety
///
/// `value` points to the attribute's type.
unsafe fn describe(
    attribute: u32,
    address: usize,
    of: Option<&Mapping>,
    value: *mut c_void,
) -> Result {
    let is = |wanted: Attribute| attribute == wanted as u32;
    let is_host = of.is_some_and(|mapping| mapping.backing.is_host());
    let (word, size) = match of.map_or(0..0, |mapping| mapping.range.clone()) {
        _ if is(Attribute::CU_POINTER_ATTRIBUTE_CONTEXT) => (CONTEXT, 8),
        _ if is(Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE) && is_host => {
            (CUmemorytype::CU_MEMORYTYPE_HOST as usize, 4)
        }
        _ if is(Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE) => {
            (CUmemorytype::CU_MEMORYTYPE_DEVICE as usize, 4)
        }
        _ if is(Attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER) => (address, 8),
        _ if is(Attribute::CU_POINTER_ATTRIBUTE_HOST_POINTER) => {
            (if is_host { address } else { 0 }, 8)
        }
        _ if is(Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED) => (0, 4),
        _ if is(Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) => (0, 4),
        range if is(Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) => (range.start, 8),
        range if is(Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE) => (range.len(), 8),
        _ => return Err(Status::CUDA_ERROR_NOT_SUPPORTED),
    };
    let bytes = if of.is_some() { word } else { 0 }.to_le_bytes();
    // SAFETY: passed on to the caller.
    unsafe { value.cast::<u8>().copy_from(bytes.as_ptr(), size) };
    Ok(())
}

entry_points! { Context:
    fn cuMemAddressReserve(start: Out<usize>, bytes: usize, alignment: usize, hint: usize, flags: u64) {
        require(flags == 0 && (bytes | hint).is_multiple_of(GRANULE))?;
        require(alignment == 0 || alignment.is_power_of_two())?;
        start.set(table::lock().reserve(range(hint, bytes)?, alignment.max(GRANULE))?)
    }

    fn cuMemAddressFree(start: usize, bytes: usize) {
        table::lock().free_reservation(range(start, bytes)?)
    }

    fn cuMemGetAllocationGranularity(bytes: Out<usize>, properties: &Properties, _option: u32) {
        properties.location.check().and_then(|()| bytes.set(GRANULE))
    }

    fn cuMemCreate(handle: Out<usize>, bytes: usize, properties: &Properties, flags: u64) {
        let on_card = properties.location.kind != Location::HOST_NODE;
        if on_card { properties.location.check() } else { require(properties.location.id == 0) }?;
        require(properties.kind == 1 && flags == 0 && bytes > 0 && bytes.is_multiple_of(GRANULE))?;
        handle.set(BLOCKS.add(Block::new(bytes, on_card)?))
    }

    fn cuMemRelease(handle: usize) {
        require(BLOCKS.remove(handle).is_ok())
    }

    fn cuMemMap(start: usize, bytes: usize, offset: usize, handle: usize, flags: u64) {
        let block = BLOCKS.get(handle).or(Err(Status::CUDA_ERROR_INVALID_VALUE))?;
        require(flags == 0)?;
        if offset != 0 || bytes != block.bytes {
            return Err(Status::CUDA_ERROR_NOT_SUPPORTED);
        }
        table::lock().map(range(start, bytes)?, block)
    }

    fn cuMemUnmap(start: usize, bytes: usize) {
        table::lock().unmap(range(start, bytes)?)
    }

    fn cuMemSetAccess(start: usize, bytes: usize, rights: &Rights, count: usize) {
        require(count == 1).and_then(|()| rights.location.check())?;
        let access = match rights.flags {
            0 => Access::None,
            1 => Access::Read,
            3 => Access::Write,
            _ => return Err(Status::CUDA_ERROR_INVALID_VALUE),
        };
        table::lock().set_access(range(start, bytes)?, access)
    }

    fn cuMemAlloc_v2(start: Out<usize>, bytes: usize) {
        require(bytes > 0)?;
        let block = Block::new(bytes, true)?;
        // The spare page keeps allocations apart, so that an overrun is caught.
        let addresses = Area::placeholder(bytes + PAGE, PAGE).ok_or(Status::CUDA_ERROR_OUT_OF_MEMORY)?;
        let (at, backing) = (addresses.start, Backing::Allocated { block, _addresses: addresses });
        table::lock().insert(at..at + bytes, Arc::new(backing), Access::Write);
        start.set(at)
    }

    fn cuMemFree_v2(start: usize) {
        let is_allocated = |backing: &_| matches!(backing, Backing::Allocated { .. });
        match start {
            0 => Ok(()),
            _ => free("cuMemFree", start, is_allocated, Status::CUDA_ERROR_INVALID_VALUE),
        }
    }

    fn cuMemHostAlloc(start: Out<usize>, bytes: usize, _flags: u32) {
        require(bytes > 0)?;
        let memory = Area::memory(bytes).ok_or(Status::CUDA_ERROR_OUT_OF_MEMORY)?;
        let range = range(memory.start, bytes)?;
        let backing = Backing::HostAllocated { pin: Pin::new(range.clone()), _memory: memory };
        table::lock().insert(range.clone(), Arc::new(backing), Access::Write);
        start.set(range.start)
    }

    fn cuMemFreeHost(start: usize) {
        let is_allocated = |backing: &_| matches!(backing, Backing::HostAllocated { .. });
        match start {
            0 => Ok(()),
            _ => free("cuMemFreeHost", start, is_allocated, Status::CUDA_ERROR_INVALID_VALUE),
        }
    }

    fn cuMemHostRegister_v2(start: usize, bytes: usize, flags: u32) {
        // Only the flags `PORTABLE` and `DEVICEMAP` are simulated.
        require(flags & !3 == 0)?;
        let range = range(start, bytes)?;
        let check_vacant = |table: &table::Table| match table.overlapping(&range).next() {
            None => Ok(()),
            Some(mapping) if matches!(*mapping.backing, Backing::Registered(_)) => {
                Err(Status::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
            }
            Some(_) => Err(Status::CUDA_ERROR_INVALID_VALUE),
        };
        // A fault on these pages is served while the driver is locked.
        driver::locked(|| {
            check_vacant(&table::lock())?;
            require(os::populate(&range))?;
            let mut table = table::lock();
            check_vacant(&table)?;
            table.insert(range.clone(), Arc::new(Backing::Registered(Pin::new(range.clone()))), Access::Write);
            Ok(())
        })
    }

    fn cuMemHostUnregister(start: usize) {
        let is_registered = |backing: &_| matches!(backing, Backing::Registered(_));
        free("cuMemHostUnregister", start, is_registered, Status::CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED)
    }

    fn cuMemHostGetDevicePointer_v2(on_gpu: Out<usize>, address: usize, flags: u32) {
        require(flags == 0 && table::lock().find(address).is_some_and(|m| m.backing.is_host()))?;
        on_gpu.set(address)
    }

    fn cuPointerGetAttribute(value: *mut c_void, attribute: u32, address: usize) {
        let table = table::lock();
        let mapping = table.find(address).ok_or(Status::CUDA_ERROR_INVALID_VALUE)?;
        let wants_host = attribute == Attribute::CU_POINTER_ATTRIBUTE_HOST_POINTER as u32;
        require(mapping.backing.is_host() || !wants_host)?;
        // SAFETY: the caller passes a place of the attribute's type.
        unsafe { describe(attribute, address, Some(mapping), value) }
    }
}

entry_points! { Driver:
    fn cuPointerGetAttributes(count: u32, attributes: *const u32, values: *const *mut c_void, address: usize) {
        let table = table::lock();
        let mapping = table.find(address).map(Arc::as_ref);
        // SAFETY: the caller passes `count` attributes, each with a place of its type.
        (0..count as usize).try_for_each(|i| unsafe {
            describe(*attributes.add(i), address, mapping, *values.add(i))
        })
    }
}
