//! What is asked of the queue, and which loans stand in the way of what.

use std::collections::BTreeMap;
use std::fmt;

use rangemap::RangeSet;

use super::coverage::Coverage;
use crate::pages::Fault;
use crate::trace::Caller;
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
    /// The extents that the chunks lie in.
    pub(crate) extents: RangeSet<Chunk>,
    /// The device's capacity, if the loan must fit in it beside the other loans.
    pub(crate) capacity: Option<usize>,
    /// Where the loan was made, while its thread *keeps* it: until then it cannot end by itself.
    pub(crate) kept: Option<Caller>,
}

/// Why a request cannot be granted, from the wait that is easiest to give up to the hardest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Obstacle {
    /// A loan does not fit beside the others.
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
        let Some(&Terms { device, .. }) = loan.terms() else { return false };
        match self.conflict(device) {
            Some(_) => self.chunks.iter().any(|range| loan.chunks.overlaps(range)),
            None => obstacle == Some(Obstacle::Room),
        }
    }

    /// What keeps the request from being granted while all of `loans` last.
    pub(super) fn obstacle(&self, loans: &[&Loans]) -> Option<Obstacle> {
        let portions = || loans.iter().flat_map(|loans| &loans.0);
        let overlapping = portions().filter(|(_, portion)| portion.chunks.overlaps(self.spans()));
        overlapping.filter_map(|(&device, _)| self.conflict(device)).next().or_else(|| {
            let Terms { device, extents, capacity, .. } = self.terms()?;
            let (capacity, mut extents) = ((*capacity)?, extents.clone());
            let mut taken = portions().filter(|(to, _)| *to == device).map(|(_, of)| &of.extents);
            // The first may be of any size, and is not copied.
            let first = taken.next()?;
            extents.extend(taken.flat_map(Coverage::spans).map(Span::range));
            (first.size() + first.missing(&extents) > capacity).then_some(Obstacle::Room)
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
    pub(super) extents: Coverage,
}

impl Loans {
    /// Adds `loan` if `change` is 1, and takes it away if that is -1.
    pub(super) fn adjust(&mut self, loan: &Request, change: isize) {
        let Some(terms) = loan.terms() else { return };
        let portion = self.0.entry(terms.device).or_default();
        portion.chunks.adjust(&loan.chunks, change);
        portion.written.adjust(&terms.written, change);
        portion.extents.adjust(&terms.extents, change);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.values().all(|portion| portion.chunks.size() == 0)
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
