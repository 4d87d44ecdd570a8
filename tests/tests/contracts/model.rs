//! Random programs on small pools, against a plain model of memory.
//!
//! After every step each chunk is read from a side that already has it, so that checking does not
//! gather everything on the host. The seed is fixed; `PROPTEST_RNG_SEED` and `PROPTEST_CASES` vary it.

use std::ops::Range;
use std::ptr;
use std::sync::mpsc;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use uvm_runtime::{
    Advice, BufferFlags, CHUNK_SIZE, Eviction, Hold, Launch, Location, Mover, RawBuffer,
    RawLocation, Region, Runtime, Stream,
};
use uvm_tests::{DEVICE, movers, present_pages};

const SIDES: [Location; 3] = [Location::Host, DEVICE, Location::Device(1)];
/// The bytes of a chunk that are ever written: some at each end and some between.
const PROBES: [usize; 3] = [0, CHUNK_SIZE / 2 + 4096, CHUNK_SIZE - 8];
const MAX_BUFFERS: usize = 4;

/// Some chunks of some buffer.
#[derive(Clone, Copy, Debug)]
struct Part([Index; 3]);

#[derive(Clone, Debug)]
enum Step {
    Allocate { chunks: usize, force_host: bool },
    Free(Part),
    Read(Location, Part),
    Write(Location, Part, usize, u64),
    Batch(Vec<(Part, Location)>),
    Advise(Part, Advice),
    Discard(Part),
    Hold(Part),
    Release(Part),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let (part, side) = (|| any::<[Index; 3]>().prop_map(Part), || select(&SIDES[..]));
    let advice = prop_oneof![
        select(&[Advice::ReadMostly, Advice::ReadMostly, Advice::UnsetReadMostly][..]),
        select(&[Advice::UnsetPreferredLocation, Advice::UnsetAccessedBy(0)][..]),
        side().prop_map(Advice::PreferredLocation),
        (0..2usize).prop_map(Advice::AccessedBy),
    ];
    let step = prop_oneof![
        2 => (1..6usize, prop::bool::weighted(0.2))
            .prop_map(|(chunks, force_host)| Step::Allocate { chunks, force_host }),
        1 => part().prop_map(Step::Free),
        5 => (side(), part()).prop_map(|(side, part)| Step::Read(side, part)),
        8 => (side(), part(), 0..PROBES.len(), 1..u64::MAX)
            .prop_map(|(side, part, probe, value)| Step::Write(side, part, probe, value)),
        4 => prop::collection::vec((part(), side()), 1..5).prop_map(Step::Batch),
        5 => (part(), advice).prop_map(|(part, advice)| Step::Advise(part, advice)),
        2 => part().prop_map(Step::Discard),
        1 => part().prop_map(Step::Hold),
        2 => part().prop_map(Step::Release),
    ];
    prop::collection::vec(step, 1..100)
}

struct Buffer {
    real: RawBuffer,
    /// What each chunk holds at the [`PROBES`].
    model: Vec<[u64; PROBES.len()]>,
    holds: Vec<(Range<usize>, Hold)>,
}

impl Buffer {
    fn region(&self, chunks: &Range<usize>) -> Region {
        let start = self.real.as_ptr().wrapping_add(chunks.start * CHUNK_SIZE);
        Region::new(start, chunks.len() * CHUNK_SIZE)
    }

    fn address(&self, chunk: usize, probe: usize) -> usize {
        self.real.as_ptr().expose_provenance() + chunk * CHUNK_SIZE + PROBES[probe]
    }

    /// The address of each probe of `chunk`, and what should be there.
    fn probes(&self, chunk: usize) -> [(usize, u64); PROBES.len()] {
        std::array::from_fn(|probe| (self.address(chunk, probe), self.model[chunk][probe]))
    }

    fn is_held(&self, chunk: usize) -> bool {
        self.holds.iter().any(|(chunks, _)| chunks.contains(&chunk))
    }
}

struct World {
    rt: Runtime,
    streams: [Stream; 2],
    buffers: Vec<Buffer>,
}

impl World {
    fn new(capacities: [usize; 2], mover: Mover, eviction: Eviction, read_ahead: usize) -> Self {
        let builder = Runtime::builder().mover(mover).eviction(eviction).read_ahead(read_ahead);
        let [first, second] = capacities.map(|chunks| chunks * CHUNK_SIZE);
        let rt = builder.thread_device(first).thread_device(second).build().unwrap();
        Self { streams: [0, 1].map(|device| rt.stream(device).unwrap()), rt, buffers: Vec::new() }
    }

