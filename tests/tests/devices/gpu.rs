//! What only a GPU does. A GPU error ends its context, so tests that cause one have a process each.

use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use uvm_runtime::cuda::{Geometry, Params};
use uvm_runtime::{
    Access, Advice, CHUNK_SIZE, CudaDevice, DeviceKind, ErrorKind, GIB, Launch, Location, Reason,
    Runtime, TIB, Termination,
};
use uvm_tests::{Child, DEVICE, Ended, WORDS, exact, layout};

use crate::kit::{Kit, is_numbered};

fn gpu(chunks: usize) -> Kit {
    Kit::new(DeviceKind::Cuda, chunks)
}

fn assert_aborted(ended: Ended, saying: &str) {
    assert!(
        ended.status.signal() == Some(libc::SIGABRT) && ended.output.contains(saying),
        "{ended:?}"
    );
}

#[test]
fn asking_for_a_gpu_that_is_not_there_is_an_error() {
    let error = Runtime::builder().device(CudaDevice::new(999)).build().unwrap_err();
    assert!(error.code() == -1 && error.to_string().contains("GPU 999"), "{error}");
}

#[test]
fn a_thread_device_refuses_gpu_programs() {
    let device = exact(1).build().unwrap().device(0).unwrap();
    assert_eq!((device.ordinal(), device.load_ptx("").unwrap_err().code()), (None, -59));
}

#[test]
#[ignore = "needs a GPU"]
fn the_default_capacity_leaves_headroom_and_more_than_the_card_is_refused() {
    let build = |device: CudaDevice| Runtime::builder().device(device).build();
    let default = build(CudaDevice::new(0)).unwrap().device(0).unwrap().capacity();
    assert!(build(CudaDevice::new(0).capacity(default + default / 20)).is_ok());
    assert_eq!(
        build(CudaDevice::new(0).capacity(2 * TIB)).unwrap_err().kind(),
        ErrorKind::OutOfDeviceMemory
    );
}

#[test]
#[ignore = "needs a GPU"]
fn wrong_launches_are_refused_and_lose_nothing() {
    let kit = gpu(2);
    let x = kit.numbered(3);
    let failure = |_| kit.stream.synchronize().unwrap_err();
    assert_eq!(
        failure(kit.stream.launch(Launch::new(), 1, |_| ())).kind(),
        ErrorKind::InvalidOperation
    );
    let oversized = ("crash", Geometry::new(1, 4096), Params::new());
    assert_eq!(
        failure(kit.launch(Launch::new().only_named(), oversized, 1, |_| ())).kind(),
        ErrorKind::DeviceError
    );
    x.chunks(WORDS).for_each(|chunk| kit.add(chunk, 1).wait().unwrap());
    assert!(is_numbered(&x, 1));
}

#[test]
#[ignore = "needs a GPU"]
fn past_the_pinned_limit_copies_are_right_and_force_host_buffers_are_refused() {
    let device = CudaDevice::new(0).capacity(4 * CHUNK_SIZE).pinned_limit(3 * CHUNK_SIZE);
    let kit = Kit::with(Runtime::builder().device(device));
    let x = kit.numbered(12);
    for _ in 0..2 {
        x.chunks(3 * WORDS).for_each(|slice| kit.add(slice, 1).wait().unwrap());
    }
    assert_eq!(
        kit.rt.host_buffer::<u8>(4 * CHUNK_SIZE).unwrap_err().kind(),
        ErrorKind::OutOfHostMemory
    );
    assert!(is_numbered(&x, 2));
}

#[test]
#[ignore = "needs a GPU"]
fn chunks_migrate_between_a_gpu_and_a_thread_device() {
    let kit =
        Kit::with(Runtime::builder().cuda_device(4 * CHUNK_SIZE).thread_device(4 * CHUNK_SIZE));
    let x = kit.numbered(3);
    for added in 1..3 {
        kit.add(&x, 1).wait().unwrap();
        kit.rt
            .stream(1)
            .unwrap()
            .scope(|s| s.launch(1, |_, ()| assert!(is_numbered(&x, added))))
            .unwrap();
        assert_eq!((layout(&kit.rt, &x).as_str(), kit.rt.counters().bytes_to_host), ("111", 0));
    }
}

