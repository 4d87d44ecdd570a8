//! The page table, made with a userfaultfd.
//!
//! Frames move between their homes and their chunks with `UFFDIO_MOVE` or `mremap`. When `mremap`
//! would use up the process's mappings, they are copied instead.

use std::collections::BTreeMap;
use std::sync::{Arc, Once, OnceLock};

use super::process::Process;
use crate::frame::Frame;
use crate::gang::{Gang, Priority};
use crate::pages::copies::{self, Copies};
use crate::pages::mappings::Homes;
use crate::pages::mover::{Stuck, move_run};
use crate::pages::scratch::Scratch;
use crate::pages::{Fault, Mover, PageTable, Placed, Refusal, Shared};
use crate::sys::thread::die;
use crate::sys::{self, Errno, memory};
use crate::{Access, CHUNK_SIZE, Chunk, Result, Span, copy, warn};

/// One engine's way of moving frames.
#[derive(Debug)]
pub(super) struct Table {
    process: &'static Process,
    mover: Mover,
    lanes: Arc<Gang>,
    scratch: Scratch,
    copies: Copies,
    homes: Homes,
}

/// Which way frames go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Direction {
    /// To their chunks, unless mappings are short.
    Map,
    /// To their chunks, for as long as the kernel allows.
    MapRegardless,
    Park,
}

impl PageTable for Table {
    fn adopt(&self, homes: Span) -> Result<()> {
        if self.mover == Mover::Mremap {
            // These homes must not be registered. They would merge with a frame as it arrives, the
            // kernel would unregister both, and the neighbour would later read as zeros.
            self.homes.add(homes);
            return Ok(());
        }
        self.process.uffd.accept_moves(homes).map_err(|errno| sys::explain("growing a pool", errno))
    }

    unsafe fn map(&self, frames: &[Placed]) -> Vec<Refusal> {
        // SAFETY: passed on to the caller.
        let mut refused = unsafe { self.shift(Direction::Map, frames.to_vec()) };
        let lacks_mapping = |errno| self.mover == Mover::Mremap && errno == Errno::ENOMEM;
        let to_copy: Vec<Placed> =
            refused.extract_if(.., |(_, errno)| lacks_mapping(*errno)).map(|(at, _)| at).collect();
        // SAFETY: as above, and these frames are still parked.
        refused
            .extend(self.copy_each(&to_copy, |at| unsafe { self.copies.map(at, Access::Write) }));
        refusals(refused)
    }

    unsafe fn park(&self, frames: &[Placed]) -> Vec<Refusal> {
        let (copied, moved): (Vec<Placed>, _) =
            frames.iter().partition(|placed| self.copies.contains(placed.chunk));
        // SAFETY: passed on to the caller.
        let mut refused = unsafe { self.shift(Direction::Park, moved) };
        // SAFETY: as above.
        refused.extend(self.copy_each(&copied, |placed| unsafe { self.copies.park(placed) }));
        refusals(refused)
    }

    unsafe fn map_own_pages(&self, unmapped: &[Placed], mapped: &[Placed]) -> Vec<Refusal> {
        // SAFETY: passed on to the caller.
        let mut refused = unsafe { self.shift(Direction::MapRegardless, unmapped.to_vec()) };
        let copied = mapped.iter().filter(|placed| self.copies.contains(placed.chunk));
        refused.extend(copied.map(|&placed| (placed, Errno::ENOMEM)));
        refusals(refused)
    }

    /// A frame arrives writable and can only then be protected, so a write can slip in between.
    /// Each is therefore compared afterwards with a witness, which has the bytes that it had.
    unsafe fn share(&self, frames: &[(Placed, Option<Frame>)]) -> Vec<Shared> {
        // A change to the page table interrupts every busy core, so the frames that came with a
        // witness are all mapped before the lanes start comparing.
        let witnessed = frames.iter().filter_map(|&(placed, witness)| witness.map(|_| placed));
        // SAFETY: passed on to the caller.
        let failed = unsafe { self.map_and_protect(&witnessed.collect::<Vec<_>>()) };
        self.on_lanes(frames, |(placed, witness)| match witness {
            Some(witness) => {
                let outcome = failed.get(&placed.chunk).copied();
                // SAFETY: the caller owns both, and the chunk is now mapped and protected.
                outcome.unwrap_or_else(|| unsafe { compare(placed.chunk, witness) })
            }
            // SAFETY: passed on to the caller.
            None => unsafe { self.share_alone(placed) },
        })
    }

    fn allow_writes(&self, chunk: Chunk) {
        copies::allow_writes(&self.process.uffd, chunk);
    }

    unsafe fn abandon(&self, Placed { chunk, frame }: Placed) {
        // SAFETY: the caller owns both, and has given up their contents.
        unsafe {
            copies::empty(chunk);
            if self.copies.forget(chunk) {
                copies::empty(frame.home());
            }
        }
    }

