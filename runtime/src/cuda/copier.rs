//! Copying and filling with a GPU.
//!
//! Kernels do the work, because the driver's own copies refuse a range that is partly on the host,
//! and reach some of its addresses with the CPU, which would fault inside the driver.

use std::collections::BTreeMap;
use std::ptr;

use parking_lot::Mutex;
use uvm::cuda::{Context, Stream as CudaStream, sys as cu};
use uvm::plain::Departure;

use super::{Function, Geometry, Module, Params};
use crate::{MIB, Result};

/// The bytes that a thread copies at a time.
const WORD: usize = 16;

#[derive(Clone, Debug)]
struct Kernels {
    copy: Function,
    paced_copy: Function,
    fill: Function,
}

/// What one command needs to copy with one GPU. Copiers are reused and never destroyed, because
/// freeing pinned memory waits for every running kernel.
#[derive(Debug)]
pub(crate) struct Copier {
    kernels: Kernels,
    stream: CudaStream,
    /// The address of the bounce buffer, once there is one.
    bounce: Option<usize>,
}

/// The copiers that no command is using, by their GPU's number.
static IDLE: Mutex<BTreeMap<usize, Vec<Copier>>> = Mutex::new(BTreeMap::new());

impl Kernels {
    fn get(context: &'static Context) -> Result<Self> {
        static LOADED: Mutex<BTreeMap<usize, Kernels>> = Mutex::new(BTreeMap::new());
        if let Some(kernels) = LOADED.lock().get(&context.ordinal()) {
            return Ok(kernels.clone());
        }
        let module = Module::load(context, concat!(include_str!("copier.ptx"), "\0").as_bytes())?;
        let kernels = Self {
            copy: module.function("uvm_copy")?,
            paced_copy: module.function("uvm_paced_copy")?,
            fill: module.function("uvm_fill")?,
        };
        let first = LOADED.lock().entry(context.ordinal()).or_insert(kernels.clone()).clone();
        Ok(first)
    }

    /// # Safety
    ///
    /// As [`Operation::queue`].
    unsafe fn queue(&self, operation: Operation, stream: cu::CUstream) -> Result<()> {
        const THREADS: usize = 256;
        const MOST_BLOCKS: usize = 4096;
        let (kernel, values) = match operation {
            Operation::Copy { to, from, bytes } => (&self.copy, [to, from, bytes]),
            Operation::Fill { to, word, bytes } => {
                (&self.fill, [to, usize::from_le_bytes(word), bytes])
            }
        };
        let geometry =
            Geometry::new(values[2].div_ceil(WORD * THREADS).clamp(1, MOST_BLOCKS), THREADS);
        let params = values.into_iter().fold(Params::new(), Params::value);
        // SAFETY: those are the kernel's parameters, and the caller vouches for the rest.
        unsafe { kernel.start(stream, geometry, &params, 0) }
    }
}

/// A [`PacedCopy`](uvm::plain::PacedCopy).
pub(crate) unsafe fn paced_copy(
    gpu: &'static Context,
    stream: cu::CUstream,
    Departure { to, from, bytes, speed, snapshot }: Departure,
) -> Result<()> {
    const THREADS: usize = 1024;
    // Few blocks send more evenly, but comparing takes many to reach the card's own speed.
    // Each paces itself, so all must run at once.
    let processors =
        || gpu.attribute(cu::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    let blocks = snapshot.map_or(0, |_| processors()).max(8);
    let period = (1e9 * (blocks * THREADS * WORD) as f32 / speed) as usize;
    let (snapshot, counter) = snapshot.map_or((0, 0), |it| (it.address, it.counter));
    let values = [to, from, bytes, period, snapshot, counter];
    let params = values.into_iter().fold(Params::new(), Params::value);
    // SAFETY: those are the kernel's parameters, and the caller vouches for the rest.
    unsafe {
        Kernels::get(gpu)?.paced_copy.start(stream, Geometry::new(blocks, THREADS), &params, 0)
    }
}

impl Copier {
    /// The size of a bounce buffer.
    pub(crate) const BOUNCE: usize = 4 * MIB;

    /// Loads the kernels ahead of the first copy. Loading waits for every running kernel, and by
    /// then one of those might be waiting for the copy. If it fails, that copy reports why.
    pub(crate) fn prepare(context: &'static Context) {
        _ = Kernels::get(context);
    }

    /// Calls `body` with a copier of its own.
    pub(crate) fn with<R>(
        context: &'static Context,
        body: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        let idle = IDLE.lock().get_mut(&context.ordinal()).and_then(Vec::pop);
        let mut copier = match idle {
            Some(copier) => copier,
            None => Self {
                kernels: Kernels::get(context)?,
                stream: CudaStream::new(context)?,
                bounce: None,
            },
        };
        let outcome = body(&mut copier);
        IDLE.lock().entry(context.ordinal()).or_default().push(copier);
        outcome
    }

    /// The address of [`BOUNCE`](Self::BOUNCE) bytes that the CPU and every GPU can reach.
    pub(crate) fn bounce(&mut self) -> Result<usize> {
        if let Some(address) = self.bounce {
            return Ok(address);
        }
        let mut start = ptr::null_mut();
        let flags = cu::CU_MEMHOSTALLOC_PORTABLE | cu::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the call only writes `start`.
        self.kernels.copy.context().call("pinning a buffer to copy through", || unsafe {
            cu::cuMemHostAlloc(&mut start, Self::BOUNCE, flags)
        })?;
        Ok(*self.bounce.insert(start.expose_provenance()))
    }

    /// Does `operation`, and waits for that.
    ///
    /// # Safety
    ///
    /// The GPU may use its ranges until this returns.
    pub(crate) unsafe fn run(&self, operation: Operation) -> Result<()> {
        let _running = self.kernels.copy.context().run();
        // SAFETY: passed on to the caller, and the stream is this copier's.
        let started = unsafe { self.kernels.queue(operation, self.stream.raw()) };
        started.and(self.stream.synchronize("running on the GPU"))
    }
}

/// A copy or a fill, by its addresses.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields say what they are")]
pub enum Operation {
    /// The ranges do not overlap.
    Copy { to: usize, from: usize, bytes: usize },
    /// Sets the byte at each address `a` to `word[a % 8]`.
    Fill { to: usize, word: [u8; 8], bytes: usize },
}

impl Operation {
    /// The word of a fill that puts copies of `pattern`, whose length divides 8, at `to`.
    pub fn word(to: usize, pattern: &[u8]) -> [u8; 8] {
        std::array::from_fn(|at| pattern[at.wrapping_sub(to) % pattern.len()])
    }

    /// Queues it on one of the program's own streams.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of `gpu`, which may use the ranges until it has done the work.
    pub unsafe fn queue(self, gpu: &'static Context, stream: cu::CUstream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { Kernels::get(gpu)?.queue(self, stream) }
    }
}
