//! The default read-ahead policy: it follows scans, up or down, and ignores everything else.

use std::collections::VecDeque;

use super::{Miss, ReadAheadPolicy};
use crate::{Location, Span};

/// Scans followed at once.
const SCANS: usize = 32;
/// The window of a scan's third miss, and how much it grows with each one after that.
const FIRST_WINDOW: usize = 4;
const GROWTH: usize = 8;
/// On a full device, a chunk that is not needed evicts one that may be. There a window is at most
/// one part in this many of the scan so far, which bounds the waste when the scan ends.
const CAUTION: usize = 4;
/// In a small allocation, scattered misses often land beside earlier ones. So a scan is forgotten
/// once there are newer ones for each this many chunks.
const CHUNKS_PER_SCAN: usize = 16;
const FEWEST_SCANS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Heading {
    Up,
    Down,
}

#[derive(Clone, Copy, Debug)]
struct Scan {
    side: Location,
    window: Span,
    /// Known from the second miss on.
    heading: Option<Heading>,
    /// The chunks of all its windows.
    covered: usize,
}

impl Scan {
    /// The scan after `miss`, if the miss continues it. Several threads that share a scan arrive
    /// out of order, so a miss may land anywhere within a window's length of the last window.
    fn follow(self, miss: &Miss) -> Option<Self> {
        let (start, end, length) = (self.window.start(), self.window.end(), self.window.len());
        let heading = if Span::new(end, length).contains(miss.chunk) {
            Heading::Up
        } else if Span::new(start.before(length), length).contains(miss.chunk) {
            Heading::Down
        } else {
            return None;
        };
        let length = match self.heading {
            // Two neighbouring misses happen by chance.
            None => 1,
            Some(known) if known != heading => return None,
            Some(_) if miss.is_crowded => (self.covered / CAUTION).clamp(1, miss.limit),
            Some(_) if length == 1 => FIRST_WINDOW.min(miss.limit),
            Some(_) => (length * GROWTH).min(miss.limit),
        };
        let first = if heading == Heading::Up { end } else { start.before(length) };
        let (window, covered) = (Span::new(first, length), self.covered + length);
        Some(Self { window, heading: Some(heading), covered, ..self })
    }
}

/// The scans under way, the most recent first.
#[derive(Debug, Default)]
pub(crate) struct Sequential(VecDeque<Scan>);

impl ReadAheadPolicy for Sequential {
    fn window(&mut self, miss: &Miss) -> Span {
        let related = |scan: &Scan| scan.side == miss.side && scan.window.overlaps(miss.allocation);
        let most = FEWEST_SCANS.max(miss.allocation.len() / CHUNKS_PER_SCAN);
        let candidates = self.0.iter().enumerate().filter(|(_, scan)| related(scan)).take(most);
        let followed = candidates.filter_map(|(index, scan)| Some((index, scan.follow(miss)?)));
        let scan = match followed.max_by_key(|(_, scan)| scan.window.len()) {
            Some((index, scan)) => {
                self.0.remove(index);
                scan
            }
            None => Scan { side: miss.side, window: miss.chunk.into(), heading: None, covered: 1 },
        };
        self.0.truncate(SCANS - 1);
        self.0.push_front(scan);
        scan.window
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Chunk;

    fn windows(misses: &[usize]) -> Vec<usize> {
        let allocation = Span::new(Chunk::containing(1 << 40), 10_000);
        let mut policy = Sequential::default();
        let window = |&index| {
            let chunk = allocation.start().after(index);
            let window = policy.window(&Miss { limit: 40, ..Miss::new(chunk, allocation) });
            assert!(window.contains(chunk));
            window.len()
        };
        misses.iter().map(window).collect()
    }

    #[test]
    fn a_scan_grows_to_the_limit_in_either_direction() {
        assert_eq!(windows(&[0, 1, 2, 6, 38, 78]), [1, 1, 4, 32, 40, 40]);
        assert_eq!(windows(&[199, 198, 197, 193, 161]), [1, 1, 4, 32, 40]);
    }

    #[test]
    fn interleaved_scans_grow_separately() {
        assert_eq!(windows(&[0, 500, 1, 501, 2, 502, 8, 506]), [1, 1, 1, 1, 4, 4, 32, 32]);
    }

    #[test]
    fn a_scan_on_a_full_device_risks_a_quarter_of_what_it_has_covered() {
        let allocation = Span::new(Chunk::containing(1 << 40), 10_000);
        let (mut policy, mut covered, mut last) = (Sequential::default(), 0, 0);
        while covered < 400 {
            let miss = Miss::new(allocation.start().after(covered), allocation);
            last = policy.window(&Miss { limit: 40, is_crowded: true, ..miss }).len();
            assert!(last <= (covered / 4).max(1));
            covered += last;
        }
        assert_eq!(last, 40);
    }

    #[test]
    fn random_misses_in_a_small_allocation_bring_little_extra() {
        let allocation = Span::new(Chunk::containing(1 << 40), 48);
        let (mut policy, mut random) = (Sequential::default(), fastrand::Rng::with_seed(1));
        let mut window = |_| {
            let miss = Miss::new(allocation.start().after(random.usize(..48)), allocation);
            policy.window(&Miss { limit: 4, ..miss }).len()
        };
        assert!((0..1000).map(&mut window).sum::<usize>() < 1100);
    }

    #[test]
    fn scattered_misses_bring_nothing_extra() {
        assert_eq!(windows(&[7, 90, 8, 41, 3, 89]), [1; 6]);
    }
}
