//! Faults by signals, beside the program's own handlers.

use std::ffi::{c_int, c_void};
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::{mem, ptr};

use nix::sys::mman::ProtFlags;
use uvm_runtime::Runtime;
use uvm_tests::{Child, DEVICE, exact, is_numbered, numbered};

use crate::support::{PAGE, map, send, touch};

static CAUGHT: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    /// Installs a handler unseen, as a program does that has loaded uvm with `dlopen`.
    fn __sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
}

type Install = unsafe extern "C" fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int;

/// Opens the page that was touched, as a garbage collector might.
extern "C" fn open_page(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    CAUGHT.fetch_add(1, SeqCst);
    // SAFETY: the tests touch only pages of their own.
    unsafe {
        let page = (*info).si_addr().map_addr(|address| address & !(PAGE - 1));
        libc::mprotect(page, PAGE, libc::PROT_READ | libc::PROT_WRITE);
    }
}

/// Installs [`open_page`], and returns the handler that it was said to replace.
fn handle(install: Install) -> usize {
    // SAFETY: all zeros is a `sigaction`, and the handler suits its flags.
    unsafe {
        let (mut action, mut old): (libc::sigaction, libc::sigaction) = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) =
            (open_page as *const () as usize, libc::SA_SIGINFO);
        assert_eq!(install(libc::SIGSEGV, &action, &mut old), 0);
        old.sa_sigaction
    }
}

fn with_signals() -> Child {
    Child::new().unprivileged().env("UVM_FAULTS", "signal")
}

/// Fails unless the program's handler gets a wild touch, and no touch of managed memory.
fn assert_shared(rt: &Runtime, meanwhile: impl FnOnce()) {
    let (words, before) = (numbered(rt, 1), CAUGHT.load(SeqCst));
    send(rt, &words, DEVICE);
    meanwhile();
    assert!(is_numbered(&words) && CAUGHT.load(SeqCst) == before);
    touch(map(0, PAGE, ProtFlags::PROT_NONE).as_ptr().expose_provenance());
    assert_eq!(CAUGHT.load(SeqCst), before + 1);
}

#[test]
fn a_handler_from_before_the_runtime_gets_only_wild_touches() {
    with_signals().check(|| {
        handle(libc::sigaction);
        assert_shared(&exact(1).build().unwrap(), || ());
    });
}

#[test]
fn a_handler_that_comes_while_data_is_away_gets_only_wild_touches_and_never_sees_uvms() {
    with_signals().check(|| {
        assert_shared(&exact(1).build().unwrap(), || _ = handle(libc::sigaction));
        assert_eq!(handle(libc::sigaction), open_page as *const () as usize);
    });
}

#[test]
fn a_handler_that_came_unseen_is_overtaken_before_data_next_leaves() {
    with_signals().check(|| {
        let rt = exact(1).build().unwrap();
        let words = numbered(&rt, 1);
        for _ in 0..20 {
            handle(__sigaction);
            send(&rt, &words, DEVICE);
            assert!(is_numbered(&words));
        }
        assert_shared(&rt, || ());
    });
}

#[test]
fn the_programs_own_protection_of_managed_memory_reaches_its_handler() {
    with_signals().check(|| {
        let rt = exact(1).build().unwrap();
        let mut words = numbered(&rt, 1);
        handle(libc::sigaction);
        // SAFETY: the handler opens the page again.
        unsafe {
            libc::mprotect(words.as_mut_ptr().cast(), PAGE, libc::PROT_READ);
            ptr::write_volatile(words.as_mut_ptr(), 0);
        }
        send(&rt, &words, DEVICE);
        assert!(is_numbered(&words) && CAUGHT.load(SeqCst) == 1);
    });
}

#[test]
fn a_stack_overflow_is_still_reported() {
    #[expect(unconditional_recursion, reason = "that is the test")]
    fn recurse(depth: u64) -> u64 {
        std::hint::black_box(recurse(std::hint::black_box(depth + 1))) + 1
    }
    let ended = with_signals().run(|| {
        let _words = numbered(&exact(1).build().unwrap(), 1);
        recurse(0);
    });
    assert!(ended.output.contains("overflowed its stack"), "{}", ended.output);
    assert_eq!(ended.status.signal(), Some(libc::SIGABRT));
}
