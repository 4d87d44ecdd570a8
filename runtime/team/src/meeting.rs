//! One collective call, as a sequence of rounds and deals.

use std::fmt::Arguments;
use std::ops::RangeInclusive;

use bytemuck::Pod;
use parking_lot::MutexGuard;
use uvm::Result;

use crate::blocks::Blocks;
use crate::fabric::Fabric;
use crate::reduction::{Op, Reduction, combine};
use crate::round::{Call, Deal, Fold, Note, PIECE, Round};
use crate::table::Group;
use crate::{Source, Target};

/// From this many bytes on, the members of a machine share the work of a reduction.
const LARGE_REDUCTION: usize = PIECE / 4;

/// The fold for rounds in which each byte comes from one member, and the others leave it zero.
pub(crate) fn overlay(into: &mut [u8], from: &[u8]) {
    combine::<u8>(into, from, |a, b| a | b);
}

/// This PE's part in one collective call.
pub(crate) struct Meeting<'a> {
    fabric: &'a Fabric,
    pub(crate) group: &'a Group,
    call: Note,
    pub(crate) alive: MutexGuard<'a, bool>,
}

impl<'a> Meeting<'a> {
    /// Waits for this PE's other calls on the team. Every member must make the same call.
    #[inline]
    pub(crate) fn new(
        fabric: &'a Fabric,
        group: &'a Group,
        name: &str,
        arguments: Arguments<'_>,
    ) -> Self {
        Self {
            fabric,
            group,
            call: Note::call(fabric.pe, name, arguments),
            alive: group.turn.lock(),
        }
    }

    fn round(&self, note: &Note, round: Round<'_>) -> Result<()> {
        let Group { seats, rank, .. } = self.group;
        // SAFETY: this holds the team's turn, and a slot has one team.
        unsafe { self.fabric.round(Call { seats, rank: *rank, note }, round) }
    }

    /// Folds the members' inputs, each empty or as long as `output`, into `output`.
    pub(crate) fn exchange(
        &self,
        input: Source<'_, u8>,
        output: Target<'_, u8>,
        fold: Fold,
    ) -> Result<()> {
        (0..output.len().max(1)).step_by(PIECE).try_for_each(|offset| {
            let (input, output) = (input.part(offset, PIECE), output.part(offset, PIECE));
            self.round(&self.call, Round { input, output, fold })
        })
    }

    /// Has each member give `len` bytes to each, a parcel at a time. If they are alike, only those
    /// for the first are asked for. `give` and `take` get the other member's rank and the parcel's
    /// offset. The parcels at one offset are all given, and then taken in the order of the ranks.
    pub(crate) fn deal(
        &self,
        (len, is_alike): (usize, bool),
        mut give: impl FnMut(usize, usize, &mut [u8]),
        mut take: impl FnMut(usize, usize, &[u8]),
    ) -> Result<()> {
        if len == 0 {
            return self.sync();
        }
        let Group { seats, rank, .. } = self.group;
        let size = self.fabric.parcel_size(seats, is_alike);
        (0..len).step_by(size).try_for_each(|offset| {
            let deal = Deal {
                len: size.min(len - offset),
                is_alike,
                give: &mut |rank, parcel| give(rank, offset, parcel),
                take: &mut |rank, parcel| take(rank, offset, parcel),
            };
            // SAFETY: as in `round`.
            unsafe { self.fabric.deal(Call { seats, rank: *rank, note: &self.call }, deal) }
        })
    }

    /// Folds the members' sources, which are as long as `target`, in the order of their ranks.
    pub(crate) fn reduce(
        &self,
        target: Target<'_, u8>,
        source: Source<'_, u8>,
        fold: Fold,
    ) -> Result<()> {
        let members = self.group.seats.len();
        if target.len() < LARGE_REDUCTION || !self.fabric.is_local(&self.group.seats) {
            return self.exchange(source, target, fold);
        }
        // Each member folds a share, and then gives that to all.
        let most = PIECE.min(target.len().div_ceil(members).next_multiple_of(64));
        let (source, target, mut folded) = (Blocks::of(source), target.blocks(), vec![0; most]);
        (0..target.size()).step_by(members * most).try_for_each(|start| {
            let at = |rank, offset| start + rank * most + offset;
            self.deal(
                (most, false),
                // SAFETY: they are the bytes of a source.
                |rank, offset, parcel| unsafe { source.read(at(rank, offset), parcel) },
                |rank, offset, parcel| {
                    let folded = &mut folded[offset..][..parcel.len()];
                    if rank == 0 { folded.copy_from_slice(parcel) } else { fold(folded, parcel) }
                },
            )?;
            self.deal(
                (most, true),
                |_, offset, parcel| parcel.copy_from_slice(&folded[offset..][..parcel.len()]),
                // SAFETY: they are the bytes of a target.
                |rank, offset, parcel| unsafe { target.write(at(rank, offset), parcel) },
            )
        })
    }

    pub(crate) fn sync(&self) -> Result<()> {
        self.round(&self.call, Round::empty())
    }

    /// If `ready` is a failure, makes the others' next round fail with it.
    pub(crate) fn check<T>(&self, ready: Result<T>) -> Result<T> {
        ready.inspect_err(|error| {
            _ = self.round(&Note::failure(self.fabric.pe, error), Round::empty());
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
        self.exchange(bytes.source(), bytes, Reduction::of::<usize>(Op::Max).fold)?;
        Ok(!pair[0]..=pair[1])
    }
}
