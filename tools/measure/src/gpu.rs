//! The GPU's kernels, and its baselines, which call the driver directly.

use std::ffi::{CStr, CString, c_void};
use std::ops::Range;
use std::ptr;
use std::time::Duration;

use anyhow::{Context as _, Result};
use uvm_runtime::cuda::{Function, Geometry, Params};
use uvm_runtime::internal::cuda::{Context, Stream as CudaStream, sys as cu};
use uvm_runtime::{Device, Launch, Location, Stream};

use super::data::{Data, WORDS};
use super::rig::{Baseline, LAUNCHES, Rig};
use super::row::time;

const PTX: &str = include_str!("kernels.ptx");
const THREADS: usize = 256;
const WORDS_PER_BLOCK: usize = 2 * THREADS;

pub(super) struct Gpu {
    increment: Function,
    nothing: Function,
    context: &'static Context,
    stream: CudaStream,
    module: cu::CUmodule,
    /// These three are of one size.
    plain: cu::CUdeviceptr,
    pinned: *mut c_void,
    pageable: Vec<u8>,
}

impl Gpu {
    pub(super) fn new(device: &Device, size: usize) -> Result<Self> {
        let (module, context) =
            (device.load_ptx(PTX)?, Context::get(device.ordinal().context("that is no GPU")?)?);
        let mut gpu = Self {
            increment: module.function("increment")?,
            nothing: module.function("nothing")?,
            context,
            stream: CudaStream::new(context)?,
            module: ptr::null_mut(),
            plain: 0,
            pinned: ptr::null_mut(),
            pageable: vec![0x5a; size],
        };
        let ptx = CString::new(PTX)?;
        // SAFETY: each call writes only its field, and the last fills what the one before made.
        unsafe {
            context
                .call("loading", || cu::cuModuleLoadData(&mut gpu.module, ptx.as_ptr().cast()))?;
            context.call("allocating", || cu::cuMemAlloc_v2(&mut gpu.plain, size))?;
            context.call("allocating", || cu::cuMemHostAlloc(&mut gpu.pinned, size, 0))?;
            gpu.pinned.write_bytes(0x5a, size);
        }
        gpu.time(Baseline::BestCopy(Location::Device(0)))?;
        Ok(gpu)
    }

    /// Times `count` rounds of queueing `work` and waiting for it, with the context already current.
    fn rounds(&self, count: u32, work: impl Fn(cu::CUstream) -> cu::CUresult) -> Result<Duration> {
        let (stream, ok) = (self.stream.raw(), cu::CUresult::CUDA_SUCCESS);
        // SAFETY: the stream is alive.
        let round = |_| [work(stream), unsafe { cu::cuStreamSynchronize(stream) }];
        let all = || (0..count).flat_map(round).find(|&status| status != ok).unwrap_or(ok);
        time(|| Ok(self.context.call("running a baseline", all)?))
    }

    fn launches(&self, count: u32, name: &CStr, blocks: usize, threads: usize) -> Result<Duration> {
        let mut function = ptr::null_mut();
        // SAFETY: the module is loaded, and the call only writes `function`.
        let find = || unsafe { cu::cuModuleGetFunction(&mut function, self.module, name.as_ptr()) };
        self.context.call("finding a kernel", find)?;
        let (blocks, threads) = (blocks.try_into()?, threads.try_into()?);
        self.rounds(count, |stream| {
            let mut params = [(&raw const self.plain).cast_mut().cast()];
            // SAFETY: each kernel takes that one pointer at most, and its grid covers no more.
            unsafe {
                cu::cuLaunchKernel(
                    function,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    stream,
                    params.as_mut_ptr(),
                    ptr::null_mut(),
                )
            }
        })
    }
}

impl Rig for Gpu {
    fn describe(&self, baseline: Baseline) -> String {
        match baseline {
            Baseline::BestCopy(_) | Baseline::LoneCopy => "pinned cuMemcpyAsync",
            Baseline::Textbook => "pageable cuMemcpy",
            Baseline::Kernel => "the same kernel on plain device memory",
            Baseline::Launches => "a bare launch and wait",
        }
        .into()
    }

    fn time(&mut self, baseline: Baseline) -> Result<Duration> {
        let (plain, size) = (self.plain, self.pageable.len());
        let host = if baseline == Baseline::Textbook {
            self.pageable.as_mut_ptr().cast()
        } else {
            self.pinned
        };
        // SAFETY: both buffers have `size` bytes, and the copy is waited for.
        let up = |stream| unsafe { cu::cuMemcpyHtoDAsync_v2(plain, host, size, stream) };
        // SAFETY: as above.
        let down = |stream| unsafe { cu::cuMemcpyDtoHAsync_v2(host, plain, size, stream) };
        match baseline {
            Baseline::BestCopy(Location::Device(_)) => self.rounds(1, up),
            Baseline::BestCopy(_) | Baseline::LoneCopy | Baseline::Textbook => self.rounds(1, down),
            Baseline::Kernel => self.launches(1, c"increment", size / 8 / WORDS_PER_BLOCK, THREADS),
            Baseline::Launches => self.launches(LAUNCHES, c"nothing", 1, 1),
        }
    }

    fn increment(&self, data: &mut Data, chunks: Range<usize>) -> Result<()> {
        let words = &mut data.words[chunks.start * WORDS..chunks.end * WORDS];
        let (launch, geometry) =
            (Launch::new().writes(&*words), Geometry::new(words.len() / WORDS_PER_BLOCK, THREADS));
        let params = Params::new().pointer(words.as_mut_ptr());
        // SAFETY: the grid covers exactly `words`, which stay borrowed until the kernel has ended.
        Ok(unsafe { data.stream.launch_cuda(launch, &self.increment, geometry, params) }.wait()?)
    }

    fn launch_nothing(&self, stream: &Stream) -> Result<()> {
        let (launch, geometry) = (Launch::new().only_named(), Geometry::new(1, 1));
        // SAFETY: the kernel has no parameters and touches nothing.
        Ok(unsafe { stream.launch_cuda(launch, &self.nothing, geometry, Params::new()) }.wait()?)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: each is ours, or null and then refused. No work is in flight.
        self.context.status(|| unsafe {
            cu::cuMemFreeHost(self.pinned);
            cu::cuMemFree_v2(self.plain);
            cu::cuModuleUnload(self.module)
        });
    }
}
