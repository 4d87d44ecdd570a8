//! Plain memory: what a program that knows nothing of uvm gets from `cuMemAlloc` or `cuMemCreate`.
//!
//! Only the GPU reaches it, so it needs no frames and never faults. A *store* is one allocation's
//! memory, and may be mapped at any number of addresses. It is cut into extents, each backed by a
//! block on the card or by a block on the host, its *home*. Kernels and the driver's copies reach
//! either, so where an extent is decides only speed.
//!
//! | Part | Job |
//! |---|---|
//! | `launch` | What tells launches, and their arguments, apart |
//! | `table` | The stores, their extents and mappings, and what a pointer may lead to |
//! | `supply` | Blocks, within the engine's capacity and the limit on host memory |
//! | `costs` | Timing launches that reach the host, to learn which of them reuse their data |
//! | `forecast` | From past launches to the extents that should change places. It is pure |
//! | `exchange` | Moving those extents, in both directions at once, while the GPU is idle |
//! | `snapshots` | Copies on the card, which show what a victim need not send back |

#![allow(unsafe_code)]

mod costs;
mod exchange;
mod forecast;
mod launch;
mod snapshots;
mod supply;
mod table;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

pub use self::costs::Stopwatch;
use self::costs::{Absent, Costs, Sample};
use self::exchange::Engines;
pub use self::exchange::{Departure, PacedCopy};
use self::forecast::{Batch, Forecast, Occupant, Swap};
use self::launch::Kind;
pub use self::snapshots::Snapshot;
use self::snapshots::Snapshots;
use self::supply::Supply;
pub use self::table::Store;
use self::table::{Extent, ExtentId, Reach, Table};
use super::Engine;
use crate::cuda::{Context, sys as cu};
use crate::device::cuda::blocks::Addresses;
use crate::trace::record::{Event, Reason};
use crate::trace::{Caller, Request};
use crate::{CHUNK_SIZE, Chunk, Location, Result, Span, fail};

/// Larger extents are remapped no faster for each byte, and would keep the link waiting longer.
const MAX_EXTENT: usize = 64;
/// A capacity has this many extents at least.
const MIN_EXTENTS: usize = 16;
/// One exchange brings one part in this many of what is on the host, or of the capacity if that is
/// less. More would save waits for an idle GPU, and would evict more of what is needed again.
const BATCHES: usize = 9;
/// However little is on the host, an exchange may bring one part in this many of the capacity.
const SMALLEST_BATCHES: usize = 20;
/// Snapshots give their room back after this many launches without an exchange.
const SETTLED: usize = 4096;

/// The plain memory of one engine's GPU.
#[derive(Debug)]
pub struct Plain {
    engine: Arc<Engine>,
    gpu: Location,
    context: &'static Context,
    /// The engine's whole capacity, in chunks.
    capacity: usize,
    /// True while any extent is on the host.
    overflowing: AtomicBool,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    table: Table,
    supply: Supply,
    engines: Engines,
    snapshots: Snapshots,
    costs: Costs,
    forecast: Forecast,
}

/// A launch that [`Plain::observe`] has seen.
#[derive(Debug)]
pub struct Observed {
    kind: Kind,
    reach: Vec<Reach>,
}

/// Extents that should change places.
#[derive(Debug)]
pub struct Plan(Swap<ExtentId>);

/// What a launch reaches on the host.
#[derive(Debug)]
pub struct InPlace {
    /// How many bytes, as far as its pointers show.
    pub bytes: usize,
    /// About how long that takes.
    pub cost: Duration,
    absent: Absent,
}

impl Plain {
    /// Serves plain memory on the GPU of `engine`. It keeps at most `host_limit` bytes on the host,
    /// and leaves `margin` bytes of the card free for libraries and other processes.
    pub fn new(
        engine: Arc<Engine>,
        host_limit: usize,
        margin: usize,
        paced_copy: PacedCopy,
    ) -> Result<Self> {
        let mut devices = engine.devices().iter().enumerate();
        let found = devices.find_map(|(index, info)| Some((index, info.context?, info.capacity)));
        let Some((index, context, capacity)) = found else {
            fail!(InvalidOperation, "plain memory needs a GPU");
        };
        let (gpu, engines) = (Location::Device(index), Engines::new(context, paced_copy)?);
        let capacity = capacity / CHUNK_SIZE;
        let state = Mutex::new(State {
            table: Table::default(),
            supply: Supply::new(Arc::clone(&engine), gpu, context, host_limit / CHUNK_SIZE, margin),
            costs: Costs::new(engines.link_speed),
            engines,
            snapshots: Snapshots::default(),
            forecast: Forecast::default(),
        });
        Ok(Self { engine, gpu, context, capacity, overflowing: AtomicBool::new(false), state })
    }

    /// Whether any extent is on the host. While none is, launches need not be observed.
    pub fn is_overflowing(&self) -> bool {
        self.overflowing.load(Ordering::Relaxed)
    }

