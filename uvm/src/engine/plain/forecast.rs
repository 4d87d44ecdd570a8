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
//! Once that has settled, the extents that stay on the host are spread through the period. The link
//! is then busy with them while the program's thread queues the launches in between.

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
}

/// How much one exchange does, in chunks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Batch {
    /// What it brings.
    pub(super) chunks: usize,
    /// The room that it makes besides, if that is worth evictions.
    pub(super) keeps_free: usize,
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
    /// How many more requests for a plan are turned down unseen.
    resting: usize,
    calm: usize,
}

impl<Id> Default for Forecast<Id> {
    fn default() -> Self {
        Self { history: VecDeque::new(), resting: 0, calm: 0 }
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
        self.resting = RECENT;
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
        if self.resting > 0 {
            self.resting -= 1;
            return None;
        }
        let (resident, absent): (Vec<_>, Vec<_>) = occupants.partition(|it| it.resident);
        let latest = self.history.back()?;
        let is_used = |it: &&Occupant<Id>| latest.uses.iter().any(|&(id, ..)| id == it.id);
        let missed: Vec<Id> = absent.iter().filter(is_used).map(|it| it.id).collect();
        let (length, periods) = match self.period(&missed) {
            Some(period) => (period, PERIODS),
            None => (RECENT.min(self.history.len()), 1),
        };
        let future = Future { timelines: self.timelines(length, factor), periods };
        let mut swap = future.choose(&absent, &resident, &missed, room(), batch);
        if swap.is_some() {
            self.calm = 0;
        } else if periods > 1 && self.calm >= length {
            swap = future.spread(&absent, &resident, &missed, length);
        }
        self.resting = if swap.is_none() { length / EFFORT } else { 0 };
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
}

impl<Id: Copy + Eq + Hash> Future<Id> {
    fn of(&self, id: Id) -> &Timeline {
        static UNUSED: Timeline = Timeline(Vec::new());
        self.timelines.get(&id).unwrap_or(&UNUSED)
    }

    fn due(&self, id: Id) -> Option<(usize, usize)> {
        self.of(id).due(self.periods)
    }

    fn choose(
        &self,
        absent: &[Occupant<Id>],
        resident: &[Occupant<Id>],
        missed: &[Id],
        mut room: usize,
        batch: Batch,
    ) -> Option<Swap<Id>> {
        missed.iter().find_map(|&id| self.due(id))?;
        let (mut absent, mut resident) = (absent.to_vec(), resident.to_vec());
        absent.retain(|it| self.due(it.id).is_some());
        absent.sort_by_cached_key(|it| (!missed.contains(&it.id), self.due(it.id)));
        // The best victim comes last: the one that is due last, or else is used least.
        resident.sort_by_cached_key(|it| {
            let total = self.of(it.id).total();
            (self.due(it.id).unwrap_or((usize::MAX, 0)), std::cmp::Reverse(total.to_bits()))
        });

        let (mut arrivals, mut victims, mut brought) = (Vec::<Occupant<Id>>::new(), Vec::new(), 0);
        for arrival in absent {
            if !missed.contains(&arrival.id) && (brought == 0 || brought >= batch.chunks) {
                break;
            }
            if self.make_room(arrival, &mut room, &mut resident, &mut victims) {
                (room, brought) = (room - arrival.chunks, brought + arrival.chunks);
                arrivals.push(arrival);
            }
        }
        // With room left for one arrival, the next exchange can use both directions from its start.
        let largest = arrivals.iter().map(|it| it.chunks).max().filter(|_| arrivals.len() > 1);
        let spare =
            Occupant { chunks: largest.unwrap_or(0) + batch.keeps_free, ..*arrivals.last()? };
        if !victims.is_empty() && spare.chunks > 0 {
            self.make_room(spare, &mut room, &mut resident, &mut victims);
        }
        Some(Swap { arrivals: arrivals.iter().map(|it| it.id).collect(), victims })
    }

