//! Holds and loans: the ones that have been granted, and one queue for whatever waits for them.
//!
//! A request joins the queue, asks for a [`Verdict`] whenever something has changed, and is granted
//! all its chunks in one step. Granted reservations are summed by address, so a verdict costs the
//! same however many of them there are.
//!
//! **Fairness.** A loan yields to every earlier request that it would hinder. That could deadlock
//! a program whose long-lived loan ends only after the later loan, so a waiter loses its priority
//! while one loan has kept it waiting beyond its patience. If that loan does end, waiting has been
//! shown to work, and the patience doubles. So nothing starves, and the order alone never hangs.
//!
//! **Deadlock.** A thread that waits cannot end the loans that it keeps. If some waiters are all
//! stopped by each other's loans, the one whose wait is easiest to give up is told so.

mod coverage;
mod request;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rangemap::RangeSet;
use rustc_hash::FxHashMap;

use self::coverage::Coverage;
use self::request::Loans;
pub(crate) use self::request::{Kind, Obstacle, Request, Stall, Terms};
use crate::pages::Fault;
use crate::{Access, Chunk, Location, Span, ThreadId};

const FIRST_PATIENCE: Duration = Duration::from_millis(250);
/// A wait for a kept loan is worth a warning after this long.
const SUSPICIOUS: Duration = Duration::from_secs(10);

/// Names a request, in the queue and once it is granted. Earlier requests have lower tickets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

#[derive(Debug)]
#[must_use]
pub(crate) enum Verdict {
    /// The request can be granted now.
    Go,
    /// Ask again when something has changed, and at this time at the latest.
    Wait(Option<Instant>),
    /// Warn about this wait, and then ask again.
    Suspicious(Box<Stall>),
    /// The request would wait for ever, because of these stalls. Its own is the first.
    Never(Obstacle, Vec<Stall>),
}

#[derive(Debug)]
struct Waiter {
    request: Request,
    joined: Instant,
    /// What stood in its way at its last verdict.
    obstacle: Option<Obstacle>,
    /// The oldest loan that hinders it, and since when that loan has been the oldest.
    hindrance: Option<(Ticket, Instant)>,
    patience: Duration,
}

#[derive(Debug, Default)]
pub(crate) struct Reservations {
    issued: u64,
    waiting: BTreeMap<Ticket, Waiter>,
    /// Each comes with the time at which it was granted.
    granted: BTreeMap<Ticket, (Request, Instant)>,
    held: Coverage,
    /// The chunks that a discard, or a loan that is being prepared, has to itself for a moment.
    exclusive: Coverage,
    lent: Loans,
    /// The part of `lent` that each thread keeps.
    kept: FxHashMap<ThreadId, Loans>,
    /// The loans that there has been a warning about.
    reported: Vec<Ticket>,
}

impl Reservations {
    pub(crate) fn is_held(&self, chunk: Chunk) -> bool {
        self.held.count(chunk) > 0
    }

    pub(crate) fn holds_any(&self, span: Span) -> bool {
        self.held.overlaps([span])
    }

    /// The device that `chunk` is lent to, and the most that any of its loans allows.
    pub(crate) fn loan_of(&self, chunk: Chunk) -> Option<(Location, Access)> {
        let (device, portion) = self.lent.borrower(chunk)?;
        Some((device, if portion.written.count(chunk) > 0 { Access::Write } else { Access::Read }))
    }

    /// Whether a loan to `device` has any of `extents` resident.
    pub(crate) fn keeps_resident(&self, device: Location, extents: Span) -> bool {
        self.lent.to(device).is_some_and(|portion| portion.resident.overlaps([extents]))
    }

    /// All that loans to `device` have resident.
    pub(crate) fn kept_resident(&self, device: Location) -> RangeSet<Chunk> {
        let spans = self.lent.to(device).into_iter().flat_map(|portion| portion.resident.spans());
        spans.map(Span::range).collect()
    }

    /// Whether a loan to `device` reaches any of `extents` in place.
    pub(crate) fn reaches_in_place(&self, device: Location, extents: Span) -> bool {
        self.lent.to(device).is_some_and(|portion| portion.in_place.overlaps([extents]))
    }

    /// The capacity of `device` that its loans and the extents `more` take together.
    pub(crate) fn footprint(&self, device: Location, more: &RangeSet<Chunk>) -> usize {
        let none = Coverage::default();
        let resident = self.lent.to(device).map_or(&none, |portion| &portion.resident);
        resident.size() + resident.missing(more)
    }

