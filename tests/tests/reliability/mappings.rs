//! Data needs few of the process's mappings, and still migrates when they run short.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::{fs, thread};

use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::sys::mman::{ProtFlags, mprotect, munmap};
use nix::unistd::Pid;
use uvm_runtime::Location::Host;
use uvm_runtime::{Advice, CHUNK_SIZE, ErrorKind, Launch, Mover, Runtime};
use uvm_tests::{Child, DEVICE, Ended, WORDS, exact, is_numbered, layout, numbered, uses_signals};

use crate::support::{
    PAGE, amid, assert_error, each_apart, isolated, map, send, with_each_mover, with_userfaultfd,
};
use crate::usage::{Usage, settle};

/// While it lives, the process has all but a few of the mappings that it may have.
pub(crate) struct Shortage {
    filler: NonNull<c_void>,
    bytes: usize,
}

impl Shortage {
    /// Leaves about `spare` mappings.
    pub(crate) fn leaving(spare: usize) -> Self {
        let limit = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
        let bytes = 2 * limit.trim().parse::<usize>().unwrap() * PAGE;
        let filler = map(0, bytes, ProtFlags::PROT_NONE);
        // SAFETY: the pages are the filler's, which nothing uses.
        let protect =
            |offset, length, access| unsafe { mprotect(filler.byte_add(offset), length, access) };
        let split = |offset| protect(offset, PAGE, ProtFlags::PROT_READ);
        assert_eq!((0..bytes).step_by(2 * PAGE).try_for_each(split), Err(Errno::ENOMEM));
        protect(0, spare * PAGE, ProtFlags::PROT_NONE).unwrap();
        Self { filler, bytes }
    }
}

impl Drop for Shortage {
    fn drop(&mut self) {
        // SAFETY: nothing uses the filler.
        unsafe { munmap(self.filler, self.bytes) }.unwrap();
    }
}

/// Calls `body` during a [`Shortage`].
pub(crate) fn with_spare_mappings<R>(spare: usize, body: impl FnOnce() -> R) -> R {
    let _shortage = Shortage::leaving(spare);
    body()
}

/// Calls `body` in a new process for each number of mappings that a thread could get halfway with.
pub(crate) fn with_each_few(body: impl Fn(usize)) {
    let case = |&spare: &usize| {
        // Each thread then needs a heap of its own, as it does on a machine with many cores.
        // SAFETY: the call only changes a setting.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1000) };
        body(spare);
    };
    each_apart(&[0, 2, 4, 6, 8, 10, 20], case, |_, Ended { status, output }| {
        assert!(status.success(), "{status}:\n{output}");
    });
}

#[test]
fn sequential_data_costs_few_mappings() {
    const CHUNKS: usize = 256;
    isolated(|| {
        let rt = exact(CHUNKS).mover(Mover::Mremap).build().unwrap();
        let (mut words, before) = (rt.zeroed::<u64>(CHUNKS * WORDS).unwrap(), Usage::now());
        for round in 0..2 {
            for word in words.iter_mut().step_by(WORDS) {
                assert_eq!(std::mem::replace(word, round + 1), round);
            }
            let mapped = Usage::now().mappings - before.mappings;
            send(&rt, &words, DEVICE);
            let parked = Usage::now().mappings - before.mappings;
            assert!(mapped.max(parked) < CHUNKS / 4, "{mapped} mapped, {parked} parked");
        }
    });
}

#[test]
fn scattered_touches_leave_the_last_mappings_to_the_program() {
    const CHUNKS: usize = 64;
    with_userfaultfd(|| {
        with_spare_mappings(1000, || {
            let rt = exact(1).mover(Mover::Mremap).build().unwrap();
            let (mut words, before) = (rt.zeroed::<u64>(2 * CHUNKS * WORDS).unwrap(), Usage::now());
            words.iter_mut().step_by(2 * WORDS).for_each(|word| *word = 1);
            let added = Usage::now().mappings - before.mappings;
            assert!(added < CHUNKS / 8, "{added} mappings were added");
            assert!(words.iter().step_by(2 * WORDS).all(|&word| word == 1));
        });
    });
}

