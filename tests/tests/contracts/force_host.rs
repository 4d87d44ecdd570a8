//! Buffers that stay on the host, the flags that make them, and what devices report.

use std::io::{Read, Write};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};

use uvm_runtime::{
    Access, Advice, BufferFlags, Counters, MIB, RawBuffer, Result, Runtime, ThreadDevice,
};
use uvm_tests::{Child, DEVICE, WORDS, eventually, exact, layout, numbered, present_pages};

use crate::support::{Gate, on_device, refused, touch};

const USE: u64 = 1 << 3;
const COPY: u64 = 1 << 5;
const FORCE: u64 = 1 << 20;

#[repr(align(4096))]
struct Page([u8; 4096]);

/// A runtime whose largest cache line, 256 bytes, is neither its first device's nor its last's.
fn mixed_lines() -> Runtime {
    let device = |line| ThreadDevice::new(4 * MIB).cache_line(line);
    Runtime::builder().device(device(64)).device(device(256)).device(device(128)).build().unwrap()
}

/// The caller drops the buffer before `host`.
fn create(rt: &Runtime, flags: u64, size: usize, host: Option<&mut [u8]>) -> Result<RawBuffer> {
    let host = host.map_or(null_mut(), |host| host[..size].as_mut_ptr());
    // SAFETY: `host` is null or has `size` bytes.
    unsafe { rt.create_buffer(BufferFlags::from_bits(flags), size, host) }
}

fn bytes(buffer: &RawBuffer) -> Vec<u8> {
    // SAFETY: nothing is writing to the buffer.
    unsafe { std::slice::from_raw_parts(buffer.as_ptr(), buffer.size()) }.to_vec()
}

#[test]
fn the_flags_have_opencls_values() {
    let flags =
        [BufferFlags::USE_HOST_POINTER, BufferFlags::COPY_HOST_POINTER, BufferFlags::FORCE_HOST];
    assert_eq!(flags.map(BufferFlags::bits), [USE, COPY, FORCE]);
}

#[test]
fn kernels_reach_it_in_place() {
    let rt = exact(1).build().unwrap();
    let mut x = rt.host_buffer::<u64>(3 * WORDS).unwrap();
    assert!(on_device(&rt, 0, || x.iter().all(|&word| word == 0)));
    let stream = rt.stream(0).unwrap();
    stream.scope(|s| s.launch(s.lend(&mut x).tiles(1000), |_, tile| tile.fill(7))).unwrap();
    assert!(x.iter().all(|&word| word == 7));
    assert_eq!((layout(&rt, &x).as_str(), rt.counters()), ("HHH", Counters::default()));
    assert!(rt.query(&x).unwrap().force_host);
}

#[test]
fn no_prefetch_advice_discard_loan_or_eviction_moves_it() {
    let rt = exact(2).build().unwrap();
    let mut x = rt.host_buffer_from(&vec![7u64; WORDS]).unwrap();
    let (stream, pages) = (rt.stream(0).unwrap(), present_pages(&x));
    refused(stream.prefetch(&x, DEVICE), -30, "force-host");
    for advice in [Advice::ReadMostly, Advice::PreferredLocation(DEVICE), Advice::AccessedBy(0)] {
        refused(rt.advise(&x, advice), -30, "force-host");
    }
    refused(stream.scope(|s| s.discard(&mut s.lend(&mut x))), -30, "force-host");
    let _loan = stream.device().lend(&[((&x).into(), Access::Write)]).unwrap();

    let crowd = numbered(&rt, 5);
    on_device(&rt, 0, || [&x[..], &crowd, &x].map(touch));
    assert_eq!((rt.counters().evictions, rt.counters().bytes_to_device), (3, 10 * MIB as u64));
    assert_eq!((layout(&rt, &x).as_str(), present_pages(&x)), ("H", pages));
    assert!(x.iter().all(|&word| word == 7));
}

#[test]
fn system_calls_on_it_always_work() {
    Child::new().unprivileged().check(|| {
        let rt = exact(2).user_mode_only(true).build().unwrap();
        let (mut x, stream) = (rt.host_buffer::<u8>(6 * MIB).unwrap(), rt.stream(0).unwrap());
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        // From memory that a kernel wrote to memory that nothing has touched, while a kernel runs.
        on_device(&rt, 0, || x[..5].copy_from_slice(b"hello"));
        let _gate = Gate::close(&stream);
        writer.write_all(&x[..5]).unwrap();
        reader.read_exact(&mut x[4 * MIB - 2..][..5]).unwrap();
        assert_eq!(&x[4 * MIB - 2..][..5], b"hello");
    });
}

#[test]
fn use_host_pointer_is_the_callers_own_memory() {
    let (rt, mut page) = (mixed_lines(), Page([1; 4096]));
    let address = page.0[256..].as_ptr();
    let mut x = rt.use_host_memory(&mut page.0[256..768]).unwrap();
    assert_eq!((x.as_ptr(), x.len()), (address, 512));
    assert!(rt.query(&x).unwrap().force_host);
    refused(rt.stream(0).unwrap().prefetch(&x, DEVICE), -30, "force-host");
    on_device(&rt, 1, || x.iter_mut().for_each(|byte| *byte += 1));
    drop(x);
    assert_eq!([255, 256, 767, 768].map(|index| page.0[index]), [1, 2, 2, 1]);

    let raw = create(&rt, FORCE | USE, 512, Some(&mut page.0[256..])).unwrap();
    assert!(raw.as_ptr().cast_const() == address && raw.is_force_host());
}

