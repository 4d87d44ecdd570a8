//! Sparing the link what a victim still has at home.
//!
//! No launch says what it writes, so a victim's home cannot be trusted. But an extent that has just
//! arrived can be copied once more, within the card, at many times the link's speed. If it leaves in
//! the next exchange, as streamed weights do, only the parts that differ from that *snapshot* go back.
//!
//! Snapshots take room that could keep data on the card, so they are made only while they pay.

use std::mem;

use super::supply::{Backing, Supply};
use super::table::{ExtentId, Table};
use crate::cuda::{Context, Stream, sys as cu};
use crate::{CHUNK_SIZE, Result};

const DOING: &str = "keeping a copy on the GPU";

/// Their room adds to what must cross the link, so this many times as much must be on the host.
const OVERFLOW: usize = 4;
/// Snapshots are judged after each this many exchanges.
const TRIAL: usize = 8;
/// After a trial that fails, the next is skipped. Each further failure doubles that, this many times.
const MOST_DOUBLINGS: u32 = 10;

/// What a victim is compared with.
#[derive(Clone, Copy, Debug)]
pub struct Snapshot {
    /// The address of a copy, on the card, of what the victim's home has.
    pub address: usize,
    /// The address of a 64-bit counter on the card, to which the bytes that are sent are added.
    pub counter: usize,
}

#[derive(Debug, Default)]
pub(super) struct Snapshots {
    /// The size that `block` has, or will have.
    chunks: usize,
    /// Its first chunk begins with the counter.
    block: Option<Backing>,
    /// The counter, as it was last read.
    sent: usize,
    /// The arrivals of the last exchange, and their snapshots.
    arrivals: Vec<(ExtentId, Option<Snapshot>)>,
    worth: Worth,
}

impl Snapshots {
    /// Hears that exchanges bring up to `chunks`.
    pub(super) fn expect(&mut self, chunks: usize) {
        if self.block.is_none() {
            self.chunks = chunks + 1;
        }
    }

    /// The chunks that the next exchange should leave free for them.
    pub(super) fn demand(&self) -> usize {
        if self.worth.is_wanted && self.block.is_none() { self.chunks } else { 0 }
    }

    /// Whether most victims are only compared, and so leave their blocks at once.
    pub(super) fn are_wanted(&self) -> bool {
        self.worth.is_wanted
    }

    /// Gives their room back, until exchanges show again that they would pay. Says if they had any.
    pub(super) fn release(&mut self) -> bool {
        self.worth.is_wanted = false;
        self.arrivals.clear();
        self.block.take().is_some()
    }

    /// The snapshot of `id`, which must have kept its home since it arrived.
    pub(super) fn of(&self, id: ExtentId) -> Option<Snapshot> {
        self.arrivals.iter().find(|&&(arrival, _)| arrival == id)?.1
    }

    /// Forgets the snapshots, and starts to take those of `arrived` if that pays. Others have `left`
    /// in the same exchange. A failure only leaves none.
    ///
    /// # Safety
    ///
    /// The streams are of `context`. The GPU has no work but the copies that bring `arrived`, on
    /// `inbound`, and gets no other until that has been waited for.
    pub(super) unsafe fn renew(
        &mut self,
        context: &Context,
        [idle, inbound]: [&Stream; 2],
        table: &mut Table,
        supply: &mut Supply,
        [left, arrived]: [&[ExtentId]; 2],
    ) {
        let earlier = mem::take(&mut self.arrivals);
        let mut bytes_of = |&id: &ExtentId| table.extent(id).chunks() * CHUNK_SIZE;
        let is_spared = |id: &&ExtentId| {
            earlier.iter().any(|(it, taken)| it == *id && taken.is_some() == self.block.is_some())
        };
        let comparable: usize = left.iter().filter(is_spared).map(&mut bytes_of).sum();
        let changed = self.newly_sent(context, idle).unwrap_or(comparable);
        let (left, spared) = (left.iter().map(bytes_of).sum(), comparable.saturating_sub(changed));
        let is_affordable = OVERFLOW * self.chunks <= table.absent_chunks();
        self.worth.note(left, if is_affordable { spared } else { 0 });

        self.block.take_if(|_| !self.worth.is_wanted);
        // SAFETY: passed on to the caller.
        match unsafe { self.take(context, inbound, table, supply, arrived) } {
            Ok(taken) => self.arrivals = taken,
            Err(_) => {
                // Some of the copies may be under way.
                _ = inbound.synchronize(DOING);
                self.release();
            }
        }
    }

