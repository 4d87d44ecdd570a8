//! Commands pass from the program to a stream's thread, and their ends pass back through events.

#[allow(dead_code)]
#[path = "../../../runtime/src/stream/doze.rs"]
mod doze;
#[allow(dead_code)]
#[path = "../../../runtime/src/stream/event.rs"]
mod event;
#[allow(dead_code)]
#[path = "../../../runtime/src/stream/queue.rs"]
mod queue;
#[allow(dead_code)]
#[path = "../../../runtime/src/stream/roster.rs"]
mod roster;
#[allow(dead_code)]
#[path = "../../../runtime/src/stream/uses.rs"]
mod uses;
#[allow(dead_code)]
#[path = "../../../runtime/src/stream/work.rs"]
mod work;

use std::sync::Arc;
use std::thread::{self, JoinHandle};

pub(crate) use event::{Event, Status};
use queue::Queue;
use roster::Roster;
use uses::Uses;
use work::Work;

use crate::cuda::GpuKernel;
use crate::kernel::{Launch, ThreadKernel};
use crate::{Allocation, Device, ErrorKind, Plain, Result};

struct Stream(Arc<Queue>, JoinHandle<()>);

impl Stream {
    fn new() -> Self {
        Self::listed_in(Arc::default())
    }

    fn listed_in(busy: Arc<Roster>) -> Self {
        let queue = Queue::new(0, busy);
        let served = Arc::clone(&queue);
        Self(queue, thread::spawn(move || served.serve(&Device::ONLY, drop)))
    }

    fn launch(&self, body: impl Fn() -> Result<()> + Send + 'static) -> Event {
        let kernel = ThreadKernel { launch: Launch, body: Box::new(body) };
        self.0.push(Event::new(), Uses::Anything, Work::Kernel(kernel))
    }

    fn launch_on_gpu(&self, ending: impl Fn() -> Result<()> + Send + 'static) -> Event {
        self.0.push(Event::new(), Uses::Anything, Work::Gpu(Box::new(GpuKernel::new(ending))))
    }

    /// Launches a kernel that expects `value` to be `expected`, and adds one to it.
    fn count(&self, value: &Plain, expected: u32) -> Event {
        let value = value.clone();
        self.launch(move || {
            assert_eq!(value.get(), expected);
            value.add();
            Ok(())
        })
    }

    fn end(self) {
        self.0.close();
        self.1.join().unwrap();
    }
}

/// What a scope relies on.
pub(crate) fn commands_run_in_order_and_are_dropped_before_they_end() {
    let (stream, value, borrowed) = (Stream::new(), Plain::default(), Plain::default());
    value.set(1);
    stream.count(&value, 1);
    stream.count(&value, 2);
    let captured = Allocation(borrowed.clone());
    let last = stream.launch(move || Ok(_ = captured.0.get()));
    last.wait().unwrap();
    assert_eq!((value.get(), borrowed.get()), (3, u32::MAX));
    stream.end();
}

pub(crate) fn a_failure_crosses_streams_and_is_reported_once() {
    let (first, second, value) = (Stream::new(), Stream::new(), Plain::default());
    let failed = first.launch(|| Err(ErrorKind::KernelFailed.error("it failed")));
    first.0.close();
    second.0.push(Event::new(), Uses::NOTHING, Work::Wait(failed));
    second.count(&value, 9);
    let reported = second.0.synchronize();
    second.count(&value, 0);
    second.end();
    assert_eq!((reported.status().code(), value.get()), (ErrorKind::Skipped as i32, 1));
    first.1.join().unwrap();
}

/// `Runtime::synchronize` can reach a stream that is being dropped.
pub(crate) fn synchronising_races_the_end_of_the_stream() {
    let (stream, value) = (Stream::new(), Plain::default());
    stream.count(&value, 0);
    let queue = Arc::clone(&stream.0);
    let other = thread::spawn(move || {
        queue.synchronize().wait().unwrap();
        assert_eq!(value.get(), 1);
    });
    stream.end();
    other.join().unwrap();
}

pub(crate) fn an_idle_stream_has_ended_its_events() {
    let (stream, value) = (Stream::new(), Plain::default());
    let event = stream.count(&value, 0);
    if stream.0.is_idle() {
        assert_eq!((event.status(), value.get()), (Status::Complete, 1));
    }
    stream.end();
}

pub(crate) fn a_freed_allocation_outlives_the_command_that_uses_it() {
    let (stream, memory) = (Stream::new(), Plain::default());
    let allocation: Arc<dyn Send + Sync> = Arc::new(Allocation(memory.clone()));
    stream.count(&memory, 0);
    stream.count(&memory, 1);
    let last_user = stream.0.keep_while_used(0..1, &allocation);
    drop(allocation);
    last_user.into_iter().for_each(|event| event.wait().unwrap());
    assert_eq!(memory.get(), u32::MAX, "it was not freed when the command ended");
    stream.end();
}

/// A free that finds a queue empty takes it off the roster, which must not hide a new command.
pub(crate) fn a_launch_races_a_free_that_finds_its_queue_empty() {
    let (busy, memory) = (Arc::new(Roster::default()), Plain::default());
    let stream = Stream::listed_in(Arc::clone(&busy));
    let queue = Arc::clone(&stream.0);
    let unrelated = thread::spawn(move || {
        queue.keep_while_used(0..1, &(Arc::new(Allocation(Plain::default())) as _));
    });
    let allocation: Arc<dyn Send + Sync> = Arc::new(Allocation(memory.clone()));
    stream.count(&memory, 0);
    busy.members().iter().for_each(|queue| _ = queue.keep_while_used(0..1, &allocation));
    drop(allocation);
    unrelated.join().unwrap();
    stream.end();
}

/// Whichever thread ends it, a lone kernel has ended before the next command begins.
pub(crate) fn a_waiter_races_the_thread_for_a_lone_kernel() {
    let (stream, value) = (Stream::new(), Plain::default());
    let counted = value.clone();
    let lone = stream.launch_on_gpu(move || {
        counted.add();
        Ok(())
    });
    let awaited = lone.clone();
    let waiter = thread::spawn(move || awaited.wait().unwrap());
    let next = stream.launch(move || {
        assert_eq!((lone.status(), value.get()), (Status::Complete, 1));
        Ok(())
    });
    stream.end();
    assert_eq!(next.status(), Status::Complete);
    waiter.join().unwrap();
}

pub(crate) fn the_failure_of_a_lone_kernel_is_reported_once() {
    let stream = Stream::new();
    stream.launch_on_gpu(|| Ok(())).wait().unwrap();
    let failed = stream.launch_on_gpu(|| Err(ErrorKind::DeviceError.error("it failed")));
    assert!(failed.wait().is_err());
    assert_eq!([(); 2].map(|()| stream.0.synchronize().wait().is_err()), [true, false]);
    stream.end();
}
