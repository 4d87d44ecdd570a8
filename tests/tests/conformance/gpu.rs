//! Thin wrappers for the driver's calls, which return its statuses unchanged.
//!
//! Each test has a process of its own, so nothing here is ever freed. Tests pass the wrappers only
//! addresses that they got from them, and no Rust reference points into that memory.

use std::ffi::{CStr, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;
use std::{mem, ptr, thread};

pub(crate) use cudarc::driver::sys::CUresult::{
    CUDA_ERROR_ILLEGAL_ADDRESS as ILLEGAL_ADDRESS, CUDA_ERROR_INVALID_VALUE as INVALID_VALUE,
    CUDA_ERROR_NOT_READY as NOT_READY, CUDA_SUCCESS as OK,
};
pub(crate) use cudarc::driver::sys::{self as cu, CUresult as Status};
use uvm_tests::Child;

/// The granularity of the virtual memory calls, and the size of a huge page.
pub(crate) const CHUNK: u64 = 2 << 20;
pub(crate) const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

pub(crate) static MISMATCHED: AtomicBool = AtomicBool::new(false);

/// Like `assert_eq!`, but the test goes on, so that one run on a real GPU shows every difference.
macro_rules! check {
    ($found:expr, $wanted:expr) => {{
        let (found, wanted) = ($found, $wanted);
        if found != wanted {
            let (file, line, call) = (file!(), line!(), stringify!($found));
            eprintln!("{file}:{line}: {call} is {found:x?}, not {wanted:x?}");
            $crate::gpu::MISMATCHED.store(true, std::sync::atomic::Ordering::SeqCst);
        }
    }};
}

/// Makes a driver call, and gives its status.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: the driver checks handles and GPU addresses. The tests pass live variables for
        // its results, and host memory that no reference points into.
        unsafe { $crate::gpu::cu::$name($($argument),*) }
    };
}

/// Makes a driver call that must succeed, and gives the value that it stores in its first argument.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut value = std::mem::MaybeUninit::uninit();
        assert_eq!(call!($name(value.as_mut_ptr() $(, $argument)*)), $crate::gpu::OK);
        // SAFETY: the call succeeded, so it stored the value.
        unsafe { value.assume_init() }
    }};
}
pub(crate) use {call, check, get};

pub(crate) fn pointer(address: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// The word that the CPU has at `address`.
pub(crate) fn word(address: u64) -> &'static AtomicU64 {
    // SAFETY: the tests pass mapped, aligned addresses, and use the result at once.
    unsafe { AtomicU64::from_ptr(pointer(address).cast()) }
}

