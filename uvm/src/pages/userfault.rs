//! The page table and the stream of faults, made with a userfaultfd.
//!
//! A chunk without its frame has no pages, so a touch of it is reported. Frames move between their
//! homes and their chunks with `UFFDIO_MOVE` or `mremap`. When `mremap` would use up the process's
//! mappings, they are copied instead.

use std::collections::BTreeMap;
use std::sync::{Arc, Once, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use userfaultfd::{Event, FaultKind, ReadWrite};

use super::copies::{self, Copies};
use super::mappings::{Allowance, Homes};
use super::mover::{Stuck, move_run};
use super::scratch::Scratch;
use super::writing::Writing;
use super::{Fault, FaultSource, Faults, Mover, PageTable, Placed, Refusal, Shared};
use crate::frame::Frame;
use crate::gang::{Gang, Priority};
use crate::sys::thread::die;
use crate::sys::uffd::{Listener, Userfault};
use crate::sys::{self, Errno, memory, spare};
use crate::{Access, CHUNK_SIZE, Chunk, Result, Span, ThreadId, copy, warn};

/// The process's userfaultfd.
#[derive(Debug)]
pub(super) struct Source {
    uffd: Userfault,
    listener: Listener,
    allowance: Allowance,
    /// Held from a frame's arrival by `mremap` until it is registered. Two arrivals could otherwise
    /// merge, and registering one of them would then need a mapping that may not be there.
    arriving: Mutex<()>,
    writing: Writing,
}

impl Source {
    pub(super) fn open(user_mode_only: bool) -> Result<Self> {
        let uffd = Userfault::open(user_mode_only)?;
        let listener =
            uffd.listen().map_err(|errno| sys::explain("setting up the userfaultfd", errno))?;
        spare::fill();
        let (allowance, arriving, writing) = Default::default();
        Ok(Self { uffd, listener, allowance, arriving, writing })
    }
}

impl FaultSource for Source {
    fn kind(&self) -> Faults {
        Faults::Userfaultfd
    }

    fn watch(&self, span: Span) -> Result<(), Errno> {
        // The span is registered before it is opened, so the kernel never fills a page by itself.
        self.uffd.watch(span).and_then(|()| memory::open(span))
    }

    /// Replacing the mapping ends its registration.
    fn unwatch(&self, _: Span) {}

    fn take(&self) -> Option<Fault> {
        let event =
            self.uffd.take_event(&self.listener).unwrap_or_else(|errno| unreadable(errno))?;
        let Event::Pagefault { kind, rw, addr, thread_id } = event else { return None };
        let fault = Fault {
            address: addr.addr(),
            access: if rw == ReadWrite::Write { Access::Write } else { Access::Read },
            protected: kind == FaultKind::WriteProtected,
            thread: ThreadId(thread_id.as_raw()),
            registers: None,
            received: Instant::now(),
        };
        self.writing.note(&fault);
        Some(fault)
    }

    fn wait(&self) {
        self.listener.wait().unwrap_or_else(|errno| unreadable(errno));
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
        let (scratch, copies) = (Scratch::new(lanes.size()), Copies::new(&self.uffd));
        let table = Table { source: self, mover, lanes, scratch, copies, homes: Homes::default() };
        Ok((Arc::new(table), mover))
    }
}

fn unreadable(errno: Errno) -> ! {
    die(format_args!(
        "cannot read the userfaultfd: {errno}. Has the program closed uvm's descriptors?"
    ))
}

/// One engine's way of moving frames.
#[derive(Debug)]
struct Table {
    source: &'static Source,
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
        self.source.uffd.accept_moves(homes).map_err(|errno| sys::explain("growing a pool", errno))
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
        copies::allow_writes(&self.source.uffd, chunk);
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
        self.source.wake(span);
    }
}

