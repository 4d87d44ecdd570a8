//! A few mappings that are held back, so that a pool can grow after the program has used up the
//! rest. A touch may need a new frame, and cannot fail.

use std::num::NonZeroUsize;
use std::ptr::{self, NonNull};

use nix::sys::mman::{self, MapFlags, ProtFlags};
use parking_lot::Mutex;

use super::Errno;
use crate::machine;

/// Enough for about ten segments.
const MAPPINGS: usize = 32;

static HELD: Mutex<Vec<Placeholder>> = Mutex::new(Vec::new());

/// The address of an empty page, which takes up one mapping until it is dropped.
struct Placeholder(NonZeroUsize);

impl Placeholder {
    /// The kernel rounds this up to a page.
    const LENGTH: NonZeroUsize = NonZeroUsize::MIN;

    fn new() -> Result<Self, Errno> {
        // Shared mappings never merge, so each one counts.
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let page = unsafe {
            mman::mmap_anonymous(None, Self::LENGTH, ProtFlags::PROT_NONE, MapFlags::MAP_SHARED)
        };
        page.map(|page| Self(page.addr()))
    }
}

impl Drop for Placeholder {
    fn drop(&mut self) {
        if let Some(page) = NonNull::new(ptr::without_provenance_mut(self.0.get())) {
            // SAFETY: `new` mapped the page, and it has no contents.
            _ = unsafe { mman::munmap(page, Self::LENGTH.get()) };
        }
    }
}

/// Takes the mappings that the reserve lacks, as far as it can.
pub(crate) fn fill() {
    let mut held = HELD.lock();
    while held.len() < MAPPINGS
        && let Ok(placeholder) = Placeholder::new()
    {
        held.push(placeholder);
    }
}

/// Fails unless the process can have `count` more mappings. It is far quicker than counting them,
/// and allocates nothing.
pub(super) fn check_room(count: usize) -> Result<(), Errno> {
    let Some(others) = count.checked_sub(1) else { return Ok(()) };
    Placeholder::new().and_then(|_held| check_room(others))
}

/// Calls `attempt` until it no longer fails for want of mappings, giving up one more each time.
pub(crate) fn spend_on<T>(attempt: impl Fn() -> Result<T, Errno>) -> Result<T, Errno> {
    loop {
        match attempt() {
            Err(Errno::ENOMEM) if machine::reached_mapping_limit().is_some() && release() => {}
            outcome => return outcome,
        }
    }
}

fn release() -> bool {
    HELD.lock().pop().is_some()
}
