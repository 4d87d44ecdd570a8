//! Loading PTX and launching its kernels. Only the kernels' signatures are read from the PTX.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;

use super::streams::stream;
use super::{Out, graphs};
use crate::bus::Bus;
use crate::capture::Node;
use crate::driver::{self, Handles};
use crate::kernels::{Globals, Launch, TWINS, Twin};
use crate::{Result, Status, require};

static MODULES: Handles<Arc<Module>> = Handles::new();
static FUNCTIONS: Handles<Function> = Handles::new();

const MAX_SHARED_MEMORY: u32 = 227 << 10;
/// Every kernel is taken to have 1 KiB of static shared memory, out of the default 48.
const USUAL_SHARED_MEMORY: u32 = 47 << 10;

#[derive(Default)]
struct Module {
    /// The sizes of each kernel's parameters.
    signatures: HashMap<String, Vec<usize>>,
    /// The handles of the kernels that have been asked for.
    loaded: Mutex<HashMap<String, usize>>,
    globals: Arc<Mutex<Globals>>,
}

#[derive(Clone)]
struct Function {
    name: &'static str,
    twin: Twin,
    module: Arc<Module>,
    /// The most dynamic shared memory that a launch may have.
    shared_memory: Arc<AtomicU32>,
}

/// The size of a parameter such as `.param .u64 name` or `.param .align 8 .b8 name[24]`.
fn param_size(param: &str) -> Option<usize> {
    let bits = |word: &str| word.strip_prefix('.')?.get(1..)?.parse::<usize>().ok();
    let count = match param.split_once('[') {
        Some((_, rest)) => rest.split_once(']')?.0.parse().ok()?,
        None => 1,
    };
    Some(param.split_whitespace().find_map(bits)? / 8 * count)
}

fn parse(ptx: &str) -> Option<Module> {
    let signature = |entry: &str| {
        let (name, params) = entry.split_once(')')?.0.split_once('(')?;
        let sizes: Option<_> = params.trim().split_terminator(',').map(param_size).collect();
        Some((name.trim().to_owned(), sizes?))
    };
    let signatures = ptx.split(".entry ").skip(1).map(signature).collect::<Option<_>>()?;
    ptx.contains(".version").then(|| Module { signatures, ..Module::default() })
}

/// # Safety
///
/// `image` has a zero byte at or before its end.
unsafe fn load(handle: Out<usize>, image: *const c_char) -> Result {
    // SAFETY: passed on to the caller.
    let module = unsafe { CStr::from_ptr(image) }.to_str().ok().and_then(parse);
    let module = module.ok_or(Status::CUDA_ERROR_INVALID_IMAGE)?;
    driver::when_idle(|| handle.set(MODULES.add(Arc::new(module))))
}

fn function(module: &Arc<Module>, name: &str) -> Result<usize> {
    let count = module.signatures.get(name).ok_or(Status::CUDA_ERROR_NOT_FOUND)?.len();
    let Some(&(name, _, twin)) = TWINS.iter().find(|twin| (twin.0, twin.1) == (name, count)) else {
        eprintln!(
            "simulated CUDA driver: the kernel {name} with {count} parameters has no host twin: \
             add one to tests/sim-cuda/src/kernels.rs"
        );
        return Err(Status::CUDA_ERROR_NOT_SUPPORTED);
    };
    // The real driver loads a kernel when it is first asked for, behind the running ones.
    let load = || {
        crate::stream::barrier();
        FUNCTIONS.add(Function {
            name,
            twin,
            module: module.clone(),
            shared_memory: Arc::new(USUAL_SHARED_MEMORY.into()),
        })
    };
    Ok(*module.loaded.lock().entry(name.to_owned()).or_insert_with(load))
}

entry_points! { Context:
    fn cuModuleLoadData(handle: Out<usize>, image: *const c_char) {
        // SAFETY: PTX ends in a zero byte, and a cubin has one in its header.
        unsafe { load(handle, image) }
    }

    fn cuModuleLoadDataEx(handle: Out<usize>, image: *const c_char, _count: u32, _options: usize, _values: usize) {
        // SAFETY: PTX ends in a zero byte, and a cubin has one in its header.
        unsafe { load(handle, image) }
    }

    fn cuModuleUnload(handle: usize) {
        let module = MODULES.remove(handle)?;
        // Unlike loading, this leaves the driver unlocked while it waits.
        crate::stream::synchronize_all()?;
        module.loaded.lock().values().try_for_each(|&function| FUNCTIONS.remove(function).map(drop))
    }

    fn cuModuleGetFunction(handle: Out<usize>, module: usize, name: *const c_char) {
        // SAFETY: the caller passes a C string.
        handle.set(function(&MODULES.get(module)?, &unsafe { CStr::from_ptr(name) }.to_string_lossy())?)
    }

    fn cuFuncGetName(name: Out<*const c_char>, function: usize) {
        name.set(CString::new(FUNCTIONS.get(function)?.name).unwrap_or_default().into_raw())
    }

    fn cuFuncGetParamInfo(function: usize, index: usize, offset: Out<usize>, size: Out<usize>) {
        let Function { name, module, .. } = FUNCTIONS.get(function)?;
        let sizes = module.signatures[name].get(..=index).ok_or(Status::CUDA_ERROR_INVALID_VALUE)?;
        offset.set(sizes[..index].iter().sum()).and(size.set(sizes[index]))
    }

    fn cuFuncGetAttribute(value: Out<c_int>, _attribute: u32, function: usize) {
        value.set(FUNCTIONS.get(function)?.shared_memory.load(Relaxed) as c_int)
    }

    fn cuFuncSetAttribute(function: usize, _attribute: u32, value: c_int) {
        require(value as u32 <= MAX_SHARED_MEMORY)?;
        FUNCTIONS.get(function).map(|function| function.shared_memory.store(value as u32, Relaxed))
    }

    fn cuLaunchKernel(
        function: usize,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        shared_memory: u32,
        handle: usize,
        params: *const *const u8,
        extra: *const c_void,
    ) {
        let Function { name, twin, module, shared_memory: most_shared } = FUNCTIONS.get(function)?;
        let product = |sizes: [u32; 3]| sizes.into_iter().fold(1usize, |all, n| all.saturating_mul(n as usize));
        let (blocks, threads_per_block) = (product([grid_x, grid_y, grid_z]), product([block_x, block_y, block_z]));
        require(blocks > 0 && grid_x < 1 << 31 && grid_y.max(grid_z) < 1 << 16)?;
        require((1..=1024).contains(&threads_per_block) && block_z <= 64)?;
        let sizes = &module.signatures[name];
        require(shared_memory <= most_shared.load(Relaxed) && extra.is_null() && (sizes.is_empty() || !params.is_null()))?;
        // SAFETY: the caller passes a pointer to each parameter of the kernel's signature.
        let read = |(i, &size)| unsafe { slice::from_raw_parts(*params.add(i), size) }.to_vec();
        let params = sizes.iter().enumerate().map(read).collect();
        let launch = Launch { blocks, threads_per_block, params, globals: module.globals.clone() };
        let work = Arc::new(move |bus: &mut Bus| twin(bus, &launch));
        graphs::launch(&*stream(handle)?, Node { name, work });
        Ok(())
    }
}
