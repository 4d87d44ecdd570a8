//! Turning results and panics into statuses and messages.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{self, AssertUnwindSafe};

use uvm_runtime::trace::{self, Caller};
use uvm_runtime::{ErrorKind, Result};

/// UVM_SUCCESS, or one of the negative UVM_ERROR values. Those above -2000 are OpenCL's.
pub type uvm_status_t = i32;

/// The call worked.
pub const UVM_SUCCESS: i32 = 0;
/// The GPU that was asked for, or its driver, is not there.
pub const UVM_ERROR_DEVICE_NOT_FOUND: i32 = -1;
/// The machine lacks something that is needed, or forbids it.
pub const UVM_ERROR_UNAVAILABLE: i32 = -2;
/// A device's pool cannot hold what was asked for.
pub const UVM_ERROR_OUT_OF_DEVICE_MEMORY: i32 = -4;
/// Addresses, mappings or threads ran out.
pub const UVM_ERROR_OUT_OF_RESOURCES: i32 = -5;
/// The machine or the cgroup has too little memory.
pub const UVM_ERROR_OUT_OF_HOST_MEMORY: i32 = -6;
/// A GPU program did not compile or load.
pub const UVM_ERROR_BUILD_FAILED: i32 = -11;
/// The command did not run, because one that it depends on failed.
pub const UVM_ERROR_SKIPPED: i32 = -14;
/// An argument or a setting breaks a rule, or a handle is not a live one of the right type.
pub const UVM_ERROR_INVALID_VALUE: i32 = -30;
/// A host pointer is missing, unexpected or misaligned.
pub const UVM_ERROR_INVALID_HOST_POINTER: i32 = -37;
/// The event is not a live one, or is of the wrong kind for the call.
pub const UVM_ERROR_INVALID_EVENT: i32 = -58;
/// The call is not allowed now, or not from this thread.
pub const UVM_ERROR_INVALID_OPERATION: i32 = -59;
/// A buffer's size is zero, too large or misaligned.
pub const UVM_ERROR_INVALID_BUFFER_SIZE: i32 = -61;
/// The kernel ended itself with failure.
pub const UVM_ERROR_KERNEL_FAILED: i32 = -1108;
/// A bug in uvm made a command panic.
pub const UVM_ERROR_KERNEL_PANICKED: i32 = -2001;
/// The host cancelled the kernel.
pub const UVM_ERROR_CANCELLED: i32 = -2002;
/// The device reported an error.
pub const UVM_ERROR_DEVICE_ERROR: i32 = -2003;
/// Reading or writing a file failed. errno says why.
pub const UVM_ERROR_IO: i32 = -2004;
/// A bug in uvm made the call panic.
pub const UVM_ERROR_INTERNAL: i32 = -3000;

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// The message of the last call that failed on this thread, or "" if none has. It is valid until
/// the next one fails.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_last_error() -> *const c_char {
    let message = MESSAGE.try_with(|message| message.borrow().as_ptr());
    message.unwrap_or(c"no message is kept for a thread that is exiting".as_ptr())
}

/// The name of a status, such as "UVM_ERROR_SKIPPED". It is never NULL.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_status_name(status: uvm_status_t) -> *const c_char {
    macro_rules! names {
        ($($name:ident $(= $kind:ident)?,)*) => {{
            $($(const { assert!($name == ErrorKind::$kind as i32) };)?)*
            match status {
                $($name => concat!(stringify!($name), "\0").as_ptr().cast(),)*
                _ => c"unknown status".as_ptr(),
            }
        }};
    }
    names! {
        UVM_SUCCESS,
        UVM_ERROR_DEVICE_NOT_FOUND = DeviceNotFound,
        UVM_ERROR_UNAVAILABLE = Unavailable,
        UVM_ERROR_OUT_OF_DEVICE_MEMORY = OutOfDeviceMemory,
        UVM_ERROR_OUT_OF_RESOURCES = OutOfResources,
        UVM_ERROR_OUT_OF_HOST_MEMORY = OutOfHostMemory,
        UVM_ERROR_BUILD_FAILED = BuildFailed,
        UVM_ERROR_SKIPPED = Skipped,
        UVM_ERROR_INVALID_VALUE = InvalidValue,
        UVM_ERROR_INVALID_HOST_POINTER = InvalidHostPointer,
        UVM_ERROR_INVALID_EVENT = InvalidEvent,
        UVM_ERROR_INVALID_OPERATION = InvalidOperation,
        UVM_ERROR_INVALID_BUFFER_SIZE = InvalidBufferSize,
        UVM_ERROR_KERNEL_FAILED = KernelFailed,
        UVM_ERROR_KERNEL_PANICKED = KernelPanicked,
        UVM_ERROR_CANCELLED = Cancelled,
        UVM_ERROR_DEVICE_ERROR = DeviceError,
        UVM_ERROR_IO = Io,
        UVM_ERROR_INTERNAL,
    }
}

