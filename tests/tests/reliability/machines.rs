//! Machines that forbid or lack something give an error with its remedy, and lose nothing.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fs, ptr};

use nix::errno::Errno;
use nix::sys::mman::ProtFlags;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use uvm_runtime::Location::Host;
use uvm_runtime::internal::{self, Faults};
use uvm_runtime::{Advice, Builder, CHUNK_SIZE, DEFAULT_BASE, ErrorKind, GIB, MIB, Mover, TIB};
use uvm_tests::{Child, DEVICE, WORDS, exact, is_numbered, layout, numbered};

use crate::intercept::Call;
use crate::support::{PAGE, amid, assert_error, each_apart, isolated, map, send, with_each_mover};
use crate::usage::{Usage, field};

fn assert_works(builder: Builder) {
    let rt = builder.build().unwrap();
    let words = numbered(&rt, 1);
    send(&rt, &words, DEVICE);
    assert!(is_numbered(&words) && rt.counters().migrations == 2);
}

#[test]
fn where_userfaultfd_is_blocked_signals_serve_the_faults_unless_it_was_asked_for() {
    let body = |&(errno, wanted): &(Errno, &str)| {
        // SAFETY: the process has no other thread that reads the environment.
        unsafe { env::set_var("UVM_FAULTS", wanted) };
        Call::USERFAULTFD.intercept(move |_| Err(errno));
        match exact(1).build() {
            Ok(rt) => assert!(wanted.is_empty() && internal::faults(&rt) == Faults::Signal),
            Err(error) => {
                return assert_error(&error, ErrorKind::Unavailable, "docs/containers.md");
            }
        }
        assert_works(exact(1));
        assert_error(
            &exact(1).mover(Mover::Move).build().unwrap_err(),
            ErrorKind::Unavailable,
            "signals",
        );
    };
    let cases = [(Errno::EPERM, ""), (Errno::ENOSYS, ""), (Errno::EPERM, "userfaultfd")];
    each_apart(&cases, body, |_, ended| assert!(ended.status.success(), "{}", ended.output));
}

#[test]
fn a_kernel_without_exact_addresses_still_uses_userfaultfd() {
    Child::new().unprivileged().env("UVM_FAULTS", "").check(|| {
        static REFUSED: AtomicU64 = AtomicU64::new(0);
        Call::HANDSHAKE.intercept(|[_, _, request, ..]| {
            // SAFETY: the caller waits, and its request is the version and then the features.
            let features =
                unsafe { ptr::with_exposed_provenance::<u64>(request as usize).add(1).read() };
            REFUSED.fetch_add(features >> 11 & 1, Relaxed);
            if features >> 11 & 1 == 0 { Ok(()) } else { Err(Errno::EINVAL) }
        });
        assert_works(exact(1));
        assert_eq!(internal::faults(&exact(1).build().unwrap()), Faults::Userfaultfd);
        assert_eq!(REFUSED.load(Relaxed), 1);
    });
}

#[test]
fn the_address_is_taken() {
    isolated(|| {
        let theirs = map(DEFAULT_BASE + TIB, PAGE, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
        assert_eq!(theirs.addr().get(), DEFAULT_BASE + TIB);
        // SAFETY: the page was just mapped, and is never unmapped.
        let theirs = unsafe { theirs.cast::<AtomicU64>().as_ref() };
        theirs.store(7, Relaxed);
        assert_error(&exact(1).build().unwrap_err(), ErrorKind::Unavailable, "UVM_BASE");
        assert_works(exact(1).addresses(DEFAULT_BASE + 2 * TIB, TIB));
        assert_eq!(theirs.load(Relaxed), 7);
    });
}

/// Leaves the process `room` more bytes of addresses, as `ulimit -v` would, or else all it can have.
fn limit_addresses(room: Option<usize>) {
    let used = field(&fs::read_to_string("/proc/self/status").unwrap(), "VmSize:") << 10;
    let (_, most) = getrlimit(Resource::RLIMIT_AS).unwrap();
    setrlimit(Resource::RLIMIT_AS, room.map_or(most, |room| (used + room) as u64), most).unwrap();
}

#[test]
fn pools_make_do_with_the_addresses_that_are_left() {
    isolated(|| {
        let rt = exact(2).addresses(DEFAULT_BASE, GIB).build().unwrap();
        let stream = rt.stream(0).unwrap();
        limit_addresses(Some(GIB));
        let words = numbered(&rt, 2);
        stream.prefetch(&words, DEVICE).unwrap().wait().unwrap();
        assert!(is_numbered(&words) && rt.counters().migrations == 4);
    });
}

#[test]
fn addresses_beyond_the_processs_are_refused() {
    isolated(|| {
        let error = exact(1).addresses(DEFAULT_BASE, 300 * TIB).build().unwrap_err();
        assert_error(&error, ErrorKind::InvalidValue, "UVM_SPAN");
    });
}

#[test]
fn addresses_are_limited_from_the_start() {
    isolated(|| {
        limit_addresses(Some(64 * GIB));
        let error = exact(1).build().unwrap_err();
        assert_error(&error, ErrorKind::OutOfResources, "ulimit -v");
        assert_error(&error, ErrorKind::OutOfResources, "UVM_SPAN");
        assert_works(exact(1).addresses(DEFAULT_BASE, 16 * GIB));
    });
}

#[test]
fn addresses_run_out_when_a_pool_has_to_grow() {
    let run_out = |mover| {
        let rt = exact(2).mover(mover).build().unwrap();
        let (words, stream) = (numbered(&rt, 2), rt.stream(0).unwrap());
        stream.synchronize().unwrap();
        limit_addresses(Some(MIB));
        stream.prefetch(&words, DEVICE).unwrap();
        assert_error(&stream.synchronize().unwrap_err(), ErrorKind::OutOfResources, "ulimit -v");
        assert!(is_numbered(&words));
        limit_addresses(None);
        send(&rt, &words, DEVICE);
        assert!(layout(&rt, &words) == "00" && is_numbered(&words));
    };
    // A thread that is starting briefly maps twice what its own heap needs, and the limit would
    // count that as used.
    let child = Child::new().unprivileged().env("MALLOC_ARENA_MAX", "1");
    child.check(|| uvm_tests::movers().into_iter().for_each(run_out));
}

#[test]
fn without_huge_pages_no_write_is_lost() {
    with_each_mover(|mover| {
        nix::sys::prctl::set_thp_disable(true).unwrap();
        let rt = exact(2).mover(mover).thrash_guard(false).build().unwrap();
        let (words, added) = (rt.zeroed::<AtomicU64>(3 * WORDS).unwrap(), AtomicU64::new(0));
        rt.advise(&words[..WORDS], Advice::ReadMostly).unwrap();
        let add = || {
            words[fastrand::usize(..3 * CHUNK_SIZE / PAGE) * PAGE / 8].fetch_add(1, Relaxed);
            added.fetch_add(1, Relaxed);
        };
        let stream = rt.stream(0).unwrap();
        amid(2, add, || {
            while rt.counters().migrations < 400 {
                stream.scope(|s| s.launch(64, |_, ()| add())).unwrap();
                send(&rt, &words, if fastrand::bool() { DEVICE } else { Host });
            }
        });
        assert_eq!(words.iter().map(|word| word.load(Relaxed)).sum::<u64>(), added.into_inner());
        let usage = Usage::now();
        assert!(usage.frames > 0 && usage.small_frames == usage.frames, "{usage:?}");
    });
}
