//! Faults, migrations, frees and signals, all at once.

use std::collections::HashSet;
use std::io::{self, Write};
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Barrier};
use std::{ptr, thread};

use nix::sys::signal::{SigHandler, Signal, signal};
use uvm_runtime::Location::Host;
use uvm_runtime::{CHUNK_SIZE, Launch, Managed, Mover, Region, Runtime, Termination, ThreadDevice};
use uvm_tests::{Child, DEVICE, WORDS, exact, is_numbered, layout, movers, numbered};

use crate::intercept::Gate;
use crate::support::{amid, isolated, send, with_each_mover};
use crate::usage::{Usage, eventually, settle, threads};

/// The managed counter that the signal handler adds to, and how often it has.
static COUNTER: AtomicUsize = AtomicUsize::new(0);
static SIGNALS: AtomicU64 = AtomicU64::new(0);

/// Makes `SIGUSR1` add to `counter`, which outlives the threads that get the signal.
fn count_signals_in(counter: &AtomicU64) {
    extern "C" fn handle(_: libc::c_int) {
        // SAFETY: it was set to a counter that outlives this thread.
        let counter = unsafe { &*ptr::with_exposed_provenance::<AtomicU64>(COUNTER.load(Relaxed)) };
        counter.fetch_add(1, Relaxed);
        SIGNALS.fetch_add(1, Relaxed);
    }
    COUNTER.store(ptr::from_ref(counter).expose_provenance(), Relaxed);
    SIGNALS.store(0, Relaxed);
    // SAFETY: the handler only uses atomics.
    unsafe { signal(Signal::SIGUSR1, SigHandler::Handler(handle)) }.unwrap();
}

fn interrupt(thread: &thread::JoinHandle<()>) {
    // SAFETY: the thread has not been joined, so its id is valid.
    unsafe { libc::pthread_kill(thread.as_pthread_t(), libc::SIGUSR1) };
}

#[test]
fn sixty_four_threads_fault_one_chunk_while_signals_arrive() {
    const THREADS: usize = 64;
    const ROUNDS: u64 = 40;
    with_each_mover(|mover| {
        let rt = exact(1).mover(mover).build().unwrap();
        let words = Arc::new(rt.zeroed::<AtomicU64>(WORDS).unwrap());
        count_signals_in(&words[1]);
        let turn = Arc::new(Barrier::new(THREADS + 1));
        let fault = |index: usize| {
            let (words, turn) = (Arc::clone(&words), Arc::clone(&turn));
            thread::spawn(move || {
                for _ in 0..ROUNDS {
                    turn.wait();
                    words[index * WORDS / THREADS].fetch_add(1, Relaxed);
                    turn.wait();
                }
            })
        };
        let faulters: Vec<_> = (0..THREADS).map(fault).collect();
        for _ in 0..ROUNDS {
            send(&rt, &*words, DEVICE);
            turn.wait();
            faulters.iter().chain(&faulters).for_each(interrupt);
            turn.wait();
        }
        faulters.into_iter().for_each(|faulter| faulter.join().unwrap());

        assert!(words.iter().step_by(WORDS / THREADS).all(|sum| sum.load(Relaxed) == ROUNDS));
        assert_eq!(words[1].load(Relaxed), SIGNALS.load(Relaxed));
        assert!(SIGNALS.load(Relaxed) >= THREADS as u64 && rt.counters().migrations >= ROUNDS);
    });
}

/// One word of each page.
fn sample(words: &[AtomicU64]) -> impl Iterator<Item = &AtomicU64> {
    words.iter().step_by(512)
}

fn all_are(words: &[AtomicU64], value: u64) -> bool {
    sample(words).all(|word| word.load(Relaxed) == value)
}

/// A buffer's whole life, with a migration racing against its discard and against its end.
fn live_and_die(rt: &Runtime, mark: u64) -> usize {
    let stream = rt.stream(0).unwrap();
    let mut words = rt.zeroed::<AtomicU64>(3 * WORDS).unwrap();
    assert!(all_are(&words, 0), "a new buffer shows old data");
    sample(&words).for_each(|word| word.store(mark, Relaxed));
    stream.prefetch(&words, DEVICE).unwrap();
    words.discard(WORDS..2 * WORDS).unwrap();
    let chunks = words.chunks(WORDS).zip([mark, 0, mark]);
    chunks.for_each(|(chunk, value)| assert!(all_are(chunk, value)));
    stream.prefetch(&words, DEVICE).unwrap();
    words.as_ptr().addr()
}

