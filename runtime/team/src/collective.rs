//! Synchronising, broadcasting and reducing.

use std::fmt::Arguments;
use std::ops::RangeInclusive;

use bytemuck::Pod;
use parking_lot::MutexGuard;
use uvm::{Error, Result, fail};

use crate::context::no_such_pe;
use crate::fabric::Fabric;
use crate::round::{Fold, Note, PIECE, Round};
use crate::table::Group;
use crate::world::EXITING;
use crate::{Source, Target, Team, World};

/// How a reduction combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// Their sum. Integers wrap round.
    Sum,
    /// The least. NaNs are passed over.
    Min,
    /// The greatest. NaNs are passed over.
    Max,
}

/// An integer or a float, which can be reduced.
pub trait Number: Pod + sealed::Number {}

mod sealed {
    pub trait Number {
        /// The same for types that are the same on the wire.
        const KIND: char;

        fn fold(op: super::Op) -> fn(&mut [u8], &[u8]);
    }
}

macro_rules! numbers {
    ($kind:literal, $add:expr, $($number:ty)*) => {$(
        impl Number for $number {}

        impl sealed::Number for $number {
            const KIND: char = $kind;

            fn fold(op: Op) -> Fold {
                match op {
                    Op::Sum => |into, from| combine::<Self>(into, from, $add),
                    Op::Min => |into, from| combine(into, from, Self::min),
                    Op::Max => |into, from| combine(into, from, Self::max),
                }
            }
        }
    )*};
}

numbers!('i', Self::wrapping_add, i8 i16 i32 i64 isize);
numbers!('u', Self::wrapping_add, u8 u16 u32 u64 usize);
numbers!('f', std::ops::Add::add, f32 f64);

fn combine<T: Pod>(into: &mut [u8], from: &[u8], op: impl Fn(T, T) -> T) {
    let (size, read) = (size_of::<T>(), bytemuck::pod_read_unaligned);
    for (into, from) in into.chunks_exact_mut(size).zip(from.chunks_exact(size)) {
        let value = op(read(into), read(from));
        into.copy_from_slice(bytemuck::bytes_of(&value));
    }
}

/// The fold for rounds in which each byte comes from one member, and the others leave it zero.
fn overlay(into: &mut [u8], from: &[u8]) {
    combine::<u8>(into, from, |a, b| a | b);
}

/// This PE's part in one collective call, of any number of rounds.
pub(crate) struct Meeting<'a> {
    fabric: &'a Fabric,
    pub(crate) group: &'a Group,
    call: Note,
    pub(crate) alive: MutexGuard<'a, bool>,
}

impl<'a> Meeting<'a> {
    /// Waits for this PE's other calls on the team. Every member must give the same `call`.
    pub(crate) fn new(fabric: &'a Fabric, group: &'a Group, call: Arguments<'_>) -> Self {
        Self { fabric, group, call: Note::call(fabric.pe, call), alive: group.turn.lock() }
    }

    fn round(
        &self,
        note: &Note,
        input: Source<'_, u8>,
        output: Target<'_, u8>,
        fold: Fold,
    ) -> Result<()> {
        let Group { seats, rank, .. } = self.group;
        // SAFETY: this holds the team's turn, and a slot has one team.
        unsafe { self.fabric.round(Round { seats, rank: *rank, note, input, output, fold }) }
            .outcome()
    }

    /// Folds the members' inputs, each empty or as long as `output`, into `output`.
    fn exchange(&self, input: Source<'_, u8>, output: Target<'_, u8>, fold: Fold) -> Result<()> {
        (0..output.len().max(1)).step_by(PIECE).try_for_each(|offset| {
            self.round(&self.call, input.part(offset, PIECE), output.part(offset, PIECE), fold)
        })
    }

    pub(crate) fn sync(&self) -> Result<()> {
        self.exchange((&[]).into(), (&mut []).into(), overlay)
    }

    /// If `ready` is a failure, makes the others' next round fail with it.
    fn check<T>(&self, ready: Result<T>) -> Result<T> {
        ready.inspect_err(|error| {
            let note = Note::failure(self.fabric.pe, error);
            _ = self.round(&note, (&[]).into(), (&mut []).into(), overlay);
        })
    }

    /// Succeeds if every member's `outcome` is a success.
    pub(crate) fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        self.check(outcome).and_then(|value| self.sync().map(|()| value))
    }

    /// Every member's `value`, by rank.
    pub(crate) fn gather<T: Pod + Send + Sync>(&self, value: Result<T>) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.group.seats.len()];
        values[self.group.rank] = self.check(value)?;
        let bytes = Target::from(&mut values).bytes();
        self.exchange(bytes.source(), bytes, overlay).map(|()| values)
    }

    /// The least and the greatest of the members' `value`s.
    pub(crate) fn extremes(&self, value: Result<usize>) -> Result<RangeInclusive<usize>> {
        let mut pair = self.check(value).map(|value| [!value, value])?;
        let bytes = Target::from(&mut pair).bytes();
        self.exchange(bytes.source(), bytes, <usize as sealed::Number>::fold(Op::Max))?;
        Ok(!pair[0]..=pair[1])
    }
}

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
            let mut meeting =
                Meeting::new(world.fabric(), &group, format_args!("{name}({arguments})"));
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
        let (len, kind, bits) = (target.len(), T::KIND, 8 * size_of::<T>());
        self.meet("reduce", format_args!("{op:?}, {len} of {kind}{bits}"), |_, meeting| {
            meeting.check(check_pair(target, source))?;
            meeting.exchange(source.bytes(), target.bytes(), T::fold(op))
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

fn check_pair<T: Pod>(target: Target<'_, T>, source: Source<'_, T>) -> Result<()> {
    source.check_len(target.len())?;
    let (to, from) = (target.source().addresses(), source.addresses());
    if to != from && to.start < from.end && from.start < to.end {
        fail!(InvalidValue, "the target and the source overlap, without being the same");
    }
    Ok(())
}
