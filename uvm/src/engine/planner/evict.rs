//! Making room in a full device. The policy ranks the chunks, and this module decides which can go.
//!
//! Capacity comes back in whole extents, so a victim takes the rest of its extent with it.

use std::collections::VecDeque;

use rangemap::RangeSet;
use rustc_hash::FxHashSet;

use super::{Action, Cause, Job, Task};
use crate::engine::tables::{DeviceTables, Goal, Tables};
use crate::{Chunk, Location, Span};

/// The policy is first asked for this many chunks more than are needed.
const SPARE: usize = 4;
/// How far down the policy's ranking to look for something better than an unused prefetch.
const UNUSED_SEARCH: usize = 1024;
/// If loans leave one part in this many of a device, or less, the policy has too little to decide.
/// Its ranking would have to be searched to the end, which takes as long as a wave's copy.
const SLIVER: usize = 8;

/// How willingly an extent is evicted, the most willingly first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Ordinary,
    /// One prefetch would undo another that has not been used yet.
    Unused,
    Preferred,
    /// It cannot go now, but perhaps it can when another job has let go of it.
    Contended,
    Never,
}

/// What a search of the policy's ranking found.
struct Choice {
    victims: Vec<Span>,
    /// Whether more may be had later.
    contended: bool,
    runners_up: RunnersUp,
}

/// Extents that a long search found to be as good as its victims. They spare later waves another.
#[derive(Debug, Default)]
pub(super) struct RunnersUp(VecDeque<(Location, Standing, Span)>);

impl Job {
    /// Adds about a wave of evictions, towards room for the `homeless` chunks of a leg. It may have
    /// to ask the policy first. If no room can be made, it abandons the leg.
    pub(super) fn make_room(
        &mut self,
        tables: &mut Tables,
        leg: usize,
        homeless: &[Chunk],
    ) -> Option<Action> {
        let device = self.legs[leg].destination()?;
        let on_device = |task: &&Task| tables.chunks.get(task.chunk).frame(device).is_some();
        let leaving = || self.tasks.iter().chain(self.flying.iter().flatten()).filter(on_device);
        // Chunks that the job sends elsewhere may be about to leave room by themselves.
        let clearing = self.legs[..leg]
            .iter()
            .any(|leg| leg.destination() == Some(Location::Host) && !leg.is_done());
        if clearing || leaving().any(|task| matches!(task.goal, Goal::At { location, sole: true, .. } if location != device)) {
            return None;
        }
        let evictions = leaving().filter(|task| task.goal == Goal::Evicted(device));
        let coming = extent_total(tables, evictions.map(|task| task.chunk), device);
        let needed = extent_total(tables, homeless.iter().copied(), device);
        let shortage = needed
            .saturating_sub(tables.device(device)?.ledger.room() + coming)
            .min(self.pace.wave);
        if shortage == 0 {
            // Either evictions are in flight, or the room appeared while the leg was boarded.
            self.replan |= coming == 0;
            return None;
        }

        let Some(Choice { victims, contended, runners_up }) = self.find(tables, device, shortage)
        else {
            self.ranking.0 = (self.ranking.0 * 4).max(shortage + SPARE);
            let lent = tables.reservations.kept_resident(device);
            return Some(Action::Rank {
                device,
                lent,
                incoming: homeless[0],
                count: self.ranking.0,
            });
        };
        self.runners_up = runners_up;
        match self.cause {
            _ if !victims.is_empty() || coming > 0 => {}
            Cause::Prefetch | Cause::Loan if contended => {}

            _ => self.legs[leg].abandon(),
        }
        for chunk in victims.into_iter().flat_map(Span::iter) {
            if tables.chunks.get(chunk).frame(device).is_some() {
                self.evict(tables, chunk, device);
            }
        }
        None
    }