/// Migrates three chunks, one of them read-mostly, while two threads write to them. The migrations
/// happen inside `constrained`.
fn race_writers(rt: &Runtime, constrained: impl FnOnce(&dyn Fn())) {
    let (words, added) = (rt.zeroed::<AtomicU64>(3 * WORDS).unwrap(), AtomicU64::new(0));
    rt.advise(&words[..WORDS], Advice::ReadMostly).unwrap();
    let stream = rt.stream(0).unwrap();
    let (started, writing) = (AtomicU64::new(0), AtomicBool::new(false));
    let add = || {
        thread_local!(static STARTED: Cell<bool> = const { Cell::new(false) });
        started.fetch_add(u64::from(!STARTED.replace(true)), Relaxed);
        if writing.load(Relaxed) {
            let word = &words[fastrand::usize(..3 * CHUNK_SIZE / PAGE) * PAGE / 8];
            std::hint::black_box(word.load(Relaxed));
            word.fetch_add(1, Relaxed);
            added.fetch_add(1, Relaxed);
        }
    };
    amid(2, add, || {
        // A thread needs mappings to start.
        while started.load(Relaxed) < 2 {
            thread::yield_now();
        }
        constrained(&|| {
            writing.store(true, Relaxed);
            while rt.counters().migrations < 300 {
                stream.prefetch(&words, DEVICE).unwrap().wait().unwrap();
                stream.prefetch(&words[..WORDS], Host).unwrap().wait().unwrap();
            }
        });
    });
    assert_eq!(words.iter().map(|word| word.load(Relaxed)).sum::<u64>(), added.into_inner());
}

#[test]
fn no_write_is_lost_when_the_program_has_used_every_mapping() {
    with_each_mover(|mover| {
        let rt = exact(3).mover(mover).thrash_guard(false).build().unwrap();
        race_writers(&rt, |migrate| with_spare_mappings(0, migrate));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn no_write_to_a_pinned_frame_is_lost_when_mappings_are_short() {
    Child::new().check(|| {
        // The driver reads the list of mappings when it starts, which takes minutes for millions.
        let rt = Runtime::builder().cuda_device(4 * CHUNK_SIZE).build().unwrap();
        race_writers(&rt, |migrate| with_spare_mappings(4000, migrate));
    });
}

#[test]
fn what_needs_a_mapping_at_the_limit_gives_an_error_and_loses_nothing() {
    with_each_mover(|mover| {
        let rt = exact(4).mover(mover).build().unwrap();
        let [first, doomed, last] = [2, 1, 1].map(|chunks| numbered(&rt, chunks));
        let stream = rt.stream(0).unwrap();
        settle();
        let (allocation, prefetch) = with_spare_mappings(0, || {
            let allocation = rt.host_buffer::<u8>(1).map(drop);
            let prefetch = stream.prefetch(&first, DEVICE).and_then(|_| stream.synchronize());
            drop(doomed);
            assert!(is_numbered(&first) && is_numbered(&last));
            (allocation, prefetch)
        });
        // `mremap` needs a mapping to park a frame that it has mapped. Signals spend their reserve.
        assert_eq!(prefetch.is_err(), mover == Mover::Mremap && !uses_signals());
        for error in prefetch.err().into_iter().chain([allocation.unwrap_err()]) {
            assert_error(&error, ErrorKind::OutOfResources, "vm.max_map_count");
        }

        send(&rt, &first, DEVICE);
        assert!(layout(&rt, &first) == "00" && is_numbered(&first) && is_numbered(&last));
        assert!(rt.zeroed::<u64>(WORDS).unwrap().iter().all(|&word| word == 0));
    });
}

#[test]
fn streams_are_made_or_refused_as_the_mappings_run_out() {
    with_each_few(|spare| {
        let rt = exact(1).build().unwrap();
        let mut streams = Vec::new();
        let refusal = with_spare_mappings(spare, || {
            loop {
                match rt.stream(0) {
                    Ok(stream) => streams.push(stream),
                    Err(error) => break error,
                }
            }
        });
        assert_error(&refusal, ErrorKind::OutOfResources, "vm.max_map_count");
        streams.iter().for_each(|stream| stream.launch(Launch::new(), 1, |_| ()).wait().unwrap());
    });
}

#[test]
fn a_stream_needs_no_more_mappings_once_it_is_made() {
    isolated(|| {
        // New threads now run only when this one sleeps, or has had its turn.
        let mut one_core = CpuSet::new();
        one_core.set(sched_getcpu().unwrap()).unwrap();
        sched_setaffinity(Pid::from_raw(0), &one_core).unwrap();
        // SAFETY: the call only reads the parameters.
        let code = unsafe {
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &libc::sched_param { sched_priority: 0 })
        };
        assert_eq!(code, 0);

        let (rt, _shortage) = (exact(1).build().unwrap(), Shortage::leaving(100));
        let stream = rt.stream(0).unwrap();
        with_spare_mappings(0, || stream.launch(Launch::new(), 1, |_| ()).wait()).unwrap();
    });
}
