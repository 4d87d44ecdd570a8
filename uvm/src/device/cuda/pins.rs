//! Pinning host memory for the GPU, within a limit.

use std::collections::HashSet;
use std::ops::Range;

use cudarc::driver::sys as cu;
use parking_lot::Mutex;

use super::blocks::{Addresses, Block};
use super::driver::{Context, Pause, Stream};
use crate::device::Frame;
use crate::device::frames::Pinner;
use crate::sys::memory::{self, Segment};
use crate::{Access, Bytes, CHUNK_SIZE, Result, Span, fail, sys};

#[derive(Debug)]
pub(crate) struct Pins {
    context: &'static Context,
    limit: usize,
    /// Frames stop being pinned at this total, which leaves room for force-host buffers.
    frame_limit: usize,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    bytes: usize,
    frames: HashSet<Frame>,
}

impl Pins {
    pub(super) fn new(context: &'static Context, limit: usize) -> Result<Self> {
        let frame_limit = if survive_moves(context)? { limit - limit / 8 } else { 0 };
        Ok(Self { context, limit, frame_limit, state: Mutex::default() })
    }

    /// Pins force-host memory, which a kernel cannot reach otherwise.
    pub(super) fn attach(&self, addresses: Range<usize>) -> Result<()> {
        if !self.pin_within(self.limit, addresses.clone())? {
            fail!(
                OutOfHostMemory,
                "a force-host buffer of {} does not fit in the {} of pinned memory allowed: raise the device's pinned limit",
                Bytes(addresses.len()),
                Bytes(self.limit)
            );
        }
        let (mut seen, start) = (0, std::ptr::with_exposed_provenance_mut(addresses.start));
        // SAFETY: the call only writes `seen`.
        _ = self
            .context
            .status(|| unsafe { cu::cuMemHostGetDevicePointer_v2(&mut seen, start, 0) });
        if seen as usize != addresses.start {
            self.detach(addresses);
            fail!(Unavailable, "this GPU cannot reach host memory at the host's own address");
        }
        Ok(())
    }

    /// This waits for the kernels that are running.
    pub(super) fn detach(&self, addresses: Range<usize>) {
        self.release(addresses, &self.context.pause());
    }

    fn release(&self, addresses: Range<usize>, pause: &Pause<'_>) {
        self.context.unpin(addresses.clone(), pause);
        self.state.lock().bytes -= addresses.len();
    }

    /// Pins `addresses`, unless the total would then exceed `limit`.
    fn pin_within(&self, limit: usize, addresses: Range<usize>) -> Result<bool> {
        let (bytes, mut state) = (addresses.len(), self.state.lock());
        if bytes > limit.saturating_sub(state.bytes) {
            return Ok(false);
        }
        state.bytes += bytes;
        drop(state);
        self.context.pin(addresses).inspect_err(|_| self.state.lock().bytes -= bytes).map(|()| true)
    }
}

impl Pinner for Pins {
    fn pin(&self, frame: Frame) {
        // A frame that is not pinned is copied through the driver's own buffers: slower, and right.
        if self.pin_within(self.frame_limit, Span::from(frame.home()).addresses()) == Ok(true) {
            self.state.lock().frames.insert(frame);
        }
    }

    fn is_pinned(&self, frame: Frame) -> bool {
        self.state.lock().frames.contains(&frame)
    }

    fn unpin_some(&self, next: &dyn Fn() -> Option<Frame>) -> Vec<Frame> {
        /// Launches wait meanwhile, for about 5 ms.
        const BATCH: usize = 64;
        let pause = self.context.lull();
        let unpin = |frame: &Frame| {
            if self.state.lock().frames.remove(frame) {
                self.release(Span::from(frame.home()).addresses(), &pause);
            }
        };
        std::iter::from_fn(next).take(BATCH).inspect(unpin).collect()
    }
}

/// Whether a pinned frame that is mapped elsewhere, written and parked again is still the memory
/// that the GPU copies. The driver does not promise it.
fn survive_moves(context: &'static Context) -> Result<bool> {
    const MARK: u64 = 0x7576_6d20_7069_6e73;
    let explain = |errno| sys::explain("testing pinned memory", errno);
    let segment = Segment::new(2).map_err(explain)?;
    let (home, away) =
        (Span::from(segment.span().start()), Span::from(segment.span().start().after(1)));
    let (addresses, block, stream) =
        (Addresses::anywhere(context, 1)?, Block::new(context, 1)?, Stream::new(context)?);
    let _view = block.map(addresses.span().start(), Access::Write)?;
    memory::populate(home).map_err(explain)?;
    if context.pin(home.addresses()).is_err() {
        return Ok(false);
    }
    let (gpu, mut seen) = (addresses.span().start().address() as cu::CUdeviceptr, 0u64);
    // SAFETY: both chunks are this function's own, as are the GPU's. The copies stay within one
    // chunk, and have ended before `seen` is read or the segment goes.
    let copied = unsafe {
        let moved = memory::remap(home, away).and_then(|()| {
            Frame::at(away.start()).pointer().cast::<u64>().write_volatile(MARK);
            memory::remap(away, home)
        });
        let from = Frame::at(home.start()).pointer().cast();
        moved
            .map_err(explain)
            .and_then(|()| {
                context.call("testing a copy", || {
                    cu::cuMemcpyHtoDAsync_v2(gpu, from, CHUNK_SIZE, stream.raw())
                })
            })
            .and_then(|()| {
                context.call("testing a copy", || {
                    cu::cuMemcpyDtoHAsync_v2((&raw mut seen).cast(), gpu, 8, stream.raw())
                })
            })
            .and(stream.synchronize("testing a copy"))
    };
    context.unpin(home.addresses(), &context.pause());
    copied.map(|()| seen == MARK)
}
