//! One runtime's memory: its pools, the state of its chunks, and everything that moves them.
//!
//! One lock guards the state and every change to the page table, so the two always agree. Only
//! copying happens outside it, on chunks that are marked busy meanwhile. Whoever needs a busy chunk
//! sleeps until the next wave of copies lands.
//!
//! A fault goes from `service` to [`fault`], which decides where the chunk should be. A [`job`]
//! brings it there, making room through [`evict`], and [`pages`] maps it.

mod allocation;
mod budget;
mod evict;
mod fault;
mod job;
mod loan;
mod pages;
mod pools;
mod progress;
mod requests;
mod run;
mod setup;
mod state;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Condvar, Mutex, MutexGuard};

pub use allocation::{Allocation, Piece, Placement};
pub use loan::{Borrower, Loan};
pub use requests::{Hold, Prefetch};
pub use run::Run;

use self::state::ChunkState;
use crate::advice::HintMap;
use crate::device::Memory;
use crate::journal::Journal;
use crate::pages::{Fault, PageTable};
use crate::policy::ReadAheadPolicy;
use crate::space::Space;
use crate::sys::thread::{die, forked};
use crate::trace::Tracer;
use crate::{Chunk, Counters, DeviceInfo, Location, Mover, Result, Span, ThreadId, fail};

/// The memory manager of one runtime.
pub struct Engine {
    space: &'static Space,
    mover: Mover,
    pages: Arc<dyn PageTable>,
    /// By [`Location::slot`].
    memories: Vec<Box<dyn Memory>>,
    devices: Vec<DeviceInfo>,
    /// The largest read-ahead window.
    read_ahead: usize,
    policy_failures: Arc<AtomicU64>,
    tracer: Tracer,
    state: Mutex<State>,
    /// Signalled when a chunk stops being busy, wanted, held or lent.
    changed: Condvar,
}

struct State {
    /// Managed allocations, by first chunk.
    allocations: BTreeMap<Chunk, Span>,
    /// Allocations that are being freed, once the copies in flight have landed.
    dying: Vec<Span>,
    /// Only the chunks that differ from an untouched one.
    chunks: BTreeMap<Chunk, ChunkState>,
    /// By [`Location::slot`], the chunks that are [exposed](ChunkState::exposed) there.
    exposed: Vec<BTreeSet<Chunk>>,
    hints: HintMap,
    pools: Vec<pools::DevicePool>,
    workers: HashMap<ThreadId, usize>,
    read_ahead: Box<dyn ReadAheadPolicy>,
    /// Busy chunks that a fault is waiting for. The fault goes next.
    wanted: Vec<Chunk>,
    /// Faults that wait for a loan to end.
    deferred: Vec<Fault>,
    /// How many there are, which mostly spares a launch from looking for them.
    holds: usize,
    loans: loan::Loans,
    progress: progress::Progress,
    journal: Journal,
}

impl Engine {
    /// The devices, in the order that they are numbered.
    pub fn devices(&self) -> &[DeviceInfo] {
        &self.devices
    }

    /// The mover in use.
    pub fn mover(&self) -> Mover {
        self.mover
    }

    /// The addresses that the process has reserved.
    pub fn addresses(&self) -> Range<usize> {
        self.space.span().addresses()
    }

    /// Whether the faults of system calls go unserved, as they do for ordinary users.
    pub fn is_user_mode_only(&self) -> bool {
        self.space.is_user_mode_only()
    }

    /// What has happened so far.
    pub fn counters(&self) -> Counters {
        let mut counters = self.lock().map(|engine| engine.journal.counters()).unwrap_or_default();
        counters.policy_failures = self.policy_failures.load(Ordering::Relaxed);
        counters
    }

    /// Where its events are recorded.
    pub fn tracer(&self) -> &Tracer {
        &self.tracer
    }

    /// Fails unless `location` exists.
    pub fn check_location(&self, location: Location) -> Result<()> {
        match location {
            Location::Device(device) if device >= self.devices.len() => {
                fail!(
                    InvalidValue,
                    "there is no {location}: the runtime has {}",
                    self.devices.len()
                )
            }
            _ => Ok(()),
        }
    }

    /// Fails in a forked child, where nothing of the engine may be used.
    pub fn check_process() -> Result<()> {
        if forked() {
            fail!(
                InvalidOperation,
                "managed memory does not survive fork: start the child with exec or spawn"
            );
        }
        Ok(())
    }

