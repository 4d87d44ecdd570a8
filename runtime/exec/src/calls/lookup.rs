//! Which of the driver's functions a program gets when it asks for one by name.

use std::ffi::{CStr, c_char, c_void};
use std::{mem, ptr};

use super::Call;
use crate::driver::Status;
use crate::hook::{Hook, base_name};
use crate::{gate, loader};

/// The latest version of CUDA whose functions are all known here.
const KNOWN: u32 = 13_020;
/// `CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM`.
const PER_THREAD: u64 = 2;
/// The names of the functions that queue work on memory begin with one of these.
const QUEUEING: [&str; 5] =
    ["cuLaunch", "cuGraphLaunch", "cuMemcpy", "cuMemset", "cuStreamBeginCapture"];

type Hooks = &'static [&'static Hook];

fn named(hooks: Hooks, name: &str) -> impl Iterator<Item = &'static Hook> {
    hooks.iter().copied().filter(move |hook| hook.name() == name)
}

/// The replacement for the driver's `symbol`, if there is one.
pub(crate) fn by_symbol(hooks: Hooks, symbol: &CStr) -> Option<*mut c_void> {
    let name = base_name(symbol.to_str().ok()?);
    let found = hooks.iter().find(|hook| hook.symbol == symbol);
    // A known name with no version is a function from before CUDA 3.2, which has 32-bit pointers.
    let is_ancient = || {
        named(hooks, name).next().is_some()
            && !symbol.to_bytes().last().is_some_and(u8::is_ascii_digit)
    };
    found.map(|hook| (hook.replacement)()).or_else(|| (!is_ancient()).then(|| unknown(name))?)
}

/// Handles `cuGetProcAddress`.
///
/// # Safety
///
/// As for that function.
pub(super) unsafe fn by_version(
    hooks: Hooks,
    call: Call<'_>,
    name: *const c_char,
    function: *mut *mut c_void,
    version: u32,
    flags: u64,
) -> Result<(), Status> {
    call.forward()?;
    // SAFETY: the driver has accepted both, and has stored its answer.
    let (name, answer) = unsafe { (CStr::from_ptr(name), function.read()) };
    let Some(text) = name.to_str().ok().filter(|_| !answer.is_null()) else { return Ok(()) };
    let is_known = named(hooks, text).next().is_some();
    let replacement = if is_known && (version <= KNOWN || answer == in_driver(name, flags)) {
        let fits =
            |hook: &&Hook| hook.since <= version && (flags == PER_THREAD || !hook.per_thread);
        let latest =
            named(hooks, text).filter(fits).max_by_key(|hook| (hook.since, hook.per_thread));
        latest.map(|hook| (hook.replacement)())
    } else {
        unknown(text)
    };
    // SAFETY: as above.
    replacement.into_iter().for_each(|replacement| unsafe { function.write(replacement) });
    Ok(())
}

/// What the driver gives for `name` in the latest version that is known here.
fn in_driver(name: &CStr, flags: u64) -> *mut c_void {
    type Find = unsafe extern "C" fn(*const c_char, *mut *mut c_void, u32, u64) -> Status;
    let mut found = ptr::null_mut();
    if let Some(find) = loader::in_driver(c"cuGetProcAddress") {
        // SAFETY: that is its signature, and it only writes `found`.
        _ = unsafe {
            mem::transmute::<*mut c_void, Find>(find)(name.as_ptr(), &mut found, KNOWN, flags)
        };
    }
    found
}

/// Deals with a function that is newer than this library, and returns its replacement if it has one.
fn unknown(name: &str) -> Option<*mut c_void> {
    extern "C" fn refuse() -> Status {
        super::refuse("cuMemAllocManaged", "this version of it is newer than uvm")
    }
    if QUEUEING.iter().any(|prefix| name.starts_with(prefix)) {
        gate::freeze();
    }
    (name == "cuMemAllocManaged").then_some(refuse as *mut c_void)
}
