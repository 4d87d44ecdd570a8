//! A program that locks, advises, protects and replaces managed memory.

use std::ffi::c_void;

use uvm_runtime::Location::Host;
use uvm_runtime::{CHUNK_SIZE, ErrorKind, Managed, Runtime};
use uvm_tests::{Child, DEVICE, WORDS, exact, is_numbered, layout, movers, numbered};

use crate::support::{PAGE, assert_error, send, with_each_mover};

type Call = unsafe fn(*mut c_void, usize) -> libc::c_int;

/// The first page, a chunk and a half, and both chunks.
const LENGTHS: [usize; 3] = [PAGE, 3 * CHUNK_SIZE / 2, 2 * CHUNK_SIZE];

fn start(words: &Managed<u64>) -> *mut c_void {
    words.as_ptr().cast_mut().cast()
}

/// Fails unless new memory, which gets the frames that have been freed, can go both ways.
fn assert_frames_are_sound(rt: &Runtime) {
    let mut fresh = rt.zeroed::<u64>(2 * WORDS).unwrap();
    assert!(fresh.iter().all(|&word| word == 0));
    fresh.iter_mut().zip(0..).for_each(|(word, index)| *word = index);
    send(rt, &fresh, DEVICE);
    assert!(layout(rt, &fresh) == "00" && is_numbered(&fresh));
}

#[test]
fn locks_advice_and_protection_harm_neither_migration_nor_a_free() {
    // SAFETY: each is given a live range, and leaves it readable.
    let calls: [Call; 7] = unsafe {
        [
            |start, bytes| libc::mlock(start, bytes.min(CHUNK_SIZE)),
            |start, bytes| libc::madvise(start, bytes, libc::MADV_SEQUENTIAL),
            |start, bytes| libc::madvise(start, bytes, libc::MADV_NOHUGEPAGE),
            |start, bytes| libc::madvise(start, bytes, libc::MADV_DODUMP),
            |start, bytes| libc::madvise(start, bytes, libc::MADV_DOFORK),
            |start, bytes| libc::madvise(start, bytes, libc::MADV_WIPEONFORK),
            |start, bytes| libc::mprotect(start, bytes, libc::PROT_READ),
        ]
    };
    with_each_mover(|mover| {
        let rt = exact(2).mover(mover).build().unwrap();
        for (index, call) in calls.into_iter().enumerate() {
            for (bytes, moves) in
                LENGTHS.into_iter().flat_map(|bytes| [(bytes, false), (bytes, true)])
            {
                println!("call {index} on {bytes} bytes");
                let words = numbered(&rt, 2);
                // SAFETY: as above.
                assert_eq!(unsafe { call(start(&words), bytes) }, 0);
                if moves {
                    send(&rt, &words, DEVICE);
                    assert_eq!(layout(&rt, &words), "00");
                    if (1..6).contains(&index) {
                        // SAFETY: as above.
                        assert_eq!(unsafe { call(start(&words), bytes) }, 0);
                    }
                    assert!(is_numbered(&words));
                }
                drop(words);
                assert_frames_are_sound(&rt);
            }
        }
    });
}

#[test]
fn pages_that_the_program_has_replaced_are_never_lost_and_can_be_freed() {
    // SAFETY: each is given a live range, of which the test reads only what it has written since.
    let calls: [Call; 3] = unsafe {
        [
            |start, bytes| {
                let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
                let mapped =
                    libc::mmap(start, bytes, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
                mapped.write_bytes(7, bytes);
                0
            },
            |start, bytes| libc::munmap(start, bytes),
            |start, bytes| libc::madvise(start, bytes, libc::MADV_DONTNEED),
        ]
    };
    with_each_mover(|mover| {
        let rt = exact(2).mover(mover).build().unwrap();
        let stream = rt.stream(0).unwrap();
        for (index, call) in calls.into_iter().enumerate() {
            for (bytes, place) in
                LENGTHS.into_iter().flat_map(|bytes| [(bytes, Host), (bytes, DEVICE)])
            {
                println!("call {index} on {bytes} bytes at {place}");
                let words = numbered(&rt, 2);
                send(&rt, &words, place);
                // SAFETY: as above.
                assert_eq!(unsafe { call(start(&words), bytes) }, 0);
                stream.prefetch(&words, if place == Host { DEVICE } else { Host }).unwrap();
                if let Err(error) = stream.synchronize() {
                    assert_error(&error, ErrorKind::InvalidOperation, "replaced or dropped");
                }
                if index == 0 {
                    assert!(words[..bytes / 8].iter().all(|&word| word == 0x0707_0707_0707_0707));
                }
                drop(words);
                assert_frames_are_sound(&rt);
            }
        }
    });
}

#[test]
fn locking_all_future_memory_fills_neither_the_space_nor_a_pool() {
    // Ordinary users may lock too little for a runtime's threads, and get an error that says so.
    Child::new().check(|| {
        for mover in movers() {
            let rt = exact(2).mover(mover).build().unwrap();
            // SAFETY: locking changes no contents.
            assert_eq!(unsafe { libc::mlockall(libc::MCL_FUTURE) }, 0);
            match rt.zeroed::<u8>(1 << 40) {
                Ok(huge) => assert_eq!(huge[5], 0),
                Err(error) => assert_error(&error, ErrorKind::OutOfResources, "ulimit -l"),
            }
            if nix::unistd::Uid::effective().is_root() {
                assert_frames_are_sound(&rt);
            }
            assert!(crate::usage::Usage::now().frames < 16 * CHUNK_SIZE);
            // SAFETY: as above.
            unsafe { libc::munlockall() };
        }
    });
}
