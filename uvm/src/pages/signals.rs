//! The page table and the stream of faults, made with `SIGSEGV`.
//!
//! A chunk without its frame is inaccessible, so a touch of it raises the signal. The handler posts
//! the fault and sleeps until its chunk's bell rings, and the touch is then tried again. Frames move
//! with `mremap`, and carry their protection with them, so a duplicate is never writable.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{iter, thread};

use crossbeam::queue::ArrayQueue;
use parking_lot::Mutex;

use super::mappings::Homes;
use super::mover::Stuck;
use super::{Fault, FaultSource, Faults, Mover, PageTable, Placed, Refusal, Shared};
use crate::frame::Frame;
use crate::gang::Gang;
use crate::sys::futex::Bell;
use crate::sys::segv::{self, Touch};
use crate::sys::thread::{die, forked};
use crate::sys::{Errno, memory, spare};
use crate::{Access, CHUNK_SIZE, Chunk, Result, Span, ThreadId, fail};

/// The number of bells. Chunks that share one wake each other's threads, which then fault again.
const BELLS: usize = 4096;
/// More threads than this can fault at once, but have to wait for room.
const QUEUE: usize = 1024;
/// How often a waiting thread looks for other signals, which are blocked meanwhile.
const GLANCE: Duration = Duration::from_millis(10);

static MAILBOX: OnceLock<Mailbox> = OnceLock::new();

/// What the handler shares with the fault service. None of it needs a lock.
#[derive(Debug)]
struct Mailbox {
    space: Span,
    /// A bit for each chunk of the space, set while it is managed.
    watched: Box<[AtomicU64]>,
    faults: ArrayQueue<Fault>,
    posted: Bell,
    bells: Box<[Bell]>,
    /// The thread whose touch the program itself has forbidden.
    forbidden: AtomicI32,
}

impl Mailbox {
    fn index(&self, chunk: Chunk) -> usize {
        Span::from(self.space.start()..chunk).len()
    }

    fn is_watched(&self, chunk: Chunk) -> bool {
        let index = self.index(chunk);
        self.space.contains(chunk) && self.watched[index / 64].load(SeqCst) >> (index % 64) & 1 == 1
    }

    fn set_watched(&self, span: Span, is_watched: bool) {
        let (start, end) = (self.index(span.start()), self.index(span.end()));
        for word in start / 64..end.div_ceil(64) {
            let (first, count) =
                (start.max(word * 64), end.min(word * 64 + 64) - start.max(word * 64));
            let bits = u64::MAX >> (64 - count) << (first % 64);
            match is_watched {
                true => self.watched[word].fetch_or(bits, SeqCst),
                false => self.watched[word].fetch_and(!bits, SeqCst),
            };
        }
    }

    fn bell(&self, chunk: Chunk) -> &Bell {
        &self.bells[chunk.address() / CHUNK_SIZE % BELLS]
    }

    fn wake(&self, span: Span) {
        span.iter().take(BELLS).for_each(|chunk| self.bell(chunk).ring());
    }
}

/// The signal handler's part. It says whether the touch should be tried again.
fn post(touch: &Touch<'_>) -> bool {
    let (&Touch { address, access, registers, .. }, chunk) =
        (touch, Chunk::containing(touch.address));
    let Some(mailbox) = MAILBOX.get().filter(|it| it.is_watched(chunk) && !forked()) else {
        return false;
    };
    let (bell, thread) = (mailbox.bell(chunk), ThreadId(nix::unistd::gettid().as_raw()));
    let (seen, received) = (bell.rings(), Instant::now());
    let fault = Fault { address, access, protected: false, thread, registers, received };
    while mailbox.faults.push(fault).is_err() {
        thread::yield_now();
    }
    mailbox.posted.ring();
    loop {
        bell.wait(seen, Some(GLANCE));
        if bell.rings() != seen || touch.is_interrupted() {
            return mailbox.forbidden.compare_exchange(thread.0, 0, SeqCst, SeqCst).is_err();
        }
    }
}

