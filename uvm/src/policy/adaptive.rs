//! The default eviction policy, which learns what to evict from how soon its victims come back.
//!
//! No one order suits all programs. The oldest chunk is the best victim for a working set that
//! moves, and the worst for a loop. So there are several [rules](Rule), and a [`Contest`] gives the
//! evictions to the one whose victims have lately stayed away longest. Until a victim has come back,
//! the policy is FIFO.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use rangemap::RangeSet;
use rustc_hash::{FxHashMap, FxHashSet};

use super::contest::{Contest, Outlook};
use super::{EvictionPolicy, Fifo, Ranker};
use crate::{Chunk, Span};

/// How many pools' worth of evictions are remembered.
const MEMORY: usize = 8;
/// A victim counts for its rule until it has been away this many times as long as is usual.
const WATCH: f32 = 3.0;
/// How many arrivals the running averages cover.
const RECENT: f32 = 16.0;
/// Evictions can land this many questions after the one that named their chunks.
const QUESTIONS: u64 = 4;
/// One instruction can need this many chunks besides the one that it missed.
const LEAST_SHIELD: usize = 3;

/// An order in which to evict.
#[derive(Clone, Copy, Debug)]
enum Rule {
    /// By arrival, for a working set that moves.
    Oldest,
    /// By arrival, for a loop in any order.
    Newest,
    /// By address, backwards from the miss, for sweeps in either direction.
    Behind,
    /// By how long each chunk has stayed away before, for data of which some is hotter.
    Rarest,
}

const RULES: [Rule; 4] = [Rule::Oldest, Rule::Newest, Rule::Behind, Rule::Rarest];

/// How long one chunk has stayed away, in usual absences. Each time counts half the next.
#[derive(Clone, Copy, Debug, Default)]
struct Habit {
    total: f32,
    times: f32,
}

impl Habit {
    /// A key that is less for a chunk that will stay away longer. One never missed is presumed cold.
    fn rank(self) -> Reverse<u32> {
        Reverse(((self.total + 4.0) / (self.times + 2.0)).to_bits())
    }
}

/// A chunk that has been evicted.
#[derive(Clone, Copy, Debug)]
struct Absence {
    since: u64,
    /// The number of the rule that it still counts for.
    rule: Option<usize>,
    habit: Habit,
}

#[derive(Debug)]
pub(crate) struct Adaptive {
    residents: Fifo,
    habits: FxHashMap<Chunk, Habit>,
    /// The residents by habit, and then by arrival.
    by_habit: BTreeMap<(Reverse<u32>, Option<u64>), Chunk>,
    /// Spans used since the order was last needed, the latest last.
    named: Vec<Span>,

    /// Time, counted in evictions.
    now: u64,
    absences: FxHashMap<Chunk, Absence>,
    /// The evictions that are remembered, of which the last `watched` may count for their rules.
    evictions: VecDeque<(Chunk, u64)>,
    watched: usize,
    /// How long victims have stayed away lately, once one has come back.
    usual: Option<f32>,

    contest: Contest<{ RULES.len() }>,
    /// The rule that named each chunk, and in answer to which question.
    nominees: BTreeMap<Chunk, (usize, u64)>,
    questions: u64,
    /// The share of recent arrivals that came next to a recent one.
    orderliness: f32,
    is_descending: bool,
    capacity: usize,
    /// How many chunks near a miss slower workers may still be using.
    shield: usize,
}

impl Adaptive {
    pub(crate) fn new(capacity: usize, workers: usize) -> Self {
        Self {
            residents: Fifo::default(),
            habits: FxHashMap::default(),
            by_habit: BTreeMap::new(),
            named: Vec::new(),
            now: 0,
            absences: FxHashMap::default(),
            evictions: VecDeque::new(),
            watched: 0,
            usual: None,
            contest: Contest::new(),
            nominees: BTreeMap::new(),
            questions: 0,
            orderliness: 0.0,
            is_descending: false,
            capacity,
            shield: workers.max(LEAST_SHIELD).min(capacity / 8),
        }
    }

    fn outlook(&self) -> Outlook<{ RULES.len() }> {
        // The order of addresses means something only to a program that follows it.
        let odds = RULES.map(|rule| match rule {
            Rule::Behind => 0.5 + 2.5 * self.orderliness,
            _ => 1.0,
        });
        Outlook { odds, usual: self.usual.unwrap_or(self.absences.len() as f32).max(1.0) }
    }

    fn is_recent(&self, chunk: Chunk) -> bool {
        self.residents.age(chunk).is_some_and(|age| age < 4)
    }

    /// Makes `chunk` the newest resident.
    fn enter(&mut self, chunk: Chunk, habit: Habit) {
        self.residents.arrived(chunk);
        self.habits.insert(chunk, habit);
        self.by_habit.insert((habit.rank(), self.residents.arrival(chunk)), chunk);
    }

    fn take_habit(&mut self, chunk: Chunk) -> Habit {
        let habit = self.habits.remove(&chunk).unwrap_or_default();
        self.by_habit.remove(&(habit.rank(), self.residents.arrival(chunk)));
        habit
    }

