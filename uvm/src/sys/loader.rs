//! Keeping uvm's threads clear of the dynamic loader's lock (invariant 4).
//!
//! A thread holds that lock while it runs a library's constructors, and may touch managed memory
//! there. The C library takes the same lock whenever a thread-local with a destructor is first used,
//! to keep its library from being unloaded. uvm is never unloaded, so its own threads keep their
//! destructors in a list instead. The replacement is hidden: no other library sees it.

use std::arch::global_asm;
use std::ffi::{c_int, c_void};
use std::sync::LazyLock;
use std::{hint, mem, ptr};

type Destructor = unsafe extern "C" fn(*mut c_void);
type Register = unsafe extern "C" fn(Destructor, *mut c_void, *mut c_void) -> c_int;
type List = Vec<(Destructor, *mut c_void)>;

macro_rules! replace_with {
    ($jump:literal) => {
        global_asm!(
            ".text",
            ".weak __cxa_thread_atexit_impl",
            ".hidden __cxa_thread_atexit_impl",
            ".globl uvm_register_destructor",
            ".hidden uvm_register_destructor",
            ".p2align 2",
            "uvm_register_destructor:",
            "__cxa_thread_atexit_impl:",
            $jump,
            register = sym register,
        );
    };
}

#[cfg(target_arch = "x86_64")]
replace_with!("jmp {register}");
#[cfg(not(target_arch = "x86_64"))]
replace_with!("b {register}");

/// Makes the linker keep the replacement. The standard library's own reference is too weak for that.
pub(super) fn link() {
    unsafe extern "C" {
        fn uvm_register_destructor();
    }
    hint::black_box(uvm_register_destructor as *const ());
}

/// The standard library names a thread before it runs any other code there.
fn is_own_thread() -> bool {
    nix::sys::prctl::get_name().is_ok_and(|name| name.as_bytes().starts_with(b"uvm-"))
        && nix::unistd::gettid() != nix::unistd::getpid()
}

unsafe extern "C" fn register(
    destructor: Destructor,
    value: *mut c_void,
    library: *mut c_void,
) -> c_int {
    static KEY: LazyLock<libc::pthread_key_t> = LazyLock::new(|| {
        let mut key = 0;
        // SAFETY: the call only writes `key`.
        assert_eq!(unsafe { libc::pthread_key_create(&mut key, Some(run)) }, 0, "no keys are left");
        key
    });
    // SAFETY: the C library's function has this signature, and the key's value is null or a list.
    unsafe {
        let name = c"__cxa_thread_atexit_impl".as_ptr();
        let real =
            if is_own_thread() { ptr::null_mut() } else { libc::dlsym(libc::RTLD_DEFAULT, name) };
        if !real.is_null() {
            return mem::transmute::<*mut c_void, Register>(real)(destructor, value, library);
        }
        let known = libc::pthread_getspecific(*KEY).cast::<List>();
        let list = if known.is_null() { Box::into_raw(Box::default()) } else { known };
        (*list).push((destructor, value));
        libc::pthread_setspecific(*KEY, list.cast())
    }
}

/// Runs a thread's destructors, the latest first. Any that they add start a new list.
unsafe extern "C" fn run(list: *mut c_void) {
    // SAFETY: `register` made the list, and each destructor goes with its value.
    unsafe {
        Box::from_raw(list.cast::<List>()).into_iter().rev().for_each(|(drop, value)| drop(value))
    };
}
