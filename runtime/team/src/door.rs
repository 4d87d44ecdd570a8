//! Counting the members of a team in, round after round.
//!
//! The members of a round add up to exactly one carry into the count of rounds. So the last one's
//! arrival is also what lets the others go, and a barrier costs each member one atomic addition. A
//! member can hold the others back, until the last one has done the round's work.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, SeqCst};

use crate::bell::Bell;
use crate::job::MAX_PES;

// From the top, the state has the rounds that are complete, the arrivals, and the holds.
const HOLD: u64 = 1;
const ARRIVAL: u64 = 1 << 12;
const ROUND: u64 = 1 << 24;
const _: () = assert!((MAX_PES as u64) < ARRIVAL);

/// Zeroed memory is a door.
#[repr(C)]
pub(crate) struct Door {
    state: AtomicU64,
    bell: Bell,
}

/// A member's arrival at a door.
pub(crate) struct Ticket<'a> {
    door: &'a Door,
    /// The state with this arrival in it.
    state: u64,
    /// The state at the end of the round.
    end: u64,
}

impl Door {
    /// How many rounds are complete.
    pub(crate) fn rounds(&self) -> u64 {
        self.state.load(Acquire) / ROUND
    }

    /// Counts in the member `rank` of `members`.
    pub(crate) fn arrive(&self, rank: usize, members: usize, holds: bool) -> Ticket<'_> {
        let share = if rank == 0 { ROUND - (members as u64 - 1) * ARRIVAL } else { ARRIVAL };
        let amount = share + u64::from(holds) * HOLD;
        let before = self.state.fetch_add(amount, SeqCst);
        let end = (before - before % ROUND).wrapping_add(ROUND);
        Ticket { door: self, state: before.wrapping_add(amount), end }
    }
}

impl Ticket<'_> {
    /// Returns when the round is over. The last to arrive first calls `work`, if a member holds the
    /// others back. The others call `spin` with a test for the end, and sleep if it gives up.
    pub(crate) fn pass(self, work: impl FnOnce(), spin: impl FnOnce(&dyn Fn() -> bool) -> bool) {
        let Door { state, bell } = self.door;
        if self.state / ROUND == self.end / ROUND {
            if self.state != self.end {
                work();
                state.store(self.end, SeqCst);
            }
            return bell.ring_if_armed();
        }
        // Any other state has an arrival for a later round in it.
        let is_over = || match state.load(SeqCst).wrapping_sub(self.end) as i64 {
            0 => true,
            past => past >= ARRIVAL as i64,
        };
        if !spin(&is_over) {
            while !is_over() {
                let rings = bell.arm();
                if !is_over() {
                    bell.sleep(rings, None);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn nobody_passes_before_all_have_come_and_the_work_is_done() {
        const ROUNDS: usize = 3000;
        for members in [1, 2, 5] {
            // The count of rounds wraps on the way.
            let door =
                Door { state: AtomicU64::new(ROUND.wrapping_neg() << 10), bell: Bell::default() };
            let (arrivals, works) = (AtomicUsize::new(0), AtomicUsize::new(0));
            let member = |rank: usize| {
                for round in 1..=ROUNDS {
                    arrivals.fetch_add(1, SeqCst);
                    let holds = round % 3 == 0 && round % members == rank;
                    let work = || _ = works.fetch_add(1, SeqCst);
                    door.arrive(rank, members, holds).pass(work, |is_over| is_over());
                    assert!(arrivals.load(SeqCst) >= round * members);
                    assert_eq!(works.load(SeqCst), round / 3);
                }
            };
            std::thread::scope(|scope| {
                (0..members).for_each(|rank| _ = scope.spawn(move || member(rank)));
            });
        }
    }
}
