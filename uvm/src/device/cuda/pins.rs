//! Pinning host memory for the GPU, within a limit.
//!
//! Memory is pinned for three purposes. A force-host buffer is pinned for life. A frame is pinned at
//! its home so that copies are fast, which is optional, and so gives way to the other two. And a
//! frame is *anchored* at its chunk's address so that kernels reach it in place. A frame that is
//! pinned in both places counts once.

use std::collections::{BTreeMap, HashSet};
use std::mem::take;
use std::ops::Range;
use std::time::Duration;

use parking_lot::Mutex;

use super::blocks::{Addresses, Block};
use super::driver::{Context, Pause, Stream};
use super::sys as cu;
use crate::device::Frame;
use crate::device::frames::Pinner;
use crate::pages::Placed;
use crate::sys::memory::{self, Segment};
use crate::{Access, Bytes, CHUNK_SIZE, Chunk, ErrorKind, Result, Span, fail, sys};

/// How long to wait for the running kernels, so as to unpin frames for something that needs the room.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Pins {
    context: &'static Context,
    limit: usize,
    /// Whether the GPU keeps reaching a pinned frame after it has moved. If not, none is pinned.
    survive_moves: bool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// The bytes of force-host buffers.
    buffers: usize,
    /// The frames that are pinned at their homes and not anchored.
    homes: HashSet<Frame>,
    /// The anchored frames, each with whether it is pinned at its home too.
    anchored: BTreeMap<Frame, bool>,
    /// The frames of each call that anchored some, by its first chunk.
    runs: BTreeMap<Chunk, Vec<Frame>>,
}

impl State {
    fn bytes(&self) -> usize {
        self.buffers + (self.homes.len() + self.anchored.len()) * CHUNK_SIZE
    }

    fn unanchor(&mut self, frames: &[Frame]) {
        let at_home = frames.iter().filter(|frame| self.anchored.remove(frame) == Some(true));
        self.homes.extend(at_home);
    }
}

impl Pins {
    pub(super) fn new(context: &'static Context, limit: usize) -> Result<Self> {
        Ok(Self { context, limit, survive_moves: survive_moves(context)?, state: Mutex::default() })
    }

    pub(super) fn pinnable(&self) -> usize {
        self.limit.saturating_sub(self.state.lock().buffers)
    }

    /// Pins force-host memory, which a kernel cannot reach otherwise.
    pub(super) fn attach(&self, addresses: Range<usize>) -> Result<()> {
        self.state.lock().buffers += addresses.len();
        let pinned = self.pin_for_kernels(addresses.clone(), "a force-host buffer");
        pinned.inspect_err(|_| self.state.lock().buffers -= addresses.len())
    }

    /// This waits for the kernels that are running.
    pub(super) fn detach(&self, addresses: Range<usize>) {
        self.context.unpin(addresses.clone(), &self.context.pause());
        self.state.lock().buffers -= addresses.len();
    }

    pub(super) fn anchor(&self, run: &[Placed]) -> Result<()> {
        let (span, frames): (_, Vec<_>) =
            (Span::new(run[0].chunk, run.len()), run.iter().map(|placed| placed.frame).collect());
        let mut state = self.state.lock();
        if !self.survive_moves {
            fail!(
                Unavailable,
                "this GPU's driver cannot reach managed memory on the host: name no more than fits on the GPU"
            );
        }
        // Only a frame that would not park, and whose pages were dropped, leaves such a run behind.
        if state
            .runs
            .range(..span.end())
            .next_back()
            .is_some_and(|(first, frames)| first.after(frames.len()) > span.start())
        {
            fail!(
                OutOfResources,
                "the GPU still reaches discarded pages at {:?}: try again when no kernel is running",
                span.start()
            );
        }
        for &frame in &frames {
            let at_home = state.homes.remove(&frame);
            state.anchored.insert(frame, at_home);
        }
        drop(state);
        let pinned = self.pin_for_kernels(span.addresses(), "memory that is reached in place");
        let mut state = self.state.lock();
        match pinned {
            Ok(()) => _ = state.runs.insert(span.start(), frames),
            Err(_) => state.unanchor(&frames),
        }
        pinned
    }

    pub(super) fn withdraw(&self, extent: Span, patience: Duration) -> bool {
        let starts: Vec<Chunk> =
            self.state.lock().runs.range(extent.range()).map(|(&start, _)| start).collect();
        let Some(pause) = (!starts.is_empty()).then(|| self.context.pause_within(patience)) else {
            return true;
        };
        let Some(pause) = pause else { return false };
        for start in starts {
            let frames = self.state.lock().runs.remove(&start).unwrap_or_default();
            self.context.unpin(Span::new(start, frames.len()).addresses(), &pause);
            self.state.lock().unanchor(&frames);
        }
        true
    }

