//! The GPU's kernels, and its baselines, which call the driver directly.

use std::ffi::{CStr, CString, c_void};
use std::ops::Range;
use std::time::Duration;
use std::{ptr, slice};

use anyhow::{Context as _, Result, ensure};
use uvm_runtime::cuda::{Function, Geometry, Params};
use uvm_runtime::internal::cuda::{Context, Stream as CudaStream, sys as cu};
use uvm_runtime::{Device, Event, Launch, Location, Stream};

use super::data::{Data, WORDS, pattern};
use super::reading::Reading;
use super::rig::{Baseline, LAUNCHES, Rig};
use super::row::time;

const PTX: &str = include_str!("kernels.ptx");
const THREADS: usize = 256;
const WORDS_PER_BLOCK: usize = 2 * THREADS;
/// Each warp of `add_rows` takes eight rows.
const ROWS_PER_BLOCK: usize = THREADS / 32 * 8;

pub(super) struct Gpu {
    increment: Function,
    nothing: Function,
    triple: Function,
    add_rows: Function,
    context: &'static Context,
    stream: CudaStream,
    /// For the other direction.
    second_stream: CudaStream,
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
            triple: module.function("triple")?,
            add_rows: module.function("add_rows")?,
            context,
            stream: CudaStream::new(context)?,
            second_stream: CudaStream::new(context)?,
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
        let stream = self.stream.raw();
        // SAFETY: the stream is alive.
        let round = |_| [work(stream), unsafe { cu::cuStreamSynchronize(stream) }];
        let all = || first_failure((0..count).flat_map(round));
        time(|| Ok(self.context.call("running a baseline", all)?))
    }

    /// Times `count` bare launches and waits of the kernel `name`.
    ///
    /// # Safety
    ///
    /// `params` are the kernel's, and lead it only to the rig's own memory.
    unsafe fn launches(
        &self,
        count: u32,
        name: &CStr,
        shape: [usize; 2],
        params: &[u64],
    ) -> Result<Duration> {
        // SAFETY: passed on to the caller.
        self.rounds(count, unsafe { self.launcher(name, shape, params) }?)
    }

    /// A function that queues the kernel `name` on a stream.
    ///
    /// # Safety
    ///
    /// As [`launches`](Self::launches).
    unsafe fn launcher(
        &self,
        name: &CStr,
        [blocks, threads]: [usize; 2],
        params: &[u64],
    ) -> Result<impl Fn(cu::CUstream) -> cu::CUresult> {
        let mut function = ptr::null_mut();
        // SAFETY: the module is loaded, and the call only writes `function`.
        let find = || unsafe { cu::cuModuleGetFunction(&mut function, self.module, name.as_ptr()) };
        self.context.call("finding a kernel", find)?;
        let (blocks, threads) = (blocks.try_into()?, threads.try_into()?);
        let params: Vec<*const u64> = params.iter().map(ptr::from_ref).collect();
        Ok(move |stream| {
            let params = if params.is_empty() { ptr::null() } else { params.as_ptr() };
            // SAFETY: passed on to the caller. The driver only reads the parameters.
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
                    params.cast_mut().cast(),
                    ptr::null_mut(),
                )
            }
        })
    }

    /// Times the copying of all the bytes each way: one half of each buffer goes twice.
    fn both_ways(&self) -> Result<Duration> {
        let (half, second) = (self.pageable.len() / 2, self.second_stream.raw());
        let (host, card) = (self.pinned.wrapping_byte_add(half), self.plain + half as u64);
        // SAFETY: the four halves are the rig's and are apart, and both streams are waited for.
        self.rounds(1, |first| unsafe {
            let copy = || {
                [
                    cu::cuMemcpyHtoDAsync_v2(self.plain, self.pinned, half, first),
                    cu::cuMemcpyDtoHAsync_v2(host, card, half, second),
                ]
            };
            first_failure(
                [copy(), copy()].into_iter().flatten().chain([cu::cuStreamSynchronize(second)]),
            )
        })
    }

    /// Times `count` empty kernels that are queued at once, on `stream`, on a bare CUDA stream, and
    /// on that with an event after each.
    pub(super) fn queued_launches(&self, stream: &Stream, count: u32) -> Result<[Duration; 3]> {
        let ours = time(|| {
            (0..count).for_each(|_| _ = self.queue_nothing(stream));
            Ok(stream.synchronize()?)
        })?;
        // SAFETY: the kernel has no parameters and touches nothing.
        let launch = unsafe { self.launcher(c"nothing", [1, 1], &[]) }?;
        let bare = self.rounds(1, |stream| first_failure((0..count).map(|_| launch(stream))))?;
        let marker = self.stream.mark()?;
        // SAFETY: the event and the stream are alive.
        let both = |stream| [launch(stream), unsafe { cu::cuEventRecord(marker.raw(), stream) }];
        Ok([
            ours,
            bare,
            self.rounds(1, |stream| first_failure((0..count).flat_map(|_| both(stream))))?,
        ])
    }

    fn queue_nothing(&self, stream: &Stream) -> Event {
        let (launch, geometry) = (Launch::new().only_named(), Geometry::new(1, 1));
        // SAFETY: the kernel has no parameters and touches nothing.
        unsafe { stream.launch_cuda(launch, &self.nothing, geometry, Params::new()) }
    }

    /// Gives the pinned memory the words that [`Data`] starts with.
    pub(super) fn fill_pinned(&mut self) {
        // SAFETY: the memory is that large and initialised, and no work is in flight.
        let words: &mut [u64] =
            unsafe { slice::from_raw_parts_mut(self.pinned.cast(), self.pageable.len() / 8) };
        words.iter_mut().enumerate().for_each(|(index, word)| *word = pattern(index));
    }

    /// Times `count` launches that each make `reading` of the pinned memory, and checks their sum.
    pub(super) fn read_pinned(&self, reading: Reading, count: u32) -> Result<Duration> {
        assert!(reading.bytes() <= self.pageable.len());
        let shape = [reading.rows / ROWS_PER_BLOCK, THREADS];
        let params = self.reading_params(self.pinned.expose_provenance(), reading);
        // SAFETY: the kernel reads no more than the pinned memory has, and adds to the plain memory.
        self.checked(reading, count, || unsafe {
            self.launches(count, c"add_rows", shape, &params)
        })
    }

    /// The same for `data`, which each launch names.
    pub(super) fn read_managed(
        &self,
        data: &Data,
        reading: Reading,
        count: u32,
    ) -> Result<Duration> {
        assert!(reading.bytes() <= data.bytes());
        let geometry = Geometry::new(reading.rows / ROWS_PER_BLOCK, THREADS);
        let params = self.reading_params(data.words.as_ptr().expose_provenance(), reading);
        let round = |_| {
            let launch = Launch::new().reads(&data.words);
            let params = params.into_iter().fold(Params::new(), Params::value);
            // SAFETY: the kernel reads `data`, which stays borrowed, and adds to the plain memory.
            unsafe { data.stream.launch_cuda(launch, &self.add_rows, geometry, params) }.wait()
        };
        self.checked(reading, count, || time(|| Ok((0..count).try_for_each(round)?)))
    }

    /// The parameters of `add_rows`. Its total is the first word of the plain memory.
    fn reading_params(&self, address: usize, reading: Reading) -> [u64; 4] {
        [address as u64, reading.rows as u64, reading.at_random.into(), self.plain]
    }

    /// Fails unless `work` adds `count` times the sum of `reading` to the total.
    fn checked(
        &self,
        reading: Reading,
        count: u32,
        work: impl FnOnce() -> Result<Duration>,
    ) -> Result<Duration> {
        let (before, took, after) = (self.total()?, work()?, self.total()?);
        let right = after.wrapping_sub(before) == reading.sum.wrapping_mul(count.into());
        ensure!(right, "a kernel read wrong words");
        Ok(took)
    }

    fn total(&self) -> Result<u64> {
        let mut total = 0u64;
        let to = (&raw mut total).cast();
        // SAFETY: both have a word, and the copy is waited for.
        self.rounds(1, |stream| unsafe { cu::cuMemcpyDtoHAsync_v2(to, self.plain, 8, stream) })?;
        Ok(total)
    }

    /// Triples a managed `word` in a kernel, and waits for it.
    pub(super) fn triple(&self, stream: &Stream, word: &mut u64) -> Result<()> {
        let (launch, geometry) = (Launch::new().writes(slice::from_ref(word)), Geometry::new(1, 1));
        let params = Params::new().pointer(ptr::from_mut(word));
        // SAFETY: the kernel touches only `word`, which stays borrowed until it has ended.
        Ok(unsafe { stream.launch_cuda(launch, &self.triple, geometry, params) }.wait()?)
    }

    /// Times `count` bare launches and waits of the same kernel, on plain memory.
    pub(super) fn triple_plain(&self, count: u32) -> Result<Duration> {
        // SAFETY: the kernel touches one word.
        unsafe { self.launches(count, c"triple", [1, 1], &[self.plain]) }
    }
}

fn first_failure(mut statuses: impl Iterator<Item = cu::CUresult>) -> cu::CUresult {
    let ok = cu::CUresult::CUDA_SUCCESS;
    statuses.find(|&status| status != ok).unwrap_or(ok)
}

impl Rig for Gpu {
    fn describe(&self, baseline: Baseline) -> String {
        match baseline {
            Baseline::BestCopy(_) | Baseline::LoneCopy => "pinned cuMemcpyAsync",
            Baseline::BothWays => "pinned cuMemcpyAsync, both ways at once",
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
            Baseline::BothWays => self.both_ways(),
            // SAFETY: the grid covers exactly the plain memory.
            Baseline::Kernel => unsafe {
                self.launches(1, c"increment", [size / 8 / WORDS_PER_BLOCK, THREADS], &[plain])
            },
            // SAFETY: the kernel has no parameters and touches nothing.
            Baseline::Launches => unsafe { self.launches(LAUNCHES, c"nothing", [1, 1], &[]) },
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
        Ok(self.queue_nothing(stream).wait()?)
    }

    fn as_gpu(&mut self) -> Option<&mut Gpu> {
        Some(self)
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
