//! Contexts, and the one-sided copies that go through them.

use std::thread;

use bytemuck::Pod;
use uvm::{Error, ErrorKind, Result, fail};

use crate::fabric::Fabric;
use crate::table::Channel;
use crate::{Source, Target, Team, World};

/// A handle through which puts and gets name PEs by their ranks in one team.
///
/// Kernels on a thread device can use a shareable one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context(u64);

/// Which threads may use a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharing {
    /// Any. The context goes with its team, if it has not been destroyed.
    Shareable,
    /// Only the one that created it. It must be destroyed before its team, which any thread may do.
    Private,
}

impl Team {
    /// Creates a context of this team. This is not collective.
    ///
    /// # Errors
    ///
    /// Fails if the team is invalid or destroyed.
    pub fn create_context(self, sharing: Sharing) -> Result<Context> {
        let create = |world: World| {
            let mut table = world.table_mut();
            let ranks = table.group(self)?.ranks;
            let owner = (sharing == Sharing::Private).then(|| thread::current().id());
            Ok(table.add_context(Channel { team: self, ranks, owner }))
        };
        World::current().and_then(create).map_err(|error| error.context("create_context"))
    }
}

impl Context {
    /// No context.
    pub const INVALID: Self = Self(0);
    /// The shareable context of the world team that always exists.
    pub const DEFAULT: Self = Self(1);

    /// Creates a context without naming a team. It belongs to the world team.
    ///
    /// # Errors
    ///
    /// Fails before [`World::init`] and after [`World::finalize`].
    pub fn new(sharing: Sharing) -> Result<Self> {
        Team::WORLD.create_context(sharing)
    }

    /// Its team, or [`Team::INVALID`] if it is invalid or destroyed.
    pub fn team(self) -> Team {
        let channel = World::current().and_then(|world| self.channel(world));
        channel.map_or(Team::INVALID, |channel| channel.team)
    }

    /// Copies `source` to `pe`'s copy of the symmetric `target`.
    ///
    /// The source can be reused at once. The data is sure to have arrived after a
    /// [`quiet`](Self::quiet) or a [barrier](Team::barrier). Puts to one PE arrive in order.
    ///
    /// A put of 1, 2, 4 or 8 bytes, to a multiple of that size, is one atomic store with release
    /// ordering. Any other may be seen in parts and may store a byte twice, and so may every put
    /// between PEs of `uvm run` that do not map each other's heaps.
    ///
    /// # Errors
    ///
    /// Fails if the context is invalid, destroyed or another thread's, if its team has no such PE,
    /// if the lengths differ, and unless `target` lies in one live symmetric allocation.
    pub fn put<'a, T: Pod>(
        self,
        target: impl Into<Target<'a, T>>,
        source: impl Into<Source<'a, T>>,
        pe: usize,
    ) -> Result<()> {
        let (target, source) = (target.into(), source.into());
        self.copy("put", target.source(), source, pe, |fabric, pe, address| {
            // SAFETY: `copy` checked the target's bytes, and the source has as many.
            unsafe { fabric.put(pe, address, source.bytes()) }
        })
    }

    /// Fills `target` from `pe`'s copy of the symmetric `source`.
    ///
    /// It is one atomic load, with acquire ordering, where a [`put`](Self::put) would be one store.
    ///
    /// # Errors
    ///
    /// As [`put`](Self::put), where it is `source` that must be symmetric.
    pub fn get<'a, T: Pod>(
        self,
        target: impl Into<Target<'a, T>>,
        source: impl Into<Source<'a, T>>,
        pe: usize,
    ) -> Result<()> {
        let (target, source) = (target.into(), source.into());
        self.copy("get", source, target.source(), pe, |fabric, pe, address| {
            // SAFETY: `copy` checked the source's bytes, and the target has as many.
            unsafe { fabric.get(pe, address, target.bytes()) }
        })
    }

    /// Waits until this context's puts have arrived.
    ///
    /// # Errors
    ///
    /// Fails if the context is invalid, destroyed or another thread's.
    pub fn quiet(self) -> Result<()> {
        self.open().map(|(world, _)| world.fabric().quiet()).map_err(|error| error.context("quiet"))
    }

    /// Completes the context's puts and destroys it. This does nothing to the invalid context.
    /// Any thread may destroy a private one, since its own may have ended.
    ///
    /// # Errors
    ///
    /// Fails if it is the default context, or is destroyed already.
    pub fn destroy(self) -> Result<()> {
        match self {
            Self::INVALID => return Ok(()),
            Self::DEFAULT => fail!(InvalidValue, "the default context cannot be destroyed"),
            _ => {}
        }
        let destroy = |world: World| {
            self.channel(world)?;
            world.fabric().quiet();
            world.table_mut().contexts.remove(&self);
            Ok(())
        };
        World::current().and_then(destroy).map_err(|error| error.context("destroy"))
    }

    /// The handle as the C interface has it.
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The handle with these bits. Calls refuse one that is not a live context's.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    fn channel(self, world: World) -> Result<Channel> {
        match world.table().contexts.get(&self) {
            Some(&channel) => Ok(channel),
            None if self == Self::INVALID => fail!(InvalidValue, "the context is INVALID"),
            None => fail!(InvalidValue, "the context has been destroyed, or was never created"),
        }
    }

    /// The same, if the calling thread may use it.
    fn open(self) -> Result<(World, Channel)> {
        let world = World::current()?;
        let channel = self.channel(world)?;
        if channel.owner.is_some_and(|owner| owner != thread::current().id()) {
            fail!(InvalidOperation, "the context is private to another thread");
        }
        Ok((world, channel))
    }

    /// Checks a copy between `pe`'s `remote` elements and `local` ones. Unless there are none, it
    /// then calls `copy` with that PE's world rank and their address.
    fn copy<T: Pod>(
        self,
        name: &str,
        remote: Source<'_, T>,
        local: Source<'_, T>,
        pe: usize,
        copy: impl FnOnce(&Fabric, usize, usize) -> Result<()>,
    ) -> Result<()> {
        let outcome = self.open().and_then(|(world, Channel { ranks, .. })| {
            let pe = ranks.get(pe).ok_or_else(|| no_such_pe(pe, ranks.size))?;
            remote.check_len(local.len())?;
            let addresses = remote.addresses();
            if addresses.is_empty() {
                return Ok(());
            }
            world.heap().read().check(&addresses)?;
            copy(world.fabric(), pe, addresses.start)
        });
        outcome.map_err(|error| error.context(name))
    }
}

pub(crate) fn no_such_pe(pe: usize, size: usize) -> Error {
    ErrorKind::InvalidValue.error(format_args!("there is no PE {pe} in a team of {size}"))
}
