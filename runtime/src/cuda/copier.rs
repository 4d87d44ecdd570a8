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

    /// Copies `bytes` bytes, and waits for that.
    ///
    /// # Safety
    ///
    /// The GPU may write the first range and read the second until this returns.
    pub(crate) unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.run(&self.kernels.copy, to, from as u64, bytes) }
    }

    /// Sets the byte at each address `a` of a range to `word[a % 8]`, and waits for that.
    ///
    /// # Safety
    ///
    /// The GPU may write the range until this returns.
    pub(crate) unsafe fn fill(&self, to: usize, word: [u8; 8], bytes: usize) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.run(&self.kernels.fill, to, u64::from_le_bytes(word), bytes) }
    }

    unsafe fn run(&self, kernel: &Function, to: usize, source: u64, bytes: usize) -> Result<()> {
        const THREADS: u32 = 256;
        const MOST_BLOCKS: usize = 4096;
        let blocks = bytes.div_ceil(16 * THREADS as usize).clamp(1, MOST_BLOCKS) as u32;
        let mut values = [to as u64, source, bytes as u64];
        let mut params = values.each_mut().map(|value| ptr::from_mut(value).cast::<c_void>());
        let (params, stream, extra) = (params.as_mut_ptr(), self.stream.raw(), ptr::null_mut());
        let _running = kernel.context().run();
        // SAFETY: both kernels take these three parameters, and the caller vouches for the ranges.
        let started = kernel.context().call("starting on the GPU", || unsafe {
            cu::cuLaunchKernel(kernel.raw(), blocks, 1, 1, THREADS, 1, 1, 0, stream, params, extra)
        });
        started.and(self.stream.synchronize("running on the GPU"))
    }
}
