//! The GPU's page table: reserved addresses, and what is mapped at them.
//!
//! No change to a mapping is atomic on a real GPU, so one that races with work is fatal sooner or
//! later. Here it is always fatal. Work holds a [`Use`] of each mapping from its first touch until
//! it ends, and may touch only mappings that have not changed since it was queued.

use std::collections::BTreeMap;
use std::ops::{Deref, Range};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use crate::control::Share;
use crate::os::{self, Area};
use crate::pages::Pin;
use crate::{GRANULE, Result, Status, driver, overlap, require};

static TABLE: Mutex<Table> = Mutex::new(Table {
    reservations: BTreeMap::new(),
    mappings: BTreeMap::new(),
    believed_mapped: Vec::new(),
    epoch: 0,
});

pub(crate) fn lock() -> MutexGuard<'static, Table> {
    TABLE.lock()
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Access {
    None,
    Read,
    Write,
}

/// Memory that only the GPU's table maps.
#[derive(Debug)]
pub(crate) struct Block {
    pub(crate) area: Area,
    pub(crate) bytes: usize,
    /// None if it is on the host.
    _share: Option<Share>,
}

impl Block {
    /// A block on the card or on the host, full of garbage.
    pub(crate) fn new(bytes: usize, on_card: bool) -> Result<Arc<Self>> {
        let share = on_card.then(|| Share::take(bytes)).transpose()?;
        let area = Area::memory(bytes).ok_or(Status::CUDA_ERROR_OUT_OF_MEMORY)?;
        // SAFETY: the area is new, and has that many bytes.
        unsafe { os::pointer(area.start).write_bytes(0xdb, bytes) };
        Ok(Arc::new(Self { area, bytes, _share: share }))
    }
}

/// What is behind a mapping, by the call that made it.
#[derive(Debug)]
pub(crate) enum Backing {
    /// `cuMemMap`.
    Mapped(Arc<Block>),
    /// `cuMemAlloc`.
    Allocated { block: Arc<Block>, _addresses: Area },
    /// `cuMemHostRegister`.
    Registered(Pin),
    /// `cuMemHostAlloc`.
    HostAllocated { pin: Pin, _memory: Area },
}

impl Backing {
    pub(crate) fn is_host(&self) -> bool {
        matches!(self, Self::Registered(_) | Self::HostAllocated { .. })
    }
}

#[derive(Debug)]
pub(crate) struct Mapping {
    pub(crate) range: Range<usize>,
    pub(crate) backing: Arc<Backing>,
    pub(crate) access: Access,
    /// The table's epoch when the mapping last changed.
    pub(crate) since: u64,
}

/// A mapping that unfinished work relies on. The table sees these in the reference count.
#[derive(Debug)]
pub(crate) struct Use(Arc<Mapping>);

impl Deref for Use {
    type Target = Mapping;

    fn deref(&self) -> &Mapping {
        &self.0
    }
}

pub(crate) struct Table {
    /// The size and the CPU's placeholder of each reservation, by address.
    reservations: BTreeMap<usize, (usize, Area)>,
    mappings: BTreeMap<usize, Arc<Mapping>>,
    /// The CPU's mappings when the driver last looked. It looks at its start and when out of room.
    believed_mapped: Vec<Range<usize>>,
    /// The number of changes so far.
    pub(crate) epoch: u64,
}

impl Table {
    pub(crate) fn read_cpu_mappings(&mut self) {
        self.believed_mapped = os::mappings();
    }

    /// Reserves `wanted` if it is free, and otherwise as many addresses elsewhere.
    pub(crate) fn reserve(&mut self, wanted: Range<usize>, alignment: usize) -> Result<usize> {
        let is_free = wanted.start != 0
            && std::env::var_os("SIM_CUDA_IGNORE_HINTS").is_none()
            && wanted.start.is_multiple_of(alignment)
            && !self.is_reserved(&wanted)
            && !self.believed_mapped.iter().any(|mapped| overlap(mapped, &wanted));
        let hinted = is_free.then(|| Area::placeholder_at(&wanted)).flatten();
        let Some(area) = hinted.or_else(|| Area::placeholder(wanted.len(), alignment)) else {
            self.read_cpu_mappings();
            return Err(Status::CUDA_ERROR_OUT_OF_MEMORY);
        };
        let start = area.start;
        self.reservations.insert(start, (wanted.len(), area));
        Ok(start)
    }