#[test]
fn addresses_are_freed_discarded_and_reused_during_a_fault_storm() {
    isolated(|| {
        // Runtimes with different movers take turns at the same addresses.
        let build = |mover| Runtime::builder().thread_device(4 * CHUNK_SIZE).mover(mover).build();
        let runtimes: Vec<Runtime> =
            movers().into_iter().map(|mover| build(mover).unwrap()).collect();
        let counters: Vec<Managed<AtomicU64>> =
            runtimes.iter().map(|rt| rt.zeroed(6 * WORDS).unwrap()).collect();
        let added = AtomicU64::new(0);
        let storm = || {
            let which = fastrand::usize(..runtimes.len());
            let add = |chunk: usize| {
                counters[which][chunk * WORDS].fetch_add(1, Relaxed);
                added.fetch_add(1, Relaxed);
            };
            let stream = runtimes[which].stream(0).unwrap();
            stream.scope(|s| s.launch(6, |group, ()| add(group.index()))).unwrap();
            (0..6).for_each(add);
            live_and_die(&runtimes[which], fastrand::u64(1..));
        };
        let lives = (1..=60).zip(runtimes.iter().cycle()).map(|(mark, rt)| live_and_die(rt, mark));
        let addresses: HashSet<usize> = amid(3, storm, || lives.collect());

        assert!(addresses.len() < 30, "addresses were not reused");
        let sums = counters.iter().flat_map(|words| words.iter().step_by(WORDS));
        assert_eq!(sums.map(|sum| sum.load(Relaxed)).sum::<u64>(), added.into_inner());
    });
}

#[test]
fn threads_that_fault_on_a_chunk_as_it_is_discarded_see_its_data_or_zeros() {
    with_each_mover(|mover| {
        let rt = exact(1).mover(mover).build().unwrap();
        let (words, other) = (rt.zeroed::<AtomicU64>(WORDS).unwrap(), numbered(&rt, 1));
        let stream = rt.stream(0).unwrap();
        let read = || assert!(sample(&words).all(|word| word.load(Relaxed) <= 1));
        amid(3, read, || {
            for _ in 0..60 {
                sample(&words).for_each(|word| word.store(1, Relaxed));
                // The frames that it gets next have held other numbers.
                stream.prefetch(&other, DEVICE).unwrap();
                stream.prefetch(&words, DEVICE).unwrap();
                // SAFETY: the words are atomics, and all zeros is one.
                unsafe { stream.discard(&words) }.unwrap().wait().unwrap();
                assert!(all_are(&words, 0));
            }
        });
        assert!(is_numbered(&other));
    });
}

/// Calls `test` with each mover's runtime, whose pool holds two chunks, and a gate.
fn with_gate(test: impl Fn(Runtime, &Gate)) {
    isolated(|| {
        let gate = Gate::install();
        let build = |mover: Mover| exact(2).warm_reserve(0).mover(mover).build().unwrap();
        movers().into_iter().for_each(|mover| test(build(mover), &gate));
    });
}

#[test]
fn a_buffer_is_freed_halfway_through_its_prefetch() {
    with_gate(|rt, gate| {
        let (doomed, stream) = (numbered(&rt, 2), rt.stream(0).unwrap());
        let (address, region) = (doomed.as_ptr(), Region::from(&doomed));
        let prefetch = || stream.prefetch(region, DEVICE).unwrap();
        let other = gate.halfway(prefetch, |_| {
            drop(doomed);
            rt.zeroed::<u64>(2 * WORDS).unwrap()
        });
        stream.synchronize().unwrap();
        let heir = rt.zeroed::<u64>(2 * WORDS).unwrap();
        assert_eq!((heir.as_ptr(), layout(&rt, &heir).as_str()), (address, ".."));
        send(&rt, &heir, DEVICE);
        assert!(heir.iter().chain(&*other).all(|&word| word == 0));
    });
}

#[test]
fn a_buffer_is_freed_and_its_address_reused_halfway_through_its_eviction() {
    with_gate(|rt, gate| {
        let (victim, incoming) = (numbered(&rt, 2), numbered(&rt, 2));
        let (address, stream) = (victim.as_ptr(), rt.stream(0).unwrap());
        send(&rt, &victim, DEVICE);
        let replace = || {
            drop(victim);
            numbered(&rt, 2)
        };
        let heir = thread::scope(|threads| {
            let evict = || stream.prefetch(&incoming, DEVICE).unwrap();
            gate.halfway(evict, |_| (threads.spawn(replace), settle()).0).join().unwrap()
        });
        stream.synchronize().unwrap();
        assert_eq!((heir.as_ptr(), layout(&rt, &incoming).as_str()), (address, "00"));
        assert!(is_numbered(&heir) && is_numbered(&incoming));
    });
}

#[test]
fn a_chunk_is_discarded_halfway_through_its_prefetch() {
    with_gate(|rt, gate| {
        let (mut words, stream) = (numbered(&rt, 2), rt.stream(0).unwrap());
        let region = Region::from(&words);
        thread::scope(|threads| {
            let prefetch = || stream.prefetch(region, DEVICE).unwrap();
            let discard = || words.discard(WORDS..).unwrap();
            gate.halfway(prefetch, |_| _ = (threads.spawn(discard), settle()));
        });
        stream.synchronize().unwrap();
        assert_eq!(layout(&rt, &words), "0.");
        assert!(is_numbered(&words[..WORDS]) && words[WORDS..].iter().all(|&word| word == 0));
    });
}

