//! The link to a GPU: its copy engines.

use std::sync::LazyLock;

use cudarc::driver::DriverError;

use super::MAX_EXTENT;
use super::driver::{Context, Stream, driver_version};
use super::sys as cu;
use crate::device::{Completion, Frame, Link, Pace, Transfer};
use crate::gang::Priority;
use crate::{CHUNK_SIZE, Error, Result};

#[derive(Debug)]
pub(super) struct CopyEngines {
    context: &'static Context,
    /// Streams for faults and for the rest, one for each direction, so that none waits for another.
    streams: [[Stream; 2]; 2],
}

impl CopyEngines {
    pub(super) fn new(context: &'static Context) -> Result<Self> {
        let pair = || -> Result<_> { Ok([Stream::new(context)?, Stream::new(context)?]) };
        Ok(Self { context, streams: [pair()?, pair()?] })
    }
}

impl Link for CopyEngines {
    fn pace(&self) -> Pace {
        // One wave is on the link while the next is parked and the last is mapped.
        Pace { wave: MAX_EXTENT, depth: 3 }
    }

    unsafe fn start(&self, transfers: &[Transfer], priority: Priority) -> Completion {
        const DOING: &str = "copying between the host and the GPU";
        let (mut outcome, mut markers) = (Ok(()), Vec::new());
        for (inbound, stream) in
            [false, true].into_iter().zip(&self.streams[usize::from(priority == Priority::Urgent)])
        {
            let wave: Vec<_> = transfers.iter().filter(|t| t.inbound == inbound).collect();
            if wave.is_empty() {
                continue;
            }
            let queued = self.context.call(DOING, || {
                // SAFETY: passed on to the caller.
                let queued = unsafe { enqueue(&wave, stream) };
                queued.err().map_or(cu::CUresult::CUDA_SUCCESS, |error| error.0)
            });
            match queued.and_then(|()| stream.mark()) {
                Ok(marker) => markers.push(marker),
                // Some copies may be under way, and must be over before their frames are reused.
                Err(error) => outcome = stream.synchronize(DOING).and(Err(error)),
            }
        }
        let explain = |error: Error| {
            error
                .kind()
                .error(format_args!("{error}. After a GPU error, what only the GPU had is lost"))
        };
        Box::new(move || {
            markers
                .iter()
                .fold(outcome, |outcome, marker| outcome.and(marker.wait(DOING)))
                .map_err(explain)
        })
    }
}

fn address(frame: Frame) -> cu::CUdeviceptr {
    frame.home().address() as cu::CUdeviceptr
}

/// Whether the driver has CUDA 13's batched copy. Separate copies leave the link idle between them,
/// for up to a tenth of the time.
static BATCHES: LazyLock<bool> = LazyLock::new(|| driver_version() >= 13_000);

/// Queues `wave` on `stream`, whose context is current.
///
/// # Safety
///
/// As [`Link::start`].
unsafe fn enqueue(wave: &[&Transfer], stream: &Stream) -> Result<(), DriverError> {
    let (stream, mut sources, mut targets) = (stream.raw(), Vec::new(), Vec::new());
    for &&Transfer { from, to, inbound } in wave {
        // SAFETY: each frame is a whole chunk on the side that `inbound` says, and is the caller's.
        let status = unsafe {
            match from {
                None => cu::cuMemsetD8Async(address(to), 0, CHUNK_SIZE, stream),
                Some(from) if *BATCHES && wave.len() > 1 => {
                    sources.push(address(from));
                    targets.push(address(to));
                    continue;
                }
                Some(from) if inbound => {
                    cu::cuMemcpyHtoDAsync_v2(address(to), from.pointer().cast(), CHUNK_SIZE, stream)
                }
                Some(from) => {
                    cu::cuMemcpyDtoHAsync_v2(to.pointer().cast(), address(from), CHUNK_SIZE, stream)
                }
            }
        };
        status.result()?;
    }
    if sources.is_empty() {
        return Ok(());
    }
    // SAFETY: zero is a valid value of every field.
    let mut attributes: cu::CUmemcpyAttributes = unsafe { std::mem::zeroed() };
    attributes.srcAccessOrder = cu::CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    let mut sizes = vec![CHUNK_SIZE; sources.len()];
    let (to, from, count) = (targets.as_mut_ptr(), sources.as_mut_ptr(), sizes.len());
    // SAFETY: as for one copy, and the three lists are of one length.
    unsafe {
        cu::cuMemcpyBatchAsync_v2(
            to,
            from,
            sizes.as_mut_ptr(),
            count,
            &mut attributes,
            &mut 0,
            1,
            stream,
        )
    }
    .result()
}
