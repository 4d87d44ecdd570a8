//! A few mappings that are held back, so that a pool can grow after the program has used up the
//! rest. A touch may need a new frame, and cannot fail.

use std::num::NonZeroUsize;
use std::ptr::NonNull;

use nix::sys::mman::{self, MapFlags, ProtFlags};
use parking_lot::Mutex;

use super::Errno;
use crate::machine;

/// Enough for about ten segments.
const MAPPINGS: usize = 32;
/// The kernel rounds this up to a page.
const LENGTH: NonZeroUsize = NonZeroUsize::MIN;

static HELD: Mutex<Vec<NonZeroUsize>> = Mutex::new(Vec::new());

/// Takes the mappings that the reserve lacks, as far as it can.
pub(crate) fn fill() {
    // Shared mappings never merge, so each one counts.
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    let map = || unsafe {
        mman::mmap_anonymous(None, LENGTH, ProtFlags::PROT_NONE, MapFlags::MAP_SHARED)
    };
    let mut held = HELD.lock();
    while held.len() < MAPPINGS
        && let Ok(page) = map()
    {
        held.push(page.addr());
    }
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
    let Some(address) = HELD.lock().pop() else { return false };
    let page = NonNull::new(std::ptr::without_provenance_mut(address.get()));
    // SAFETY: the page was mapped by `fill`, and has no contents.
    page.is_some_and(|page| unsafe { mman::munmap(page, LENGTH.get()) }.is_ok())
}
