//! Waiting for work on many streams, each of which finishes its work in order.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

/// For each stream `S`, the items that wait for its work, oldest first.
pub(super) struct InOrder<S, T>(HashMap<S, VecDeque<T>>);

impl<S: Eq + Hash, T> InOrder<S, T> {
    pub(super) fn new() -> Self {
        Self(HashMap::new())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn push(&mut self, stream: S, item: T) {
        self.0.entry(stream).or_default().push_back(item);
    }

    /// Passes to `finish` the items for which `poll` has an outcome. The items behind one that has
    /// none cannot have one either, so they are not visited.
    pub(super) fn finish_ready<O>(
        &mut self,
        mut poll: impl FnMut(&T) -> Option<O>,
        mut finish: impl FnMut(T, O),
    ) {
        self.0.retain(|_, items| {
            while let Some(outcome) = items.front().and_then(&mut poll) {
                finish(items.pop_front().expect("it has just been polled"), outcome);
            }
            !items.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_visits_only_what_has_finished_and_one_more_on_each_stream() {
        let mut waiting = InOrder::new();
        for item in 0..1000 {
            waiting.push("stuck", usize::MAX);
            waiting.push("moving", item);
        }
        let (mut polls, mut finished) = (0, Vec::new());
        for reached in 0..1000 {
            let poll = |&item: &usize| {
                polls += 1;
                (item <= reached).then_some(())
            };
            waiting.finish_ready(poll, |item, ()| finished.push(item));
        }
        assert_eq!(finished, Vec::from_iter(0..1000));
        assert!(polls <= 3 * 1000, "{polls} polls");
        assert!(!waiting.is_empty());
    }
}
