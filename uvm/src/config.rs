//! What an engine is built from, and the environment variables that override it.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use crate::policy::{EvictionPolicy, ReadAheadPolicy};
use crate::{Error, ErrorKind, Faults, Mover, Result, fail, parse_size};

/// A device made of CPU threads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ThreadDevice {
    pub(crate) capacity: usize,
    pub(crate) workers: Option<usize>,
    pub(crate) cache_line: Option<usize>,
}

impl ThreadDevice {
    /// A device whose pool holds `capacity` bytes, rounded down to whole chunks.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, workers: None, cache_line: None }
    }

    /// Sets how many threads run one kernel. The default is one per core.
    #[must_use]
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// Sets the cache line that the device reports, a power of two. The default is the processor's.
    #[must_use]
    pub fn cache_line(self, bytes: usize) -> Self {
        Self { cache_line: Some(bytes), ..self }
    }
}

/// An NVIDIA GPU. A runtime can have one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CudaDevice {
    pub(crate) ordinal: usize,
    pub(crate) capacity: Option<usize>,
    pub(crate) pinned_limit: Option<usize>,
    pub(crate) check: bool,
}

impl CudaDevice {
    /// The GPU that CUDA numbers `ordinal`.
    pub fn new(ordinal: usize) -> Self {
        Self { ordinal, capacity: None, pinned_limit: None, check: false }
    }

    /// Sets the most GPU memory that the pool may take, rounded down to whole chunks. The default
    /// is what is free, less a tenth or 1 GiB, whichever is more.
    #[must_use]
    pub fn capacity(self, bytes: usize) -> Self {
        Self { capacity: Some(bytes), ..self }
    }

    /// Sets the most host memory that may be pinned. Past seven eighths of it, copies are slower;
    /// past all of it, force-host buffers are refused. The default is half the memory available.
    #[must_use]
    pub fn pinned_limit(self, bytes: usize) -> Self {
        Self { pinned_limit: Some(bytes), ..self }
    }

    /// Makes a GPU access fail unless some launch or loan allows it, at a cost in speed
    /// (`UVM_CHECK`).
    #[must_use]
    pub fn check(self, on: bool) -> Self {
        Self { check: on, ..self }
    }
}

/// A device of any kind, before it is opened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceConfig {
    /// CPU threads.
    Threads(ThreadDevice),
    /// An NVIDIA GPU.
    Cuda(CudaDevice),
}

impl From<CudaDevice> for DeviceConfig {
    fn from(device: CudaDevice) -> Self {
        Self::Cuda(device)
    }
}

impl From<ThreadDevice> for DeviceConfig {
    fn from(device: ThreadDevice) -> Self {
        Self::Threads(device)
    }
}

/// The built-in eviction policies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Eviction {
    /// Like [`Eviction::Fifo`], until it sees a loop larger than the pool. Then it keeps most of
    /// the loop resident and streams the rest.
    #[default]
    Adaptive,
    /// Evicts the chunk that arrived first.
    Fifo,
}

impl FromStr for Eviction {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.trim().to_ascii_lowercase().as_str() {
            "adaptive" | "default" => Ok(Self::Adaptive),
            "fifo" => Ok(Self::Fifo),
            _ => fail!(InvalidValue, "{name:?} is not an eviction policy: choose adaptive or fifo"),
        }
    }
}

impl fmt::Display for Eviction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Adaptive => "adaptive",
            Self::Fifo => "fifo",
        })
    }
}

/// Makes a device's eviction policy, given its capacity in chunks.
type EvictionFactory = Arc<dyn Fn(usize) -> Box<dyn EvictionPolicy> + Send + Sync>;

