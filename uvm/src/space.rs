//! The process's reserved addresses: which are free, and which engine owns the others.
//!
//! Free addresses are inaccessible, so touching one is an ordinary SIGSEGV. Managed allocations
//! grow from the bottom and force-host ones from the top, which keeps the slices that a GPU needs
//! in one piece.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rangemap::RangeSet;

use crate::gang::Gang;
use crate::pages::{self, Fault, FaultSource, Mover, PageTable};
use crate::sys::thread::{die, watch_for_forks};
use crate::sys::{self, Errno, memory};
use crate::{Bytes, CHUNK_SIZE, Chunk, Error, ErrorKind, GIB, Result, Span, TIB, fail, service};

/// Where managed memory begins, unless a setting moves it.
pub const DEFAULT_BASE: usize = 0x900_0000_0000;
/// How many bytes of addresses are reserved, unless a setting changes it.
pub const DEFAULT_SPAN: usize = 3 * TIB;

/// Linux gives no process addresses above this, unless it asks for each mapping there.
pub(crate) const ADDRESS_LIMIT: usize = 1 << if cfg!(target_arch = "x86_64") { 47 } else { 48 };

/// The driver honours a requested address only for large, aligned reservations. These are in chunks.
const SLICE_GRAIN: usize = 4 * GIB / CHUNK_SIZE;
const USUAL_SLICE: usize = 16 * SLICE_GRAIN;

/// The settings that belong to the process. The first runtime fixes them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SpaceConfig {
    pub(crate) base: Option<usize>,
    pub(crate) span: Option<usize>,
    pub(crate) user_mode_only: bool,
}

/// Whoever serves the faults of a managed allocation.
pub(crate) trait Owner: Send + Sync {
    /// Makes the touch behind `fault` succeed and wakes its thread, now or later.
    fn serve(&self, fault: Fault);
}

#[derive(Debug)]
pub(crate) struct Space {
    span: Span,
    faults: Box<dyn FaultSource>,
    table: Mutex<Table>,
}

#[derive(Debug, Default)]
struct Table {
    free: RangeSet<Chunk>,
    /// Managed allocations, by first chunk.
    owners: BTreeMap<Chunk, (Span, Weak<dyn Owner>)>,
    /// Freed spans that could not be made inaccessible yet, for want of a mapping.
    stranded: Vec<Span>,
    /// Their addresses are never in `free` again.
    slices: Vec<Slice>,
}

/// A device's own reservation of a slice, which lasts as long as this does.
pub(crate) type SliceGuard = Box<dyn std::fmt::Debug + Send>;

/// Addresses that GPUs have reserved too, for the allocations of runtimes that have one.
#[derive(Debug)]
struct Slice {
    span: Span,
    free: RangeSet<Chunk>,
    _claim: SliceGuard,
}