#[test]
fn runtimes_come_and_go_with_work_in_flight() {
    isolated(|| {
        let movers = movers();
        let (before, running) = (Usage::now(), threads("comm").len());
        let groups = Arc::new(AtomicUsize::new(0));
        let cycle = |round: usize| {
            let rt = exact(1).mover(movers[round % movers.len()]).build().unwrap();
            let (stream, words) =
                (rt.stream(0).unwrap(), rt.zeroed::<AtomicU64>(2 * WORDS).unwrap());
            words[0].store(round as u64, Relaxed);
            stream.prefetch(&words, DEVICE).unwrap();
            let groups = Arc::clone(&groups);
            // The kernel owns the buffer, so the runtime's last owner is the stream's own thread.
            stream.launch(Launch::new(), 2, move |group| {
                let expected = [round as u64, 0][group.index()];
                let right = words[group.index() * WORDS].load(Relaxed) == expected;
                groups.fetch_add(usize::from(right), Relaxed);
            });
        };
        thread::scope(|threads| {
            (0..3).for_each(|_| _ = threads.spawn(|| (0..30).for_each(cycle)));
        });
        assert_eq!(groups.load(Relaxed), 3 * 30 * 2);
        eventually("their threads have ended", || threads("comm").len() <= running);
        eventually("their pools are gone", || Usage::now().mappings == before.mappings);
        assert_eq!((Usage::now().frames, Usage::now().descriptors), (0, before.descriptors));
    });
}

/// Copies eight bytes, in one instruction where the processor has one.
///
/// # Safety
///
/// As [`ptr::copy_nonoverlapping`].
unsafe fn copy_word(from: *const u8, to: *mut u8) {
    // SAFETY: passed on to the caller.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("movsq", inout("rsi") from => _, inout("rdi") to => _);
        #[cfg(not(target_arch = "x86_64"))]
        to.cast::<u64>().write_unaligned(from.cast::<u64>().read_unaligned());
    }
}

#[test]
fn touches_that_need_four_chunks_at_once_finish_on_a_pool_of_one() {
    const WORKERS: usize = 3;
    with_each_mover(|mover| {
        for (guard, length) in [(true, 8), (false, 8), (false, CHUNK_SIZE)] {
            let device = ThreadDevice::new(CHUNK_SIZE).workers(WORKERS);
            let rt = Runtime::builder().device(device).mover(mover).thrash_guard(guard);
            let rt = rt.build().unwrap();
            let mut bytes = rt.alloc_with(WORKERS * 4 * CHUNK_SIZE, |i| (i % 251) as u8).unwrap();
            let (from, to) = (CHUNK_SIZE - 3, 3 * CHUNK_SIZE - 5);
            let copy = |tile: &mut [u8]| match length {
                // SAFETY: both words are in the tile, and they are apart.
                8 => unsafe { copy_word(tile.as_ptr().add(from), tile.as_mut_ptr().add(to)) },
                _ => tile.copy_within(from..from + length, to),
            };
            let (region, stream) = (Region::from(&bytes), rt.stream(0).unwrap());
            let pull = || {
                let chunk = region.address() + fastrand::usize(..WORKERS * 4) * CHUNK_SIZE;
                let place = if fastrand::bool() { DEVICE } else { Host };
                send(&rt, Region::new(ptr::without_provenance::<u8>(chunk), 1), place);
            };
            let launched = amid(1, pull, || {
                stream.scope(|s| {
                    s.launch(s.lend(&mut bytes).tiles(4 * CHUNK_SIZE), |_, tile| copy(tile));
                })
            });
            launched.unwrap();
            for tile in bytes.chunks(4 * CHUNK_SIZE) {
                assert!(tile[to..][..length] == tile[from..][..length]);
            }
            assert_eq!(rt.counters().peak_device_bytes, CHUNK_SIZE as u64);
        }
    });
}

#[test]
fn a_thread_faults_while_it_holds_the_locks_that_a_subscriber_needs() {
    let ended = Child::new().unprivileged().env("UVM_READ_AHEAD", "0").run(|| {
        tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).init();
        let rt = exact(1).build().unwrap();
        let (words, stream) = (numbered(&rt, 2), rt.stream(0).unwrap());
        let (mut out, _err) = (io::stdout().lock(), io::stderr().lock());
        for _ in 0..100 {
            stream.prefetch(&words[WORDS..], DEVICE).unwrap().wait().unwrap();
            writeln!(out, "read {}", words[WORDS + 1]).unwrap();
            stream.scope(|s| s.launch(1, |_, ()| assert_eq!(words[1], 1))).unwrap();
        }
        // A stream that is dropped after a failure logs it.
        stream.launch(Launch::new(), 1, |group| group.terminate(Termination::Failure));
        drop(stream);
    });
    assert!(ended.status.success(), "{}", ended.output);
    assert!(ended.output.contains("UVM_READ_AHEAD"), "the subscriber was off: {}", ended.output);
    assert_eq!(ended.output.matches(&format!("read {}", WORDS + 1)).count(), 100);
}