/// Everything an engine is built from. `uvm-runtime`'s builder documents each field.
#[derive(Default)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Config {
    pub devices: Vec<DeviceConfig>,
    pub eviction: Eviction,
    pub custom_eviction: Option<EvictionFactory>,
    pub read_ahead: Option<usize>,
    pub custom_read_ahead: Option<Box<dyn ReadAheadPolicy>>,
    pub thrash_guard: Option<bool>,
    pub mover: Option<Mover>,
    pub copy_lanes: Option<usize>,
    pub warm_reserve: Option<usize>,
    pub faults: Option<Faults>,
    pub user_mode_only: bool,
    pub base: Option<usize>,
    pub span: Option<usize>,
    pub trace: Option<PathBuf>,
    /// True for the engine of `uvm exec`. The variables for sizes and addresses are then left to a
    /// runtime that the program may build itself.
    pub guest: bool,
}

impl Config {
    /// Lets the `UVM_*` variables override what the program chose.
    pub(crate) fn apply_environment(&mut self) -> Result<()> {
        if !self.guest {
            self.apply_layout()?;
        }
        if let Some(eviction) = setting("UVM_EVICTION", str::parse)? {
            (self.eviction, self.custom_eviction) = (eviction, None);
        }
        self.read_ahead = setting("UVM_READ_AHEAD", parse_count)?.or(self.read_ahead);
        self.thrash_guard = setting("UVM_THRASH_GUARD", parse_switch)?.or(self.thrash_guard);
        self.faults = setting("UVM_FAULTS", str::parse)?.or(self.faults);
        self.user_mode_only =
            setting("UVM_USER_MODE_ONLY", parse_switch)?.unwrap_or(self.user_mode_only);
        if setting("UVM_TRACE", |_| Ok(()))?.is_some() {
            // A path need not be text.
            self.trace = std::env::var_os("UVM_TRACE").map(PathBuf::from);
        }
        Ok(())
    }

    fn apply_layout(&mut self) -> Result<()> {
        let capacity = setting("UVM_DEVICE_MEMORY", parse_capacity)?;
        let check = setting("UVM_CHECK", parse_switch)?;
        for device in &mut self.devices {
            match device {
                DeviceConfig::Threads(device) => {
                    device.capacity = capacity.unwrap_or(device.capacity)
                }
                DeviceConfig::Cuda(device) => {
                    device.capacity = capacity.or(device.capacity);
                    device.check = check.unwrap_or(device.check);
                }
            }
        }
        self.mover = setting("UVM_MOVER", str::parse)?.or(self.mover);
        self.base = setting("UVM_BASE", parse_address)?.or(self.base);
        self.span = setting("UVM_SPAN", parse_address)?.or(self.span);
        Ok(())
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").field("devices", &self.devices).finish_non_exhaustive()
    }
}

/// Reads and logs the variable `name`. An empty one counts as unset.
pub fn setting<T>(name: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
    let Some(text) = std::env::var_os(name).filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let text = text.to_string_lossy();
    let value = parse(text.trim()).map_err(|error| error.context(name))?;
    tracing::info!(target: "uvm", setting = name, value = %text, "overridden by the environment");
    Ok(Some(value))
}

fn parse_capacity(text: &str) -> Result<usize> {
    let bytes = parse_size(text)?;
    crate::device::capacity_in_chunks(bytes).map(|_| bytes)
}

fn parse_count(text: &str) -> Result<usize> {
    text.parse().map_err(|_| {
        ErrorKind::InvalidValue.error(format_args!("{text:?} is not a number of chunks"))
    })
}

/// Reads on or off, in the ways that people write them.
pub fn parse_switch(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "on" | "true" | "yes" => Ok(true),
        "0" | "off" | "false" | "no" => Ok(false),
        _ => fail!(InvalidValue, "{text:?} is neither 1 (on) nor 0 (off)"),
    }
}

fn parse_address(text: &str) -> Result<usize> {
    let Some(digits) = text.strip_prefix("0x").or(text.strip_prefix("0X")) else {
        return parse_size(text);
    };
    usize::from_str_radix(&digits.replace('_', ""), 16)
        .map_err(|_| ErrorKind::InvalidValue.error(format_args!("{text:?} is not an address")))
}