impl Space {
    /// The process's space, reserved on first use. It is never given up (invariant 5).
    pub(crate) fn get(config: SpaceConfig) -> Result<&'static Self> {
        static SPACE: Mutex<(Option<&Space>, bool)> = Mutex::new((None, false));
        let (space, served) = &mut *SPACE.lock();
        let space = match *space {
            Some(space) => space,
            None => *space.insert(Box::leak(Box::new(Self::reserve(config)?))),
        };
        if !*served {
            service::start(space)?;
            *served = true;
        }
        space.check(config).map(|()| space)
    }

    fn reserve(config: SpaceConfig) -> Result<Self> {
        let (base, bytes) =
            (config.base.unwrap_or(DEFAULT_BASE), config.span.unwrap_or(DEFAULT_SPAN));
        for (name, value) in [("base (UVM_BASE)", base), ("span (UVM_SPAN)", bytes)] {
            if value == 0 || !value.is_multiple_of(CHUNK_SIZE) || value >= 1 << 56 {
                fail!(
                    InvalidValue,
                    "the {name} must be a multiple of 2 MiB, above 0 and below 2^56, not {value:#x}"
                );
            }
        }
        if base + bytes > ADDRESS_LIMIT {
            fail!(
                InvalidValue,
                "{} at {base:#x} end beyond a process's addresses: lower UVM_BASE or UVM_SPAN",
                Bytes(bytes)
            );
        }
        let faults = pages::open(config.user_mode_only)?;
        let span = Span::covering(base..base + bytes);
        let doing = format!("reserving {} at {base:#x}", Bytes(bytes));
        memory::reserve(span).map_err(|errno| match errno {
            Errno::EEXIST => ErrorKind::Unavailable.error(format_args!(
                "{doing}: something else is mapped there, as under a sanitizer: \
                 choose other addresses with UVM_BASE and UVM_SPAN"
            )),
            _ => sys::explain(doing, errno),
        })?;
        watch_for_forks();
        let table = Table { free: [span.range()].into(), ..Table::default() };
        Ok(Self { span, faults, table: Mutex::new(table) })
    }

    fn check(&self, config: SpaceConfig) -> Result<()> {
        let Range { start, end } = self.span.addresses();
        if config.base.is_some_and(|base| base != start)
            || config.span.is_some_and(|span| span != end - start)
        {
            fail!(
                InvalidOperation,
                "an earlier runtime fixed the addresses at {start:#x}..{end:#x}"
            );
        }
        if config.user_mode_only && !self.is_user_mode_only() {
            fail!(InvalidOperation, "user-mode-only must be set on the process's first runtime");
        }
        Ok(())
    }

    pub(crate) fn span(&self) -> Span {
        self.span
    }

    pub(crate) fn faults(&self) -> &dyn FaultSource {
        &*self.faults
    }

    /// Whether the faults of system calls go unserved, as they do for ordinary users.
    pub(crate) fn is_user_mode_only(&self) -> bool {
        self.faults.is_user_mode_only()
    }

    /// A page table for one engine, and the mover that it uses: `wanted`, or else the best one.
    pub(crate) fn page_table(
        &'static self,
        wanted: Option<Mover>,
        lanes: Arc<Gang>,
    ) -> Result<(Arc<dyn PageTable>, Mover)> {
        self.faults.page_table(wanted, lanes)
    }

    /// Takes `count` chunks whose faults go to `owner`.
    pub(crate) fn take_managed(&self, count: usize, owner: Weak<dyn Owner>) -> Result<Span> {
        let mut table = self.table.lock();
        let gap = table.gaps().find(|gap| gap.len() >= count);
        let span = Span::new(gap.ok_or_else(|| table.exhausted(count))?.start(), count);
        self.open_managed(&mut table, span, owner)
    }

    /// The same, within a slice. A new one is cut if need be, which `claim` reserves on the GPU.
    pub(crate) fn take_sliced(
        &self,
        count: usize,
        owner: Weak<dyn Owner>,
        claim: impl FnOnce(Span) -> Result<SliceGuard>,
    ) -> Result<Span> {
        let mut table = self.table.lock();
        let mut gaps =
            table.slices.iter().flat_map(|slice| slice.free.iter().cloned().map(Span::from));
        let gap = gaps.find(|gap| gap.len() >= count);
        let start = gap.map_or_else(|| table.cut_slice(count, claim), Ok)?.start();
        self.open_managed(&mut table, Span::new(start, count), owner)
    }

    fn open_managed(&self, table: &mut Table, span: Span, owner: Weak<dyn Owner>) -> Result<Span> {
        table.claim(span, || self.faults.watch(span))?;
        table.owners.insert(span.start(), (span, owner));
        Ok(span)
    }

    /// Takes addresses for `bytes` of ordinary memory, which never faults to us.
    pub(crate) fn take_plain(&self, bytes: usize) -> Result<Span> {
        self.take_plain_within(self.span, bytes)
    }

    /// The same, from the highest free addresses in `bounds`.
    pub(crate) fn take_plain_within(&self, bounds: Span, bytes: usize) -> Result<Span> {
        let count = bytes.div_ceil(CHUNK_SIZE);
        let mut table = self.table.lock();
        let gap = table.gaps().map(|gap| gap.intersection(bounds)).rfind(|gap| gap.len() >= count);
        let span = Span::new(gap.ok_or_else(|| table.exhausted(count))?.end().before(count), count);
        table.claim(span, || memory::open(span))?;
        if bytes < CHUNK_SIZE {
            memory::use_small_pages(span);
        }
        Ok(span)
    }

    /// Makes `span` inaccessible, without freeing its addresses until it is released.
    ///
    /// # Safety
    ///
    /// As [`release`](Self::release).
    #[allow(dead_code, reason = "no device reaches host memory in place yet")]
    pub(crate) unsafe fn close(&self, span: Span) {
        let mut table = self.table.lock();
        // SAFETY: passed on to the caller.
        if unsafe { memory::reset(span) }.is_ok() {
            table.owners.remove(&span.start());
        }
        drop(table);
        self.faults.wake(span);
    }

    /// Makes `span` inaccessible and free for reuse.
    ///
    /// # Safety
    ///
    /// The caller took `span`, and nothing refers to its contents.
    pub(crate) unsafe fn release(&self, span: Span) {
        let mut table = self.table.lock();
        table.owners.remove(&span.start());
        // SAFETY: passed on to the caller.
        unsafe { table.recycle(span) };
        drop(table);
        self.faults.wake(span);
    }

    /// Whether any of `span` is in the space and is not ordinary memory.
    pub(crate) fn is_managed_or_free(&self, span: Span) -> bool {
        let table = self.table.lock();
        let below = table.owners.range(..span.end()).next_back();
        below.is_some_and(|(_, (managed, _))| managed.overlaps(span))
            || table.free.overlaps(&span.range())
            || table.slices.iter().any(|slice| slice.span.overlaps(span))
    }

    /// The engine that serves faults on `chunk`.
    pub(crate) fn owner(&self, chunk: Chunk) -> Option<Arc<dyn Owner>> {
        let table = self.table.lock();
        if table.stranded.iter().any(|span| span.contains(chunk)) {
            die(format_args!("{chunk:?} was touched after it was freed"));
        }
        let (_, (span, owner)) = table.owners.range(..=chunk).next_back()?;
        span.contains(chunk).then(|| owner.upgrade())?
    }
}

