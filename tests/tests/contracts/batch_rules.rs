//! The arguments of the raw batched prefetch. Breaking any rule refuses the whole batch.

use std::ffi::c_void;
use std::ptr::null;

use uvm_runtime::{
    CHUNK_SIZE, DEFAULT_BASE, Event, MIB, Managed, RawLocation, Result, Runtime, Stream, TIB,
};
use uvm_tests::{Child, WORDS, exact, is_numbered, layout, numbered};

use crate::support::{Gate, refused};

const HOST: RawLocation = RawLocation { kind: 2, id: 0 };

const fn device(id: i32) -> RawLocation {
    RawLocation { kind: 1, id }
}

#[derive(Clone)]
struct Call {
    pointers: Vec<usize>,
    sizes: Vec<usize>,
    locations: Vec<RawLocation>,
    starts: Vec<usize>,
    flags: u64,
}

impl Call {
    /// One entry for each chunk of `buffer`, and each location with its start.
    fn new(buffer: &Managed<u64>, locations: &[(usize, RawLocation)]) -> Self {
        let pointers: Vec<usize> =
            buffer.chunks(WORDS).map(|chunk| chunk.as_ptr().addr()).collect();
        let (starts, locations) = locations.iter().copied().unzip();
        Self { sizes: vec![CHUNK_SIZE; pointers.len()], pointers, locations, starts, flags: 0 }
    }

    fn one(pointer: usize, size: usize, location: RawLocation) -> Self {
        let (pointers, sizes) = (vec![pointer], vec![size]);
        Self { pointers, sizes, locations: vec![location], starts: vec![0], flags: 0 }
    }

    fn submit(&self, stream: &Stream) -> Result<Event> {
        self.submit_without(stream, "")
    }

    /// Passes null for the array `missing`.
    fn submit_without(&self, stream: &Stream, missing: &str) -> Result<Event> {
        fn array<T>(items: &[T], missing: bool) -> *const T {
            if missing { null() } else { items.as_ptr() }
        }
        assert!(
            self.sizes.len() >= self.pointers.len() && self.starts.len() >= self.locations.len()
        );
        // SAFETY: each array is null or as long as its count.
        unsafe {
            stream.prefetch_batch_raw(
                array(&self.pointers, missing == "pointers").cast::<*const c_void>(),
                array(&self.sizes, missing == "sizes"),
                self.pointers.len(),
                array(&self.locations, missing == "locations"),
                array(&self.starts, missing == "starts"),
                self.locations.len(),
                self.flags,
            )
        }
    }
}

#[test]
fn each_location_applies_from_its_start_to_the_next() {
    let rt = exact(10).thread_device(20 * MIB).build().unwrap();
    let (x, stream) = (numbered(&rt, 10), rt.stream(0).unwrap());
    let each = (0..10).map(|entry| (entry, [HOST, device(0)][entry % 2])).collect();
    let cases: [(Vec<_>, _); 4] = [
        (vec![(0, device(0)), (6, device(1))], "0000001111"),
        (vec![(0, device(1))], "1111111111"),
        (vec![(0, HOST), (1, device(0)), (9, HOST)], "H00000000H"),
        (each, "H0H0H0H0H0"),
    ];
    for (locations, expected) in cases {
        Call::new(&x, &locations).submit(&stream).unwrap();
        stream.synchronize().unwrap();
        assert_eq!(layout(&rt, &x), expected);
    }
    assert!(is_numbered(&x));
}

#[test]
fn an_unaligned_entry_covers_every_chunk_that_it_overlaps() {
    let rt = exact(4).build().unwrap();
    let (x, stream) = (numbered(&rt, 4), rt.stream(0).unwrap());
    let call = Call::one(x.as_ptr().addr() + CHUNK_SIZE + 1, CHUNK_SIZE, device(0));
    call.submit(&stream).unwrap().wait().unwrap();
    assert_eq!(layout(&rt, &x), "H00H");
}

#[test]
fn an_entry_may_use_the_rounding_of_its_allocation() {
    let rt = exact(4).build().unwrap();
    let x = rt.alloc_from(&[7u8; 100]).unwrap();
    let call = Call::one(x.as_ptr().addr(), CHUNK_SIZE, device(0));
    call.submit(&rt.stream(0).unwrap()).unwrap().wait().unwrap();
    assert_eq!(layout(&rt, &x), "0");
}

#[test]
fn the_arrays_can_be_reused_at_once() {
    let rt = exact(4).build().unwrap();
    let (x, stream) = (numbered(&rt, 3), rt.stream(0).unwrap());
    let gate = Gate::close(&stream);
    let mut call = Call::new(&x, &[(0, device(0)), (2, HOST)]);
    let event = call.submit(&stream).unwrap();
    call.pointers.fill(0);
    call.sizes.fill(1);
    call.locations.fill(HOST);
    call.starts.fill(9);
    drop(gate);
    event.wait().unwrap();
    assert_eq!(layout(&rt, &x), "00H");
}

