//! Loading GPU programs.

use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use uvm::cuda::sys::CUfunction_attribute as Attribute;
use uvm::cuda::{Context, check, sys as cu};
use uvm::fail;

use super::nvrtc;
use crate::{Device, ErrorKind, Result};

/// A program that is loaded on a GPU. It stays loaded while it or any of its functions lives.
#[derive(Clone, Debug)]
pub struct Module(Arc<Loaded>);

/// A kernel of a [`Module`].
#[derive(Clone, Debug)]
pub struct Function(Arc<Entry>);

#[derive(Debug)]
struct Loaded {
    context: &'static Context,
    raw: cu::CUmodule,
}

#[derive(Debug)]
struct Entry {
    module: Module,
    raw: cu::CUfunction,
    name: String,
    /// The dynamic shared memory that its launches may have so far.
    shared_memory: Mutex<usize>,
    /// Whether its last run was [brief](super::convoy::BRIEF).
    was_brief: AtomicBool,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Sync for Loaded {}
// SAFETY: as above.
unsafe impl Send for Entry {}
// SAFETY: as above.
unsafe impl Sync for Entry {}

impl Device {
    /// The GPU's number as CUDA counts them, or none for a thread device.
    pub fn ordinal(&self) -> Option<usize> {
        self.info().context.map(Context::ordinal)
    }

    /// Loads a program in PTX. This needs only the driver, and waits for the running kernels.
    ///
    /// # Errors
    ///
    /// Fails on a thread device, and with the driver's log if it rejects the program.
    pub fn load_ptx(&self, ptx: &str) -> Result<Module> {
        Module::load(self.context()?, c_string("PTX", ptx)?.as_bytes_with_nul())
    }

    /// Compiles and loads a program in CUDA C++, which may include [`uvm_device.cuh`](super::HEADER)
    /// and [`uvm_team.cuh`](crate::team::HEADER).
    ///
    /// # Errors
    ///
    /// Fails on a thread device, if NVRTC is not installed, and with its log if it rejects the
    /// program.
    pub fn compile(&self, source: &str) -> Result<Module> {
        let context = self.context()?;
        Module::load(context, &nvrtc::compile(context, &c_string("source", source)?)?)
    }

    pub(crate) fn context(&self) -> Result<&'static Context> {
        match self.info().context {
            Some(context) => Ok(context),
            None => fail!(
                InvalidOperation,
                "{} is made of threads, and this needs a GPU",
                self.location()
            ),
        }
    }
}

impl Module {
    /// `image` is PTX that ends in a zero byte, or a cubin.
    pub(super) fn load(context: &'static Context, image: &[u8]) -> Result<Self> {
        let (mut raw, mut log) = (ptr::null_mut(), vec![0u8; 8192]);
        let mut options = [
            cu::CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            cu::CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1)];
        let _pause = context.pause();
        // SAFETY: the image marks its own end, and the log is as long as the options say.
        let status = context.status(|| unsafe {
            cu::cuModuleLoadDataEx(
                &mut raw,
                image.as_ptr().cast(),
                2,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        });
        check(status, "loading a GPU program").map_err(|error| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            ErrorKind::BuildFailed.error(format!("{error}\n{log}").trim_end())
        })?;
        Ok(Self(Arc::new(Loaded { context, raw })))
    }

    /// The kernel called `name`. This waits for the running kernels.
    ///
    /// # Errors
    ///
    /// Fails if there is none.
    pub fn function(&self, name: &str) -> Result<Function> {
        let (mut raw, symbol) = (ptr::null_mut(), c_string("name", name)?);
        // This loads it, behind the running kernels and ahead of every later copy.
        let _pause = self.0.context.pause();
        // SAFETY: the module is loaded, and the name is a C string.
        let status = self
            .0
            .context
            .status(|| unsafe { cu::cuModuleGetFunction(&mut raw, self.0.raw, symbol.as_ptr()) });
        if status == cu::CUresult::CUDA_ERROR_NOT_FOUND {
            fail!(
                InvalidValue,
                "the GPU program has no kernel {name:?}: is it declared extern \"C\"?"
            );
        }
        check(status, "finding a kernel")?;
        Ok(Function(Arc::new(Entry {
            module: self.clone(),
            raw,
            name: name.to_owned(),
            shared_memory: Mutex::new(0),
            was_brief: AtomicBool::new(false),
        })))
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and a launch keeps its function alive until it has ended.
        _ = self.context.status(|| unsafe { cu::cuModuleUnload(self.raw) });
    }
}

impl Function {
    /// The kernel's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Lets launches have `bytes` of dynamic shared memory. By default that and the kernel's static
    /// part get 48 KiB together. The limit is never lowered, since other streams may rely on it.
    pub(super) fn allow_shared_memory(&self, bytes: usize) -> Result<()> {
        const LIMIT: Attribute = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        const DOING: &str = "asking for shared memory";
        let (mut allowed, mut limit) = (self.0.shared_memory.lock(), 0);
        if bytes > *allowed {
            let wanted = i32::try_from(bytes).unwrap_or(i32::MAX);
            let (context, raw) = (self.context(), self.raw());
            // SAFETY: the function is loaded, and the call only writes `limit`.
            context.call(DOING, || unsafe { cu::cuFuncGetAttribute(&mut limit, LIMIT, raw) })?;
            if wanted > limit {
                // SAFETY: the function is loaded, and the driver checks the value.
                context.call(DOING, || unsafe { cu::cuFuncSetAttribute(raw, LIMIT, wanted) })?;
            }
            *allowed = wanted.max(limit) as usize;
        }
        Ok(())
    }

    pub(super) fn was_brief(&self) -> &AtomicBool {
        &self.0.was_brief
    }

    pub(super) fn raw(&self) -> cu::CUfunction {
        self.0.raw
    }

    pub(super) fn context(&self) -> &'static Context {
        self.0.module.0.context
    }
}

fn c_string(what: &str, text: &str) -> Result<CString> {
    CString::new(text).map_err(|error| {
        ErrorKind::InvalidValue
            .error(format_args!("the {what} has a zero byte at {}", error.nul_position()))
    })
}