impl Table {
    fn gaps(&self) -> impl DoubleEndedIterator<Item = Span> {
        self.free.iter().cloned().map(Span::from)
    }

    fn exhausted(&self, count: usize) -> Error {
        ErrorKind::OutOfResources.error(format_args!(
            "no {} of addresses are free in one piece; the largest piece is {} (UVM_SPAN sets how many there are)",
            Bytes(count.saturating_mul(CHUNK_SIZE)),
            Bytes(self.gaps().map(Span::bytes).max().unwrap_or(0)),
        ))
    }

    /// Where `span` is listed while it is free.
    fn free_set(&mut self, span: Span) -> &mut RangeSet<Chunk> {
        let slice = self.slices.iter_mut().find(|slice| slice.span.overlaps(span));
        slice.map_or(&mut self.free, |slice| &mut slice.free)
    }

    /// Sets aside a slice of at least `count` chunks.
    fn cut_slice(
        &mut self,
        count: usize,
        claim: impl FnOnce(Span) -> Result<SliceGuard>,
    ) -> Result<Span> {
        let least = count.next_multiple_of(SLICE_GRAIN);
        let aligned = |gap: Span| {
            let start = gap.start().address().next_multiple_of(SLICE_GRAIN * CHUNK_SIZE);
            Span::from(Chunk::containing(start)..gap.end())
        };
        let gap = self
            .gaps()
            .map(aligned)
            .find(|gap| gap.len() >= least)
            .ok_or_else(|| self.exhausted(least))?;
        let span = Span::new(
            gap.start(),
            if gap.len() >= 2 * USUAL_SLICE { least.max(USUAL_SLICE) } else { least },
        );

        // The driver takes only addresses that the CPU has not mapped. It leaves a placeholder
        // there, which our own reservation then replaces.
        let explain = |errno| sys::explain("cutting a slice for the GPU", errno);
        // SAFETY: the span is free.
        unsafe { memory::unmap(span) }.map_err(explain)?;
        self.free.remove(span.range());
        let claimed = claim(span)
            .map(|_claim| self.slices.push(Slice { span, free: RangeSet::new(), _claim }));
        // SAFETY: it has not been handed out, and the placeholder has no contents.
        unsafe { self.recycle(span) };
        if self.stranded.contains(&span) {
            Err(explain(Errno::ENOMEM))
        } else {
            claimed.map(|()| span)
        }
    }

    /// Takes the free `span` out of the table, provided that `open` succeeds.
    fn claim(&mut self, span: Span, open: impl FnOnce() -> Result<(), Errno>) -> Result<()> {
        self.free_set(span).remove(span.range());
        open().map_err(|errno| {
            let error = sys::explain("mapping its addresses", errno);
            // SAFETY: the span was free, and has not been handed out.
            unsafe { self.recycle(span) };
            error
        })
    }

    /// # Safety
    ///
    /// As [`Space::release`].
    unsafe fn recycle(&mut self, span: Span) {
        self.stranded.push(span);
        while let Some(&span) = self.stranded.last() {
            // SAFETY: every stranded span came through this function.
            if unsafe { memory::reset(span) }.is_err() {
                // SAFETY: as above. This needs no new mapping, and at least returns the memory.
                _ = unsafe { memory::drop_pages(span) };
                break;
            }
            self.stranded.pop();
            self.free_set(span).insert(span.range());
        }
    }
}
