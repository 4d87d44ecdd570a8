//! Plain allocations, past the GPU's share.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::{mem, ptr, thread};

use serde_json::Value;
use uvm_tests::Simulator;

use crate::gpu::cu::CUpointer_attribute as Attribute;
use crate::gpu::{Gpu, MIB, Status, cu, ok, place, pointer, status};
use crate::{command, exec, said};

const BUFFER: usize = 4 * MIB;
const LEGACY: cu::CUstream = ptr::null_mut();

/// Numbered buffers. Under `--device-memory 16M`, four of them fit.
fn buffers(gpu: Gpu, count: usize) -> Vec<u64> {
    (0..count).map(|_| gpu.allocate(BUFFER)).inspect(|&start| gpu.number(start, BUFFER)).collect()
}

/// Uses each buffer several times in a row, which makes it worth bringing. It adds 6.
fn work(gpu: Gpu, stream: cu::CUstream, buffers: &[u64]) {
    buffers.iter().for_each(|&start| (0..6).for_each(|_| gpu.add(stream, start, BUFFER, 1)));
}

fn has_moved(output: &str) -> bool {
    let closing = said(output).pop().unwrap_or_default();
    closing.contains("did not fit on the GPU") && !closing.contains("Moving 0 ")
}

#[test]
#[ignore = "needs a GPU"]
fn a_program_that_fits_hears_nothing_and_sees_its_share_as_the_card() {
    let output = exec("--device-memory 16M").output(|| {
        let gpu = Gpu::open();
        assert_eq!(gpu.sizes(), (16 * MIB, 16 * MIB));
        let all = buffers(gpu, 3);
        work(gpu, LEGACY, &all);
        assert_eq!(gpu.sizes().0, BUFFER);
        assert!(all.iter().all(|&start| gpu.is_numbered(start, BUFFER, 6)));
    });
    assert_eq!(said(&output), [""; 0]);
}

#[test]
#[ignore = "needs a GPU"]
fn threads_lose_nothing_while_their_memory_changes_sides() {
    let output = exec("--device-memory 16M").output(|| {
        let gpu = Gpu::open();
        let all = buffers(gpu, 9);
        thread::scope(|scope| {
            for own in all.chunks(3) {
                scope.spawn(move || {
                    gpu.enter();
                    let stream = gpu.stream();
                    for _ in 0..4 {
                        work(gpu, stream, own);
                        let scratch = gpu.allocate(BUFFER);
                        ok!(cuMemcpyDtoDAsync_v2(scratch, own[0], BUFFER, stream));
                        ok!(cuMemsetD8Async(own[0], 0, BUFFER, stream));
                        ok!(cuMemcpyDtoDAsync_v2(own[0], scratch, BUFFER, stream));
                        ok!(cuMemFree_v2(scratch));
                    }
                });
            }
        });
        assert!(all.iter().all(|&start| gpu.is_numbered(start, BUFFER, 24)));
    });
    assert!(has_moved(&output) && said(&output).len() == 1, "{output}");
}

fn word_of(pass: usize) -> usize {
    pass * 77_773 % (BUFFER / 8)
}

/// Uses each buffer several times in a row, and clears one word of it.
fn stream_through(gpu: Gpu, buffers: &[u64], pass: usize) {
    for &start in buffers {
        (0..6).for_each(|_| gpu.add(LEGACY, start, BUFFER, 0));
        ok!(cuMemsetD8Async(start + 8 * word_of(pass) as u64, 0, 8, LEGACY));
    }
}

fn has_streamed(gpu: Gpu, buffers: &[u64], passes: usize) -> bool {
    let mut expected = Vec::from_iter(0..BUFFER as u64 / 8);
    (0..passes).for_each(|pass| expected[word_of(pass)] = 0);
    buffers.iter().all(|&start| gpu.read(start, BUFFER) == expected)
}

#[test]
#[ignore = "needs a GPU"]
fn a_few_changes_to_data_that_streams_through_the_card_are_kept() {
    exec("--device-memory 64M").check(|| {
        let gpu = Gpu::open();
        let all = buffers(gpu, 30);
        (0..8).for_each(|pass| stream_through(gpu, &all, pass));
        assert!(has_streamed(gpu, &all, 8));
    });
}