    pub(crate) fn has_waiters(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether any fault is in the queue.
    pub(crate) fn has_touches(&self) -> bool {
        self.waiting.values().any(|waiter| matches!(waiter.request.kind, Kind::Touch(..)))
    }

    /// A fault in the queue that no loan hinders any longer. Each is returned once, and stays in the
    /// queue until it [leaves](Self::leave).
    pub(crate) fn next_free_touch(&mut self) -> Option<(Ticket, Fault)> {
        self.waiting.iter_mut().find_map(|(&ticket, Waiter { request, obstacle, .. })| {
            let Kind::Touch(fault, _) = request.kind else { return None };
            obstacle.take_if(|_| request.obstacle(&[&self.lent]).is_none()).map(|_| (ticket, fault))
        })
    }

    /// Takes any fault of `thread` on `chunk` out of the queue.
    pub(crate) fn forget_touch(&mut self, thread: ThreadId, chunk: Chunk) {
        self.waiting.retain(|_, waiter| {
            !matches!(waiter.request.kind, Kind::Touch(fault, _) if (fault.thread, fault.chunk()) == (thread, chunk))
        });
    }

    pub(crate) fn join(&mut self, request: Request, now: Instant) -> Ticket {
        self.issued += 1;
        let waiter = Waiter {
            request,
            joined: now,
            obstacle: None,
            hindrance: None,
            patience: FIRST_PATIENCE,
        };
        self.waiting.insert(Ticket(self.issued), waiter);
        Ticket(self.issued)
    }

    /// Takes a request out of the queue, ungranted, if it is still there.
    pub(crate) fn leave(&mut self, ticket: Ticket) {
        self.waiting.remove(&ticket);
    }

    pub(crate) fn verdict(&mut self, ticket: Ticket, now: Instant) -> Verdict {
        let waiter = self.waiting.get_mut(&ticket).expect("the request is in the queue");
        let obstacle = waiter.request.obstacle(&[&self.lent]);
        if std::mem::replace(&mut waiter.obstacle, obstacle) != obstacle {
            waiter.hindrance = None;
        }
        let warning = Some(waiter.joined + SUSPICIOUS).filter(|&time| time > now);
        if obstacle.is_some() {
            let suspicion =
                |this: &mut Self| this.suspicious_wait(now).map(Box::new).map(Verdict::Suspicious);
            self.deadlock(ticket)
                .or_else(|| warning.is_none().then(|| suspicion(self))?)
                .unwrap_or(Verdict::Wait(warning))
        } else if self.exclusive.overlaps(waiter.request.reach()) {
            Verdict::Wait(None)
        } else {
            self.give_way(ticket, now)
        }
    }

    /// Grants a request whose verdict was [`Verdict::Go`].
    pub(crate) fn grant(&mut self, ticket: Ticket, now: Instant) {
        let Waiter { request, .. } = self.waiting.remove(&ticket).expect("it is in the queue");
        self.count(&request, 1);
        self.granted.insert(ticket, (request, now));
    }

    /// Ends a reservation, and returns what it was for and when it was granted.
    pub(crate) fn end(&mut self, ticket: Ticket) -> (Request, Instant) {
        let (request, since) = self.granted.remove(&ticket).expect("a reservation ends once");
        self.count(&request, -1);
        self.reported.retain(|&reported| reported != ticket);
        (request, since)
    }

    /// Replaces a request, whether it waits or has been granted. Its chunks stay the same.
    pub(crate) fn amend(&mut self, ticket: Ticket, request: &Request) {
        match self.waiting.get_mut(&ticket) {
            Some(waiter) => waiter.request.clone_from(request),
            None => self.change_granted(ticket, |granted| granted.clone_from(request)),
        }
    }

    /// Notes that a loan will now end by itself.
    pub(crate) fn disown(&mut self, ticket: Ticket) {
        self.change_granted(ticket, |loan| loan.amend(|terms| terms.kept = None));
    }

    fn change_granted(&mut self, ticket: Ticket, change: impl FnOnce(&mut Request)) {
        let (mut request, since) = self.end(ticket);
        change(&mut request);
        self.count(&request, 1);
        self.granted.insert(ticket, (request, since));
    }

    /// A wait of more than [`SUSPICIOUS`] for a kept loan. Each loan is reported once.
    pub(crate) fn suspicious_wait(&mut self, now: Instant) -> Option<Stall> {
        let mut old = self.waiting.values().filter(|waiter| now >= waiter.joined + SUSPICIOUS);
        let (loan, stall) = old.find_map(|waiter| {
            self.stall(waiter, |_| true).filter(|(loan, _)| !self.reported.contains(loan))
        })?;
        self.reported.push(loan);
        Some(stall)
    }

    fn count(&mut self, request: &Request, change: isize) {
        match &request.kind {
            Kind::Hold => self.held.adjust(request.spans(), change),
            Kind::Discard | Kind::Loan(Terms { preparing: true, .. }) => {
                self.exclusive.adjust(request.reach(), change)
            }
            _ => {}
        }
        self.lent.adjust(request, change);
        if request.terms().is_some_and(|terms| terms.kept.is_some()) {
            let kept = self.kept.entry(request.thread).or_default();
            kept.adjust(request, change);
            if kept.is_empty() {
                self.kept.remove(&request.thread);
            }
        }
    }

    /// The verdict on a request that only the earlier ones in the queue could hold up.
    fn give_way(&mut self, ticket: Ticket, now: Instant) -> Verdict {
        let mut queue = self.waiting.range_mut(..=ticket).map(|(_, waiter)| waiter);
        let request = &queue.next_back().expect("the request is in the queue").request;
        let own = self.kept.get(&request.thread);
        for earlier in
            queue.filter(|earlier| earlier.request.is_hindered_by(request, earlier.obstacle))
        {
            // Yielding to a request that waits for this thread would help neither.
            if own.is_some_and(|own| earlier.request.obstacle(&[own]).is_some()) {
                continue;
            }
            match earlier.priority_ends(&self.granted, now) {
                Some(end) if end <= now => {}
                end => return Verdict::Wait(end),
            }
        }
        Verdict::Go
    }

    /// Finds the waiters that are stopped by each other's loans, if `ticket` is one of them and no
    /// other's wait is easier to give up.
    fn deadlock(&self, ticket: Ticket) -> Option<Verdict> {
        let own = &self.waiting[&ticket];
        self.kept.get(&own.request.thread)?;
        let others = self.waiting.iter().filter(|(other, _)| **other != ticket);
        let mut stalled: Vec<_> =
            [own].into_iter().chain(others.map(|(_, waiter)| waiter)).collect();
        stalled.retain(|waiter| self.kept.contains_key(&waiter.request.thread));
        loop {
            let loans: Vec<_> =
                stalled.iter().map(|waiter| &self.kept[&waiter.request.thread]).collect();
            let (obstacle, before) = (own.request.obstacle(&loans)?, stalled.len());
            stalled.retain(|waiter| waiter.request.obstacle(&loans) >= Some(obstacle));
            if stalled.len() < before {
                continue;
            }
            let keeps = |thread| stalled.iter().any(|waiter| waiter.request.thread == thread);
            let stalls = stalled.iter().filter_map(|waiter| Some(self.stall(waiter, keeps)?.1));
            return Some(Verdict::Never(obstacle, stalls.collect()));
        }
    }

    /// The oldest loan that hinders `waiter` and is kept by a thread that `chosen` accepts.
    fn stall(&self, waiter: &Waiter, chosen: impl Fn(ThreadId) -> bool) -> Option<(Ticket, Stall)> {
        self.granted.iter().find_map(|(&ticket, (loan, _))| {
            let Terms { device, kept, .. } = loan.terms()?;
            let site = kept.as_ref().filter(|_| chosen(loan.thread))?;
            let stall = || Stall {
                waiter: waiter.request.clone(),
                device: *device,
                keeper: loan.thread,
                site: site.clone(),
            };
            waiter.request.is_hindered_by(loan, waiter.obstacle).then(|| (ticket, stall()))
        })
    }
}

impl Waiter {
    /// When later loans may stop yielding to it, or none if no loan hinders it.
    fn priority_ends(
        &mut self,
        granted: &BTreeMap<Ticket, (Request, Instant)>,
        now: Instant,
    ) -> Option<Instant> {
        let (oldest, since) = self.hindrance.unwrap_or((Ticket::default(), now));
        if !granted.contains_key(&oldest) {
            self.patience *= if now >= since + self.patience { 2 } else { 1 };
            let hinders = |(_, (loan, _)): &(_, &(Request, _))| {
                self.request.is_hindered_by(loan, self.obstacle)
            };
            self.hindrance = granted.range(oldest..).find(hinders).map(|(&loan, _)| (loan, now));
        }
        self.hindrance.map(|(_, since)| since + self.patience)
    }
}
