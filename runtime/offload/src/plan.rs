//! Which segments stay on the device, and in which order the others pass through.
//!
//! A pass is a cycle of steps. The *pinned* segments stay on the device. The rest are streamed
//! through a *window* that holds those needed next.
//!
//! The window costs traffic, since it is memory that pins nothing, so it is as small as will keep
//! the link busy. The streamed segments are spread evenly through the pass for the same reason: the
//! link then has work while the pinned ones compute.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Segment, Step};

/// The window's size in segments, unless the device is tiny or one step needs more.
const DEPTH: usize = 6;
/// Wide steps are set apart only if they take one part in this many of the device, at most.
const FEW: usize = 4;

/// How to take some steps, over and over.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    steps: Vec<Step>,
    /// In the order in which they are first needed.
    pinned: Vec<Segment>,
    pins: FxHashSet<Segment>,
    window: usize,
    /// The other segments of each step in turn, and where those of each step begin among them.
    streamed: Vec<Segment>,
    starts: Vec<usize>,
    positions: FxHashMap<Step, Vec<usize>>,
}

impl Plan {
    /// For a device that holds `capacity` segments.
    pub(crate) fn new(steps: Vec<Step>, capacity: usize) -> Self {
        let visits = visits(&steps);
        let chosen = choose_pinned(&steps, &visits, capacity);
        let pinned = visits.iter().map(|&(segment, _)| segment).filter(|it| chosen.contains(it));
        let mut plan =
            Self { pinned: pinned.collect(), window: capacity - chosen.len(), ..Self::default() };
        for (position, step) in steps.iter().enumerate() {
            plan.starts.push(plan.streamed.len());
            plan.streamed.extend(step.iter().filter(|segment| !chosen.contains(segment)));
            plan.positions.entry(step.clone()).or_default().push(position);
        }
        Self { steps, pins: chosen, ..plan }
    }

    pub(crate) fn steps(&self) -> &[Step] {
        &self.steps
    }

    pub(crate) fn pinned(&self) -> &[Segment] {
        &self.pinned
    }

    pub(crate) fn pins(&self, segment: Segment) -> bool {
        self.pins.contains(&segment)
    }

    /// Whether any step has `segment`.
    pub(crate) fn has(&self, segment: Segment) -> bool {
        self.pins(segment) || self.streamed.contains(&segment)
    }

    /// The first position of `step` from `start` on, going round.
    pub(crate) fn find(&self, step: &[Segment], start: usize) -> Option<usize> {
        let positions = self.positions.get(step)?;
        Some(positions[positions.partition_point(|&at| at < start) % positions.len()])
    }

    /// The streamed segments to have when the step at `position` is next, the soonest first.
    pub(crate) fn window(&self, position: usize) -> impl Iterator<Item = Segment> {
        let (past, coming) = self.streamed.split_at(*self.starts.get(position).unwrap_or(&0));
        let mut seen = FxHashSet::default();
        coming.iter().chain(past).copied().filter(move |&it| seen.insert(it)).take(self.window)
    }
}

/// Each segment, in the order of first use, with how often it comes in. Neighbouring steps that
/// share it count once.
fn visits(steps: &[Step]) -> Vec<(Segment, usize)> {
    let (mut visits, mut places) = (Vec::new(), FxHashMap::default());
    for (step, before) in steps.iter().zip([&Step::new()].into_iter().chain(steps)) {
        for &segment in step.iter().filter(|segment| before.binary_search(segment).is_err()) {
            let place = *places.entry(segment).or_insert_with(|| {
                visits.push((segment, 0));
                visits.len() - 1
            });
            visits[place].1 += 1;
        }
    }
    visits
}

