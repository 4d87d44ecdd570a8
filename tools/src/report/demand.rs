//! What a program asked of one device, and the fewest copies that could have served it.
//!
//! A chunk that the program itself takes off the device has to come again whatever is evicted. So
//! each of its *stays* counts as another chunk.

use std::collections::BTreeMap;
use std::ops::Range;

use uvm_measure::fewest_misses;

use super::model::{CHUNK, Point};

/// Bounds the memory and the time that one device takes. A longer trace gets no figures.
const MOST_TOUCHES: usize = 4 << 20;
/// The capacities of the curve, in quarters of the device's.
const QUARTERS: [u64; 8] = [1, 2, 3, 4, 5, 6, 8, 16];

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Named,
    Resident,
    Evicted,
}

#[derive(Default)]
pub(super) struct Demand {
    /// The number of each chunk's stay, by address.
    stays: BTreeMap<u64, (usize, Standing)>,
    /// For each stay, whether it began without a copy.
    is_fresh: Vec<bool>,
    /// The arrivals, and the uses of resident chunks. The real run is one way to serve these.
    seen: Vec<u32>,
    /// What launches named, resident or not.
    named: Vec<u32>,
    has_unnamed_launch: bool,
    copies: u64,
}

impl Demand {
    pub(super) fn arrive(&mut self, address: u64, is_copy: bool) {
        if !is_copy && self.stays.get(&address).is_some_and(|it| it.1 != Standing::Named) {
            self.stays.remove(&address);
        }
        let stay = self.stay(address).0;
        self.stays.insert(address, (stay, Standing::Resident));
        self.is_fresh[stay] |= !is_copy;
        self.copies += u64::from(is_copy);
        self.touch(address);
    }

    pub(super) fn leave(&mut self, address: u64, is_evicted: bool) {
        match self.stays.get_mut(&address) {
            Some((_, standing)) if is_evicted => *standing = Standing::Evicted,
            _ => _ = self.stays.remove(&address),
        }
    }

    pub(super) fn touch(&mut self, address: u64) {
        if let Some(&(stay, Standing::Resident)) = self.stays.get(&(address - address % CHUNK)) {
            self.seen.extend((!self.is_too_long()).then_some(stay as u32));
        }
    }

    /// A launch has named these `ranges` of managed memory, or else nothing at all. If
    /// `is_binding`, they all had to be resident at once.
    pub(super) fn launch(&mut self, ranges: Option<Vec<Range<u64>>>, is_binding: bool) {
        self.has_unnamed_launch |= ranges.is_none();
        let chunks = |it: Range<u64>| (it.start - it.start % CHUNK..it.end).step_by(CHUNK as usize);
        for address in ranges.into_iter().flatten().flat_map(chunks) {
            if self.is_too_long() {
                return;
            }
            let stay = self.stay(address).0;
            self.named.push(stay as u32);
            if is_binding {
                self.touch(address);
            }
        }
    }

    pub(super) fn free(&mut self, addresses: Range<u64>) {
        let freed: Vec<u64> = self.stays.range(addresses).map(|(&address, _)| address).collect();
        freed.iter().for_each(|address| _ = self.stays.remove(address));
    }

    /// The bytes that were copied in, and the fewest that a device of `capacity` needed.
    pub(super) fn bounds(&self, capacity: u64) -> Option<[u64; 2]> {
        let brought = self.copies * CHUNK;
        let least = || self.least(&self.seen, capacity).min(brought);
        (brought > 0 && !self.is_too_long()).then(|| [brought, least()])
    }

    /// The same at other capacities, had each launch touched all that it named, in order.
    pub(super) fn curve(&self, capacity: u64) -> Vec<Point> {
        let is_known = !self.has_unnamed_launch && !self.named.is_empty();
        let mut capacities =
            QUARTERS.map(|it| (capacity / CHUNK * it / 4).saturating_mul(CHUNK)).to_vec();
        capacities.retain(|&capacity| is_known && capacity > 0);
        capacities.dedup();
        let point =
            |capacity| Point { capacity, least_bytes_to_device: self.least(&self.named, capacity) };
        capacities.into_iter().map(point).collect()
    }

    fn least(&self, touches: &[u32], capacity: u64) -> u64 {
        let mut is_fresh = self.is_fresh.clone();
        let fresh = touches.iter().filter(|&&stay| std::mem::take(&mut is_fresh[stay as usize]));
        (fewest_misses(touches, (capacity / CHUNK).max(1) as usize) - fresh.count()) as u64 * CHUNK
    }

    fn stay(&mut self, address: u64) -> (usize, Standing) {
        *self.stays.entry(address).or_insert_with(|| {
            self.is_fresh.push(false);
            (self.is_fresh.len() - 1, Standing::Named)
        })
    }

    fn is_too_long(&self) -> bool {
        self.seen.len().max(self.named.len()) >= MOST_TOUCHES
    }
}