/// The `unsafe` methods here have the contract of [`PageTable`]'s.
impl Table {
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
        let is_registered = |span| self.source.uffd.is_registered(span);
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
            let Source { writing, allowance, .. } = self.source;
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
        let call = |from, to, length| unsafe { self.source.uffd.move_pages(from, to, length) };
        move_run(from, to, run.len(), call)
    }

    unsafe fn remap(&self, direction: Direction, placed: Placed) -> Result<(), Errno> {
        let Source { uffd, allowance, arriving, .. } = self.source;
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
            if !failed.contains_key(&chunk) && self.source.uffd.protect(chunk.into()).is_err() {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::memory::Segment;

    fn first_byte(chunk: Chunk) -> *mut u8 {
        Frame::at(chunk).pointer()
    }

    #[test]
    fn a_copied_chunk_leaves_its_frame_at_home_and_cannot_be_pinned() {
        let source: &Source = Box::leak(Box::new(Source::open(true).unwrap()));
        let lanes = Arc::new(Gang::new("test", 1, || ()).unwrap());
        let (table, _) = source.page_table(Some(Mover::Mremap), lanes).unwrap();
        let (chunks, homes) = (Segment::new(2).unwrap(), Segment::new(2).unwrap());
        source.watch(chunks.span()).unwrap();
        table.adopt(homes.span()).unwrap();
        memory::populate(homes.span()).unwrap();
        let [copied, moved] = [0, 1].map(|index| Placed {
            chunk: chunks.span().start().after(index),
            frame: Frame::at(homes.span().start().after(index)),
        });
        let is_at_home = |placed: Placed| !memory::is_absent(placed.frame.home().address());

        source.allowance.exhaust();
        // SAFETY: the chunks and frames are this test's own, and it touches only those with pages.
        unsafe {
            assert!(table.map(&[copied]).is_empty());
            assert!(table.map_own_pages(&[moved], &[]).is_empty());
            assert!(is_at_home(copied) && !is_at_home(moved));
            let refusals = table.map_own_pages(&[], &[moved, copied]);
            let refusals: Vec<_> = refusals.iter().map(|r| (r.chunk, r.errno)).collect();
            assert_eq!(refusals, [(copied.chunk, Errno::ENOMEM)]);

            first_byte(copied.chunk).write_volatile(1);
            first_byte(moved.chunk).write_volatile(2);
            assert!(table.park(&[moved, copied]).is_empty());
            assert_eq!([copied, moved].map(|placed| placed.frame.pointer().read()), [1, 2]);
            assert!(chunks.span().iter().all(|chunk| memory::is_absent(chunk.address())));

            assert!(table.map(&[copied]).is_empty());
            table.abandon(copied);
            assert!(!is_at_home(copied) && memory::is_absent(copied.chunk.address()));
        }
    }

    #[test]
    fn pages_that_the_kernel_has_moved_without_counting_them_are_kept() {
        let source: &Source = Box::leak(Box::new(Source::open(true).unwrap()));
        let lanes = Arc::new(Gang::new("test", 1, || ()).unwrap());
        // Kernels before 6.8 have neither the call nor its fault.
        let (table, Mover::Move) = source.page_table(None, lanes).unwrap() else { return };
        let (chunks, homes) = (Segment::new(1).unwrap(), Segment::new(1).unwrap());
        let (chunk, home) = (chunks.span().start(), homes.span().start());
        let placed = [Placed { chunk, frame: Frame::at(home) }];
        source.watch(chunks.span()).unwrap();
        table.adopt(homes.span()).unwrap();

        // SAFETY: the chunk and its frame are this test's own, and it reads them once it is parked.
        unsafe {
            first_byte(home).write_bytes(7, CHUNK_SIZE);
            source.uffd.move_pages(home.address(), chunk.address(), CHUNK_SIZE / 4).unwrap();
            assert!(table.map(&placed).is_empty());
            source.uffd.move_pages(chunk.address(), home.address(), CHUNK_SIZE / 8).unwrap();
            assert!(table.park(&placed).is_empty());
            assert!(
                std::slice::from_raw_parts(first_byte(home), CHUNK_SIZE).iter().all(|&it| it == 7)
            );
        }
    }
}
