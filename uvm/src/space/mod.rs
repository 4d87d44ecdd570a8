//! The process's reserved addresses: which are free, and who serves the faults of the others.
//!
//! Free addresses are inaccessible, so touching one is an ordinary SIGSEGV. Managed allocations
//! grow from the bottom and force-host ones from the top, which keeps the slices that a GPU needs
//! in one piece.

#![allow(unsafe_code)]

mod free;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use self::free::FreeRanges;
use crate::gang::Gang;
use crate::pages::{self, Fault, FaultSource, Faults, Mover, PageTable};
use crate::sys::thread::{die, watch_for_forks};
use crate::sys::{self, Errno, memory};
use crate::{
    Bytes, CHUNK_SIZE, Chunk, Config, Error, ErrorKind, GIB, Result, Span, TIB, fail, service,
};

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
    pub(crate) faults: Option<Faults>,
    pub(crate) user_mode_only: bool,
}

impl From<&Config> for SpaceConfig {
    fn from(&Config { base, span, faults, user_mode_only, .. }: &Config) -> Self {
        Self { base, span, faults, user_mode_only }
    }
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
    /// This lock is held across system calls and a driver's calls, so no fault waits for it.
    addresses: Mutex<Addresses>,
    /// What is taken and is not ordinary memory, by first chunk. It is locked after `addresses`.
    tenants: Mutex<BTreeMap<Chunk, (Span, Tenant)>>,
}

#[derive(Debug)]
enum Tenant {
    Managed(Weak<dyn Owner>),
    /// The span is inaccessible, and not yet free.
    Closed,
    /// The span was given up, but there was no mapping left to make it inaccessible with.
    Stranded,
}

/// A device's own reservation of a slice, which lasts as long as this does.
pub(crate) type SliceGuard = Box<dyn std::fmt::Debug + Send>;

#[derive(Debug, Default)]
struct Addresses {
    /// What is free outside the slices.
    free: FreeRanges,
    /// The addresses that a GPU has reserved too, by first chunk. They serve only runtimes that
    /// have one, for the life of the process.
    slices: BTreeMap<Chunk, (Span, SliceGuard)>,
    free_in_slices: FreeRanges,
    /// Released spans that become free once they can be made inaccessible.
    stranded: Vec<Span>,
}

static SPACE: OnceLock<Space> = OnceLock::new();

/// Whether `address` lies in the process's space, if it has one.
pub fn is_in_space(address: usize) -> bool {
    SPACE.get().is_some_and(|space| space.span.contains(Chunk::containing(address)))
}

/// Whether `address` is in the space, and is not ordinary memory.
pub fn is_managed_or_free(address: usize) -> bool {
    SPACE.get().is_some_and(|space| space.is_managed_or_free(Chunk::containing(address).into()))
}

