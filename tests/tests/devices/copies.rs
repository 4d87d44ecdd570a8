//! Copies and fills, between every kind of memory.

use std::ptr;

use uvm_runtime::internal::cuda::{Context, sys as cu};
use uvm_runtime::{
    Access, Advice, CHUNK_SIZE, DeviceKind, ErrorKind, Event, Launch, Location, Region, Result,
};
use uvm_tests::{DEVICE, WORDS, layout};

use crate::kit::{Kit, is_numbered};

/// Memory on the GPU, and pinned memory, that the program allocates by itself. Neither is freed.
fn cuda_memory(bytes: usize) -> [*mut u8; 2] {
    let (gpu, mut on_card, mut pinned) = (Context::get(0).unwrap(), 0, ptr::null_mut());
    // SAFETY: the calls only write the two variables.
    unsafe {
        gpu.call("allocating", || cu::cuMemAlloc_v2(&mut on_card, bytes)).unwrap();
        gpu.call("pinning", || cu::cuMemHostAlloc(&mut pinned, bytes, 0)).unwrap();
    }
    [ptr::with_exposed_provenance_mut(on_card as usize), pinned.cast()]
}

pub(crate) fn copies_and_fills_agree_with_a_model_on_every_kind_of_memory(kind: DeviceKind) {
    const BYTES: usize = 5 * CHUNK_SIZE;
    let (kit, mut random) = (Kit::new(kind, 4), fastrand::Rng::with_seed(1));
    let mut managed = [(); 3].map(|()| kit.rt.zeroed::<u8>(BYTES).unwrap());
    kit.rt.advise(&managed[2], Advice::ReadMostly).unwrap();
    let (mut host, mut ordinary) = (kit.rt.host_buffer::<u8>(BYTES).unwrap(), vec![0; BYTES]);
    let mut starts = Vec::from(managed.each_mut().map(|buffer| buffer.as_mut_ptr()));
    starts.extend([host.as_mut_ptr(), ordinary.as_mut_ptr()]);
    starts.extend((kind == DeviceKind::Cuda).then(|| cuda_memory(BYTES)).into_iter().flatten());
    let (mut models, mut seen) = (vec![vec![0u8; BYTES]; starts.len()], vec![0u8; BYTES]);
    // SAFETY: each range is allocated, and only this stream uses it. So it is throughout this test.
    starts[3..].iter().for_each(|&start| _ = unsafe { kit.stream.fill(start, BYTES, &[0]) });

    let pairs = (0..starts.len()).flat_map(|to| (0..starts.len()).map(move |from| (to, from)));
    for (to, from) in pairs.filter(|(to, from)| to != from) {
        let moved = Region::new(starts[random.usize(..3)].wrapping_add(CHUNK_SIZE), BYTES / 2);
        kit.stream.prefetch(moved, [Location::Host, DEVICE][random.usize(..2)]).unwrap();

        let pattern = &random.u64(..).to_ne_bytes()[..1 << random.usize(..4)];
        let bytes = random.usize(..BYTES) / pattern.len() * pattern.len();
        let at = random.usize(..=BYTES - bytes);
        // SAFETY: as above.
        unsafe { kit.stream.fill(starts[from].add(at), bytes, pattern) }.unwrap();
        models[from][at..at + bytes].copy_from_slice(&pattern.repeat(bytes / pattern.len()));

        let bytes = [random.usize(..40), random.usize(..BYTES), BYTES][random.usize(..3)];
        let [at, source] = [(); 2].map(|()| random.usize(..=BYTES - bytes));
        // SAFETY: as above.
        unsafe { kit.stream.copy(starts[to].add(at), starts[from].add(source), bytes) }.unwrap();
        let copied = models[from][source..source + bytes].to_vec();
        models[to][at..at + bytes].copy_from_slice(&copied);

        // SAFETY: as above.
        unsafe { kit.stream.copy(seen.as_mut_ptr(), starts[to], BYTES) }.unwrap();
        kit.stream.synchronize().unwrap();
        assert!(seen == models[to], "{bytes} bytes from kind {from} at {source} to {to} at {at}");
    }
    assert!(managed.iter().zip(&models).all(|(buffer, model)| buffer[..] == model[..]));
}

