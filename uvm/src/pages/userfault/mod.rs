//! The stream of faults, made with a userfaultfd.
//!
//! A chunk without its frame has no pages, so a touch of it is reported. [`table`] moves the frames.

mod process;
mod table;

use std::sync::Arc;
use std::time::Instant;

use userfaultfd::{Event, FaultKind, ReadWrite};

use self::process::Process;
use self::table::Table;
use super::{Fault, FaultSource, Faults, Mover, PageTable};
use crate::gang::Gang;
use crate::sys::thread::die;
use crate::sys::uffd::{Listener, Userfault};
use crate::sys::{self, Errno, memory, spare};
use crate::{Access, Result, Span, ThreadId};

/// Hears of the process's faults.
#[derive(Debug)]
pub(super) struct Source {
    process: Process,
    listener: Listener,
}

impl Source {
    pub(super) fn open(user_mode_only: bool) -> Result<Self> {
        let uffd = Userfault::open(user_mode_only)?;
        let listener =
            uffd.listen().map_err(|errno| sys::explain("setting up the userfaultfd", errno))?;
        spare::fill();
        Ok(Self { process: Process::new(uffd), listener })
    }
}

impl FaultSource for Source {
    fn kind(&self) -> Faults {
        Faults::Userfaultfd
    }

    fn watch(&self, span: Span) -> Result<(), Errno> {
        // The span is registered before it is opened, so the kernel never fills a page by itself.
        self.process.uffd.watch(span).and_then(|()| memory::open(span))
    }

    /// Replacing the mapping ends its registration.
    fn unwatch(&self, _: Span) {}

    fn take(&self) -> Option<Fault> {
        let event = self
            .process
            .uffd
            .take_event(&self.listener)
            .unwrap_or_else(|errno| unreadable(errno))?;
        let Event::Pagefault { kind, rw, addr, thread_id } = event else { return None };
        let fault = Fault {
            address: addr.addr(),
            access: if rw == ReadWrite::Write { Access::Write } else { Access::Read },
            protected: kind == FaultKind::WriteProtected,
            thread: ThreadId(thread_id.as_raw()),
            registers: None,
            received: Instant::now(),
        };
        self.process.writing.note(&fault);
        Some(fault)
    }

    fn wait(&self) {
        self.listener.wait().unwrap_or_else(|errno| unreadable(errno));
    }

    fn wake(&self, span: Span) {
        self.process.wake(span);
    }

    fn dismiss(&self, fault: Fault) {
        // A swapped-out page can carry its write protection home with it.
        if fault.protected {
            _ = self.process.uffd.unprotect(fault.chunk().into());
        }
        self.wake(fault.chunk().into());
    }

    fn is_user_mode_only(&self) -> bool {
        self.process.uffd.is_user_mode_only()
    }

    fn page_table(
        &'static self,
        wanted: Option<Mover>,
        lanes: Arc<Gang>,
    ) -> Result<(Arc<dyn PageTable>, Mover)> {
        let mover = Mover::choose(&self.process.uffd, wanted)?;
        Ok((Arc::new(Table::new(&self.process, mover, lanes)), mover))
    }
}

fn unreadable(errno: Errno) -> ! {
    die(format_args!(
        "cannot read the userfaultfd: {errno}. Has the program closed uvm's descriptors?"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::Frame;
    use crate::pages::Placed;
    use crate::sys::memory::Segment;
    use crate::{CHUNK_SIZE, Chunk};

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

        source.process.allowance.exhaust();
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
            source
                .process
                .uffd
                .move_pages(home.address(), chunk.address(), CHUNK_SIZE / 4)
                .unwrap();
            assert!(table.map(&placed).is_empty());
            source
                .process
                .uffd
                .move_pages(chunk.address(), home.address(), CHUNK_SIZE / 8)
                .unwrap();
            assert!(table.park(&placed).is_empty());
            assert!(
                std::slice::from_raw_parts(first_byte(home), CHUNK_SIZE).iter().all(|&it| it == 7)
            );
        }
    }
}
