//! Movers that fail, and the operating system's own use of managed memory.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::{io, ptr, thread};

use bytemuck::{cast_slice, cast_slice_mut};
use io_uring::{IoUring, opcode, types};
use nix::errno::Errno;
use uvm_runtime::Location::Host;
use uvm_runtime::{Access, Advice, CHUNK_SIZE, ErrorKind, Managed, Mover, Region, Runtime};
use uvm_tests::{DEVICE, WORDS, exact, is_numbered, layout, movers, numbered, present_pages};

use crate::intercept::Call;
use crate::mappings::with_spare_mappings;
use crate::support::{PAGE, amid, assert_error, isolated, send, with_each_mover, with_userfaultfd};
use crate::usage::eventually;

/// `struct uffdio_move` or `struct uffdio_copy`.
#[repr(C)]
struct MoveRequest {
    to: u64,
    from: u64,
    length: u64,
    mode: u64,
    moved: i64,
}

/// Does the first `bytes` of an intercepted `UFFDIO_MOVE` or `UFFDIO_COPY`, and answers as the
/// kernel does when it stops there.
fn move_only(bytes: usize, [fd, number, request, ..]: [u64; 6]) -> Result<(), Errno> {
    // SAFETY: the caller is waiting in the call, with its request alive and unused.
    let request =
        unsafe { &mut *ptr::with_exposed_provenance_mut::<MoveRequest>(request as usize) };
    if bytes as u64 >= request.length {
        return Ok(());
    }
    let mut part = MoveRequest { length: bytes as u64, ..*request };
    // SAFETY: it is part of what the caller asked for.
    let outcome = Errno::result(unsafe { libc::ioctl(fd as _, number as _, &raw mut part) });
    request.moved = part.moved;
    outcome.and(Err(Errno::EAGAIN))
}

/// A trip through every kind of move: prefetch, eviction, kernel, duplicate, hold and discard.
fn exercise(rt: &Runtime, words: &Managed<u64>) -> Vec<uvm_runtime::Error> {
    let stream = rt.stream(0).unwrap();
    let prefetch =
        |region: &[u64], to| stream.prefetch(region, to).and_then(|_| stream.synchronize());
    let outcomes = [
        prefetch(&words[..2 * WORDS], DEVICE),
        prefetch(&words[WORDS..], DEVICE),
        prefetch(words, Host),
        rt.device(0).unwrap().lend(&[(Region::of(&words[WORDS..]), Access::Write)]).map(drop),
        rt.advise(words, Advice::ReadMostly),
        prefetch(words, Host),
        stream.scope(|s| {
            _ = s.launch((1, words), |_, (_, words)| assert_eq!(words[WORDS], WORDS as u64))
        }),
        rt.advise(words, Advice::UnsetReadMostly),
        rt.hold(words).map(drop),
    ];
    outcomes.into_iter().filter_map(Result::err).collect()
}

#[test]
fn every_short_count_and_interruption_of_a_move_is_resumed() {
    static CUT: AtomicUsize = AtomicUsize::new(0);
    if !movers().contains(&Mover::Move) {
        return println!("this kernel has no UFFDIO_MOVE, and mremap has no short counts");
    }
    isolated(|| {
        Call::MOVE.intercept(|call| match CUT.fetch_add(1, Relaxed) % 7 {
            // The first call is the runtime's probe.
            0 => Ok(()),
            1 => Err(Errno::EAGAIN),
            2 => Err(Errno::EINTR),
            3 => move_only(CHUNK_SIZE, call),
            4 => move_only(PAGE, call),
            _ => move_only(PAGE * fastrand::usize(1..2 * CHUNK_SIZE / PAGE), call),
        });
        let rt = exact(2).mover(Mover::Move).build().unwrap();
        let words = numbered(&rt, 3);
        while CUT.load(Relaxed) < 1000 {
            assert_eq!(exercise(&rt, &words), []);
            assert!(is_numbered(&words));
        }
    });
}

