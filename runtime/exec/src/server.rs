//! The runtime that serves the program, and the program's allocations.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::{env, ptr};

use parking_lot::Mutex;
use uvm_runtime::internal::cuda::{Context, sys as cu};
use uvm_runtime::internal::exec::plain::Plain;
use uvm_runtime::internal::exec::{self, Blocks, LARGEST_BLOCK, Tally};
use uvm_runtime::internal::{Bytes, fail, machine, warn};
use uvm_runtime::{CHUNK_SIZE, CudaDevice, GIB, Result, Runtime, parse_size};

use crate::cache::Cache;
use crate::gate;
use crate::managed::Managed;

/// CUDA promises 256, and libraries have come to expect this.
const PLAIN_ALIGNMENT: usize = 512;
const MANAGED_ALIGNMENT: usize = 256;

static SERVER: OnceLock<Option<Server>> = OnceLock::new();

/// One GPU's memory. The program's other GPUs are left to the driver.
#[derive(Debug)]
pub(crate) struct Server {
    pub(crate) context: &'static Context,
    pub(crate) plain: Plain,
    pub(crate) managed: Managed,
    pub(crate) tally: &'static Tally,
    pub(crate) capacity: usize,
    host_limit: usize,
    allocations: Mutex<BTreeMap<usize, Allocation>>,
    /// The small plain allocations, which share chunks.
    blocks: Mutex<Blocks>,
    pub(crate) cache: Mutex<Cache>,
    /// What was freed during a capture, when the GPU cannot be waited for.
    deferred: Mutex<Vec<usize>>,
    managed_bytes: AtomicUsize,
}

/// What the program was given by one call, other than `cuMemCreate`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allocation {
    pub(crate) bytes: usize,
    /// A number that no other allocation has.
    pub(crate) id: u64,
    pub(crate) is_managed: bool,
    /// False from when the program frees it until it is released or handed out again.
    is_live: bool,
}