/// Runs the body of a C function.
pub(crate) fn call(body: impl FnOnce() -> Result<()>) -> uvm_status_t {
    let _uncancellable = Uncancellable::new();
    match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => UVM_SUCCESS,
        Ok(Err(error)) => report(error.code(), &error.to_string()),
        Err(payload) => {
            let formatted = payload.downcast_ref::<String>().map(String::as_str);
            let text = formatted.or(payload.downcast_ref().copied()).unwrap_or("(no message)");
            report(UVM_ERROR_INTERNAL, &format!("a bug in uvm: {text}"))
        }
    }
}

/// Puts off `pthread_cancel` for this thread. It would unwind through Rust's frames, and abort.
struct Uncancellable {
    before: c_int,
}

/// cbindgen:ignore
#[expect(unused_doc_comments, reason = "it keeps this out of the header")]
unsafe extern "C" {
    // SAFETY: this is POSIX's signature, and a state that is not valid is only an error.
    safe fn pthread_setcancelstate(state: c_int, before: &mut c_int) -> c_int;
}

impl Uncancellable {
    fn new() -> Self {
        const PTHREAD_CANCEL_DISABLE: c_int = 1;
        let mut before = 0;
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut before);
        Self { before }
    }
}

impl Drop for Uncancellable {
    fn drop(&mut self) {
        pthread_setcancelstate(self.before, &mut 0);
    }
}

/// As [`call`], for a function whose caller's source line appears in traces.
///
/// It, and whatever lies between it and that function, must be inlined: see [`return_address`].
#[inline(always)]
pub(crate) fn call_traced(body: impl FnOnce() -> Result<()>) -> uvm_status_t {
    call_from(if trace::is_enabled() { Some(return_address()) } else { None }, body)
}

/// As [`call_traced`], even with no trace. A loan needs its caller for the warning that it is not
/// ending.
#[inline(always)]
pub(crate) fn call_named(body: impl FnOnce() -> Result<()>) -> uvm_status_t {
    call_from(Some(return_address()), body)
}

fn call_from(caller: Option<usize>, body: impl FnOnce() -> Result<()>) -> uvm_status_t {
    call(|| match caller {
        Some(address) => trace::with_caller(Caller::Address(address), body),
        None => body(),
    })
}

/// The address that the function which calls this one will return to.
#[inline(never)]
fn return_address() -> usize {
    let mut frames = [std::ptr::null_mut(); 3];
    // SAFETY: there is room for that many.
    unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as _) };
    let [_here, _caller, its_caller] = frames;
    its_caller.addr()
}

#[cold]
fn report(status: uvm_status_t, message: &str) -> uvm_status_t {
    let message = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
    // Destructors and `atexit` handlers may call after the thread's storage has gone.
    _ = MESSAGE.try_with(|last| last.replace(message));
    status
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_message() {
        assert_eq!(call(|| panic!("frame {} is \0 lost", 7)), UVM_ERROR_INTERNAL);
        // SAFETY: it is a C string, and no call fails while it is in use.
        let message = unsafe { std::ffi::CStr::from_ptr(uvm_last_error()) };
        assert_eq!(message, c"a bug in uvm: frame 7 is \\0 lost");
    }
}
