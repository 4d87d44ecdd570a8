//! Learning the order in which a program uses the weights.
//!
//! A *pass* begins when the program calls one of the model's modules, and lasts until it next does.
//! So it includes a backward pass. What is learnt only chooses a plan, and a wrong plan only costs
//! time.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::plan::Plan;
use crate::{ModuleId, Segment, Step};

/// A step is planned for if this many passes in a row took it. Experts that come and go are not.
const PASSES: usize = 4;
/// A program that never calls a module has one endless pass.
const MOST_STEPS: usize = 100_000;

/// How much of a step is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reading {
    Whole,
    /// A few rows of a table. That is planned for only if the pass needs all of the table anyway.
    Sparse,
}

/// What is known of the passes that begin at one module.
#[derive(Debug, Default)]
struct Entry {
    plan: Option<Arc<Plan>>,
    recent: VecDeque<FxHashSet<Step>>,
    usual: Vec<Step>,
}

impl Entry {
    fn learn(&mut self, mut steps: Vec<Step>, capacity: usize) {
        self.recent.truncate(PASSES - 1);
        self.recent.push_front(steps.iter().cloned().collect());
        steps.retain(|step| self.recent.iter().all(|pass| pass.contains(step)));
        let before = mem::replace(&mut self.usual, steps);
        let is_outdated = match &self.plan {
            // An order that depends on the input must not move the pinned segments each time.
            Some(plan) if before != self.usual => 2 * size(&self.usual) < size(plan.steps()),
            Some(plan) => self.usual != plan.steps(),
            None => !self.usual.is_empty(),
        };
        if is_outdated {
            self.plan = Some(Arc::new(Plan::new(self.usual.clone(), capacity)));
        }
    }
}

fn size(steps: &[Step]) -> usize {
    steps.iter().map(Vec::len).sum()
}

/// The steps of a pass that are worth having on the device.
fn worthwhile(mut steps: Vec<(Step, Reading)>) -> Vec<Step> {
    let is_whole = |(_, reading): &(Step, Reading)| *reading == Reading::Whole;
    if !steps.iter().all(is_whole) {
        let whole = steps.iter().filter(|it| is_whole(it));
        let needed: FxHashSet<_> = whole.flat_map(|(step, _)| step).copied().collect();
        steps.retain(|(step, _)| step.iter().all(|segment| needed.contains(segment)));
    }
    steps.into_iter().map(|(step, _)| step).collect()
}

/// Chooses a plan for each pass.
#[derive(Debug)]
pub(crate) struct Habits {
    /// The model itself.
    root: ModuleId,
    capacity: usize,
    first_plan: Arc<Plan>,
    entries: FxHashMap<ModuleId, Entry>,
    /// Where the pass that is under way began, and its steps so far.
    module: Option<ModuleId>,
    steps: Vec<(Step, Reading)>,
}

impl Habits {
    /// Until a pass of `root` has been seen, it is `expected`.
    pub(crate) fn new(root: ModuleId, expected: Vec<Step>, capacity: usize) -> Self {
        let (first_plan, entries) = (Arc::new(Plan::new(expected, capacity)), FxHashMap::default());
        Self { root, capacity, first_plan, entries, module: None, steps: Vec::new() }
    }

    /// The plan for a pass of the whole model.
    pub(crate) fn usual_plan(&self) -> Arc<Plan> {
        self.plan_of(self.root).unwrap_or_else(|| Arc::clone(&self.first_plan))
    }

    fn plan_of(&self, module: ModuleId) -> Option<Arc<Plan>> {
        self.entries.get(&module)?.plan.clone()
    }

    /// Adds `step` to the pass that is under way.
    pub(crate) fn note(&mut self, step: &[Segment], reading: Reading) {
        if self.steps.len() < MOST_STEPS {
            self.steps.push((step.to_vec(), reading));
        }
    }

    /// The plan for a pass of `module`. A part that is called in a loop gets its own.
    pub(crate) fn begin_pass(&mut self, module: ModuleId) -> Arc<Plan> {
        let (before, steps) = (self.module.replace(module), mem::take(&mut self.steps));
        if let Some(before) = before {
            self.entries.entry(before).or_default().learn(worthwhile(steps), self.capacity);
        }
        self.plan_of(module).filter(|_| before == Some(module)).unwrap_or_else(|| self.usual_plan())
    }

    /// Makes all the plans again, for a device that holds `capacity` segments.
    pub(crate) fn resize(&mut self, capacity: usize) {
        self.capacity = capacity;
        let learnt = self.entries.values_mut().filter_map(|entry| entry.plan.as_mut());
        for plan in learnt.chain([&mut self.first_plan]) {
            *plan = Arc::new(Plan::new(plan.steps().to_vec(), capacity));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: ModuleId = 0;

    /// The steps that are planned after each of `passes`.
    fn learnt(passes: &[&[Segment]]) -> Vec<Vec<Segment>> {
        let mut habits = Habits::new(ROOT, Vec::new(), 4);
        habits.begin_pass(ROOT);
        let take = |pass: &&[Segment]| {
            pass.iter().for_each(|&segment| habits.note(&[segment], Reading::Whole));
            habits.begin_pass(ROOT).steps().concat()
        };
        passes.iter().map(take).collect()
    }

    #[test]
    fn a_new_order_is_planned_for_once_it_has_been_repeated() {
        let plans = learnt(&[&[1, 2, 3], &[3, 1, 2], &[2, 3, 1], &[2, 3, 1]]);
        assert_eq!(plans, [[1, 2, 3], [1, 2, 3], [1, 2, 3], [2, 3, 1]]);
    }

    #[test]
    fn a_lookup_is_planned_for_only_if_all_of_its_table_is_needed_anyway() {
        let pass = |last| vec![(vec![0, 1, 2], Reading::Sparse), (last, Reading::Whole)];
        assert_eq!(worthwhile(pass(vec![2, 3])), [[2, 3]]);
        assert_eq!(worthwhile(pass(vec![0, 1, 2])), [[0, 1, 2], [0, 1, 2]]);
    }

    #[test]
    fn a_plan_that_is_mostly_wrong_is_dropped_at_once() {
        let plans = learnt(&[&[1, 2, 3, 4, 5], &[1, 6, 5], &[1, 2, 5]]);
        assert_eq!(plans[1..], [[1, 5], [1, 5]]);
    }
}