    fn allocate(&mut self, chunks: usize, force_host: bool) {
        let flags = if force_host { BufferFlags::FORCE_HOST } else { BufferFlags::NONE };
        // SAFETY: there is no host pointer.
        let real = unsafe { self.rt.create_buffer(flags, chunks * CHUNK_SIZE, ptr::null_mut()) };
        let (real, model) = (real.unwrap(), vec![[0; PROBES.len()]; chunks]);
        if force_host {
            // SAFETY: the buffer is new. Once all its pages are present, they must stay so.
            unsafe { real.as_ptr().write_bytes(0, real.size()) };
        }
        self.buffers.push(Buffer { real, model, holds: Vec::new() });
    }

    fn locate(&self, Part([buffer, start, length]): Part) -> (usize, Range<usize>) {
        let buffer = buffer.index(self.buffers.len());
        let chunks = self.buffers[buffer].model.len();
        let start = start.index(chunks);
        (buffer, start..start + 1 + length.index(chunks - start))
    }

    fn region(&self, part: Part) -> (Region, bool) {
        let (buffer, chunks) = self.locate(part);
        (self.buffers[buffer].region(&chunks), self.buffers[buffer].real.is_force_host())
    }

    /// Runs `body` on the host or as a kernel.
    fn run_on(&self, side: Location, launch: Launch, body: impl Fn() + Send + Sync + 'static) {
        match side {
            Location::Device(index) => {
                self.streams[index].launch(launch, 1, move |_| body()).wait().unwrap();
            }
            _ => body(),
        }
    }

    fn expect(&self, side: Location, launch: Launch, probes: Vec<(usize, u64)>) {
        let ((sender, seen), asked) = (mpsc::channel(), probes.clone());
        self.run_on(side, launch, move || {
            for &(address, _) in &asked {
                // SAFETY: the address is in a live buffer, and one side runs at a time.
                let value = unsafe { ptr::with_exposed_provenance::<u64>(address).read_volatile() };
                sender.send((address, value)).unwrap();
            }
        });
        assert_eq!(seen.try_iter().collect::<Vec<_>>(), probes, "as {side} sees them");
    }

    fn take(&mut self, step: Step) {
        if self.buffers.is_empty() {
            self.allocate(5, false);
        }
        match step {
            Step::Allocate { .. } if self.buffers.len() == MAX_BUFFERS => {}
            Step::Allocate { chunks, force_host } => self.allocate(chunks, force_host),
            Step::Free(part) => _ = self.buffers.remove(self.locate(part).0),
            Step::Read(side, part) => {
                let (buffer, chunks) = self.locate(part);
                let probes = chunks.flat_map(|chunk| self.buffers[buffer].probes(chunk)).collect();
                self.expect(side, Launch::new().reads(self.region(part).0), probes);
            }
            Step::Write(side, part, probe, value) => self.write(side, part, probe, value),
            Step::Batch(entries) => self.batch(&entries),
            Step::Advise(part, advice) => {
                let (region, force_host) = self.region(part);
                assert_eq!(self.rt.advise(region, advice).is_err(), force_host);
            }
            Step::Discard(part) => {
                let ((buffer, chunks), (region, force_host)) =
                    (self.locate(part), self.region(part));
                let buffer = &mut self.buffers[buffer];
                // SAFETY: nothing else uses the memory until this has ended.
                let done =
                    unsafe { self.streams[0].discard(region) }.and_then(|event| event.wait());
                assert_eq!(done.is_err(), force_host || chunks.clone().any(|c| buffer.is_held(c)));
                if done.is_ok() {
                    buffer.model[chunks].fill([0; PROBES.len()]);
                }
            }
            Step::Hold(part) => {
                let (hold, (buffer, chunks)) =
                    (self.rt.hold(self.region(part).0), self.locate(part));
                self.buffers[buffer].holds.push((chunks, hold.unwrap()));
            }
            Step::Release(part) => {
                let buffer = self.locate(part).0;
                self.buffers[buffer].holds.pop();
            }
        }
    }