    /// Treats the chunks that were used as new arrivals. Put off, so that launches stay cheap.
    fn renew_named(&mut self) {
        for span in std::mem::take(&mut self.named) {
            for chunk in self.residents.within(span.range()).collect::<Vec<_>>() {
                let habit = self.take_habit(chunk);
                self.enter(chunk, habit);
            }
        }
    }

    /// Learns from a chunk that has come back, and returns its new habit.
    fn welcome(&mut self, Absence { since, rule, habit }: Absence) -> Habit {
        rule.inspect(|&rule| self.contest.settle(rule, true));
        let away = (self.now - since + 1) as f32;
        let usual = self.usual.map_or(away, |usual| usual + (away - usual) / RECENT);
        self.usual = Some(usual);
        Habit { total: habit.total / 2.0 + away / usual, times: habit.times / 2.0 + 1.0 }
    }

    /// Stops watching, and later forgets, the victims that have stayed away long.
    fn age_absences(&mut self) {
        let memory = self.capacity.saturating_mul(MEMORY);
        let watch = memory.min((WATCH * (self.outlook().usual + 4.0)) as usize);
        while self.watched > watch {
            let (chunk, since) = self.evictions[self.evictions.len() - self.watched];
            let absence = self.absences.get_mut(&chunk).filter(|it| it.since == since);
            absence.and_then(|it| it.rule.take()).inspect(|&rule| self.contest.settle(rule, false));
            self.watched -= 1;
        }
        if self.evictions.len() > memory
            && let Some((chunk, since)) = self.evictions.pop_front()
            && self.absences.get(&chunk).is_some_and(|absence| absence.since == since)
        {
            self.absences.remove(&chunk);
        }
    }

    /// The rule that chose `victim`. On a GPU, the chunk that it named takes its neighbours along.
    fn chooser_of(&self, victim: Chunk) -> usize {
        let (below, above) = (self.nominees.range(..victim), self.nominees.range(victim..));
        let nearest = (below.rev().take(1).chain(above.take(1)))
            .min_by_key(|(chunk, _)| chunk.address().abs_diff(victim.address()));
        nearest.map_or(0, |(_, &(rule, _))| rule)
    }

    /// The residents, in the order of `rule`. Those that a worker may still be using come last.
    fn ranking(&self, rule: Rule, incoming: Chunk) -> Box<dyn Iterator<Item = Chunk> + '_> {
        let (residents, shield) = (&self.residents, self.shield);
        let (below, above) = (residents.within(..incoming), residents.within(incoming..));
        let is_settled = move |&chunk: &Chunk| residents.age(chunk) >= Some(shield as u64);
        let first: Box<dyn Iterator<Item = Chunk>> = match rule {
            Rule::Oldest => Box::new(std::iter::empty()),
            Rule::Newest => Box::new(residents.oldest_first().rev()),
            Rule::Behind if self.is_descending => Box::new(above.chain(below).skip(shield)),
            Rule::Behind => Box::new(below.rev().chain(above.rev()).skip(shield)),
            Rule::Rarest => Box::new(self.by_habit.values().copied()),
        };
        Box::new(first.filter(is_settled).chain(residents.oldest_first()))
    }
}

impl EvictionPolicy for Adaptive {
    fn arrived(&mut self, chunk: Chunk) {
        let follows = self.is_recent(chunk.before(1)) || self.is_recent(chunk.after(1));
        self.orderliness += (f32::from(follows) - self.orderliness) / RECENT;
        let habit = self.absences.remove(&chunk).map(|absence| self.welcome(absence));
        self.enter(chunk, habit.unwrap_or_default());
    }

    fn left(&mut self, chunk: Chunk, evicted: bool) {
        let habit = self.take_habit(chunk);
        self.residents.left(chunk, evicted);
        if evicted {
            let rule = self.chooser_of(chunk);
            self.contest.evicted(rule, self.outlook());
            (self.now, self.watched) = (self.now + 1, self.watched + 1);
            self.absences.insert(chunk, Absence { since: self.now, rule: Some(rule), habit });
            self.evictions.push_back((chunk, self.now));
            self.age_absences();
        }
    }

    fn used(&mut self, chunks: Span) {
        self.named.retain(|earlier| *earlier != chunks);
        self.named.push(chunks);
        if self.named.len() > 64 {
            self.renew_named();
        }
    }

    fn victims(&mut self, incoming: Chunk, count: usize) -> Vec<Chunk> {
        self.victims_besides(&RangeSet::new(), incoming, count)
    }
}

