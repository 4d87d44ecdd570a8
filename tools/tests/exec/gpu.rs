//! The few driver calls that most of the programs here make.

use std::ffi::{CStr, c_void};
use std::{mem, ptr};

pub(crate) use uvm_runtime::MIB;
pub(crate) use uvm_runtime::internal::cuda::sys::{self as cu, CUresult as Status};

/// Makes a driver call, whose arguments the test vouches for, and gives its status.
macro_rules! status {
    ($name:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: each test passes what CUDA's documentation asks for, or what it must refuse.
        unsafe { $crate::gpu::cu::$name($($argument),*) }
    };
}

/// The same, for a call that must succeed.
macro_rules! ok {
    ($($call:tt)*) => {
        assert_eq!($crate::gpu::status!($($call)*), $crate::gpu::Status::CUDA_SUCCESS)
    };
}

pub(crate) use {ok, status};

/// The first GPU, with its primary context current.
#[derive(Clone, Copy)]
pub(crate) struct Gpu {
    context: usize,
    module: usize,
}

fn handle<T>(number: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(number)
}

pub(crate) fn pointer<T>(address: u64) -> *mut T {
    handle(address as usize)
}

impl Gpu {
    pub(crate) fn open() -> Self {
        let ptx = concat!(include_str!("../../../tests/tests/devices/kernels.ptx"), "\0");
        let (mut context, mut module) = (ptr::null_mut(), ptr::null_mut());
        ok!(cuInit(0));
        ok!(cuDevicePrimaryCtxRetain(&mut context, 0));
        ok!(cuCtxSetCurrent(context));
        ok!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()));
        let gpu = Self { context: context.expose_provenance(), module: module.expose_provenance() };
        // Loading a kernel later would wait for the running ones.
        [c"add", c"sum", c"walk", c"linger"].into_iter().for_each(|name| _ = gpu.function(name));
        gpu
    }

    /// Makes the context current on another thread.
    pub(crate) fn enter(self) {
        ok!(cuCtxSetCurrent(handle(self.context)));
    }

    pub(crate) fn stream(self) -> cu::CUstream {
        let mut stream = ptr::null_mut();
        ok!(cuStreamCreate(&mut stream, 1));
        stream
    }

    pub(crate) fn allocate(self, bytes: usize) -> u64 {
        let mut start = 0;
        ok!(cuMemAlloc_v2(&mut start, bytes));
        start
    }

    /// Pinned words that are zero.
    pub(crate) fn pinned(self, words: usize) -> u64 {
        let mut start = ptr::null_mut();
        ok!(cuMemHostAlloc(&mut start, 8 * words, 0));
        // SAFETY: it has just been allocated.
        unsafe { start.write_bytes(0, 8 * words) };
        start.expose_provenance() as u64
    }

    /// Managed memory. NVIDIA's own is never asked for, whatever has gone wrong.
    pub(crate) fn managed(self, bytes: usize) -> u64 {
        // SAFETY: the names are C strings, and `dladdr` only fills `info`.
        let library_of = |library, name: &CStr| unsafe {
            let mut info: libc::Dl_info = mem::zeroed();
            libc::dladdr(libc::dlsym(library, name.as_ptr()), &mut info);
            info.dli_fbase
        };
        // SAFETY: the driver has been loaded already.
        let driver = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) };
        let uvm = library_of(libc::RTLD_DEFAULT, c"uvm_exec_version");
        assert!(!uvm.is_null() && library_of(driver, c"cuMemAllocManaged") == uvm);
        let mut start = 0;
        ok!(cuMemAllocManaged(&mut start, bytes, 1));
        start
    }

    fn function(self, name: &CStr) -> cu::CUfunction {
        let mut function = ptr::null_mut();
        ok!(cuModuleGetFunction(&mut function, handle(self.module), name.as_ptr()));
        function
    }

    pub(crate) fn launch(self, name: &CStr, threads: u32, stream: cu::CUstream, values: &[u64]) {
        let mut params: Vec<*mut c_void> =
            values.iter().map(|value| ptr::from_ref(value).cast_mut().cast()).collect();
        let (function, params, extra) = (self.function(name), params.as_mut_ptr(), ptr::null_mut());
        ok!(cuLaunchKernel(function, threads, 1, 1, threads, 1, 1, 0, stream, params, extra));
    }

    /// Queues the adding of `amount` to each word of `bytes` bytes.
    pub(crate) fn add(self, stream: cu::CUstream, start: u64, bytes: usize, amount: u64) {
        self.launch(c"add", 64, stream, &[start, bytes as u64 / 8, 1, amount]);
    }

    /// The words at `start`, once all work has ended.
    pub(crate) fn read(self, start: u64, bytes: usize) -> Vec<u64> {
        let mut words = vec![0u64; bytes / 8];
        ok!(cuCtxSynchronize());
        ok!(cuMemcpyDtoH_v2(words.as_mut_ptr().cast(), start, bytes));
        words
    }

    /// Sets each word to its index.
    pub(crate) fn number(self, start: u64, bytes: usize) {
        let words = Vec::from_iter(0..bytes as u64 / 8);
        ok!(cuMemcpyHtoD_v2(start, words.as_ptr().cast(), bytes));
        ok!(cuCtxSynchronize());
    }

    /// Whether each word holds its index, plus `added`.
    pub(crate) fn is_numbered(self, start: u64, bytes: usize, added: u64) -> bool {
        self.read(start, bytes).into_iter().eq(added..added + bytes as u64 / 8)
    }

    /// The free and the total memory that the program sees.
    pub(crate) fn sizes(self) -> (usize, usize) {
        let (mut free, mut total) = (0, 0);
        ok!(cuMemGetInfo_v2(&mut free, &mut total));
        (free, total)
    }

    pub(crate) fn attribute(self, attribute: cu::CUpointer_attribute, address: u64) -> u64 {
        let mut value = 0u64;
        ok!(cuPointerGetAttribute((&raw mut value).cast(), attribute, address));
        value
    }
}

/// A `CUmemLocation`.
pub(crate) fn place(kind: cu::CUmemLocationType) -> cu::CUmemLocation {
    // SAFETY: it is a type and an id, under field names that differ between CUDA versions.
    unsafe { mem::transmute([kind as u32, 0]) }
}
