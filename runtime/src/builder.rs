//! Configuring a runtime.

use std::path::PathBuf;
use std::sync::Arc;

use uvm::policy::{EvictionPolicy, ReadAheadPolicy};
use uvm::{Config, Engine};

use crate::{CudaDevice, DeviceConfig, Eviction, Mover, Result, Runtime, ThreadDevice};

/// Configures a [`Runtime`]. It needs one device at least.
///
/// The environment variable named beside a setting overrides it, so that a program can be studied
/// without rebuilding it.
#[derive(Debug, Default)]
#[must_use]
pub struct Builder(pub(crate) Config);

impl Builder {
    /// Adds a device. Devices are numbered from 0 in the order that they are added.
    /// `UVM_DEVICE_MEMORY` overrides the capacity of each.
    pub fn device(mut self, device: impl Into<DeviceConfig>) -> Self {
        self.0.devices.push(device.into());
        self
    }

    /// Adds a device of one thread per core, whose pool holds `capacity` bytes.
    pub fn thread_device(self, capacity: usize) -> Self {
        self.device(ThreadDevice::new(capacity))
    }

    /// Adds the first NVIDIA GPU, with a pool of at most `capacity` bytes.
    pub fn cuda_device(self, capacity: usize) -> Self {
        self.device(CudaDevice::new(0).capacity(capacity))
    }

    /// Chooses a built-in eviction policy (`UVM_EVICTION`).
    pub fn eviction(mut self, eviction: Eviction) -> Self {
        (self.0.eviction, self.0.custom_eviction) = (eviction, None);
        self
    }

    /// Gives each device the eviction policy that `make` returns for its capacity in chunks.
    ///
    /// A policy that answers wrongly, late or not at all costs speed, never data.
    pub fn eviction_policy<P: EvictionPolicy>(
        mut self,
        make: impl Fn(usize) -> P + Send + Sync + 'static,
    ) -> Self {
        self.0.custom_eviction = Some(Arc::new(move |capacity| Box::new(make(capacity))));
        self
    }

    /// Sets the most chunks that one fault may bring; 0 turns read-ahead off (`UVM_READ_AHEAD`).
    /// The default is 16 for each copy thread, from 64 to 256.
    pub fn read_ahead(mut self, chunks: usize) -> Self {
        self.0.read_ahead = Some(chunks);
        self
    }

    /// Replaces the read-ahead policy, which by default follows scans in either direction.
    ///
    /// ```
    /// use uvm_runtime::policy::{Miss, ReadAheadPolicy, Span};
    /// use uvm_runtime::{Location, MIB, Runtime};
    ///
    /// struct WholeBuffer;
    ///
    /// impl ReadAheadPolicy for WholeBuffer {
    ///     fn window(&mut self, miss: &Miss) -> Span {
    ///         miss.allocation
    ///     }
    /// }
    ///
    /// let rt = Runtime::builder().thread_device(2 * MIB).read_ahead_policy(WholeBuffer).build()?;
    /// let mut x = rt.zeroed::<u8>(8 * MIB)?;
    /// x[0] = 1;
    /// assert_eq!(rt.query(&x)?.bytes_at(Location::Host), 8 * MIB);
    /// # Ok::<(), uvm_runtime::Error>(())
    /// ```
    pub fn read_ahead_policy(mut self, policy: impl ReadAheadPolicy) -> Self {
        self.0.custom_read_ahead = Some(Box::new(policy));
        self
    }

    /// Turns the thrash guard on or off (`UVM_THRASH_GUARD`). While it is on, as by default, a
    /// device whose evicted chunks keep coming back reaches them in place for a while.
    pub fn thrash_guard(mut self, on: bool) -> Self {
        self.0.thrash_guard = Some(on);
        self
    }

    /// Insists on a mover (`UVM_MOVER`). By default the best one that works is found by trying.
    pub fn mover(mut self, mover: Mover) -> Self {
        self.0.mover = Some(mover);
        self
    }

    /// Sets how many threads copy at once. The default is one per core, up to 16.
    pub fn copy_lanes(mut self, lanes: usize) -> Self {
        self.0.copy_lanes = Some(lanes);
        self
    }

    /// Sets how many bytes of free host frames keep their pages, ready for data that comes back.
    /// The default is the devices' capacity, up to a quarter of the memory available.
    pub fn warm_reserve(mut self, bytes: usize) -> Self {
        self.0.warm_reserve = Some(bytes);
        self
    }

    /// Leaves the faults of system calls unserved even for root, as they are for ordinary users
    /// (`UVM_USER_MODE_ONLY`). The process's first runtime decides this for all.
    pub fn user_mode_only(mut self, on: bool) -> Self {
        self.0.user_mode_only = on;
        self
    }

    /// Reserves `span` bytes at `base` (`UVM_BASE`, `UVM_SPAN`) instead of 3 TiB at
    /// `0x90000000000`. The process's first runtime decides this for all.
    pub fn addresses(mut self, base: usize, span: usize) -> Self {
        (self.0.base, self.0.span) = (Some(base), Some(span));
        self
    }

    /// Records the runtime's faults and migrations in the file at `path`, for `uvm report`
    /// (`UVM_TRACE`). The runtimes of a process that name the same file share it. It is complete
    /// once they are gone, or the process has exited.
    ///
    /// With or without a file, a `tracing` subscriber that wants the target `uvm::trace` at the
    /// debug level when the runtime is built gets the same records, from a thread of their own.
    /// [`Runtime::set_name`] and [`Launch::named`](crate::Launch::named) choose the names in them.
    pub fn trace(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.trace = Some(path.into());
        self
    }

    /// Builds the runtime.
    ///
    /// # Errors
    ///
    /// Fails if a setting is invalid, or the machine does not allow the addresses.
    /// The message names the remedy.
    pub fn build(self) -> Result<Runtime> {
        Runtime::new(Engine::new(self.0)?)
    }
}
