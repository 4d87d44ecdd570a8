//! Copying and filling with a GPU.
//!
//! Kernels do the work, because the driver's own copies refuse a range that is partly on the host,
//! and reach some of its addresses with the CPU, which would fault inside the driver.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;

use parking_lot::Mutex;
use uvm::cuda::{Context, Stream as CudaStream, sys as cu};

use super::{Function, Module};
use crate::{MIB, Result};

#[derive(Clone, Debug)]
struct Kernels {
    copy: Function,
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
        let kernels =
            Self { copy: module.function("uvm_copy")?, fill: module.function("uvm_fill")? };
        let first = LOADED.lock().entry(context.ordinal()).or_insert(kernels.clone()).clone();
        Ok(first)
    }

    /// # Safety
    ///
    /// As [`Operation::queue`].
    unsafe fn queue(&self, operation: Operation, stream: cu::CUstream) -> Result<()> {
        const THREADS: u32 = 256;
        const MOST_BLOCKS: usize = 4096;
        let (kernel, mut values) = match operation {
            Operation::Copy { to, from, bytes } => (&self.copy, [to, from, bytes]),
            Operation::Fill { to, word, bytes } => {
                (&self.fill, [to, usize::from_le_bytes(word), bytes])
            }
        };
        let blocks = values[2].div_ceil(16 * THREADS as usize).clamp(1, MOST_BLOCKS) as u32;
        let mut params = values.each_mut().map(|value| ptr::from_mut(value).cast::<c_void>());
        let (params, extra) = (params.as_mut_ptr(), ptr::null_mut());
        // SAFETY: both kernels take these three parameters, and the caller vouches for the rest.
        kernel.context().call("starting on the GPU", || unsafe {
            cu::cuLaunchKernel(kernel.raw(), blocks, 1, 1, THREADS, 1, 1, 0, stream, params, extra)
        })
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
