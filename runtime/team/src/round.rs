//! The two steps that every collective is built from.
//!
//! In a round, each member of a team hands in a note and up to [`PIECE`] bytes, and waits. The
//! notes are merged into one, the bytes are folded into one result, and every member gets both. A
//! note says which call its PE is making, or why it cannot, so members that disagree are told so
//! instead of hanging or mixing their data.
//!
//! In a deal, the notes are merged in the same way, and then each member gets a parcel from each.

use std::fmt::{Arguments, Write};

use bytemuck::{Pod, Zeroable};
use uvm::{Error, ErrorKind, KIB, Result};

use crate::{Source, Target};

/// The most bytes that move in one round or one message. A multiple of every element's size.
pub(crate) const PIECE: usize = 128 * KIB;

/// Combines the second slice of elements into the first, which is as long.
pub type Fold = fn(&mut [u8], &[u8]);

/// A member of a team: its world rank, and the slot that the team has in its table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Seat {
    pub(crate) pe: usize,
    pub(crate) slot: usize,
}

/// Who takes a step, with whom, and why.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(crate) seats: &'a [Seat],
    pub(crate) rank: usize,
    pub(crate) note: &'a Note,
}

/// One member's bytes in a round.
#[derive(Clone, Copy)]
pub(crate) struct Round<'a> {
    /// Empty if this member adds nothing.
    pub(crate) input: Source<'a, u8>,
    /// Written only if the round succeeds.
    pub(crate) output: Target<'a, u8>,
    pub(crate) fold: Fold,
}

impl Round<'_> {
    pub(crate) fn empty() -> Self {
        Self { input: (&[]).into(), output: (&mut []).into(), fold: |_, _| () }
    }
}

/// One member's parcels in a deal.
pub(crate) struct Deal<'a> {
    /// The bytes in each parcel, which are not none.
    pub(crate) len: usize,
    /// Whether the parcel for the first member is the one for all.
    pub(crate) is_alike: bool,
    /// Fills the parcel for a rank.
    pub(crate) give: &'a mut dyn FnMut(usize, &mut [u8]),
    /// Is given the parcel from each rank in turn, if the deal succeeds.
    pub(crate) take: &'a mut dyn FnMut(usize, &[u8]),
}

/// A call with its arguments, or a failure.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Note {
    /// 0 for a call.
    code: i32,
    pe: u32,
    len: u32,
    text: [u8; 308],
}

impl Note {
    #[inline]
    pub(crate) fn call(pe: usize, name: &str, arguments: Arguments<'_>) -> Self {
        let mut note = Self { pe: pe as u32, ..Self::zeroed() };
        note.push(name);
        note.push("(");
        _ = note.write_fmt(arguments);
        note.push(")");
        note
    }

    fn saying(code: i32, text: Arguments<'_>) -> Self {
        let mut note = Self { code, ..Self::zeroed() };
        _ = note.write_fmt(text);
        note
    }

    /// Adds as much of `text` as fits.
    #[inline]
    fn push(&mut self, text: &str) {
        let room = &mut self.text[self.len as usize..];
        let count = text.len().min(room.len());
        room[..count].copy_from_slice(&text.as_bytes()[..count]);
        self.len += count as u32;
    }

    pub(crate) fn failure(pe: usize, error: &Error) -> Self {
        Self::saying(error.code(), format_args!("on PE {pe}: {error}"))
    }

    /// Takes in the note of a later member, and says whether all so far make the same call.
    pub(crate) fn merge(&mut self, other: &Self) -> bool {
        if self.code == 0 && other.code != 0 {
            *self = *other;
        } else if self.code == 0 && self.text != other.text {
            let [(a, first), (b, second)] = [&*self, other].map(|note| (note.pe, note.text()));
            let text = format_args!("PE {a} called {first}, but PE {b} called {second}");
            *self = Self::saying(ErrorKind::InvalidValue as i32, text);
        }
        self.code == 0
    }

    /// Whether the call is `sync`, which has no arguments and moves no data.
    pub(crate) fn is_sync(&self) -> bool {
        self.code == 0 && self.text.starts_with(b"sync()")
    }

    pub(crate) fn is_failure(&self) -> bool {
        self.code != 0
    }

    #[inline]
    pub(crate) fn outcome(&self) -> Result<()> {
        use ErrorKind::{InvalidOperation, InvalidValue, OutOfHostMemory, OutOfResources};
        if !self.is_failure() {
            return Ok(());
        }
        let mut kinds = [InvalidValue, InvalidOperation, OutOfResources, OutOfHostMemory].iter();
        let kind = kinds.find(|&&kind| kind as i32 == self.code).unwrap_or(&ErrorKind::Unavailable);
        Err(kind.error(self.text()))
    }

    fn text(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.text[..self.len as usize])
    }
}

impl Write for Note {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        self.push(text);
        Ok(())
    }
}
