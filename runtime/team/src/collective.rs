//! Synchronising, broadcasting and reducing.

use std::fmt::Arguments;

use bytemuck::Pod;
use uvm::{Error, Result, fail};

use crate::context::no_such_pe;
use crate::meeting::{Meeting, overlay};
use crate::reduction::{Number, Op, Reduction};
use crate::table::Group;
use crate::world::EXITING;
use crate::{Source, Target, Team, World};

impl Team {
    /// Makes the collective call `name`, whose arguments every member must give alike.
    pub(crate) fn meet<T>(
        self,
        name: &str,
        arguments: Arguments<'_>,
        body: impl FnOnce(World, &mut Meeting<'_>) -> Result<T>,
    ) -> Result<T> {
        World::current().map_or(Ok(()), |world| world.may_block(name))?;
        if EXITING.get() {
            fail!(InvalidOperation, "{name}: this PE has called global_exit");
        }
        let outcome = self.group().and_then(|(world, group)| {
            let mut meeting = Meeting::new(world.fabric(), &group, name, arguments);
            if *meeting.alive { body(world, &mut meeting) } else { Err(self.unknown()) }
        });
        outcome.map_err(|error| error.context(name))
    }

    /// The same for a call that gives no result, and so can be left out once the job is ending.
    pub(crate) fn meet_unless_exiting(
        self,
        name: &str,
        arguments: Arguments<'_>,
        body: impl FnOnce(World, &mut Meeting<'_>) -> Result<()>,
    ) -> Result<()> {
        if EXITING.get() { Ok(()) } else { self.meet(name, arguments, body) }
    }

    /// Waits until every member has called this. Each then sees the others' earlier stores, but not
    /// always their puts.
    ///
    /// # Errors
    ///
    /// As every [collective call](crate#collective-calls).
    pub fn sync(self) -> Result<()> {
        self.meet_unless_exiting("sync", format_args!(""), |_, meeting| meeting.sync())
    }

    /// Completes this PE's puts, and then [synchronises](Self::sync).
    ///
    /// # Errors
    ///
    /// As every [collective call](crate#collective-calls).
    pub fn barrier(self) -> Result<()> {
        World::current().inspect(|world| world.fabric().quiet()).and_then(|_| self.sync())
    }

    /// Copies `data` from the member `root` to all the others.
    ///
    /// # Errors
    ///
    /// As every [collective call](crate#collective-calls), and if there is no such member.
    pub fn broadcast<'a, T: Pod>(self, root: usize, data: impl Into<Target<'a, T>>) -> Result<()> {
        let data = data.into();
        self.broadcast_into(root, data, data.source())
    }

    /// Copies the `source` of the member `root` to every member's `target`, the root's included.
    /// The others' sources are not looked at.
    ///
    /// # Errors
    ///
    /// As [`broadcast`](Self::broadcast), and if the two differ in length or partly overlap.
    pub fn broadcast_into<'a, T: Pod>(
        self,
        root: usize,
        target: impl Into<Target<'a, T>>,
        source: impl Into<Source<'a, T>>,
    ) -> Result<()> {
        let (target, source) = (target.into(), source.into());
        let bytes = target.bytes().len();
        self.meet("broadcast", format_args!("root {root}, {bytes} bytes"), |_, meeting| {
            let Group { rank, ranks, .. } = meeting.group;
            let input = match ranks.get(root) {
                Some(_) if *rank == root => check_pair(target, source).map(|()| source),
                Some(_) => Ok(source.part(0, 0)),
                None => Err(no_such_pe(root, ranks.size)),
            };
            meeting.exchange(meeting.check(input)?.bytes(), target.bytes(), overlay)
        })
    }

    /// Replaces each element of `data` with `op` over all the members' elements at that index.
    /// Every member gets the very same result.
    ///
    /// # Errors
    ///
    /// As every [collective call](crate#collective-calls).
    pub fn reduce<'a, T: Number>(self, op: Op, data: impl Into<Target<'a, T>>) -> Result<()> {
        let data = data.into();
        self.reduce_into(op, data, data.source())
    }

    /// The same, from each member's `source` to its `target`.
    ///
    /// # Errors
    ///
    /// As [`reduce`](Self::reduce), and if the two differ in length or partly overlap.
    pub fn reduce_into<'a, T: Number>(
        self,
        op: Op,
        target: impl Into<Target<'a, T>>,
        source: impl Into<Source<'a, T>>,
    ) -> Result<()> {
        let (target, source) = (target.into(), source.into());
        let checked = source.check_len(target.len()).inspect_err(|error| self.refuse(error));
        checked.map_err(|error| error.context("reduce"))?;
        self.reduce_bytes(Reduction::of::<T>(op), target.bytes(), source.bytes())
    }

    pub(crate) fn reduce_bytes(
        self,
        how: Reduction,
        target: Target<'_, u8>,
        source: Source<'_, u8>,
    ) -> Result<()> {
        self.meet("reduce", format_args!("{}", how.over(target.len())), |_, meeting| {
            meeting.check(check_pair(target, source))?;
            meeting.reduce(target, source, how.fold)
        })
    }

    /// Makes the team's next collective call fail on every member, in place of making it here. This
    /// is for bindings, which can be given arguments that Rust's types cannot hold.
    #[doc(hidden)]
    pub fn refuse(self, error: &Error) {
        _ = self
            .meet("refuse", format_args!(""), |_, meeting| meeting.check::<()>(Err(error.clone())));
    }
}

pub(crate) fn check_pair<T: Pod>(target: Target<'_, T>, source: Source<'_, T>) -> Result<()> {
    source.check_len(target.len())?;
    let (to, from) = (target.source().addresses(), source.addresses());
    if to != from && to.start < from.end && from.start < to.end {
        fail!(InvalidValue, "the target and the source overlap, without being the same");
    }
    Ok(())
}