impl Space {
    /// The process's space, reserved on first use. It is never given up (invariant 5).
    pub(crate) fn get(config: SpaceConfig) -> Result<&'static Self> {
        static SERVED: Mutex<bool> = Mutex::new(false);
        let mut served = SERVED.lock();
        let space = match SPACE.get() {
            Some(space) => space,
            None => Self::reserve(config).map(|space| SPACE.get_or_init(|| space))?,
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
        let span = Span::covering(base..base + bytes);
        let doing = format!("reserving {} at {base:#x}", Bytes(bytes));
        memory::reserve(span).map_err(|errno| match errno {
            Errno::EEXIST => ErrorKind::Unavailable.error(format_args!(
                "{doing}: something else is mapped there, as under a sanitizer: \
                 choose other addresses with UVM_BASE and UVM_SPAN"
            )),
            _ => sys::explain(doing, errno),
        })?;
        // SAFETY: the span has just been reserved.
        let unreserve = |_: &Error| _ = unsafe { memory::unmap(span) };
        let faults =
            pages::open(span, config.faults, config.user_mode_only).inspect_err(unreserve)?;
        watch_for_forks();
        let mut addresses = Addresses::default();
        addresses.free.insert(span);
        Ok(Self { span, faults, addresses: Mutex::new(addresses), tenants: Mutex::default() })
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
        if config.faults.is_some_and(|faults| faults != self.faults.kind()) {
            fail!(InvalidOperation, "an earlier runtime chose {} for faults", self.faults.kind());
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
        let mut addresses = self.addresses.lock();
        let gap = addresses.free.fitting(count).next().ok_or_else(|| addresses.exhausted(count))?;
        self.open_managed(&mut addresses, Span::new(gap.start(), count), owner)
    }

    /// The same, within a slice. A new one is cut if need be, which `reserve` reserves on the GPU.
    pub(crate) fn take_sliced(
        &self,
        count: usize,
        owner: Weak<dyn Owner>,
        reserve: impl FnOnce(Span) -> Result<SliceGuard>,
    ) -> Result<Span> {
        let mut addresses = self.addresses.lock();
        let gap = addresses.free_in_slices.fitting(count).next();
        let gap = gap.map_or_else(|| self.cut_slice(&mut addresses, count, reserve), Ok)?;
        self.open_managed(&mut addresses, Span::new(gap.start(), count), owner)
    }

    /// Takes addresses for `bytes` of ordinary memory, whose faults the kernel serves.
    pub(crate) fn take_plain(&self, bytes: usize) -> Result<Span> {
        self.take_plain_below(self.span.end(), bytes)
    }

    /// The same, from the highest free addresses below `limit`.
    pub(crate) fn take_plain_below(&self, limit: Chunk, bytes: usize) -> Result<Span> {
        let count = bytes.div_ceil(CHUNK_SIZE);
        let mut addresses = self.addresses.lock();
        let span =
            addresses.free.highest(count, limit).ok_or_else(|| addresses.exhausted(count))?;
        self.open(&mut addresses, span, memory::open)?;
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
    pub(crate) unsafe fn close(&self, span: Span) {
        // SAFETY: passed on to the caller.
        unsafe { self.shut(span) };
        self.faults.wake(span);
    }

    /// Makes `span` inaccessible and free for reuse.
    ///
    /// # Safety
    ///
    /// The caller took `span`, and nothing refers to its contents.
    pub(crate) unsafe fn release(&self, span: Span) {
        // SAFETY: passed on to the caller.
        unsafe { self.recycle(&mut self.addresses.lock(), span) };
        self.faults.wake(span);
    }

    /// Whether any of `span` is in the space and is not ordinary memory.
    pub(crate) fn is_managed_or_free(&self, span: Span) -> bool {
        let addresses = self.addresses.lock();
        addresses.free.overlaps(span)
            || overlapping(&addresses.slices, span).is_some()
            || overlapping(&self.tenants.lock(), span).is_some()
    }

    /// Whoever serves faults on `chunk`.
    pub(crate) fn owner(&self, chunk: Chunk) -> Option<Arc<dyn Owner>> {
        match overlapping(&self.tenants.lock(), chunk.into())? {
            Tenant::Managed(owner) => owner.upgrade(),
            Tenant::Closed => None,
            Tenant::Stranded => die(format_args!("{chunk:?} was touched after it was freed")),
        }
    }

    fn open_managed(
        &self,
        addresses: &mut Addresses,
        span: Span,
        owner: Weak<dyn Owner>,
    ) -> Result<Span> {
        self.open(addresses, span, |span| self.faults.watch(span))?;
        self.tenants.lock().insert(span.start(), (span, Tenant::Managed(owner)));
        Ok(span)
    }

    /// Takes the free `span`, provided that `open` can make it accessible.
    fn open(
        &self,
        addresses: &mut Addresses,
        span: Span,
        open: impl FnOnce(Span) -> Result<(), Errno>,
    ) -> Result<()> {
        addresses.list_for(span).remove(span);
        open(span).map_err(|errno| {
            let error = sys::explain("mapping its addresses", errno);
            // SAFETY: the span was free, and has not been handed out.
            unsafe { self.recycle(addresses, span) };
            error
        })
    }

    /// Sets aside a slice of at least `count` chunks.
    fn cut_slice(
        &self,
        addresses: &mut Addresses,
        count: usize,
        reserve: impl FnOnce(Span) -> Result<SliceGuard>,
    ) -> Result<Span> {
        let span = addresses.place_slice(count)?;
        // The driver takes only addresses that the CPU has not mapped. It leaves a placeholder
        // there, which our own reservation then replaces.
        let explain = |errno| sys::explain("cutting a slice for the GPU", errno);
        // SAFETY: the span is free.
        unsafe { memory::unmap(span) }.map_err(explain)?;
        addresses.free.remove(span);
        let reserved = reserve(span).map(|guard| {
            addresses.slices.insert(span.start(), (span, guard));
            addresses.free_in_slices.fence(span);
        });
        // SAFETY: it has not been handed out, and the placeholder has no contents.
        unsafe { self.recycle(addresses, span) };
        if addresses.stranded.last() == Some(&span) {
            return Err(explain(Errno::ENOMEM));
        }
        reserved.map(|()| span)
    }

    /// Frees `span`, and then the stranded spans, for as long as they can be made inaccessible.
    ///
    /// # Safety
    ///
    /// As [`release`](Self::release).
    unsafe fn recycle(&self, addresses: &mut Addresses, span: Span) {
        addresses.stranded.push(span);
        // SAFETY: every stranded span came through this function.
        while let Some(span) = addresses.stranded.pop_if(|span| unsafe { self.shut(*span) }) {
            self.tenants.lock().remove(&span.start());
            addresses.list_for(span).insert(span);
        }
    }

    /// Drops the contents of `span`, and says whether it could be made inaccessible too.
    ///
    /// # Safety
    ///
    /// As [`release`](Self::release).
    unsafe fn shut(&self, span: Span) -> bool {
        self.faults.unwatch(span);
        // SAFETY: passed on to the caller.
        let inaccessible = unsafe { memory::reset(span) }.is_ok();
        if !inaccessible {
            // SAFETY: as above. This needs no new mapping, and at least returns the memory.
            _ = unsafe { memory::drop_pages(span) };
        }
        let tenant = if inaccessible { Tenant::Closed } else { Tenant::Stranded };
        self.tenants.lock().insert(span.start(), (span, tenant));
        inaccessible
    }
}

impl Addresses {
    /// Where `span` is listed while it is free.
    fn list_for(&mut self, span: Span) -> &mut FreeRanges {
        let sliced = overlapping(&self.slices, span).is_some();
        if sliced { &mut self.free_in_slices } else { &mut self.free }
    }

    /// Free addresses for a slice of at least `count` chunks.
    fn place_slice(&self, count: usize) -> Result<Span> {
        let least = count.next_multiple_of(SLICE_GRAIN);
        let aligned = |gap: Span| {
            let start = gap.start().address().next_multiple_of(SLICE_GRAIN * CHUNK_SIZE);
            Span::from(Chunk::containing(start)..gap.end())
        };
        let gap = self.free.fitting(least).map(aligned).find(|gap| gap.len() >= least);
        let gap = gap.ok_or_else(|| self.exhausted(least))?;
        let roomy = gap.len() >= 2 * USUAL_SLICE;
        Ok(Span::new(gap.start(), if roomy { least.max(USUAL_SLICE) } else { least }))
    }

    fn exhausted(&self, count: usize) -> Error {
        ErrorKind::OutOfResources.error(format_args!(
            "no {} of addresses are free in one piece; the largest piece is {} (UVM_SPAN sets how many there are)",
            Bytes(count.saturating_mul(CHUNK_SIZE)),
            Bytes(self.free.longest() * CHUNK_SIZE),
        ))
    }
}

/// The last entry that overlaps `span`, in a map of disjoint spans by their first chunks.
fn overlapping<T>(map: &BTreeMap<Chunk, (Span, T)>, span: Span) -> Option<&T> {
    let (_, (last, value)) = map.range(..span.end()).next_back()?;
    last.overlaps(span).then_some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Idle;

    impl Owner for Idle {
        fn serve(&self, _: Fault) {}
    }

    /// A space of its own, which no fault service reads.
    fn space_at(base: usize, bytes: usize) -> Space {
        let config = SpaceConfig { base: Some(base), span: Some(bytes), ..SpaceConfig::default() };
        Space::reserve(config).unwrap()
    }

    #[test]
    fn a_closed_span_has_no_owner_and_is_not_reused_until_it_is_released() {
        let (space, owner) = (space_at(32 * TIB, CHUNK_SIZE), Arc::new(Idle));
        let take = || space.take_managed(1, Arc::<Idle>::downgrade(&owner));
        let span = take().unwrap();
        assert!(space.owner(span.start()).is_some());
        // SAFETY: the span was taken here, and is never touched.
        unsafe { space.close(span) };
        assert!(space.owner(span.start()).is_none() && space.is_managed_or_free(span));
        assert_eq!(take().unwrap_err().kind(), ErrorKind::OutOfResources);
        // SAFETY: as above.
        unsafe { space.release(span) };
        assert_eq!(take(), Ok(span));
    }

    #[test]
    fn an_allocation_never_straddles_slices_and_a_slow_driver_hides_no_owner() {
        let (space, owner) = (space_at(33 * TIB, 8 * GIB), Arc::new(Idle));
        let reserve = |slice: Span| -> Result<SliceGuard> {
            let is_second = slice.start() != space.span().start();
            assert_eq!(space.owner(space.span().start()).is_some(), is_second);
            Ok(Box::new(()))
        };
        let take = |count| space.take_sliced(count, Arc::<Idle>::downgrade(&owner), reserve);
        let spans = [SLICE_GRAIN; 2].map(|count| take(count).unwrap());
        assert_eq!(spans[0].end(), spans[1].start());
        // SAFETY: the spans were taken here, and are never touched.
        spans.into_iter().for_each(|span| unsafe { space.release(span) });
        assert_eq!(take(SLICE_GRAIN + 1).unwrap_err().kind(), ErrorKind::OutOfResources);
        assert_eq!(take(SLICE_GRAIN), Ok(spans[0]));
    }
}