    /// Trades a `missed` extent that has other misses close by for its like in the longest lull.
    fn spread(
        &self,
        absent: &[Occupant<Id>],
        resident: &[Occupant<Id>],
        missed: &[Id],
        period: usize,
    ) -> Option<Swap<Id>> {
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

    /// Adds victims until there is `room` for `arrival`, provided that each of them is worth it.
    fn make_room(
        &self,
        arrival: Occupant<Id>,
        room: &mut usize,
        resident: &mut Vec<Occupant<Id>>,
        victims: &mut Vec<Id>,
    ) -> bool {
        let pays = |victim: &&Occupant<Id>| {
            // Evicting a large extent for a small one costs more than the small one's copies.
            let price = PRICE * (victim.chunks as f32 / arrival.chunks as f32).max(1.0).sqrt();
            self.of(arrival.id).lead(self.of(victim.id), self.periods) >= price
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
mod tests {
    use super::*;

    const READS_ONCE: usize = 1;
    const REUSES: usize = 8;
    const BATCH: Batch = Batch { chunks: 5, keeps_free: 0 };

    /// A card with extents of one chunk. A launch's function is its factor.
    struct Card {
        forecast: Forecast<usize>,
        resident: Vec<bool>,
        capacity: usize,
    }

    /// What a pass has cost.
    #[derive(Debug, Default, PartialEq)]
    struct Bill {
        exchanges: usize,
        brought: usize,
        missed: usize,
    }

    impl Card {
        fn new(extents: usize, capacity: usize) -> Self {
            let resident = (0..extents).map(|id| id < capacity).collect();
            Self { forecast: Forecast::default(), resident, capacity }
        }

        fn pass(&mut self, launches: &[(usize, Vec<usize>)]) -> Bill {
            let mut bill = Bill::default();
            for (function, uses) in launches {
                self.forecast.note(
                    Kind::new(*function, [0; 6], 0),
                    uses.iter().map(|&id| (id, Operand(0), 1.0)),
                );
                let occupant = |(id, &resident)| Occupant { id, chunks: 1, resident };
                let room = self.capacity - self.resident.iter().filter(|&&is| is).count();
                let occupants = self.resident.iter().enumerate().map(occupant);
                let factor = |kind: Kind, _| kind.function as f32;
                if uses.iter().any(|&id| !self.resident[id])
                    && let Some(swap) = self.forecast.plan(occupants, factor, || room, BATCH)
                {
                    assert!(swap.arrivals.len() <= room + swap.victims.len());
                    swap.victims
                        .iter()
                        .for_each(|&id| assert!(std::mem::take(&mut self.resident[id])));
                    swap.arrivals.iter().for_each(|&id| self.resident[id] = true);
                    bill.exchanges += 1;
                    bill.brought += swap.arrivals.len();
                }
                bill.missed += uses.iter().filter(|&&id| !self.resident[id]).count();
            }
            bill
        }

        /// The cost of a pass after five others.
        fn settled(&mut self, launches: &[(usize, Vec<usize>)]) -> Bill {
            (0..5).for_each(|_| _ = self.pass(launches));
            self.pass(launches)
        }
    }

    /// Each launch uses the next of 100 extents, and extent 100.
    fn sweep(function: usize) -> Vec<(usize, Vec<usize>)> {
        (0..100).map(|id| (function, vec![id, 100])).collect()
    }

    #[test]
    fn data_that_is_read_once_stays_where_it_is_and_what_every_launch_uses_comes() {
        let mut card = Card::new(101, 50);
        assert_eq!(card.settled(&sweep(READS_ONCE)), Bill { exchanges: 0, brought: 0, missed: 51 });
        assert!(card.resident[100]);
    }

    #[test]
    fn data_that_is_read_once_is_spread_through_a_long_loop() {
        let step = |id| [vec![(READS_ONCE, vec![id])], vec![(READS_ONCE, vec![100]); 5]].concat();
        let mut card = Card::new(101, 50);
        let bill = card.settled(&Vec::from_iter((0..100).flat_map(step)));
        assert_eq!(bill, Bill { exchanges: 0, brought: 0, missed: 51 });
        let lulls = card.resident[..100].split(|&is_resident| !is_resident).map(<[_]>::len);
        assert!(lulls.max() <= Some(100 / LULLS), "{:?}", card.resident);
    }

    #[test]
    fn data_that_is_reused_comes_in_batches_and_little_more_than_must() {
        let Bill { exchanges, brought, missed } = Card::new(101, 50).settled(&sweep(REUSES));
        assert!(missed == 0 && brought <= 62 && exchanges <= 13, "{brought} in {exchanges}");
    }

    #[test]
    fn data_that_is_no_longer_used_makes_way() {
        let live: Vec<_> = (50..90).map(|id| (READS_ONCE, vec![id])).collect();
        assert_eq!(Card::new(90, 50).settled(&live), Bill::default());
    }

    #[test]
    fn a_launch_that_does_not_fit_moves_nothing() {
        let all = [(REUSES, Vec::from_iter(0..100))];
        assert_eq!(Card::new(100, 50).settled(&all), Bill { exchanges: 0, brought: 0, missed: 50 });
    }

    #[test]
    fn a_sparse_lookup_brings_nothing_even_if_there_is_room() {
        let mut card = Card::new(10, 0);
        card.capacity = 10;
        assert_eq!(card.settled(&[(0, Vec::from_iter(0..10))]).brought, 0);
    }
}
