//! This PE's teams and contexts, and the arithmetic of ranks.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::ThreadId;

use parking_lot::Mutex;
use uvm::{Result, fail};

use crate::handle::SERIAL_BITS;
use crate::round::Seat;
use crate::{Config, Context, Team};

pub(crate) const WORLD_SLOT: usize = 0;
pub(crate) const SHARED_SLOT: usize = 1;
/// For the team of a call that names its members, for as long as that call takes.
pub(crate) const ACTIVE_SLOT: usize = 2;
const PREDEFINED: usize = 3;
pub(crate) const MAX_TEAMS: usize = 128;
pub(crate) const SLOTS: usize = PREDEFINED + MAX_TEAMS;

/// The ranks `start + i * stride`, for each `i` below `size`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ranks {
    start: usize,
    /// Never 0.
    stride: isize,
    pub(crate) size: usize,
}

impl Ranks {
    #[inline]
    pub(crate) fn all(size: usize) -> Self {
        Self { start: 0, stride: 1, size }
    }

    /// Fails unless they are distinct ranks of a team of `parent` PEs.
    pub(crate) fn new(start: usize, stride: isize, size: usize, parent: usize) -> Result<Self> {
        if size == 0 {
            fail!(InvalidValue, "a team cannot have size 0");
        }
        if stride == 0 && size > 1 {
            fail!(InvalidValue, "stride 0 is allowed only with size 1");
        }
        let last = (start as i128).saturating_add((size - 1) as i128 * stride as i128);
        if let Some(rank) = [start as i128, last].iter().find(|r| !(0..parent as i128).contains(r))
        {
            fail!(InvalidValue, "rank {rank} is outside the parent, whose size is {parent}");
        }
        Ok(Self { start, stride: if size == 1 { 1 } else { stride }, size })
    }

    /// The rising `ranks` as a triplet, if they are one.
    pub(crate) fn evenly_strided(ranks: &[usize]) -> Option<Self> {
        let stride = ranks.get(1).map_or(1, |second| second - ranks[0]);
        let even = ranks.windows(2).all(|pair| pair[1] - pair[0] == stride);
        even.then(|| Self { start: ranks[0], stride: stride as isize, size: ranks.len() })
    }

    #[inline]
    pub(crate) fn get(self, index: usize) -> Option<usize> {
        (index < self.size).then(|| self.start.wrapping_add_signed(index as isize * self.stride))
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = usize> {
        (0..).map_while(move |index| self.get(index))
    }

    pub(crate) fn position(self, rank: usize) -> Option<usize> {
        let index = usize::try_from((rank as isize - self.start as isize) / self.stride).ok()?;
        (self.get(index) == Some(rank)).then_some(index)
    }

    /// Those of them at the positions `part`.
    pub(crate) fn select(self, part: Self) -> Self {
        let start = self.get(part.start).expect("the part was checked against this size");
        Self { start, stride: self.stride * part.stride, size: part.size }
    }
}

/// A team that this PE is a member of.
#[derive(Debug)]
pub(crate) struct Group {
    /// The members' world ranks.
    pub(crate) ranks: Ranks,
    pub(crate) seats: Vec<Seat>,
    pub(crate) rank: usize,
    pub(crate) config: Config,
    /// Held during a collective call. False once the team is destroyed.
    pub(crate) turn: Mutex<bool>,
}

impl Group {
    /// The team of `ranks`, among them `pe`, whose members keep it in `slots`.
    pub(crate) fn new(
        ranks: Ranks,
        pe: usize,
        slots: impl Iterator<Item = usize>,
        config: Config,
    ) -> Self {
        let seats = ranks.iter().zip(slots).map(|(pe, slot)| Seat { pe, slot }).collect();
        let rank = ranks.position(pe).expect("this PE is a member");
        Self { ranks, seats, rank, config, turn: Mutex::new(true) }
    }

