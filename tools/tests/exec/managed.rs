//! Managed allocations, which uvm serves in place of NVIDIA's driver.

use std::ffi::c_void;
use std::io::{Read, Seek, Write};
use std::{mem, ptr, slice};

use crate::gpu::cu::{
    CUmem_advise as Advice, CUmem_range_attribute as Range, CUmemLocationType as Kind,
};
use crate::gpu::{Gpu, MIB, Status, cu, ok, place, pointer, status};
use crate::{exec, said};

const LEGACY: cu::CUstream = ptr::null_mut();

/// The words at `start`, which is managed memory that nothing else is writing.
fn words(start: u64, bytes: usize) -> &'static mut [u64] {
    // SAFETY: the tests free nothing that they still use, and a touch waits for their kernels.
    unsafe { slice::from_raw_parts_mut(pointer(start), bytes / 8) }
}

fn numbered(gpu: Gpu, bytes: usize) -> u64 {
    let start = gpu.managed(bytes);
    words(start, bytes).iter_mut().zip(0..).for_each(|(word, index)| *word = index);
    start
}

fn is_numbered(start: u64, bytes: usize, added: u64) -> bool {
    words(start, bytes).iter().copied().eq(added..added + bytes as u64 / 8)
}

#[test]
#[ignore = "needs a GPU"]
fn the_host_and_several_streams_share_more_than_fits() {
    let output = exec("--device-memory 8M").output(|| {
        let gpu = Gpu::open();
        let all = [(); 3].map(|()| (numbered(gpu, 6 * MIB), gpu.stream()));
        for round in 1..4 {
            all.iter().for_each(|&(start, stream)| gpu.add(stream, start, 6 * MIB, 1));
            assert!(all.iter().all(|&(start, _)| is_numbered(start, 6 * MIB, round)));
        }
        let managed = cu::CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED;
        assert_eq!(gpu.attribute(managed, all[0].0 + 9), 1);
        all.iter().for_each(|&(start, _)| ok!(cuMemFree_v2(start)));
        assert_eq!(status!(cuMemFree_v2(all[0].0)), Status::CUDA_ERROR_INVALID_VALUE);
    });
    assert!(matches!(said(&output)[..], [line] if line.starts_with("up to 10 MiB")), "{output}");
}

#[test]
#[ignore = "needs a GPU"]
fn small_blocks_share_chunks_and_may_point_to_each_other() {
    exec("--device-memory 4M --host-memory 0").check(|| {
        let gpu = Gpu::open();
        let (total, mut head) = (gpu.managed(8), 0);
        words(total, 8)[0] = 0;
        for value in 1..=5000 {
            let node = gpu.managed(16);
            words(node, 16).copy_from_slice(&[value, mem::replace(&mut head, node)]);
        }
        gpu.launch(c"walk", 1, LEGACY, &[head, total]);
        assert_eq!((words(total, 8)[0], head % 256), (5000 * 5001 / 2, 0));
        assert_eq!(
            status!(cuMemAllocManaged(&mut 0, 4 * MIB, 1)),
            Status::CUDA_ERROR_OUT_OF_MEMORY
        );
    });
}

