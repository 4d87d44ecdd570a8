//! The page table and the stream of faults, made with a userfaultfd.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use userfaultfd::{Event, FaultKind, ReadWrite};

use super::mover::{Direction, Stuck};
use super::scratch::Scratch;
use super::{Fault, FaultSource, Mover, PageTable, Placed, Refusal, Shared};
use crate::device::Frame;
use crate::gang::{Gang, Priority};
use crate::sys::thread::die;
use crate::sys::uffd::Userfault;
use crate::sys::{self, Errno, memory};
use crate::{Access, CHUNK_SIZE, Chunk, Result, Span, ThreadId, copy};

/// The process's userfaultfd.
#[derive(Debug)]
pub(super) struct Source {
    uffd: Userfault,
}

impl Source {
    pub(super) fn open(user_mode_only: bool) -> Result<Self> {
        let uffd = Userfault::open(user_mode_only)?;
        uffd.stop_blocking().map_err(|errno| sys::explain("setting up the userfaultfd", errno))?;
        Ok(Self { uffd })
    }
}

impl FaultSource for Source {
    fn watch(&self, span: Span) -> Result<(), Errno> {
        // The span is registered before it is opened, so the kernel never fills a page by itself.
        self.uffd.watch(span).and_then(|()| memory::open(span))
    }

    fn take(&self) -> Option<Fault> {
        let event = self.uffd.take_event().unwrap_or_else(|errno| unreadable(errno))?;
        let Event::Pagefault { kind, rw, addr, thread_id } = event else { return None };
        Some(Fault {
            address: addr.addr(),
            access: if rw == ReadWrite::Write { Access::Write } else { Access::Read },
            protected: kind == FaultKind::WriteProtected,
            thread: ThreadId(thread_id.as_raw()),
            received: Instant::now(),
        })
    }

    fn wait(&self) {
        self.uffd.wait().unwrap_or_else(|errno| unreadable(errno));
    }

    fn wake(&self, span: Span) {
        if let Err(errno) = self.uffd.wake(span) {
            die(format_args!("cannot wake the threads that wait at {:?}: {errno}", span.start()));
        }
    }

    fn dismiss(&self, fault: Fault) {
        // A swapped-out page can carry its write protection home with it.
        if fault.protected {
            _ = self.uffd.unprotect(fault.chunk().into());
        }
        self.wake(fault.chunk().into());
    }

    fn is_user_mode_only(&self) -> bool {
        self.uffd.is_user_mode_only()
    }

    fn page_table(
        &'static self,
        wanted: Option<Mover>,
        lanes: Arc<Gang>,
    ) -> Result<(Arc<dyn PageTable>, Mover)> {
        let mover = Mover::choose(&self.uffd, wanted)?;
        let scratch = Scratch::new(lanes.size());
        Ok((Arc::new(Table { source: self, mover, lanes, scratch }), mover))
    }
}

fn unreadable(errno: Errno) -> ! {
    die(format_args!("cannot read the userfaultfd: {errno}"))
}

/// One engine's way of moving frames.
#[derive(Debug)]
struct Table {
    source: &'static Source,
    mover: Mover,
    lanes: Arc<Gang>,
    scratch: Scratch,
}

impl PageTable for Table {
    fn adopt(&self, homes: Span) -> Result<()> {
        let adopted = self.mover.adopt(&self.source.uffd, homes);
        adopted.map_err(|errno| sys::explain("growing a pool", errno))
    }

    unsafe fn park(&self, frames: &[Placed]) -> Vec<Refusal> {
        // SAFETY: passed on to the caller.
        unsafe { self.shift(Direction::Park, frames) }
    }

    unsafe fn map(&self, frames: &[Placed]) -> Vec<Refusal> {
        // SAFETY: passed on to the caller.
        unsafe { self.shift(Direction::Map, frames) }
    }

    unsafe fn map_own_pages(&self, unmapped: &[Placed], _mapped: &[Placed]) -> Vec<Refusal> {
        // SAFETY: passed on to the caller.
        unsafe { self.shift(Direction::Map, unmapped) }
    }

    unsafe fn share(&self, frames: &[(Placed, Option<Frame>)]) -> Vec<Shared> {
        let outcomes = vec![OnceLock::new(); frames.len()];
        self.lanes.for_each(frames.len(), frames.len(), Priority::Urgent, |index| {
            let (placed, witness) = frames[index];
            // SAFETY: the caller owns both frames, and a scratch frame is this thread's alone.
            let shared = unsafe {
                match witness {
                    Some(witness) => Ok(self.map_protected(placed, witness)),
                    None => self.scratch.with(|snapshot| {
                        snapshot.pointer().copy_from(placed.frame.pointer(), CHUNK_SIZE);
                        self.map_protected(placed, snapshot)
                    }),
                }
            };
            let refused = |errno| Shared::Refused(Refusal { chunk: placed.chunk, errno });
            _ = outcomes[index].set(shared.unwrap_or_else(refused));
        });
        outcomes.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    fn allow_writes(&self, chunk: Chunk) {
        if let Err(errno) = self.source.uffd.unprotect(chunk.into()) {
            die(format_args!("cannot make {chunk:?} writable: {errno}"));
        }
    }

    unsafe fn abandon(&self, Placed { chunk, .. }: Placed) {
        // SAFETY: the caller owns the chunk, and has given up its contents.
        if let Err(errno) = unsafe { memory::drop_pages(chunk.into()) } {
            die(format_args!("cannot free the pages of {chunk:?}: {errno}"));
        }
    }

    fn is_absent(&self, address: usize) -> bool {
        memory::is_absent(address)
    }

    fn wake(&self, span: Span) {
        self.source.wake(span);
    }
}

impl Table {
    /// Moves `frames` in as few calls as their homes allow.
    unsafe fn shift(&self, direction: Direction, frames: &[Placed]) -> Vec<Refusal> {
        let (mut frames, mut refusals) = (frames.to_vec(), Vec::new());
        frames.sort_unstable();
        let consecutive = |a: &Placed, b: &Placed| {
            (b.chunk, b.frame.home()) == (a.chunk.after(1), a.frame.home().after(1))
        };
        for mut run in frames.chunk_by(consecutive) {
            while let Some(first) = run.first() {
                let (chunks, home) = (Span::new(first.chunk, run.len()), first.frame.home());
                // SAFETY: passed on to the caller.
                let moved = unsafe { self.mover.shift(&self.source.uffd, direction, chunks, home) };
                let Err(Stuck { done, errno }) = moved else { break };
                refusals.push(Refusal { chunk: run[done].chunk, errno });
                run = &run[done + 1..];
            }
        }
        refusals
    }

    /// Maps a frame read-only. It arrives writable and can only then be protected, so it is
    /// compared with `witness`, which has the bytes that it had, to see if a write slipped in.
    unsafe fn map_protected(&self, placed: Placed, witness: Frame) -> Shared {
        // SAFETY: passed on to the caller.
        if let Some(&refusal) = unsafe { self.shift(Direction::Map, &[placed]) }.first() {
            return Shared::Refused(refusal);
        }
        let pages = std::ptr::with_exposed_provenance(placed.chunk.address());
        // SAFETY: the chunk is mapped and protected and the witness is parked, so reading them can
        // neither fault nor race.
        let same = || unsafe { copy::same(pages, witness.pointer(), CHUNK_SIZE) };
        let intact = self.source.uffd.protect(placed.chunk.into()).is_ok() && same();
        if intact { Shared::Intact } else { Shared::Written }
    }
}
