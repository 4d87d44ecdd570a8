//! What only the simulated driver can show: calls that fail, a full card, and exact use of memory.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use uvm_runtime::cuda::{Geometry, Params};
use uvm_runtime::{Access, CHUNK_SIZE, DeviceKind, ErrorKind, Launch, Location, Managed, Runtime};
use uvm_tests::{Child, DEVICE, Simulator, WORDS, layout};

use crate::kit::{Kit, is_numbered};

fn simulated(test: impl FnOnce(Simulator)) {
    Child::new().unprivileged().check(|| test(Simulator::get()));
}

/// The calls that were made since the counts were `before`, each as its name and its number.
fn calls_since(driver: Simulator, before: &BTreeMap<String, u64>) -> Vec<(String, u64)> {
    // These fail only once the context is dead, and a caller can do nothing about it.
    let infallible = [
        "cuCtxPushCurrent",
        "cuCtxPopCurrent",
        "cuMemUnmap",
        "cuMemHostUnregister",
        "cuThreadExchangeStreamCaptureMode",
    ];
    let mut calls = Vec::new();
    for (name, total) in driver.calls().into_iter().filter(|call| !infallible.contains(&&*call.0)) {
        let count = total - before.get(&name).unwrap_or(&0);
        // The number of polls depends on timing, and can be large.
        let count = if name.ends_with("Query") { count.min(4) } else { count };
        calls.extend((1..=count).map(|nth| (name.clone(), nth)));
    }
    calls
}

