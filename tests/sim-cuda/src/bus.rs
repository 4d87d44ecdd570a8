//! How kernels and copies reach memory: through the page table, with a small cache in front.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;
use std::{slice, thread};

use bytemuck::Pod;

use crate::pages::Steady;
use crate::table::{self, Access, Backing, Table, Use};
use crate::{GRANULE, Result, Status, driver, os};

/// After this many accesses, work lets pinned pages move and notices a dead context.
const TURN: u32 = 1 << 14;

/// The mappings that one kernel or copy relies on until it ends.
pub(crate) struct Footprint {
    /// The work's name, for messages.
    name: &'static str,
    /// The table's epoch when the work was queued.
    epoch: u64,
    uses: BTreeMap<usize, Use>,
}

impl Footprint {
    pub(crate) fn new(name: &'static str, table: &Table) -> Self {
        Self { name, epoch: table.epoch, uses: BTreeMap::new() }
    }

    pub(crate) fn add(&mut self, mapping: Use) {
        self.uses.insert(mapping.range.start, mapping);
    }

    fn find(&self, address: usize) -> Option<&Use> {
        self.uses.range(..=address).next_back().map(|e| e.1).filter(|m| address < m.range.end)
    }

    fn illegal(&self, address: usize, why: &str) -> Status {
        let why = format_args!("{} touched {address:#x}, {why}", self.name);
        driver::kill(Status::CUDA_ERROR_ILLEGAL_ADDRESS, why)
    }
}

/// GPU addresses whose bytes are consecutive in the simulator's process, from `cpu` on.
#[derive(Clone, Default)]
struct Translation {
    gpu: Range<usize>,
    cpu: usize,
    writable: bool,
}

/// The view of memory that one running kernel or copy has.
pub(crate) struct Bus {
    /// Held while `cache` has host pages. It is dropped before `footprint`, which may own a pin.
    steady: Option<Steady>,
    footprint: Footprint,
    cache: [Translation; 4],
    misses: usize,
    accesses: u32,
}

impl Bus {
    pub(crate) fn new(footprint: Footprint) -> Self {
        Self { steady: None, footprint, cache: Default::default(), misses: 0, accesses: 0 }
    }

    /// Forgets every translation, so that pinned pages can move.
    fn flush(&mut self) -> Result {
        (self.cache, self.steady, self.accesses) = Default::default();
        driver::alive()
    }

    /// Sleeps briefly. A kernel that waits for another party calls this in its loop.
    pub(crate) fn idle(&mut self) -> Result {
        self.flush().map(|()| thread::sleep(Duration::from_micros(100)))
    }

    /// Adds the mapping of `address` to the footprint. This may invalidate earlier translations.
    fn touch(&mut self, address: usize) -> Result {
        if self.footprint.find(address).is_none() {
            self.flush()?;
            let found = table::lock().start_using(address);
            let illegal = |why| self.footprint.illegal(address, why);
            let mapping = found.ok_or_else(|| illegal("which is not mapped"))?;
            if mapping.since > self.footprint.epoch {
                return Err(illegal("whose mapping changed after the launch"));
            }
            self.footprint.add(mapping);
        }
        Ok(())
    }

    /// Waits until all of `addresses`, which have been touched, can be reached.
    fn wait_until_open(&mut self, addresses: impl Iterator<Item = usize> + Clone) -> Result {
        loop {
            let is_open = |address| match self.footprint.find(address).map(|it| &*it.backing) {
                Some(Backing::Registered(pin)) => {
                    self.steady.get_or_insert_with(Steady::new).is_open(pin, address)
                }
                _ => true,
            };
            if addresses.clone().all(is_open) {
                return Ok(());
            }
            self.idle()?;
        }
    }

    /// Translates an address that has been touched.
    fn translate(&mut self, address: usize, access: Access) -> Result<Translation> {
        let mapping = self.footprint.find(address).expect("it was touched");
        if mapping.access < access {
            return Err(self.footprint.illegal(address, "without the right to"));
        }
        let (gpu, cpu) = match &*mapping.backing {
            Backing::Mapped(block) | Backing::Allocated { block, .. } => {
                (mapping.range.clone(), block.area.start)
            }
            Backing::Registered(pin) | Backing::HostAllocated { pin, .. } => {
                self.steady.get_or_insert_with(Steady::new).locate(pin, address)
            }
        };
        Ok(Translation { gpu, cpu, writable: mapping.access == Access::Write })
    }

    /// Where the `T` at `address` is, until the next access.
    #[inline]
    fn place<T>(&mut self, address: usize, access: Access) -> Result<*mut T> {
        self.accesses += 1;
        let fits = |entry: &&Translation| {
            entry.gpu.contains(&address)
                && size_of::<T>() <= entry.gpu.end - address
                && (entry.writable || access == Access::Read)
        };
        match self.cache.iter().find(fits) {
            Some(entry) if self.accesses < TURN && address.is_multiple_of(align_of::<T>()) => {
                Ok(os::pointer(entry.cpu + (address - entry.gpu.start)).cast())
            }
            _ => self.miss(address, size_of::<T>(), align_of::<T>(), access).map(<*mut u8>::cast),
        }
    }

