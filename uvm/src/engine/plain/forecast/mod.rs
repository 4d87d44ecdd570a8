//! Choosing which extents change places, from the launches so far.
//!
//! Programs repeat themselves. If the latest launch looks like an earlier one, the launches since
//! then are taken for one *period* of a loop, and for the future. Otherwise the recent past stands
//! in for the future.
//!
//! Each use of an extent has a *weight*: what it would cost on the host, in copies of that extent.
//! An extent comes to the card if its weights get far enough ahead of a victim's to pay for moving
//! both. So data that is read once stays where it is, and data that is reused displaces whatever is
//! needed last.
//!
//! Once that has settled, the room that is left is filled. The extents that stay on the host are
//! spread through the period, so that the link is busy with them while the program's thread queues
//! the launches in between.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::launch::{Kind, Operand};
use super::table::ExtentId;

/// The weight that pays for an exchange, and for undoing it later. Each takes about one and a half
/// copies, since the link is slower in both directions at once.
const PRICE: f32 = 3.0;
/// How many periods a loop is expected to go on.
const PERIODS: usize = 4;
/// The most launches that are remembered, and so the longest period.
const HISTORY: usize = 1 << 14;
/// How many launches stand in for the future when there is no period.
const RECENT: usize = 256;
/// How many launches are compared to tell a true repeat from a similar step of the same period.
const CONTEXT: usize = 8;
/// After a plan that moves nothing, one launch is skipped for each this many that were looked at.
const EFFORT: usize = 512;
/// A use starts no exchange if a later one is this many times heavier. That one can.
const SLIGHT: f32 = 8.0;
/// A lull of the link is broken up if it has this many launches, and one part in `LULLS` of a period.
const LONG_LULL: usize = 32;
const LULLS: usize = 16;
/// Weights that differ by less than this factor count as the same.
const ALIKE: f32 = 1.25;

/// An extent, as the forecast sees it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Occupant<Id> {
    pub(super) id: Id,
    pub(super) chunks: usize,
    pub(super) resident: bool,
    /// Whether it can probably leave without crossing the link.
    pub(super) has_snapshot: bool,
}

/// How much one exchange does, in chunks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Batch {
    /// What it brings.
    pub(super) chunks: usize,
    /// The room that it makes besides, if that is worth evictions.
    pub(super) keeps_free: usize,
    /// Whether its victims have to cross the link too.
    pub(super) is_two_way: bool,
}

/// The extents that come and those that go, each in the order that they should.
#[derive(Debug)]
pub(super) struct Swap<Id> {
    pub(super) arrivals: Vec<Id>,
    pub(super) victims: Vec<Id>,
}

#[derive(Debug)]
struct Launch<Id> {
    kind: Kind,
    /// A hash of its function and its extents.
    signature: u64,
    /// Each extent, with the operand that leads to it and the share of it that is used.
    uses: Vec<(Id, Operand, f32)>,
}

/// The coming uses of one extent within a period: when, and with what weight.
#[derive(Debug, Default)]
struct Timeline(Vec<(usize, f32)>);

impl Timeline {
    fn total(&self) -> f32 {
        self.0.iter().map(|&(_, weight)| weight).sum()
    }

    /// The time and the weight of its use, if it has only one.
    fn only_use(&self) -> Option<(usize, f32)> {
        self.0.first().copied().filter(|_| self.0.len() == 1)
    }

    /// Whether the use that comes now matters beside the later ones.
    fn is_pressing(&self) -> bool {
        let now: f32 = self.0.iter().take_while(|used| used.0 == 0).map(|used| used.1).sum();
        self.0.iter().all(|&(_, weight)| weight < SLIGHT * now)
    }

    /// The period and the time in it at which the weights first add up to the price.
    fn due(&self, periods: usize) -> Option<(usize, usize)> {
        let uses = (0..periods).flat_map(|period| self.0.iter().map(move |used| (period, used)));
        let mut sum = 0.0;
        uses.map(|(period, &(time, weight))| ((period, time), weight)).find_map(|(when, weight)| {
            sum += weight;
            (sum >= PRICE).then_some(when)
        })
    }

