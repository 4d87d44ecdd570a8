//! The GPU's page table: reservations, blocks, access rights, and what is fatal.

use std::{ptr, thread};

use uvm_tests::eventually;

use crate::gpu::*;

/// Far from where Linux and the driver put mappings by themselves.
const FAR: u64 = 0x2000_0000_0000;

fn is_mapped_for_cpu(address: u64) -> bool {
    madvise(address, CHUNK, libc::MADV_NORMAL)
}

/// Checks that `error` has ended the context for good.
fn check_dead(gpu: &Gpu, error: Status) {
    check!(call!(cuStreamSynchronize(gpu.stream)), error);
    check!(call!(cuCtxSynchronize()), error);
    check!(call!(cuMemAlloc_v2(&mut 0, 8)), error);
    check!(register(frames(1), CHUNK), error);
}

#[test]
#[ignore = "needs a GPU"]
fn calls_need_a_current_context() {
    on_gpu(|_| {
        let without = || {
            let refused = Status::CUDA_ERROR_INVALID_CONTEXT;
            check!(call!(cuMemAlloc_v2(&mut 0, 8)), refused);
            check!(call!(cuStreamCreate(&mut ptr::null_mut(), 1)), refused);
            check!(call!(cuEventCreate(&mut ptr::null_mut(), 0)), refused);
            check!(call!(cuCtxSynchronize()), refused);
            check!(register(frames(1), CHUNK), refused);
        };
        thread::spawn(without).join().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_hint_is_honoured_only_where_the_cpu_has_nothing() {
    on_gpu(|_| {
        check!((reserve(FAR, 32), is_mapped_for_cpu(FAR)), (FAR, true));
        check!(reserve(FAR, 32) == FAR, false);
        let taken = mmap(2 * FAR, 32 * CHUNK, libc::PROT_NONE);
        check!(reserve(taken, 32) == taken, false);
        check!(
            call!(cuMemAddressReserve(&mut 0, 1 << 47, 0, 0, 0)),
            Status::CUDA_ERROR_OUT_OF_MEMORY
        );
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_block_maps_only_whole_and_only_at_vacant_reserved_addresses() {
    on_gpu(|gpu| {
        let (at, pair) = (reserve(0, 4), block(2));
        check!(call!(cuMemCreate(&mut 0, 4096, &block_properties(), 0)), INVALID_VALUE);
        check!(
            call!(cuMemCreate(&mut 0, 1 << 40, &block_properties(), 0)),
            Status::CUDA_ERROR_OUT_OF_MEMORY
        );
        check!(map(at, 1, pair), Status::CUDA_ERROR_NOT_SUPPORTED);
        check!(
            call!(cuMemMap(at, CHUNK as usize, CHUNK as usize, pair, 0)),
            Status::CUDA_ERROR_NOT_SUPPORTED
        );
        check!(map(FAR, 2, pair), INVALID_VALUE);
        check!([allow(at, 2, true), unmap(at, 2)], [INVALID_VALUE, OK]);
        check!(map(at, 2, pair), OK);
        check!(map(at + CHUNK, 1, block(1)), INVALID_VALUE);
        check!([unmap(at, 1), allow(at, 1, true)], [INVALID_VALUE; 2]);
        check!(call!(cuMemAddressFree(at, 4 * CHUNK as usize)), INVALID_VALUE);

        // Both addresses show the same memory, which outlives its handle.
        check!([map(at + 2 * CHUNK, 2, pair), allow(at, 4, true)], [OK; 2]);
        check!([call!(cuMemRelease(pair)), gpu.fill(at, 0, 8), gpu.add(at, 7)], [OK; 3]);
        check!(gpu.read(at + 2 * CHUNK), Ok(7));
        check!([unmap(at, 4), call!(cuMemAddressFree(at, 4 * CHUNK as usize))], [OK; 2]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn copies_and_fills_cross_blocks_and_are_refused_where_they_have_no_right() {
    on_gpu(|gpu| {
        let (at, host) = (reserve(0, 4), frames(1));
        let seam = back(at).max(back(at + CHUNK));
        check!(gpu.finish(call!(cuMemsetD32Async(seam - 8, 0x0102_0304, 4, gpu.stream))), OK);
        check!(gpu.finish(call!(cuMemsetD16Async(seam, 0x0506, 1, gpu.stream))), OK);
        check!(gpu.finish(call!(cuMemcpyDtoDAsync_v2(at, seam - 8, 16, gpu.stream))), OK);
        check!(
            [at, at + 8].map(|at| gpu.read(at)),
            [Ok(0x0102_0304_0102_0304), Ok(0x0102_0304_0102_0506)]
        );
        check!(call!(cuMemsetD32Async(at + 2, 0, 1, gpu.stream)), INVALID_VALUE);

        let gap = at + 2 * CHUNK;
        check!(gpu.copy(gap - 8, host, 16), INVALID_VALUE);
        check!(gpu.fill(gap - 8, 0, 16), INVALID_VALUE);
        check!(gpu.fill(gap, 0, 8), INVALID_VALUE);
        check!(gpu.fill(host, 0, 8), INVALID_VALUE);
        check!(call!(cuMemcpyHtoDAsync_v2(gap, pointer(host), 8, gpu.stream)), INVALID_VALUE);
        check!([allow(at, 1, false), gpu.copy(host, at, 8)], [OK; 2]);
        check!(gpu.copy(at, host, 8), INVALID_VALUE);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn an_unmapped_access_is_fatal() {
    on_gpu(|gpu| {
        check!(gpu.add(reserve(0, 1), 1), ILLEGAL_ADDRESS);
        check_dead(gpu, ILLEGAL_ADDRESS);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn an_access_before_any_right_is_granted_is_fatal() {
    on_gpu(|gpu| {
        let at = reserve(0, 1);
        check!((map(at, 1, block(1)), gpu.read(at)), (OK, Err(ILLEGAL_ADDRESS)));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_write_to_read_only_memory_is_fatal() {
    on_gpu(|gpu| {
        let at = back(reserve(0, 1));
        check!([gpu.fill(at, 0, 8), allow(at, 1, false)], [OK; 2]);
        check!((gpu.read(at), gpu.add(at, 1)), (Ok(0), ILLEGAL_ADDRESS));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_trap_is_fatal() {
    on_gpu(|gpu| {
        check!(gpu.crash(), Status::CUDA_ERROR_LAUNCH_FAILED);
        check_dead(gpu, Status::CUDA_ERROR_LAUNCH_FAILED);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn an_unmap_under_a_running_kernel_is_fatal() {
    on_gpu(|gpu| {
        let at = back(reserve(0, 1));
        let running = gpu.poll(gpu.stream, at);
        unmap(at, 1);
        check!(running.stop(), Err(ILLEGAL_ADDRESS));
        check_dead(gpu, ILLEGAL_ADDRESS);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_remap_under_a_running_kernel_is_fatal() {
    on_gpu(|gpu| {
        let (at, other) = (back(reserve(0, 1)), block(1));
        let running = gpu.poll(gpu.stream, at);
        // The kernel misses a gap that falls within another process's turn on the GPU.
        eventually(|| {
            _ = [unmap(at, 1), map(at, 1, other), allow(at, 1, true)];
            call!(cuStreamQuery(running.stream)) != NOT_READY
        });
        check!(running.stop(), Err(ILLEGAL_ADDRESS));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn other_memory_can_be_mapped_and_registered_beside_a_running_kernel() {
    on_gpu(|gpu| {
        let at = back(reserve(0, 2));
        check!(gpu.fill(at, 0, 8), OK);
        let running = gpu.poll(new_stream(), at);
        let (beside, other) = (at + CHUNK, block(1));
        check!([map(beside, 1, other), allow(beside, 1, true), gpu.add(beside, 1)], [OK; 3]);
        check!([unmap(beside, 1), call!(cuMemRelease(other)), register(frames(1), CHUNK)], [OK; 3]);
        check!(call!(cuStreamQuery(running.stream)), NOT_READY);
        check!(running.stop(), Ok(0));
    });
}
