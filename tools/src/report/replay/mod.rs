//! Playing a trace's records in order, and charging each to its buffer, kernel and source line.
//!
//! Memory grows with the allocations and the chunks in use, and by a word for each fault.

mod finish;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use uvm_runtime::internal;
use uvm_runtime::internal::trace::Caller;
use uvm_runtime::internal::trace::record::{
    Answer, Cause, Device, Event, Fault, Migration, Place, Record, Use,
};

use super::chunks::{Chunks, Evidence, ONGOING, Turn, Whereabouts};
use super::model::{Buffer, CHUNK, Kernel, Paging, Totals};
use super::symbols::{Language, SourceId, Sources};
use super::timeline::{self, Change, Occupancy, Timeline, Touch};

const LONGEST_STALLS: usize = 10;
/// Bounds the work for one record, whatever it claims.
const WIDEST_WINDOW: usize = 256;

/// A device's memory. Its counts are in chunks.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pool {
    /// In bytes.
    pub(super) capacity: u64,
    pub(super) cuda: bool,
    pub(super) fifo: bool,
    /// What it would hold if it never evicted.
    wanted: u64,
    pub(super) most_wanted: u64,
}

impl Pool {
    /// How the builder's method for such a device begins.
    pub(super) fn builder(self) -> &'static str {
        if self.cuda { "cuda" } else { "thread" }
    }
}

#[derive(Default)]
struct Runtime {
    pools: Vec<Pool>,
    /// Where its entries in [`Timeline::pools`] begin, the host's first.
    plotted_at: usize,
    ended: bool,
}

/// An allocation that has not been freed.
struct Live {
    /// Its place in [`Timeline::allocations`].
    id: usize,
    runtime: u32,
    source: SourceId,
    paging: Paging,
    chunks: Chunks,
}

/// What is known of the freed allocations that share a name.
struct Freed {
    row: Buffer,
    evidence: Evidence,
    runtime: u32,
    language: Language,
}

/// What a request, or all those of a source line, did.
#[derive(Default)]
struct Effects {
    paging: Paging,
    touched: BTreeSet<usize>,
    evicted: BTreeSet<usize>,
}

/// A kernel, batch, hold or loan that has not ended.
struct Open {
    request: timeline::Request,
    runtime: u32,
    device: Place,
    ranges: Vec<Use>,
}

#[derive(Default)]
pub(super) struct Replay {
    plotted: bool,
    turn: Turn,
    now: u64,
    exited: bool,
    dropped: u64,
    totals: Totals,
    stalls: Vec<u64>,
    /// The longest first, each with the allocations that it evicted.
    longest: Vec<(Touch, BTreeSet<usize>)>,
    runtimes: BTreeMap<u32, Runtime>,
    /// By address.
    live: BTreeMap<u64, Live>,
    freed: BTreeMap<String, Freed>,
    open: BTreeMap<u64, Open>,
    /// By request. A fault's migrations come before its own record.
    pending: HashMap<u64, Effects>,
    kernels: BTreeMap<String, Kernel>,
    lines: BTreeMap<SourceId, Effects>,
    sources: Sources,
    timeline: Timeline,
}

impl Replay {
    pub(super) fn new(plotted: bool) -> Self {
        Self { plotted, ..Self::default() }
    }