    fn diagnose(&self, Fault { address, .. }: Fault) {
        if memory::is_absent(address) {
            die(format_args!(
                "the page at {address:#x} was dropped behind uvm's back, as by madvise: use discard"
            ));
        }
    }

    fn wake(&self, span: Span) {
        self.process.wake(span);
    }
}

/// The `unsafe` methods here have the contract of [`PageTable`]'s.
impl Table {
    pub(super) fn new(process: &'static Process, mover: Mover, lanes: Arc<Gang>) -> Self {
        let (scratch, copies) = (Scratch::new(lanes.size()), Copies::new(&process.uffd));
        Self { process, mover, lanes, scratch, copies, homes: Homes::default() }
    }

    /// Moves `frames` in as few calls as their homes allow, and returns those that did not move.
    unsafe fn shift(&self, direction: Direction, mut frames: Vec<Placed>) -> Vec<(Placed, Errno)> {
        frames.sort_unstable();
        let mut refused = Vec::new();
        for mut run in frames.chunk_by(Placed::is_followed_by) {
            while !run.is_empty() {
                let ours = self.count_registered(run);
                // SAFETY: passed on to the caller.
                let Stuck { done, errno } = match unsafe { self.shift_run(direction, &run[..ours]) }
                {
                    Ok(()) if ours == run.len() => break,
                    Ok(()) => Stuck { done: ours, errno: Refusal::REPLACED },
                    Err(stuck) => stuck,
                };
                // SAFETY: as above.
                let mended = unsafe { self.mend(direction, run[done], errno) };
                refused.extend(mended.err().map(|errno| (run[done], errno)));
                run = &run[done + 1..];
            }
        }
        refused
    }

    /// How many of the first chunks of `run` are still as uvm mapped them. A mapping that the program
    /// has put in their place would move too, and then read as zeros.
    fn count_registered(&self, run: &[Placed]) -> usize {
        let is_registered = |span| self.process.uffd.is_registered(span);
        match run.len() > 1 && is_registered(Span::new(run[0].chunk, run.len())) {
            true => run.len(),
            false => run.iter().take_while(|placed| is_registered(placed.chunk.into())).count(),
        }
    }

    /// Tries once more to move a frame that was stuck with `errno`, if that may be because of the
    /// program's locks, advice or protection.
    unsafe fn mend(&self, direction: Direction, placed: Placed, errno: Errno) -> Result<(), Errno> {
        if errno == Errno::ENOENT
            && direction == Direction::Park
            && memory::has_holes(placed.chunk.into())
        {
            return Err(Refusal::REPLACED);
        }
        if !matches!(errno, Refusal::REPLACED | Errno::EINVAL | Errno::EEXIST | Errno::EFAULT) {
            return Err(errno);
        }
        let (chunk, home) = (Span::from(placed.chunk), Span::from(placed.frame.home()));
        [chunk, home].into_iter().for_each(memory::normalize);
        if direction == Direction::Park {
            // SAFETY: the home of a mapped frame has only what `mlockall` has put there.
            _ = unsafe { memory::drop_pages(home) };
        }
        let attempt = || match self.count_registered(&[placed]) {
            0 => Err(Refusal::REPLACED),
            // SAFETY: passed on to the caller.
            _ => unsafe { self.shift_run(direction, &[placed]) }.map_err(|stuck| stuck.errno),
        };
        attempt().or_else(|errno| {
            memory::open(chunk).or(Err(errno))?;
            attempt().inspect(|()| warn_of_lost_protection())
        })
    }

    /// Moves frames whose chunks and homes are both consecutive, up to the first that is stuck.
    unsafe fn shift_run(&self, direction: Direction, run: &[Placed]) -> Result<(), Stuck> {
        if self.mover == Mover::Mremap {
            // Chunks go one at a time. A call that crosses the end of a mapping fails, and older
            // kernels have unmapped its destination by then.
            run.iter().enumerate().try_for_each(|(done, &placed)| {
                // SAFETY: passed on to the caller.
                unsafe { self.remap(direction, placed) }.map_err(|errno| Stuck { done, errno })
            })?;
            // The advice can cost mappings. It ends when a frame arrives, which brings its own.
            let Process { writing, allowance, .. } = self.process;
            if direction == Direction::Park
                && run.len() > 1
                && writing.is_likely()
                && allowance.take()
            {
                memory::use_small_pages(Span::new(run[0].chunk, run.len()));
            }
            return Ok(());
        }
        let Some(first) = run.first() else { return Ok(()) };
        let (chunk, home) = (first.chunk, first.frame.home());
        let (from, to) = if direction == Direction::Park { (chunk, home) } else { (home, chunk) };
        // SAFETY: `move_run` stays within the run, which the caller owns.
        let call = |from, to, length| unsafe { self.process.uffd.move_pages(from, to, length) };
        move_run(from, to, run.len(), call)
    }