    pub(crate) fn free_reservation(&mut self, range: Range<usize>) -> Result {
        require(self.reservation_near(&range) == Some(range.clone()))?;
        require(self.overlapping(&range).next().is_none())?;
        self.reservations.remove(&range.start);
        Ok(())
    }

    /// The last reservation that overlaps `range`.
    fn reservation_near(&self, range: &Range<usize>) -> Option<Range<usize>> {
        let (&start, (bytes, _)) = self.reservations.range(..range.end).next_back()?;
        Some(start..start + bytes).filter(|reserved| overlap(reserved, range))
    }

    /// Whether any of `range` is reserved.
    pub(crate) fn is_reserved(&self, range: &Range<usize>) -> bool {
        self.reservation_near(range).is_some()
    }

    /// The mappings that overlap `range`, last first.
    pub(crate) fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = &Arc<Mapping>> {
        let before_end = self.mappings.range(..range.end).rev().map(|(_, mapping)| mapping);
        before_end.take_while(|mapping| mapping.range.end > range.start)
    }

    pub(crate) fn find(&self, address: usize) -> Option<&Arc<Mapping>> {
        self.mappings.range(..=address).next_back().map(|e| e.1).filter(|m| address < m.range.end)
    }

    pub(crate) fn start_using(&self, address: usize) -> Option<Use> {
        self.find(address).cloned().map(Use)
    }

    /// The mappings that cover `range`, last first, unless it has a gap.
    pub(crate) fn covering(&self, range: &Range<usize>) -> Result<Vec<&Mapping>> {
        let mappings: Vec<&Mapping> = self.overlapping(range).map(Arc::as_ref).collect();
        let inside = |m: &&Mapping| m.range.end.min(range.end) - m.range.start.max(range.start);
        require(mappings.iter().map(inside).sum::<usize>() == range.len())?;
        Ok(mappings)
    }

    /// Adds a mapping where there is none.
    pub(crate) fn insert(&mut self, range: Range<usize>, backing: Arc<Backing>, access: Access) {
        self.epoch += 1;
        let mapping = Mapping { range, backing, access, since: self.epoch };
        self.mappings.insert(mapping.range.start, Arc::new(mapping));
    }

    /// Removes the mapping that begins at `start`. That is fatal if work still relies on it.
    pub(crate) fn remove(&mut self, start: usize, call: &str) -> Arc<Mapping> {
        let mapping = self.mappings.remove(&start).expect("the caller found it");
        if Arc::strong_count(&mapping) > 1 {
            let why = format_args!("{call} changed {start:#x} under an unfinished kernel or copy");
            driver::kill(Status::CUDA_ERROR_ILLEGAL_ADDRESS, why);
        }
        mapping
    }

    pub(crate) fn map(&mut self, range: Range<usize>, block: Arc<Block>) -> Result {
        let reserved = self.reservation_near(&range).unwrap_or_default();
        require(reserved.start <= range.start && range.end <= reserved.end)?;
        require(range.start.is_multiple_of(GRANULE) && self.overlapping(&range).next().is_none())?;
        self.insert(range, Arc::new(Backing::Mapped(block)), Access::None);
        Ok(())
    }

    /// The addresses of the mapped blocks in `range`, none of which may stick out of it.
    fn whole_blocks(&self, range: &Range<usize>) -> Result<Vec<usize>> {
        let start_of = |mapping: &Arc<Mapping>| {
            require(matches!(*mapping.backing, Backing::Mapped(_)))?;
            require(range.start <= mapping.range.start && mapping.range.end <= range.end)?;
            Ok(mapping.range.start)
        };
        self.overlapping(range).map(start_of).collect()
    }

    pub(crate) fn unmap(&mut self, range: Range<usize>) -> Result {
        self.whole_blocks(&range)?.into_iter().for_each(|at| _ = self.remove(at, "cuMemUnmap"));
        Ok(())
    }

    pub(crate) fn set_access(&mut self, range: Range<usize>, access: Access) -> Result {
        self.covering(&range)?;
        for start in self.whole_blocks(&range)? {
            if self.mappings[&start].access != access {
                let old = self.remove(start, "cuMemSetAccess");
                self.insert(old.range.clone(), old.backing.clone(), access);
            }
        }
        Ok(())
    }

    pub(crate) fn registered_bytes(&self) -> usize {
        let all = self.mappings.values();
        all.filter(|m| matches!(*m.backing, Backing::Registered(_))).map(|m| m.range.len()).sum()
    }
}