/// Launches, prefetches, evicts and holds on a pool of two chunks, and goes on after any error.
/// Afterwards every word must show each launch that succeeded, and all or none of one that failed.
/// Returns whether anything failed. `disarm` is called before the checks.
fn migrate_and_check(kit: &Kit, x: &Managed<AtomicU64>, disarm: impl FnOnce()) -> bool {
    let fresh = kit.rt.zeroed::<AtomicU64>(WORDS).unwrap();
    let parts = [&x[..2 * WORDS], &x[2 * WORDS..], &fresh];
    let finish = || kit.stream.synchronize().is_ok();
    let add = |part| (kit.add(part, 1), finish()).1;
    let prefetch = |part, to| kit.stream.prefetch(part, to).is_ok() & finish();

    // This one reaches a chunk in place, which the prefetch after it takes to the GPU.
    let (first, spilled) = (add(parts[0]), (kit.add_every(WORDS, x, 0), finish()).1);
    let moved = prefetch(parts[1], DEVICE);
    let added = [first, add(parts[1]), add(parts[2])];
    let returned = prefetch(parts[1], Location::Host) & fresh.hold(..).is_ok();
    disarm();

    for (part, (start, step), added) in [
        (parts[0], (0, 1), added[0]),
        (parts[1], (2 * WORDS, 1), added[1]),
        (parts[2], (0, 0), added[2]),
    ] {
        let is_raised_by = |amount| {
            let expected = |index| (start + index * step + amount) as u64;
            part.iter().enumerate().all(|(index, word)| word.load(Relaxed) == expected(index))
        };
        assert!(is_raised_by(1) || !added && is_raised_by(0));
    }
    !(moved && returned && spilled && added == [true; 3])
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_failure_at_any_driver_call_loses_nothing() {
    simulated(|driver| {
        let setup = || {
            let kit = Kit::new(DeviceKind::Cuda, 2);
            (kit.numbered(3), kit)
        };
        let (x, kit) = setup();
        let (before, mut calls) = (driver.calls(), Vec::new());
        assert!(!migrate_and_check(&kit, &x, || calls = calls_since(driver, &before)));

        let mut noticed = 0;
        for (name, nth) in calls {
            println!("call {nth} of {name} fails");
            let (x, kit) = setup();
            driver.fail(&name, nth, Simulator::UNKNOWN_ERROR);
            noticed += usize::from(migrate_and_check(&kit, &x, || _ = driver.heal()));
            // The device works as before.
            assert!(!migrate_and_check(&kit, &kit.numbered(3), || ()));
        }
        assert!(noticed >= 20, "only {noticed} failures were reported");
    });
}

/// A touch cannot return an error, so it tries again.
#[test]
#[ignore = "needs the simulated driver"]
fn a_touch_outlasts_a_failure_at_any_call_of_its_fault() {
    simulated(|driver| {
        let kit = Kit::new(DeviceKind::Cuda, 1);
        let x = kit.numbered(1);
        let touch = |added, arm: &dyn Fn()| {
            kit.add(&x, 1).wait().unwrap();
            arm();
            let before = driver.calls();
            assert!(is_numbered(&x, added));
            calls_since(driver, &before)
        };
        let calls = touch(1, &|| ());
        assert!(calls.iter().any(|(name, _)| name.starts_with("cuMemcpy")), "{calls:?}");
        for (added, (name, nth)) in (2..).zip(calls) {
            println!("call {nth} of {name} fails");
            touch(added, &|| driver.fail(&name, nth, Simulator::UNKNOWN_ERROR));
            driver.heal();
        }
    });
}

#[test]
#[ignore = "needs the simulated driver"]
fn when_the_card_runs_out_of_memory_work_goes_on_in_place_with_one_warning() {
    let ended = Child::new().unprivileged().run(|| {
        let (driver, kit) = (Simulator::get(), Kit::new(DeviceKind::Cuda, 8));
        let (small, x) = (kit.numbered(1), kit.numbered(4));
        // The stream has not launched anything yet.
        driver.leave_free(0);
        kit.add(&small, 1).wait().unwrap();
        kit.stream.prefetch(&x, DEVICE).unwrap().wait().unwrap();
        drop(kit.stream.device().lend(&[((&x).into(), Access::Write)]).unwrap());
        assert_eq!([layout(&kit.rt, &small), layout(&kit.rt, &x)], ["H", "HHHH"]);

        let mut added = 0;
        for (free, expected) in [(2, "00HH"), (4, "0000")] {
            driver.leave_free(free * CHUNK_SIZE);
            // The pool asks the card again after a while.
            while layout(&kit.rt, &x) != expected {
                added += kit.add(&x, 1).wait().map(|()| 1).unwrap();
                thread::sleep(Duration::from_millis(20));
            }
        }
        assert!(is_numbered(&x, added) && is_numbered(&small, 1));
    });
    assert!(ended.status.success() && ended.output.matches("uvm: ").count() == 1, "{ended:?}");
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_living_runtime_gives_back_the_gpu_memory_that_it_has_emptied() {
    simulated(|driver| {
        let kit = Kit::new(DeviceKind::Cuda, 8);
        let (kept, freed, taken_back) = (kit.numbered(1), kit.numbered(3), kit.numbered(4));
        [&kept, &freed, &taken_back].iter().for_each(|words| kit.add(words, 1).wait().unwrap());
        drop(freed);
        assert_eq!(driver.bytes_in_use() / CHUNK_SIZE, 5);
        assert!(is_numbered(&taken_back, 1));
        while driver.bytes_in_use() / CHUNK_SIZE > 1 {
            thread::sleep(Duration::from_millis(20));
        }
        kit.add(&taken_back, 1).wait().unwrap();
        assert!(is_numbered(&kept, 1) && is_numbered(&taken_back, 2));
    });
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_discard_unpins_what_was_in_place() {
    simulated(|driver| {
        let kit = Kit::with(Runtime::builder().cuda_device(CHUNK_SIZE).warm_reserve(0));
        let mut x = kit.numbered(4);
        kit.add(&x, 1).wait().unwrap();
        x.discard(..).unwrap();
        while driver.bytes_registered() > 0 {
            thread::sleep(Duration::from_millis(20));
        }
        assert_eq!(kit.sum(&x), 0);
    });
}

/// The simulated driver ends the context if a mapping that the kernel uses changes in any way.
#[test]
#[ignore = "needs the simulated driver"]
fn migration_leaves_the_mappings_of_a_running_kernel_alone() {
    simulated(|driver| {
        let kit = Kit::new(DeviceKind::Cuda, 3);
        let (other, x) = (kit.sibling(), kit.numbered(4));
        let used = kit.rt.zeroed::<AtomicU64>(WORDS).unwrap();
        let linger =
            ("linger", Geometry::new(1, 1), Params::new().pointer(used.as_ptr()).control());
        let running = kit.launch(Launch::new().writes(&used), linger, 1, |_| ());
        while driver.count("cuLaunchKernel") == 0 {
            assert!(!running.is_finished(), "{:?}", running.status());
            thread::yield_now();
        }
        // Nothing may panic before the kernel is cancelled, because unwinding would wait for it.
        let added = x.chunks(2 * WORDS).try_for_each(|half| other.add(half, 1).wait());
        let prefetched = other.stream.prefetch(&used, Location::Host).map(drop);
        let is_right = is_numbered(&x, 1);
        running.cancel().unwrap();
        assert_eq!(running.wait().unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!((added, prefetched, is_right), (Ok(()), Ok(()), true));
    });
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_capacity_must_fit_the_card() {
    simulated(|driver| {
        driver.set_card_size(8 * CHUNK_SIZE);
        let build = |chunks| Runtime::builder().cuda_device(chunks * CHUNK_SIZE).build();
        assert_eq!(build(9).unwrap_err().kind(), ErrorKind::OutOfDeviceMemory);
        assert!(build(8).is_ok());
    });
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_pool_stays_within_its_capacity_and_a_runtime_gives_everything_back() {
    simulated(|driver| {
        let kit = Kit::new(DeviceKind::Cuda, 4);
        let x = kit.numbered(12);
        for slice in x.chunks(3 * WORDS) {
            kit.add(slice, 1).wait().unwrap();
            // A stream's control block takes a few bytes more.
            assert!((3..=4).contains(&(driver.bytes_in_use() / CHUNK_SIZE)));
        }
        assert!(is_numbered(&x, 1) && driver.bytes_registered() >= 12 * CHUNK_SIZE);
        assert_eq!(driver.count("cuLaunchKernel"), 4);
        drop((x, kit));
        // Frames are unpinned in the background. If some never are, the child's watchdog ends this.
        while driver.bytes_in_use() >= CHUNK_SIZE || driver.bytes_registered() > 0 {
            thread::sleep(Duration::from_millis(1));
        }
    });
}

#[test]
#[ignore = "needs the simulated driver"]
fn the_environment_sets_up_the_card_and_its_failures() {
    let child = Child::new().env("SIM_CUDA_CARD_MIB", "64").env("SIM_CUDA_TAKEN_MIB", "32");
    child.env("SIM_CUDA_FAIL", "cuInit:1:100").check(|| {
        let build = || Runtime::builder().device(uvm_runtime::CudaDevice::new(0)).build();
        assert_eq!(build().unwrap_err().kind(), ErrorKind::DeviceNotFound);
        // The default capacity of a small card is half of what is free.
        assert_eq!(build().unwrap().device(0).unwrap().capacity(), 16 << 20);
    });
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_runtime_that_ends_beside_anothers_kernel_leaves_nothing_pinned() {
    simulated(|driver| {
        let [ending, busy] = [(); 2].map(|()| Kit::new(DeviceKind::Cuda, 2));
        let (x, flags) = (ending.numbered(6), busy.flags());
        ending.add(&x, 1).wait().unwrap();
        // While this runs, the chunks that were reached in place cannot be given back.
        let running = busy.linger(Launch::new().only_named(), &flags);
        drop(x);
        let dropping = thread::spawn(move || drop(ending));
        flags[1].store(1, Relaxed);
        running.wait().unwrap();
        dropping.join().unwrap();
        // If some frames stay pinned, the child's watchdog ends this.
        while driver.bytes_registered() >= CHUNK_SIZE {
            thread::sleep(Duration::from_millis(1));
        }
    });
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_driver_that_refuses_the_addresses_is_reported_exactly() {
    Child::new().env("SIM_CUDA_IGNORE_HINTS", "1").check(|| {
        let rt = Runtime::builder().cuda_device(CHUNK_SIZE).build().unwrap();
        let error = rt.zeroed::<u8>(1).unwrap_err().to_string();
        assert!(
            error.contains("(CUDA 13.0) was asked twice for 64 GiB at 0x90000000000"),
            "{error}"
        );
    });
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_library_called_libcuda_so_is_not_taken_for_the_driver() {
    let directory = tempfile::tempdir().unwrap();
    let stub = directory.path().join("libcuda.so");
    let mut cc = std::process::Command::new("cc");
    assert!(cc.args(["-shared", "-xc", "/dev/null", "-o"]).arg(stub).status().unwrap().success());
    let usual = std::env::var("LD_LIBRARY_PATH").unwrap();
    let child =
        Child::new().env("LD_LIBRARY_PATH", format!("{}:{usual}", directory.path().display()));
    child.check(|| {
        std::fs::remove_dir_all(&directory).unwrap();
        let kit = Kit::new(DeviceKind::Cuda, 1);
        assert_eq!(kit.sum(&kit.numbered(1)[..4]), 6);
    });
}
