//! Making a runtime, and asking about it and its devices.

use std::ffi::{c_char, c_int};

use uvm_runtime::internal::fail;
use uvm_runtime::{Device, DeviceKind, Mover, Result, Runtime};

use crate::argument::{Growing, Output, array};
use crate::handle::{Object, get, take};
use crate::setting::{Draft, UVM_MOVER_MOVE, UVM_MOVER_MREMAP, uvm_setting_t};
use crate::status::{call, uvm_status_t};

/// A set of devices with their pools, policies and counters. A process may have several.
pub type uvm_runtime_t = *mut Runtime;

impl Object for Runtime {
    const NAME: &str = "uvm_runtime_t";
}

/// The device is made of CPU threads.
pub const UVM_DEVICE_KIND_THREADS: u32 = 1;
/// The device is an NVIDIA GPU.
pub const UVM_DEVICE_KIND_CUDA: u32 = 2;

/// The device query (0x101D) for the size of its cache line.
pub const UVM_DEVICE_CACHE_LINE: u32 = 0x101D;
/// The device query (0x4190) for what kernels can do with force-host memory: UVM_HOST bits.
pub const UVM_DEVICE_HOST_MEMORY_CAPABILITIES: u32 = 0x4190;
/// The device query (0x41EE) for how kernels can end themselves: UVM_CAPABILITY bits.
pub const UVM_DEVICE_TERMINATION_CAPABILITIES: u32 = 0x41EE;

/// Kernels can read and write force-host memory.
pub const UVM_HOST_ACCESS: u64 = 1;
/// Kernels can use atomics on it.
pub const UVM_HOST_ATOMIC_ACCESS: u64 = 2;
/// The host can use it while kernels do.
pub const UVM_HOST_CONCURRENT_ACCESS: u64 = 4;
/// Kernels' atomics on it are atomic against the host's.
pub const UVM_HOST_CONCURRENT_ATOMIC_ACCESS: u64 = 8;

/// A kernel can end itself with success.
pub const UVM_CAPABILITY_TERMINATE_SUCCESS: u64 = 1;
/// A kernel can end itself with failure.
pub const UVM_CAPABILITY_TERMINATE_FAILURE: u64 = 2;
/// An event tells why its kernel ended.
pub const UVM_CAPABILITY_TERMINATION_REASON: u64 = 4;

/// The facts about a runtime that never change.
#[derive(Debug)]
#[repr(C)]
pub struct uvm_runtime_info_t {
    /// The first of the addresses that the process has reserved for managed memory.
    pub base: usize,
    /// How many bytes of them there are.
    pub span: usize,
    /// What the address and size of memory given with UVM_BUFFER_USE_HOST_POINTER are multiples of.
    pub host_alignment: usize,
    /// One of the UVM_MOVER values.
    pub mover: usize,
    /// How many devices it has.
    pub device_count: c_int,
    /// 1 if a system call on managed memory needs a hold, as it does for ordinary users.
    pub user_mode_only: c_int,
}

impl Growing for uvm_runtime_info_t {
    const FIRST_SIZE: usize = 40;
}

/// The facts about a device that never change.
#[derive(Debug)]
#[repr(C)]
pub struct uvm_device_info_t {
    /// A name for people, such as the card's.
    pub name: [c_char; 256],
    /// One of the UVM_DEVICE_KIND values.
    pub kind: u32,
    /// CUDA's number for it, or -1.
    pub ordinal: c_int,
    /// The most that its pool holds, in bytes.
    pub capacity: usize,
    /// The threads that run one kernel, or a GPU's multiprocessors.
    pub workers: usize,
}

impl Growing for uvm_device_info_t {
    const FIRST_SIZE: usize = 280;
}

/// What a runtime has done since it was made. Counts are exact while one side runs at a time.
#[derive(Debug)]
#[repr(C)]
pub struct uvm_counters_t {
    /// Faults served, from either side.
    pub faults: u64,
    /// Of `faults`, those taken by a device's threads.
    pub device_faults: u64,
    /// Of `faults`, those whose chunk was already on the right side and only had to be mapped.
    pub remap_faults: u64,
    /// Of `faults`, those answered by using the chunk where it was.
    pub in_place_faults: u64,
    /// Of `in_place_faults`, those that the thrash guard decided.
    pub thrash_faults: u64,
    /// Chunks copied from one pool to another. The first touch of a chunk copies nothing.
    pub migrations: u64,
    /// Bytes copied into any device's pool.
    pub bytes_to_device: u64,
    /// Of `bytes_to_device`, those that came from another device.
    pub bytes_between_devices: u64,
    /// Bytes copied into the host's pool.
    pub bytes_to_host: u64,
    /// Chunks put out of a device's pool to make room.
    pub evictions: u64,
    /// The most that any one device's pool has held.
    pub peak_device_bytes: u64,
    /// Bytes that launches and loans have let a GPU reach on the host. A chunk counts once for each.
    pub bytes_in_place: u64,
}

