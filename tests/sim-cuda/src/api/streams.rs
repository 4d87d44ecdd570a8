//! Streams and events.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;

use super::Out;
use crate::driver::{self, Handles};
use crate::stream::{Kind, LEGACY, Point, Stream};
use crate::{Result, Status, capture, require};

static STREAMS: Handles<Arc<Stream>> = Handles::new();
/// An event is the point at which it was last recorded. A new one has been reached.
static EVENTS: Handles<Arc<Mutex<Event>>> = Handles::new();

#[derive(Default)]
struct Event {
    point: Point,
    /// When its stream reached it, unless timing is disabled.
    time: Option<Arc<OnceLock<Instant>>>,
}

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
    Ok(EVENTS.get(event)?.lock().point.clone())
}

fn query(point: Point) -> Result {
    capture::check_asking()?;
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

    fn cuEventCreate(handle: Out<usize>, flags: u32) {
        // The flag 2 is `CU_EVENT_DISABLE_TIMING`.
        let time = (flags & 2 == 0).then(Arc::default);
        handle.set(EVENTS.add(Arc::new(Mutex::new(Event { time, ..Event::default() }))))
    }

    fn cuEventDestroy_v2(event: usize) {
        EVENTS.remove(event).map(drop)
    }

    fn cuEventRecord(event: usize, handle: usize) {
        let (event, stream) = (EVENTS.get(event)?, stream(handle)?);
        let Event { point, time } = &mut *event.lock();
        if let Some(time) = time {
            *time = Arc::default();
            let time = Arc::clone(time);
            stream.call(move || _ = time.set(Instant::now()));
        }
        *point = stream.end();
        Ok(())
    }

    fn cuEventElapsedTime(milliseconds: Out<f32>, start: usize, end: usize) {
        let time = |event| {
            let time = EVENTS.get(event)?.lock().time.clone().ok_or(Status::CUDA_ERROR_INVALID_HANDLE)?;
            time.get().copied().ok_or(Status::CUDA_ERROR_NOT_READY)
        };
        milliseconds.set((time(end)? - time(start)?).as_secs_f32() * 1e3)
    }

    fn cuLaunchHostFunc(handle: usize, function: extern "C" fn(usize), data: usize) {
        stream(handle).map(|stream| stream.call(move || function(data)))
    }

    fn cuEventQuery(event: usize) {
        query(recorded(event)?)
    }

    fn cuEventSynchronize(event: usize) {
        capture::check_asking().and(recorded(event))?.wait()
    }
}