#[test]
#[ignore = "needs a GPU"]
fn copies_and_fills_work_on_memory_that_is_on_both_sides() {
    exec("--device-memory 8M").check(|| {
        const BYTES: usize = 10 * MIB;
        let gpu = Gpu::open();
        let ([first, second], stream) = ([(); 2].map(|()| gpu.managed(BYTES)), gpu.stream());
        let (plain, pinned) = (gpu.allocate(BYTES), gpu.pinned(BYTES / 8));
        gpu.number(first, BYTES);
        for (to, from) in [(plain, first), (second, plain), (first, second), (pinned, first)] {
            gpu.add(stream, from, BYTES, 1);
            ok!(cuMemcpyAsync(to, from, BYTES, stream));
        }
        ok!(cuMemsetD32Async(second + 8, 7, BYTES / 4 - 2, stream));
        assert!(gpu.is_numbered(first, BYTES, 4) && is_numbered(pinned, BYTES, 4));
        assert_eq!(gpu.read(second, 16), [3, 7 << 32 | 7]);
        assert_eq!(status!(cuMemcpy(first + 8, second, BYTES)), Status::CUDA_ERROR_INVALID_VALUE);

        // Two words from each of three rows, which are 4 MiB apart.
        let mut corner = [0u64; 6];
        let copy = cu::CUDA_MEMCPY2D {
            srcXInBytes: 8,
            srcY: 0,
            srcMemoryType: cu::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            srcHost: ptr::null(),
            srcDevice: first,
            srcArray: ptr::null_mut(),
            srcPitch: 4 * MIB,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: cu::CUmemorytype::CU_MEMORYTYPE_HOST,
            dstHost: corner.as_mut_ptr().cast(),
            dstDevice: 0,
            dstArray: ptr::null_mut(),
            dstPitch: 16,
            WidthInBytes: 16,
            Height: 3,
        };
        ok!(cuMemsetD2D32_v2(first + 16, 4 * MIB, 0, 2, 2));
        ok!(cuMemcpy2D_v2(&copy));
        assert_eq!(corner, [5, 0, 5 + (1 << 19), 0, 5 + (1 << 20), 6 + (1 << 20)]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn hints_are_followed_and_reported() {
    exec("--device-memory 16M").check(|| {
        const BYTES: usize = 4 * MIB;
        let gpu = Gpu::open();
        let (mut starts, stream) = ([(); 2].map(|()| numbered(gpu, BYTES)), gpu.stream());
        let mut places =
            [Kind::CU_MEM_LOCATION_TYPE_DEVICE, Kind::CU_MEM_LOCATION_TYPE_HOST].map(place);
        let ask = |attribute, start| {
            let mut value = 9i32;
            ok!(cuMemRangeGetAttribute((&raw mut value).cast(), 4, attribute, start, BYTES));
            value
        };
        let last = |start| ask(Range::CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION, start);
        assert_eq!(starts.map(last), [-2, -2]);
        let (all, to) = (starts.as_mut_ptr(), places.as_mut_ptr());
        ok!(cuMemPrefetchBatchAsync(
            all,
            [BYTES; 2].as_mut_ptr(),
            2,
            to,
            [0, 1].as_mut_ptr(),
            2,
            0,
            stream
        ));
        assert_eq!(starts.map(last), [0, -1]);
        let present =
            |start| uvm_tests::present_pages(uvm_runtime::Region::new(pointer::<u8>(start), BYTES));
        assert_eq!(starts.map(present), [0, BYTES / 4096]);

        ok!(cuMemAdvise_v2(starts[0], BYTES, Advice::CU_MEM_ADVISE_SET_READ_MOSTLY, places[0]));
        ok!(cuMemAdvise_v2(starts[0], BYTES, Advice::CU_MEM_ADVISE_SET_ACCESSED_BY, places[1]));
        ok!(cuStreamAttachMemAsync(stream, starts[1], 0, 2));
        assert_eq!(ask(Range::CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, starts[0]), 1);
        assert_eq!(ask(Range::CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY, starts[0]), -1);
        assert_eq!(ask(Range::CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION, starts[1]), -1);
        for start in starts {
            gpu.add(stream, start, BYTES, 1);
            ok!(cuMemPrefetchAsync_v2(start, BYTES, places[1], 0, stream));
            assert!(is_numbered(start, BYTES, 1));
        }
        let plain = status!(cuMemPrefetchAsync_v2(gpu.allocate(8), 8, places[0], 0, stream));
        assert_eq!(plain, Status::CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn an_ordinary_user_reads_and_writes_files_after_a_kernel() {
    exec("--device-memory 16M").check(|| {
        const BYTES: usize = 4 * MIB;
        let (gpu, mut file) = (Gpu::open(), tempfile::tempfile().unwrap());
        let start = numbered(gpu, BYTES);
        // SAFETY: it is managed memory, which is never freed.
        let bytes = || unsafe { slice::from_raw_parts_mut(pointer::<u8>(start), BYTES) };
        gpu.add(LEGACY, start, BYTES, 1);
        assert_eq!(file.write(bytes()).unwrap(), BYTES);
        gpu.add(LEGACY, start, BYTES, 1);
        file.rewind().unwrap();
        assert_eq!(file.read(bytes()).unwrap(), BYTES);
        assert!(is_numbered(start, BYTES, 1));

        // SAFETY: the stream is this test's own, and the range is whole.
        unsafe {
            let stream = libc::tmpfile();
            gpu.add(LEGACY, start, BYTES, 1);
            assert_eq!(libc::fwrite(pointer(start), 8, BYTES / 8, stream), BYTES / 8);
            gpu.add(LEGACY, start, BYTES, 1);
            libc::rewind(stream);
            assert_eq!(libc::fread(pointer(start), 8, BYTES / 8, stream), BYTES / 8);
        }
        assert!(is_numbered(start, BYTES, 2));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_host_function_between_two_kernels_may_touch_their_memory() {
    unsafe extern "C" fn triple(start: *mut c_void) {
        words(start.expose_provenance() as u64, 8)[0] *= 3;
    }
    exec("--device-memory 16M").check(|| {
        let gpu = Gpu::open();
        let (start, stream) = (numbered(gpu, 4 * MIB), gpu.stream());
        for _ in 0..3 {
            gpu.add(stream, start, 4 * MIB, 1);
            ok!(cuLaunchHostFunc(stream, Some(triple), pointer(start)));
        }
        ok!(cuStreamSynchronize(stream));
        assert_eq!(words(start, 16), [39, 4]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_gets_its_loan_when_it_is_launched() {
    exec("--device-memory 4M").check(|| {
        let (gpu, mut graph, mut executable) = (Gpu::open(), ptr::null_mut(), ptr::null_mut());
        let (start, stream) = (numbered(gpu, 8 * MIB), gpu.stream());
        // The end of this loan is asked about while the capture lasts.
        gpu.add(gpu.stream(), start, 8 * MIB, 1);
        ok!(cuStreamBeginCapture_v2(
            stream,
            cu::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL
        ));
        gpu.add(stream, start, 8 * MIB, 1);
        assert!(is_numbered(start, 8 * MIB, 1));
        ok!(cuStreamEndCapture(stream, &mut graph));
        ok!(cuGraphInstantiateWithFlags(&mut executable, graph, 0));
        for added in 2..5 {
            ok!(cuGraphLaunch(executable, stream));
            assert!(is_numbered(start, 8 * MIB, added));
        }
    });
}
