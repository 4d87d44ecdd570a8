//! The memory that can hold a chunk's bytes.

use std::num::NonZeroU32;

use crate::{CHUNK_SIZE, Chunk};

/// A frame, known by the address at which its pool copies to and from it: its home.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Frame(NonZeroU32);

impl Frame {
    pub(crate) fn at(home: Chunk) -> Self {
        let number = u32::try_from(home.address() / CHUNK_SIZE).ok().and_then(NonZeroU32::new);
        Self(number.expect("frames lie between 2 MiB and 8 PiB"))
    }

    pub(crate) fn home(self) -> Chunk {
        Chunk::containing(self.0.get() as usize * CHUNK_SIZE)
    }

    pub(crate) fn pointer(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.home().address())
    }
}
