//! Loading and launching kernels on an NVIDIA GPU.

use std::ffi::{c_char, c_int, c_void};

use uvm_runtime::cuda::{Function, Geometry, Module, Params};
use uvm_runtime::internal::fail;
use uvm_runtime::{Launch, Result};

use crate::argument::{Output, array, text};
use crate::event::uvm_event_t;
use crate::handle::{Object, get, take};
use crate::kernel::{launch, uvm_grid_t, uvm_launch_options_t};
use crate::runtime::{find_device, uvm_runtime_t};
use crate::status::{call, call_traced, uvm_status_t};
use crate::stream::uvm_stream_t;

/// A program that is loaded on a GPU.
pub type uvm_module_t = *mut Module;

impl Object for Module {
    const NAME: &str = "uvm_module_t";
}

/// A kernel of a module, which it keeps loaded.
pub type uvm_function_t = *mut Function;

impl Object for Function {
    const NAME: &str = "uvm_function_t";
}

/// A parameter of a GPU kernel. UVM_PARAM and UVM_PARAM_CONTROL initialize one.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct uvm_param_t {
    /// Where its bytes are.
    pub value: *const c_void,
    /// How many there are.
    pub bytes: usize,
}

/// The most bytes of parameters that any GPU takes.
const LARGEST_PARAM: usize = 32764;

/// Loads a program in PTX on a GPU. This needs only the driver, and waits for the kernels that
/// are running there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_module_load_ptx(
    runtime: uvm_runtime_t,
    device: c_int,
    ptx: *const c_char,
    module: *mut uvm_module_t,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let module = unsafe { Output::new("module", module) };
    // SAFETY: rule 2.
    let ptx = || unsafe { text("ptx", ptx) };
    call(|| module.create(|| find_device(runtime, device)?.load_ptx(&ptx()?)))
}

/// Compiles a program in CUDA C++ with NVRTC, and loads it as uvm_module_load_ptx does. It may
/// include "uvm_device.cuh". If it does not compile, the message has the compiler's log.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_module_compile(
    runtime: uvm_runtime_t,
    device: c_int,
    source: *const c_char,
    module: *mut uvm_module_t,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let module = unsafe { Output::new("module", module) };
    // SAFETY: rule 2.
    let source = || unsafe { text("source", source) };
    call(|| module.create(|| find_device(runtime, device)?.compile(&source()?)))
}

/// Finds the kernel called `name` and loads it, which waits for the kernels that are running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_module_function(
    module: uvm_module_t,
    name: *const c_char,
    function: *mut uvm_function_t,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let function = unsafe { Output::new("function", function) };
    // SAFETY: rule 2.
    let name = || unsafe { text("name", name) };
    call(|| function.create(|| get(module)?.function(&name()?)))
}

/// Gives up the handle. The program is unloaded when its functions and launches have gone too.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_module_destroy(module: uvm_module_t) -> uvm_status_t {
    call(|| take(module).map(drop))
}

/// Gives up the handle. Launches that are queued carry on.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_function_destroy(function: uvm_function_t) -> uvm_status_t {
    call(|| take(function).map(drop))
}

/// Queues `function` on a GPU, as a `grid` of blocks of `block` threads, each block with
/// `shared_memory` bytes of dynamic shared memory. `params` must match the kernel's signature.
/// `options` and `event` may be NULL.
///
/// The ranges in `options` are brought to the GPU first, or reached on the host if they do not fit
/// or are held. A touch from the host waits until the kernel has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_launch_cuda(
    function: uvm_function_t,
    grid: uvm_grid_t,
    block: uvm_grid_t,
    shared_memory: usize,
    params: *const uvm_param_t,
    param_count: usize,
    options: *const uvm_launch_options_t,
    stream: uvm_stream_t,
    event: *mut uvm_event_t,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let event = unsafe { Output::new("event", event) };
    let submit = || {
        let (function, stream) = (get(function)?, get(stream)?);
        let geometry = Geometry::new(grid.size("grid")?, block.size("block")?);
        // SAFETY: rules 2 and 3.
        unsafe {
            let (launch, params) = (launch(options, Launch::new)?, copy(params, param_count)?);
            Ok(stream.launch_cuda(launch, &function, geometry.shared_memory(shared_memory), params))
        }
    };
    call_traced(|| event.create_if_wanted(submit))
}

/// # Safety
///
/// Unless they are null, `start` points to `count` parameters, and each to its bytes.
unsafe fn copy(start: *const uvm_param_t, count: usize) -> Result<Params> {
    let read = |uvm_param_t { value, bytes }| match bytes {
        usize::MAX if value.is_null() => Ok(None),
        // SAFETY: passed on to the caller.
        1..=LARGEST_PARAM => unsafe { array("value", value.cast::<u8>(), bytes, Ok) }.map(Some),
        _ => fail!(InvalidValue, "a parameter has 1 to {LARGEST_PARAM} bytes, not {bytes}"),
    };
    // SAFETY: passed on to the caller.
    let params = unsafe { array("params", start, count, read) }?;
    Ok(params.into_iter().fold(Params::new(), |params, param| match param {
        Some(bytes) => params.bytes(&bytes),
        None => params.control(),
    }))
}
