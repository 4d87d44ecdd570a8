//! Sharing evictions among several rules, by how long the victims of each stay away.
//!
//! The best victim is the one that is needed last. A policy cannot see that, but it does see when
//! each victim comes back. Time is counted in evictions.

use std::array::from_fn;

/// A rule's share is its victims' absence, over the best rule's, to this power.
const SHARPNESS: i32 = 12;
/// The least weight of a rule, so that it is noticed when it becomes the best.
const TRIAL: f32 = 1.0 / 128.0;
/// How many victims of the usual absence each rule is taken to have had already.
const PRIOR: f32 = 0.25;
/// How far a rule can get ahead of its share, or behind it. A GPU evicts this many at once.
const MOST_CREDIT: f32 = 16.0;

#[derive(Clone, Copy, Debug, Default)]
struct Record {
    /// Victims that are being watched, and have not come back.
    away: f32,
    /// The time that its victims have been away, and how many came back. Both fade.
    time_away: f32,
    returns: f32,
    /// The evictions that it is owed.
    credit: f32,
}

/// The records of `N` rules, which are known by their numbers.
#[derive(Debug)]
pub(super) struct Contest<const N: usize>([Record; N]);

/// What each rule's absence is multiplied by, and how long victims usually stay away.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outlook<const N: usize> {
    pub(super) odds: [f32; N],
    pub(super) usual: f32,
}

impl<const N: usize> Contest<N> {
    pub(super) fn new() -> Self {
        Self([Record::default(); N])
    }

    /// Notes that a victim of `rule` has left.
    pub(super) fn evicted(&mut self, rule: usize, outlook: Outlook<N>) {
        let (shares, fading) = (self.shares(outlook), 1.0 - 1.0 / (2.0 * outlook.usual + 16.0));
        self.0[rule].credit -= 1.0;
        for (record, share) in self.0.iter_mut().zip(shares) {
            record.time_away = record.time_away * fading + record.away;
            record.returns *= fading;
            record.credit = (record.credit + share).clamp(-MOST_CREDIT, MOST_CREDIT);
        }
        self.0[rule].away += 1.0;
    }

    /// Stops watching a victim of `rule`, because it `has_returned` or has been away long enough.
    pub(super) fn settle(&mut self, rule: usize, has_returned: bool) {
        self.0[rule].away -= 1.0;
        self.0[rule].returns += f32::from(has_returned);
    }

    /// The rules that should choose the next victims, in order.
    pub(super) fn turns(&self, outlook: Outlook<N>) -> impl Iterator<Item = usize> + use<N> {
        let (shares, mut credits) = (self.shares(outlook), self.0.map(|record| record.credit));
        std::iter::from_fn(move || {
            credits = from_fn(|rule| credits[rule] + shares[rule]);
            let rule = (0..N).max_by(|&a, &b| credits[a].total_cmp(&credits[b]))?;
            credits[rule] -= 1.0;
            Some(rule)
        })
    }

    fn shares(&self, Outlook { odds, usual }: Outlook<N>) -> [f32; N] {
        let absences: [f32; N] = from_fn(|rule| {
            let Record { time_away, returns, .. } = self.0[rule];
            odds[rule] * (time_away + PRIOR * usual) / (returns + PRIOR)
        });
        let best = absences.into_iter().fold(f32::MIN_POSITIVE, f32::max);
        let weights = absences.map(|absence| (absence / best).powi(SHARPNESS).max(TRIAL));
        weights.map(|weight| weight / weights.iter().sum::<f32>())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn the_rule_whose_victims_stay_away_longest_gets_nearly_all_the_turns() {
        let (mut contest, outlook) = (Contest::new(), Outlook { odds: [1.0; 2], usual: 10.0 });
        let (mut away, mut now) = (VecDeque::new(), 0);
        for (absences, best) in [([10, 5], 0), ([10, 30], 1)] {
            let mut turns = [0; 2];
            for _ in 0..2000 {
                let rule = contest.turns(outlook).next().unwrap();
                contest.evicted(rule, outlook);
                (now, turns[rule]) = (now + 1, turns[rule] + 1);
                away.push_back((rule, now + absences[rule]));
                away.iter().filter(|it| it.1 == now).for_each(|it| contest.settle(it.0, true));
                away.retain(|it| it.1 > now);
            }
            assert!((1800..1995).contains(&turns[best]), "{turns:?}");
        }
    }
}