    unsafe fn remap(&self, direction: Direction, placed: Placed) -> Result<(), Errno> {
        let Process { uffd, allowance, arriving, .. } = self.process;
        let (chunk, home) = (placed.chunk, placed.frame.home());
        if direction == Direction::Park {
            // A GPU would go on copying the pages that it has pinned, and not their replacements.
            if memory::has_holes(chunk.into()) {
                return Err(Refusal::REPLACED);
            }
            memory::unlock(chunk.into());
            // SAFETY: the caller owns both. The chunk stays registered, so its touches are served.
            unsafe { memory::remap(chunk.into(), home.into()) }?;
            // The frame has brought the program's protection along.
            if !memory::is_allowed(home.address(), Access::Write) {
                _ = memory::open(home.into()).and(memory::open(chunk.into()));
                warn_of_lost_protection();
            }
            self.homes.note_arrival(home);
            return Ok(());
        }
        if !allowance.take() && direction == Direction::Map {
            return Err(Errno::ENOMEM);
        }
        let _alone = arriving.lock();
        // SAFETY: the caller owns both, and nothing touches the home of a mapped frame.
        let moved = unsafe { memory::remap(home.into(), chunk.into()) };
        if moved == Err(Errno::ENOMEM) {
            allowance.exhaust();
        }
        moved?;
        // The arrival is not registered, so the chunk would read as zeros once it is parked again.
        if let Err(errno) = uffd.watch(chunk.into()) {
            die(sys::explain(format_args!("registering {chunk:?} again"), errno));
        }
        Ok(())
    }

    /// Maps and protects `frames`. Returns the outcomes of the chunks for which either step failed.
    unsafe fn map_and_protect(&self, frames: &[Placed]) -> BTreeMap<Chunk, Shared> {
        // SAFETY: passed on to the caller.
        let refused = unsafe { self.map(frames) }.into_iter();
        let mut failed: BTreeMap<_, _> = refused.map(|r| (r.chunk, Shared::Refused(r))).collect();
        for &Placed { chunk, .. } in frames {
            if !failed.contains_key(&chunk) && self.process.uffd.protect(chunk.into()).is_err() {
                failed.insert(chunk, Shared::Written);
            }
        }
        failed
    }

    /// Shares a frame that has no witness, by making one in scratch memory.
    unsafe fn share_alone(&self, placed: Placed) -> Shared {
        // SAFETY: the caller owns the chunk and its frame, and the snapshot is this thread's alone.
        let shared = self.scratch.with(|snapshot| unsafe {
            snapshot.pointer().copy_from_nonoverlapping(placed.frame.pointer(), CHUNK_SIZE);
            let failed = self.map_and_protect(&[placed]).remove(&placed.chunk);
            failed.unwrap_or_else(|| compare(placed.chunk, snapshot))
        });
        // A copy is protected from the start, so it needs no witness.
        // SAFETY: passed on to the caller.
        let copy = |_| unsafe { self.copies.map(placed, Access::Read) }.map(|()| Shared::Intact);
        let refused = |errno| Shared::Refused(Refusal { chunk: placed.chunk, errno });
        shared.or_else(copy).unwrap_or_else(refused)
    }

    /// Calls `copy` for each of `frames` on the lanes, and returns those for which it failed.
    fn copy_each(
        &self,
        frames: &[Placed],
        copy: impl Fn(Placed) -> Result<(), Errno> + Sync,
    ) -> impl Iterator<Item = (Placed, Errno)> {
        let failure = |placed| copy(placed).err().map(|errno| (placed, errno));
        self.on_lanes(frames, failure).into_iter().flatten()
    }

    /// Calls `work` for each of `items` on the lanes, and returns the results in order.
    fn on_lanes<T: Copy + Sync, R: Send + Sync>(
        &self,
        items: &[T],
        work: impl Fn(T) -> R + Sync,
    ) -> Vec<R> {
        let results: Vec<OnceLock<R>> = items.iter().map(|_| OnceLock::new()).collect();
        self.lanes.for_each(items.len(), items.len(), Priority::Urgent, |index| {
            _ = results[index].set(work(items[index]));
        });
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }
}

fn warn_of_lost_protection() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        warn("a chunk has moved, and so has lost the protection that mprotect gave it")
    });
}

fn refusals(refused: Vec<(Placed, Errno)>) -> Vec<Refusal> {
    refused.into_iter().map(|(placed, errno)| Refusal { chunk: placed.chunk, errno }).collect()
}

/// Whether `chunk` still has the bytes of `witness`.
///
/// # Safety
///
/// The chunk is mapped and protected and the witness is parked, so reading them can neither fault
/// nor race.
unsafe fn compare(chunk: Chunk, witness: Frame) -> Shared {
    let pages = std::ptr::with_exposed_provenance(chunk.address());
    // SAFETY: passed on to the caller.
    let same = unsafe { copy::same(pages, witness.pointer(), CHUNK_SIZE) };
    if same { Shared::Intact } else { Shared::Written }
}
