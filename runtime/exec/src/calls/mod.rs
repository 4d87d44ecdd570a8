//! The driver's calls that are replaced. [`table`] lists them, and the other modules handle them.
//!
//! A handler is `unsafe` if it relies on what CUDA's documentation asks of the call's arguments.

mod allocate;
mod copy;
mod hints;
mod kernel;
pub(crate) mod lookup;
mod pointers;
mod queue;
mod table;
mod virtual_memory;

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::fmt::Display;
use std::sync::LazyLock;
use std::{env, ptr};

use parking_lot::Mutex;
use uvm_runtime::internal::cuda::sys as cu;
use uvm_runtime::internal::{exec, warn};
use uvm_runtime::trace::{self, Caller};
use uvm_runtime::{Error, ErrorKind};

pub(crate) use self::table::HOOKS;
use crate::driver::{Outcome, PER_THREAD_STREAM, Status};
use crate::hook::Hook;
use crate::{loader, python};

/// One call of the program's.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    hook: &'static Hook,
    forward: &'a dyn Fn() -> Status,
}

impl<'a> Call<'a> {
    #[inline]
    fn handle(
        hook: &'static Hook,
        forward: &'a dyn Fn() -> Status,
        handler: impl FnOnce(Self) -> Outcome,
    ) -> Status {
        // The driver does not survive a fork, and says so. Locks may be held for ever there.
        if Hook::is_reentered() || exec::forked() && hook.name() != "cuMemAllocManaged" {
            return forward();
        }
        let handle = || handler(Self { hook, forward });
        // The first allocation starts the trace.
        static IS_TRACED: LazyLock<bool> = LazyLock::new(|| env::var_os("UVM_TRACE").is_some());
        let outcome = if *IS_TRACED { trace::with_caller(caller(hook), handle) } else { handle() };
        outcome.err().unwrap_or(Status::SUCCESS)
    }

    /// Passes it on, unchanged.
    fn forward(self) -> Outcome {
        (self.forward)().result()
    }

    /// The stream that `handle` means in this call, in a form that means the same in any call.
    fn stream(self, handle: usize) -> cu::CUstream {
        match handle {
            0 if self.hook.per_thread => PER_THREAD_STREAM,
            _ => ptr::with_exposed_provenance_mut(handle),
        }
    }

    fn refuse(self, why: impl Display) -> Status {
        refuse(self.hook.name(), why)
    }

    /// The status for `error`. What that alone would not explain goes to stderr.
    fn fail(self, error: Error) -> Status {
        use ErrorKind::{
            DeviceError, InvalidValue, OutOfDeviceMemory, OutOfHostMemory, OutOfResources,
        };
        let name = self.hook.name();
        match error.kind() {
            InvalidValue => Status::INVALID_VALUE,
            OutOfDeviceMemory | OutOfHostMemory | OutOfResources => {
                let remedy = "`uvm exec --host-memory` sets how much may overflow";
                say_once("memory", format_args!("{name} is out of memory: {error}. {remedy}"));
                Status::OUT_OF_MEMORY
            }
            kind => {
                // A context that has failed gives every call the same status.
                let mut sizes = [0; 2];
                // SAFETY: the call only writes the two sizes.
                let probe = || unsafe { cu::cuMemGetInfo_v2(&raw mut sizes[0], &raw mut sizes[1]) };
                let sticky = (kind == DeviceError)
                    .then(probe)
                    .and_then(|it| Status::from(it).result().err());
                sticky.unwrap_or_else(|| {
                    say_once(name, format_args!("{name}: {error}"));
                    Status::UNKNOWN
                })
            }
        }
    }
}

/// Says why the call `name` cannot be made under `uvm exec`.
fn refuse(name: &'static str, why: impl Display) -> Status {
    say_once(name, format_args!("{name} is not supported under `uvm exec`: {why}"));
    Status::NOT_SUPPORTED
}

fn say_once(topic: &'static str, line: impl Display) {
    static SAID: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    if SAID.lock().insert(topic) {
        warn(line);
    }
}

/// Where a call of `hook` comes from. A line of Python is too slow to find for every launch.
#[cold]
fn caller(hook: &Hook) -> Caller {
    let allocates = ["cuMemAlloc", "cuMemMap"].iter().any(|start| hook.name().starts_with(start));
    allocates.then(python::caller).flatten().unwrap_or_else(native_caller)
}

/// The nearest caller outside this library and the CUDA runtime.
fn native_caller() -> Caller {
    let mut frames = [ptr::null_mut::<c_void>(); 16];
    // SAFETY: there is room for that many.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as _) } as usize;
    let is_runtime = |frame| {
        loader::module_of(frame)
            .is_some_and(|(path, _)| path.to_string_lossy().contains("libcudart"))
    };
    let found =
        frames[..count].iter().find(|&&frame| !loader::is_ours(frame) && !is_runtime(frame));
    Caller::Address(found.map_or(0, |frame| frame.addr()))
}

/// Stores `value` where a call returns it.
///
/// # Safety
///
/// Unless it is null, `place` can be written.
unsafe fn store<T>(place: *mut T, value: T) -> Outcome {
    // SAFETY: passed on to the caller.
    (!place.is_null()).then(|| unsafe { place.write_unaligned(value) }).ok_or(Status::INVALID_VALUE)
}

/// The array that a call was given.
///
/// # Safety
///
/// Unless it is null, `start` points to `count` elements that last for the call.
unsafe fn array<'a, T>(start: *const T, count: usize) -> Result<&'a [T], Status> {
    match count {
        0 => Ok(&[]),
        _ if start.is_null() => Err(Status::INVALID_VALUE),
        // SAFETY: passed on to the caller.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, count) }),
    }
}

fn region(address: usize, bytes: usize) -> uvm_runtime::Region {
    uvm_runtime::Region::new(ptr::without_provenance::<u8>(address), bytes)
}

/// `CUmemLocation`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
struct Place {
    kind: u32,
    id: i32,
}

impl Place {
    const DEVICE: u32 = 1;
    const HOST: u32 = 2;

    /// The place that an older call names by a device's number, or by -1 for the host.
    fn numbered(id: i32) -> Self {
        Self { kind: if id == -1 { Self::HOST } else { Self::DEVICE }, id }
    }

    fn gpu(self) -> Option<usize> {
        usize::try_from(self.id).ok().filter(|_| self.kind == Self::DEVICE)
    }
}

/// The beginning of `CUmemPoolProps` and of `CUmemAllocationProp`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    place: Place,
}

impl Properties {
    const PINNED: u32 = 1;
    const MANAGED: u32 = 2;
}
