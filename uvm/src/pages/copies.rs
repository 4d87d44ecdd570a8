//! Mapping a chunk by copying its frame, which is slow but needs no new mapping.
//!
//! The chunk gets pages of its own, and the frame stays at home with its pages, which a GPU may
//! have pinned. Parking copies the bytes back.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::Placed;
use super::mover::repeat;
use crate::sys::thread::die;
use crate::sys::uffd::Userfault;
use crate::sys::{Errno, memory};
use crate::{Access, CHUNK_SIZE, Chunk, copy};

/// The chunks that are mapped by copying.
#[derive(Debug)]
pub(super) struct Copies {
    uffd: &'static Userfault,
    chunks: Mutex<BTreeSet<Chunk>>,
}

impl Copies {
    pub(super) fn new(uffd: &'static Userfault) -> Self {
        Self { uffd, chunks: Mutex::default() }
    }

    pub(super) fn contains(&self, chunk: Chunk) -> bool {
        self.chunks.lock().contains(&chunk)
    }

    /// Forgets `chunk`, and says whether it was mapped by copying.
    pub(super) fn forget(&self, chunk: Chunk) -> bool {
        self.chunks.lock().remove(&chunk)
    }

    /// Gives the chunk a copy of its parked frame. If that fails, the chunk stays empty.
    ///
    /// # Safety
    ///
    /// The caller owns the chunk and the frame.
    pub(super) unsafe fn map(&self, placed: Placed, access: Access) -> Result<(), Errno> {
        let Placed { chunk, frame } = placed;
        // The pages appear one by one. They are protected until all are there, so that they can be
        // dropped again without losing a write.
        // SAFETY: `repeat` stays within the chunk and the frame.
        let mut call = |from, to, length| unsafe { self.uffd.copy_protected(from, to, length) };
        if let Err(short) = repeat(frame.home().address(), chunk.address(), CHUNK_SIZE, &mut call) {
            // SAFETY: the frame still has all the bytes.
            unsafe { empty(chunk) };
            return Err(short.errno);
        }
        self.chunks.lock().insert(chunk);
        if access == Access::Write {
            allow_writes(self.uffd, chunk);
        }
        Ok(())
    }

    /// Copies a chunk that was mapped by copying back to its frame, and empties it.
    ///
    /// # Safety
    ///
    /// The caller owns the chunk and the frame.
    pub(super) unsafe fn park(&self, Placed { chunk, frame }: Placed) -> Result<(), Errno> {
        self.uffd.protect(chunk.into())?;
        let pages = std::ptr::with_exposed_provenance(chunk.address());
        // SAFETY: the chunk is mapped and protected, so reading it can neither fault nor race.
        // Afterwards the frame has its bytes.
        unsafe {
            copy::stream(pages, frame.pointer(), CHUNK_SIZE);
            empty(chunk);
        }
        self.forget(chunk);
        Ok(())
    }
}

/// Lifts the write protection of `chunk`, or aborts.
pub(super) fn allow_writes(uffd: &Userfault, chunk: Chunk) {
    if let Err(errno) = uffd.unprotect(chunk.into()) {
        die(format_args!("cannot make {chunk:?} writable: {errno}"));
    }
}

/// Drops the pages of `chunk`, or aborts.
///
/// # Safety
///
/// The caller owns the chunk, and nothing relies on those pages.
pub(super) unsafe fn empty(chunk: Chunk) {
    // SAFETY: passed on to the caller.
    match unsafe { memory::drop_pages(chunk.into()) } {
        // The program has unmapped some of it, and the rest has been dropped.
        Ok(()) | Err(Errno::ENOMEM) => {}
        Err(errno) => die(format_args!("cannot free the pages of {chunk:?}: {errno}")),
    }
}
