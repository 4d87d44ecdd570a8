//! The forecast on a model card.

use super::*;

const READS_ONCE: usize = 1;
const REUSES: usize = 8;
/// In [`first_swap`], the extents from this one on have snapshots.
const SNAPSHOTS: usize = 5;
const BATCH: Batch = Batch { chunks: 5, keeps_free: 0, is_two_way: true };

/// A card with extents of one chunk. A launch's function is its factor.
struct Card {
    forecast: Forecast<usize>,
    resident: Vec<bool>,
    capacity: usize,
    /// How much of an extent each launch uses.
    share: f32,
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
        Self { forecast: Forecast::default(), resident, capacity, share: 1.0 }
    }

    fn pass(&mut self, launches: &[(usize, Vec<usize>)]) -> Bill {
        let mut bill = Bill::default();
        for (function, uses) in launches {
            self.forecast.note(
                Kind::new(*function, [0; 6], 0),
                uses.iter().map(|&id| (id, Operand(0), self.share)),
            );
            let occupant =
                |(id, &resident)| Occupant { id, chunks: 1, resident, has_snapshot: false };
            let room = self.capacity - self.resident.iter().filter(|&&is| is).count();
            let occupants = self.resident.iter().enumerate().map(occupant);
            let factor = |kind: Kind, _| kind.function as f32;
            if uses.iter().any(|&id| !self.resident[id])
                && let Some(swap) = self.forecast.plan(occupants, factor, || room, BATCH)
            {
                assert!(swap.arrivals.len() <= room + swap.victims.len());
                swap.victims.iter().for_each(|&id| assert!(std::mem::take(&mut self.resident[id])));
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

#[test]
fn room_that_is_left_over_goes_to_what_is_used_most_though_that_would_displace_nothing() {
    let mut card = Card { capacity: 2, share: 0.3, ..Card::new(4, 1) };
    let launches = [(1, 0), (1, 1), (2, 2), (1, 3)].map(|(factor, id)| (factor, vec![id]));
    assert_eq!(card.settled(&launches), Bill { exchanges: 0, brought: 0, missed: 2 });
    assert_eq!(card.resident, [true, false, true, false]);
}

/// What moves before the first of `launches`, which repeat. Each is a factor and the extents that it
/// uses. There are `extents` of one chunk, and the card is full of the `resident` ones.
fn first_swap(
    launches: &[(usize, &[usize])],
    extents: usize,
    resident: &[usize],
    batch: usize,
) -> Option<(Vec<usize>, Vec<usize>)> {
    let mut forecast = Forecast::default();
    for &(function, uses) in launches.iter().cycle().take(2 * launches.len() + 1) {
        forecast.note(Kind::new(function, [0; 6], 0), uses.iter().map(|&id| (id, Operand(0), 1.0)));
    }
    let occupant = |id| Occupant {
        id,
        chunks: 1,
        resident: resident.contains(&id),
        has_snapshot: id >= SNAPSHOTS,
    };
    let (occupants, batch) = ((0..extents).map(occupant), Batch { chunks: batch, ..BATCH });
    let swap = forecast.plan(occupants, |kind, _| kind.function as f32, || 0, batch)?;
    Some((swap.arrivals, swap.victims))
}

#[test]
fn a_slight_use_leaves_the_exchange_to_the_launch_that_needs_it() {
    let swap = |later| first_swap(&[(READS_ONCE, &[0]), (later, &[0])], 2, &[1], 1);
    assert_eq!((swap(4), swap(20)), (Some((vec![0], vec![1])), None));
}

#[test]
fn what_comes_early_displaces_nothing_that_is_needed_before_it() {
    let launches: [(_, &[_]); _] = [(REUSES, &[0]), (REUSES, &[1]), (4 * REUSES, &[2])];
    assert_eq!(first_swap(&launches, 4, &[1, 3], 2), Some((vec![0], vec![3])));
}

#[test]
fn a_victim_with_a_snapshot_goes_first_unless_it_is_needed_twice_as_soon() {
    let victims = |order: [usize; 6]| {
        let launches = order.each_ref().map(|id| (REUSES, std::slice::from_ref(id)));
        first_swap(&launches, 6, &[1, 2, 3, 4, SNAPSHOTS], 1).unwrap().1
    };
    assert_eq!(victims([0, 1, 2, SNAPSHOTS, 3, 4]), [SNAPSHOTS]);
    assert_eq!(victims([0, 1, SNAPSHOTS, 2, 3, 4]), [4]);
}

#[test]
fn in_a_long_loop_the_use_that_an_exchange_was_left_to_is_not_skipped() {
    let filler = vec![(READS_ONCE, vec![0]); EFFORT];
    let launches = [vec![(0, vec![1]), (2, vec![1])], filler].concat();
    let mut card = Card::new(2, 1);
    card.capacity = 2;
    assert_eq!(card.settled(&launches), Bill::default());
}

#[test]
fn in_a_long_loop_a_launch_that_reuses_is_never_skipped() {
    let step = |id| [(0, vec![101]), (REUSES, vec![id]), (READS_ONCE, vec![100])];
    let filler = vec![(READS_ONCE, vec![100]); EFFORT];
    let launches = Vec::from_iter((0..100).flat_map(step).chain(filler));
    assert_eq!(Card::new(102, 50).settled(&launches).missed, 100, "only the sparse ones");
}