pub(crate) fn a_copy_moves_no_chunk(kind: DeviceKind) {
    let kit = Kit::new(kind, 8);
    let (from, mut to) =
        (uvm_tests::numbered(&kit.rt, 4), kit.rt.zeroed::<u64>(4 * WORDS).unwrap());
    kit.stream.prefetch(&from[WORDS..], DEVICE).unwrap();
    kit.stream.prefetch(&to[3 * WORDS..], Location::Host).unwrap().wait().unwrap();
    let before = kit.rt.counters();
    kit.stream.scope(|s| s.copy(&mut s.lend(&mut to), &from)).unwrap();
    assert_eq!([layout(&kit.rt, &from), layout(&kit.rt, &to)], ["H000", "H00H"]);
    assert_eq!(kit.rt.counters().since(&before).migrations, 0);
    assert!(uvm_tests::is_numbered(&to));
}

pub(crate) fn a_loan_larger_than_the_pool_is_copied_while_it_lasts(kind: DeviceKind) {
    let kit = Kit::new(kind, 2);
    let (mut x, mut seen) = (uvm_tests::numbered(&kit.rt, 6), vec![0u64; 6 * WORDS]);
    let loan = kit.stream.device().lend(&[((&x).into(), Access::Write)]).unwrap();
    let copy_and_clear = kit.stream.scope(|s| {
        let mut x = s.lend(&mut x);
        s.copy(&mut s.lend(&mut seen), x.read());
        s.fill(&mut x, 7);
    });
    copy_and_clear.unwrap();
    drop(loan);
    assert!(uvm_tests::is_numbered(&seen) && x.iter().all(|&word| word == 7));
}

pub(crate) fn a_copy_keeps_its_place_in_the_stream(kind: DeviceKind) {
    let kit = Kit::new(kind, 4);
    let (flags, from, mut to) = (kit.flags(), kit.numbered(1), kit.numbered(1));
    kit.linger(Launch::new(), &flags);
    kit.add(&from, 1);
    // SAFETY: only this stream uses the buffers, and it keeps them allocated.
    let copied =
        unsafe { kit.stream.copy(to.as_mut_ptr().cast(), from.as_ptr().cast(), CHUNK_SIZE) };
    kit.add(&to, 2);
    drop(from);
    assert!(!copied.unwrap().is_finished());
    flags[1].store(1, std::sync::atomic::Ordering::SeqCst);
    kit.stream.synchronize().unwrap();
    assert!(is_numbered(&to, 3));
}

pub(crate) fn a_wrong_copy_or_fill_is_refused(kind: DeviceKind) {
    let kit = Kit::new(kind, 2);
    let mut x = kit.rt.zeroed::<u8>(CHUNK_SIZE).unwrap();
    let (start, stream) = (x.as_mut_ptr(), &kit.stream);
    let freed = kit.rt.zeroed::<u8>(1).unwrap().as_mut_ptr();
    // SAFETY: nothing is queued.
    let refusals: [(Result<Event>, _); 6] = unsafe {
        [
            (stream.copy(start, start.add(7), 8), "overlap"),
            (stream.copy(start, ptr::null(), 8), "no memory has 8 bytes at 0x0"),
            (stream.copy(start, freed, 1), "not in a live allocation"),
            (stream.fill(start.add(1), CHUNK_SIZE, &[0]), "run past the end"),
            (stream.fill(start, 6, &[0; 3]), "1, 2, 4 or 8 bytes, not 3"),
            (stream.fill(start, 6, &[0; 4]), "not a multiple"),
        ]
    };
    for (refusal, why) in refusals {
        let error = refusal.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidValue && error.to_string().contains(why),
            "{error}"
        );
    }
    let error = stream.scope(|s| s.copy(&mut s.lend(&mut x), &[0u8; 3][..])).unwrap_err();
    assert!(error.to_string().contains("the source has 3 elements"), "{error}");
    assert_eq!(layout(&kit.rt, &x), ".");
}
