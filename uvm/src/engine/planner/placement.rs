//! Choosing which extents of a loan are resident on its device, and which are reached in place.
//!
//! Every choice is correct, so this decides only speed. A loan that the program keeps, and that
//! fits, is wholly resident, because the driver's own copies need that. Otherwise advice comes first,
//! and what is left is resident if there is room for it all. If there is not, a loan never evicts its
//! own chunks, and evicts others' only if they have gone unused for longer than its own. So loops
//! settle on one resident part, instead of moving everything every time.

use rangemap::{RangeMap, RangeSet};

use crate::engine::tables::reservations::{Kind, Request, Terms};
use crate::engine::tables::{DeviceTables, Tables};
use crate::trace::Caller;
use crate::trace::record::Reason;
use crate::{Access, Chunk, Location, Span, ThreadId};

/// A loan that is being asked for.
#[derive(Clone, Debug)]
pub(crate) struct Application {
    pub(crate) device: Location,
    pub(crate) ranges: Vec<(Span, Access)>,
    pub(crate) thread: ThreadId,
    /// Where it is made, if `thread` is to keep it. Otherwise it ends by itself.
    pub(crate) kept: Option<Caller>,
    /// True if it waits for other loans to end, so as to be wholly resident, provided that it fits.
    pub(crate) insists: bool,
    pub(crate) leaning: Leaning,
}

/// Which way a loan decides for an extent that is not on its device yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Leaning {
    /// As advice and past use suggest.
    Advised,
    /// As little as possible is in place.
    Resident,
    /// Nothing is brought over.
    InPlace,
}

/// An extent that is resident if there is room. The most deserving sorts first.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    unpreferred: bool,
    absent: bool,
    /// Writes and atomics are far slower in place than reads are.
    read_only: bool,
    /// The size of the range that names it. Small ranges tend to be the ones that a kernel reuses.
    range: usize,
    start: Chunk,
    size: usize,
}

/// The request for `application`, as things stand.
pub(crate) fn draft(tables: &Tables, application: &Application) -> Request {
    let (device, thread) = (application.device, application.thread);
    let ledger = &tables.device(device).expect("loans are to devices").ledger;
    let (mut chunks, mut written, mut extents) =
        <(RangeSet<_>, RangeSet<_>, RangeSet<_>)>::default();
    for &(span, access) in application.ranges.iter().filter(|(span, _)| !span.is_empty()) {
        chunks.insert(span.range());
        written.extend((access == Access::Write).then(|| span.range()));
        extents.insert(
            tables.extent(span.start(), device).start()
                ..tables.extent(span.end().before(1), device).end(),
        );
    }
    let size: usize = extents.iter().map(|extent| Span::from(extent.clone()).len()).sum();
    let capacity =
        Some(ledger.capacity()).filter(|&capacity| application.insists && size <= capacity);
    let (kept, in_place) = (application.kept.clone(), RangeMap::new());
    let mut terms = Terms {
        device,
        written,
        resident: extents,
        in_place,
        capacity,
        kept,
        preparing: !tables.is_mappable(device),
    };

    let spans = || chunks.iter().cloned().map(Span::from);
    let is_resident = || {
        let beside_others =
            tables.reservations.footprint(device, &terms.resident) <= ledger.capacity();
        beside_others
            && !tables.is_mappable(device)
            && spans().all(|span| tables.chunks.unready(span, Access::Read).is_empty())
            && terms.resident.iter().all(|extents| !ledger.is_in_place(extents.clone().into()))
    };
    if spans().any(|span| tables.reservations.holds_any(span))
        || !(capacity.is_some() || is_resident())
    {
        place(tables, application, &chunks, &mut terms);
    }
    Request { thread, chunks, kind: Kind::Loan(terms) }
}

