//! Contexts, and the one-sided copies and updates that go through them.

use std::cell::Cell;
use std::thread;

use bytemuck::Pod;
use uvm::{AtomicElement, Error, ErrorKind, Result, fail};

use crate::blocks::Blocks;
use crate::fabric::Fabric;
use crate::table::{Channel, Ranks};
use crate::update::{Update, narrow};
use crate::{Slot, Source, Target, Team, World, raw};

thread_local! {
    /// The context that this thread last used, its ranks, and the table's version at the time.
    static LAST_USED: Cell<Option<(Context, Ranks, u64)>> = const { Cell::new(None) };
}

/// A handle through which puts and gets name PEs by their ranks in one team.
///
/// Kernels on a thread device can use a shareable one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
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
    /// ordering. Any other may be seen in parts, and may store a byte twice.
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
        target.source().check_len(source.len()).map_err(|error| error.context("put"))?;
        // SAFETY: the source is borrowed, and is as long as the target.
        unsafe { raw::put(self, target.blocks(), Blocks::of(source), pe) }
            .map_err(|it| it.context("put"))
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
        source.check_len(target.len()).map_err(|error| error.context("get"))?;
        // SAFETY: the target is borrowed, and is as long as the source.
        unsafe { raw::get(self, target.blocks(), Blocks::of(source), pe) }
            .map_err(|it| it.context("get"))
    }

    /// Updates `pe`'s copy of the symmetric `target` atomically. Like a put, the update is sure to
    /// have been made after a [`quiet`](Self::quiet), and follows this PE's earlier puts to `pe`.
    ///
    /// It is atomic with every PE's updates, on any machine, and with [`Slot::atomic`].
    ///
    /// # Errors
    ///
    /// As [`put`](Self::put).
    pub fn update<T>(self, target: &Slot<T>, update: Update<T>, pe: usize) -> Result<()>
    where
        T: AtomicElement + Pod,
    {
        self.change(target, update, pe, false).map(drop)
    }

    /// As [`update`](Self::update), but waits for it, and returns the value that it found.
    ///
    /// # Errors
    ///
    /// As [`put`](Self::put).
    pub fn fetch_update<T>(self, target: &Slot<T>, update: Update<T>, pe: usize) -> Result<T>
    where
        T: AtomicElement + Pod,
    {
        self.change(target, update, pe, true)
    }

    #[inline(always)]
    fn change<T>(self, target: &Slot<T>, update: Update<T>, pe: usize, fetches: bool) -> Result<T>
    where
        T: AtomicElement + Pod,
    {
        let target = Target::from(std::slice::from_ref(target)).blocks();
        let name = |error: Error| error.context("atomic");
        let (fabric, pe) = self.address(pe).map_err(name)?;
        // SAFETY: the slot is one aligned `T`.
        Ok(narrow(unsafe { fabric.update(pe, target, update.into(), fetches) }.map_err(name)?))
    }

    /// Waits until this context's puts and updates have arrived.
    ///
    /// # Errors
    ///
    /// Fails if the context is invalid, destroyed or another thread's.
    #[inline]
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

    /// The world ranks of its team, if the calling thread may use it. This seldom takes a lock.
    #[inline(always)]
    fn open(self) -> Result<(World, Ranks)> {
        let world = World::current()?;
        if self == Self::DEFAULT {
            return Ok((world, Ranks::all(world.n_pes())));
        }
        match LAST_USED.get() {
            Some((last, ranks, version)) if (last, version) == (self, world.table_version()) => {
                Ok((world, ranks))
            }
            _ => self.look_up(world).map(|ranks| (world, ranks)),
        }
    }

    fn look_up(self, world: World) -> Result<Ranks> {
        let version = world.table_version();
        let Channel { ranks, owner, .. } = self.channel(world)?;
        if owner.is_some_and(|owner| owner != thread::current().id()) {
            fail!(InvalidOperation, "the context is private to another thread");
        }
        LAST_USED.set(Some((self, ranks, version)));
        Ok(ranks)
    }

    /// The fabric, and the world rank of this context's PE `pe`.
    #[inline(always)]
    pub(crate) fn address(self, pe: usize) -> Result<(&'static Fabric, usize)> {
        let (world, ranks) = self.open()?;
        Ok((world.fabric(), ranks.get(pe).ok_or_else(|| no_such_pe(pe, ranks.size))?))
    }
}

impl<T: Pod> Slot<T> {
    /// Sleeps until `is_over` accepts this PE's value of the slot, and returns that value.
    ///
    /// A put or an update wakes it at once. A plain store is noticed within 20 ms.
    ///
    /// # Errors
    ///
    /// Fails if the slot is in another PE's copy, and after [`World::finalize`].
    pub fn wait_until(&self, mut is_over: impl FnMut(T) -> bool) -> Result<T> {
        let slots = std::slice::from_ref(self);
        let world = World::current().and_then(|it| it.check_writable(slots).map(|()| it));
        let mut value = T::zeroed();
        world.map_err(|error| error.context("wait_until"))?.wait_until(|| {
            value = self.load();
            is_over(value)
        });
        Ok(value)
    }
}

#[cold]
pub(crate) fn no_such_pe(pe: usize, size: usize) -> Error {
    ErrorKind::InvalidValue.error(format_args!("there is no PE {pe} in a team of {size}"))
}