    /// Pins `addresses`, which have been counted already, where kernels find them at the same address.
    fn pin_for_kernels(&self, addresses: Range<usize>, what: &str) -> Result<()> {
        let (bytes, needed) = (Bytes(addresses.len()), self.make_room());
        if needed > self.limit {
            fail!(
                OutOfHostMemory,
                "{what} of {bytes} would make {} of pinned memory, and {} is allowed: raise the device's pinned limit",
                Bytes(needed),
                Bytes(self.limit)
            );
        }
        self.context.pin(addresses.clone()).map_err(|error| match error.kind() {
            ErrorKind::OutOfDeviceMemory => ErrorKind::OutOfHostMemory.error(format_args!(
                "{what} of {bytes} cannot be pinned beside the {} that is: {error}",
                Bytes(needed - bytes.0)
            )),
            _ => error,
        })?;
        let (mut seen, start) = (0, std::ptr::with_exposed_provenance_mut(addresses.start));
        // SAFETY: the call only writes `seen`.
        _ = self
            .context
            .status(|| unsafe { cu::cuMemHostGetDevicePointer_v2(&mut seen, start, 0) });
        if seen as usize != addresses.start {
            self.context.unpin(addresses, &self.context.pause());
            fail!(Unavailable, "this GPU cannot reach host memory at the host's own address");
        }
        Ok(())
    }

    /// Unpins frames at their homes until the total is within the limit, if that is enough to get it
    /// there. Returns the total.
    fn make_room(&self) -> usize {
        let state = self.state.lock();
        let (total, optional) = (state.bytes(), state.homes.len() * CHUNK_SIZE);
        drop(state);
        if total <= self.limit || total - optional > self.limit {
            return if total <= self.limit { total } else { total - optional };
        }
        if let Some(pause) = self.context.pause_within(PATIENCE) {
            let next = || {
                Some(self.state.lock())
                    .filter(|state| state.bytes() > self.limit)?
                    .homes
                    .iter()
                    .next()
                    .copied()
            };
            std::iter::from_fn(next).for_each(|frame| self.unpin_home(frame, &pause));
        }
        self.state.lock().bytes()
    }

    fn unpin_home(&self, frame: Frame, pause: &Pause<'_>) {
        if self.state.lock().homes.remove(&frame) {
            self.context.unpin(Span::from(frame.home()).addresses(), pause);
        }
    }
}

impl Pinner for Pins {
    /// A frame that is not pinned is copied through the driver's own buffers: slower, and right.
    fn pin(&self, frame: Frame) {
        let mut state = self.state.lock();
        // The last eighth is left for what must be pinned, so that it need not wait for kernels.
        if self.survive_moves && state.bytes() + CHUNK_SIZE <= self.limit - self.limit / 8 {
            // It is counted as a buffer until it is pinned, so that nobody unpins it before.
            state.buffers += CHUNK_SIZE;
            drop(state);
            let pinned = self.context.pin(Span::from(frame.home()).addresses());
            let mut state = self.state.lock();
            state.buffers -= CHUNK_SIZE;
            state.homes.extend(pinned.ok().map(|()| frame));
        }
    }

    fn is_pinned(&self, frame: Frame) -> bool {
        let state = self.state.lock();
        state.homes.contains(&frame) || state.anchored.contains_key(&frame)
    }

    fn unpin_some(&self, next: &dyn Fn() -> Option<Frame>) -> Vec<Frame> {
        /// Launches wait meanwhile, for about 5 ms.
        const BATCH: usize = 64;
        let pause = self.context.lull();
        std::iter::from_fn(next)
            .take(BATCH)
            .inspect(|&frame| self.unpin_home(frame, &pause))
            .collect()
    }

    fn unpin_all(&self) {
        let mut state = self.state.lock();
        let State { homes, anchored, .. } = &mut *state;
        let at_home = anchored.iter_mut().filter_map(|(&frame, too)| take(too).then_some(frame));
        let frames: Vec<Frame> = at_home.chain(homes.drain()).collect();
        drop(state);
        if let Some(pause) = (!frames.is_empty()).then(|| self.context.lull()) {
            for frame in frames {
                self.context.unpin(Span::from(frame.home()).addresses(), &pause);
            }
        }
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