    fn newly_sent(&mut self, context: &Context, stream: &Stream) -> Result<usize> {
        let Some(block) = &mut self.block else { return Ok(0) };
        let (mut sent, counter) = (0usize, block.alias()?);
        let to = (&raw mut sent).cast();
        // SAFETY: both ends are one word, and a copy to pageable memory is over on return.
        let read = || unsafe { cu::cuMemcpyDtoHAsync_v2(to, counter, 8, stream.raw()) };
        context.call(DOING, read)?;
        stream.synchronize(DOING).map(|()| sent.wrapping_sub(mem::replace(&mut self.sent, sent)))
    }

    /// Queues the copies.
    ///
    /// # Safety
    ///
    /// As [`renew`](Self::renew), of which `stream` is the inbound one.
    unsafe fn take(
        &mut self,
        context: &Context,
        stream: &Stream,
        table: &mut Table,
        supply: &mut Supply,
        arrived: &[ExtentId],
    ) -> Result<Vec<(ExtentId, Option<Snapshot>)>> {
        if self.demand() > 0 {
            self.block = supply.on_card(self.chunks)?;
            // The counter begins with whatever the block had.
            self.newly_sent(context, stream)?;
        }
        let start = self.block.as_mut().map(Backing::alias).transpose()?;
        let mut used = 1;
        let mut take = |id| {
            let block = table.extent(id).block.as_mut().expect("an arrival has a block");
            let Some(start) = start.filter(|_| used + block.chunks() <= self.chunks) else {
                return Ok(None);
            };
            let (to, from) = (start + (used * CHUNK_SIZE) as u64, block.alias()?);
            let bytes = block.chunks() * CHUNK_SIZE;
            used += block.chunks();
            // SAFETY: both ranges are mapped, and the caller vouches that nothing else uses them.
            let copy = || unsafe { cu::cuMemcpyDtoDAsync_v2(to, from, bytes, stream.raw()) };
            context.call(DOING, copy)?;
            Ok(Some(Snapshot { address: to as usize, counter: start as usize }))
        };
        arrived.iter().map(|&id| take(id).map(|snapshot| (id, snapshot))).collect()
    }
}

/// Decides whether snapshots pay: whether they spare half of what leaves the card.
#[derive(Debug, Default)]
struct Worth {
    is_wanted: bool,
    /// Of the trial that is under way.
    exchanges: usize,
    left: usize,
    spared: usize,
    failures: u32,
    /// How many more trials are ignored.
    resting: usize,
}

impl Worth {
    /// Hears of an exchange. Without snapshots, `spared` is the most that they could have spared.
    fn note(&mut self, left: usize, spared: usize) {
        (self.exchanges, self.left, self.spared) =
            (self.exchanges + 1, self.left + left, self.spared + spared);
        if self.exchanges < TRIAL {
            return;
        }
        let pays = 2 * self.spared > self.left;
        let (failures, resting) = match (self.is_wanted, pays) {
            (true, false) => (self.failures + 1, 1 << self.failures.min(MOST_DOUBLINGS)),
            (true, true) => (0, 0),
            (false, _) => (self.failures, self.resting.saturating_sub(1)),
        };
        *self = Self { is_wanted: pays && resting == 0, failures, resting, ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 exchanges have snapshots, if victims `stay_briefly` and are `written`.
    fn share(stay_briefly: bool, written: bool) -> usize {
        let mut worth = Worth::default();
        let exchange = |_: &_| {
            worth.note(1, usize::from(stay_briefly && !(written && worth.is_wanted)));
            worth.is_wanted
        };
        (0..1000).filter(exchange).count()
    }

    #[test]
    fn snapshots_are_kept_only_for_victims_that_come_and_go_unchanged() {
        assert_eq!(share(true, false), 1001 - TRIAL);
        assert_eq!(share(false, false), 0);
        assert!((1..70).contains(&share(true, true)));
    }
}
