//! Allocating, and freeing memory that queued work still uses.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use uvm_runtime::{Launch, MIB, Region, Runtime, Status, TIB};
use uvm_tests::{Child, DEVICE, exact, is_numbered, layout, numbered};

use crate::support::{Gate, refused, send};

/// # Safety
///
/// A live, aligned word is at `address`.
unsafe fn word_at(address: usize) -> u64 {
    // SAFETY: passed on to the caller.
    unsafe { ptr::with_exposed_provenance::<u64>(address).read_volatile() }
}

/// Whether the lowest addresses, which a process's first buffer has, are free again.
fn first_addresses_are_free(rt: &Runtime) -> bool {
    rt.zeroed::<u8>(1).unwrap().as_ptr().addr() == rt.addresses().start
}

#[test]
fn a_dropped_buffer_lasts_until_the_kernels_queued_before_have_ended() {
    Child::new().check(|| {
        let rt = exact(2).build().unwrap();
        let stream = rt.stream(0).unwrap();
        for narrow in [false, true] {
            let (x, gate) = (numbered(&rt, 1), Gate::close(&stream));
            let address = x[9..].as_ptr().expose_provenance();
            let launch = if narrow { Launch::new().reads(&x).only_named() } else { Launch::new() };
            // SAFETY: that this is still live is the promise under test.
            stream.launch(launch, 1, move |_| assert_eq!(unsafe { word_at(address) }, 9));
            drop(x);
            assert!(!first_addresses_are_free(&rt));
            drop(gate);
            stream.synchronize().unwrap();
            assert!(first_addresses_are_free(&rt));
        }
    });
}

#[test]
fn a_buffer_may_be_dropped_under_a_queued_prefetch_and_then_frees_its_room() {
    let rt = exact(2).build().unwrap();
    let (x, y, stream) = (numbered(&rt, 2), numbered(&rt, 2), rt.stream(0).unwrap());
    let gate = Gate::close(&stream);
    stream.prefetch(&x, DEVICE).unwrap();
    drop((x, gate));
    stream.synchronize().unwrap();
    send(&rt, &y, DEVICE);
    assert_eq!((layout(&rt, &y).as_str(), rt.counters().evictions), ("00", 0));
}

#[test]
fn a_free_by_address_waits_for_queued_work() {
    let rt = exact(2).build().unwrap();
    let (stream, start) = (rt.stream(0).unwrap(), rt.alloc_raw(8).unwrap().as_ptr());
    let address = start.expose_provenance();
    let event = stream.launch(Launch::new(), 1, move |_| {
        thread::sleep(Duration::from_millis(20));
        // SAFETY: the free waits for this kernel.
        assert_eq!(unsafe { word_at(address) }, 0);
    });
    // SAFETY: only queued work uses it.
    unsafe { rt.free_raw(start) }.unwrap();
    assert_eq!(event.status(), Status::Complete);
}

#[test]
fn a_free_inside_a_kernel_is_deferred() {
    Child::new().check(|| {
        let rt = exact(2).build().unwrap();
        let (stream, seen) = (rt.stream(0).unwrap(), Arc::new(AtomicU64::new(0)));
        let raw = rt.alloc_raw(8).unwrap().as_ptr().expose_provenance();
        let typed = numbered(&rt, 1);
        let (ninth, typed) = (typed[9..].as_ptr().expose_provenance(), Mutex::new(Some(typed)));
        let (inside, sum) = (rt.clone(), Arc::clone(&seen));
        // SAFETY: both frees are put off until this kernel has ended.
        stream.launch(Launch::new(), 1, move |_| unsafe {
            inside.free_raw(ptr::with_exposed_provenance_mut(raw)).unwrap();
            drop(typed.lock().unwrap().take());
            sum.store(word_at(raw) + word_at(ninth), Ordering::Relaxed);
        });
        stream.synchronize().unwrap();
        assert!(seen.load(Ordering::Relaxed) == 9 && first_addresses_are_free(&rt));
    });
}

#[test]
fn only_the_start_of_a_live_raw_allocation_can_be_freed() {
    let rt = exact(1).build().unwrap();
    let (start, mut owned) = (rt.alloc_raw(3 * MIB).unwrap().as_ptr(), numbered(&rt, 1));
    // SAFETY: nothing uses the raw allocation, and the other calls free nothing.
    let free = |pointer| unsafe { rt.free_raw(pointer) };
    for pointer in [start.wrapping_add(2 * MIB), owned.as_mut_ptr().cast()] {
        refused(free(pointer), -30, "not the start");
    }
    assert_eq!(layout(&rt, Region::new(start, 4 * MIB)), "..");
    free(start).unwrap();
    refused(free(start), -30, "has not freed");
    assert!(is_numbered(&owned));
}

#[test]
fn impossible_sizes_are_errors() {
    Child::new().check(|| {
        let rt = exact(1).build().unwrap();
        for bytes in [0, 3 * TIB + 1, usize::MAX] {
            refused(rt.alloc_raw(bytes), -61, "");
        }
        refused(rt.zeroed::<u64>(usize::MAX / 4), -61, "overflow");
        refused(rt.alloc_with(3 * TIB, |_| 0u8), -6, "memory");
        let _most = rt.zeroed::<u8>(2 * TIB).unwrap();
        refused(rt.zeroed::<u8>(2 * TIB), -5, "");
        assert!(rt.zeroed::<u64>(0).unwrap().is_empty());
    });
}

#[test]
fn a_buffer_outlives_every_handle_to_its_runtime() {
    let rt = exact(2).build().unwrap();
    let x = numbered(&rt, 2);
    send(&rt, &x, DEVICE);
    drop(rt);
    assert!(is_numbered(&x));
}