#[test]
fn every_error_of_a_mover_at_every_call_loses_nothing() {
    use Errno::{EBUSY, EEXIST, EFAULT, EINVAL, ENOENT, ENOMEM, EPERM};
    let test = |mover| {
        // The call that fails is the one that counts down to zero.
        let plan = Arc::new((AtomicI32::new(-1), AtomicI32::new(0)));
        let (countdown, errno) = (&plan.0, &plan.1);
        let shared = Arc::clone(&plan);
        Call::of(mover).intercept(move |call| match shared.0.fetch_sub(1, Relaxed) {
            0 => Err(Errno::from_raw(shared.1.load(Relaxed))),
            // The error then finds a frame half moved.
            1 if mover == Mover::Move && fastrand::bool() => move_only(CHUNK_SIZE / 2, call),
            _ => Ok(()),
        });
        let rt = exact(2).mover(mover).build().unwrap();
        let words = numbered(&rt, 3);
        // `ENOMEM` comes last, because chunks are mapped by copying for a while after it.
        for failure in [EBUSY, EEXIST, EFAULT, EINVAL, ENOENT, EPERM, ENOMEM] {
            errno.store(failure as i32, Relaxed);
            let mut reported = 0;
            for call in 0.. {
                countdown.store(call, Relaxed);
                reported += exercise(&rt, &words).len();
                let reached = countdown.swap(-1, Relaxed) < 0;
                assert!(is_numbered(&words), "{mover}: {failure} at call {call}");
                if !reached {
                    break;
                }
            }
            // These may come of the program's locks or advice, so the move is tried again.
            let is_retried = [EEXIST, EFAULT, EINVAL].contains(&failure);
            assert!(reported > 0 || is_retried, "{mover}: {failure} was never reported");
        }
        assert_eq!(exercise(&rt, &words), []);
        assert!(rt.counters().peak_device_bytes <= 2 * CHUNK_SIZE as u64);
    };
    // A thread can have only one filter that asks.
    isolated(|| {
        movers().into_iter().for_each(|mover| thread::spawn(move || test(mover)).join().unwrap());
    });
}

#[test]
fn a_chunk_that_is_mapped_by_copying_is_whole_or_empty() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let test = || {
        let rt = exact(1).mover(Mover::Mremap).build().unwrap();
        let words = numbered(&rt, 1);
        send(&rt, &words, DEVICE);
        Call::COPY.intercept(|call| match CALLS.fetch_add(1, Relaxed) {
            1 => Err(Errno::ENOMEM),
            _ => move_only(CHUNK_SIZE / 4, call),
        });
        let stream = rt.stream(0).unwrap();
        stream.prefetch(&words, Host).unwrap();
        assert_eq!(stream.synchronize().unwrap_err().kind(), ErrorKind::OutOfHostMemory);
        assert_eq!(present_pages(&words), 0);
        send(&rt, &words, Host);
        assert_eq!(present_pages(&words), CHUNK_SIZE / PAGE);
        assert!(is_numbered(&words));
    };
    with_userfaultfd(|| with_spare_mappings(1000, test));
}

#[test]
fn an_ordinary_user_reads_and_writes_held_memory_while_prefetches_pull_at_it() {
    with_each_mover(|mover| {
        // `/tmp` may be in memory, where direct I/O is refused.
        let file = tempfile::NamedTempFile::new_in("/var/tmp").unwrap();
        let rt = exact(4).mover(mover).build().unwrap();
        let source = numbered(&rt, 2);
        rt.advise(&source, Advice::ReadMostly).unwrap();
        for flags in [0, libc::O_DIRECT] {
            let file = File::options().read(true).write(true).custom_flags(flags).open(&file);
            let (mut file, mut copy) = (file.unwrap(), rt.zeroed::<u64>(2 * WORDS).unwrap());
            let regions = [Region::from(&source), Region::from(&copy)];
            let pull = || regions.into_iter().for_each(|region| send(&rt, region, DEVICE));
            pull();
            amid(1, pull, || {
                // One call each: a hold leaves no excuse for a short count.
                let written = file.write(cast_slice(&source.hold(..).unwrap()));
                assert_eq!(written.unwrap(), 2 * CHUNK_SIZE);
                let read = file.read_at(cast_slice_mut(&mut copy.hold_mut(..).unwrap()), 0);
                assert_eq!(read.unwrap(), 2 * CHUNK_SIZE);
            });
            assert!(is_numbered(&copy));
        }
    });
}

