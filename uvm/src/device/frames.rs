//! A pool of huge pages in CPU memory: the host's, or a thread device's.
//!
//! Each frame has a home in one of the pool's segments, where it sits whenever it is not mapped.
//! The lowest free frame goes out first, so consecutive chunks tend to get consecutive homes and a
//! run of them moves in one call.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::{Arc, OnceLock};

use crossbeam::channel::{self, Sender};
use parking_lot::Mutex;

use super::{Completion, Frame, Memory, Shape, Transfer, Vacant};
use crate::gang::{Gang, Priority};
use crate::pages::PageTable;
use crate::sys::memory::{self, Segment};
use crate::sys::thread::spawn;
use crate::{CHUNK_SIZE, Chunk, Result, copy, sys};

/// Frames in a segment. Runs break at its ends.
const SEGMENT: usize = 1024;
/// A copy is shared out in pieces of this size, so that the lanes finish together.
const PIECE: usize = CHUNK_SIZE / 4;

/// Pins frames, so that a device can copy them by itself.
pub(crate) trait Pinner: Debug + Send + Sync {
    fn pin(&self, frame: Frame);

    fn is_pinned(&self, frame: Frame) -> bool;

    /// Waits until that disturbs no running work, and then unpins and returns some of the frames
    /// that `next` gives.
    fn unpin_some(&self, next: &dyn Fn() -> Option<Frame>) -> Vec<Frame>;
}

#[derive(Debug)]
pub(crate) struct Frames {
    pages: Arc<dyn PageTable>,
    lanes: Arc<Gang>,
    /// The most free frames that keep their pages.
    reserve: usize,
    free: Arc<Mutex<Free>>,
    /// With the bell of a thread that unpins frames, which nothing else may wait for.
    pinner: Option<(Arc<dyn Pinner>, Sender<()>)>,
}

#[derive(Debug, Default)]
struct Free {
    warm: BTreeSet<Frame>,
    cold: BTreeSet<Frame>,
    /// Cold, but still pinned.
    stale: Vec<Frame>,
    segments: Vec<Segment>,
}

impl Free {
    fn has_spare(&self, reserve: usize) -> bool {
        !self.stale.is_empty() || self.warm.len() > reserve
    }

    /// A frame that should give up its pages, if only `reserve` may keep theirs.
    fn pop_spare(&mut self, reserve: usize) -> Option<Frame> {
        self.stale.pop().or_else(|| (self.warm.len() > reserve).then(|| self.warm.pop_last())?)
    }

    /// Takes back a frame that is not pinned, without its pages.
    fn cool(&mut self, frame: Frame) {
        // SAFETY: the frame is free, so its home is ours and its contents are dead.
        let dropped = unsafe { memory::drop_pages(frame.home().into()) };
        // If its pages are locked in, the frame is forgotten: a cold one must read as zero.
        self.cold.extend(dropped.ok().map(|()| frame));
    }
}

impl Frames {
    pub(crate) fn new(pages: Arc<dyn PageTable>, lanes: Arc<Gang>, reserve: usize) -> Self {
        Self { pages, lanes, reserve, free: Arc::default(), pinner: None }
    }

    /// Has `pinner` pin each frame for as long as it has pages.
    pub(crate) fn pinned_by(mut self, pinner: Arc<dyn Pinner>) -> Result<Self> {
        let (bell, rings) = channel::bounded(1);
        let (free, unpinner) = (Arc::clone(&self.free), Arc::clone(&pinner));
        // Spare frames stay usable until the moment that they can be unpinned.
        let trim = move |reserve| {
            while free.lock().has_spare(reserve) {
                let unpinned = unpinner.unpin_some(&|| free.lock().pop_spare(reserve));
                unpinned.into_iter().for_each(|frame| free.lock().cool(frame));
            }
        };
        // It ends after the pool is dropped, and keeps the segments until they are all unpinned.
        spawn("uvm-unpin", move || {
            rings.iter().for_each(|()| trim(self.reserve));
            trim(0);
        })?;
        self.pinner = Some((pinner, bell));
        Ok(self)
    }