    #[cold]
    fn miss(
        &mut self,
        at: usize,
        size: usize,
        alignment: usize,
        access: Access,
    ) -> Result<*mut u8> {
        if !at.is_multiple_of(alignment) {
            let why = format_args!("{} touched {size} bytes at {at:#x}", self.footprint.name);
            return Err(driver::kill(Status::CUDA_ERROR_MISALIGNED_ADDRESS, why));
        }
        if self.accesses >= TURN {
            self.flush()?;
        }
        self.touch(at)?;
        self.wait_until_open([at].into_iter())?;
        let entry = self.translate(at, access)?;
        if size > entry.gpu.end - at {
            return Err(self.footprint.illegal(at, "and ran past the end of its mapping"));
        }
        let place = os::pointer(entry.cpu + (at - entry.gpu.start));
        self.misses += 1;
        self.cache[self.misses % 4] = entry;
        Ok(place)
    }

    #[inline]
    pub(crate) fn load<T: Pod>(&mut self, address: usize) -> Result<T> {
        // SAFETY: the place is mapped and aligned, and any bytes are a `T`.
        self.place::<T>(address, Access::Read).map(|place| unsafe { place.read_volatile() })
    }

    #[inline]
    pub(crate) fn store<T: Pod>(&mut self, address: usize, value: T) -> Result {
        // SAFETY: the place is mapped and aligned.
        self.place::<T>(address, Access::Write).map(|place| unsafe { place.write_volatile(value) })
    }

    /// CUDA's `atomicAdd`.
    #[inline]
    pub(crate) fn atomic_add(&mut self, address: usize, amount: u64) -> Result<u64> {
        let place = self.place(address, Access::Write)?;
        // SAFETY: the place is mapped and aligned.
        Ok(unsafe { AtomicU64::from_ptr(place) }.fetch_add(amount, SeqCst))
    }

    /// CUDA's `atomicOr`.
    pub(crate) fn atomic_or(&mut self, address: usize, bits: u32) -> Result<u32> {
        let place = self.place(address, Access::Write)?;
        // SAFETY: the place is mapped and aligned.
        Ok(unsafe { AtomicU32::from_ptr(place) }.fetch_or(bits, SeqCst))
    }

    /// Walks `bytes` bytes from each of `starts` in step. `visit` gets the offset of each run, where
    /// that run is for each start, and its length.
    fn runs<const N: usize>(
        &mut self,
        starts: [(usize, Access); N],
        bytes: usize,
        mut visit: impl FnMut(usize, [*mut u8; N], usize),
    ) -> Result {
        let mut done = 0;
        while done < bytes {
            self.flush()?;
            starts.iter().try_for_each(|(start, _)| self.touch(start + done))?;
            self.wait_until_open(starts.iter().map(|(start, _)| start + done))?;
            let (mut places, mut length) = ([os::pointer(0); N], GRANULE.min(bytes - done));
            for (place, (start, access)) in places.iter_mut().zip(starts) {
                let Translation { gpu, cpu, .. } = self.translate(start + done, access)?;
                *place = os::pointer(cpu + (start + done - gpu.start));
                length = length.min(gpu.end - (start + done));
            }
            visit(done, places, length);
            done += length;
        }
        Ok(())
    }

    pub(crate) fn copy(&mut self, to: usize, from: usize, bytes: usize) -> Result {
        self.runs([(to, Access::Write), (from, Access::Read)], bytes, |_, [to, from], length| {
            // SAFETY: both runs are mapped.
            unsafe { to.copy_from(from, length) }
        })
    }

    pub(crate) fn read(&mut self, from: usize, bytes: usize) -> Result<Vec<u8>> {
        let mut all = Vec::with_capacity(bytes);
        self.runs([(from, Access::Read)], bytes, |_, [from], length| {
            // SAFETY: the run is mapped.
            all.extend_from_slice(unsafe { slice::from_raw_parts(from, length) });
        })?;
        Ok(all)
    }

    pub(crate) fn write(&mut self, to: usize, bytes: &[u8]) -> Result {
        self.runs([(to, Access::Write)], bytes.len(), |offset, [to], length| {
            // SAFETY: the run is mapped.
            unsafe { to.copy_from(bytes[offset..][..length].as_ptr(), length) }
        })
    }

    /// Writes `count` copies of `pattern`.
    pub(crate) fn fill(&mut self, to: usize, pattern: &[u8], count: usize) -> Result {
        let (tile, bytes) = (pattern.repeat(count.min(1 << 16)), pattern.len() * count);
        let mut offsets = (0..bytes).step_by(tile.len().max(1));
        offsets.try_for_each(|at| self.write(to + at, &tile[..tile.len().min(bytes - at)]))
    }
}
