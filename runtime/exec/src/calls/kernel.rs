//! What a launch says of its kernel: the name, and the words among which its pointers are.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::ptr;

use parking_lot::Mutex;
use uvm_runtime::internal::cuda::sys as cu;

/// The signatures are forgotten after this many launches.
const MEMORY: usize = 1 << 14;

/// What a launch was given.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    /// A `CUfunction` or a `CUkernel`.
    pub(super) function: usize,
    /// The sizes of its grid and its blocks.
    pub(super) shape: [u32; 6],
    pub(super) params: *const *const u8,
    pub(super) extra: *const usize,
}

/// How to ask for a kernel's parameters. Finding that out takes calls that fail, which are slow.
#[derive(Clone, Copy)]
struct Signature {
    is_function: bool,
    parameters: usize,
}

/// By handle, with the number of launches since they were forgotten. The driver reuses the handles
/// of unloaded kernels, so each is only a guess.
static SIGNATURES: Mutex<(BTreeMap<usize, Signature>, usize)> = Mutex::new((BTreeMap::new(), 0));

impl Kernel {
    /// `CU_LAUNCH_PARAM_BUFFER_POINTER` and `CU_LAUNCH_PARAM_BUFFER_SIZE`.
    const BUFFER: usize = 1;
    const BUFFER_SIZE: usize = 2;

    fn handle<T>(self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.function)
    }

    pub(super) unsafe fn name(self) -> String {
        let mut name = ptr::null();
        // SAFETY: each call refuses a handle of the other kind, and otherwise gives a C string.
        unsafe {
            let found = cu::cuFuncGetName(&mut name, self.handle()).result();
            match found.or_else(|_| cu::cuKernelGetName(&mut name, self.handle()).result()) {
                Ok(()) => CStr::from_ptr(name).to_string_lossy().into_owned(),
                Err(_) => format!("the kernel {:#x}", self.function),
            }
        }
    }

    /// The aligned words of its parameters, any of which may be a pointer.
    pub(super) unsafe fn words(self) -> Vec<usize> {
        let mut words = Vec::new();
        let mut add = |start: *const u8, bytes: usize| {
            // SAFETY: the parameter has that many bytes.
            let word = |index| unsafe { start.cast::<usize>().add(index).read_unaligned() };
            words.extend((0..if start.is_null() { 0 } else { bytes / 8 }).map(word));
        };
        // SAFETY: the program passes a pointer to each parameter, or else a list that ends in null.
        unsafe {
            if !self.params.is_null() {
                let sizes = self.sizes().into_iter().enumerate();
                sizes.for_each(|(index, bytes)| add(self.params.add(index).read(), bytes));
            } else if let Some((buffer, size)) =
                self.extra(Self::BUFFER).zip(self.extra(Self::BUFFER_SIZE))
            {
                add(buffer.cast(), size.cast::<usize>().read());
            }
        }
        words
    }

    /// The sizes of its parameters. For a while after a handle is reused, the last may be missing.
    unsafe fn sizes(self) -> Vec<usize> {
        // SAFETY: the program passes a loaded kernel.
        let size = |index, is_function| unsafe { self.size(index, is_function) };
        let mut known = SIGNATURES.lock();
        let (signatures, launches) = &mut *known;
        *launches = (*launches + 1) % MEMORY;
        if *launches == 0 {
            signatures.clear();
        }
        let by_guess = |&Signature { is_function, parameters }| {
            (0..parameters).map(|index| size(index, is_function)).collect()
        };
        signatures.get(&self.function).and_then(by_guess).unwrap_or_else(|| {
            let is_function = size(0, true).is_some();
            let sizes: Vec<_> = (0..).map_while(|index| size(index, is_function)).collect();
            signatures.insert(self.function, Signature { is_function, parameters: sizes.len() });
            sizes
        })
    }

    /// The size of a parameter, if it has that many and is of that kind.
    unsafe fn size(self, index: usize, is_function: bool) -> Option<usize> {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: each call refuses a handle of the other kind, and only writes the two variables.
        let status = unsafe {
            match is_function {
                true => cu::cuFuncGetParamInfo(self.handle(), index, &mut offset, &mut size),
                false => cu::cuKernelGetParamInfo(self.handle(), index, &mut offset, &mut size),
            }
        };
        status.result().ok().map(|()| size)
    }

    unsafe fn extra(self, key: usize) -> Option<*const c_void> {
        // SAFETY: the list has a value after each key, and ends in a null key.
        let entry = |index: usize| unsafe { self.extra.add(index).read() };
        let keys = (0..).step_by(2).take_while(|&index| !self.extra.is_null() && entry(index) != 0);
        let value = keys.filter(|&index| entry(index) == key).last().map(|index| entry(index + 1));
        value.filter(|&value| value != 0).map(ptr::with_exposed_provenance)
    }
}