/// Takes out of `terms.resident` the extents that are not to be resident.
fn place(tables: &Tables, application: &Application, chunks: &RangeSet<Chunk>, terms: &mut Terms) {
    let (device, named) = (terms.device, terms.resident.clone());
    let Some(DeviceTables { ledger, .. }) = tables.device(device) else { return };
    let (mut candidates, mut seen, mut left_out) = (Vec::new(), RangeSet::new(), Vec::new());
    let mut ranges: Vec<Span> = application.ranges.iter().map(|&(span, _)| span).collect();
    ranges.sort_by_key(|span| span.len());
    for range in ranges {
        let extent_at = |chunk| range.contains(chunk).then(|| tables.extent(chunk, device));
        for extent in
            std::iter::successors(extent_at(range.start()), |extent| extent_at(extent.end()))
        {
            if seen.contains(&extent.start()) {
                continue;
            }
            seen.insert(extent.range());
            let parts = || {
                chunks
                    .overlapping(extent.range())
                    .map(|part| extent.intersection(part.clone().into()))
            };
            if parts().any(|part| tables.reservations.holds_any(part)) {
                left_out.push((extent, Reason::Hold));
            } else if terms.capacity.is_some() || tables.reservations.keeps_resident(device, extent)
            {
            } else if tables.reservations.reaches_in_place(device, extent) {
                left_out.push((extent, Reason::Capacity));
            } else if let Some(reason) =
                parts().find_map(|part| reason_to_stay(tables, part, application))
            {
                left_out.push((extent, reason));
            } else {
                candidates.push(Candidate {
                    unpreferred: !tables
                        .hints
                        .any(extent, |hints| hints.preferred() == Some(device)),
                    absent: !ledger.is_occupied(extent),
                    read_only: !terms.written.overlaps(&extent.range()),
                    range: range.len(),
                    start: extent.start(),
                    size: extent.len(),
                });
            }
        }
    }
    let crowded_out = ration(tables, application, candidates, &named).into_iter();
    for (extent, reason) in
        left_out.into_iter().chain(crowded_out.map(|extent| (extent, Reason::Capacity)))
    {
        terms.resident.remove(extent.range());
        // A thread device faults on what it was not given.
        terms.in_place.extend((!tables.is_mappable(device)).then(|| (extent.range(), reason)));
    }
}

/// Why some chunk of `span` should stay on the host while the device uses it, if one should.
fn reason_to_stay(
    tables: &Tables,
    span: Span,
    &Application { device, leaning, .. }: &Application,
) -> Option<Reason> {
    let is_absent = |chunk| tables.chunks.get(chunk).frame(device).is_none();
    match leaning {
        Leaning::Resident => return None,
        Leaning::InPlace => return span.iter().any(is_absent).then_some(Reason::Advice),
        Leaning::Advised => {}
    }
    let is_advised =
        |chunk| is_absent(chunk) && tables.advised_place(chunk, device) == Some(Location::Host);
    if tables.hints.any(span, |hints| hints.leaves_in_place(device, Location::Host))
        && span.iter().any(is_advised)
    {
        return Some(Reason::Advice);
    }
    tables.device(device)?.turns.as_ref()?.guarded(span).any(is_absent).then_some(Reason::Guard)
}

/// The candidates that there is no room for. `named` is all the extents of their loan.
fn ration(
    tables: &Tables,
    &Application { device, leaning, .. }: &Application,
    mut candidates: Vec<Candidate>,
    named: &RangeSet<Chunk>,
) -> Vec<Span> {
    let Some(DeviceTables { ledger, last_used, .. }) = tables.device(device) else {
        return Vec::new();
    };
    let mut budget =
        ledger.ceiling().saturating_sub(tables.reservations.footprint(device, &RangeSet::new()));
    if candidates.iter().map(|candidate| candidate.size).sum::<usize>() <= budget {
        return Vec::new();
    }
    // The extents that could be evicted, the one that was used last first.
    let mut others: Vec<_> = named
        .gaps(&Span::EVERYTHING.range())
        .flat_map(|gap| ledger.residents().range(gap))
        .map(|&chunk| tables.extent(chunk, device))
        .collect();
    others.dedup();
    others.retain(|&extent| {
        !tables.reservations.keeps_resident(device, extent)
            && !tables.hints.any(extent, |hints| hints.preferred() == Some(device))
    });
    let used = |extent: Span| last_used.overlapping(extent.range()).map(|(_, &time)| time).max();
    others.sort_by_cached_key(|&extent| std::cmp::Reverse(used(extent)));

    candidates.sort_unstable();
    let mut room = ledger.room();
    let mut admit = |&Candidate { unpreferred, absent, start, size, .. }: &Candidate| {
        // An extent that was never used before gets the benefit of the doubt.
        let last = used(Span::new(start, size)).unwrap_or(u64::MAX);
        while absent
            && room < size
            && let Some(victim) = others.pop_if(|victim| used(*victim) < Some(last))
        {
            room += victim.len();
        }
        let may_evict = !unpreferred || leaning == Leaning::Resident;
        let admitted = size <= budget && (!absent || may_evict || size <= room);
        budget -= if admitted { size } else { 0 };
        room = room.saturating_sub(if admitted && absent { size } else { 0 });
        admitted
    };
    candidates
        .iter()
        .filter(|candidate| !admit(candidate))
        .map(|candidate| Span::new(candidate.start, candidate.size))
        .collect()
}