#[test]
fn use_host_pointer_needs_the_largest_cache_line() {
    let (rt, mut page) = (mixed_lines(), Page([0; 4096]));
    for less in [1, 64, 128] {
        refused(create(&rt, FORCE | USE, 256, Some(&mut page.0[less..])), -37, "256 bytes");
        refused(create(&rt, FORCE | USE, 256 + less, Some(&mut page.0)), -61, "256 bytes");
        refused(rt.use_host_memory(&mut page.0[less..][..256]), -37, "not aligned");
        refused(rt.use_host_memory(&mut page.0[..less]), -61, "not a multiple");
    }
    let small =
        Runtime::builder().device(ThreadDevice::new(2 * MIB).cache_line(32)).build().unwrap();
    create(&small, FORCE | USE, 32, Some(&mut page.0[32..])).unwrap();
}

#[test]
fn memory_that_migrates_cannot_pass_for_force_host() {
    let (rt, other) = (mixed_lines(), mixed_lines());
    for owner in [&rt, &other] {
        refused(rt.use_host_memory(&mut numbered(owner, 1)), -37, "");
    }
}

#[test]
fn copy_host_pointer_fills_a_buffer_of_its_own() {
    let (rt, mut source) = (mixed_lines(), *b"an odd size at an odd address");
    for flags in [FORCE | COPY, COPY] {
        let buffer = create(&rt, flags, 3, Some(&mut source[3..])).unwrap();
        source[3..6].reverse();
        assert_eq!((bytes(&buffer), buffer.is_force_host()), (b"odd".to_vec(), flags != COPY));
        source[3..6].reverse();
    }
}

#[test]
fn bad_sizes_flags_and_pointers_are_refused() {
    let (rt, mut page) = (mixed_lines(), Page([0; 4096]));
    for force in [FORCE, 0] {
        refused(create(&rt, force, 0, None), -61, "size 0");
        refused(create(&rt, force, usize::MAX, None), -61, "");
        refused(create(&rt, force | USE | COPY, 256, Some(&mut page.0)), -30, "combined");
        refused(create(&rt, force, 256, Some(&mut page.0)), -37, "needs use-host-pointer");
        refused(create(&rt, force | 1 << 40, 256, None), -30, "unknown");
        for pointer in [USE, COPY] {
            refused(create(&rt, force | pointer, 256, None), -37, "null");
            refused(create(&rt, force | pointer, 0, Some(&mut page.0)), -61, "size 0");
        }
    }
    refused(rt.host_buffer::<u8>(0), -61, "size 0");
    refused(rt.host_buffer::<u64>(usize::MAX), -61, "overflow");
}

#[test]
fn a_sub_buffer_shares_its_parents_memory_and_placement() {
    let rt = mixed_lines();
    for flags in [FORCE | COPY, COPY] {
        let parent = create(&rt, flags, 10, Some(&mut b"0123456789".to_owned())).unwrap();
        let child = parent.sub_buffer(BufferFlags::NONE, 3, 7).unwrap();
        let grandchild = child.sub_buffer(BufferFlags::NONE, 2, 2).unwrap();
        assert_eq!(grandchild.as_ptr(), parent.as_ptr().wrapping_add(5));
        assert_eq!(rt.query(&grandchild).unwrap().force_host, flags != COPY);
        drop((parent, child));
        assert_eq!(bytes(&grandchild), b"56");
    }
    let mut typed = rt.host_buffer::<u32>(4).unwrap();
    let mut part = typed.sub_buffer(1..3).unwrap();
    on_device(&rt, 0, || part.fill(9));
    drop(part);
    assert_eq!(*typed, [0, 9, 9, 0]);
}

#[test]
fn a_sub_buffer_names_no_placement_and_stays_in_bounds() {
    let rt = mixed_lines();
    let parent = create(&rt, FORCE, 100, None).unwrap();
    refused(parent.sub_buffer(BufferFlags::FORCE_HOST, 0, 10), -30, "placement");
    for (origin, size) in [(0, 101), (100, 1), (99, 2), (usize::MAX, 2), (2, usize::MAX)] {
        refused(parent.sub_buffer(BufferFlags::NONE, origin, size), -30, "out of bounds");
    }
    refused(parent.sub_buffer(BufferFlags::NONE, 10, 0), -61, "size 0");
    let child = parent.sub_buffer(BufferFlags::NONE, 0, 10).unwrap();
    refused(child.sub_buffer(BufferFlags::NONE, 5, 6), -30, "out of bounds");

    let mut typed = rt.host_buffer::<u32>(4).unwrap();
    refused(typed.sub_buffer(2..5), -30, "out of bounds");
    refused(typed.sub_buffer(2..2), -61, "size 0");
}

#[test]
fn each_device_reports_its_cache_line() {
    let rt = mixed_lines();
    let lines: Vec<u64> = rt.devices().map(|device| device.query(0x101D).unwrap()).collect();
    assert_eq!((lines, rt.host_alignment()), (vec![64, 256, 128], 256));
    refused(rt.device(0).unwrap().query(0x101C), -30, "0x101c");
    refused(rt.device(3), -30, "no device 3");
}

#[test]
fn the_concurrent_atomics_that_a_device_reports_are_real() {
    let rt = exact(1).build().unwrap();
    assert_eq!(rt.device(0).unwrap().query(0x4190), Ok(1 | 2 | 4 | 8));
    let shared = rt.host_buffer::<AtomicU64>(2).unwrap();
    let (arrivals, total) = (&shared[0], &shared[1]);
    let add = || {
        arrivals.fetch_add(1, Ordering::Relaxed);
        eventually(|| arrivals.load(Ordering::Relaxed) == 2);
        (0..200_000).for_each(|_| _ = total.fetch_add(1, Ordering::Relaxed));
    };
    let both = rt.stream(0).unwrap().scope(|s| {
        s.launch(1, |_, ()| add());
        add();
    });
    assert_eq!((both, total.load(Ordering::Relaxed)), (Ok(()), 400_000));
}