#[test]
fn a_broken_rule_refuses_the_whole_batch_and_is_named() {
    // In a process of its own, no other test takes the addresses that are freed here.
    Child::new().check(|| {
        let (rt, other) = (exact(4).build().unwrap(), exact(1).build().unwrap());
        let (x, neighbour, foreign) = (numbered(&rt, 4), numbered(&rt, 1), numbered(&other, 1));
        assert_eq!(neighbour.as_ptr(), x.as_ptr_range().end);
        let pinned = rt.host_buffer::<u64>(WORDS).unwrap();
        let freed = numbered(&rt, 1).as_ptr().addr();
        let (stream, ordinary) = (rt.stream(0).unwrap(), vec![0u8; CHUNK_SIZE]);

        let valid = Call::new(&x, &[(0, device(0)), (2, device(0))]);
        let check = |words: &str, change: &dyn Fn(&mut Call)| {
            let mut call = valid.clone();
            change(&mut call);
            refused(call.submit(&stream), -30, words);
        };
        for pointer in [0, DEFAULT_BASE - 1, DEFAULT_BASE + 3 * TIB, usize::MAX] {
            let words = format!("entry 3: pointer {pointer:#x} is outside");
            check(&words, &|call| call.pointers[3] = pointer);
        }
        check("entry 1: pointer", &|call| call.pointers[1] = ordinary.as_ptr().addr());
        for pointer in [freed, foreign.as_ptr().addr(), DEFAULT_BASE + TIB] {
            let words = format!("entry 2: {pointer:#x} is not in a live allocation");
            check(&words, &|call| call.pointers[2] = pointer);
        }
        let words = format!("entry 3: {:#x} is force-host", pinned.as_ptr().addr());
        check(&words, &|call| call.pointers[3] = pinned.as_ptr().addr());
        check("entry 3: 2097152 bytes at", &|call| call.pointers[3] += 1);
        check("run past the end of their allocation", &|call| call.sizes[3] *= 2);
        check("run past the end of their allocation", &|call| call.sizes[0] = 3 * TIB);

        for size in [1, 4096, 3 * MIB] {
            let words = format!("entry 1: size {size} is not a multiple of 2 MiB");
            check(&words, &|call| call.sizes[1] = size);
        }
        for size in [0, 3 * TIB + CHUNK_SIZE, usize::MAX - (CHUNK_SIZE - 1)] {
            let words = format!("entry 3: size {size} is not above 0 and at most 3 TiB");
            check(&words, &|call| call.sizes[3] = size);
        }

        check("the first start must be 0", &|call| call.starts[0] = 1);
        check("location 1: start 0 is invalid: starts must rise", &|call| call.starts[1] = 0);
        check("location 2: start 1 is invalid: starts must rise", &|call| {
            call.locations.push(HOST);
            call.starts.push(1);
        });
        for start in [4, usize::MAX] {
            check("must be below the count", &|call| call.starts[1] = start);
        }
        check("1 to count locations, not 0", &|call| call.locations.clear());
        check("not 2 for a count of 1", &|call| call.pointers.truncate(1));
        check("for a count of 0", &|call| call.pointers.clear());
        check("for a count of 0", &|call| (call.pointers, call.locations) = (vec![], vec![]));

        for flags in [1, 1 << 32, 1 << 63] {
            check("flags must be 0", &|call| call.flags = flags);
        }
        for id in [1, -1, i32::MAX, i32::MIN] {
            let words = format!("location 1: there is no device {id}");
            check(&words, &|call| call.locations[1] = device(id));
        }
        for kind in [0, 3] {
            check("is neither device", &|call| call.locations[1].kind = kind);
        }
        for array in ["pointers", "sizes", "locations", "starts"] {
            refused(valid.submit_without(&stream, array), -30, &format!("{array} is null"));
        }

        assert!(stream.is_idle());
        stream.synchronize().unwrap();
        assert_eq!((layout(&rt, &x).as_str(), rt.counters().migrations), ("HHHH", 0));
        assert_eq!(rt.query(&x[..WORDS]).unwrap().last_prefetch, None);
        valid.submit(&stream).unwrap().wait().unwrap();
        assert_eq!(layout(&rt, &x), "0000");
    });
}

#[test]
fn an_entry_of_3_tib_fills_a_device_but_is_too_much_for_the_host() {
    Child::new().check(|| {
        let rt = exact(2).build().unwrap();
        let (all, stream) = (rt.zeroed::<u8>(3 * TIB).unwrap(), rt.stream(0).unwrap());
        refused(Call::one(DEFAULT_BASE, 3 * TIB, HOST).submit(&stream), -6, "memory");
        assert_eq!(layout(&rt, &all[..3 * CHUNK_SIZE]), "...");

        Call::one(DEFAULT_BASE, 3 * TIB, device(0)).submit(&stream).unwrap();
        stream.synchronize().unwrap();
        assert_eq!(layout(&rt, &all[..3 * CHUNK_SIZE]), "00.");
    });
}

#[test]
fn a_batch_is_refused_if_a_device_would_take_more_memory_than_the_host_has() {
    Child::new().check(|| {
        let rt = Runtime::builder().thread_device(3 * TIB).build().unwrap();
        let _all = rt.zeroed::<u8>(3 * TIB).unwrap();
        let call = Call::one(DEFAULT_BASE, 3 * TIB, device(0));
        refused(call.submit(&rt.stream(0).unwrap()), -6, "memory");
    });
}
