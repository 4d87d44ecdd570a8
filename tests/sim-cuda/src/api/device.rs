//! Starting the driver, the one device, and its primary context.

use std::ffi::{CStr, c_char, c_int};

use cudarc::driver::sys::CUdevice_attribute as Attribute;

use super::Out;
use crate::driver::{CONTEXT, CURRENT, STARTED_BY};
use crate::{Result, Status, capture, control, interpose, require, stream, table};

const ATTRIBUTES: [(Attribute, c_int); 8] = [
    (Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 4),
    (Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024),
    (Attribute::CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32),
    (Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9),
    (Attribute::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1),
    (Attribute::CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, 1),
    (Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 1),
    (Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED, 1),
];

pub(super) fn check_device(device: c_int) -> Result {
    if device == 0 { Ok(()) } else { Err(Status::CUDA_ERROR_INVALID_DEVICE) }
}

entry_points! { Nothing:
    fn cuInit(flags: u32) {
        require(flags == 0)?;
        if !interpose::is_active() {
            eprintln!("simulated CUDA driver: it must be preloaded: use tests/sim-cuda/run");
            return Err(Status::CUDA_ERROR_NOT_SUPPORTED);
        }
        if std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|list| list.is_empty()) {
            return Err(Status::CUDA_ERROR_NO_DEVICE);
        }
        STARTED_BY.get_or_init(|| {
            table::lock().read_cpu_mappings();
            std::process::id()
        });
        Ok(())
    }

    fn cuDriverGetVersion(version: Out<c_int>) {
        version.set(13_000)
    }

    fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) {
        *mode = capture::MODE.replace(*mode);
        Ok(())
    }

    fn cuGetProcAddress_v2(name: *const c_char, found: Out<usize>, version: c_int, _flags: u64, _why: usize) {
        // SAFETY: the caller passes a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let symbols = [format!("{name}_v2"), name.into_owned()];
        // Most second versions came with CUDA 3.2.
        let mut symbols = symbols.into_iter().skip(usize::from(version < 3020));
        found.set(symbols.find_map(|symbol| interpose::own_symbol(&symbol)).unwrap_or(0))
    }

    fn cuGetErrorString(status: u32, text: Out<*const c_char>) {
        let known = control::STATUSES.iter().find(|known| known.0 as u32 == status);
        text.set(known.map_or(std::ptr::null(), |known| known.1.as_ptr()))?;
        require(known.is_some())
    }
}

entry_points! { Driver:
    fn cuDeviceGetCount(count: Out<c_int>) {
        count.set(1)
    }

    fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) {
        check_device(ordinal).and_then(|()| device.set(0))
    }

    fn cuDeviceGetName(name: *mut c_char, length: c_int, device: c_int) {
        check_device(device)?;
        require(length > 0)?;
        // SAFETY: the caller's buffer has `length` bytes, and the format has no conversions.
        unsafe { libc::snprintf(name, length as usize, c"Simulated GPU".as_ptr()) };
        Ok(())
    }

    fn cuDeviceGetAttribute(value: Out<c_int>, attribute: u32, device: c_int) {
        check_device(device)?;
        value.set(ATTRIBUTES.iter().find(|known| known.0 as u32 == attribute).map_or(0, |k| k.1))
    }

    fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: c_int) {
        check_device(device).and_then(|()| context.set(CONTEXT))
    }

    fn cuCtxPushCurrent_v2(context: usize) {
        if context != CONTEXT {
            return Err(Status::CUDA_ERROR_INVALID_CONTEXT);
        }
        _ = CURRENT.try_with(|stack| stack.borrow_mut().push(context));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(context: Out<usize>) {
        let popped = CURRENT.try_with(|stack| stack.borrow_mut().pop()).unwrap_or(Some(CONTEXT));
        // The caller need not ask for the context.
        _ = context.set(popped.ok_or(Status::CUDA_ERROR_INVALID_CONTEXT)?);
        Ok(())
    }

    fn cuCtxSetCurrent(context: usize) {
        require(context == CONTEXT || context == 0)?;
        CURRENT.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend((context != 0).then_some(context));
        });
        Ok(())
    }

    fn cuCtxGetCurrent(context: Out<usize>) {
        context.set(CURRENT.with_borrow(|stack| stack.last().copied().unwrap_or(0)))
    }
}

entry_points! { Context:
    fn cuCtxGetDevice(device: Out<c_int>) {
        device.set(0)
    }

    fn cuCtxSynchronize() {
        capture::check_synchronizing()?;
        stream::synchronize_all()
    }

    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        let memory = control::memory();
        free.set(memory.0).and(total.set(memory.1))
    }
}
