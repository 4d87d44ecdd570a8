//! Playing a trace's records in order, and charging each to its buffer, kernel and source line.
//!
//! Memory grows with the allocations and the chunks in use, and by a word for each fault or touch.

mod allocations;
mod finish;
mod kernels;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use uvm_runtime::internal;
use uvm_runtime::internal::trace::Caller;
use uvm_runtime::internal::trace::record::{
    Answer, Cause, Device, Event, Fault, Migration, Place, Purpose, Reason, Record, Use,
};

use self::allocations::{Freed, Live};
use super::chunks::{Chunks, ONGOING, Turn, Whereabouts};
use super::demand::Demand;
use super::model::{CHUNK, Kernel, LONGEST_STALLS, Paging, Totals};
use super::symbols::{SourceId, Sources, kernel_name};
use super::timeline::{self, Change, Occupancy, Timeline, Touch};

/// Bounds the work for one record, whatever it claims.
const WIDEST_WINDOW: usize = 256;
const MOST_CHUNKS: usize = 1 << 21;

/// A device's memory. Its counts are in chunks.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pool {
    /// In bytes.
    pub(super) capacity: u64,
    pub(super) cuda: bool,
    pub(super) fifo: bool,
    pub(super) purpose: Option<Purpose>,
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
    /// One for each pool, if the headroom is wanted.
    demands: Vec<Demand>,
    /// Where its entries in [`Timeline::pools`] begin, the host's first.
    plotted_at: usize,
    ended: bool,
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

/// How much is worked out. Each includes those before it.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) enum Detail {
    /// Totals, findings and tables.
    #[default]
    Summary,
    Headroom,
    Timeline,
}

#[derive(Default)]
pub(super) struct Replay {
    detail: Detail,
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
    /// The addresses of the allocations that were freed last. A fault's record can follow the free.
    lingering: VecDeque<u64>,
    freed: BTreeMap<String, Freed>,
    open: BTreeMap<u64, Open>,
    ended: kernels::Ended,
    /// By request. A fault's migrations come before its own record.
    pending: HashMap<u64, Effects>,
    kernels: BTreeMap<String, Kernel>,
    lines: BTreeMap<SourceId, Effects>,
    sources: Sources,
    timeline: Timeline,
}

impl Replay {
    pub(super) fn new(detail: Detail) -> Self {
        Self { detail, ..Self::default() }
    }

    fn is_plotted(&self) -> bool {
        self.detail == Detail::Timeline
    }