#[test]
fn without_a_hold_an_ordinary_users_system_call_fails_and_changes_nothing() {
    with_each_mover(|mover| {
        let rt = exact(1).mover(mover).user_mode_only(true).build();
        // Where ordinary users are allowed full mode, the process is already in it.
        let Ok(rt) = rt else { return println!("system calls can fault here") };
        let mut words = numbered(&rt, 1);
        send(&rt, &words, DEVICE);
        let ((_reader, mut writer), mut zeros) =
            (io::pipe().unwrap(), File::open("/dev/zero").unwrap());
        let errno = |outcome: io::Result<usize>| outcome.unwrap_err().raw_os_error();
        assert_eq!(errno(writer.write(cast_slice(&words[..8]))), Some(libc::EFAULT));
        assert_eq!(errno(zeros.read(cast_slice_mut(&mut words[..8]))), Some(libc::EFAULT));
        assert_eq!(layout(&rt, &words), "0");
        assert!(is_numbered(&words));
    });
}

/// A page of managed memory that io_uring has pinned.
struct Pinned(IoUring, *mut u8);

impl Pinned {
    /// # Safety
    ///
    /// `page` outlives the result, and nothing else uses it during [`Self::fill`].
    unsafe fn new(page: *mut u64) -> Self {
        let ring = IoUring::new(1).expect("io_uring is allowed");
        let buffer = libc::iovec { iov_base: page.cast(), iov_len: PAGE };
        // SAFETY: passed on to the caller.
        unsafe { ring.submitter().register_buffers(&[buffer]) }.unwrap();
        Self(ring, page.cast())
    }

    /// Has the kernel write `words` to the pinned page, and unpins it.
    fn fill(self, words: impl Iterator<Item = u64>) {
        let (Self(mut ring, page), (reader, mut writer)) = (self, io::pipe().unwrap());
        writer.write_all(cast_slice(&words.collect::<Vec<_>>())).unwrap();
        let read = opcode::ReadFixed::new(types::Fd(reader.as_raw_fd()), page, PAGE as u32, 0);
        // SAFETY: the page and the pipe outlive the read, which is waited for.
        unsafe { ring.submission().push(&read.build()) }.unwrap();
        ring.submit_and_wait(1).unwrap();
        assert_eq!(ring.completion().next().unwrap().result(), PAGE as i32);
        ring.submitter().unregister_buffers().unwrap();
    }
}

/// Pins a page in the middle of three chunks, tries to move them, and only then lets the I/O happen.
fn migrate_around_a_pin(mover: Mover, held: bool) {
    let rt = exact(3).mover(mover).build().unwrap();
    let (mut words, stream) = (numbered(&rt, 3), rt.stream(0).unwrap());
    let page = WORDS + WORDS / 2..WORDS + WORDS / 2 + PAGE / 8;
    words[page.clone()].fill(0);
    let hold = held.then(|| rt.hold(&words[page.clone()]).unwrap());
    // SAFETY: `words` outlives it, and is left alone while it is filled.
    let pinned = unsafe { Pinned::new(words.as_mut_ptr().add(page.start)) };

    send(&rt, &words, DEVICE);
    stream.scope(|s| s.launch(1, |_, ()| assert_eq!(words[WORDS], WORDS as u64))).unwrap();
    match rt.device(0).unwrap().lend(&[((&words).into(), Access::Write)]) {
        Ok(_) => assert!(held, "a loan should say that it could not have the chunk"),
        Err(error) if held => panic!("{error}"),
        Err(error) => assert_error(&error, ErrorKind::InvalidOperation, "pinned"),
    }
    assert_eq!(layout(&rt, &words), "0H0");

    pinned.fill(page.map(|index| index as u64));
    drop(hold);
    eventually("the kernel has let go of the page", || {
        send(&rt, &words, DEVICE);
        layout(&rt, &words) == "000"
    });
    assert!(is_numbered(&words));
}

#[test]
fn a_chunk_that_is_pinned_by_io_stays_until_the_io_is_over() {
    isolated(|| {
        // In small pages, the move stops halfway through the frame and has to be undone.
        for small_pages in [false, true] {
            nix::sys::prctl::set_thp_disable(small_pages).unwrap();
            for mover in movers() {
                migrate_around_a_pin(mover, true);
                // `mremap` cannot see a pin, which is why direct I/O needs a hold.
                if mover == Mover::Move {
                    migrate_around_a_pin(mover, false);
                }
            }
        }
    });
}
