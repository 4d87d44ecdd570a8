//! The runtime: devices, and the memory that they share with the host.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use uvm::gang::Gang;
use uvm::{Allocation, Engine, Piece};

use crate::cuda::Copier;
use crate::heap::{self, Freed};
use crate::registry::{Owner, Registry};
use crate::stream::Roster;
use crate::{
    Advice, Builder, Counters, Device, DeviceKind, Error, Hold, Location, Mover, RangeInfo, Region,
    Result, Stream, worker,
};

/// A set of devices with their pools, policies and counters.
///
/// Clones are the same runtime, which lasts until its last buffer and stream are gone. A process
/// may have several; any thread that is not one of a runtime's workers counts as its host.
#[derive(Clone, Debug)]
pub struct Runtime {
    pub(crate) shared: Arc<Shared>,
}

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) engine: Arc<Engine>,
    pub(crate) registry: Registry,
    /// For each device, its workers if it is made of threads.
    pub(crate) workers: Vec<Option<Gang>>,
    /// The queue of every stream whose thread has not ended.
    pub(crate) queues: Roster,
    /// Every queue that has commands, and those that have emptied since the last free.
    pub(crate) busy_queues: Arc<Roster>,
    /// The first failure that a dropped stream left unreported, since the last synchronisation.
    pub(crate) orphaned_failure: Mutex<Option<Error>>,
    /// This field is dropped last, so that the trace records what dropping the others frees.
    _trace: crate::trace::Ending,
}

static RUNTIMES: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

fn pointer_to(address: usize) -> NonNull<u8> {
    let pointer = std::ptr::with_exposed_provenance_mut(address);
    NonNull::new(pointer).expect("the space does not include address 0")
}

