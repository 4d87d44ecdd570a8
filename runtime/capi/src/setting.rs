//! The settings that a runtime is made from.

use uvm_runtime::internal::fail;
use uvm_runtime::{
    Builder, CudaDevice, DEFAULT_BASE, DEFAULT_SPAN, DeviceConfig, Eviction, Mover, Result,
    Runtime, ThreadDevice,
};

/// One choice for uvm_runtime_create.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct uvm_setting_t {
    /// One of the UVM_SETTING values.
    pub key: u32,
    /// What to set it to.
    pub value: usize,
}

/// Adds a device made of CPU threads, whose pool holds this many bytes.
pub const UVM_SETTING_THREAD_DEVICE: u32 = 1;
/// Adds the NVIDIA GPU that CUDA knows by this number. A runtime can have one.
pub const UVM_SETTING_CUDA_DEVICE: u32 = 2;
/// How many threads run one kernel on the thread device added last. The default is one per core.
pub const UVM_SETTING_WORKERS: u32 = 3;
/// The cache line that the thread device added last reports. The default is the processor's.
pub const UVM_SETTING_CACHE_LINE: u32 = 4;
/// The most bytes that the pool of the device added last may take. A GPU's default is most of what
/// is free.
pub const UVM_SETTING_CAPACITY: u32 = 5;
/// The most host memory, in bytes, to pin for the GPU added last.
pub const UVM_SETTING_PINNED_LIMIT: u32 = 6;
/// 1 makes a kernel on the GPU added last fail if it touches a range that it did not name.
pub const UVM_SETTING_CHECK: u32 = 7;
/// One of the UVM_EVICTION values.
pub const UVM_SETTING_EVICTION: u32 = 8;
/// The most chunks that one fault may bring. 0 turns read-ahead off.
pub const UVM_SETTING_READ_AHEAD: u32 = 9;
/// 0 stops a device that is thrashing from reaching chunks in place.
pub const UVM_SETTING_THRASH_GUARD: u32 = 10;
/// One of the UVM_MOVER values. The default is the best that works.
pub const UVM_SETTING_MOVER: u32 = 11;
/// How many threads copy at once. The default is one per core, up to 16.
pub const UVM_SETTING_COPY_LANES: u32 = 12;
/// How many bytes of free host frames keep their pages.
pub const UVM_SETTING_WARM_RESERVE: u32 = 13;
/// 1 makes system calls behave for root as they do for others. The first runtime decides for all.
pub const UVM_SETTING_USER_MODE_ONLY: u32 = 14;
/// Where the managed addresses start. The first runtime decides for all.
pub const UVM_SETTING_BASE: u32 = 15;
/// How many bytes of managed addresses there are. The first runtime decides for all.
pub const UVM_SETTING_SPAN: u32 = 16;

/// Follows whichever of several orders would have done best lately. This is the default.
pub const UVM_EVICTION_ADAPTIVE: usize = 0;
/// Evicts the chunk that arrived first.
pub const UVM_EVICTION_FIFO: usize = 1;

/// Pages move by UFFDIO_MOVE.
pub const UVM_MOVER_MOVE: usize = 1;
/// Pages move by mremap.
pub const UVM_MOVER_MREMAP: usize = 2;

/// A builder, with the choices that later settings can still add to.
#[derive(Default)]
pub(crate) struct Draft {
    builder: Builder,
    devices: Vec<DeviceDraft>,
    base: Option<usize>,
    span: Option<usize>,
}

enum DeviceDraft {
    Threads { capacity: usize, workers: Option<usize>, cache_line: Option<usize> },
    Cuda(CudaDevice),
}

impl From<DeviceDraft> for DeviceConfig {
    fn from(draft: DeviceDraft) -> Self {
        match draft {
            DeviceDraft::Threads { capacity, workers, cache_line } => {
                let device =
                    workers.into_iter().fold(ThreadDevice::new(capacity), ThreadDevice::workers);
                cache_line.into_iter().fold(device, ThreadDevice::cache_line).into()
            }
            DeviceDraft::Cuda(device) => device.into(),
        }
    }
}