#[test]
#[ignore = "needs the simulated driver"]
fn simulated_data_that_streams_through_the_card_gets_snapshots_unless_it_all_changes() {
    exec("--device-memory 64M").check(|| {
        let (gpu, driver) = (Gpu::open(), Simulator::get());
        let all = buffers(gpu, 30);
        let snapshots_in = |passes: &dyn Fn()| {
            passes();
            let before = driver.count("cuMemcpyDtoDAsync");
            passes();
            driver.count("cuMemcpyDtoDAsync") - before
        };
        assert!(snapshots_in(&|| (0..3).for_each(|pass| stream_through(gpu, &all, pass))) >= 30);
        assert!(snapshots_in(&|| (0..3).for_each(|_| work(gpu, LEGACY, &all))) < 24);
    });
}

#[test]
#[ignore = "needs the simulated driver"]
fn simulated_a_snapshot_that_fails_loses_nothing() {
    exec("--device-memory 64M").check(|| {
        let (gpu, driver) = (Gpu::open(), Simulator::get());
        let (all, mut passes) = (buffers(gpu, 30), 0);
        for call in ["cuMemcpyDtoDAsync", "cuMemcpyDtoHAsync"] {
            let before = driver.count(call);
            driver.fail(call, 3, Simulator::UNKNOWN_ERROR);
            while driver.count(call) < before + 4 {
                stream_through(gpu, &all, passes);
                passes += 1;
            }
        }
        assert!(has_streamed(gpu, &all, passes));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_may_follow_a_pointer_that_its_launch_does_not_show() {
    exec("--device-memory 16M").check(|| {
        let gpu = Gpu::open();
        let (all, total) = (buffers(gpu, 8), gpu.pinned(1));
        for (index, &start) in all.iter().enumerate() {
            let node = [1, all.get(index + 1).copied().unwrap_or(0)];
            ok!(cuMemcpyHtoD_v2(start, node.as_ptr().cast(), 16));
        }
        for &start in all.iter().cycle().take(24) {
            (0..6).for_each(|_| gpu.add(LEGACY, start + 16, BUFFER - 16, 1));
            gpu.launch(c"walk", 1, LEGACY, &[all[0], total]);
        }
        ok!(cuCtxSynchronize());
        // SAFETY: it is pinned host memory, and the kernels have ended.
        assert_eq!(unsafe { *pointer::<u64>(total) }, 24 * 8);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_that_waits_for_the_program_only_keeps_memory_where_it_is() {
    exec("--device-memory 16M").check(|| {
        let gpu = Gpu::open();
        let (all, flags) = (buffers(gpu, 6), gpu.pinned(4));
        gpu.launch(c"linger", 1, gpu.stream(), &[flags, flags + 16]);
        work(gpu, gpu.stream(), &all);
        // SAFETY: it is pinned host memory.
        unsafe { AtomicU64::from_ptr(pointer(flags + 8)) }.store(1, SeqCst);
        assert!(all.iter().all(|&start| gpu.is_numbered(start, BUFFER, 6)));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_can_be_captured_beside_other_work_and_outlasts_moves() {
    let output = exec("--device-memory 16M").output(|| {
        let gpu = Gpu::open();
        let (all, captured, other) = (buffers(gpu, 8), gpu.stream(), gpu.stream());
        let (mut graph, mut executable, doomed) =
            (ptr::null_mut(), ptr::null_mut(), gpu.allocate(BUFFER));
        ok!(cuStreamBeginCapture_v2(
            captured,
            cu::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL
        ));
        all.iter().for_each(|&start| gpu.add(captured, start, BUFFER, 1));
        work(gpu, other, &all);
        ok!(cuMemFree_v2(doomed));
        ok!(cuStreamEndCapture(captured, &mut graph));
        ok!(cuGraphInstantiateWithFlags(&mut executable, graph, 0));
        for _ in 0..3 {
            ok!(cuGraphLaunch(executable, other));
            work(gpu, other, &all);
        }
        assert!(all.iter().all(|&start| gpu.is_numbered(start, BUFFER, 27)));
    });
    assert!(has_moved(&output), "{output}");
}

#[test]
#[ignore = "needs a GPU"]
fn the_programs_own_mappings_overflow_and_stay_aliases_of_each_other() {
    let output = exec("--device-memory 16M").output(|| {
        let (gpu, mut base) = (Gpu::open(), 0);
        let location = place(cu::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE);
        // SAFETY: zero is a valid value of every field.
        let mut wanted: cu::CUmemAllocationProp = unsafe { mem::zeroed() };
        (wanted.type_, wanted.location) =
            (cu::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED, location);
        let flags = cu::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        ok!(cuMemAddressReserve(&mut base, 16 * BUFFER, 0, 0, 0));
        let at = |index: usize| base + (index * BUFFER) as u64;
        for index in 0..8 {
            let mut handle = 0;
            ok!(cuMemCreate(&mut handle, BUFFER, &wanted, 0));
            ok!(cuMemMap(at(index), BUFFER, 0, handle, 0));
            ok!(cuMemMap(at(8 + index), BUFFER, 0, handle, 0));
            let kind = cu::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
            let exported = status!(cuMemExportToShareableHandle(ptr::null_mut(), handle, kind, 0));
            assert_eq!(exported, Status::CUDA_ERROR_NOT_SUPPORTED);
            ok!(cuMemRelease(handle));
            assert_eq!(status!(cuMemRelease(handle)), Status::CUDA_ERROR_INVALID_VALUE);
        }
        ok!(cuMemSetAccess(base, 16 * BUFFER, &cu::CUmemAccessDesc { location, flags }, 1));
        gpu.number(base, 8 * BUFFER);
        // These show where each array begins.
        (0..8).for_each(|index| gpu.add(LEGACY, at(index), 8, 0));
        (0..3).for_each(|_| work(gpu, LEGACY, &Vec::from_iter((0..8).map(at))));
        assert!(gpu.is_numbered(at(8), 8 * BUFFER, 18));

        assert_eq!(status!(cuMemUnmap(base, BUFFER / 2)), Status::CUDA_ERROR_INVALID_VALUE);
        ok!(cuMemUnmap(base, 16 * BUFFER));
        ok!(cuMemAddressFree(base, 16 * BUFFER));
        assert_eq!(gpu.sizes().0, 16 * MIB);
    });
    assert!(has_moved(&output), "{output}");
    assert!(
        said(&output)[0].starts_with("cuMemExportToShareableHandle is not supported"),
        "{output}"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_stream_reuses_what_it_has_freed_and_another_does_not_until_that_work_is_over() {
    exec("--device-memory 16M --host-memory 16M").check(|| {
        let gpu = Gpu::open();
        let (flags, [busy, idle]) = (gpu.pinned(4), [(); 2].map(|()| gpu.stream()));
        let allocate = |bytes, stream| {
            let mut start = 0;
            ok!(cuMemAllocAsync(&mut start, bytes, stream));
            start
        };
        let first = allocate(BUFFER, busy);
        gpu.launch(c"linger", 1, busy, &[flags, flags + 16]);
        ok!(cuMemFreeAsync(first, busy));
        assert_eq!(status!(cuMemFreeAsync(first, busy)), Status::CUDA_ERROR_INVALID_VALUE);
        assert_ne!(allocate(BUFFER, idle), first);
        assert_eq!(allocate(BUFFER, busy), first);
        // SAFETY: it is pinned host memory.
        unsafe { AtomicU64::from_ptr(pointer(flags + 8)) }.store(1, SeqCst);

        // Together these are far more than both limits.
        for bytes in [6, 10, 14, 20, 8, 24].map(|size| size * MIB) {
            let start = allocate(bytes, idle);
            gpu.add(idle, start, bytes, 1);
            ok!(cuMemFreeAsync(start, idle));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn pointers_are_described_as_their_allocations_wherever_those_are() {
    exec("--device-memory 4M").check(|| {
        let (gpu, mut pitched, mut pitch) = (Gpu::open(), 0, 0);
        let small: Vec<u64> = (0..1000).map(|_| gpu.allocate(100)).collect();
        assert!(small.iter().all(|start| start % 512 == 0) && gpu.sizes().0 == 2 * MIB);
        ok!(cuMemAllocPitch_v2(&mut pitched, &mut pitch, 1000, 9000, 4));
        assert_eq!(pitch, 1024);
        for (start, bytes) in [(small[7], 100), (pitched, 1024 * 9000)] {
            let (last, mut range) = (start + bytes as u64 - 1, (0, 0));
            ok!(cuMemGetAddressRange_v2(&mut range.0, &mut range.1, last));
            assert_eq!(range, (start, bytes));
            assert_eq!(gpu.attribute(Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, last), 2);
            assert_eq!(gpu.attribute(Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED, last), 0);
            assert_eq!(status!(cuMemFree_v2(start + 1)), Status::CUDA_ERROR_INVALID_VALUE);
        }
        assert_eq!(
            status!(cuIpcGetMemHandle(ptr::null_mut(), pitched)),
            Status::CUDA_ERROR_NOT_SUPPORTED
        );
        ok!(cuMemFree_v2(small[7]));
        assert_eq!(status!(cuMemFree_v2(small[7])), Status::CUDA_ERROR_INVALID_VALUE);
        ok!(cuDevicePrimaryCtxReset_v2(0));
        assert!(gpu.sizes().0 >= 2 * MIB);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn past_both_limits_the_program_gets_cudas_error_and_one_line() {
    let output = exec("--device-memory 16M --host-memory 8M").output(|| {
        let gpu = Gpu::open();
        let all = buffers(gpu, 6);
        for bytes in [1, BUFFER, usize::MAX] {
            assert_eq!(status!(cuMemAlloc_v2(&mut 0, bytes)), Status::CUDA_ERROR_OUT_OF_MEMORY);
        }
        (0..2).for_each(|_| work(gpu, LEGACY, &all));
        assert!(all.iter().all(|&start| gpu.is_numbered(start, BUFFER, 12)));
        ok!(cuMemFree_v2(all[0]));
        gpu.allocate(BUFFER);
    });
    let [refusal, closing] = said(&output)[..] else { panic!("{output}") };
    assert!(refusal.contains("--host-memory") && closing.starts_with("up to 8 MiB"), "{output}");
}

#[test]
#[ignore = "needs a GPU"]
fn a_trace_charges_kernels_by_name() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&directory, std::os::unix::fs::PermissionsExt::from_mode(0o777))
        .unwrap();
    let trace = directory.path().join("run.jsonl").display().to_string();
    exec(&format!("--device-memory 16M --trace {trace}")).check(|| {
        let gpu = Gpu::open();
        let all = buffers(gpu, 6);
        (0..3).for_each(|_| work(gpu, LEGACY, &all));
        ok!(cuCtxSynchronize());
        std::fs::remove_dir(&directory).unwrap();
    });
    let report: Value =
        command::json(&command::uvm(&format!("report --json {trace}")).output().unwrap(), 0);
    let kernel = &report["kernels"][0];
    assert_eq!((&kernel["name"], &kernel["launches"]), (&"add".into(), &108.into()), "{report}");
    assert!(
        kernel["bytes_to_device"].as_u64() > Some(0) && kernel["bytes_in_place"].as_u64() > Some(0)
    );
    assert_eq!(kernel["reasons"]["queued"], 108);
    assert_eq!(report["buffers"].as_array().unwrap().len(), 1, "one line made them all: {report}");
    let advice = report["findings"][0]["advice"].as_str().unwrap();
    assert!(advice.contains("`uvm exec --device-memory 24M`"), "{advice}");
}

#[test]
#[ignore = "needs the simulated driver"]
fn simulated_a_card_that_another_process_takes_needs_no_option() {
    let output = exec("").env("SIM_CUDA_CARD_MIB", "64").output(|| {
        let gpu = Gpu::open();
        let mut all = buffers(gpu, 1);
        Simulator::get().leave_free(24 * MIB);
        all.extend(buffers(gpu, 12));
        (0..2).for_each(|_| work(gpu, LEGACY, &all));
        assert!(all.iter().all(|&start| gpu.is_numbered(start, BUFFER, 12)));
        assert!(Simulator::get().bytes_in_use() <= 12 * MIB);
    });
    assert!(has_moved(&output), "{output}");
}

#[test]
#[ignore = "needs the simulated driver"]
fn simulated_a_failure_of_any_call_of_an_exchange_loses_nothing() {
    exec("--device-memory 8M").check(|| {
        let (gpu, driver) = (Gpu::open(), Simulator::get());
        let (all, mut added) = (buffers(gpu, 3), 0);
        let calls = [
            "cuMemcpyAsync",
            "cuMemMap",
            "cuMemSetAccess",
            "cuEventRecord",
            "cuEventSynchronize",
            "cuStreamSynchronize",
        ];
        for (call, nth) in calls.into_iter().flat_map(|call| (1..5).map(move |nth| (call, nth))) {
            let before = driver.count(call);
            driver.fail(call, nth, Simulator::UNKNOWN_ERROR);
            while driver.count(call) < before + nth {
                work(gpu, LEGACY, &all);
                added += 6;
            }
            assert!(all.iter().all(|&start| gpu.is_numbered(start, BUFFER, added)), "{call} {nth}");
            assert!(driver.bytes_in_use() <= 8 * MIB);
        }
    });
}
