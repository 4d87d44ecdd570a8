//! The same few kernels on either kind of device.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use uvm_runtime::cuda::{Function, Geometry, Params};
use uvm_runtime::{
    Builder, CHUNK_SIZE, DeviceKind, Event, Group, HostBuffer, Launch, Managed, Region, Runtime,
    Stream, Termination,
};
use uvm_tests::WORDS;

pub(crate) type Words = [AtomicU64];

/// The groups of [`Kit::end`]: far more than a GPU runs at once.
pub(crate) const MANY: usize = 1 << 20;

pub(crate) struct Kit {
    pub(crate) stream: Stream,
    pub(crate) rt: Runtime,
    /// Loaded beforehand, since loading may wait for a kernel that is running. None for threads.
    functions: HashMap<&'static str, Function>,
}

/// # Safety
///
/// The launch that uses them keeps `region` allocated.
unsafe fn words<'a>(region: Region) -> &'a Words {
    let start = std::ptr::with_exposed_provenance(region.address());
    // SAFETY: passed on to the caller.
    unsafe { std::slice::from_raw_parts(start, region.bytes() / 8) }
}

impl Kit {
    /// A device of `chunks` chunks.
    pub(crate) fn new(kind: DeviceKind, chunks: usize) -> Self {
        let (builder, capacity) = (Runtime::builder().thrash_guard(false), chunks * CHUNK_SIZE);
        Self::with(if kind == DeviceKind::Cuda {
            builder.cuda_device(capacity)
        } else {
            builder.thread_device(capacity)
        })
    }

    pub(crate) fn with(builder: Builder) -> Self {
        let rt = builder.build().unwrap();
        let device = rt.device(0).unwrap();
        let module =
            device.ordinal().map(|_| device.load_ptx(include_str!("kernels.ptx")).unwrap());
        let load = |name| Some((name, module.as_ref()?.function(name).unwrap()));
        let names = ["add", "sum", "walk", "end", "linger", "crash"];
        Self {
            stream: device.stream().unwrap(),
            rt,
            functions: names.into_iter().filter_map(load).collect(),
        }
    }

    /// The same device, with another stream.
    pub(crate) fn sibling(&self) -> Self {
        Self {
            stream: self.rt.stream(0).unwrap(),
            rt: self.rt.clone(),
            functions: self.functions.clone(),
        }
    }

    /// `chunks` chunks on the host, in which each word holds its own index.
    pub(crate) fn numbered(&self, chunks: usize) -> Managed<AtomicU64> {
        self.rt.alloc_with(chunks * WORDS, |index| AtomicU64::new(index as u64)).unwrap()
    }

    pub(crate) fn flags(&self) -> HostBuffer<'static, AtomicU64> {
        self.rt.host_buffer(2).unwrap()
    }

    /// Launches the GPU's kernel `name`, or else `closure`.
    pub(crate) fn launch(
        &self,
        launch: Launch,
        (name, geometry, params): (&str, Geometry, Params),
        groups: usize,
        closure: impl Fn(&Group<'_>) + Send + Sync + 'static,
    ) -> Event {
        match self.functions.get(name) {
            // SAFETY: the kernels use atomics, on the ranges that the callers name.
            Some(function) => unsafe {
                self.stream.launch_cuda(launch, function, geometry, params)
            },
            None => self.stream.launch(launch, groups, closure),
        }
    }

    /// Adds `amount` to every `step`th word.
    pub(crate) fn add_every(&self, step: usize, target: &Words, amount: u64) -> Event {
        self.add_as(Launch::new().writes(target), step, target, amount)
    }

    pub(crate) fn add(&self, target: &Words, amount: u64) -> Event {
        self.add_every(1, target, amount)
    }

    pub(crate) fn add_as(&self, launch: Launch, step: usize, target: &Words, amount: u64) -> Event {
        let params =
            Params::new().pointer(target.as_ptr()).value(target.len()).value(step).value(amount);
        let region = Region::of(target);
        self.launch(launch, ("add", Geometry::new(256, 256), params), 1, move |_| {
            // SAFETY: the launch keeps it.
            unsafe { words(region) }
                .iter()
                .step_by(step)
                .for_each(|word| _ = word.fetch_add(amount, Relaxed));
        })
    }

    pub(crate) fn sum(&self, source: &Words) -> u64 {
        let total = self.flags();
        let params =
            Params::new().pointer(source.as_ptr()).value(source.len()).pointer(total.as_ptr());
        let regions = [Region::of(source), Region::from(&total)];
        let summed = self.launch(
            Launch::new().reads(source),
            ("sum", Geometry::new(8, 128), params),
            1,
            move |_| {
                // SAFETY: the launch keeps them.
                let [source, total] = regions.map(|region| unsafe { words(region) });
                total[0].store(source.iter().map(|word| word.load(Relaxed)).sum(), Relaxed);
            },
        );
        summed.wait().map(|()| total[0].load(Relaxed)).unwrap()
    }

    /// Adds up the list that starts at `head`. The launch names nothing.
    pub(crate) fn walk(&self, head: &Words) -> u64 {
        let total = self.flags();
        let params = Params::new().pointer(head.as_ptr()).pointer(total.as_ptr());
        let (head, out) = (head.as_ptr().expose_provenance(), Region::from(&total));
        let walked =
            self.launch(Launch::new(), ("walk", Geometry::new(1, 1), params), 1, move |_| {
                let mut address = head;
                while address != 0 {
                    let node = Region::new(std::ptr::with_exposed_provenance::<u8>(address), 16);
                    // SAFETY: the launch keeps all allocations.
                    let [node, total] = [node, out].map(|region| unsafe { words(region) });
                    total[0].fetch_add(node[0].load(Relaxed), Relaxed);
                    address = node[1].load(Relaxed) as usize;
                }
            });
        walked.wait().map(|()| total[0].load(Relaxed)).unwrap()
    }

    /// A kernel whose first group asks for each of `ways` to end.
    pub(crate) fn end(&self, ways: &'static [Termination]) -> Event {
        let bits: u64 = ways.iter().map(|&how| 1 << how as u32).sum();
        let gpu = ("end", Geometry::new(MANY, 32), Params::new().value(bits).control());
        self.launch(Launch::new().only_named(), gpu, MANY, move |group| match group.index() {
            0 => ways.iter().for_each(|&how| group.terminate(how)),
            _ => while !ways.is_empty() && !group.should_stop() {},
        })
    }

    /// Starts a kernel that runs until `flags[1]` is set, and returns once it is running.
    pub(crate) fn linger(&self, launch: Launch, flags: &Words) -> Event {
        let (params, region) = (Params::new().pointer(flags.as_ptr()).control(), Region::of(flags));
        let event = self.launch(
            launch.writes(flags),
            ("linger", Geometry::new(1, 1), params),
            1,
            move |group| {
                // SAFETY: the launch keeps it.
                let flags = unsafe { words(region) };
                flags[0].store(1, SeqCst);
                while flags[1].load(SeqCst) == 0 && !group.should_stop() {
                    std::thread::yield_now();
                }
            },
        );
        while flags[0].load(SeqCst) == 0 {
            assert!(!event.is_finished(), "{:?}", event.status());
            std::thread::yield_now();
        }
        event
    }
}

/// Whether each word holds its own index, plus `added`.
pub(crate) fn is_numbered(words: &Words, added: u64) -> bool {
    words.iter().enumerate().all(|(index, word)| word.load(Relaxed) == index as u64 + added)
}
