//! What is asked of the queue, and which loans stand in the way of what.

use std::collections::BTreeMap;
use std::fmt;

use rangemap::{RangeMap, RangeSet};

use super::coverage::Coverage;
use crate::pages::Fault;
use crate::trace::Caller;
use crate::trace::record::Reason;
use crate::{Chunk, Location, Span, ThreadId};

#[derive(Clone, Debug)]
pub(crate) struct Request {
    /// The thread that can do nothing else until the request is granted.
    pub(crate) thread: ThreadId,
    pub(crate) chunks: RangeSet<Chunk>,
    pub(crate) kind: Kind,
}

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Hold,
    /// A discard has its chunks to itself while it erases them.
    Discard,
    /// A fault on a chunk that is lent to this GPU. It waits in the queue, but reserves nothing.
    Touch(Fault, Location),
    Loan(Terms),
}

#[derive(Clone, Debug)]
pub(crate) struct Terms {
    pub(crate) device: Location,
    /// The chunks that the device's work may write.
    pub(crate) written: RangeSet<Chunk>,
    /// The extents in which its chunks are resident on the device.
    pub(crate) resident: RangeSet<Chunk>,
    /// The extents in which a GPU reaches its chunks in place, and why.
    pub(crate) in_place: RangeMap<Chunk, Reason>,
    /// The device's capacity, if the loan must fit in it beside the other loans.
    pub(crate) capacity: Option<usize>,
    /// Where the loan was made, while its thread *keeps* it: until then it cannot end by itself.
    pub(crate) kept: Option<Caller>,
    /// True while the backing of its extents is being changed. No other request is granted any of them.
    pub(crate) preparing: bool,
}

impl Terms {
    fn in_place(&self) -> impl Iterator<Item = Span> {
        self.in_place.iter().map(|(extents, _)| extents.clone().into())
    }

    fn resident(&self) -> impl Iterator<Item = Span> {
        self.resident.iter().cloned().map(Span::from)
    }
}

/// Why a request cannot be granted, from the wait that is easiest to give up to the hardest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Obstacle {
    /// A loan cannot be wholly resident beside the others.
    Room,
    /// A call needs chunks that are lent.
    Conflict,
    /// A thread has touched a chunk that is lent.
    Touch,
}

impl Request {
    pub(crate) fn new(thread: ThreadId, span: Span, kind: Kind) -> Self {
        Self {
            thread,
            chunks: (!span.is_empty()).then(|| span.range()).into_iter().collect(),
            kind,
        }
    }

    pub(crate) fn spans(&self) -> impl Iterator<Item = Span> {
        self.chunks.iter().cloned().map(Span::from)
    }

    pub(crate) fn terms(&self) -> Option<&Terms> {
        if let Kind::Loan(terms) = &self.kind { Some(terms) } else { None }
    }

    pub(crate) fn amend(&mut self, change: impl FnOnce(&mut Terms)) {
        if let Kind::Loan(terms) = &mut self.kind {
            change(terms);
        }
    }

    /// The chunks that it affects: its own and, for a loan, the rest of their extents.
    pub(super) fn reach(&self) -> impl Iterator<Item = Span> {
        let extents =
            self.terms().into_iter().flat_map(|terms| terms.resident().chain(terms.in_place()));
        self.spans().chain(extents)
    }

    /// The obstacle that a loan of the same chunks to `device` would be.
    fn conflict(&self, device: Location) -> Option<Obstacle> {
        match &self.kind {
            Kind::Hold | Kind::Discard => Some(Obstacle::Conflict),
            Kind::Touch(_, gpu) => (*gpu == device).then_some(Obstacle::Touch),
            Kind::Loan(terms) => (terms.device != device).then_some(Obstacle::Conflict),
        }
    }

    /// Whether `loan` has any part in `obstacle`, which this request has met.
    pub(super) fn is_hindered_by(&self, loan: &Self, obstacle: Option<Obstacle>) -> bool {
        let Some(Terms { device, resident, .. }) = loan.terms() else { return false };
        match self.conflict(*device) {
            Some(_) => self.chunks.iter().any(|range| loan.chunks.overlaps(range)),
            None if obstacle == Some(Obstacle::Room) => true,
            None => self
                .terms()
                .is_some_and(|own| own.in_place().any(|span| resident.overlaps(&span.range()))),
        }
    }