    pub(super) fn add(&mut self, Record { event, time, runtime }: Record) {
        self.turn += 1;
        self.now = self.now.max(time);
        match event {
            Event::Runtime { devices, eviction } => {
                self.start_runtime(runtime, &devices, eviction.as_deref() == Some("fifo"));
            }
            Event::Module(module) => self.sources.add_module(module),
            Event::Allocation { address, bytes, site, .. } => {
                let source = self.sources.of_call(site);
                self.allocate(runtime, address, bytes, source);
            }
            Event::Name { address, name } => {
                let id = self.allocation(runtime, address).id;
                self.timeline.allocations[id].name = name;
            }
            Event::Free { address } => self.free(address),
            Event::Fault(fault) => self.fault(runtime, time, &fault),
            Event::Batch { request, thread, site, .. } => {
                _ = self.begin(runtime, request, "prefetch", thread, site);
            }
            Event::Hold { request, thread, site, .. } => {
                _ = self.begin(runtime, request, "hold", thread, site);
            }
            Event::Loan { request, thread, site, device, ranges } => {
                let open = self.begin(runtime, request, "loan", thread, site);
                (open.device, open.ranges) = (device, ranges);
            }
            Event::Kernel(kernel) => self.launch(runtime, kernel),
            Event::Done { request, reason, .. } => self.end(request, reason),
            Event::Populate { address, to, .. } => {
                self.change(runtime, address, |chunks| chunks.populate(address, to));
            }
            Event::Migration(migration) => self.migration(runtime, &migration),
            Event::Release { address, from, evicted, request } => {
                self.change(runtime, address, |chunks| chunks.release(address, from, evicted));
                if evicted {
                    self.charge(
                        runtime,
                        address,
                        request,
                        Paging { evictions: 1, ..Paging::default() },
                    );
                }
            }
            Event::InPlace { address, bytes, request, .. } => {
                self.charge(
                    runtime,
                    address,
                    request,
                    Paging { bytes_in_place: bytes, ..Paging::default() },
                );
            }
            Event::Peak { bytes } => {
                self.totals.peak_device_bytes = self.totals.peak_device_bytes.max(bytes);
            }
            Event::Dropped { records } => self.dropped = self.dropped.saturating_add(records),
            Event::End => self.runtimes.entry(runtime).or_default().ended = true,
            Event::Exit => self.exited = true,
            _ => {}
        }
    }

    fn start_runtime(&mut self, runtime: u32, devices: &[Device], fifo: bool) {
        let pool = |device: &Device| {
            let (capacity, cuda) = (device.capacity, device.kind == "cuda");
            Pool { capacity, cuda, fifo, ..Pool::default() }
        };
        let pools: Vec<Pool> = devices.iter().take(i8::MAX as usize).map(pool).collect();
        let plotted_at = self.timeline.pools.len();
        let of =
            if self.runtimes.is_empty() { String::new() } else { format!(" of runtime {runtime}") };
        let capacities = [None].into_iter().chain(pools.iter().map(|pool| Some(pool.capacity)));
        for (capacity, place) in capacities.zip((-1..=i8::MAX).map(Place)) {
            let name = format!("{}{of}", place.location());
            self.timeline.pools.push(Occupancy { name, place, capacity, steps: Vec::new() });
        }
        self.runtimes.insert(runtime, Runtime { pools, plotted_at, ended: false });
    }

    fn allocate(&mut self, runtime: u32, address: u64, bytes: u64, source: SourceId) {
        self.free(address);
        let (id, name) = (self.timeline.allocations.len(), self.sources[source].label.clone());
        let (from, until) = (self.now, self.now);
        self.timeline.allocations.push(timeline::Allocation { name, address, bytes, from, until });
        let (paging, chunks) = Default::default();
        self.live.insert(address, Live { id, runtime, source, paging, chunks });
    }

    /// The allocation that `address` lies in. If its record was dropped, one is made up.
    fn allocation(&mut self, runtime: u32, address: u64) -> &mut Live {
        let start = self.start_of(address).unwrap_or_else(|| {
            let (start, source) = (address - address % CHUNK, self.sources.unknown());
            self.allocate(runtime, start, CHUNK, source);
            start
        });
        self.live.get_mut(&start).expect("it was just found")
    }

    fn start_of(&self, address: u64) -> Option<u64> {
        let (&start, live) = self.live.range(..=address).next_back()?;
        (address - start < self.timeline.allocations[live.id].bytes).then_some(start)
    }

    fn free(&mut self, address: u64) {
        let Some(Live { id, runtime, source, paging, chunks }) = self.live.remove(&address) else {
            return;
        };
        let (allocation, source) = (&mut self.timeline.allocations[id], &self.sources[source]);
        allocation.until = self.now;
        let freed = self.freed.entry(allocation.name.clone()).or_insert_with_key(|name| Freed {
            row: Buffer { name: name.clone(), source: source.label.clone(), ..Buffer::default() },
            evidence: Evidence::default(),
            runtime,
            language: source.language,
        });
        freed.row.allocations += 1;
        freed.row.bytes = freed.row.bytes.max(allocation.bytes);
        freed.row.paging += paging;
        if paging.evictions > 0 {
            freed.runtime = runtime;
        }
        freed.evidence.merge(chunks.into_evidence());
    }

