//! Team handles, and what a PE can learn from one without the others.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use uvm::{Error, ErrorKind, Result};

use crate::World;
use crate::table::Group;

// From the top, a handle has the team's size, the PE's rank in it, a serial number, and the slot plus
// one. `uvm_team.cuh` compiles the first two into programs, so they can never move.
const RANK_BITS: u32 = 18;
pub(crate) const SERIAL_BITS: u32 = 20;
const SLOT_BITS: u32 = u8::BITS;

/// The most PEs that a handle can describe.
pub(crate) const MAX_SIZE: usize = (1 << RANK_BITS) - 1;

/// A handle to an ordered set of PEs, of which the caller is one.
///
/// It means nothing to other PEs. It can be copied freely and passed to kernels, CUDA ones too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Team(u64);

/// How a team is set up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// How many contexts the team must be able to have at once. It can always have more.
    pub contexts: usize,
}

impl Config {
    /// The defaults: no contexts are asked for.
    pub const fn new() -> Self {
        Self { contexts: 0 }
    }

    /// Sets the number of contexts.
    #[must_use]
    pub const fn with_contexts(self, contexts: usize) -> Self {
        Self { contexts }
    }
}

impl Team {
    /// No team.
    pub const INVALID: Self = Self(0);
    /// All the PEs.
    pub const WORLD: Self = Self(1);

    /// The PEs whose symmetric heaps this one can load and store.
    ///
    /// It is [`INVALID`](Self::INVALID) if IPC is off, or their world ranks are not evenly strided.
    pub fn shared() -> Self {
        World::current().map_or(Self::INVALID, |world| world.table().shared())
    }

    /// The caller's rank in the team, unless that is invalid or destroyed.
    pub fn my_pe(self) -> Option<usize> {
        self.group().ok().map(|(_, group)| group.rank)
    }

    /// The team's size, unless it is invalid or destroyed.
    pub fn n_pes(self) -> Option<usize> {
        self.group().ok().map(|(_, group)| group.ranks.size)
    }

    /// The rank in `other` of this team's PE `pe`, if it is in both.
    pub fn translate_pe(self, pe: usize, other: Self) -> Option<usize> {
        let ranks = |team: Self| team.group().ok().map(|(_, group)| group.ranks);
        ranks(other)?.position(ranks(self)?.get(pe)?)
    }

    /// What this PE gave as the team's configuration.
    ///
    /// # Errors
    ///
    /// Fails if the team is invalid or destroyed.
    pub fn config(self) -> Result<Config> {
        self.group().map(|(_, group)| group.config).map_err(|error| error.context("config"))
    }

    /// The handle as the C interface has it.
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The handle with these bits. Calls refuse one that is not a live team's.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The handle for `group`, whose slot has had `serial` teams before it.
    pub(crate) fn describing(group: &Group, serial: u64) -> Self {
        let [size, rank, slot] = [group.ranks.size, group.rank, group.slot()].map(|n| n as u64);
        let serial = serial % (1 << SERIAL_BITS);
        Self(((size << RANK_BITS | rank) << SERIAL_BITS | serial) << SLOT_BITS | (slot + 1))
    }

    pub(crate) fn slot(self) -> usize {
        (self.0 as u8).wrapping_sub(1).into()
    }

    pub(crate) fn group(self) -> Result<(World, Arc<Group>)> {
        let world = World::current()?;
        let group = Arc::clone(world.table().group(self)?);
        Ok((world, group))
    }

    pub(crate) fn unknown(self) -> Error {
        ErrorKind::InvalidValue.error(match self {
            Self::INVALID => "the team is INVALID",
            _ => "the team has been destroyed, or was never created",
        })
    }
}