    /// Extents that add up to `shortage` chunks if possible, or none if the policy must be asked.
    fn find(&mut self, tables: &Tables, device: Location, shortage: usize) -> Option<Choice> {
        if let Some(ranking) = self.ranking.1.take() {
            return self.choose(tables, device, ranking, self.ranking.0, shortage);
        }
        let ledger = &tables.device(device)?.ledger;
        let lent = tables.reservations.footprint(device, &RangeSet::new());
        if SLIVER * ledger.capacity().saturating_sub(lent) <= ledger.capacity() {
            return self.choose(tables, device, Vec::new(), 0, shortage);
        }
        let (mut runners_up, mut victims, mut freed) =
            (std::mem::take(&mut self.runners_up), Vec::new(), 0);
        while freed < shortage {
            let (of, standing, extent) = runners_up.0.pop_front()?;
            // Its allocation may have been freed, and its addresses cut into other extents.
            let resident = ledger.residents().range(extent.range()).next().filter(|_| of == device);
            let is_same = resident.is_some_and(|&chunk| tables.extent(chunk, device) == extent);
            if is_same && self.standing(tables, extent, device) <= standing {
                freed += extent.len();
                victims.push(extent);
            }
        }
        Some(Choice { victims, contended: false, runners_up })
    }

    /// The same, from the `ranking` of a policy that was `asked` for that many chunks.
    fn choose(
        &self,
        tables: &Tables,
        device: Location,
        ranking: Vec<Chunk>,
        asked: usize,
        shortage: usize,
    ) -> Option<Choice> {
        let residents = tables.device(device)?.ledger.residents();
        let ranking: Vec<_> =
            ranking.into_iter().filter(|chunk| residents.contains(chunk)).collect();
        // Whatever the policy says or omits, every resident is considered in the end.
        let last_resort = asked >= residents.len() || ranking.is_empty();
        let acceptable = match asked {
            _ if last_resort => Standing::Preferred,
            UNUSED_SEARCH.. => Standing::Unused,
            _ => Standing::Ordinary,
        };
        let (mut seen, mut ranked) = (FxHashSet::default(), Vec::<(Standing, Span)>::new());
        for chunk in
            ranking.into_iter().chain(residents.iter().copied().take_while(|_| last_resort))
        {
            if ranked.last().is_none_or(|(_, last)| !last.contains(chunk)) {
                let extent =
                    Some(tables.extent(chunk, device)).filter(|&extent| seen.insert(extent));
                ranked.extend(extent.map(|extent| (self.standing(tables, extent, device), extent)));
            }
        }
        ranked.sort_by_key(|&(standing, _)| standing);

        let (mut victims, mut freed, mut worst) = (Vec::new(), 0, Standing::Ordinary);
        let mut runners_up = RunnersUp::default();
        for &(standing, extent) in &ranked {
            if freed < shortage && standing <= acceptable {
                (freed, worst) = (freed + extent.len(), standing);
                victims.push(extent);
            } else if standing <= worst && asked > shortage + SPARE {
                runners_up.0.push_back((device, standing, extent));
            }
        }
        let contended = ranked.iter().any(|&(standing, _)| standing == Standing::Contended);
        (freed >= shortage || last_resort).then_some(Choice { victims, contended, runners_up })
    }

    /// The standing of the least evictable resident of `extent`.
    fn standing(&self, tables: &Tables, extent: Span, device: Location) -> Standing {
        let Some(DeviceTables { ledger, unused, .. }) = tables.device(device) else {
            return Standing::Never;
        };
        let standing = |&chunk: &Chunk| {
            let state = tables.chunks.get(chunk);
            let own = self
                .legs
                .iter()
                .any(|leg| leg.destination() == Some(device) && leg.chunks.contains(&chunk));
            // A chunk that is lent to another device may go: its loan takes it from wherever it is.
            let lent = tables.reservations.keeps_resident(device, chunk.into());
            if own || lent || self.stuck.contains(&chunk) || self.homeless.contains(&chunk) {
                Standing::Never
            } else if state.busy || state.wanted > 0 {
                Standing::Contended
            } else if tables.hints.get(chunk).preferred() == Some(device) {
                Standing::Preferred
            } else if self.cause == Cause::Prefetch && unused.contains(&chunk) {
                Standing::Unused
            } else {
                Standing::Ordinary
            }
        };
        let mut standings = ledger.residents().range(extent.range()).map(standing);
        let worse = |worst: Standing, next| (next != Standing::Never).then_some(worst.max(next));
        standings.try_fold(Standing::Ordinary, worse).unwrap_or(Standing::Never)
    }
}

/// The total size of the extents that `chunks` lie in.
fn extent_total(tables: &Tables, chunks: impl Iterator<Item = Chunk>, device: Location) -> usize {
    let extents: FxHashSet<Span> = chunks.map(|chunk| tables.extent(chunk, device)).collect();
    extents.into_iter().map(Span::len).sum()
}