    pub(super) fn add(&mut self, Record { event, time, runtime }: Record) {
        self.turn += 1;
        self.now = self.now.max(time);
        match event {
            Event::Runtime { devices, eviction } => {
                self.start_runtime(runtime, &devices, eviction.as_deref() == Some("fifo"));
            }
            Event::Purpose { purpose } => {
                let pools = &mut self.runtimes.entry(runtime).or_default().pools;
                pools.iter_mut().for_each(|pool| pool.purpose = Some(purpose));
            }
            Event::Module(module) => self.sources.add_module(module),
            Event::Allocation { address, bytes, site, managed } => {
                let source = self.sources.of_call(site);
                self.allocate(runtime, address, bytes, source).is_managed = managed;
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
                self.name(runtime, device, &ranges);
                let open = self.begin(runtime, request, "loan", thread, site);
                (open.device, open.ranges) = (device, ranges);
            }
            Event::Kernel(kernel) => self.launch(runtime, kernel),
            Event::Done { request, reason, .. } => self.end(request, reason),
            Event::Populate { address, to, .. } => {
                self.change(runtime, address, |chunks| chunks.populate(address, to));
                self.on(runtime, to, |demand| demand.arrive(address, false));
            }
            Event::Migration(migration) => self.migration(runtime, &migration),
            Event::Release { address, from, evicted, request } => {
                self.change(runtime, address, |chunks| chunks.release(address, from, evicted));
                self.on(runtime, from, |demand| demand.leave(address, evicted));
                if evicted {
                    self.charge(
                        runtime,
                        address,
                        request,
                        Paging { evictions: 1, ..Paging::default() },
                    );
                }
            }
            Event::InPlace { address, bytes, device, reason, request } => {
                if let (Reason::Advice, launch @ Some(_)) = (reason, self.launch_of(request)) {
                    let chunks = &mut self.allocation(runtime, address).chunks;
                    let addresses =
                        (address..address.saturating_add(bytes)).step_by(CHUNK as usize);
                    addresses.take(MOST_CHUNKS).for_each(|at| chunks.reach(at, device, launch));
                }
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
        let followed = if self.detail >= Detail::Headroom { pools.len() } else { 0 };
        let demands = (0..followed).map(|_| Demand::default()).collect();
        self.runtimes.insert(runtime, Runtime { pools, demands, plotted_at, ended: false });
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
        // On a GPU, the kernel's loan names the same ranges.
        if !self.pool(runtime, kernel.device).is_some_and(|pool| pool.cuda) {
            self.name(runtime, kernel.device, &kernel.ranges);
        }
        let source = self.sources.of_call(kernel.site.clone());
        let source = &self.sources[source].label;
        let name = kernel.name.as_deref().map_or_else(|| source.clone(), kernel_name);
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
        let Some(mut open) = self.open.remove(&id) else { return };
        open.request.end = self.now;
        self.expose(open.device, &open.ranges, self.turn);
        let request = open.request.clone();
        let effects = self.pending.remove(&id).unwrap_or_default();
        let around = self.kernel_around(&open).and_then(|kernel| kernel.request.name.clone());
        if let Some(row) = around.and_then(|name| self.kernels.get_mut(&name)) {
            row.paging += effects.paging;
        }
        if let Some(row) = request.name.as_ref().and_then(|name| self.kernels.get_mut(name)) {
            row.duration_ns = row.duration_ns.saturating_add(request.end - request.start);
            *row.reasons.entry(reason.unwrap_or_else(|| "unfinished".into())).or_default() += 1;
        }
        self.charge_line(request.source, effects);
        if request.name.is_some() {
            self.ended.push(open);
        }
        if self.is_plotted() {
            self.timeline.requests.push(request);
        }
    }

    /// The GPU kernel whose memory `loan` brings. The same thread makes both.
    fn kernel_around(&self, loan: &Open) -> Option<&Open> {
        let mut running = kernels::running(self.open.values(), loan.runtime, loan.device);
        running.find(|kernel| kernel.request.thread == loan.request.thread)
    }

    /// The line of the GPU launch that made `request`, if one did.
    fn launch_of(&self, request: u64) -> Option<SourceId> {
        Some(self.kernel_around(self.open.get(&request)?)?.request.source)
    }

    fn pool(&self, runtime: u32, place: Place) -> Option<&Pool> {
        self.runtimes.get(&runtime)?.pools.get(place.0 as usize)
    }

    /// Calls `change` with what has been asked of `place`, if that is a device.
    fn on(&mut self, runtime: u32, place: Place, change: impl FnOnce(&mut Demand)) {
        let demands = self.runtimes.get_mut(&runtime).map(|runtime| &mut runtime.demands);
        if let Some(demand) = demands.and_then(|demands| demands.get_mut(place.0 as usize)) {
            change(demand);
        }
    }

    /// Notes the `ranges` that a launch or a loan begins with.
    fn name(&mut self, runtime: u32, device: Place, ranges: &[Use]) {
        let mut managed = Vec::new();
        for &Use { address, bytes, .. } in ranges {
            let (first, end) = (self.start_of(address), address.saturating_add(bytes));
            for (&start, live) in self.live.range_mut(first.unwrap_or(address)..end) {
                let size = self.timeline.allocations[live.id].bytes;
                let part = start.max(address)..end.min(start.saturating_add(size));
                if live.is_managed && !live.is_freed && !part.is_empty() {
                    live.chunks.name(part.clone(), self.turn);
                    managed.push(part);
                }
            }
        }
        let bytes = managed.iter().map(|it| it.end - it.start).fold(0, u64::saturating_add);
        let is_binding =
            self.pool(runtime, device).is_some_and(|it| it.cuda && bytes <= it.capacity);
        let managed = (!ranges.is_empty()).then_some(managed);
        self.on(runtime, device, |demand| demand.launch(managed, is_binding));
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
        let start = time.saturating_sub(stall);
        let running = kernels::running(self.open.values(), runtime, side);
        let kernel = self.ended.culprit(running, (runtime, fault, start));
        let (kernel, launch) =
            kernel.map(|it| (it.request.name.clone(), it.request.source)).unzip();
        self.on(runtime, side, |demand| demand.touch(address));
        let live = self.allocation(runtime, address);
        live.chunks.fault(fault, (source, launch), turn);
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

        if let Some(row) = kernel.flatten().and_then(|name| self.kernels.get_mut(&name)) {
            row.paging += effects.paging;
        }

        let evictions = effects.paging.evictions as u32;
        let touch =
            Touch { start, stall, address, allocation, source, thread, side, write, evictions };
        let rank = self.longest.partition_point(|(longer, _)| longer.stall >= stall);
        if rank < LONGEST_STALLS {
            self.longest.insert(rank, (touch, effects.evicted.clone()));
            self.longest.truncate(LONGEST_STALLS);
        }
        self.charge_line(source, effects);
        if self.is_plotted() {
            self.timeline.faults.push(touch);
        }
    }

    fn migration(&mut self, runtime: u32, migration: &Migration) {
        let Migration { address, from, to, cause, request, .. } = *migration;
        let (source, turn) = (self.open.get(&request).map(|open| open.request.source), self.turn);
        let launch = self.launch_of(request);
        self.change(runtime, address, |chunks| chunks.migrate(migration, [source, launch], turn));
        if !migration.duplicate {
            self.on(runtime, from, |demand| demand.leave(address, cause == Cause::Eviction));
        }
        self.on(runtime, to, |demand| demand.arrive(address, true));
        let bytes_to_host = if to == Place::HOST { CHUNK } else { 0 };
        let (bytes_to_device, evictions) =
            (CHUNK - bytes_to_host, u64::from(cause == Cause::Eviction));
        let paging = Paging { bytes_to_device, bytes_to_host, evictions, ..Paging::default() };
        self.charge(runtime, address, request, paging);
        self.totals.migrations += 1;
        self.totals.bytes_between_devices += if from == Place::HOST { 0 } else { bytes_to_device };
        if self.is_plotted() {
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

        let is_plotted = self.is_plotted();
        let Some(runtime) = self.runtimes.get_mut(&runtime) else { return };
        for (pool, place) in runtime.pools.iter_mut().zip((0..).map(Place)) {
            pool.wanted = step(pool.wanted, before.wanted.contains(place), wanted.contains(place));
            pool.most_wanted = pool.most_wanted.max(pool.wanted);
        }
        if is_plotted {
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