    fn lock(&self) -> Result<Locked<'_>> {
        Self::check_process()?;
        let mut locked = Locked::new(self, self.state.lock());
        locked.settle();
        Ok(locked)
    }

    /// The caller must [settle](Locked::settle) before it looks at any chunk.
    fn try_lock_unsettled(&self) -> Option<Locked<'_>> {
        Self::check_process().ok()?;
        Some(Locked::new(self, self.state.try_lock()?))
    }

    fn memory(&self, location: Location) -> &dyn Memory {
        &*self.memories[location.slot()]
    }

    fn is_mappable(&self, location: Location) -> bool {
        self.memory(location).shape().mappable
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("devices", &self.devices).finish_non_exhaustive()
    }
}

/// An engine with its lock held. The methods that let go of it for a while say so.
struct Locked<'a> {
    engine: &'a Engine,
    state: MutexGuard<'a, State>,
    unwinding: bool,
}

impl<'a> Locked<'a> {
    fn new(engine: &'a Engine, state: MutexGuard<'a, State>) -> Self {
        Self { engine, state, unwinding: std::thread::panicking() }
    }

    /// Unlocks until the state has changed.
    fn wait(&mut self) {
        self.engine.changed.wait(&mut self.state);
        self.settle();
    }

    fn announce(&self) {
        self.engine.changed.notify_all();
    }

    fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        let returned = MutexGuard::unlocked(&mut self.state, work);
        self.settle();
        returned
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        // Chunks may be half moved or busy for good. Going on could lose writes or hang faults.
        if std::thread::panicking() && !self.unwinding {
            die("the migration engine panicked");
        }
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl State {
    /// The managed allocation that `chunk` belongs to.
    fn allocation_of(&self, chunk: Chunk) -> Option<Span> {
        let (_, &span) = self.allocations.range(..=chunk).next_back()?;
        span.contains(chunk).then_some(span)
    }

    /// The same, unless it is being freed. Nothing may start to move a chunk that has none.
    fn live_allocation_of(&self, chunk: Chunk) -> Option<Span> {
        self.allocation_of(chunk).filter(|span| !self.dying.contains(span))
    }

    fn chunk(&self, chunk: Chunk) -> &ChunkState {
        self.chunks.get(&chunk).unwrap_or(&ChunkState::UNTOUCHED)
    }

    /// The chunks of `span` that are not simply untouched.
    fn chunks_in(&self, span: Span) -> impl Iterator<Item = (Chunk, &ChunkState)> {
        self.chunks.range(span.range()).map(|(&chunk, state)| (chunk, state))
    }

    /// Changes a chunk's state, and keeps the indexes true.
    fn update<R>(&mut self, chunk: Chunk, change: impl FnOnce(&mut ChunkState) -> R) -> R {
        let state = self.chunks.entry(chunk).or_insert(ChunkState::UNTOUCHED);
        let result = reindexing(&mut self.exposed, chunk, state, change);
        if state.is_untouched() {
            self.chunks.remove(&chunk);
        }
        result
    }

    /// The same for every chunk of `span`, in no particular order, without looking each one up.
    fn update_all(&mut self, span: Span, mut change: impl FnMut(Chunk, &mut ChunkState)) {
        let (mut next, mut gaps, mut emptied) = (span.start(), Vec::new(), Vec::new());
        for (&chunk, state) in self.chunks.range_mut(span.range()) {
            gaps.extend((next < chunk).then(|| Span::from(next..chunk)));
            next = chunk.after(1);
            reindexing(&mut self.exposed, chunk, state, |state| change(chunk, state));
            emptied.extend(state.is_untouched().then_some(chunk));
        }
        emptied.iter().for_each(|chunk| _ = self.chunks.remove(chunk));
        for chunk in gaps.into_iter().chain([Span::from(next..span.end())]).flat_map(Span::iter) {
            self.update(chunk, |state| change(chunk, state));
        }
    }
}

fn reindexing<R>(
    exposed: &mut [BTreeSet<Chunk>],
    chunk: Chunk,
    state: &mut ChunkState,
    change: impl FnOnce(&mut ChunkState) -> R,
) -> R {
    let before = state.exposed();
    let result = change(state);
    let after = state.exposed();
    if before != after {
        before.map(|place| exposed[place.slot()].remove(&chunk));
        after.map(|place| exposed[place.slot()].insert(chunk));
    }
    result
}
