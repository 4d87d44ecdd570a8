//! Forks, wild touches, fatal errors and the end of the process.

use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;
use std::{io, thread};

use nix::errno::Errno;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};
use uvm_runtime::Location::Host;
use uvm_runtime::{CHUNK_SIZE, ErrorKind, Launch, Mover, Region};
use uvm_tests::{DEVICE, WORDS, exact, is_numbered, layout, movers, numbered, uses_signals};

use crate::intercept::{Call, Gate};
use crate::support::{READY, assert_killed, each_apart, isolated, send, touch, with_each_mover};
use crate::usage::{eventually, field, settle, threads};

/// Calls `body` in a forked child, which exits with 0 if that returns true.
fn forked(body: impl FnOnce() -> bool) -> Pid {
    // SAFETY: the child never returns, and glibc's allocator survives a fork.
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
            // SAFETY: it ends the child at once, running none of the parent's exit handlers.
            unsafe { libc::_exit(i32::from(!body())) }
        }
    }
}

#[test]
fn a_parent_is_right_after_making_children_halfway_through_a_migration() {
    isolated(|| {
        let gate = Gate::install();
        for mover in movers() {
            let rt = exact(3).mover(mover).build().unwrap();
            let (mut words, stream) = (numbered(&rt, 3), rt.stream(0).unwrap());
            send(&rt, &words[..WORDS], DEVICE);
            let prefetch = || stream.prefetch(&words[WORDS..2 * WORDS], DEVICE).unwrap();
            let sleeper = gate.halfway(prefetch, |_| {
                assert!(Command::new("true").status().unwrap().success());
                // SAFETY: the closure does nothing. Having one makes the spawn a real fork.
                let status = unsafe { Command::new("true").pre_exec(|| Ok(())).status() };
                assert!(status.unwrap().success());
                forked(|| nix::unistd::sleep(600) == 0)
            });
            stream.synchronize().unwrap();

            // Pages that were shared with the child would refuse to move.
            for (place, expected) in [(DEVICE, "000"), (Host, "HHH"), (DEVICE, "000")] {
                send(&rt, &words, place);
                assert_eq!(layout(&rt, &words), expected);
            }
            words[2 * WORDS] = 2 * WORDS as u64;
            nix::sys::signal::kill(sleeper, Signal::SIGKILL).unwrap();
            waitpid(sleeper, None).unwrap();
            assert!(is_numbered(&words));
        }
    });
}

#[test]
fn a_forked_child_that_touches_managed_memory_gets_a_segmentation_fault() {
    with_each_mover(|mover| {
        let rt = exact(1).mover(mover).build().unwrap();
        let mut words = rt.zeroed::<u64>(3 * WORDS).unwrap();
        (words[0], words[WORDS]) = (1, 2);
        send(&rt, &words[..WORDS], DEVICE);
        assert_eq!(layout(&rt, &words), "0H.");
        for chunk in words.chunks(WORDS) {
            let child = forked(|| touch(chunk.as_ptr().expose_provenance()) < 3);
            let ended = waitpid(child, None).unwrap();
            assert!(matches!(ended, WaitStatus::Signaled(_, Signal::SIGSEGV, _)), "{ended:?}");
        }
        assert_eq!((words[0], words[WORDS]), (1, 2));
    });
}

#[test]
fn a_forked_child_gets_errors_and_can_drop_everything_without_harming_its_parent() {
    with_each_mover(|mover| {
        let rt = exact(2).mover(mover).build().unwrap();
        let (words, stream) = (numbered(&rt, 2), rt.stream(0).unwrap());
        send(&rt, &words[..WORDS], DEVICE);
        let region = Region::from(&words);
        let hold = rt.hold(&words[WORDS..]).unwrap();
        let mut owned = Some((rt, words, stream, hold));
        let child = forked(|| {
            let (rt, _words, stream, _hold) = owned.take().unwrap();
            let errors = [
                exact(1).build().err(),
                rt.zeroed::<u8>(1).err(),
                rt.hold(region).err(),
                stream.prefetch(region, Host).err(),
                stream.launch(Launch::new(), 1, |_| ()).wait().err(),
                stream.synchronize().err(),
            ];
            let explains = |error: uvm_runtime::Error| {
                error.kind() == ErrorKind::InvalidOperation && error.to_string().contains("fork")
            };
            errors.into_iter().all(|error| error.is_some_and(explains))
        });
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        let (rt, words, ..) = owned.unwrap();
        assert_eq!(layout(&rt, &words), "0H");
        assert!(is_numbered(&words));
    });
}

#[derive(Clone, Copy, Debug)]
enum Wild {
    NeverAllocated,
    PastTheEnd,
    FreedOnTheHost,
    FreedOnTheDevice,
    FreedWithItsRuntime,
    FreedDuringTheFault,
}