    fn begin(
        &mut self,
        runtime: u32,
        id: u64,
        kind: &'static str,
        thread: u32,
        site: Caller,
    ) -> &mut Open {
        let (source, start) = (self.sources.of_call(site), self.now);
        let request = timeline::Request { kind, name: None, start, end: start, thread, source };
        let open = Open { request, runtime, device: Place::HOST, ranges: Vec::new() };
        self.open.entry(id).or_insert(open)
    }

    fn launch(&mut self, runtime: u32, kernel: internal::trace::record::Kernel) {
        self.expose(kernel.device, &kernel.ranges, ONGOING);
        let source = self.sources.of_call(kernel.site.clone());
        let source = &self.sources[source].label;
        let demangled = |name: String| addr2line::demangle_auto(name.into(), None).into_owned();
        let name = kernel.name.map_or_else(|| source.clone(), demangled);
        let row = self.kernels.entry(name.clone()).or_insert_with_key(|name| Kernel {
            name: name.clone(),
            source: source.clone(),
            ..Kernel::default()
        });
        row.launches += 1;
        let open = self.begin(runtime, kernel.request, "kernel", kernel.thread, kernel.site);
        (open.device, open.ranges, open.request.name) = (kernel.device, kernel.ranges, Some(name));
    }

    fn end(&mut self, id: u64, reason: Option<String>) {
        let Some(Open { mut request, runtime, device, ranges }) = self.open.remove(&id) else {
            return;
        };
        request.end = self.now;
        self.expose(device, &ranges, self.turn);
        let effects = self.pending.remove(&id).unwrap_or_default();
        // A kernel on a GPU has its memory brought by a loan, which the same thread makes.
        let own = |open: &&Open| open.request.thread == request.thread;
        let around = self.running(runtime, device).find(own).map(|open| open.request.name.clone());
        if let Some(row) = around.flatten().and_then(|name| self.kernels.get_mut(&name)) {
            row.paging += effects.paging;
        }
        if let Some(row) = request.name.as_ref().and_then(|name| self.kernels.get_mut(name)) {
            row.duration_ns = row.duration_ns.saturating_add(request.end - request.start);
            *row.reasons.entry(reason.unwrap_or_else(|| "unfinished".into())).or_default() += 1;
        }
        self.charge_line(request.source, effects);
        if self.plotted {
            self.timeline.requests.push(request);
        }
    }

    /// The kernels that are running on `device`.
    fn running(&self, runtime: u32, device: Place) -> impl Iterator<Item = &Open> + Clone {
        let there = move |open: &&Open| (open.runtime, open.device) == (runtime, device);
        // Requests whose ends were dropped pile up, and are not worth looking through.
        let recent = self.open.values().rev().take(256);
        recent.filter(there).filter(|open| open.request.name.is_some())
    }

    fn expose(&mut self, device: Place, ranges: &[Use], until: Turn) {
        for &Use { address, bytes, write } in ranges {
            let (first, end) = (self.start_of(address), address.saturating_add(bytes));
            for (_, live) in self.live.range_mut(first.unwrap_or(address)..end) {
                live.chunks.expose(device, address..end, write, until);
            }
        }
    }

    fn fault(&mut self, runtime: u32, time: u64, fault: &Fault) {
        let Fault { request, thread, side, write, address, stall, .. } = *fault;
        let (source, turn) = (self.sources.of_fault(fault), self.turn);
        self.totals.fault(fault);
        self.stalls.push(stall);
        let live = self.allocation(runtime, address);
        live.chunks.fault(fault, source, turn);
        let allocation = live.id;
        if fault.answer == Answer::Guarded {
            for chunk in
                (fault.window.0..fault.window.1).step_by(CHUNK as usize).take(WIDEST_WINDOW)
            {
                self.change(runtime, chunk, |chunks| chunks.refuse(chunk, side));
            }
        }
        self.charge(
            runtime,
            address,
            request,
            Paging { faults: 1, stall_ns: stall, ..Paging::default() },
        );
        let effects = self.pending.remove(&request).unwrap_or_default();

        // Kernels that run at once share the workers, so the record cannot say whose fault it is.
        let names = |range: &Use| address.wrapping_sub(range.address) < range.bytes;
        let likelihood =
            |open: &&Open| (open.request.thread == thread, open.ranges.iter().any(names));
        let kernel = self.running(runtime, side).max_by_key(likelihood);
        let kernel = kernel.and_then(|open| open.request.name.clone());
        if let Some(row) = kernel.and_then(|name| self.kernels.get_mut(&name)) {
            row.paging += effects.paging;
        }

        let (start, evictions) = (time.saturating_sub(stall), effects.paging.evictions as u32);
        let touch =
            Touch { start, stall, address, allocation, source, thread, side, write, evictions };
        let rank = self.longest.partition_point(|(longer, _)| longer.stall >= stall);
        if rank < LONGEST_STALLS {
            self.longest.insert(rank, (touch, effects.evicted.clone()));
            self.longest.truncate(LONGEST_STALLS);
        }
        self.charge_line(source, effects);
        self.timeline.faults.extend(self.plotted.then_some(touch));
    }

