//! What these tests share.

use std::ffi::c_void;
use std::fmt::Debug;
use std::num::NonZeroUsize;
use std::os::unix::process::ExitStatusExt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, thread};

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;
use uvm_runtime::{Error, ErrorKind, Location, Mover, Region, Runtime};
use uvm_tests::{Child, Ended, movers};

pub(crate) const PAGE: usize = 4096;

/// Calls `body` in a process of its own, as an ordinary user.
pub(crate) fn isolated(body: impl FnOnce()) {
    Child::new().unprivileged().check(body);
}

/// The same for a test of what only a userfaultfd does.
pub(crate) fn with_userfaultfd(body: impl FnOnce()) {
    Child::new().unprivileged().env("UVM_FAULTS", "userfaultfd").check(body);
}

/// Like [`isolated`], with each mover in turn.
pub(crate) fn with_each_mover(body: impl Fn(Mover)) {
    isolated(|| {
        for mover in movers() {
            println!("with {mover}");
            body(mover);
        }
    });
}

/// Calls `body` in a new process for each of `cases`, and gives `judge` the way that each ended.
pub(crate) fn each_apart<T: Debug>(cases: &[T], body: impl Fn(&T), judge: impl Fn(&T, Ended)) {
    const CASE: &str = "UVM_TEST_CASE";
    for (index, case) in cases.iter().enumerate() {
        let ended = Child::new().unprivileged().env(CASE, index.to_string()).run(|| {
            setrlimit(Resource::RLIMIT_CORE, 0, 0).unwrap();
            body(&cases[env::var(CASE).unwrap().parse::<usize>().unwrap()]);
        });
        println!("with {case:?}");
        judge(case, ended);
    }
}

/// What a child prints just before the step that should end it.
pub(crate) const READY: &str = "ready to die";

#[track_caller]
pub(crate) fn assert_killed(Ended { status, output }: Ended, signal: Signal, message: &str) {
    assert_eq!(status.signal(), Some(signal as i32), "{status}:\n{output}");
    let last_words = output.split_once(READY).map(|(_, after)| after);
    assert!(last_words.is_some_and(|words| words.contains(message)), "{output}");
}

#[track_caller]
pub(crate) fn assert_error(error: &Error, kind: ErrorKind, remedy: &str) {
    assert!(error.kind() == kind && error.to_string().contains(remedy), "{error:?}");
}

/// Prefetches `region` and waits.
#[track_caller]
pub(crate) fn send(rt: &Runtime, region: impl Into<Region>, to: Location) {
    rt.stream(0).unwrap().prefetch(region, to).unwrap().wait().unwrap();
}

/// Maps `bytes` of fresh memory, at `address` if that is free.
pub(crate) fn map(address: usize, bytes: usize, protection: ProtFlags) -> NonNull<c_void> {
    let (address, bytes) = (NonZeroUsize::new(address), NonZeroUsize::new(bytes).unwrap());
    let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
    // SAFETY: the address is only a hint, so nothing is replaced.
    unsafe { mmap_anonymous(address, bytes, protection, flags) }.unwrap()
}

/// Reads the byte at `address`, whatever is there.
pub(crate) fn touch(address: usize) -> u8 {
    // SAFETY: the byte is readable, or else the test expects the signal that ends the process.
    unsafe { std::ptr::with_exposed_provenance::<u8>(address).read_volatile() }
}

/// Calls `body` while `threads` other threads each call `noise` over and over.
pub(crate) fn amid<R>(threads: usize, noise: impl Fn() + Sync, body: impl FnOnce() -> R) -> R {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let _even_on_panic = Stop(&stop);
        for _ in 0..threads {
            scope.spawn(|| {
                while !stop.load(Relaxed) {
                    noise();
                }
            });
        }
        body()
    })
}