#[test]
fn a_touch_of_freed_or_unallocated_addresses_is_a_segmentation_fault() {
    use Wild::*;
    let freed = [FreedOnTheHost, FreedOnTheDevice, FreedWithItsRuntime, FreedDuringTheFault];
    let wild = || [NeverAllocated, PastTheEnd].into_iter().chain(freed);
    let cases: Vec<_> =
        movers().into_iter().flat_map(|mover| wild().map(move |wild| (mover, wild))).collect();
    let body = |&(mover, wild): &(_, Wild)| {
        let rt = exact(1).mover(mover).build().unwrap();
        let words = numbered(&rt, 1);
        let mut address = words.as_ptr().expose_provenance();
        match wild {
            NeverAllocated => address = rt.addresses().end - 1,
            PastTheEnd => address += CHUNK_SIZE,
            FreedOnTheHost => drop(words),
            FreedOnTheDevice => {
                send(&rt, &words, DEVICE);
                drop(words);
            }
            FreedWithItsRuntime => drop((words, rt)),
            FreedDuringTheFault => {
                let (gate, stream) = (Gate::install(), rt.stream(0).unwrap());
                let region = Region::from(&words);
                // The lanes are older than the gate, but one chunk is copied by the stream's thread.
                let prefetch = || stream.prefetch(region, DEVICE).unwrap();
                let toucher = gate.halfway(prefetch, |_| {
                    let toucher = thread::spawn(move || while touch(address) == 0 {});
                    settle();
                    println!("{READY}");
                    drop(words);
                    toucher
                });
                return toucher.join().unwrap();
            }
        }
        println!("{READY}");
        touch(address);
    };
    each_apart(&cases, body, |_, ended| assert_killed(ended, Signal::SIGSEGV, ""));
}

#[test]
fn a_failure_inside_the_fault_service_aborts_with_a_message() {
    static FAILING: AtomicBool = AtomicBool::new(false);
    let cases = [
        (Mover::Mremap, Some(Call::WAKE), Errno::EIO, "uvm: fatal: cannot wake"),
        (Mover::Mremap, Some(Call::POPULATE), Errno::ENOMEM, "out of memory"),
        (Mover::Mremap, None, Errno::EPERM, "uvm: fatal: cannot serve the touch of 0x90000000000"),
        (Mover::Move, None, Errno::EIO, "uvm: fatal: cannot serve the touch of 0x90000000000"),
    ];
    let body = |&(mover, call, errno, _): &(Mover, Option<Call>, Errno, &str)| {
        // Probing here would start the fault service before the filter is there to cover it.
        let probe = forked(|| movers()[0] == Mover::Move);
        let has_move = waitpid(probe, None) == Ok(WaitStatus::Exited(probe, 0));
        let mover = if has_move { mover } else { Mover::Mremap };
        let answer = move |_| if FAILING.load(Relaxed) { Err(errno) } else { Ok(()) };
        call.unwrap_or(Call::of(mover)).intercept(answer);
        let rt = exact(1).mover(mover).build().unwrap();
        let bytes = rt.zeroed::<u8>(1).unwrap();
        println!("{READY}");
        let _locks = (io::stdout().lock(), io::stderr().lock());
        FAILING.store(true, Relaxed);
        touch(bytes.as_ptr().expose_provenance());
        // A wake-up is not needed if the chunk was mapped before this thread fell asleep.
        loop {
            thread::park();
        }
    };
    // Signals wake a thread without a call that could fail.
    let cases = &cases[usize::from(uses_signals())..];
    each_apart(cases, body, |case, ended| assert_killed(ended, Signal::SIGABRT, case.3));
}

#[test]
fn a_touch_of_pages_that_the_program_dropped_by_itself_aborts_with_a_message() {
    let body = |&mover: &_| {
        let words = numbered(&exact(1).mover(mover).build().unwrap(), 1);
        // SAFETY: nothing relies on the contents.
        unsafe { libc::madvise(words.as_ptr().cast_mut().cast(), 4096, libc::MADV_DONTNEED) };
        println!("{READY}");
        touch(words.as_ptr().expose_provenance());
        // A touch of a dropped page raises no signal. It reads as zeros, as the advice asks.
        assert_eq!((words[1], words[512]), (0, 512));
    };
    each_apart(&movers(), body, |_, ended| match uses_signals() {
        true => assert!(ended.status.success(), "{}", ended.output),
        false => assert_killed(ended, Signal::SIGABRT, "discard"),
    });
}

#[test]
fn a_process_exits_with_work_in_flight() {
    let body = |&mover: &_| {
        let rt = exact(2).mover(mover).build().unwrap();
        let words: &_ = Box::leak(Box::new(rt.zeroed::<AtomicU64>(4 * WORDS).unwrap()));
        let add = move || _ = words[fastrand::usize(..4) * WORDS].fetch_add(1, Relaxed);
        let (kernels, same) = (rt.stream(0).unwrap(), rt.clone());
        kernels.launch(Launch::new(), usize::MAX / 2, move |_| add());
        thread::spawn(move || {
            loop {
                add();
            }
        });
        thread::spawn(move || {
            loop {
                send(&same, words, if fastrand::bool() { DEVICE } else { Host });
            }
        });
        eventually("chunks are moving", || rt.counters().migrations > 20);
        process::exit(42);
    };
    each_apart(&movers(), body, |_, ended| {
        assert_eq!(ended.status.code(), Some(42), "{}", ended.output);
        assert!(!ended.output.contains("uvm:") && !ended.output.contains("panicked"));
    });
}

#[test]
fn no_thread_of_an_idle_runtime_ever_runs() {
    isolated(|| {
        let rt = exact(1).build().unwrap();
        let (words, stream) = (numbered(&rt, 2), rt.stream(0).unwrap());
        stream
            .scope(|s| s.launch(2, |group, ()| assert!(words[group.index() * WORDS + 1] > 0)))
            .unwrap();
        assert!(is_numbered(&words));

        let switches = || {
            let ours = threads("status").into_iter().filter(|status| status.contains("\tuvm-"));
            let count = |status: String| {
                field(&status, "voluntary_ctxt_switches:")
                    + field(&status, "nonvoluntary_ctxt_switches:")
            };
            ours.map(count).collect::<Vec<_>>()
        };
        settle();
        let before = switches();
        thread::sleep(Duration::from_secs(2));
        assert!(before.len() >= 5, "its threads were not found");
        assert_eq!(switches(), before);
    });
}
