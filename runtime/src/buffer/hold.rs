//! Keeping managed memory on the host while the operating system uses it.

use std::ops::{Deref, DerefMut, Range};

use uvm::Piece;

use crate::{MIB, Region, Result, Runtime, worker};

/// Keeps a range mapped on the host, writable and as the only copy, until it is dropped.
///
/// For an ordinary user, a system call cannot fault a chunk in: it fails with `EFAULT` or comes up
/// short. Direct I/O needs a hold for every user. Prefetches skip a held chunk, thread devices
/// reach it in place, and a discard, a loan or a GPU launch that names it is refused.
#[derive(Debug)]
#[must_use = "the hold ends when this is dropped"]
pub struct Hold {
    _hold: Option<uvm::Hold>,
}

impl Hold {
    #[track_caller]
    pub(crate) fn new(piece: Option<&Piece>) -> Result<Self> {
        worker::refuse_inside("hold")?;
        let Some(piece) = piece else { return Ok(Self { _hold: None }) };
        Ok(Self { _hold: Some(piece.hold()?) })
    }
}

/// A slice under a [`Hold`].
#[derive(Debug)]
#[must_use = "the hold ends when this is dropped"]
pub struct Held<S> {
    _hold: Hold,
    slice: S,
}

impl<S> Held<S> {
    pub(crate) fn new(hold: Hold, slice: S) -> Self {
        Self { _hold: hold, slice }
    }
}

impl<S: Deref> Deref for Held<S> {
    type Target = S::Target;

    fn deref(&self) -> &S::Target {
        &self.slice
    }
}

impl<S: DerefMut> DerefMut for Held<S> {
    fn deref_mut(&mut self) -> &mut S::Target {
        &mut self.slice
    }
}

impl<S: Deref> AsRef<S::Target> for Held<S> {
    fn as_ref(&self) -> &S::Target {
        self
    }
}

impl<S: DerefMut> AsMut<S::Target> for Held<S> {
    fn as_mut(&mut self) -> &mut S::Target {
        self
    }
}

/// Holds `region` a piece at a time, and calls `each` with the piece's byte offsets in the region,
/// for as long as it returns `true`.
///
/// The region may belong to any runtime. Memory that is not managed needs no hold, and is passed
/// as one piece.
///
/// # Errors
///
/// As [`Runtime::hold`].
#[doc(hidden)]
#[track_caller]
pub fn hold_in_pieces(
    region: impl Into<Region>,
    mut each: impl FnMut(Range<usize>) -> bool,
) -> Result<()> {
    const PIECE: usize = 64 * MIB;
    let Range { start: first, end: last } = region.into().addresses();
    let allocation =
        Runtime::any_allocation(first).filter(|a| a.placement() == uvm::Placement::Managed);
    let Some(allocation) = allocation.filter(|_| first < last) else {
        each(0..last - first);
        return Ok(());
    };
    if last > allocation.addresses().end {
        uvm::fail!(
            InvalidValue,
            "hold: {} bytes at {first:#x} run past the end of their allocation",
            last - first
        );
    }
    for start in (first..last).step_by(PIECE) {
        let end = last.min(start + PIECE);
        let _hold = Hold::new(allocation.piece(start..end).as_ref())?;
        if !each(start - first..end - first) {
            break;
        }
    }
    Ok(())
}
