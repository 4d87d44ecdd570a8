//! Small kernels and checks that every topic uses.

use std::fmt::Debug;
use std::sync::{Arc, Mutex, mpsc};

use uvm_runtime::{
    CHUNK_SIZE, Event, Launch, Location, Region, Result, Runtime, Stream, Termination,
};
use uvm_tests::WORDS;

/// A chunk, in the counters' unit.
pub(crate) const CHUNK: u64 = CHUNK_SIZE as u64;

/// Checks that `result` is the error `code`, and that its message has `words`.
#[track_caller]
pub(crate) fn refused<T: Debug>(result: Result<T>, code: i32, words: &str) {
    let error = result.expect_err("it was not refused");
    assert!(error.code() == code && error.to_string().contains(words), "{}: {error}", error.code());
}

/// Prefetches `region`, and waits for that.
pub(crate) fn send(rt: &Runtime, region: impl Into<Region>, location: Location) {
    rt.stream(0).unwrap().prefetch(region, location).unwrap().wait().unwrap();
}

/// Calls `body` as a kernel of one group on `device`, and returns its result.
pub(crate) fn on_device<R: Send>(
    rt: &Runtime,
    device: usize,
    body: impl FnOnce() -> R + Send,
) -> R {
    let (body, result) = (Mutex::new(Some(body)), Mutex::new(None));
    let call = || *result.lock().unwrap() = body.lock().unwrap().take().map(|body| body());
    rt.stream(device).unwrap().scope(|s| s.launch(1, |_, ()| call())).unwrap();
    result.into_inner().unwrap().unwrap()
}

/// Reads the first word of each chunk, in order.
pub(crate) fn touch(words: &[u64]) {
    words.iter().step_by(WORDS).for_each(|word| _ = std::hint::black_box(*word));
}

/// Queues a kernel that ends itself with failure.
pub(crate) fn fail(stream: &Stream) -> Event {
    stream.launch(Launch::named("doomed"), 1, |group| group.terminate(Termination::Failure))
}

/// Queues a kernel that does nothing.
pub(crate) fn idle(stream: &Stream) -> Event {
    stream.launch(Launch::new(), 1, |_| ())
}

/// A running kernel that holds up its stream until this is dropped. It uses no managed memory.
pub(crate) struct Gate {
    pub(crate) event: Event,
    _key: mpsc::Sender<()>,
}

impl Gate {
    pub(crate) fn close(stream: &Stream) -> Self {
        let ((key, lock), started) = (mpsc::channel(), Arc::new(std::sync::Barrier::new(2)));
        let (lock, arrival) = (Mutex::new(lock), Arc::clone(&started));
        let event = stream.launch(Launch::named("gate").only_named(), 1, move |_| {
            arrival.wait();
            _ = lock.lock().unwrap().recv();
        });
        started.wait();
        Self { event, _key: key }
    }
}
