//! What tells launches, and their arguments, apart.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use crate::KIB;

/// A kernel that means to read much has more blocks than this, so that it can use the whole GPU.
const FEW_BLOCKS: usize = 64;
/// One of those few blocks' threads is unlikely to use this many bytes.
const MUCH_FOR_A_THREAD: usize = 32 * KIB;

/// Launches that are expected to cost alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Kind {
    pub(super) function: usize,
    shape: u64,
    /// Whether it is so small for its operands that it probably looks up only a little in them.
    pub(super) seems_sparse: bool,
}

impl Kind {
    /// `shape` has the sizes of the grid and of its blocks, and the operands have `bytes` in all.
    pub(super) fn new(function: usize, shape: [u32; 6], bytes: usize) -> Self {
        let count =
            |sizes: &[u32]| sizes.iter().fold(1, |all, &it| usize::saturating_mul(all, it as _));
        let seems_sparse =
            count(&shape[..3]) <= FEW_BLOCKS && count(&shape) < bytes / MUCH_FOR_A_THREAD;
        let shape = FxBuildHasher.hash_one((shape, bytes.checked_ilog2()));
        Self { function, shape, seems_sparse }
    }
}

/// One of a launch's pointers, by its place among the words of the arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Operand(pub(super) usize);