/// The process's handler of `SIGSEGV`.
#[derive(Debug)]
pub(super) struct Source(&'static Mailbox);

impl Source {
    /// It serves `space`, which is the only one that the process will have.
    pub(super) fn open(space: Span) -> Self {
        spare::fill();
        Self(MAILBOX.get_or_init(|| Mailbox {
            space,
            watched: iter::repeat_with(AtomicU64::default).take(space.len().div_ceil(64)).collect(),
            faults: ArrayQueue::new(QUEUE),
            posted: Bell::default(),
            bells: iter::repeat_with(Bell::default).take(BELLS).collect(),
            forbidden: AtomicI32::new(0),
        }))
    }
}

impl FaultSource for Source {
    fn kind(&self) -> Faults {
        Faults::Signal
    }

    fn watch(&self, span: Span) -> Result<(), Errno> {
        segv::install(segv::Server::Pages, post);
        self.0.set_watched(span, true);
        Ok(())
    }

    fn unwatch(&self, span: Span) {
        self.0.set_watched(span, false);
    }

    fn take(&self) -> Option<Fault> {
        self.0.faults.pop()
    }

    fn wait(&self) {
        let seen = self.0.posted.rings();
        if self.0.faults.is_empty() {
            self.0.posted.wait(seen, None);
        }
    }

    fn wake(&self, span: Span) {
        self.0.wake(span);
    }

    fn dismiss(&self, _: Fault) {
        unreachable!("only faults in the space are posted");
    }

    fn is_user_mode_only(&self) -> bool {
        true
    }

    fn page_table(
        &'static self,
        wanted: Option<Mover>,
        _: Arc<Gang>,
    ) -> Result<(Arc<dyn PageTable>, Mover)> {
        if wanted == Some(Mover::Move) {
            fail!(
                Unavailable,
                "the mover `move` needs userfaultfd, and faults are served by signals here"
            );
        }
        let table = Table { mailbox: self.0, homes: Homes::default(), protected: Mutex::default() };
        Ok((Arc::new(table), Mover::Mremap))
    }
}

/// One engine's way of moving frames.
#[derive(Debug)]
struct Table {
    mailbox: &'static Mailbox,
    homes: Homes,
    /// The chunks that are mapped read-only.
    protected: Mutex<BTreeSet<Chunk>>,
}

/// Changes the access to `span`, with mappings from the reserve if the process has no others.
fn allow(span: Span, access: Option<Access>) -> Result<(), Errno> {
    // SAFETY: a touch of a chunk that this forbids is served, and nothing else touches a home.
    spare::spend_on(|| unsafe { memory::allow(span, access) })
}

/// Undoes a change of access, or aborts.
fn restore(span: Span) {
    if let Err(errno) = allow(span, Some(Access::Write)) {
        die(crate::sys::explain(format_args!("opening {:?} again", span.start()), errno));
    }
}

/// Frames whose chunks and homes are both consecutive.
#[derive(Clone, Copy)]
struct Run {
    chunks: Span,
    homes: Span,
}

impl Run {
    fn new(Placed { chunk, frame }: Placed, count: usize) -> Self {
        Self { chunks: Span::new(chunk, count), homes: Span::new(frame.home(), count) }
    }

    /// Moves the pages of `from` to `to`, which are this run's two sides.
    ///
    /// # Safety
    ///
    /// As [`memory::remap`].
    unsafe fn remap(self, from: Span, to: Span) -> Result<(), Stuck> {
        // SAFETY: passed on to the caller.
        let remap = |from, to| unsafe { memory::remap(from, to) };
        let at_once = from.len() > 1 && memory::remap_crosses_mappings();
        if at_once && remap(from, to).is_ok() {
            return Ok(());
        }
        (0..from.len()).try_for_each(|done| {
            let [from, to] = [from, to].map(|side| Span::from(side.start().after(done)));
            // The call that failed may have moved the first few.
            if at_once && memory::has_moved(from, to) {
                return Ok(());
            }
            memory::retry_unsplit(self.chunks.start().after(done), || remap(from, to))
                .map_err(|errno| Stuck { done, errno })
        })
    }
}

/// Calls `shift` for each run of the sorted `frames`, and then singly for those that it left.
fn by_runs(frames: &[Placed], shift: impl Fn(Run) -> Result<(), Stuck>) -> Vec<Refusal> {
    let mut refused = Vec::new();
    for run in frames.chunk_by(Placed::is_followed_by) {
        let Err(Stuck { done, .. }) = shift(Run::new(run[0], run.len())) else { continue };
        refused.extend(run[done..].iter().filter_map(|&placed| {
            Some(Refusal { chunk: placed.chunk, errno: shift(Run::new(placed, 1)).err()?.errno })
        }));
    }
    refused
}

fn stuck(errno: Errno) -> Stuck {
    Stuck { done: 0, errno }
}

fn sorted(frames: &[Placed]) -> Vec<Placed> {
    let mut frames = frames.to_vec();
    frames.sort_unstable();
    frames
}

/// The `unsafe` methods here have the contract of [`PageTable`]'s.
impl Table {
    unsafe fn map_run(run: Run) -> Result<(), Stuck> {
        if memory::has_pages(run.chunks) {
            return Err(stuck(Refusal::REPLACED));
        }
        // SAFETY: the caller owns both, and nothing touches the home of a mapped frame.
        unsafe { run.remap(run.homes, run.chunks) }
    }

    unsafe fn map_protected(&self, placed: Placed) -> Result<(), Errno> {
        let run = Run::new(placed, 1);
        let moved = allow(run.homes, Some(Access::Read))
            // SAFETY: passed on to the caller.
            .and_then(|()| unsafe { Self::map_run(run) }.map_err(|stuck| stuck.errno));
        restore(run.homes);
        moved.map(|()| _ = self.protected.lock().insert(placed.chunk))
    }

    unsafe fn park_run(&self, run: Run, is_closed: bool) -> Result<(), Stuck> {
        if memory::has_holes(run.chunks) {
            return Err(stuck(Refusal::REPLACED));
        }
        if !is_closed {
            allow(run.chunks, None).map_err(stuck)?;
        }
        // SAFETY: the caller owns both. The chunks stay inaccessible, so their touches are served.
        let moved = unsafe { run.remap(run.chunks, run.homes) };
        let count = moved.as_ref().err().map_or(run.homes.len(), |stuck| stuck.done);
        restore(Span::new(run.homes.start(), count));
        for (chunk, home) in run.chunks.iter().zip(run.homes.iter()).take(count) {
            self.protected.lock().remove(&chunk);
            self.homes.note_arrival(home);
        }
        moved
    }
}

impl PageTable for Table {
    fn adopt(&self, homes: Span) -> Result<()> {
        self.homes.add(homes);
        Ok(())
    }

    unsafe fn park(&self, frames: &[Placed]) -> Vec<Refusal> {
        segv::reclaim();
        let mut refused = Vec::new();
        // Closing interrupts every busy core, so neighbours are closed at once, whatever their homes.
        for neighbours in sorted(frames).chunk_by(|a, b| b.chunk == a.chunk.after(1)) {
            let span = Span::new(neighbours[0].chunk, neighbours.len());
            let is_closed = allow(span, None).is_ok();
            memory::unlock(span);
            // SAFETY: passed on to the caller.
            refused.extend(by_runs(neighbours, |run| unsafe { self.park_run(run, is_closed) }));
        }
        for Refusal { chunk, .. } in &refused {
            let access =
                if self.protected.lock().contains(chunk) { Access::Read } else { Access::Write };
            // This fails only where the program has unmapped the chunk, or it was never closed.
            _ = allow((*chunk).into(), Some(access));
        }
        refused
    }

    unsafe fn map(&self, frames: &[Placed]) -> Vec<Refusal> {
        // SAFETY: passed on to the caller.
        by_runs(&sorted(frames), |run| unsafe { Self::map_run(run) })
    }

    unsafe fn map_own_pages(&self, unmapped: &[Placed], _: &[Placed]) -> Vec<Refusal> {
        // SAFETY: passed on to the caller.
        unsafe { self.map(unmapped) }
    }

    unsafe fn share(&self, frames: &[(Placed, Option<Frame>)]) -> Vec<Shared> {
        segv::reclaim();
        // SAFETY: passed on to the caller.
        let share = |&(placed, _): &(Placed, _)| match unsafe { self.map_protected(placed) } {
            Ok(()) => Shared::Intact,
            Err(errno) => Shared::Refused(Refusal { chunk: placed.chunk, errno }),
        };
        frames.iter().map(share).collect()
    }

    fn allow_writes(&self, chunk: Chunk) {
        restore(chunk.into());
        self.protected.lock().remove(&chunk);
    }

    unsafe fn abandon(&self, Placed { chunk, .. }: Placed) {
        self.protected.lock().remove(&chunk);
        // SAFETY: the caller owns the chunk, and has given up its contents.
        if let Err(errno) = spare::spend_on(|| unsafe { memory::reset(chunk.into()) }) {
            die(crate::sys::explain(format_args!("freeing the pages of {chunk:?}"), errno));
        }
    }

    /// The program has forbidden the touch with `mprotect`, so its own handler gets the signal.
    fn diagnose(&self, fault: Fault) {
        if !memory::is_allowed(fault.address, fault.access) {
            self.mailbox.forbidden.store(fault.thread.0, SeqCst);
        }
    }

    fn wake(&self, span: Span) {
        self.mailbox.wake(span);
    }
}