    fn write(&mut self, side: Location, part: Part, probe: usize, value: u64) {
        let ((buffer, chunks), (region, _)) = (self.locate(part), self.region(part));
        let buffer = &mut self.buffers[buffer];
        let write = |chunk: usize| {
            buffer.model[chunk][probe] = value ^ chunk as u64;
            buffer.probes(chunk)[probe]
        };
        let writes: Vec<_> = chunks.map(write).collect();
        let launch = [Launch::new(), Launch::new().writes(region).only_named()];
        self.run_on(side, launch[value as usize % 2].clone(), move || {
            for &(address, value) in &writes {
                // SAFETY: the address is in a live buffer, and one side runs at a time.
                unsafe { ptr::with_exposed_provenance_mut::<u64>(address).write_volatile(value) };
            }
        });
    }

    fn batch(&self, entries: &[(Part, Location)]) {
        let (regions, force_host): (Vec<_>, Vec<_>) =
            entries.iter().map(|&(part, _)| self.region(part)).unzip();
        let pointers: Vec<_> =
            regions.iter().map(|r| ptr::without_provenance(r.address())).collect();
        let sizes: Vec<_> = regions.iter().map(|region| region.bytes()).collect();
        let locations: Vec<RawLocation> = entries.iter().map(|&(_, to)| to.into()).collect();
        let (count, starts) = (entries.len(), Vec::from_iter(0..entries.len()));
        let (pointers, sizes, locations, starts) =
            (pointers.as_ptr(), sizes.as_ptr(), locations.as_ptr(), starts.as_ptr());
        // SAFETY: each array has `count` elements.
        let queued = unsafe {
            self.streams[1].prefetch_batch_raw(pointers, sizes, count, locations, starts, count, 0)
        };
        assert_eq!(queued.is_err(), force_host.contains(&true));
        if let Ok(event) = queued {
            event.wait().unwrap();
            let last = self.rt.query(regions[count - 1]).unwrap();
            assert_eq!(last.last_prefetch, Some(entries[count - 1].1));
        }
    }

    fn check(&self, order: [Location; 3]) {
        let mut readable = order.map(|side| (side, Vec::new()));
        let mut used = [0; 2];
        for buffer in &self.buffers {
            let info = self.rt.query(&buffer.real).unwrap();
            (0..2).for_each(|device| used[device] += info.bytes_at(Location::Device(device)));
            for (chunk, place) in info.chunks.iter().enumerate() {
                let region = buffer.region(&(chunk..chunk + 1));
                if buffer.real.is_force_host() || buffer.is_held(chunk) {
                    assert_eq!(place.only(), Some(Location::Host));
                    assert_eq!(present_pages(region), CHUNK_SIZE / page_size());
                }
                assert!(!place.is_untouched() || buffer.model[chunk] == [0; PROBES.len()]);
                assert!(
                    place.locations().count() < 2 || self.rt.query(region).unwrap().read_mostly
                );
                let sides = readable.iter_mut().filter(|(side, _)| place.contains(*side));
                sides.for_each(|(_, probes)| probes.extend(buffer.probes(chunk)));
            }
        }
        let capacities: Vec<usize> = self.rt.devices().map(|device| device.capacity()).collect();
        assert!(used[0] <= capacities[0] && used[1] <= capacities[1], "{used:?}");
        assert!(self.rt.counters().peak_device_bytes as usize <= capacities[0].max(capacities[1]));
        readable.into_iter().for_each(|(side, probes)| self.expect(side, Launch::new(), probes));
    }

    /// Compares every byte, so that one which was never written is seen to be zero.
    fn finish(self) {
        for Buffer { real, model, .. } in &self.buffers {
            // SAFETY: the buffer is live and aligned, and nothing is running.
            let words =
                unsafe { std::slice::from_raw_parts(real.as_ptr().cast(), real.size() / 8) };
            for (chunk, values) in <[u64]>::chunks(words, CHUNK_SIZE / 8).zip(model) {
                let written = values.iter().filter(|&&value| value != 0).count();
                assert_eq!(PROBES.map(|offset| chunk[offset / 8]), *values);
                assert_eq!(chunk.iter().filter(|&&word| word != 0).count(), written);
            }
        }
    }
}

fn page_size() -> usize {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

proptest! {
    #![proptest_config(Config {
        cases: 96,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn memory_matches_the_model_after_every_step(
        capacities in [1..5usize, 1..4usize],
        mover in select(movers()),
        eviction in select(&[Eviction::Adaptive, Eviction::Fifo][..]),
        read_ahead in select(&[0usize, 4][..]),
        order in Just(SIDES).prop_shuffle(),
        steps in steps(),
    ) {
        let mut world = World::new(capacities, mover, eviction, read_ahead);
        for step in steps {
            world.take(step);
            world.check(order);
        }
        world.finish();
    }
}
