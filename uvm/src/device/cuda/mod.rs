//! An NVIDIA GPU: its [memory], its [copy engines](copies), and the host memory [pinned](pins) for it.

#![allow(unsafe_code)]

pub(crate) mod blocks;
mod copies;
pub(crate) mod driver;
mod memory;
mod pins;
mod registrations;
pub mod sys;

use std::sync::Arc;

use self::copies::CopyEngines;
use self::driver::Context;
use self::memory::Memory;
use self::pins::Pins;
use self::sys::CUdevice_attribute as Attribute;
use super::frames::Pinner;
use super::{Place, capacity_in_chunks};
use crate::{Bytes, CHUNK_SIZE, CudaDevice, DeviceInfo, DeviceKind, GIB, Result, fail, machine};

/// Mapping costs little more for this many chunks than for one.
const MAX_EXTENT: usize = 16;
/// A pool has this many extents at least, so that rounding to them wastes little of it.
const MIN_EXTENTS: usize = 32;

/// Opens a GPU, and returns what the host's pool needs to pin its frames for it as well.
pub(crate) fn open(config: &CudaDevice) -> Result<(DeviceInfo, Place, Arc<dyn Pinner>)> {
    let context = Context::get(config.ordinal)?;
    let name = context.name()?;
    if context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED) == 0 {
        fail!(Unavailable, "{name} lacks CUDA's virtual memory calls");
    }
    if context.architecture() < 60 {
        fail!(Unavailable, "{name} is too old: uvm needs compute capability 6.0 (Pascal) or later");
    }
    let (free, total) = context.memory()?;
    // Libraries and kernels need memory of their own.
    let bytes = config.capacity.unwrap_or(free - (free / 10).max(GIB).min(free / 2));
    if bytes > total {
        fail!(
            OutOfDeviceMemory,
            "a capacity of {} is more than {name} has, {}",
            Bytes(bytes),
            Bytes(total)
        );
    }
    let capacity = capacity_in_chunks(bytes)?;
    let pins =
        Pins::new(context, config.pinned_limit.unwrap_or_else(|| machine::available_memory() / 2))?;
    let (pins, link) = (Arc::new(pins), Arc::new(CopyEngines::new(context)?));
    let extent = if config.check { 1 } else { extent_size(capacity) };
    let info = DeviceInfo {
        kind: DeviceKind::Cuda,
        name,
        capacity: capacity * CHUNK_SIZE,
        extent: extent * CHUNK_SIZE,
        workers: context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
        cache_line: 128,
        host_atomics: context
            .attribute(Attribute::CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED)
            != 0,
        context: Some(context),
    };
    let memory = Arc::new(Memory::new(context, config.check, Arc::clone(&pins)));
    Ok((info, Place { pool: memory.clone(), link, table: Some(memory) }, pins))
}

/// The chunks in a full extent of a pool that holds `capacity`.
fn extent_size(capacity: usize) -> usize {
    1 << (capacity / MIN_EXTENTS).clamp(1, MAX_EXTENT).ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extents_are_a_small_share_of_the_pool() {
        assert_eq!([1, 63, 64, 200, 511, 512, 40_000].map(extent_size), [1, 1, 2, 4, 8, 16, 16]);
    }
}