    /// The most that its weights ever get ahead of those of `other`.
    fn lead(&self, other: &Self, periods: usize) -> f32 {
        let (mut others, mut lead, mut most) = (other.0.iter().peekable(), 0.0, 0.0f32);
        for &(time, weight) in &self.0 {
            lead += weight;
            while let Some((_, weight)) = others.next_if(|&&(then, _)| then <= time) {
                lead -= weight;
            }
            most = most.max(lead);
        }
        most + (periods - 1) as f32 * (self.total() - other.total()).max(0.0)
    }
}

#[derive(Debug)]
pub(super) struct Forecast<Id = ExtentId> {
    history: VecDeque<Launch<Id>>,
    /// How many more requests for a plan are turned down, unless a miss weighs more than `rousing`.
    resting: usize,
    rousing: f32,
    calm: usize,
}

impl<Id> Default for Forecast<Id> {
    fn default() -> Self {
        Self { history: VecDeque::new(), resting: 0, rousing: 0.0, calm: 0 }
    }
}

impl<Id: Copy + Eq + Hash> Forecast<Id> {
    pub(super) fn note(&mut self, kind: Kind, uses: impl Iterator<Item = (Id, Operand, f32)>) {
        let uses: Vec<_> = uses.collect();
        let add = |hash, &(id, ..): &(Id, Operand, f32)| FxBuildHasher.hash_one((hash, id));
        let signature = uses.iter().fold(kind.function as u64, add);
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back(Launch { kind, signature, uses });
        self.calm += 1;
    }

    /// The launches since an exchange was last worth its price.
    pub(super) fn calm(&self) -> usize {
        self.calm
    }

    /// Hears that there was no memory to carry out a plan, so that the next ones can wait.
    pub(super) fn note_futile_plan(&mut self) {
        (self.resting, self.rousing) = (RECENT, f32::INFINITY);
    }

    /// What should move before the latest launch. If any of its own extents is worth bringing, the
    /// next most urgent come too, up to a `batch`. `room` gives the chunks that are free.
    pub(super) fn plan(
        &mut self,
        occupants: impl Iterator<Item = Occupant<Id>>,
        factor: impl Fn(Kind, Operand) -> f32,
        room: impl FnOnce() -> usize,
        batch: Batch,
    ) -> Option<Swap<Id>> {
        let (resident, absent): (Vec<_>, Vec<_>) = occupants.partition(|it| it.resident);
        let latest = self.history.back()?;
        let is_used = |it: &&Occupant<Id>| latest.uses.iter().any(|&(id, ..)| id == it.id);
        let missed: Vec<Id> = absent.iter().filter(is_used).map(|it| it.id).collect();
        let misses = latest.uses.iter().filter(|(id, ..)| missed.contains(id));
        let weights = misses.map(|&(_, operand, share)| share * factor(latest.kind, operand));
        let weight = weights.fold(0.0, f32::max);
        if self.resting > 0 && weight <= self.rousing {
            self.resting -= 1;
            return None;
        }
        let (length, periods) = match self.period(&missed) {
            Some(period) => (period, PERIODS),
            None => (RECENT.min(self.history.len()), 1),
        };
        let future = Future { timelines: self.timelines(length, factor), periods, length };
        let room = room();
        let mut swap = future.choose(&absent, &resident, &missed, room, batch);
        if swap.is_some() {
            self.calm = 0;
        } else if periods > 1 && self.calm >= length {
            let spread = || future.spread(&absent, &resident, &missed);
            swap = future.fill(&absent, room).or_else(spread);
        }
        self.resting = if swap.is_none() { length / EFFORT } else { 0 };
        // It must not skip the use that it was left to, nor one that would pay for an exchange alone.
        self.rousing = (weight * SLIGHT / 2.0).min(PRICE.max(weight));
        swap
    }

