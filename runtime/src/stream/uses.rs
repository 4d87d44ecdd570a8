//! The memory that commands use, and finding the last queued command that uses an allocation.

use std::ops::Range;

use rangemap::RangeMap;

use crate::Region;

/// The memory that a command may touch.
#[derive(Debug)]
pub(crate) enum Uses {
    Only(Vec<Region>),
    Anything,
}

impl Uses {
    pub(crate) const NOTHING: Self = Self::Only(Vec::new());
}

/// An index from addresses to the last command of one queue that uses them.
///
/// Commands are numbered in the order that they were queued. Only a free brings the index up to
/// date, so a launch pays nothing for it, and many frees share the cost of reading each command.
#[derive(Debug, Default)]
pub(super) struct LastUsers {
    /// The commands that have been read into the index. Some of them may have ended since.
    indexed: Range<usize>,
    named: RangeMap<usize, usize>,
    /// The last command that may touch any memory.
    anything: Option<usize>,
}

impl LastUsers {
    /// Returns the last of the `queued` commands that uses `addresses`, and forgets the commands
    /// that named them, since they are being freed. `uses` says what a queued command uses.
    pub(super) fn take<'a>(
        &mut self,
        addresses: Range<usize>,
        queued: Range<usize>,
        uses: impl Fn(usize) -> &'a Uses,
    ) -> Option<usize> {
        // Starting again once most entries are stale keeps the index in proportion to the queue.
        if queued.start - self.indexed.start > queued.len() {
            *self = Self { indexed: queued.start..queued.start, ..Self::default() };
        }
        for command in self.indexed.end.max(queued.start)..queued.end {
            self.add(command, uses(command));
        }
        self.indexed.end = queued.end;

        let named = self.named.overlapping(&addresses).map(|(_, &command)| command).max();
        self.named.remove(addresses);
        named.max(self.anything).filter(|command| queued.contains(command))
    }

    fn add(&mut self, command: usize, uses: &Uses) {
        match uses {
            Uses::Anything => self.anything = Some(command),
            Uses::Only(regions) => {
                let named = regions.iter().map(|region| region.addresses());
                self.named.extend(named.filter(|at| !at.is_empty()).map(|at| (at, command)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// The addresses of the allocation with this number.
    fn allocation(number: usize) -> Range<usize> {
        number * 10..(number + 1) * 10
    }

    #[test]
    fn it_agrees_with_a_scan_of_the_queue() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut index, mut commands, mut first) = (LastUsers::default(), Vec::new(), 0);
        let (mut live, mut found) = (Vec::from_iter(0..8), 0);
        for fresh in 8..20_000 {
            let chosen = random.usize(..live.len());
            let addresses = allocation(live[chosen]);
            match random.u8(..100) {
                0 => commands.push(Uses::Anything),
                1..40 => {
                    let start = random.usize(addresses.clone());
                    let part = Region::spanning(start..random.usize(start..=addresses.end));
                    commands.push(Uses::Only(vec![part]));
                }
                40..80 => first = commands.len().min(first + 1),
                _ => {
                    let queued = first..commands.len();
                    let scanned = queued.clone().rfind(|&command| match &commands[command] {
                        Uses::Anything => true,
                        Uses::Only(regions) => {
                            regions[0].addresses().any(|at| addresses.contains(&at))
                        }
                    });
                    assert_eq!(index.take(addresses, queued, |at| &commands[at]), scanned);
                    found += usize::from(scanned.is_some());
                    live[chosen] = fresh;
                }
            }
        }
        assert!(found > 100, "only {found} frees had a user");
    }

    #[test]
    fn frees_beside_a_long_queue_read_each_command_once() {
        let naming = |number| Uses::Only(vec![Region::spanning(allocation(number))]);
        let commands: Vec<Uses> = (0..1000).map(naming).collect();
        let (mut index, reads) = (LastUsers::default(), Cell::new(0));
        for number in 0..2000 {
            let read = |command: usize| {
                reads.set(reads.get() + 1);
                &commands[command]
            };
            let user = index.take(allocation(number), 0..1000, read);
            assert_eq!(user, (number < 1000).then_some(number));
        }
        assert_eq!(reads.get(), 1000);
    }

    #[test]
    fn a_queue_that_never_empties_keeps_a_small_index() {
        let naming = |number: usize| Uses::Only(vec![Region::spanning(allocation(number + 1))]);
        let commands: Vec<Uses> = (0..1000).map(naming).collect();
        let mut index = LastUsers::default();
        for first in 0..990 {
            assert_eq!(index.take(allocation(0), first..first + 10, |at| &commands[at]), None);
            assert!(index.named.len() <= 20);
        }
    }
}