    fn grow(&self, free: &mut Free) -> Result<()> {
        let explain = |errno| sys::explain("growing a pool", errno);
        // Under `ulimit -v` there may be addresses only for a smaller one.
        let smaller = |_| Segment::new(SEGMENT / 32).or_else(|_| Segment::new(1));
        let segment = Segment::new(SEGMENT).or_else(smaller).map_err(explain)?;
        self.pages.adopt(segment.span())?;
        free.cold.extend(segment.span().iter().map(Frame::at));
        free.segments.push(segment);
        Ok(())
    }
}

impl Memory for Frames {
    fn shape(&self) -> Shape {
        // Moving a frame interrupts every core that is busy, so the lanes copy a large wave with
        // no system calls and are asleep while it is mapped.
        Shape {
            mappable: true,
            checked: false,
            extent: 1,
            wave: 32 * self.lanes.size().max(4),
            depth: 1,
        }
    }

    fn take(&self, _chunk: Chunk) -> Result<Vacant> {
        let free = &mut *self.free.lock();
        if let Some(frame) = free.warm.pop_first() {
            return Ok(Vacant { frame, cold: false });
        }
        loop {
            match free.cold.pop_first() {
                Some(frame) => return Ok(Vacant { frame, cold: true }),
                None => self.grow(free)?,
            }
        }
    }

    fn warm(&self, frames: &[Frame], priority: Priority) -> Result<()> {
        let failure = OnceLock::new();
        self.lanes.for_each(frames.len(), frames.len(), priority, |index| {
            match (memory::populate(frames[index].home().into()), &self.pinner) {
                (Err(errno), _) => _ = failure.set(errno),
                (Ok(()), Some((pinner, _))) => pinner.pin(frames[index]),
                (Ok(()), None) => {}
            }
        });
        failure.into_inner().map_or(Ok(()), |errno| Err(sys::explain("filling a frame", errno)))
    }

    fn give(&self, Vacant { frame, cold }: Vacant) {
        let free = &mut *self.free.lock();
        let is_pinned = |frame| self.pinner.as_ref().is_some_and(|(by, _)| by.is_pinned(frame));
        if !cold {
            free.warm.insert(frame);
        } else if is_pinned(frame) {
            free.stale.push(frame);
        } else {
            free.cool(frame);
        }
        if free.warm.len() > self.reserve
            && let Some(&spare) = free.warm.last().filter(|&&last| !is_pinned(last))
        {
            free.warm.remove(&spare);
            free.cool(spare);
        }
        if let Some((_, bell)) = self.pinner.as_ref().filter(|_| free.has_spare(self.reserve)) {
            _ = bell.try_send(());
        }
    }

    fn growth(&self, frames: usize) -> usize {
        frames.saturating_sub(self.free.lock().warm.len())
    }

    unsafe fn start(&self, transfers: &[Transfer], priority: Priority) -> Completion {
        const PIECES: usize = CHUNK_SIZE / PIECE;
        // With few cores, a lane that is woken for part of one chunk would get in the faulter's way.
        let threads = transfers.len() * (self.lanes.size() / 2).clamp(1, PIECES);
        self.lanes.for_each(transfers.len() * PIECES, threads, priority, |index| {
            let (transfer, offset) = (transfers[index / PIECES], index % PIECES * PIECE);
            let to = transfer.to.pointer().wrapping_add(offset);
            // SAFETY: the caller gave us both frames, and each index is a different piece.
            unsafe {
                match transfer.from {
                    Some(from) => copy::stream(from.pointer().add(offset), to, PIECE),
                    None => to.write_bytes(0, PIECE),
                }
            }
        });
        Box::new(|| Ok(()))
    }
}
