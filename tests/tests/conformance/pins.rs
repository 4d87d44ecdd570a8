//! Registered host memory, which is a set of pages and not of addresses.

use std::sync::atomic::Ordering::SeqCst;

use cu::CUpointer_attribute as Attribute;

use crate::gpu::*;

const ALREADY_REGISTERED: Status = Status::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
const HOST: u32 = cu::CUmemorytype::CU_MEMORYTYPE_HOST as u32;
const DEVICE: u32 = cu::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32;

/// Moves the pages of `chunks` chunks, and leaves an empty mapping behind.
fn shift(from: u64, to: u64, chunks: u64) {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
    for offset in (0..chunks).map(|chunk| chunk * CHUNK) {
        let (from, to, bytes) = (pointer(from + offset), pointer(to + offset), CHUNK as usize);
        // SAFETY: both chunks are the test's own. The C library has two ways to make the call.
        let moved = unsafe {
            match offset {
                0 => libc::mremap(from, bytes, bytes, flags, to).addr(),
                _ => {
                    libc::syscall(libc::SYS_mremap, from, bytes, bytes, flags as usize, to) as usize
                }
            }
        };
        assert_eq!(moved, to.addr());
    }
}

/// Lets the GPU reach the frames at `home` through `address`, and parks them at `home` again.
fn register_in_place(home: u64, address: u64, chunks: u64) -> Status {
    shift(home, address, chunks);
    let status = register(address, chunks * CHUNK);
    shift(address, home, chunks);
    status
}

fn memory_type(address: u64) -> Result<u32, Status> {
    let (mut alone, mut listed) = (0u32, u32::MAX);
    let mut attribute = Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    let status = call!(cuPointerGetAttribute((&raw mut alone).cast(), attribute, address));
    check!(
        call!(cuPointerGetAttributes(1, &mut attribute, &mut (&raw mut listed).cast(), address)),
        OK
    );
    check!(listed, alone);
    if status == OK { Ok(alone) } else { Err(status) }
}