/// On resident data, an idle stream's kernel is started by the thread that submits it.
#[test]
#[ignore = "needs a GPU"]
fn resident_data_lets_no_kernel_overtake_a_failure_a_wait_or_a_hold() {
    let kit = gpu(2);
    let x = kit.numbered(1);
    kit.add(&x, 1).wait().unwrap();
    let failed = kit.end(&[Termination::Failure]);
    assert!(failed.wait().is_err());
    assert_eq!(kit.add(&x, 1).wait().unwrap_err().kind(), ErrorKind::Skipped);
    assert!(kit.stream.synchronize().is_err());

    kit.stream.wait_for(&failed);
    assert_eq!(kit.add(&x, 1).wait().unwrap_err().kind(), ErrorKind::Skipped);
    assert!(kit.stream.synchronize().is_err());

    (0..100).for_each(|_| kit.add(&x, 1).wait().unwrap());
    let held = x.hold(..).unwrap();
    kit.add(&x, 1).wait().unwrap();
    assert!(is_numbered(&held, 102) && layout(&kit.rt, &x) == "H");
}

/// The stream's thread unpins the buffers, between taking one launch off its queue and the next.
#[test]
#[ignore = "needs a GPU"]
fn a_launch_may_arrive_while_the_last_ones_buffers_are_freed() {
    Child::new().check(|| {
        let kit = gpu(1);
        let x = kit.numbered(1);
        for round in 0..1000 {
            let buffers = [(); 3].map(|()| kit.flags());
            kit.add(&x, 1);
            drop(buffers);
            let since = Instant::now();
            while since.elapsed() < Duration::from_micros(round / 2) {}
            kit.add(&x, 1).wait().unwrap();
        }
        assert!(is_numbered(&x, 2000));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_repeated_launch_notices_whatever_happened_since_the_last() {
    let kit = gpu(2);
    let (x, other) = (kit.numbered(2), kit.sibling());
    let meanwhile: [&dyn Fn(); 6] = [
        &|| (),
        &|| _ = x[WORDS].load(SeqCst),
        &|| drop(x.hold(..1).unwrap()),
        &|| other.stream.prefetch(&x, Location::Host).unwrap().wait().unwrap(),
        &|| other.add(&other.numbered(2), 1).wait().unwrap(),
        &|| _ = other.sum(&x),
    ];
    for between in meanwhile {
        (0..3).for_each(|_| kit.add(&x, 1).wait().unwrap());
        between();
    }
    // A read leaves the host a copy, which a write of the same chunks must not.
    kit.rt.advise(&x, Advice::ReadMostly).unwrap();
    assert!(is_numbered(&x, 18));
    drop(kit.stream.device().lend(&[((&x).into(), Access::Read)]).unwrap());
    kit.add(&x, 1).wait().unwrap();
    assert!(is_numbered(&x, 19));
}

#[test]
#[ignore = "needs a GPU"]
fn a_host_touch_waits_for_the_kernel() {
    let kit = gpu(2);
    let (x, flags) = (kit.numbered(1), kit.flags());
    kit.linger(Launch::new().writes(&x), &flags);
    thread::scope(|scope| {
        let toucher = scope.spawn(|| (x[9].load(SeqCst), flags[1].load(SeqCst)));
        thread::sleep(Duration::from_millis(100));
        flags[1].store(1, SeqCst);
        assert_eq!(toucher.join().unwrap(), (9, 1));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn calls_that_wait_for_a_kernel_stop_neither_faults_nor_its_cancellation() {
    let calls: [fn(&Kit); 3] = [
        |kit| drop(kit.flags()),
        |kit| _ = kit.stream.device().load_ptx(include_str!("kernels.ptx")).unwrap(),
        |kit| kit.stream.prefetch(&kit.numbered(8), DEVICE).unwrap().wait().unwrap(),
    ];
    Child::new().check(|| {
        // With no reserve, every host frame that is let go is unpinned.
        let kit = Kit::with(Runtime::builder().cuda_device(16 * CHUNK_SIZE).warm_reserve(0));
        let (other, flags) = (kit.sibling(), kit.flags());
        for call in calls {
            let x = kit.numbered(1);
            kit.add(&x, 1).wait().unwrap();
            flags[0].store(0, SeqCst);
            let lingering = kit.linger(Launch::new().only_named(), &flags);
            thread::scope(|scope| {
                scope.spawn(|| call(&other));
                thread::sleep(Duration::from_millis(200));
                assert!(is_numbered(&x, 1));
                lingering.cancel().unwrap();
            });
            assert_eq!(kit.stream.synchronize().unwrap_err().kind(), ErrorKind::Cancelled);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_works_after_a_thread_runtime_has_reserved_the_space() {
    Child::new().check(|| {
        let _earlier = Kit::new(DeviceKind::Threads, 1).numbered(1);
        let kit = gpu(1);
        // Each needs a slice of its own.
        for x in [(); 2].map(|()| kit.rt.zeroed::<AtomicU64>(8 * GIB).unwrap()) {
            kit.add(&x[x.len() - 1..], 7).wait().unwrap();
            assert_eq!(x[x.len() - 1].load(Relaxed), 7);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_loan_ends_after_the_callers_own_stream() {
    let kit = gpu(2);
    let x = kit.numbered(2);
    let loan = kit.stream.device().lend(&[((&x).into(), Access::Read)]).unwrap();
    // SAFETY: null is the default stream.
    let ended = unsafe { loan.end_after(std::ptr::null_mut()) }.unwrap();
    assert!(is_numbered(&x, 0) && ended.wait().is_ok());
}

#[test]
#[ignore = "needs a GPU"]
fn touching_ones_own_loan_aborts_with_a_message() {
    let ended = Child::new().run(|| {
        let kit = gpu(1);
        let x = kit.numbered(1);
        let _loan = kit.stream.device().lend(&[((&x).into(), Access::Write)]).unwrap();
        println!("{}", x[0].load(Relaxed));
    });
    assert_aborted(ended, "which it has lent");
}

#[test]
#[ignore = "needs a GPU and NVRTC"]
fn nvrtc_compiles_cuda_c_and_its_errors_are_shown() {
    let kit = gpu(1);
    let (device, x) = (kit.stream.device(), kit.numbered(1));
    let module = device.compile(include_str!("kernels.cu")).unwrap();
    let params = Params::new().pointer(x.as_ptr()).value(x.len()).value(1u64).value(4u64);
    // SAFETY: the kernel adds to `x` with atomics.
    unsafe {
        kit.stream.launch_cuda(
            Launch::new(),
            &module.function("add").unwrap(),
            Geometry::new(4, 64),
            params,
        )
    }
    .wait()
    .unwrap();
    assert!(is_numbered(&x, 4));
    assert_eq!(module.function("absent").unwrap_err().kind(), ErrorKind::InvalidValue);
    assert!(device.compile("int x = oops;").unwrap_err().to_string().contains("oops"));
    assert_eq!(device.load_ptx("nonsense").unwrap_err().kind(), ErrorKind::BuildFailed);
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_error_is_reason_3_and_lost_chunks_fail_loudly() {
    let ended = Child::new().run(|| {
        let kit = gpu(4);
        let (lost, copied) = (kit.numbered(1), kit.numbered(1));
        kit.rt.advise(&copied, Advice::ReadMostly).unwrap();
        kit.stream.prefetch(&copied, DEVICE).unwrap();
        let crash = kit.launch(
            Launch::new().writes(&lost),
            ("crash", Geometry::new(1, 1), Params::new()),
            1,
            |_| (),
        );
        assert_eq!(
            (crash.wait().unwrap_err().kind(), crash.reason()),
            (ErrorKind::DeviceError, Ok(Reason::Error))
        );
        assert!(is_numbered(&copied, 0));
        assert_eq!(lost.hold(..).unwrap_err().kind(), ErrorKind::DeviceError);
        println!("{}", lost[1].load(Relaxed));
    });
    assert_aborted(ended, "what only the GPU had is lost");
}

/// With checking on, makes the kernel of `stray` fail, after the same work has passed when named.
fn is_caught(stray: fn(&[AtomicU64]) -> Launch) {
    Child::new().env("UVM_CHECK", "1").check(|| {
        let kit = gpu(64);
        let x = kit.numbered(2);
        kit.add(&x, 1).wait().unwrap();
        assert!(is_numbered(&x[..WORDS], 1));
        kit.add(&x, 1).wait().unwrap();
        assert_eq!(
            kit.add_as(stray(&x), 1, &x, 1).wait().unwrap_err().kind(),
            ErrorKind::DeviceError
        );
    });
}

#[test]
#[ignore = "needs a GPU"]
fn checking_catches_a_range_that_was_not_named() {
    is_caught(|x| Launch::new().writes(&x[..WORDS]));
}

#[test]
#[ignore = "needs a GPU"]
fn checking_catches_a_write_to_a_range_named_for_reading() {
    is_caught(|x| Launch::new().reads(x));
}