    /// How long ago the latest launch last happened, with one of the extents that it has `missed`.
    fn period(&self, missed: &[Id]) -> Option<usize> {
        let back = |ago: usize| self.history.iter().rev().skip(ago);
        let function = self.history.back()?.kind.function;
        let is_alike = |launch: &Launch<Id>| {
            launch.kind.function == function
                && launch.uses.iter().any(|(id, ..)| missed.contains(id))
        };
        let (mut best, mut best_likeness) = (None, None);
        for (ago, _) in back(0).enumerate().skip(1).filter(|(_, launch)| is_alike(launch)) {
            let pairs = back(0).zip(back(ago)).take(CONTEXT);
            let likeness = Some(pairs.filter(|(a, b)| a.signature == b.signature).count());
            if likeness > best_likeness {
                (best, best_likeness) = (Some(ago), likeness);
            }
            if likeness == Some(CONTEXT) {
                break;
            }
        }
        best
    }

    /// The timelines of the last `length` launches, begun again from the latest.
    fn timelines(
        &self,
        length: usize,
        factor: impl Fn(Kind, Operand) -> f32,
    ) -> FxHashMap<Id, Timeline> {
        let last = self.history.len() - 1;
        let future = self.history.range(last..).chain(self.history.range(last + 1 - length..last));
        let mut timelines = FxHashMap::<_, Timeline>::default();
        for (time, launch) in future.enumerate() {
            for &(id, operand, share) in &launch.uses {
                let weight = share * factor(launch.kind, operand);
                timelines.entry(id).or_default().0.push((time, weight));
            }
        }
        timelines
    }
}

/// The coming uses of all extents.
struct Future<Id> {
    timelines: FxHashMap<Id, Timeline>,
    periods: usize,
    /// The launches of one period.
    length: usize,
}

impl<Id: Copy + Eq + Hash> Future<Id> {
    fn of(&self, id: Id) -> &Timeline {
        static UNUSED: Timeline = Timeline(Vec::new());
        self.timelines.get(&id).unwrap_or(&UNUSED)
    }

    /// In launches from now.
    fn due(&self, id: Id) -> Option<usize> {
        self.of(id).due(self.periods).map(|(period, time)| period * self.length + time)
    }

    fn choose(
        &self,
        absent: &[Occupant<Id>],
        resident: &[Occupant<Id>],
        missed: &[Id],
        mut room: usize,
        batch: Batch,
    ) -> Option<Swap<Id>> {
        missed.iter().filter(|&&id| self.of(id).is_pressing()).find_map(|&id| self.due(id))?;
        let (mut absent, mut resident) = (absent.to_vec(), resident.to_vec());
        absent.retain(|it| self.due(it.id).is_some());
        absent.sort_by_cached_key(|it| (!missed.contains(&it.id), self.due(it.id)));
        // The best victim comes last: the one that is due last for what it costs, or else is used
        // least. With a snapshot it crosses the link once, and without one twice.
        resident.sort_by_cached_key(|it| {
            let total = self.of(it.id).total();
            let absence = self.due(it.id).map(|due| due << u8::from(it.has_snapshot));
            (absence.unwrap_or(usize::MAX), Reverse(total.to_bits()))
        });

        let (mut arrivals, mut victims, mut brought) = (Vec::<Occupant<Id>>::new(), Vec::new(), 0);
        for arrival in absent {
            let is_early = !missed.contains(&arrival.id);
            if is_early && (brought == 0 || brought >= batch.chunks) {
                break;
            }
            if self.make_room(arrival, is_early, &mut room, &mut resident, &mut victims) {
                (room, brought) = (room - arrival.chunks, brought + arrival.chunks);
                arrivals.push(arrival);
            }
        }
        // With room left for one arrival, the next exchange can use both directions from its start.
        let needs_spare = batch.is_two_way && arrivals.len() > 1;
        let largest = arrivals.iter().map(|it| it.chunks).max().filter(|_| needs_spare);
        let spare =
            Occupant { chunks: largest.unwrap_or(0) + batch.keeps_free, ..*arrivals.last()? };
        if !victims.is_empty() && spare.chunks > 0 {
            self.make_room(spare, true, &mut room, &mut resident, &mut victims);
        }
        Some(Swap { arrivals: arrivals.iter().map(|it| it.id).collect(), victims })
    }

