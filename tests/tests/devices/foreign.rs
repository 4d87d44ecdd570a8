//! Loans that end after work on the program's own CUDA streams.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use uvm_runtime::internal::cuda::sys as cu;
use uvm_runtime::{Access, DeviceKind};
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