    /// The bytes that the card still has room for.
    pub fn room(&self) -> usize {
        self.state.lock().supply.room() * CHUNK_SIZE
    }

    /// The bytes of the extents that are on the card, and of those that are on the host.
    pub fn sizes(&self) -> (usize, usize) {
        let table = &self.state.lock().table;
        ((table.chunks() - table.absent_chunks()) * CHUNK_SIZE, table.absent_chunks() * CHUNK_SIZE)
    }

    /// About how long the link takes for `bytes`.
    pub fn link_time(&self, bytes: usize) -> Duration {
        self.state.lock().costs.link_time(bytes)
    }

    /// Makes a store of `bytes`, rounded up to whole chunks, with one reference.
    pub fn create(&self, bytes: usize) -> Result<Store> {
        let chunks = bytes.div_ceil(CHUNK_SIZE);
        let count = chunks.div_ceil(largest_extent(self.capacity));
        self.change(|State { table, supply, snapshots, .. }| {
            let mut make = || {
                supply.check(chunks, table.absent_chunks())?;
                let sizes = (0..count).map(|at| chunks / count + usize::from(at < chunks % count));
                let extents = sizes.map(|size| match supply.on_card(size)? {
                    Some(block) => Ok(Extent::resident(block)),
                    None => supply.on_host(size, table.spare_homes(&[])).map(Extent::absent),
                });
                extents.collect::<Result<_>>()
            };
            let extents =
                make().or_else(|error| if snapshots.release() { make() } else { Err(error) });
            Ok(table.add(extents?))
        })
    }

    /// Adds a reference to the store that the program has mapped at `address`.
    pub fn retain(&self, address: usize) -> Option<Store> {
        self.state.lock().table.retain(address)
    }

    /// Gives up a reference. The store goes when it has none, and no mapping.
    pub fn release(&self, store: Store) -> Result<()> {
        self.change(|state| state.table.release(store))
    }

    /// Maps all of `store`, for reading and writing, at addresses that the program has reserved.
    pub fn map(&self, store: Store, addresses: Range<usize>) -> Result<()> {
        self.map_within(store, addresses, None)
    }

    /// Makes a store and maps it at addresses of its own. [`unmap`](Self::unmap) frees it.
    pub fn allocate(&self, bytes: usize) -> Result<usize> {
        let store = self.create(bytes)?;
        let mapped =
            Addresses::anywhere(self.context, bytes.div_ceil(CHUNK_SIZE)).and_then(|own| {
                let addresses = own.span().addresses();
                self.map_within(store, addresses.clone(), Some(own)).map(|()| addresses.start)
            });
        self.release(store).and(mapped)
    }

    fn map_within(&self, store: Store, at: Range<usize>, own: Option<Addresses>) -> Result<()> {
        let mut state = self.state.lock();
        state.table.map(store, at.clone(), own)?;
        if let Some(site) = self.engine.tracer().caller() {
            let (address, bytes) = (at.start as u64, at.len() as u64);
            self.engine.tracer().record(|| Event::Allocation {
                address,
                bytes,
                managed: true,
                site,
            });
            self.engine.update(|tables| {
                for (span, resident) in state.table.windows(Span::covering(at)) {
                    let place = if resident { self.gpu } else { Location::Host };
                    span.iter().for_each(|chunk| tables.journal.populate(chunk, place));
                }
            })?;
        }
        Ok(())
    }

    /// The mappings that overlap `addresses`, in order.
    pub fn mappings(&self, addresses: Range<usize>) -> Vec<Range<usize>> {
        self.state.lock().table.mappings(Span::covering(addresses)).map(Span::addresses).collect()
    }

    /// The mapping that `address` lies in, if the program has reserved its addresses.
    pub fn program_mapping(&self, address: usize) -> Option<Range<usize>> {
        self.state.lock().table.program_mapping(address).map(|(span, _)| span.addresses())
    }

    /// Removes the mapping that begins at `address`.
    ///
    /// # Safety
    ///
    /// No work on the GPU uses it any longer.
    pub unsafe fn unmap(&self, address: usize) -> Result<()> {
        self.change(|state| {
            state.table.unmap(Chunk::containing(address))?;
            self.engine.tracer().record(|| Event::Free { address: address as u64 });
            Ok(())
        })
    }

    /// Notes a launch of `function`, in a grid of some `shape`, whose arguments include `words`.
    pub fn observe(&self, function: usize, shape: [u32; 6], words: &[usize]) -> Observed {
        let mut state = self.state.lock();
        let reach = state.table.reach(words);
        let kind = Kind::new(function, shape, reach.iter().map(|reach| reach.bytes).sum());
        state.forecast.note(kind, reach.iter().map(|it| (it.extent, it.operand, it.share)));
        Observed { kind, reach }
    }

