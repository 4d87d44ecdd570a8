//! Living beside the program's own use of CUDA: its streams, its captures and its pinned memory.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{ptr, slice, thread};

use uvm_runtime::cuda::{Geometry, Params};
use uvm_runtime::internal::cuda::{Context, sys as cu};
use uvm_runtime::{Access, BufferFlags, DeviceKind, Launch};
use uvm_tests::Child;

use crate::kit::{Kit, Words};

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD: cu::CUstream = ptr::without_provenance_mut(2);

/// Starts a kernel on this thread's default stream that runs until `flags[1]` is set.
///
/// # Safety
///
/// `flags` and `control` are force-host memory that outlives the kernel.
unsafe fn linger(flags: &Words, control: &Words) {
    let ptx = concat!(include_str!("kernels.ptx"), "\0").as_ptr().cast();
    let (mut context, mut module, mut kernel) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
    let mut values = [flags.as_ptr(), control.as_ptr()];
    let mut params = values.each_mut().map(|value| ptr::from_mut(value).cast());
    let (params, extra) = (params.as_mut_ptr(), ptr::null_mut());
    // SAFETY: each call gets what the one before made, and the kernel gets its two pointers.
    let statuses = unsafe {
        [
            cu::cuDevicePrimaryCtxRetain(&mut context, 0),
            cu::cuCtxSetCurrent(context),
            cu::cuModuleLoadDataEx(&mut module, ptx, 0, ptr::null_mut(), ptr::null_mut()),
            cu::cuModuleGetFunction(&mut kernel, module, c"linger".as_ptr()),
            cu::cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, PER_THREAD, params, extra),
        ]
    };
    assert_eq!(statuses, [cu::CUresult::CUDA_SUCCESS; 5]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_loan_does_not_wait_for_another_threads_default_stream() {
    Child::new().check(|| {
        let kit = Kit::new(DeviceKind::Cuda, 2);
        let (flags, control, buffers) = (kit.flags(), kit.flags(), [1, 1].map(|n| kit.numbered(n)));
        let lend = |x| kit.stream.device().lend(&[(Into::into(x), Access::Read)]).unwrap();
        let [slow, quick] = buffers.each_ref().map(lend);
        // SAFETY: the buffers outlive the wait for the kernel, and the handle is a default stream.
        let (slow, end_quick) = unsafe {
            linger(&flags, &control);
            (slow.end_after(PER_THREAD.cast()).unwrap(), || quick.end_after(PER_THREAD.cast()))
        };
        let quick = thread::spawn(end_quick).join().unwrap().unwrap();

        let deadline = Instant::now() + Duration::from_secs(30);
        while !quick.is_finished() && Instant::now() < deadline {
            thread::yield_now();
        }
        let ended = (quick.is_finished(), slow.is_finished());
        flags[1].store(1, SeqCst);
        slow.wait().unwrap();
        assert_eq!(ended, (true, false));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_capture_on_another_thread_neither_ends_a_loan_nor_is_spoilt_by_it() {
    Child::new().check(|| {
        let kit = Kit::new(DeviceKind::Cuda, 2);
        let (flags, control, x) = (kit.flags(), kit.flags(), kit.numbered(1));
        let loan = kit.stream.device().lend(&[((&x).into(), Access::Read)]).unwrap();
        let (mut stream, mut graph) = (ptr::null_mut(), ptr::null_mut());
        let global = cu::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the buffers outlive the wait for the kernel, and each call gets what one before made.
        unsafe {
            linger(&flags, &control);
            let ended = loan.end_after(PER_THREAD.cast()).unwrap();
            cu::cuStreamCreate(&mut stream, 1).result().unwrap();
            cu::cuStreamBeginCapture_v2(stream, global).result().unwrap();
            thread::sleep(Duration::from_millis(20));
            assert!(!ended.is_finished());
            flags[1].store(1, SeqCst);
            ended.wait().unwrap();
            cu::cuStreamEndCapture(stream, &mut graph).result().unwrap();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn memory_that_is_pinned_already_can_be_borrowed_and_stays_pinned() {
    let [first, second] = [(); 2].map(|()| Kit::new(DeviceKind::Cuda, 2));
    let (gpu, mut pinned) = (Context::get(0).unwrap(), ptr::null_mut());
    // SAFETY: the call only writes `pinned`.
    gpu.call("pinning", || unsafe { cu::cuMemHostAlloc(&mut pinned, 1 << 16, 0) }).unwrap();
    let theirs = first.rt.host_buffer::<u8>(1 << 16).unwrap();
    for start in [pinned.cast(), theirs.as_ptr().cast_mut()] {
        let flags = BufferFlags::FORCE_HOST | BufferFlags::USE_HOST_POINTER;
        // SAFETY: the memory outlives the buffer, and only the kernels use it.
        let (buffer, words) = unsafe {
            let part = start.add(4096);
            part.write_bytes(0, 4096);
            (
                second.rt.create_buffer(flags, 4096, part).unwrap(),
                slice::from_raw_parts(part.cast(), 512),
            )
        };
        second.add(words, 1).wait().unwrap();
        drop(buffer);
        first.add_as(Launch::new(), 1, words, 1).wait().unwrap();
        assert!(words.iter().all(|word| word.load(SeqCst) == 2));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_launch_gets_its_shared_memory_whatever_the_kernel_has_by_itself() {
    let kit = Kit::new(DeviceKind::Cuda, 2);
    let x = kit.numbered(1);
    for kibibytes in [48, 60, 1, 50] {
        let params = Params::new().pointer(x.as_ptr()).value(1u64).value(1u64).value(1u64);
        let geometry = Geometry::new(1, 1).shared_memory(kibibytes << 10);
        kit.launch(Launch::new(), ("add", geometry, params), 1, |_| ()).wait().unwrap();
    }
    assert_eq!(x[0].load(SeqCst), 4);
}
