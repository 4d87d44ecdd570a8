//! Compiling CUDA C++ with NVRTC, where that is installed.

use std::ffi::{CStr, CString};
use std::ptr;

use cudarc::nvrtc::result::{self as checked, NvrtcError};
use cudarc::nvrtc::sys as rtc;
use uvm::cuda::Context;
use uvm::cuda::sys::CUdevice_attribute as Attribute;
use uvm::fail;

use super::HEADER;
use crate::{Error, ErrorKind, Result};

struct Program(rtc::nvrtcProgram);

/// Compiles `source` to machine code for the GPU of `context`. Unlike PTX, that also loads on a
/// driver that is a little older than the compiler.
pub(super) fn compile(context: &Context, source: &CStr) -> Result<Vec<u8>> {
    // SAFETY: loading the library runs only its own initialisers.
    if !unsafe { rtc::is_culib_present() } {
        fail!(
            Unavailable,
            "compiling CUDA C++ needs NVRTC (libnvrtc.so): add it to LD_LIBRARY_PATH, or load PTX instead"
        );
    }
    let major = context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    let minor = context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    let target = format!("--gpu-architecture=sm_{major}{minor}");
    let program = Program::new(source).map_err(failed("start"))?;
    // SAFETY: the program is alive.
    if unsafe { checked::compile_program(program.0, &[target]) }.is_err() {
        let log = program.log().map_err(failed("say why the GPU program does not compile"))?;
        fail!(BuildFailed, "the GPU program does not compile:\n{log}");
    }
    program.machine_code().map_err(failed("hand over the compiled program"))
}

fn failed(to: &str) -> impl FnOnce(NvrtcError) -> Error {
    move |NvrtcError(why)| ErrorKind::BuildFailed.error(format_args!("NVRTC cannot {to}: {why:?}"))
}

// cudarc's checked calls can neither supply headers nor fetch machine code, so those two are raw.
impl Program {
    /// A program that can include the project's two headers.
    fn new(source: &CStr) -> Result<Self, NvrtcError> {
        let headers = [HEADER, crate::team::HEADER]
            .map(|text| CString::new(text).expect("a header has no zero byte"));
        let texts = headers.each_ref().map(|text| text.as_ptr());
        let names = [c"uvm_device.cuh", c"uvm_team.cuh"].map(CStr::as_ptr);
        let (mut raw, source, name) = (ptr::null_mut(), source.as_ptr(), c"kernel.cu".as_ptr());
        // SAFETY: all are C strings, and both arrays have two elements.
        unsafe {
            rtc::nvrtcCreateProgram(&mut raw, source, name, 2, texts.as_ptr(), names.as_ptr())
        }
        .result()?;
        Ok(Self(raw))
    }

    fn log(&self) -> Result<String, NvrtcError> {
        // SAFETY: the program is alive.
        let log = unsafe { checked::get_program_log(self.0) }?;
        let log = String::from_utf8_lossy(bytemuck::cast_slice(&log));
        Ok(log.trim_end_matches(['\0', '\n']).to_owned())
    }

    fn machine_code(&self) -> Result<Vec<u8>, NvrtcError> {
        let mut length = 0;
        // SAFETY: the program is alive, and the call only writes `length`.
        unsafe { rtc::nvrtcGetCUBINSize(self.0, &mut length) }.result()?;
        let mut code = vec![0u8; length];
        // SAFETY: the buffer has the length that NVRTC asked for.
        unsafe { rtc::nvrtcGetCUBIN(self.0, code.as_mut_ptr().cast()) }.result()?;
        Ok(code)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours, and is not used again.
        _ = unsafe { checked::destroy_program(self.0) };
    }
}