    fn migration(&mut self, runtime: u32, migration: &Migration) {
        let Migration { address, from, to, cause, request, .. } = *migration;
        let (source, turn) = (self.open.get(&request).map(|open| open.request.source), self.turn);
        self.change(runtime, address, |chunks| chunks.migrate(migration, source, turn));
        let bytes_to_host = if to == Place::HOST { CHUNK } else { 0 };
        let (bytes_to_device, evictions) =
            (CHUNK - bytes_to_host, u64::from(cause == Cause::Eviction));
        let paging = Paging { bytes_to_device, bytes_to_host, evictions, ..Paging::default() };
        self.charge(runtime, address, request, paging);
        self.totals.migrations += 1;
        self.totals.bytes_between_devices += if from == Place::HOST { 0 } else { bytes_to_device };
        if self.plotted {
            self.timeline.migration(self.now, migration);
        }
    }

    /// Adds `paging` to the totals, to the allocation at `address` and to `request`.
    fn charge(&mut self, runtime: u32, address: u64, request: u64, paging: Paging) {
        self.totals.bytes_to_device += paging.bytes_to_device;
        self.totals.bytes_to_host += paging.bytes_to_host;
        self.totals.bytes_in_place =
            self.totals.bytes_in_place.saturating_add(paging.bytes_in_place);
        self.totals.evictions += paging.evictions;
        let live = self.allocation(runtime, address);
        live.paging += paging;
        let (id, effects) = (live.id, self.pending.entry(request).or_default());
        effects.paging += paging;
        if paging.evictions > 0 { &mut effects.evicted } else { &mut effects.touched }.insert(id);
    }

    fn charge_line(&mut self, source: SourceId, effects: Effects) {
        if effects.paging != Paging::default() {
            let line = self.lines.entry(source).or_default();
            line.paging += effects.paging;
            line.touched.extend(effects.touched);
            line.evicted.extend(effects.evicted);
        }
    }

    /// Lets `change` move the chunk at `address`, and keeps the pools' counts in step.
    fn change(&mut self, runtime: u32, address: u64, change: impl FnOnce(&mut Chunks)) {
        let chunks = &mut self.allocation(runtime, address).chunks;
        let before = chunks.whereabouts(address);
        change(chunks);
        let Whereabouts { places, wanted } = chunks.whereabouts(address);
        let step =
            |total: u64, was: bool, is: bool| (total + u64::from(is)).saturating_sub(was.into());

        let Some(runtime) = self.runtimes.get_mut(&runtime) else { return };
        for (pool, place) in runtime.pools.iter_mut().zip((0..).map(Place)) {
            pool.wanted = step(pool.wanted, before.wanted.contains(place), wanted.contains(place));
            pool.most_wanted = pool.most_wanted.max(pool.wanted);
        }
        if self.plotted {
            self.timeline.changes.push(Change { time: self.now, address, places });
            let pools = self.timeline.pools.iter_mut().skip(runtime.plotted_at);
            for pool in pools.take(runtime.pools.len() + 1) {
                let (was, is) = (before.places.contains(pool.place), places.contains(pool.place));
                let held = pool.steps.last().map_or(0, |&(_, held)| held);
                pool.steps.extend((was != is).then(|| (self.now, step(held, was, is))));
            }
        }
    }
}
