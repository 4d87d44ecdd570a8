//! Learning which weight is used after which. A wrong guess only costs time.

use std::{iter, mem};

/// What came after a weight when it was last used.
#[derive(Clone, Copy, Debug, Default)]
struct Successor {
    weight: Option<usize>,
    /// Whether it did the time before too. An expert that comes and goes is not worth a guess.
    is_usual: bool,
}

/// The order of some weights, which are known by their numbers.
#[derive(Debug, Default)]
pub(super) struct Order {
    successors: Vec<Successor>,
    last: Option<usize>,
}

impl Order {
    pub(super) fn new(weights: usize) -> Self {
        Self { successors: vec![Successor::default(); weights], last: None }
    }

    /// No guess reaches into the next pass, so each pass is cut into the same runs.
    pub(super) fn begin_pass(&mut self) {
        self.advance(None);
    }

    pub(super) fn note(&mut self, weight: usize) {
        self.advance(Some(weight));
    }

    /// `weight`, and those that are expected after it. It is endless if the order has a loop.
    pub(super) fn from(&self, weight: usize) -> impl Iterator<Item = usize> {
        iter::successors(Some(weight), |&weight| {
            let Successor { weight, is_usual } = self.successors[weight];
            weight.filter(|_| is_usual)
        })
    }

    fn advance(&mut self, weight: Option<usize>) {
        if let Some(last) = mem::replace(&mut self.last, weight) {
            let is_usual = self.successors[last].weight == weight;
            self.successors[last] = Successor { weight, is_usual };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is expected from weight 0 on, after each of `passes`.
    fn expected(passes: &[&[usize]]) -> Vec<Vec<usize>> {
        let mut order = Order::new(4);
        let take = |pass: &&[usize]| {
            pass.iter().for_each(|&weight| order.note(weight));
            order.begin_pass();
            order.from(0).take(9).collect()
        };
        passes.iter().map(take).collect()
    }

    #[test]
    fn an_order_is_expected_once_it_has_been_repeated_and_ends_with_the_pass() {
        assert_eq!(expected(&[&[0, 2, 1][..]; 3]), [vec![0], vec![0, 2, 1], vec![0, 2, 1]]);
    }

    #[test]
    fn nothing_is_expected_past_a_choice() {
        assert_eq!(expected(&[&[0, 1, 2], &[0, 1, 2], &[0, 1, 3]])[2], [0, 1]);
    }
}