impl Growing for uvm_counters_t {
    const FIRST_SIZE: usize = 88;
}

/// Makes a runtime from `count` settings, of which one at least adds a device. Devices are numbered
/// from 0 in the order that they are added. The UVM_* environment variables override settings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_runtime_create(
    settings: *const uvm_setting_t,
    count: usize,
    runtime: *mut uvm_runtime_t,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let runtime = unsafe { Output::new("runtime", runtime) };
    let build = || {
        let mut draft = Draft::default();
        // SAFETY: rule 2.
        unsafe { array("settings", settings, count, |setting| draft.set(setting)) }?;
        draft.build()
    };
    call(|| runtime.create(build))
}

/// Gives up the handle. The runtime's streams, buffers and other objects go on working.
///
/// What uvm_alloc returned does not: it can no longer be freed, and goes with the last of those
/// objects, or now if there is none. Finish with such memory first.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_runtime_destroy(runtime: uvm_runtime_t) -> uvm_status_t {
    call(|| take(runtime).map(drop))
}

/// Does uvm_stream_synchronize for all of the runtime's streams, and returns the first failure.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_runtime_synchronize(runtime: uvm_runtime_t) -> uvm_status_t {
    call(|| get(runtime)?.synchronize())
}

/// Fills `info`, which has `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_runtime_info(
    runtime: uvm_runtime_t,
    info: *mut uvm_runtime_info_t,
    size: usize,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let info = unsafe { Output::sized("info", info, size) };
    call(|| {
        let runtime = get(runtime)?;
        info.set(uvm_runtime_info_t {
            base: runtime.addresses().start,
            span: runtime.addresses().len(),
            host_alignment: runtime.host_alignment(),
            mover: if runtime.mover() == Mover::Move { UVM_MOVER_MOVE } else { UVM_MOVER_MREMAP },
            device_count: runtime.devices().len() as c_int,
            user_mode_only: runtime.is_user_mode_only().into(),
        })
    })
}

/// Fills `counters`, which has `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_runtime_counters(
    runtime: uvm_runtime_t,
    counters: *mut uvm_counters_t,
    size: usize,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let counters = unsafe { Output::sized("counters", counters, size) };
    call(|| {
        let now = get(runtime)?.counters();
        counters.set(uvm_counters_t {
            faults: now.faults,
            device_faults: now.device_faults,
            remap_faults: now.remap_faults,
            in_place_faults: now.in_place_faults,
            thrash_faults: now.thrash_faults,
            migrations: now.migrations,
            bytes_to_device: now.bytes_to_device,
            bytes_between_devices: now.bytes_between_devices,
            bytes_to_host: now.bytes_to_host,
            evictions: now.evictions,
            peak_device_bytes: now.peak_device_bytes,
            bytes_in_place: now.bytes_in_place,
        })
    })
}

/// Fills `info`, which has `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_device_info(
    runtime: uvm_runtime_t,
    device: c_int,
    info: *mut uvm_device_info_t,
    size: usize,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let info = unsafe { Output::sized("info", info, size) };
    call(|| {
        let device = find_device(runtime, device)?;
        let mut name = [0; 256];
        name[..255].iter_mut().zip(device.name().bytes()).for_each(|(to, byte)| *to = byte as _);
        let cuda = device.kind() == DeviceKind::Cuda;
        info.set(uvm_device_info_t {
            name,
            kind: if cuda { UVM_DEVICE_KIND_CUDA } else { UVM_DEVICE_KIND_THREADS },
            ordinal: device.ordinal().map_or(-1, |ordinal| ordinal as c_int),
            capacity: device.capacity(),
            workers: device.workers(),
        })
    })
}

/// Answers one of the numbered device queries, which have OpenCL's values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_device_query(
    runtime: uvm_runtime_t,
    device: c_int,
    query: u32,
    value: *mut u64,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let value = unsafe { Output::new("value", value) };
    call(|| value.set(find_device(runtime, device)?.query(query)?))
}

pub(crate) fn find_device(runtime: uvm_runtime_t, device: c_int) -> Result<Device> {
    match usize::try_from(device) {
        Ok(index) => get(runtime)?.device(index),
        Err(_) => fail!(InvalidValue, "there is no device {device}"),
    }
}
