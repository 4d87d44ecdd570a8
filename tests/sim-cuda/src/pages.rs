//! Pinned host pages, which the GPU keeps reaching wherever the CPU moves them.
//!
//! Each pin records where its pages are now. Work on the GPU holds a [`Steady`] guard while it
//! touches them, and a system call that moves or drops them waits for those guards. Pages that the
//! CPU drops are first copied to an area of their own, so the GPU goes on seeing the old bytes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use parking_lot::{RwLock, RwLockReadGuard};

use crate::os::{self, Area, PAGE};
use crate::overlap;

static PINS: RwLock<Pins> = RwLock::new(Pins(BTreeMap::new()));
/// The process that pinned pages. A forked child must not take the lock, which may be held.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// The runs of each pin, in order of their GPU addresses.
struct Pins(BTreeMap<u64, Vec<Run>>);

/// Pinned pages that are consecutive for both sides.
#[derive(Clone)]
struct Run {
    /// The address at which the GPU sees the first byte.
    gpu: usize,
    /// Where the CPU has the bytes now.
    cpu: Range<usize>,
    /// False while the CPU has made them inaccessible, which the simulation cannot see through.
    is_open: bool,
    /// Owns the bytes once the program has dropped them.
    _orphanage: Option<Arc<Area>>,
}

/// Keeps track of some pages until it is dropped.
#[derive(Debug)]
pub(crate) struct Pin(u64);

impl Pin {
    /// Pins the pages that are at `range` now.
    pub(crate) fn new(range: Range<usize>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Relaxed);
        OWNER.store(std::process::id(), Relaxed);
        PINS.write().0.insert(
            id,
            vec![Run { gpu: range.start, cpu: range, is_open: true, _orphanage: None }],
        );
        Self(id)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        PINS.write().0.remove(&self.0);
    }
}

/// While this lives, no pinned page moves.
pub(crate) struct Steady(RwLockReadGuard<'static, Pins>);

impl Steady {
    pub(crate) fn new() -> Self {
        Self(PINS.read())
    }

    /// The GPU addresses of the run of `pin` that holds `address`, and where the CPU has that run.
    pub(crate) fn locate(&self, pin: &Pin, address: usize) -> (Range<usize>, usize) {
        let run = self.run(pin, address);
        (run.gpu..run.gpu + run.cpu.len(), run.cpu.start)
    }

    /// Whether that run can be reached now.
    pub(crate) fn is_open(&self, pin: &Pin, address: usize) -> bool {
        self.run(pin, address).is_open
    }

    fn run(&self, pin: &Pin, address: usize) -> &Run {
        let runs = &self.0.0[&pin.0];
        &runs[runs.partition_point(|run| run.gpu <= address) - 1]
    }
}

impl Pins {
    fn within<'a>(&'a self, range: &'a Range<usize>) -> impl Iterator<Item = Range<usize>> + 'a {
        let runs = self.0.values().flatten().filter(|run| overlap(&run.cpu, range));
        runs.map(|run| run.cpu.start.max(range.start)..run.cpu.end.min(range.end))
    }

    /// Records that the pages at `from` now begin at `to`.
    fn relocate(&mut self, from: &Range<usize>, to: usize, orphanage: Option<&Arc<Area>>) {
        let split = |run: &Run| {
            let [start, end] = [from.start, from.end].map(|a| a.clamp(run.cpu.start, run.cpu.end));
            let part = |cpu: Range<usize>| Run {
                gpu: run.gpu + (cpu.start - run.cpu.start),
                cpu,
                ..run.clone()
            };
            let mut moved = part(start..end);
            if start < end {
                moved.cpu = to + (start - from.start)..to + (end - from.start);
                moved._orphanage = orphanage.cloned();
            }
            [part(run.cpu.start..start), moved, part(end..run.cpu.end)]
        };
        for runs in self.0.values_mut() {
            if runs.iter().any(|run| overlap(&run.cpu, from)) {
                *runs = runs.iter().flat_map(split).filter(|run| !run.cpu.is_empty()).collect();
            }
        }
    }

    /// Gives the pinned pages in `range` a place of their own, because the CPU is dropping them.
    fn orphan(&mut self, range: &Range<usize>) {
        while let Some(pinned) = { self.within(range).next() } {
            let pages = pinned.start / PAGE * PAGE..pinned.end.next_multiple_of(PAGE);
            let area = Arc::new(Area::memory(pages.len()).expect("the host has memory left"));
            // SAFETY: pinned pages are mapped where their run says, and the area is new.
            unsafe { os::pointer(area.start).copy_from(os::pointer(pages.start), pages.len()) };
            self.relocate(&pages, area.start, Some(&area));
        }
    }
}

/// Makes a system `call` that makes the pages at `range` accessible, or not.
pub(crate) fn follow_access<E>(
    range: Range<usize>,
    is_open: bool,
    call: impl FnOnce() -> Result<usize, E>,
) -> Result<usize, E> {
    if OWNER.load(Relaxed) != std::process::id() || PINS.read().within(&range).next().is_none() {
        return call();
    }
    let mut pins = PINS.write();
    let outcome = call()?;
    // This splits the runs at the ends of the range.
    pins.relocate(&range, range.start, None);
    let runs = pins.0.values_mut().flatten().filter(|run| overlap(&run.cpu, &range));
    runs.for_each(|run| run.is_open = is_open);
    Ok(outcome)
}

/// Makes a system `call` that drops the pages at `dropped` and moves those at `moved` to the
/// address that it returns.
pub(crate) fn follow<E>(
    dropped: &[Range<usize>],
    moved: Range<usize>,
    call: impl FnOnce() -> Result<usize, E>,
) -> Result<usize, E> {
    let is_pinned = |range| !Range::is_empty(range) && PINS.read().within(range).next().is_some();
    if OWNER.load(Relaxed) != std::process::id() || !dropped.iter().chain([&moved]).any(is_pinned) {
        return call();
    }
    let mut pins = PINS.write();
    let is_dropped = |run: &Run| dropped.iter().any(|range| overlap(&run.cpu, range));
    let affected = pins.0.iter().filter(|(_, runs)| runs.iter().any(is_dropped));
    let before: Vec<_> = affected.map(|(&id, runs)| (id, runs.clone())).collect();
    dropped.iter().filter(|range| !range.is_empty()).for_each(|range| pins.orphan(range));
    let outcome = call();
    match outcome {
        Ok(to) if !moved.is_empty() => pins.relocate(&moved, to, None),
        Ok(_) => {}
        Err(_) => pins.0.extend(before),
    }
    outcome
}
