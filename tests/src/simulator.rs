//! Steering the simulated CUDA driver of `tests/sim-cuda`.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::{mem, slice};

/// The simulated driver that this process runs on. Its state belongs to the whole process, so a
/// test that uses it runs in a [`Child`](crate::Child). Calls are named without their `_v2`.
#[derive(Clone, Copy, Debug)]
pub struct Simulator(());

/// # Safety
///
/// `F` is the type of the simulator's function `name`.
unsafe fn function<F>(name: &CStr) -> F {
    // SAFETY: the name is a C string.
    let found = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    assert!(!found.is_null(), "this test needs the simulated driver: use tests/sim-cuda/run");
    // SAFETY: passed on to the caller.
    unsafe { mem::transmute_copy(&found) }
}

/// Calls one of the functions of `tests/sim-cuda/src/control.rs`.
macro_rules! control {
    ($name:literal($($argument:expr => $type:ty),*) -> $result:ty) => {
        // SAFETY: each use repeats the function's signature, and passes pointers that outlive it.
        unsafe { function::<unsafe extern "C" fn($($type),*) -> $result>($name)($($argument),*) }
    };
}

impl Simulator {
    /// `CUDA_ERROR_OUT_OF_MEMORY`.
    pub const OUT_OF_MEMORY: u32 = 2;
    /// `CUDA_ERROR_UNKNOWN`.
    pub const UNKNOWN_ERROR: u32 = 999;

    /// The simulator. Its methods panic if the process was not started on it.
    pub fn get() -> Self {
        Self(())
    }

    /// Makes the `nth` call of `name` from now fail with `error`. The next call is the first.
    pub fn fail(self, name: &str, nth: u64, error: u32) {
        let name = CString::new(name).unwrap();
        let known = control!(c"simCudaFail"(name.as_ptr() => *const c_char, nth => u64, error => u32) -> bool);
        assert!(known, "the simulator does not know the error {error}");
    }

    /// Forgets the failures that have not happened yet, and returns their number.
    pub fn heal(self) -> usize {
        control!(c"simCudaHeal"() -> usize)
    }

    /// How often each entry point has been called.
    pub fn calls(self) -> BTreeMap<String, u64> {
        type Visit = unsafe extern "C" fn(*mut c_void, *const u8, usize, u64);
        unsafe extern "C" fn visit(calls: *mut c_void, name: *const u8, length: usize, count: u64) {
            // SAFETY: the simulator passes back the map below, with a name of that length.
            let (calls, name) = unsafe {
                (&mut *calls.cast::<BTreeMap<String, u64>>(), slice::from_raw_parts(name, length))
            };
            calls.insert(String::from_utf8_lossy(name).into_owned(), count);
        }
        let mut calls = BTreeMap::new();
        control!(c"simCudaCalls"(visit => Visit, (&raw mut calls).cast() => *mut c_void) -> ());
        calls
    }

    /// How often `name` has been called.
    pub fn count(self, name: &str) -> u64 {
        self.calls().get(name).copied().unwrap_or(0)
    }

    /// Changes the size of the card.
    pub fn set_card_size(self, bytes: usize) {
        control!(c"simCudaSetCardSize"(bytes => usize) -> ());
    }

    /// Lets another process take all of the card's free memory but `bytes`, or give some back.
    pub fn leave_free(self, bytes: usize) {
        control!(c"simCudaLeaveFree"(bytes => usize) -> ());
    }

    /// The GPU memory that this process has.
    pub fn bytes_in_use(self) -> usize {
        control!(c"simCudaBytesInUse"() -> usize)
    }

    /// The total size of this process's registrations of host memory.
    pub fn bytes_registered(self) -> usize {
        control!(c"simCudaBytesRegistered"() -> usize)
    }
}
