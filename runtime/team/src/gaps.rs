//! The free addresses of the symmetric heap, indexed by the size of each gap.

use std::collections::BTreeSet;
use std::ops::Range;

use rangemap::RangeSet;

#[derive(Debug)]
pub(crate) struct Gaps {
    by_address: RangeSet<usize>,
    /// The size and the start of each gap.
    by_size: BTreeSet<(usize, usize)>,
}

impl Gaps {
    pub(crate) fn new(addresses: Range<usize>) -> Self {
        Self {
            by_size: [(addresses.len(), addresses.start)].into(),
            by_address: [addresses].into(),
        }
    }

    /// The lowest address, from `floor` up, at which `size` bytes are free.
    pub(crate) fn find(&self, floor: usize, size: usize) -> Option<usize> {
        if self.by_address.get(&floor).is_some_and(|gap| gap.end - floor >= size) {
            return Some(floor);
        }
        self.candidates(floor, size).min()
    }

    /// The same, at a multiple of `alignment`.
    pub(crate) fn find_aligned(
        &self,
        floor: usize,
        size: usize,
        alignment: usize,
    ) -> Option<usize> {
        let mut start = self.find(floor, size)?;
        while !start.is_multiple_of(alignment) {
            start = self.find(start.checked_next_multiple_of(alignment)?, size)?;
        }
        Some(start)
    }

    /// For each size of gap that is large enough, the lowest such gap from `floor` up. Smaller gaps
    /// are never visited, and a heap of `n` pages has fewer than `sqrt(2n)` different sizes.
    fn candidates(&self, floor: usize, size: usize) -> impl Iterator<Item = usize> {
        let mut from = (size, floor);
        std::iter::from_fn(move || {
            loop {
                let &(size, start) = self.by_size.range(from..).next()?;
                if start >= floor {
                    from = (size + 1, floor);
                    return Some(start);
                }
                from = (size, floor);
            }
        })
    }

    pub(crate) fn take(&mut self, addresses: Range<usize>) {
        self.change(addresses, RangeSet::remove);
    }

    pub(crate) fn give_back(&mut self, addresses: Range<usize>) {
        self.change(addresses, RangeSet::insert);
    }

    /// Applies `change` to `addresses`, and indexes again the gaps that touch them.
    fn change(&mut self, addresses: Range<usize>, change: fn(&mut RangeSet<usize>, Range<usize>)) {
        let around = addresses.start.saturating_sub(1)..addresses.end + 1;
        for gap in self.by_address.overlapping(&around) {
            self.by_size.remove(&(gap.len(), gap.start));
        }
        change(&mut self.by_address, addresses);
        self.by_size.extend(self.by_address.overlapping(&around).map(|gap| (gap.len(), gap.start)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_a_scan_of_the_addresses_finds() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut gaps, mut free, mut taken) = (Gaps::new(0..200), [true; 200], Vec::new());
        for _ in 0..20_000 {
            let (floor, size) = (random.usize(..200), random.usize(1..8));
            let fits = |&at: &usize| free.get(at..at + size).is_some_and(|at| !at.contains(&false));
            let alignment = 1 << random.usize(..4);
            let found = gaps.find_aligned(floor, size, alignment);
            assert_eq!(found, (floor..200).filter(|at| at % alignment == 0).find(fits));
            if let Some(start) = found {
                gaps.take(start..start + size);
                free[start..start + size].fill(false);
                taken.push(start..start + size);
            } else if !taken.is_empty() {
                let addresses = taken.swap_remove(random.usize(..taken.len()));
                gaps.give_back(addresses.clone());
                free[addresses].fill(true);
            }
        }
    }

    #[test]
    fn a_search_visits_no_small_gap_and_one_of_each_other_size() {
        let mut gaps = Gaps::new(0..10_000);
        (0..1000).for_each(|hole| gaps.take(2 * hole + 1..2 * hole + 2));
        assert_eq!(Vec::from_iter(gaps.candidates(0, 2)), [2000]);
        assert_eq!(Vec::from_iter(gaps.candidates(5, 1)), [6, 2000]);
    }
}
