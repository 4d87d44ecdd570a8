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

use super::{Frame, Pool, Vacant};
use crate::gang::{Gang, Priority};
use crate::pages::PageTable;
use crate::sys::memory::{self, Segment};
use crate::sys::spawn::spawn;
use crate::{Chunk, Result, sys};

/// The number of frames in a segment. No single move crosses the end of one.
const SEGMENT: usize = 1024;

/// Pins frames, so that a device can copy them by itself.
pub(crate) trait Pinner: Debug + Send + Sync {
    fn pin(&self, frame: Frame);

    fn is_pinned(&self, frame: Frame) -> bool;

    /// Waits until that disturbs no running work, and then unpins and returns some of the frames
    /// that `next` gives.
    fn unpin_some(&self, next: &dyn Fn() -> Option<Frame>) -> Vec<Frame>;

    /// Unpins every frame at its home, free or not. A pin that outlived its home would make the
    /// device copy dead pages for whichever pool had those addresses next.
    fn unpin_all(&self);
}

#[derive(Debug)]
pub(crate) struct Frames {
    pages: Arc<dyn PageTable>,
    lanes: Arc<Gang>,
    /// The most free frames that keep their pages.
    reserve: usize,
    free: Arc<Mutex<Free>>,
    /// Held while a segment is added, so that threads which find no frame add only one.
    growing: Mutex<()>,
    /// What pins the frames, and the bell of the thread that unpins them. Unpinning waits for running
    /// kernels, so no other thread may wait for it.
    pinner: Option<(Arc<dyn Pinner>, Sender<()>)>,
}

#[derive(Debug, Default)]
struct Free {
    warm: BTreeSet<Frame>,
    cold: BTreeSet<Frame>,
    /// Frames that have lost their pages, and may still be pinned.
    stale: Vec<Frame>,
    segments: Vec<Segment>,
}

impl Free {
    fn has_spare(&self, reserve: usize) -> bool {
        !self.stale.is_empty() || self.warm.len() > reserve
    }

    /// The next frame that should give up its pages, if only `reserve` frames may keep theirs and
    /// `wanted` accepts it.
    fn pop_spare(&mut self, reserve: usize, wanted: impl Fn(Frame) -> bool) -> Option<Frame> {
        self.stale.pop_if(|frame| wanted(*frame)).or_else(|| {
            let spare = self.warm.len() > reserve && self.warm.last().copied().is_some_and(wanted);
            spare.then(|| self.warm.pop_last())?
        })
    }
}

/// Adds a frame that is not pinned to `free`, without its pages.
fn cool(free: &Mutex<Free>, frame: Frame) {
    // SAFETY: the frame is free, so its home is ours and its contents are dead.
    let dropped = unsafe { memory::drop_pages(frame.home().into()) };
    // If its pages are locked in, the frame is forgotten: a cold one must read as zero.
    free.lock().cold.extend(dropped.ok().map(|()| frame));
}

impl Frames {
    pub(crate) fn new(pages: Arc<dyn PageTable>, lanes: Arc<Gang>, reserve: usize) -> Self {
        Self {
            pages,
            lanes,
            reserve,
            free: Arc::default(),
            growing: Mutex::default(),
            pinner: None,
        }
    }

    /// Has `pinner` pin each frame for as long as it has pages.
    pub(crate) fn pinned_by(mut self, pinner: Arc<dyn Pinner>) -> Result<Self> {
        let (bell, rings) = channel::bounded(1);
        let (free, unpinner) = (Arc::clone(&self.free), Arc::clone(&pinner));
        // It ends after the pool is dropped, and keeps the segments until they are all unpinned.
        spawn("uvm-unpin", move || {
            let trim = |reserve| {
                // Spare frames stay usable until the moment that they can be unpinned.
                let next = || free.lock().pop_spare(reserve, |_| true);
                while free.lock().has_spare(reserve) {
                    unpinner.unpin_some(&next).into_iter().for_each(|frame| cool(&free, frame));
                }
            };
            rings.iter().for_each(|()| trim(self.reserve));
            trim(0);
            unpinner.unpin_all();
        })?;
        self.pinner = Some((pinner, bell));
        Ok(self)
    }

    /// A frame that may have no pages yet, in which case it counts as zeroed.
    fn take_one(&self) -> Result<Vacant> {
        loop {
            let mut free = self.free.lock();
            let warm = free.warm.pop_first().map(|frame| Vacant { frame, zeroed: false });
            if let Some(vacant) =
                warm.or_else(|| Some(Vacant { frame: free.cold.pop_first()?, zeroed: true }))
            {
                return Ok(vacant);
            }
            drop(free);
            self.grow()?;
        }
    }

    fn grow(&self) -> Result<()> {
        let _alone = self.growing.lock();
        if !self.free.lock().cold.is_empty() {
            return Ok(());
        }
        // Under `ulimit -v` there may be addresses only for a smaller one.
        let smaller = |_| Segment::new(SEGMENT / 32).or_else(|_| Segment::new(1));
        let segment = Segment::new(SEGMENT)
            .or_else(smaller)
            .map_err(|errno| sys::explain("growing a pool", errno))?;
        self.pages.adopt(segment.span())?;
        let mut free = self.free.lock();
        free.cold.extend(segment.span().iter().map(Frame::at));
        free.segments.push(segment);
        Ok(())
    }

    /// Gives pages to `frames`, on all the lanes.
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
}

impl Pool for Frames {
    fn take(&self, chunks: &[Chunk], priority: Priority) -> Result<Vec<Vacant>> {
        let mut taken = Vec::with_capacity(chunks.len());
        let filled =
            chunks.iter().try_for_each(|_| self.take_one().map(|vacant| taken.push(vacant)));
        let cold: Vec<_> =
            taken.iter().filter(|vacant| vacant.zeroed).map(|vacant| vacant.frame).collect();
        if let Err(error) = filled.and_then(|()| self.warm(&cold, priority)) {
            taken.into_iter().for_each(|vacant| self.give(vacant.frame, !vacant.zeroed));
            return Err(error);
        }
        Ok(taken)
    }

    fn give(&self, frame: Frame, intact: bool) {
        let mut free = self.free.lock();
        if intact { _ = free.warm.insert(frame) } else { free.stale.push(frame) }
    }

    fn trim(&self) {
        let unpinned =
            |frame| !self.pinner.as_ref().is_some_and(|(pinner, _)| pinner.is_pinned(frame));
        let next = || self.free.lock().pop_spare(self.reserve, unpinned);
        std::iter::from_fn(next).for_each(|spare| cool(&self.free, spare));
        if let Some((_, bell)) =
            self.pinner.as_ref().filter(|_| self.free.lock().has_spare(self.reserve))
        {
            _ = bell.try_send(());
        }
    }

    fn growth(&self, frames: usize) -> usize {
        frames.saturating_sub(self.free.lock().warm.len())
    }
}