/// Maps fresh memory for the CPU at `address`, or anywhere if that is 0.
pub(crate) fn mmap(address: u64, bytes: u64, rights: i32) -> u64 {
    let flags =
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | if address == 0 { 0 } else { libc::MAP_FIXED };
    // SAFETY: the tests replace only their own mappings.
    let start = unsafe { libc::mmap(pointer(address), bytes as usize, rights, flags, -1, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    start.expose_provenance() as u64
}

pub(crate) fn madvise(address: u64, bytes: u64, advice: i32) -> bool {
    // SAFETY: the tests advise only their own mappings.
    unsafe { libc::madvise(pointer(address), bytes as usize, advice) == 0 }
}

/// Aligned chunks of ordinary host memory. The first word of chunk `n` holds `100 + n`.
pub(crate) fn frames(count: u64) -> u64 {
    let start =
        mmap(0, (count + 1) * CHUNK, libc::PROT_READ | libc::PROT_WRITE).next_multiple_of(CHUNK);
    madvise(start, count * CHUNK, libc::MADV_HUGEPAGE);
    (0..count).for_each(|n| word(start + n * CHUNK).store(100 + n, SeqCst));
    start
}

pub(crate) fn register(address: u64, bytes: u64) -> Status {
    let flags = cu::CU_MEMHOSTREGISTER_PORTABLE | cu::CU_MEMHOSTREGISTER_DEVICEMAP;
    call!(cuMemHostRegister_v2(pointer(address), bytes as usize, flags))
}

pub(crate) fn unregister(address: u64) -> Status {
    call!(cuMemHostUnregister(pointer(address)))
}

pub(crate) fn reserve(hint: u64, chunks: u64) -> u64 {
    get!(cuMemAddressReserve((chunks * CHUNK) as usize, 0, hint, 0))
}

fn card() -> cu::CUmemLocation {
    // SAFETY: a location is a type and an id, and type 1 is a device.
    unsafe { mem::transmute([1u32, 0]) }
}

pub(crate) fn block_properties() -> cu::CUmemAllocationProp {
    // SAFETY: zero is a valid value of every field.
    let zeroed = unsafe { mem::zeroed() };
    let type_ = cu::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    cu::CUmemAllocationProp { type_, location: card(), ..zeroed }
}

pub(crate) fn block(chunks: u64) -> u64 {
    get!(cuMemCreate((chunks * CHUNK) as usize, &block_properties(), 0))
}

pub(crate) fn map(address: u64, chunks: u64, block: u64) -> Status {
    call!(cuMemMap(address, (chunks * CHUNK) as usize, 0, block, 0))
}

pub(crate) fn unmap(address: u64, chunks: u64) -> Status {
    call!(cuMemUnmap(address, (chunks * CHUNK) as usize))
}

pub(crate) fn allow(address: u64, chunks: u64, writing: bool) -> Status {
    use cu::CUmemAccess_flags::{
        CU_MEM_ACCESS_FLAGS_PROT_READ, CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    let flags =
        if writing { CU_MEM_ACCESS_FLAGS_PROT_READWRITE } else { CU_MEM_ACCESS_FLAGS_PROT_READ };
    let rights = cu::CUmemAccessDesc { location: card(), flags };
    call!(cuMemSetAccess(address, (chunks * CHUNK) as usize, &rights, 1))
}

/// Puts a new, writable block of one chunk at `address`.
pub(crate) fn back(address: u64) -> u64 {
    assert_eq!([map(address, 1, block(1)), allow(address, 1, true)], [OK; 2]);
    address
}

pub(crate) fn new_stream() -> cu::CUstream {
    get!(cuStreamCreate(cu::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
}

pub(crate) struct Gpu {
    pub(crate) context: cu::CUcontext,
    pub(crate) stream: cu::CUstream,
    /// Loaded beforehand, because loading waits for running kernels.
    kernels: [cu::CUfunction; 3],
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Sync for Gpu {}

/// Runs `test` in a process of its own, as an ordinary user, with the GPU's context current.
pub(crate) fn on_gpu(test: impl FnOnce(&Gpu)) {
    Child::new().unprivileged().check(|| {
        assert_eq!(call!(cuInit(0)), OK);
        let context = get!(cuDevicePrimaryCtxRetain(0));
        assert_eq!(call!(cuCtxPushCurrent_v2(context)), OK);
        let module = get!(cuModuleLoadData(PTX.as_ptr().cast()));
        let find = |name: &CStr| get!(cuModuleGetFunction(module, name.as_ptr()));
        test(&Gpu {
            context,
            stream: new_stream(),
            kernels: [c"add", c"poll", c"crash"].map(find),
        });
        assert!(!MISMATCHED.load(SeqCst), "the driver broke the rules above");
    });
}

impl Gpu {
    fn launch(&self, kernel: usize, stream: cu::CUstream, mut params: [u64; 2]) -> Status {
        let mut params = params.each_mut().map(|param| ptr::from_mut(param).cast());
        let (function, params) = (self.kernels[kernel], params.as_mut_ptr());
        call!(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, params, ptr::null_mut()))
    }

    /// Waits for the work that a call has `queued`, unless it was refused.
    pub(crate) fn finish(&self, queued: Status) -> Status {
        if queued == OK { call!(cuStreamSynchronize(self.stream)) } else { queued }
    }

    pub(crate) fn queue_add(&self, stream: cu::CUstream, address: u64, amount: u64) -> Status {
        self.launch(0, stream, [address, amount])
    }

    /// Runs a kernel that adds to the word at `address`.
    pub(crate) fn add(&self, address: u64, amount: u64) -> Status {
        self.finish(self.queue_add(self.stream, address, amount))
    }

    pub(crate) fn crash(&self) -> Status {
        self.finish(self.launch(2, self.stream, [0; 2]))
    }

    pub(crate) fn copy(&self, to: u64, from: u64, bytes: u64) -> Status {
        self.finish(call!(cuMemcpyAsync(to, from, bytes as usize, self.stream)))
    }

    pub(crate) fn fill(&self, to: u64, byte: u8, bytes: u64) -> Status {
        self.finish(call!(cuMemsetD8Async(to, byte, bytes as usize, self.stream)))
    }

    /// The word at `address`, as a kernel sees it.
    pub(crate) fn read(&self, address: u64) -> Result<u64, Status> {
        self.poll(self.stream, address).stop()
    }

    /// Starts a kernel that keeps reading `address`, and returns once it has done so or has failed.
    pub(crate) fn poll(&self, stream: cu::CUstream, address: u64) -> Poller {
        let flags = get!(cuMemHostAlloc(24, 0)).expose_provenance() as u64;
        (0..3).for_each(|index| word(flags + 8 * index).store(0, SeqCst));
        assert_eq!(self.launch(1, stream, [flags, address]), OK);
        while word(flags).load(SeqCst) == 0 && call!(cuStreamQuery(stream)) == NOT_READY {
            thread::sleep(Duration::from_micros(100));
        }
        Poller { stream, flags }
    }
}

/// A kernel that runs until it is stopped.
pub(crate) struct Poller {
    pub(crate) stream: cu::CUstream,
    flags: u64,
}

impl Poller {
    /// Stops the kernel, and gives the last value that it read.
    pub(crate) fn stop(self) -> Result<u64, Status> {
        word(self.flags + 8).store(1, SeqCst);
        match call!(cuStreamSynchronize(self.stream)) {
            OK => Ok(word(self.flags + 16).load(SeqCst)),
            error => Err(error),
        }
    }
}