    /// What keeps the request from being granted while all of `loans` last.
    pub(super) fn obstacle(&self, loans: &[&Loans]) -> Option<Obstacle> {
        let portions = || loans.iter().flat_map(|loans| &loans.0);
        let overlapping = portions().filter(|(_, portion)| portion.chunks.overlaps(self.spans()));
        overlapping.filter_map(|(&device, _)| self.conflict(device)).next().or_else(|| {
            let terms = self.terms()?;
            let beside =
                || portions().filter(|(to, _)| **to == terms.device).map(|(_, portion)| portion);
            // An extent is either resident or in place, for all its loans alike.
            if beside().any(|portion| portion.resident.overlaps(terms.in_place())) {
                return Some(Obstacle::Conflict);
            }
            let (capacity, mut extents) = (terms.capacity?, terms.resident.clone());
            // The first may be of any size, and is not copied.
            let first = &beside().next()?.resident;
            extents.extend(
                beside().skip(1).flat_map(|portion| portion.resident.spans()).map(Span::range),
            );
            let crowded = first.size() + first.missing(&extents) > capacity;
            (crowded || beside().any(|portion| portion.in_place.overlaps(terms.resident())))
                .then_some(Obstacle::Room)
        })
    }
}

/// The sum of some loans, indexed by device and address.
#[derive(Debug, Default)]
pub(super) struct Loans(BTreeMap<Location, Portion>);

/// What is lent to one device.
#[derive(Debug, Default)]
pub(super) struct Portion {
    pub(super) chunks: Coverage,
    pub(super) written: Coverage,
    pub(super) resident: Coverage,
    pub(super) in_place: Coverage,
}

impl Loans {
    /// Adds `loan` if `change` is 1, and takes it away if that is -1.
    pub(super) fn adjust(&mut self, loan: &Request, change: isize) {
        let Some(terms) = loan.terms() else { return };
        let portion = self.0.entry(terms.device).or_default();
        portion.chunks.adjust(loan.spans(), change);
        portion.written.adjust(terms.written.iter().cloned().map(Span::from), change);
        portion.resident.adjust(terms.resident(), change);
        portion.in_place.adjust(terms.in_place(), change);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.values().all(|portion| portion.chunks.size() == 0)
    }

    pub(super) fn to(&self, device: Location) -> Option<&Portion> {
        self.0.get(&device)
    }

    /// The device that `chunk` is lent to, and what else is.
    pub(super) fn borrower(&self, chunk: Chunk) -> Option<(Location, &Portion)> {
        let found = self.0.iter().find(|(_, portion)| portion.chunks.count(chunk) > 0);
        found.map(|(&device, portion)| (device, portion))
    }
}

/// A request that waits for a loan which a thread keeps.
///
/// Displaying it may read debug information, so that is done outside the lock.
#[derive(Debug)]
pub(crate) struct Stall {
    pub(crate) waiter: Request,
    /// The device that the loan is to.
    pub(crate) device: Location,
    pub(super) keeper: ThreadId,
    pub(super) site: Caller,
}

impl Stall {
    pub(crate) fn list(stalls: &[Self]) -> String {
        stalls.iter().map(Self::to_string).collect::<Vec<_>>().join("; ")
    }

    pub(crate) fn warning(&self) -> String {
        format!("{self}, and has waited for ten seconds. Is anything going to end that loan?")
    }
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "thread {} ", self.waiter.thread)?;
        match &self.waiter.kind {
            Kind::Touch(fault, _) => write!(f, "touched {:#x}", fault.address)?,
            Kind::Hold => f.write_str("asks to hold a range")?,
            Kind::Discard => f.write_str("asks to discard a range")?,
            Kind::Loan(terms) => write!(f, "asks to lend {} memory", terms.device)?,
        }
        match self.keeper {
            keeper if keeper == self.waiter.thread => f.write_str(", which it has lent")?,
            keeper => write!(f, ", which thread {keeper} has lent")?,
        }
        write!(f, " to a device at {}", self.site)
    }
}
