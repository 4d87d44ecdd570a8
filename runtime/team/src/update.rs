//! Atomic updates of another PE's integers.
//!
//! Each is one atomic instruction on the memory itself, made by the caller or, between machines, by
//! a thread of the PE that has it. So updates are atomic with each other, wherever they come from.

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst};

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut, pod_read_unaligned};

/// What an atomic update does to an integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Update<T> {
    /// Replaces it.
    Set(T),
    /// Replaces it with `new` if it equals `expected`.
    SetIf {
        /// The value that it must have.
        expected: T,
        /// The value that it then gets.
        new: T,
    },
    /// Adds to it. The sum wraps round.
    Add(T),
    /// Keeps only these bits.
    And(T),
    /// Sets these bits.
    Or(T),
    /// Flips these bits.
    Xor(T),
}

/// The bytes of an integer, followed by zeros.
pub(crate) type Word = [u8; 8];

const SET: u32 = 0;
const SET_IF: u32 = 1;
const ADD: u32 = 2;
const AND: u32 = 3;
const OR: u32 = 4;
const XOR: u32 = 5;

/// An [`Update`] without its type, as a message can carry it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Change {
    kind: u32,
    size: u32,
    operand: Word,
    expected: Word,
}

impl<T: Pod> From<Update<T>> for Change {
    #[inline]
    fn from(update: Update<T>) -> Self {
        let (kind, operand, expected) = match update {
            Update::Set(value) => (SET, value, value),
            Update::SetIf { expected, new } => (SET_IF, new, expected),
            Update::Add(value) => (ADD, value, value),
            Update::And(value) => (AND, value, value),
            Update::Or(value) => (OR, value, value),
            Update::Xor(value) => (XOR, value, value),
        };
        let size = size_of::<T>() as u32;
        Self { kind, size, operand: widen(operand), expected: widen(expected) }
    }
}

impl Change {
    /// Changes the integer at `address`, and returns what it was.
    ///
    /// # Safety
    ///
    /// An aligned and writable integer of the update's type is there, and Rust refers to it only as
    /// a slot.
    #[inline(always)]
    pub(crate) unsafe fn apply(self, address: usize) -> Word {
        macro_rules! apply {
            ($atomic:ty) => {{
                // SAFETY: passed on to the caller.
                let cell = unsafe { <$atomic>::from_ptr(with_exposed_provenance_mut(address)) };
                let (operand, expected) = (narrow(self.operand), narrow(self.expected));
                widen(match self.kind {
                    SET => cell.swap(operand, SeqCst),
                    SET_IF => match cell.compare_exchange(expected, operand, SeqCst, SeqCst) {
                        Ok(before) | Err(before) => before,
                    },
                    ADD => cell.fetch_add(operand, SeqCst),
                    AND => cell.fetch_and(operand, SeqCst),
                    OR => cell.fetch_or(operand, SeqCst),
                    _ => cell.fetch_xor(operand, SeqCst),
                })
            }};
        }
        match self.size {
            1 => apply!(AtomicU8),
            2 => apply!(AtomicU16),
            4 => apply!(AtomicU32),
            _ => apply!(AtomicU64),
        }
    }
}

#[inline]
fn widen<T: Pod>(value: T) -> Word {
    let mut word = Word::zeroed();
    bytes_of_mut(&mut word)[..size_of::<T>()].copy_from_slice(bytes_of(&value));
    word
}

#[inline]
pub(crate) fn narrow<T: Pod>(word: Word) -> T {
    pod_read_unaligned(&word[..size_of::<T>()])
}
