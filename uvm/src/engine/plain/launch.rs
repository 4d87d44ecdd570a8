//! What tells launches, and their arguments, apart.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

/// Launches that are expected to cost alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Kind {
    pub(super) function: usize,
    shape: u64,
}

impl Kind {
    pub(super) fn new(function: usize, shape: [u32; 6], bytes: usize) -> Self {
        Self { function, shape: FxBuildHasher.hash_one((shape, bytes.checked_ilog2())) }
    }
}

/// One of a launch's pointers, by its place among the words of the arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Operand(pub(super) usize);