fn choose_pinned(
    steps: &[Step],
    visits: &[(Segment, usize)],
    capacity: usize,
) -> FxHashSet<Segment> {
    if visits.len() <= capacity {
        return visits.iter().map(|&(segment, _)| segment).collect();
    }
    let depth = (capacity / 8).clamp(2, DEPTH);
    // While the widest step computes, the link needs somewhere to put what comes after it.
    let leaves_room = |pinned: &FxHashSet<Segment>| {
        let streamed = |step: &Step| step.iter().filter(|it| !pinned.contains(it)).count();
        steps.iter().all(|step| pinned.len() + streamed(step) + depth / 2 <= capacity)
    };
    // Streaming all of a step that is wider than the window would widen that for the whole pass. But
    // such steps begin and end a pass, so the part that fits keeps the link busy between two.
    let wide = || steps.iter().filter(|step| step.len() > depth);
    let excess: FxHashSet<_> = wide().flat_map(|step| &step[depth / 2..]).collect();
    let whole: FxHashSet<_> = wide().flatten().collect();
    let leaning = |segment| match FEW * whole.len() <= capacity {
        true if excess.contains(&segment) => 1,
        true if whole.contains(&segment) => -1,
        _ => 0,
    };
    let merit = |&(segment, visits)| (segment, (visits, leaning(segment)));
    let mut ranked: Vec<_> = visits.iter().map(merit).collect();
    ranked.sort_by_key(|&(_, merit)| Reverse(merit));
    let counts = (1..=capacity.saturating_sub(depth)).rev();
    counts.map(|count| spread(&ranked, count)).find(leaves_room).unwrap_or_default()
}

/// The first `count` of the `ranked` segments, evenly spaced among those of equal merit.
fn spread(ranked: &[(Segment, impl Eq)], count: usize) -> FxHashSet<Segment> {
    let mut chosen = FxHashSet::default();
    for equals in ranked.chunk_by(|a, b| a.1 == b.1) {
        let taken = equals.len().min(count - chosen.len());
        chosen.extend((0..taken).map(|index| equals[index * equals.len() / taken].0));
    }
    chosen
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    /// Steps that each share a segment with the next.
    fn straddling(segments: usize) -> Vec<Step> {
        (1..segments).map(|segment| vec![segment - 1, segment]).collect()
    }

    fn singles(segments: Range<usize>) -> Vec<Step> {
        segments.map(|segment| vec![segment]).collect()
    }

    fn streamed(plan: &Plan, segments: usize) -> Vec<Segment> {
        (0..segments).filter(|segment| !plan.pinned.contains(segment)).collect()
    }

    #[test]
    fn a_wide_step_at_each_end_streams_what_does_not_widen_the_window() {
        let steps = [vec![(0..9).collect()], singles(9..171), vec![(171..180).collect()]].concat();
        let plan = Plan::new(steps, 90);
        assert_eq!(plan.window, DEPTH);
        let mut ends = streamed(&plan, 180);
        ends.retain(|segment| !(9..171).contains(segment));
        assert_eq!(ends, [0, 1, 2, 171, 172, 173]);
    }

    #[test]
    fn all_but_a_window_is_pinned_and_the_rest_is_spread_evenly() {
        for capacity in [90, 144, 179] {
            let plan = Plan::new(straddling(180), capacity);
            assert_eq!(plan.pinned.len(), capacity - DEPTH);
            let mut gaps: Vec<_> =
                streamed(&plan, 180).windows(2).map(|at| at[1] - at[0]).collect();
            gaps.sort_unstable();
            assert!(gaps[gaps.len() - 1] - gaps[0] <= 1, "{gaps:?}");
        }
    }

    #[test]
    fn the_window_holds_what_comes_next_and_goes_round() {
        let plan = Plan::new(straddling(180), 90);
        let streamed = streamed(&plan, 180);
        for position in [0, plan.steps.len()] {
            assert_eq!(Vec::from_iter(plan.window(position)), streamed[..DEPTH]);
        }
        let ahead = streamed.iter().filter(|&&segment| segment >= 175).chain(&streamed);
        assert!(plan.window(175).eq(ahead.copied().take(DEPTH)));
    }

    #[test]
    fn a_wide_step_fits_beside_the_pinned_segments() {
        let plan = Plan::new([vec![Vec::from_iter(0..40)], singles(40..200)].concat(), 64);
        let present: Vec<_> = plan.pinned.iter().copied().chain(plan.window(0)).collect();
        assert!((0..40).all(|segment| present.contains(&segment)));
        assert!(present.len() == 64 && plan.pinned.len() > 20);
    }

    #[test]
    fn what_is_used_twice_is_pinned_first() {
        let tied = vec![Vec::from_iter(0..20)];
        let plan = Plan::new([tied.clone(), singles(20..100), tied].concat(), 40);
        assert!(streamed(&plan, 20).is_empty());
    }
}