#[test]
#[ignore = "needs a GPU"]
fn registrations_cannot_overlap_and_end_only_whole() {
    on_gpu(|_| {
        let home = frames(3);
        check!(register(home, 2 * CHUNK), OK);
        check!(register(home, 2 * CHUNK), ALREADY_REGISTERED);
        check!(register(home + CHUNK, 2 * CHUNK), ALREADY_REGISTERED);
        check!(get!(cuMemHostGetDevicePointer_v2(pointer(home + 8), 0)), home + 8);
        check!(unregister(home + CHUNK), INVALID_VALUE);
        check!(unregister(home), OK);
        check!(unregister(home), Status::CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
        check!(register(mmap(0, CHUNK, libc::PROT_NONE), CHUNK), INVALID_VALUE);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn parked_frames_are_reached_in_place() {
    on_gpu(|gpu| {
        let (home, at) = (frames(16), reserve(0, 17));
        (0..16).for_each(|n| check!(register(home + n * CHUNK, CHUNK), OK));
        check!(register_in_place(home, at, 16), OK);
        back(at + 16 * CHUNK);
        // Any touch of the address by the CPU would now end the test.
        mmap(at, 16 * CHUNK, libc::PROT_NONE);
        for n in 0..16 {
            check!([gpu.add(at + n * CHUNK, 1000), gpu.add(home + n * CHUNK, 1)], [OK; 2]);
            check!(word(home + n * CHUNK).load(SeqCst), 1101 + n);
        }
        check!([gpu.copy(at + 16 * CHUNK, at + CHUNK, CHUNK), gpu.fill(at, 0, CHUNK)], [OK; 2]);
        check!((gpu.read(at + 16 * CHUNK), word(home).load(SeqCst)), (Ok(1102), 0));

        // The frames may move under a running kernel.
        let running = gpu.poll(gpu.stream, at + CHUNK);
        for _ in 0..100 {
            shift(home, at, 2);
            word(at + CHUNK).fetch_add(1, SeqCst);
            shift(at, home, 2);
        }
        check!(running.stop(), Ok(1202));
        check!((unregister(at), gpu.read(home + CHUNK)), (OK, Ok(1202)));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn an_address_has_a_block_or_a_registration_but_never_both() {
    on_gpu(|gpu| {
        let (home, at, on_card) = (frames(1), reserve(0, 1), block(1));
        for round in 0..2 {
            check!(register_in_place(home, at, 1), OK);
            check!(map(at, 1, on_card), INVALID_VALUE);
            check!((gpu.add(at, 1), word(home).load(SeqCst)), (OK, 101 + round));
            check!(memory_type(at), Ok(HOST));
            check!(call!(cuMemAddressFree(at, CHUNK as usize)), INVALID_VALUE);
            check!([unregister(at), map(at, 1, on_card), allow(at, 1, true)], [OK; 3]);
            check!(register_in_place(home, at, 1), INVALID_VALUE);
            check!((gpu.fill(at, 0, 8), gpu.read(at)), (OK, Ok(0)));
            check!(memory_type(at), Ok(DEVICE));
            check!(unmap(at, 1), OK);
        }
        check!(memory_type(home), Err(INVALID_VALUE));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_reserved_address_is_unmapped_once_it_is_unregistered() {
    on_gpu(|gpu| {
        let at = reserve(0, 1);
        check!([register_in_place(frames(1), at, 1), gpu.add(at, 1), unregister(at)], [OK; 3]);
        mmap(at, CHUNK, libc::PROT_NONE);
        check!(gpu.add(at, 1), ILLEGAL_ADDRESS);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_registration_keeps_its_pages_when_the_cpu_drops_them() {
    on_gpu(|gpu| {
        let drops: [fn(u64); 4] = [
            |at| assert!(madvise(at, CHUNK, libc::MADV_DONTNEED)),
            |at| assert!(madvise(at, 4096, libc::MADV_DONTNEED)),
            |at| _ = mmap(at, CHUNK, libc::PROT_READ | libc::PROT_WRITE),
            |at| shift(frames(1), at, 1),
        ];
        for drop_pages in drops {
            let (home, at) = (frames(1), reserve(0, 1));
            check!([register(home, CHUNK), register_in_place(home, at, 1)], [OK; 2]);
            drop_pages(home);
            word(home).store(7, SeqCst);
            check!((gpu.add(at, 1), gpu.read(home), word(home).load(SeqCst)), (OK, Ok(101), 7));
            check!([unregister(at), unregister(home)], [OK; 2]);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn copies_and_fills_do_not_cross_the_end_of_a_registration() {
    on_gpu(|gpu| {
        let (home, at, other) = (frames(2), reserve(0, 4), back(reserve(0, 1)));
        _ = [back(at), back(at + 3 * CHUNK)];
        check!([0, CHUNK].map(|n| register_in_place(home + n, at + CHUNK + n, 1)), [OK; 2]);
        for seam in [1, 2, 3].map(|n| at + n * CHUNK) {
            check!([gpu.copy(other, seam - 8, 8), gpu.copy(seam, other, 8)], [OK; 2]);
            check!(gpu.copy(other, seam - 8, 16), INVALID_VALUE);
            check!(gpu.copy(seam - 8, other, 16), INVALID_VALUE);
            check!(gpu.fill(seam - 8, 0, 16), INVALID_VALUE);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_cpu_makes_small_uploads_and_copies_within_the_host() {
    on_gpu(|gpu| {
        let (home, at, card, pinned) = (frames(1), reserve(0, 1), back(reserve(0, 1)), frames(1));
        check!([register_in_place(home, at, 1), register(pinned, CHUNK)], [OK; 2]);
        // The GPU has 100 at this address, and the CPU now has 7.
        word(at).store(7, SeqCst);
        check!((gpu.copy(card, at, 24 << 10), gpu.read(card)), (OK, Ok(7)));
        check!((gpu.copy(card, at, 32 << 10), gpu.read(card)), (OK, Ok(100)));
        check!((gpu.copy(pinned, at, CHUNK), word(pinned).load(SeqCst)), (OK, 7));
        check!([gpu.add(card, 1), gpu.copy(at, card, 8)], [OK; 2]);
        check!([home, at].map(|address| word(address).load(SeqCst)), [101, 7]);
    });
}