    /// The extents that should change places before `launch`, which was the last to be observed.
    pub fn plan(&self, launch: &Observed) -> Option<Plan> {
        let mut state = self.state.lock();
        if state.forecast.calm() > SETTLED {
            state.snapshots.release();
        }
        let absent = state.table.absent(&launch.reach)?;
        if let Some(earlier) = state.costs.take_running(launch.kind, &absent) {
            // A program may be far ahead of its GPU, and would repeat a slow launch many times over.
            drop(state);
            let sample = earlier.wait();
            state = self.state.lock();
            state.costs.add(launch.kind, sample);
        }
        let State { table, supply, costs, forecast, snapshots, .. } = &mut *state;
        if costs.is_unknown(launch.kind, &absent) {
            return None;
        }
        let share = table.absent_chunks().min(self.capacity) / BATCHES;
        let chunks = share.max(self.capacity / SMALLEST_BATCHES);
        // The last arrival goes past the end of the batch.
        snapshots.expect(chunks + largest_extent(self.capacity).div_ceil(2));
        let batch =
            Batch { chunks, keeps_free: snapshots.demand(), is_two_way: !snapshots.are_wanted() };
        let occupants = table.extents().map(|(id, extent)| Occupant {
            id,
            chunks: extent.chunks(),
            resident: extent.is_resident(),
            has_snapshot: snapshots.of(id).is_some(),
        });
        let factor = |kind, operand| costs.factor(kind, operand);
        forecast.plan(occupants, factor, || supply.room(), batch).map(Plan)
    }

    /// Carries out `plan` as far as memory allows, and returns the bytes that moved. After a
    /// failure every extent is whole, on one side or the other.
    ///
    /// # Safety
    ///
    /// The GPU is idle, and no work is submitted to it until this returns.
    pub unsafe fn exchange(&self, Plan(swap): Plan) -> Result<usize> {
        let _traced = self.begin_loan();
        self.change(|State { table, supply, engines, snapshots, forecast, .. }| {
            // SAFETY: passed on to the caller.
            let (moves, outcome) = unsafe { engines.exchange(table, supply, snapshots, swap) };
            if moves.is_empty() && outcome.is_ok() {
                forecast.note_futile_plan();
            }
            self.engine.update(|tables| {
                moves.iter().for_each(|moved| moved.record(&mut tables.journal, self.gpu));
            })?;
            outcome.map(|()| moves.iter().map(|moved| moved.chunks * CHUNK_SIZE).sum())
        })
    }

    /// Counts what `launch` is about to reach on the host, if anything.
    pub fn in_place(&self, launch: &Observed) -> Option<InPlace> {
        let state = self.state.lock();
        let absent = state.table.absent(&launch.reach)?;
        let _traced = self.begin_loan();
        _ = self.engine.update(|tables| {
            for reach in launch.reach.iter().filter(|reach| state.table.is_absent(reach.extent)) {
                tables.journal.in_place(reach.span, self.gpu, Reason::Capacity);
            }
        });
        Some(InPlace {
            bytes: absent.bytes(),
            cost: state.costs.estimate(launch.kind, &absent),
            absent,
        })
    }

    /// Starts timing `launch`, which is about to be queued on `stream`, if that would teach anything.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream, and is not being captured.
    pub unsafe fn time(
        &self,
        launch: &Observed,
        InPlace { absent, .. }: InPlace,
        stream: cu::CUstream,
    ) -> Option<Stopwatch> {
        if !self.state.lock().costs.should_time(launch.kind, &absent) {
            return None;
        }
        // SAFETY: passed on to the caller.
        let stopwatch = unsafe { Stopwatch::start(self.context, stream, absent.clone()) };
        if stopwatch.is_none() {
            // The stream belongs to another context.
            self.state.lock().costs.add(launch.kind, Sample(absent, None));
        }
        stopwatch
    }

    /// Stops `stopwatch` behind `launch`, which has been queued.
    ///
    /// # Safety
    ///
    /// As [`time`](Self::time), with the same stream.
    pub unsafe fn timed(&self, launch: &Observed, stopwatch: Stopwatch, stream: cu::CUstream) {
        // SAFETY: passed on to the caller.
        if let Some(running) = unsafe { stopwatch.stop(self.context, stream) } {
            self.state.lock().costs.keep_running(launch.kind, running);
        }
    }

    /// A trace charges a kernel with the moves of the loans that its thread makes.
    fn begin_loan(&self) -> Option<Request> {
        let (tracer, device) = (self.engine.tracer(), self.gpu.into());
        let loan = |request, thread, site: Caller| Event::Loan {
            request,
            thread,
            site,
            device,
            ranges: Vec::new(),
        };
        tracer.begin(tracer.caller(), loan)
    }

    fn change<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let is_overflowing = state.table.absent_chunks() > 0;
        if !is_overflowing {
            state.snapshots.release();
        }
        self.overflowing.store(is_overflowing, Ordering::Relaxed);
        result
    }
}

/// In chunks, for a `capacity` in chunks.
fn largest_extent(capacity: usize) -> usize {
    (capacity / MIN_EXTENTS).clamp(1, MAX_EXTENT)
}