impl Draft {
    pub(crate) fn set(&mut self, uvm_setting_t { key, value }: uvm_setting_t) -> Result<()> {
        use DeviceDraft::{Cuda, Threads};
        let switch = || match value {
            0 | 1 => Ok(value == 1),
            _ => fail!(InvalidValue, "{value} is neither 1 (on) nor 0 (off)"),
        };
        match (key, self.devices.last_mut()) {
            (UVM_SETTING_THREAD_DEVICE, _) => {
                self.devices.push(Threads { capacity: value, workers: None, cache_line: None })
            }
            (UVM_SETTING_WORKERS, Some(Threads { workers, .. })) => *workers = Some(value),
            (UVM_SETTING_CACHE_LINE, Some(Threads { cache_line, .. })) => *cache_line = Some(value),
            (UVM_SETTING_WORKERS | UVM_SETTING_CACHE_LINE, _) => {
                fail!(InvalidValue, "it must follow UVM_SETTING_THREAD_DEVICE")
            }
            (UVM_SETTING_CUDA_DEVICE, _) => self.devices.push(Cuda(CudaDevice::new(value))),
            (UVM_SETTING_CAPACITY, Some(Cuda(device))) => {
                *device = device.clone().capacity(value);
            }
            (UVM_SETTING_CAPACITY, Some(Threads { capacity, .. })) => *capacity = value,
            (UVM_SETTING_CAPACITY, None) => fail!(InvalidValue, "it must follow a device"),
            (UVM_SETTING_PINNED_LIMIT, Some(Cuda(device))) => {
                *device = device.clone().pinned_limit(value);
            }
            (UVM_SETTING_CHECK, Some(Cuda(device))) => {
                *device = device.clone().check(switch()?);
            }
            (UVM_SETTING_PINNED_LIMIT | UVM_SETTING_CHECK, _) => {
                fail!(InvalidValue, "it must follow UVM_SETTING_CUDA_DEVICE")
            }
            (UVM_SETTING_EVICTION, _) => self.apply(Builder::eviction, eviction(value)?),
            (UVM_SETTING_READ_AHEAD, _) => self.apply(Builder::read_ahead, value),
            (UVM_SETTING_THRASH_GUARD, _) => self.apply(Builder::thrash_guard, switch()?),
            (UVM_SETTING_MOVER, _) => self.apply(Builder::mover, mover(value)?),
            (UVM_SETTING_COPY_LANES, _) => self.apply(Builder::copy_lanes, value),
            (UVM_SETTING_WARM_RESERVE, _) => self.apply(Builder::warm_reserve, value),
            (UVM_SETTING_USER_MODE_ONLY, _) => self.apply(Builder::user_mode_only, switch()?),
            (UVM_SETTING_BASE, _) => self.base = Some(value),
            (UVM_SETTING_SPAN, _) => self.span = Some(value),
            _ => fail!(InvalidValue, "{key} is not a UVM_SETTING value"),
        }
        Ok(())
    }

    fn apply<T>(&mut self, method: fn(Builder, T) -> Builder, value: T) {
        self.builder = method(std::mem::take(&mut self.builder), value);
    }

    pub(crate) fn build(self) -> Result<Runtime> {
        let builder = self.devices.into_iter().fold(self.builder, Builder::device);
        match (self.base, self.span) {
            (None, None) => builder,
            (base, span) => {
                builder.addresses(base.unwrap_or(DEFAULT_BASE), span.unwrap_or(DEFAULT_SPAN))
            }
        }
        .build()
    }
}

fn eviction(value: usize) -> Result<Eviction> {
    match value {
        UVM_EVICTION_ADAPTIVE => Ok(Eviction::Adaptive),
        UVM_EVICTION_FIFO => Ok(Eviction::Fifo),
        _ => fail!(InvalidValue, "{value} is not a UVM_EVICTION value"),
    }
}

fn mover(value: usize) -> Result<Mover> {
    match value {
        UVM_MOVER_MOVE => Ok(Mover::Move),
        UVM_MOVER_MREMAP => Ok(Mover::Mremap),
        _ => fail!(InvalidValue, "{value} is not a UVM_MOVER value"),
    }
}