impl Ranker for Adaptive {
    fn victims_besides(
        &mut self,
        lent: &RangeSet<Chunk>,
        incoming: Chunk,
        count: usize,
    ) -> Vec<Chunk> {
        self.renew_named();
        let is_free = |chunk: &Chunk| !lent.contains(chunk);
        if self.usual.is_none() {
            return self.residents.oldest_first().filter(is_free).take(count).collect();
        }
        let [from_below, from_above] =
            [incoming.before(1), incoming.after(1)].map(|chunk| self.is_recent(chunk));
        self.is_descending = !from_below && (from_above || self.is_descending);

        let (mut rankings, mut seen) =
            (RULES.map(|it| self.ranking(it, incoming).filter(is_free)), FxHashSet::default());
        let choose = |rule: usize| Some((rankings[rule].find(|&chunk| seen.insert(chunk))?, rule));
        let chosen: Vec<_> =
            self.contest.turns(self.outlook()).map_while(choose).take(count).collect();
        drop(rankings);

        let question = self.questions + 1;
        self.nominees.retain(|_, &mut (_, asked)| asked + QUESTIONS > question);
        self.nominees.extend(chosen.iter().map(|&(chunk, rule)| (chunk, (rule, question))));
        self.questions = question;
        chosen.into_iter().map(|(chunk, _)| chunk).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const POOL: usize = 256;

    /// The misses that `touches` cause after `warm_up`.
    fn misses(mut policy: impl EvictionPolicy, warm_up: &[usize], touches: &[usize]) -> f64 {
        let mut pool = HashSet::new();
        let mut touch = |&index: &usize| {
            let chunk = Chunk::containing(0).after(1000 + index);
            if pool.contains(&chunk) {
                return false;
            }
            if pool.len() == POOL {
                let victim = policy.victims(chunk, 1)[0];
                assert!(pool.remove(&victim));
                policy.left(victim, true);
            }
            policy.arrived(chunk);
            pool.insert(chunk)
        };
        warm_up.iter().for_each(|index| _ = touch(index));
        touches.iter().filter(|index| touch(index)).count() as f64
    }

    #[test]
    fn loops_come_near_the_optimum_in_any_order() {
        let size = POOL * 5 / 4;
        let mut shuffled: Vec<usize> = (0..size).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
        let paired = (0..size / 2).flat_map(|i| [i, i + 5000]).collect();
        for pass in [(0..size).collect(), (0..size).rev().collect(), paired, shuffled] {
            let (passes, least) = (pass.repeat(10), (10 * (size - POOL)) as f64);
            assert_eq!(misses(Fifo::default(), &pass, &passes), passes.len() as f64);
            let ratio = misses(Adaptive::new(POOL, 2), &pass, &passes) / least;
            assert!(ratio < 1.25, "{ratio} for {:?}", &pass[..4]);
        }
    }

    /// A slow worker asks for a chunk that has only just gone, and read-ahead then evicts many.
    #[test]
    fn a_straggler_does_not_make_a_loop_look_dead() {
        let (mut policy, mut pool) = (Adaptive::new(POOL, 2), HashSet::<Chunk>::new());
        let all = Span::new(Chunk::containing(1 << 40), POOL * 5 / 4);
        let mut brought = 0;
        // Returns the last chunk that it evicted.
        let mut bring = |window: Span| {
            let absent: Vec<_> = window.iter().filter(|chunk| !pool.contains(chunk)).collect();
            let mut last = None;
            while pool.len() + absent.len() > POOL {
                let victim = policy.victims(absent[0], 1)[0];
                pool.remove(&victim);
                policy.left(victim, true);
                last = Some(victim);
            }
            absent.iter().for_each(|&chunk| policy.arrived(chunk));
            brought += absent.len();
            pool.extend(absent);
            last
        };
        for start in (0..40).flat_map(|_| all.iter().step_by(32)) {
            if let Some(evicted) = bring(Span::new(start, 32)) {
                bring(evicted.into());
            }
        }
        let ratio = (brought - POOL) as f64 / (40 * POOL / 4) as f64;
        assert!(ratio < 1.5, "{ratio}");
    }

    #[test]
    fn a_loop_of_several_pools_keeps_one_pool_resident() {
        let pass: Vec<usize> = (0..3 * POOL).collect();
        let ratio = misses(Adaptive::new(POOL, 2), &pass, &pass.repeat(10)) / (20 * POOL) as f64;
        assert!(ratio < 1.1, "{ratio}");
    }

    #[test]
    fn a_moving_hot_set_costs_no_more_than_under_fifo() {
        for seed in 0..8 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut touches = Vec::new();
            for _ in 0..10 {
                let hot = random.usize(..POOL * 3 / 2);
                touches.extend((0..4000).map(|_| match random.u8(..10) {
                    0 => random.usize(..2 * POOL),
                    _ => hot + random.usize(..POOL / 2),
                }));
            }
            let ours = misses(Adaptive::new(POOL, 2), &[], &touches);
            let ratio = ours / misses(Fifo::default(), &[], &touches);
            assert!(ratio < 1.05, "{ratio} with seed {seed}");
        }
    }

    #[test]
    fn a_loop_that_shrinks_becomes_resident() {
        let large: Vec<usize> = (0..POOL * 3 / 2).rev().collect();
        for start in [0, POOL / 2, POOL] {
            let small: Vec<usize> = (start..start + POOL / 2).rev().collect();
            let missed = misses(Adaptive::new(POOL, 2), &large.repeat(5), &small.repeat(100));
            // Of 12,800 touches.
            assert!(missed < (2 * POOL) as f64, "{missed} from {start}");
        }
    }
}