    /// Brings the most used extent that there is `room` for. With no victim, the price is one copy.
    fn fill(&self, absent: &[Occupant<Id>], room: usize) -> Option<Swap<Id>> {
        let fitting = absent.iter().filter(|it| it.chunks <= room);
        let weights = fitting.map(|it| (it.id, self.of(it.id).total() * self.periods as f32));
        let (arrival, weight) = weights.max_by(|(_, a), (_, b)| a.total_cmp(b))?;
        (weight >= 1.0).then(|| Swap { arrivals: vec![arrival], victims: Vec::new() })
    }

    /// Trades a `missed` extent that has other misses close by for its like in the longest lull.
    fn spread(
        &self,
        absent: &[Occupant<Id>],
        resident: &[Occupant<Id>],
        missed: &[Id],
    ) -> Option<Swap<Id>> {
        let period = self.length;
        let arrival =
            absent.iter().filter(|it| missed.contains(&it.id)).max_by_key(|it| it.chunks)?;
        let (_, weight) = self.of(arrival.id).only_use().filter(|&(_, it)| it * ALIKE >= 1.0)?;
        let long_reads = absent.iter().filter(|it| it.id != arrival.id).flat_map(|it| {
            let is_long =
                |used: f32| 4.0 * used * it.chunks as f32 >= weight * arrival.chunks as f32;
            self.of(it.id).0.iter().filter(move |&&(_, used)| is_long(used)).map(|&(time, _)| time)
        });
        let mut times: Vec<_> = long_reads.collect();
        times.sort_unstable();
        let lull_after_trade = times.first()? + period - times.last()?;
        let times = [&[0], &times[..], &[period]].concat();
        let lull = times.windows(2).map(|at| at[0]..at[1]).max_by_key(ExactSizeIterator::len)?;
        if lull.len() < LONG_LULL.max(period / LULLS).max(2 * lull_after_trade) {
            return None;
        }
        let like = resident.iter().filter(|it| it.chunks == arrival.chunks).filter_map(|it| {
            let (time, used) = self.of(it.id).only_use()?;
            let off_centre = time.abs_diff(lull.start.midpoint(lull.end));
            let is_alike = used <= weight * ALIKE && weight <= used * ALIKE;
            (is_alike && 4 * off_centre <= lull.len()).then_some((off_centre, it.id))
        });
        let (_, victim) = like.min_by_key(|&(off_centre, _)| off_centre)?;
        Some(Swap { arrivals: vec![arrival.id], victims: vec![victim] })
    }

    /// Adds victims until there is `room` for `arrival`, provided that each of them is worth it. One
    /// that `is_early` displaces nothing that is due before it.
    fn make_room(
        &self,
        arrival: Occupant<Id>,
        is_early: bool,
        room: &mut usize,
        resident: &mut Vec<Occupant<Id>>,
        victims: &mut Vec<Id>,
    ) -> bool {
        let needed = self.due(arrival.id);
        let pays = |victim: &&Occupant<Id>| {
            // Evicting a large extent for a small one costs more than the small one's copies.
            let price = PRICE * (victim.chunks as f32 / arrival.chunks as f32).max(1.0).sqrt();
            let can_wait = is_early && self.due(victim.id).is_some_and(|due| Some(due) < needed);
            !can_wait && self.of(arrival.id).lead(self.of(victim.id), self.periods) >= price
        };
        let (mut freed, mut count) = (0, 0);
        for victim in resident.iter().rev().take_while(pays) {
            if *room + freed >= arrival.chunks {
                break;
            }
            (freed, count) = (freed + victim.chunks, count + 1);
        }
        let is_enough = *room + freed >= arrival.chunks;
        if is_enough {
            *room += freed;
            victims.extend(resident.drain(resident.len() - count..).rev().map(|it| it.id));
        }
        is_enough
    }
}

#[cfg(test)]
mod tests;