impl Runtime {
    /// Starts configuring a runtime.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(engine: Arc<Engine>) -> Result<Self> {
        let mut workers = Vec::new();
        for (device, info) in engine.devices().iter().enumerate() {
            info.context.into_iter().for_each(Copier::prepare);
            let engine = Arc::clone(&engine);
            let enlist = move || worker::become_worker(&engine, device);
            let gang = || Gang::new("uvm-worker", info.workers, enlist);
            workers.push((info.kind == DeviceKind::Threads).then(gang).transpose()?);
        }
        let shared = Arc::new(Shared {
            _trace: crate::trace::Ending(engine.tracer().clone()),
            engine,
            registry: Registry::default(),
            workers,
            queues: Roster::default(),
            busy_queues: Arc::default(),
            orphaned_failure: Mutex::default(),
        });
        let mut runtimes = RUNTIMES.lock();
        runtimes.retain(|known| known.strong_count() > 0);
        runtimes.push(Arc::downgrade(&shared));
        Ok(Self { shared })
    }

    /// The devices, in order.
    pub fn devices(&self) -> impl ExactSizeIterator<Item = Device> {
        (0..self.shared.engine.devices().len()).map(|index| Device::new(self.clone(), index))
    }

    /// The device numbered `index`.
    ///
    /// # Errors
    ///
    /// Fails if there is no such device.
    pub fn device(&self, index: usize) -> Result<Device> {
        self.shared.engine.check_location(Location::Device(index))?;
        Ok(Device::new(self.clone(), index))
    }

    /// A new stream on the device numbered `device`.
    ///
    /// # Errors
    ///
    /// Fails if there is no such device, or no thread can be started.
    pub fn stream(&self, device: usize) -> Result<Stream> {
        Stream::new(self.device(device)?)
    }

    /// Allocates managed memory that is freed by address. The size rounds up to whole chunks, and
    /// the memory reads as zero. Whatever is not freed goes with the runtime.
    ///
    /// # Errors
    ///
    /// Fails if `bytes` is zero, or there are not enough free addresses.
    #[track_caller]
    pub fn alloc_raw(&self, bytes: usize) -> Result<NonNull<u8>> {
        let allocation =
            self.shared.registry.add(self.shared.engine.allocate(bytes)?, Owner::Pointer)?;
        Ok(pointer_to(allocation.addresses().start))
    }

    /// Allocates a block of managed memory that is freed by address, and that shares its chunk with
    /// other blocks if it is 1 MiB or less. Its contents are unspecified. Neither this call nor the
    /// free touches or moves any managed memory, and kernels on a thread device may make both.
    ///
    /// A block of 256 bytes or more is aligned to 256. A smaller one is aligned to 16, and for any
    /// type of its size. A block of 0 bytes has an address of its own, and is freed like any other.
    ///
    /// Calls that take a range accept one within a block, and act on the whole chunks that it
    /// overlaps. So they move, hold, lend or advise its neighbours too. A discard leaves them alone.
    ///
    /// ```
    /// # use uvm_runtime::{MIB, Runtime};
    /// # let rt = Runtime::builder().thread_device(2 * MIB).build()?;
    /// let (a, b) = (rt.malloc(64)?, rt.malloc(64)?);
    /// assert_eq!(a.addr().get() / (2 * MIB), b.addr().get() / (2 * MIB));
    /// // SAFETY: nothing uses the blocks.
    /// unsafe { rt.free_raw(a.as_ptr()).and(rt.free_raw(b.as_ptr())) }?;
    /// # Ok::<(), uvm_runtime::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if there are not enough free addresses.
    #[track_caller]
    pub fn malloc(&self, bytes: usize) -> Result<NonNull<u8>> {
        if bytes > heap::LARGEST {
            return self.alloc_raw(bytes);
        }
        self.shared.registry.heap.allocate(&self.shared.engine, bytes).map(pointer_to)
    }

    /// Frees what [`alloc_raw`](Self::alloc_raw) or [`malloc`](Self::malloc) returned, after
    /// waiting for the queued work that uses it. Inside a kernel it does not wait, and the memory
    /// is freed after that work. A hold or a loan keeps the memory until it ends. Freeing a null
    /// pointer does nothing.
    ///
    /// # Errors
    ///
    /// Fails, freeing nothing, if `start` is not such an allocation or was freed already.
    ///
    /// # Safety
    ///
    /// Nothing but work that is already queued uses the memory from now on.
    pub unsafe fn free_raw(&self, start: *mut u8) -> Result<()> {
        let Shared { registry, busy_queues, .. } = &*self.shared;
        match registry.heap.free(start.addr(), !busy_queues.is_empty())? {
            Freed::Released => {}
            Freed::Pinned(pin) => self.release_after_use(pin.addresses(), Arc::new(pin)),
            Freed::Unknown if start.is_null() => {}
            Freed::Unknown => {
                let allocation = registry.remove(start.addr(), Owner::Pointer)?;
                self.release_after_use(allocation.addresses(), allocation);
            }
        }
        Ok(())
    }

    /// Gives `advice` for every chunk that `region` overlaps.
    ///
    /// ```
    /// # use uvm_runtime::{Advice, MIB, Runtime};
    /// # let rt = Runtime::builder().thread_device(2 * MIB).build()?;
    /// let table = rt.alloc_from(&[3, 1, 4])?;
    /// rt.advise(&table, Advice::ReadMostly)?;
    /// rt.stream(0)?.scope(|s| s.launch(1, |_, ()| assert_eq!(table[2], 4)))?;
    /// assert_eq!((table[0], rt.counters().bytes_to_host), (3, 0)); // the host kept its copy
    /// # Ok::<(), uvm_runtime::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails unless `region` lies in one managed allocation and the advice names a real device.
    pub fn advise(&self, region: impl Into<Region>, advice: Advice) -> Result<()> {
        self.resolve("advise", region.into())?.map_or(Ok(()), |piece| piece.advise(advice))
    }

    /// The advice on `region`, and where each of its chunks is now.
    ///
    /// # Errors
    ///
    /// Fails unless `region` lies in one allocation of this runtime.
    pub fn query(&self, region: impl Into<Region>) -> Result<RangeInfo> {
        self.resolve("query", region.into())?
            .map_or(Ok(RangeInfo::default()), |piece| piece.query())
    }

    /// Brings `region` to the host and keeps it there, so that system calls can use it.
    ///
    /// # Errors
    ///
    /// Fails unless `region` lies in one allocation of this runtime, inside a kernel, if the
    /// calling thread has lent it, and if the host has too little memory.
    #[track_caller]
    pub fn hold(&self, region: impl Into<Region>) -> Result<Hold> {
        Hold::new(self.resolve("hold", region.into())?.as_ref())
    }

    /// Waits for everything that has been queued on any stream.
    ///
    /// # Errors
    ///
    /// As [`Stream::synchronize`], for the first stream that has failed, or was dropped with a
    /// failure. A stream with a [scope](Stream::scope) open keeps its failure until that ends.
    pub fn synchronize(&self) -> Result<()> {
        worker::refuse_inside("synchronize")?;
        let marks: Vec<_> = self
            .shared
            .queues
            .members()
            .iter()
            .map(|queue| queue.synchronize_from_outside())
            .collect();
        let outcomes: Vec<Result<()>> = marks.iter().map(|mark| mark.wait()).collect();
        outcomes.into_iter().collect::<Result<()>>()?;
        Engine::check_process()?;
        self.shared.orphaned_failure.lock().take().map_or(Ok(()), Err)
    }

    /// What has happened since the runtime was built.
    pub fn counters(&self) -> Counters {
        self.shared.engine.counters()
    }

    /// The mover in use.
    pub fn mover(&self) -> Mover {
        self.shared.engine.mover()
    }

    /// The addresses that the process has reserved for managed memory.
    pub fn addresses(&self) -> Range<usize> {
        self.shared.engine.addresses()
    }

    /// Whether a system call on a chunk that is not mapped fails with `EFAULT` instead of faulting
    /// it in. That is so for ordinary users, and is what [holds](Self::hold) are for.
    pub fn is_user_mode_only(&self) -> bool {
        self.shared.engine.is_user_mode_only()
    }

    pub(crate) fn resolve(&self, doing: &str, region: Region) -> Result<Option<Piece>> {
        self.shared.registry.resolve(region).map_err(|error| error.context(doing))
    }

    /// The allocation that `address` lies in, whichever runtime made it.
    pub(crate) fn any_allocation(address: usize) -> Option<Arc<Allocation>> {
        Self::find_in_any(|registry| registry.containing(address))
    }

    /// Whether `address` lies in a live allocation or block of any runtime.
    fn is_allocated(address: usize) -> bool {
        Self::find_in_any(|registry| registry.resolve(Region::spanning(address..address + 1)).ok())
            .is_some()
    }

    fn find_in_any<T>(find: impl Fn(&Registry) -> Option<T>) -> Option<T> {
        // A forked child may have inherited the list locked.
        Engine::check_process().ok()?;
        let runtimes: Vec<_> = RUNTIMES.lock().iter().filter_map(Weak::upgrade).collect();
        runtimes.iter().find_map(|shared| find(&shared.registry))
    }
}

/// Fails if `address` is one of uvm's, and nothing is allocated there.
#[inline]
pub fn check_not_freed(address: usize) -> Result<()> {
    let is_freed = || !Runtime::is_allocated(address) && uvm::is_managed_or_free(address);
    if uvm::is_in_space(address) && Engine::check_process().is_ok() && is_freed() {
        uvm::fail!(InvalidValue, "{address:#x} is not in a live allocation of any runtime");
    }
    Ok(())
}