impl Server {
    /// The server, if it has started in this process.
    pub(crate) fn get() -> Option<&'static Self> {
        SERVER.get()?.as_ref().filter(|_| !exec::forked())
    }

    /// The server of the GPU numbered `ordinal`. The first that is asked for is the only one.
    pub(crate) fn of(ordinal: usize) -> Option<&'static Self> {
        let start = || {
            let complain =
                |error: &_| warn(format_args!("the GPU's memory is left to its driver: {error}"));
            Self::start(ordinal).inspect_err(complain).ok()
        };
        (!exec::forked()).then(|| SERVER.get_or_init(start));
        Self::get().filter(|server| server.context.ordinal() == ordinal)
    }

    /// The server of the calling thread's GPU.
    pub(crate) fn current() -> Option<&'static Self> {
        let mut device = 0;
        // SAFETY: the call only writes `device`.
        unsafe { cu::cuCtxGetDevice(&mut device) }.result().ok()?;
        Self::of(device as usize)
    }

    fn start(ordinal: usize) -> Result<Self> {
        if exec::setting(exec::MOVES, exec::parse_switch)? == Some(false) {
            gate::freeze();
        }
        let context = Context::get(ordinal)?;
        let (free, _) = context.memory()?;
        // Kernels' code and stacks, and libraries' own allocations, stay with the driver.
        let margin = GIB.min(free / 2);
        let wanted = exec::setting(exec::DEVICE_MEMORY, parse_size)?.unwrap_or(usize::MAX);
        let available = machine::available_memory();
        let host_limit = exec::setting(exec::HOST_MEMORY, parse_size)?.unwrap_or(available / 2);
        let device = CudaDevice::new(ordinal).capacity(wanted.min(free - margin).max(CHUNK_SIZE));
        // Whole extents are reached in place, so a little more than the overflow may be pinned.
        let runtime =
            exec::build(device.pinned_limit(host_limit.saturating_add(GIB).max(available / 2)))?;
        let tally = env::var_os(exec::TALLY).and_then(|path| {
            Tally::in_file(&File::options().read(true).write(true).open(path).ok()?).ok()
        });
        Ok(Self {
            context,
            plain: exec::plain(&runtime, host_limit, margin / 2)?,
            managed: Managed::new(runtime.device(0)?)?,
            tally: tally.unwrap_or_else(|| Box::leak(Box::default())),
            capacity: runtime.device(0)?.capacity(),
            host_limit,
            allocations: Mutex::default(),
            blocks: Mutex::default(),
            cache: Mutex::default(),
            deferred: Mutex::default(),
            managed_bytes: AtomicUsize::new(0),
        })
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        self.managed.device.runtime()
    }

    /// Whether the calling thread uses the runtime's own context.
    pub(crate) fn is_current(&self) -> bool {
        gate::current_context() == self.context.raw()
    }

    pub(crate) fn has_managed(&self) -> bool {
        self.managed_bytes.load(Ordering::Relaxed) > 0
    }

    /// The bytes that would still fit on the GPU, and those that do not fit.
    pub(crate) fn balance(&self) -> (usize, usize) {
        let (resident, overflow) = self.plain.sizes();
        let wanted = resident + self.managed_bytes.load(Ordering::Relaxed);
        let room = self.capacity.saturating_sub(wanted).min(self.plain.room());
        (room, overflow + wanted.saturating_sub(self.capacity))
    }

    /// The bytes that the host may still take.
    pub(crate) fn host_room(&self) -> usize {
        self.host_limit.saturating_sub(self.balance().1)
    }

    /// Calls `take`, which takes `bytes` of memory, if there is that much on either side.
    pub(crate) fn admit<T>(&self, bytes: usize, take: impl Fn() -> Result<T>) -> Result<T> {
        let has_cache = !self.cache.lock().is_empty();
        if has_cache && bytes > self.plain.room() {
            self.trim();
        }
        let attempt = || {
            let (resident, overflow) = self.plain.sizes();
            let used = resident + overflow + self.managed_bytes.load(Ordering::Relaxed);
            if used.saturating_add(bytes) > self.capacity.saturating_add(self.host_limit) {
                let [capacity, limit] = [self.capacity, self.host_limit].map(Bytes);
                fail!(OutOfDeviceMemory, "the GPU may take {capacity}, and the host {limit}");
            }
            take()
        };
        let taken = attempt().or_else(|error| {
            let can_wait = has_cache && !gate::is_capturing() && gate::drain(self.context).is_ok();
            can_wait.then(|| self.trim()).map_or(Err(error), |()| attempt())
        });
        taken.inspect(|_| self.tally.overflowing(self.balance().1))
    }

    pub(crate) fn allocate_plain(&self, bytes: usize) -> Result<usize> {
        if bytes > LARGEST_BLOCK {
            let address = self.admit(bytes, || self.plain.allocate(bytes))?;
            return Ok(self.record(address, bytes, false));
        }
        loop {
            if let Some(address) = self.blocks.lock().take(bytes.next_multiple_of(PLAIN_ALIGNMENT))
            {
                return Ok(self.record(address, bytes, false));
            }
            let chunk = self.admit(CHUNK_SIZE, || self.plain.allocate(CHUNK_SIZE))?;
            self.blocks.lock().add_chunk(chunk);
        }
    }

    pub(crate) fn allocate_managed(&self, bytes: usize) -> Result<usize> {
        let take = || {
            let block = self.runtime().malloc(bytes.next_multiple_of(MANAGED_ALIGNMENT))?;
            self.managed_bytes.fetch_add(bytes, Ordering::Relaxed);
            Ok(block.as_ptr().expose_provenance())
        };
        Ok(self.record(self.admit(bytes, take)?, bytes, true))
    }

    fn record(&self, address: usize, bytes: usize, is_managed: bool) -> usize {
        // The driver counts its own from 1.
        static NEXT: AtomicU64 = AtomicU64::new(1 << 62);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        self.allocations
            .lock()
            .insert(address, Allocation { bytes, id, is_managed, is_live: true });
        address
    }

    /// The live allocation that `address` lies in.
    pub(crate) fn allocation(&self, address: usize) -> Option<(Range<usize>, Allocation)> {
        let (&start, &found) = self.allocations.lock().range(..=address).next_back()?;
        (found.is_live && address - start < found.bytes)
            .then_some((start..start + found.bytes, found))
    }

    /// Whether `address` is in memory that this library serves, even if it has been freed.
    pub(crate) fn owns(&self, address: usize) -> bool {
        exec::ADDRESSES.contains(&address)
            || !self.plain.mappings(address..address.saturating_add(1)).is_empty()
    }

    /// Notes that the program has freed, or has been given again, the allocation that begins at
    /// `address`. Returns none unless that is a change.
    pub(crate) fn set_live(&self, address: usize, is_live: bool) -> Option<Allocation> {
        let mut allocations = self.allocations.lock();
        let allocation = allocations.get_mut(&address).filter(|it| it.is_live != is_live)?;
        allocation.is_live = is_live;
        Some(*allocation)
    }

    /// Releases the freed allocations at `addresses`, once the GPU has done what has been queued.
    pub(crate) fn release_when_idle(&self, addresses: impl IntoIterator<Item = usize>) {
        let mut deferred = self.deferred.lock();
        deferred.extend(addresses);
        if !deferred.is_empty() && !gate::is_capturing() {
            let addresses = std::mem::take(&mut *deferred);
            drop(deferred);
            // If the context has failed, nothing runs in it any longer.
            _ = gate::drain(self.context);
            addresses.into_iter().for_each(|address| self.release(address));
        }
    }

    /// Frees everything, as resetting the device would.
    pub(crate) fn reset(&self) {
        let live: Vec<usize> = self.allocations.lock().keys().copied().collect();
        self.release_when_idle(live.into_iter().filter(|&at| self.set_live(at, false).is_some()));
        self.trim();
    }

    /// Releases the cached allocations that no work uses any longer.
    pub(crate) fn trim(&self) {
        let unused = self.cache.lock().take_unused();
        unused.into_iter().for_each(|address| self.release(address));
    }

    /// Releases a freed allocation, which no work uses.
    fn release(&self, address: usize) {
        let Some(Allocation { bytes, is_managed, .. }) = self.allocations.lock().remove(&address)
        else {
            return;
        };
        // SAFETY: the program has freed it, and its work is over.
        let released = unsafe {
            if is_managed {
                self.managed_bytes.fetch_sub(bytes, Ordering::Relaxed);
                self.runtime().free_raw(ptr::with_exposed_provenance_mut(address))
            } else if bytes > LARGEST_BLOCK {
                self.plain.unmap(address)
            } else {
                let emptied = self.blocks.lock().release(address);
                emptied.map_or(Ok(()), |chunk| self.plain.unmap(chunk))
            }
        };
        released.expect("the allocation was recorded");
    }
}
