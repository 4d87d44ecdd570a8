//! Streams and events.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Out;
use crate::driver::{self, Handles};
use crate::stream::{Kind, LEGACY, Point, Stream};
use crate::{Result, Status, require};

static STREAMS: Handles<Arc<Stream>> = Handles::new();
/// An event is the point at which it was last recorded. A new one has been reached.
static EVENTS: Handles<Arc<Mutex<Point>>> = Handles::new();

/// The stream that `handle` stands for on this thread.
pub(super) fn stream(handle: usize) -> Result<Arc<Stream>> {
    thread_local!(static PER_THREAD: Arc<Stream> = Stream::new(Kind::Blocking));
    match handle {
        0 | 1 => Ok(LEGACY.clone()),
        2 => Ok(PER_THREAD.with(Arc::clone)),
        _ => STREAMS.get(handle),
    }
}

fn recorded(event: usize) -> Result<Point> {
    Ok(EVENTS.get(event)?.lock().clone())
}

fn query(point: Point) -> Result {
    if point.is_reached() { driver::alive() } else { Err(Status::CUDA_ERROR_NOT_READY) }
}

entry_points! { Context:
    fn cuStreamCreate(handle: Out<usize>, flags: u32) {
        require(flags <= 1)?;
        handle.set(STREAMS.add(Stream::new(if flags == 0 { Kind::Blocking } else { Kind::NonBlocking })))
    }

    fn cuStreamDestroy_v2(handle: usize) {
        STREAMS.remove(handle).map(drop)
    }

    fn cuStreamGetId(handle: usize, id: Out<u64>) {
        id.set(stream(handle)?.id)
    }

    fn cuStreamQuery(handle: usize) {
        query(stream(handle)?.end())
    }

    fn cuStreamSynchronize(handle: usize) {
        stream(handle)?.end().wait()
    }

    fn cuStreamWaitEvent(handle: usize, event: usize, flags: u32) {
        require(flags == 0)?;
        stream(handle)?.wait_for(recorded(event)?);
        Ok(())
    }

    fn cuEventCreate(handle: Out<usize>, _flags: u32) {
        handle.set(EVENTS.add(Arc::default()))
    }

    fn cuEventDestroy_v2(event: usize) {
        EVENTS.remove(event).map(drop)
    }

    fn cuEventRecord(event: usize, handle: usize) {
        *EVENTS.get(event)?.lock() = stream(handle)?.end();
        Ok(())
    }

    fn cuEventQuery(event: usize) {
        query(recorded(event)?)
    }

    fn cuEventSynchronize(event: usize) {
        recorded(event)?.wait()
    }
}