    pub(crate) fn predefined(ranks: Ranks, pe: usize, slot: usize) -> Self {
        Self::new(ranks, pe, std::iter::repeat(slot), Config::new())
    }

    pub(crate) fn slot(&self) -> usize {
        self.seats[self.rank].slot
    }

    pub(crate) fn is_predefined(&self) -> bool {
        self.slot() < PREDEFINED
    }
}

/// What a context stands for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Channel {
    pub(crate) team: Team,
    pub(crate) ranks: Ranks,
    /// The thread that a private context belongs to.
    pub(crate) owner: Option<ThreadId>,
}

#[derive(Debug)]
enum Entry {
    Free,
    /// Promised to a split that is under way.
    Reserved,
    Live(Team, Arc<Group>),
}

#[derive(Debug)]
pub(crate) struct Table {
    slots: [Entry; SLOTS],
    /// How many teams each slot has had, which tells a handle from those before it.
    serials: [u64; SLOTS],
    pub(crate) contexts: HashMap<Context, Channel>,
    last_context: Context,
}

impl Table {
    pub(crate) fn new(world: Group, shared: Option<Group>) -> Self {
        let default = Channel { team: Team::WORLD, ranks: world.ranks, owner: None };
        let mut table = Self {
            slots: [const { Entry::Free }; SLOTS],
            serials: [0; SLOTS],
            contexts: [(Context::DEFAULT, default)].into(),
            last_context: Context::DEFAULT,
        };
        table.slots[WORLD_SLOT] = Entry::Live(Team::WORLD, Arc::new(world));
        shared.into_iter().for_each(|shared| _ = table.insert(shared));
        table
    }

    pub(crate) fn shared(&self) -> Team {
        match self.slots[SHARED_SLOT] {
            Entry::Live(team, _) => team,
            _ => Team::INVALID,
        }
    }

    pub(crate) fn group(&self, team: Team) -> Result<&Arc<Group>> {
        match self.slots.get(team.slot()) {
            Some(Entry::Live(live, group)) if *live == team => Ok(group),
            _ => Err(team.unknown()),
        }
    }

    pub(crate) fn groups(&self) -> impl Iterator<Item = Arc<Group>> {
        self.slots.iter().filter_map(|entry| match entry {
            Entry::Live(_, group) => Some(Arc::clone(group)),
            _ => None,
        })
    }

    /// Sets `count` slots aside, or none.
    pub(crate) fn reserve(&mut self, count: usize) -> Result<Vec<usize>> {
        let is_free = |&slot: &usize| matches!(self.slots[slot], Entry::Free);
        let mut slots: Vec<usize> = (PREDEFINED..SLOTS).filter(is_free).collect();
        // A slot whose handles would repeat waits until the others' would too.
        slots.sort_by_key(|&slot| self.serials[slot] >> SERIAL_BITS);
        slots.truncate(count);
        if slots.len() < count {
            fail!(OutOfResources, "out of teams: a PE can be in {MAX_TEAMS} at once");
        }
        slots.iter().for_each(|&slot| self.slots[slot] = Entry::Reserved);
        Ok(slots)
    }

    /// Frees `slot`, and destroys the contexts of the team that was there.
    pub(crate) fn release(&mut self, slot: usize) {
        if let Entry::Live(team, _) = std::mem::replace(&mut self.slots[slot], Entry::Free) {
            self.contexts.retain(|_, channel| channel.team != team);
        }
    }

    pub(crate) fn insert(&mut self, group: Group) -> Team {
        let slot = group.slot();
        let team = Team::describing(&group, self.serials[slot]);
        self.serials[slot] += 1;
        self.slots[slot] = Entry::Live(team, Arc::new(group));
        team
    }

    pub(crate) fn add_context(&mut self, channel: Channel) -> Context {
        self.last_context = Context::from_bits(self.last_context.to_bits() + 1);
        self.contexts.insert(self.last_context, channel);
        self.last_context
    }
}
