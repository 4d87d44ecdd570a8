//! Faults that have to wait hold up no others.

use std::cell::Cell;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier};
use std::thread::{self, JoinHandle};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};
use uvm_tests::{DEVICE, WORDS, exact, is_numbered, numbered};

use crate::intercept::Gate;
use crate::mappings::{Shortage, with_each_few};
use crate::support::{isolated, send};
use crate::usage::{eventually, settle, threads};

/// More than the service ever starts with.
const MANY: usize = 40;

fn service_threads() -> usize {
    threads("comm").iter().filter(|name| name.trim() == "uvm-fault").count()
}

/// Has `count` threads fault on a chunk whose migration is stopped halfway. It calls `before` just
/// ahead of their touches, and `meanwhile` once they wait. Another runtime's fault must then be
/// served, and in the end the service must be back to its usual size.
fn stall(count: usize, before: impl FnOnce(), meanwhile: impl FnOnce(&[JoinHandle<()>])) {
    let gate = Gate::install();
    let [stuck, other] = [(); 2].map(|()| exact(1).warm_reserve(1 << 30).build().unwrap());
    let (words, bystander) = (Arc::new(numbered(&stuck, 1)), numbered(&other, 1));
    // Its host frame stays warm, so the gate does not stop its way back.
    send(&other, &bystander, DEVICE);
    let (stream, start) = (stuck.stream(0).unwrap(), Arc::new(Barrier::new(count + 1)));
    let touch = |_| {
        let (words, start) = (Arc::clone(&words), Arc::clone(&start));
        thread::spawn(move || {
            start.wait();
            assert_eq!(words[WORDS - 1], WORDS as u64 - 1);
        })
    };
    let waiters: Vec<_> = (0..count).map(touch).collect();
    settle();
    let usual = service_threads();

    let prefetch = || stream.prefetch(&*words, DEVICE).unwrap();
    gate.halfway(prefetch, |_| {
        before();
        start.wait();
        settle();
        meanwhile(&waiters);
        assert!(is_numbered(&bystander));
        assert!(!waiters.iter().any(JoinHandle::is_finished));
    });
    waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
    eventually("the extra threads have ended", || service_threads() <= usual);
}

#[test]
fn another_runtime_is_served_while_many_faults_wait() {
    isolated(|| stall(MANY, || (), |_| ()));
}

#[test]
fn a_waiting_thread_that_keeps_getting_signals_occupies_one_service_thread() {
    static HANDLED: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn handle(_: libc::c_int) {
        HANDLED.fetch_add(1, Relaxed);
    }
    let pester = |waiters: &[JoinHandle<()>]| {
        let before = service_threads();
        for sent in 1..=MANY {
            // SAFETY: the thread has not been joined, so its id is valid.
            unsafe { libc::pthread_kill(waiters[0].as_pthread_t(), libc::SIGUSR1) };
            eventually("the signal is handled", || HANDLED.load(Relaxed) == sent);
            settle();
        }
        assert_eq!(service_threads(), before);
    };
    isolated(|| {
        // SAFETY: the handler only uses an atomic.
        unsafe { signal(Signal::SIGUSR1, SigHandler::Handler(handle)) }.unwrap();
        stall(1, || (), pester);
    });
}

#[test]
fn a_service_that_cannot_start_threads_catches_up_when_it_can() {
    isolated(|| {
        let (allowed, most) = getrlimit(Resource::RLIMIT_NPROC).unwrap();
        let allow = |threads| setrlimit(Resource::RLIMIT_NPROC, threads, most).unwrap();
        let relent = |_: &[_]| {
            assert!(service_threads() < MANY && thread::Builder::new().spawn(|| ()).is_err());
            allow(allowed);
        };
        stall(MANY, || allow(0), relent);
    });
}

#[test]
fn a_service_whose_new_threads_lack_mappings_catches_up_when_there_are_some() {
    with_each_few(|spare| {
        let shortage = Cell::new(None);
        let relent = |_: &[_]| {
            assert!(service_threads() < MANY);
            shortage.take();
        };
        stall(MANY, || shortage.set(Some(Shortage::leaving(spare))), relent);
    });
}
