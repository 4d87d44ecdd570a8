//! Compiling CUDA C++ with NVRTC, where that is installed.
//!
//! Several versions may be. Each drops old GPUs, and its code needs a driver of its own major
//! version or later. cudarc's loader knows of neither, so this module loads the library itself.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use libloading::Library;
use parking_lot::Mutex;
use uvm::cuda::Context;
use uvm::fail;

use super::HEADER;
use crate::{ErrorKind, Result};

/// In order of preference.
const LIBRARIES: [&str; 4] =
    ["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2"];

type Program = *mut c_void;
type Texts = *const *const c_char;

/// Calls one of NVRTC's functions, which all return 0 on success.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*)) => {
        match $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name)) {
            Ok(function) => check(stringify!($name), function($($argument),*)),
            Err(error) => Err(ErrorKind::Unavailable.error(error)),
        }
    };
}

fn check(name: &str, status: c_int) -> Result<()> {
    if status != 0 {
        fail!(BuildFailed, "{name} has failed with status {status}");
    }
    Ok(())
}

/// Whether `nvrtc` makes code for the GPU of `context` that its driver can load.
fn suits(nvrtc: &Library, context: &Context) -> Result<bool> {
    let (mut major, mut minor, mut count) = (0, 0, 0);
    // SAFETY: these are the functions' signatures, and the list has the length that NVRTC asked for.
    let targets = unsafe {
        call!(nvrtc, nvrtcVersion(&mut major => &mut c_int, &mut minor => &mut c_int))?;
        call!(nvrtc, nvrtcGetNumSupportedArchs(&mut count => &mut c_int))?;
        let mut targets = vec![0; count as usize];
        call!(nvrtc, nvrtcGetSupportedArchs(targets.as_mut_ptr() => *mut c_int))
            .map(|()| targets)?
    };
    let is_loadable = major as usize <= uvm::cuda::driver_version() / 1000;
    Ok(is_loadable && targets.contains(&(context.architecture() as c_int)))
}

fn find(context: &Context) -> Result<&'static Library> {
    static FOUND: Mutex<BTreeMap<usize, &Library>> = Mutex::new(BTreeMap::new());
    let mut found = FOUND.lock();
    if let Some(library) = found.get(&context.architecture()) {
        return Ok(library);
    }
    let mut unsuitable = Vec::new();
    for name in LIBRARIES {
        // SAFETY: loading the library runs only its own initialisers.
        match unsafe { Library::new(name) } {
            Ok(library) if suits(&library, context) == Ok(true) => {
                return Ok(found
                    .entry(context.architecture())
                    .or_insert(Box::leak(Box::new(library))));
            }
            Ok(_) => unsuitable.push(name),
            Err(_) => {}
        }
    }
    if unsuitable.is_empty() {
        fail!(
            Unavailable,
            "compiling CUDA C++ needs NVRTC (libnvrtc.so): add it to LD_LIBRARY_PATH, or load PTX instead"
        );
    }
    fail!(
        Unavailable,
        "NVRTC ({}) does not support sm_{}, or is newer than the driver: add another version to \
         LD_LIBRARY_PATH, or load PTX instead",
        unsuitable.join(", "),
        context.architecture()
    )
}

/// Compiles `source` to machine code for the GPU of `context`. Unlike PTX, that also loads on a
/// driver that is a little older than the compiler.
pub(super) fn compile(context: &Context, source: &CStr) -> Result<Vec<u8>> {
    let c_string = |text: &str| CString::new(text).expect("it has no zero byte");
    let (nvrtc, headers) = (find(context)?, [HEADER, crate::team::HEADER].map(c_string));
    let texts = headers.each_ref().map(|text| text.as_ptr());
    let names = [c"uvm_device.cuh", c"uvm_team.cuh"].map(CStr::as_ptr);
    let target = c_string(&format!("--gpu-architecture=sm_{}", context.architecture()));
    let (mut program, mut length) = (ptr::null_mut(), 0);
    // SAFETY: these are the functions' signatures. The texts are C strings, both lists have two, and
    // each buffer has the length that NVRTC asked for.
    unsafe {
        call!(nvrtc, nvrtcCreateProgram(
            &mut program => &mut Program, source.as_ptr() => *const c_char,
            c"kernel.cu".as_ptr() => *const c_char, 2 => c_int,
            texts.as_ptr() => Texts, names.as_ptr() => Texts
        ))?;
        let mut build = || {
            let options = [target.as_ptr()];
            if call!(nvrtc, nvrtcCompileProgram(program => Program, 1 => c_int, options.as_ptr() => Texts)).is_err() {
                call!(nvrtc, nvrtcGetProgramLogSize(program => Program, &mut length => &mut usize))?;
                let mut log = vec![0u8; length];
                call!(nvrtc, nvrtcGetProgramLog(program => Program, log.as_mut_ptr() => *mut u8))?;
                let log = String::from_utf8_lossy(&log);
                fail!(BuildFailed, "the GPU program does not compile:\n{}", log.trim_end_matches(['\0', '\n']));
            }
            call!(nvrtc, nvrtcGetCUBINSize(program => Program, &mut length => &mut usize))?;
            let mut code = vec![0u8; length];
            call!(nvrtc, nvrtcGetCUBIN(program => Program, code.as_mut_ptr() => *mut u8))
                .map(|()| code)
        };
        let code = build();
        _ = call!(nvrtc, nvrtcDestroyProgram(&mut program => &mut Program));
        code
    }
}
