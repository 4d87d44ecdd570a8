//! Compiling CUDA C++ with NVRTC, where that is installed.

use std::ffi::{CStr, CString, c_char};
use std::ptr;

use cudarc::nvrtc::sys::{self as rtc, nvrtcProgram, nvrtcResult};
use uvm::cuda::Context;
use uvm::cuda::sys::CUdevice_attribute as Attribute;
use uvm::fail;

use super::HEADER;
use crate::Result;

struct Program(nvrtcProgram);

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
    let [device, team, target] = [HEADER, crate::team::HEADER, &target]
        .map(|text| CString::new(text).expect("it has no zero byte"));

    let mut raw = ptr::null_mut();
    let (headers, names) =
        ([device.as_ptr(), team.as_ptr()], [c"uvm_device.cuh".as_ptr(), c"uvm_team.cuh".as_ptr()]);
    // SAFETY: all are C strings, and each array has as many elements as is announced.
    let created = unsafe {
        rtc::nvrtcCreateProgram(
            &mut raw,
            source.as_ptr(),
            c"kernel.cu".as_ptr(),
            2,
            headers.as_ptr(),
            names.as_ptr(),
        )
    };
    if created != nvrtcResult::NVRTC_SUCCESS {
        fail!(BuildFailed, "NVRTC cannot start: {created:?}");
    }
    let program = Program(raw);
    // SAFETY: as above.
    let compiled = unsafe { rtc::nvrtcCompileProgram(program.0, 1, [target.as_ptr()].as_ptr()) };
    if compiled != nvrtcResult::NVRTC_SUCCESS {
        let log = program.output(rtc::nvrtcGetProgramLogSize, rtc::nvrtcGetProgramLog)?;
        fail!(
            BuildFailed,
            "the GPU program does not compile:\n{}",
            String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n'])
        );
    }
    program.output(rtc::nvrtcGetCUBINSize, rtc::nvrtcGetCUBIN)
}

impl Program {
    /// One of its outputs, given NVRTC's pair of calls for it.
    fn output(
        &self,
        size: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        get: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: the program is alive, and the call only writes `length`.
        if unsafe { size(self.0, &mut length) } != nvrtcResult::NVRTC_SUCCESS || length == 0 {
            fail!(BuildFailed, "NVRTC gave no output");
        }
        let mut bytes = vec![0u8; length];
        // SAFETY: the buffer has the length that NVRTC asked for.
        if unsafe { get(self.0, bytes.as_mut_ptr().cast()) } != nvrtcResult::NVRTC_SUCCESS {
            fail!(BuildFailed, "NVRTC did not hand over its output");
        }
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours, and is not used again.
        unsafe { rtc::nvrtcDestroyProgram(&mut self.0) };
    }
}
