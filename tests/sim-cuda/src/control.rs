//! How tests steer and observe the driver: the `simCuda*` functions, and these variables.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SIM_CUDA_CARD_MIB` | The card's size. The default is 2048 |
//! | `SIM_CUDA_TAKEN_MIB` | How much of the card another process has taken |
//! | `SIM_CUDA_IGNORE_HINTS` | If set, reservations never get the addresses that they ask for |
//! | `SIM_CUDA_FAIL` | Calls that fail, as `cuMemCreate:3:2,...`: the name, which call, and the error |
//!
//! Calls are named without their `_v2`, and counted from 1.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{CStr, c_char, c_void};
use std::sync::LazyLock;

use parking_lot::Mutex;

use crate::{Result, Status, table};

static STATE: LazyLock<Mutex<State>> = LazyLock::new(|| Mutex::new(State::from_environment()));

struct State {
    card: usize,
    taken: usize,
    used: usize,
    calls: BTreeMap<&'static str, u64>,
    /// The errors to return, by the name and the number of the call.
    failures: Vec<(String, u64, Status)>,
}

impl State {
    fn from_environment() -> Self {
        let mebibytes = |name, default: usize| {
            let parse =
                |text: String| text.parse().unwrap_or_else(|_| panic!("{name} is no number"));
            env::var(name).map_or(default, parse) << 20
        };
        let failure = |text: &str| {
            let [name, nth, error] = text.split(':').collect::<Vec<_>>()[..] else { return None };
            Some((name.to_owned(), nth.parse().ok()?, error_from(error.parse().ok()?)?))
        };
        let failures = env::var("SIM_CUDA_FAIL").unwrap_or_default();
        let failures: Option<_> = failures.split_terminator(',').map(failure).collect();
        Self {
            card: mebibytes("SIM_CUDA_CARD_MIB", 2048),
            taken: mebibytes("SIM_CUDA_TAKEN_MIB", 0),
            used: 0,
            calls: BTreeMap::new(),
            failures: failures
                .expect("SIM_CUDA_FAIL is a list of NAME:NTH:ERROR, with known errors"),
        }
    }

    fn free(&self) -> usize {
        self.card.saturating_sub(self.taken + self.used)
    }
}

/// The statuses that the driver returns or can be made to return, with their descriptions.
pub(crate) const STATUSES: &[(Status, &CStr)] = &[
    (Status::CUDA_SUCCESS, c"no error"),
    (Status::CUDA_ERROR_INVALID_VALUE, c"invalid argument"),
    (Status::CUDA_ERROR_OUT_OF_MEMORY, c"out of memory"),
    (Status::CUDA_ERROR_NOT_INITIALIZED, c"initialization error"),
    (Status::CUDA_ERROR_NO_DEVICE, c"no device"),
    (Status::CUDA_ERROR_INVALID_DEVICE, c"invalid device ordinal"),
    (Status::CUDA_ERROR_INVALID_IMAGE, c"invalid kernel image"),
    (Status::CUDA_ERROR_INVALID_CONTEXT, c"invalid device context"),
    (Status::CUDA_ERROR_OPERATING_SYSTEM, c"a system call failed"),
    (Status::CUDA_ERROR_INVALID_HANDLE, c"invalid resource handle"),
    (Status::CUDA_ERROR_NOT_FOUND, c"named symbol not found"),
    (Status::CUDA_ERROR_NOT_READY, c"device not ready"),
    (Status::CUDA_ERROR_ILLEGAL_ADDRESS, c"an illegal memory access was encountered"),
    (Status::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, c"the memory is already registered"),
    (Status::CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, c"the memory is not registered"),
    (Status::CUDA_ERROR_MISALIGNED_ADDRESS, c"misaligned address"),
    (Status::CUDA_ERROR_LAUNCH_FAILED, c"unspecified launch failure"),
    (Status::CUDA_ERROR_NOT_SUPPORTED, c"operation not supported"),
    (Status::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, c"operation not permitted when capturing"),
    (Status::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, c"the capture has been invalidated"),
    (Status::CUDA_ERROR_UNKNOWN, c"unknown error"),
];

fn error_from(code: u32) -> Option<Status> {
    STATUSES[1..].iter().map(|known| known.0).find(|&status| status as u32 == code)
}

/// Counts a call, and returns the error that it is to fail with, if any.
pub(crate) fn count(name: &'static str) -> Option<Status> {
    let state = &mut *STATE.lock();
    let nth = *state.calls.entry(name).and_modify(|count| *count += 1).or_insert(1);
    let due = state.failures.extract_if(.., |failure| failure.0 == name && failure.1 == nth).next();
    due.map(|failure| failure.2)
}

/// The card's free and total memory.
pub(crate) fn memory() -> (usize, usize) {
    let state = STATE.lock();
    (state.free(), state.card)
}

/// A share of the card's memory, which is given back when this is dropped.
#[derive(Debug)]
pub(crate) struct Share(usize);

impl Share {
    pub(crate) fn take(bytes: usize) -> Result<Self> {
        let mut state = STATE.lock();
        if bytes > state.free() {
            return Err(Status::CUDA_ERROR_OUT_OF_MEMORY);
        }
        state.used += bytes;
        Ok(Self(bytes))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        STATE.lock().used -= self.0;
    }
}

/// Makes the `nth` call of `name` from now fail with `error`. Returns false for an unknown error.
#[unsafe(no_mangle)]
unsafe extern "C" fn simCudaFail(name: *const c_char, nth: u64, error: u32) -> bool {
    // SAFETY: the caller passes a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
    let mut state = STATE.lock();
    let nth = nth + state.calls.get(name.as_str()).unwrap_or(&0);
    error_from(error).map(|error| state.failures.push((name, nth, error))).is_some()
}

/// Forgets the failures that have not happened yet, and returns their number.
#[unsafe(no_mangle)]
extern "C" fn simCudaHeal() -> usize {
    std::mem::take(&mut STATE.lock().failures).len()
}

/// Passes `visit` the name and the count of each entry point that has been called.
#[unsafe(no_mangle)]
extern "C" fn simCudaCalls(
    visit: extern "C" fn(*mut c_void, *const u8, usize, u64),
    data: *mut c_void,
) {
    let calls = STATE.lock().calls.clone();
    calls.into_iter().for_each(|(name, count)| visit(data, name.as_ptr(), name.len(), count));
}

#[unsafe(no_mangle)]
extern "C" fn simCudaSetCardSize(bytes: usize) {
    STATE.lock().card = bytes;
}

/// Lets another process take all of the card's free memory but `bytes`, or give some back.
#[unsafe(no_mangle)]
extern "C" fn simCudaLeaveFree(bytes: usize) {
    let mut state = STATE.lock();
    state.taken = state.card.saturating_sub(state.used).saturating_sub(bytes);
}

#[unsafe(no_mangle)]
extern "C" fn simCudaBytesInUse() -> usize {
    STATE.lock().used
}

#[unsafe(no_mangle)]
extern "C" fn simCudaBytesRegistered() -> usize {
    table::lock().registered_bytes()
}
