//! The order of work, and the calls that wait for it.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{ptr, thread};

use crate::gpu::*;

const LEGACY: cu::CUstream = ptr::without_provenance_mut(1);
const PER_THREAD: cu::CUstream = ptr::without_provenance_mut(2);
/// Long enough for a call that does not wait to have returned.
const GRACE: Duration = Duration::from_millis(200);

fn zero_on_card(gpu: &Gpu) -> u64 {
    let at = get!(cuMemAlloc_v2(8));
    assert_eq!(gpu.fill(at, 0, 8), OK);
    at
}

fn id(stream: cu::CUstream) -> u64 {
    let mut id = 0;
    assert_eq!(call!(cuStreamGetId(stream, &mut id)), OK);
    id
}

#[test]
#[ignore = "needs a GPU"]
fn streams_run_side_by_side_unless_an_event_orders_them() {
    on_gpu(|gpu| {
        let (at, event, behind) = (zero_on_card(gpu), get!(cuEventCreate(2)), new_stream());
        check!(call!(cuEventQuery(event)), OK);
        let running = gpu.poll(new_stream(), at);
        check!(
            [
                call!(cuEventRecord(event, running.stream)),
                call!(cuStreamWaitEvent(behind, event, 0))
            ],
            [OK; 2]
        );
        check!([gpu.add(at, 1), gpu.queue_add(behind, at, 10)], [OK; 2]);
        check!([call!(cuEventQuery(event)), call!(cuStreamQuery(behind))], [NOT_READY; 2]);
        check!(running.stop(), Ok(1));
        check!([call!(cuEventSynchronize(event)), call!(cuStreamSynchronize(behind))], [OK; 2]);
        check!(gpu.read(at), Ok(11));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_legacy_stream_takes_turns_with_blocking_streams() {
    on_gpu(|gpu| {
        let blocking = get!(cuStreamCreate(0));
        for (first, second) in
            [(LEGACY, blocking), (blocking, LEGACY), (PER_THREAD, ptr::null_mut())]
        {
            let at = zero_on_card(gpu);
            let running = gpu.poll(first, at);
            check!([gpu.add(at, 1), gpu.queue_add(second, at, 10)], [OK; 2]);
            check!(call!(cuStreamQuery(second)), NOT_READY);
            check!((running.stop(), call!(cuCtxSynchronize()), gpu.read(at)), (Ok(1), OK, Ok(11)));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn each_thread_has_a_stream_of_its_own_under_one_handle() {
    on_gpu(|gpu| {
        let running = gpu.poll(PER_THREAD, zero_on_card(gpu));
        let elsewhere = || {
            enter(gpu);
            check!(call!(cuStreamQuery(PER_THREAD)), OK);
            [id(PER_THREAD), id(LEGACY)]
        };
        let [own, legacy] = thread::scope(|scope| scope.spawn(elsewhere).join().unwrap());
        check!((own == id(PER_THREAD), legacy), (false, id(ptr::null_mut())));
        check!(running.stop(), Ok(0));
    });
}

fn enter(gpu: &Gpu) {
    assert_eq!(call!(cuCtxPushCurrent_v2(gpu.context)), OK);
}

/// Whether `call` waits for a running kernel, and whether another thread's copy waits meanwhile.
fn waits_and_locks(gpu: &Gpu, call: impl FnOnce() -> Status + Send) -> (bool, bool) {
    let (at, host) = (zero_on_card(gpu), frames(1));
    assert_eq!(register(host, CHUNK), OK);
    let running = gpu.poll(new_stream(), at);
    thread::scope(|scope| {
        let caller = scope.spawn(|| (enter(gpu), call()).1);
        thread::sleep(GRACE);
        let copier = scope.spawn(|| (enter(gpu), gpu.copy(host, at, 8)).1);
        thread::sleep(GRACE);
        let waiting = (!caller.is_finished(), !copier.is_finished());
        check!(running.stop(), Ok(0));
        check!([caller, copier].map(|thread| thread.join().unwrap()), [OK; 2]);
        check!(word(host).load(SeqCst), 0);
        waiting
    })
}

#[test]
#[ignore = "needs a GPU"]
fn freeing_and_loading_wait_for_running_kernels() {
    on_gpu(|gpu| {
        let (host, on_card) = (frames(1), zero_on_card(gpu));
        let pinned = get!(cuMemHostAlloc(8, 0)).addr() as u64;
        let module = get!(cuModuleLoadData(PTX.as_ptr().cast())).addr() as u64;
        let load = || call!(cuModuleLoadData(&mut ptr::null_mut(), PTX.as_ptr().cast()));
        let find = || {
            call!(cuModuleGetFunction(
                &mut ptr::null_mut(),
                pointer(module).cast(),
                c"add".as_ptr()
            ))
        };
        check!(register(host, CHUNK), OK);
        check!(waits_and_locks(gpu, || unregister(host)), (true, true));
        check!(waits_and_locks(gpu, || call!(cuMemFree_v2(on_card))), (true, true));
        check!(waits_and_locks(gpu, || call!(cuMemFreeHost(pointer(pinned)))), (true, true));
        check!(waits_and_locks(gpu, load), (true, true));
        check!(waits_and_locks(gpu, find), (false, true));
        check!(
            waits_and_locks(gpu, || call!(cuModuleUnload(pointer(module).cast()))),
            (true, false)
        );
    });
}
