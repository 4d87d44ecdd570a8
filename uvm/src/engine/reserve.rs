//! Making and ending holds and loans: wait for a turn in the queue, and then bring the chunks.

use std::time::Duration;

use super::executor::{Executor, Poll};
use super::planner::{Aim, Application, Cause, Leaning, Leg, draft};
use super::tables::reservations::{Kind, Obstacle, Request, Stall, Terms, Ticket, Verdict};
use super::tables::{DeviceTables, Tables};
use super::{fault, housekeeper, run};
use crate::policy::{FEW, News};
use crate::sys::process::warn;
use crate::trace::record::Reason;
use crate::{
    Access, Bytes, CHUNK_SIZE, Chunk, ErrorKind, Location, Result, Span, ThreadId, fail, sync,
};

/// How long a loan that insists on being resident waits for kernels that stand in the way of that.
const INSISTENCE: Duration = Duration::from_secs(10);

/// Brings `span` to the host and keeps it there, mapped and writable, until it is [ended](end).
pub(super) fn hold(executor: &Executor, span: Span, thread: ThreadId) -> Result<Ticket> {
    let (ticket, _) = acquire(executor, |_, _| Ok(Request::new(thread, span, Kind::Hold)))?;
    let brought = bring(
        executor,
        Cause::Hold,
        vec![Leg::new(Aim::Bring(Location::Host, Access::Write), [span])],
    );
    brought.map(|()| ticket).inspect_err(|_| end(executor, ticket))
}

/// Frees the frames of `span`, once no loan is using them.
pub(super) fn discard(executor: &Executor, span: Span, thread: ThreadId) -> Result<()> {
    let request = |tables: &Tables, _| {
        check_unheld(tables, span).map(|()| Request::new(thread, span, Kind::Discard))
    };
    let (ticket, _) = acquire(executor, request)?;
    erase(executor, span);
    end(executor, ticket);
    Ok(())
}

pub(super) fn check_unheld(tables: &Tables, span: Span) -> Result<()> {
    if tables.reservations.holds_any(span) {
        fail!(InvalidOperation, "part of the range is held: release the hold first");
    }
    Ok(())
}

/// Frees the frames of `span`, which nothing has reserved.
pub(super) fn erase(executor: &Executor, span: Span) {
    let touched = |tables: &mut Tables| {
        vec![Leg::new(Aim::Erase, tables.chunks.within(span).map(|(chunk, _)| chunk))]
    };
    executor.run(Cause::Upkeep, touched).expect("erasing drops what it cannot move");
}

/// Lets the device's work use the ranges without faulting, until the loan is [ended](end).
pub(super) fn lend(executor: &Executor, mut application: Application) -> Result<Ticket> {
    executor.allow_head_start();
    loop {
        let (ticket, mut loan) = acquire(executor, |tables, hopeless| {
            application.insists &= !hopeless;
            Ok(draft(tables, &application))
        })?;
        let Err(error) =
            prepare(executor, ticket, &mut loan).and_then(|()| permit(executor, &loan))
        else {
            executor.advisers.deliver();
            return Ok(ticket);
        };
        end(executor, ticket);
        // Reaching memory in place may have been a choice, and a choice must not cost a refusal.
        if application.leaning != Leaning::Advised
            || in_place(&loan).next().is_none()
            || error.kind() == ErrorKind::DeviceError
        {
            return Err(error);
        }
        (application.leaning, application.insists) = (Leaning::Resident, true);
    }
}

/// Makes a loan to a GPU if there is nothing to wait for, copy or check, and nobody to overtake. It
/// may park a few chunks, which the host has had its turn with.
pub(super) fn lend_if_ready(executor: &Executor, application: &Application) -> Option<Ticket> {
    let granted = executor.try_update(|tables| {
        let (mut loan, now) = (draft(tables, application), sync::now());
        let (unready, overtakes) = (
            to_anchor(tables, &loan),
            tables.reservations.has_waiters() || tables.progress.head_start(now).is_some(),
        );
        if overtakes || !to_bring(tables, &loan).is_empty() || !is_quickly_done(tables, &unready) {
            return None;
        }
        loan.amend(|terms| terms.preparing = !unready.is_done());
        let ticket = tables.reservations.join(loan.clone(), now);
        let Verdict::Go = tables.reservations.verdict(ticket, now) else {
            tables.reservations.leave(ticket);
            return None;
        };
        tables.reservations.grant(ticket, now);
        if unready.is_done() {
            note_use(tables, &loan);
        }
        Some((ticket, loan, unready))
    });
    let made = granted.flatten().and_then(|(ticket, mut loan, unready)| {
        let is_ready = unready.is_done()
            || executor.run_at_once(Cause::Loan, unready).is_ok()
                && executor.update(|tables| settle(tables, ticket, &mut loan, true)).is_none();
        if !is_ready {
            end(executor, ticket);
        }
        is_ready.then_some(ticket)
    });
    executor.advisers.deliver();
    made
}

/// Whether a leg that anchors has nothing to do but park a few chunks, with no need to wait.
fn is_quickly_done(tables: &Tables, anchors: &Leg) -> bool {
    let is_quick = |(index, chunk)| {
        index < FEW
            && tables.chunks.get(chunk).is_only_mapped()
            && !tables.reservations.is_held(chunk)
            && tables.leads.fetching().next().is_none()
    };
    anchors.spans().flat_map(Span::iter).enumerate().all(is_quick)
}

/// Ends a hold, a loan or a discard, and serves the faults that were waiting for it.
pub(super) fn end(executor: &Executor, ticket: Ticket) {
    let (request, legs, awaited) = executor.update(|tables| {
        let (request, since) = tables.reservations.end(ticket);
        tables.announce();
        let legs = aftermath(tables, &request, sync::now() - since);
        (request, legs, tables.reservations.has_touches())
    });
    // A chunk that stays as it is costs only time, and a device that has failed says so when next used.
    _ = permit(executor, &request);
    if !legs.is_empty() {
        _ = executor.run(Cause::Upkeep, |_| legs);
    }
    if awaited {
        fault::serve_queued(executor);
    }
}

/// Waits until the request that `ask` makes is granted, and fails if that could never happen.
///
/// `ask` is called afresh whenever something has changed. Its second argument says that waiting for
/// room has turned out to be hopeless.
fn acquire(
    executor: &Executor,
    mut ask: impl FnMut(&Tables, bool) -> Result<Request>,
) -> Result<(Ticket, Request)> {
    let (mut place, mut hopeless) = (None, false);
    loop {
        let (ticket, request, verdict) = executor.wait(|tables| {
            let (asked, now) = (ask(tables, hopeless), sync::now());
            let request = match asked {
                Ok(request) => request,
                Err(error) => {
                    place.inspect(|&ticket| tables.reservations.leave(ticket));
                    tables.announce();
                    return Poll::Ready(Err(error));
                }
            };
            let ticket = *place.get_or_insert_with(|| {
                tables.progress.advanced(request.thread);
                tables.announce();
                tables.reservations.join(request.clone(), now)
            });
            tables.reservations.amend(ticket, &request);
            let verdict = tables.reservations.verdict(ticket, now);
            match verdict {
                Verdict::Wait(deadline) => return Poll::Pending(deadline),
                Verdict::Go => tables.reservations.grant(ticket, now),
                Verdict::Never(Obstacle::Room, _) | Verdict::Suspicious(_) => {}
                Verdict::Never(..) => tables.reservations.leave(ticket),
            }
            tables.announce();
            Poll::Ready(Ok((ticket, request, verdict)))
        })?;
        match verdict {
            Verdict::Go => return Ok((ticket, request)),
            Verdict::Never(Obstacle::Room, _) => hopeless = true,
            Verdict::Never(_, stalls) => {
                let problem = match request.terms() {
                    None => "the range is lent to a device",
                    Some(terms) if stalls[0].device != terms.device => {
                        "the range is lent to another device"
                    }
                    Some(_) => {
                        "a held part of the range shares an extent with memory that is lent to the GPU"
                    }
                };
                fail!(InvalidOperation, "{problem}: end the loan first ({})", Stall::list(&stalls))
            }
            Verdict::Suspicious(stall) => warn(stall.warning()),
            Verdict::Wait(_) => {}
        }
    }
}

fn bring(executor: &Executor, cause: Cause, legs: Vec<Leg>) -> Result<()> {
    if legs.iter().all(Leg::is_done) {
        return Ok(());
    }
    executor.check_memory(&legs).and_then(|()| executor.run(cause, |_| legs))
}

/// Brings what is to be resident, and anchors the rest along with whatever could not be brought.
fn prepare(executor: &Executor, ticket: Ticket, loan: &mut Request) -> Result<()> {
    let (legs, anchors) = executor.update(|tables| {
        let legs = to_bring(tables, loan);
        note_turn(tables, loan, &legs);
        (legs, to_anchor(tables, loan))
    });
    if !anchors.is_done() {
        // A refusal should come before anything has moved.
        check_pinnable(executor, loan)?;
        executor.check_memory(&[&legs[..], &[anchors]].concat())?;
    }
    bring(executor, Cause::Loan, legs)?;

    let mut first = true;
    while let Some(legs) =
        executor.update(|tables| settle(tables, ticket, loan, std::mem::take(&mut first)))
    {
        housekeeper::with_pins_to_spare(executor, || bring(executor, Cause::Loan, legs.clone()))?;
    }
    Ok(())
}

/// What is left to do for a loan that has brought all it had room for. If nothing is, it is ready.
///
/// Held chunks stay mapped and so never look ready, and only the `first` call returns them. A later
/// one returns those whose hold has ended meanwhile, which must be parked.
pub(super) fn settle(
    tables: &mut Tables,
    ticket: Ticket,
    loan: &mut Request,
    first: bool,
) -> Option<Vec<Leg>> {
    if loan.terms().is_some_and(|terms| terms.preparing) {
        give_up_on_missing(tables, loan);
        let unready = to_anchor(tables, loan);
        let chunks = unready.spans().flat_map(Span::iter);
        let mut legs = to_bring(tables, loan);
        legs.push(Leg::new(
            unready.aim,
            chunks.filter(|&chunk| first || !tables.reservations.is_held(chunk)),
        ));
        legs.retain(|leg| !leg.is_done());
        loan.amend(|terms| terms.preparing = !legs.is_empty());
        tables.reservations.amend(ticket, loan);
        tables.announce();
        if !legs.is_empty() {
            return Some(legs);
        }
    }
    note_use(tables, loan);
    None
}

/// The legs that bring the chunks of a loan which are to be resident, and are not yet.
pub(super) fn to_bring(tables: &Tables, loan: &Request) -> Vec<Leg> {
    let Some(Terms { device, written, resident, capacity, .. }) = loan.terms() else {
        return Vec::new();
    };
    let (mut writes, mut reads) = (Vec::new(), Vec::new());
    for span in loan.chunks.intersection(resident) {
        writes.extend(
            written
                .overlapping(&span)
                .map(|part| Span::from(span.clone()).intersection(part.clone().into())),
        );
        reads.extend(written.gaps(&span).map(Span::from));
    }
    let leg = |(access, spans): (Access, Vec<Span>)| {
        let missing = spans.into_iter().flat_map(|span| tables.not_resident(span, *device, access));
        Leg::new(Aim::Bring(*device, access), missing)
            .patient(capacity.map_or(Duration::ZERO, |_| INSISTENCE))
    };
    [(Access::Write, writes), (Access::Read, reads)]
        .into_iter()
        .map(leg)
        .filter(|leg| !leg.is_done())
        .collect()
}

/// The chunks of a loan that are reached in place, and why.
fn in_place(loan: &Request) -> impl Iterator<Item = (Span, Reason)> {
    let extents = loan.terms().into_iter().flat_map(|terms| terms.in_place.iter());
    extents.flat_map(|(extents, &reason)| {
        loan.chunks.overlapping(extents).map(move |part| {
            (Span::from(extents.clone()).intersection(part.clone().into()), reason)
        })
    })
}

/// The leg that anchors the chunks of a loan which are reached in place, and are not ready for that.
fn to_anchor(tables: &Tables, loan: &Request) -> Leg {
    let unready = in_place(loan).flat_map(|(span, _)| tables.chunks.unanchored(span));
    Leg::new(Aim::InPlace, unready)
}

/// Has a GPU reach in place the extents that should have become resident, and found no room.
///
/// An occupied extent stays resident. Another loan may rely on it (invariant 8), and its missing
/// chunks need no room.
fn give_up_on_missing(tables: &mut Tables, loan: &mut Request) {
    let Some(&Terms { device, .. }) = loan.terms() else { return };
    let legs = to_bring(tables, loan);
    for chunk in legs.iter().flat_map(Leg::spans).flat_map(Span::iter) {
        let extent = tables.extent(chunk, device);
        if !tables.ledger(device).is_occupied(extent) {
            loan.amend(|terms| {
                terms.resident.remove(extent.range());
                terms.in_place.insert(extent.range(), Reason::Capacity);
            });
        }
    }
}

fn check_pinnable(executor: &Executor, loan: &Request) -> Result<()> {
    let bytes = in_place(loan).map(|(span, _)| span.len()).sum::<usize>() * CHUNK_SIZE;
    match executor.hardware.gpu().map(|(_, table)| table.pinnable()) {
        Some(most) if bytes > most => fail!(
            OutOfHostMemory,
            "{} of what it may touch stays on the host and must be pinned there, and only {} can be: \
             name less at a time, or raise the device's pinned limit",
            Bytes(bytes),
            Bytes(most)
        ),
        _ => Ok(()),
    }
}

/// Tells a GPU's thrash guard about a launch that fetches only a few chunks from the host.
fn note_turn(tables: &mut Tables, loan: &Request, legs: &[Leg]) {
    let Some(&Terms { device, kept: None, .. }) = loan.terms() else { return };
    let mut fetched: Vec<Chunk> =
        legs.iter().flat_map(Leg::spans).flat_map(Span::iter).take(FEW + 1).collect();
    let few = fetched.len() <= FEW;
    fetched.retain(|&chunk| {
        few && !tables.chunks.get(chunk).evicted
            && tables.chunks.get(chunk).frame(Location::Host).is_some()
    });
    if let Some(DeviceTables { turns: Some(turns), loans, .. }) = tables.device_mut(device) {
        fetched.into_iter().for_each(|chunk| turns.fetching(chunk, *loans));
    }
}

/// Tells the policy, the counters and the trace that a loan is ready.
fn note_use(tables: &mut Tables, loan: &Request) {
    let Some(Terms { device, resident, .. }) = loan.terms() else { return };
    tables.note_loan(loan.spans(), *device);
    let used = loan.chunks.intersection(resident).map(|span| (*device, News::Used(span.into())));
    tables.outbox.news.extend(used);
    for (span, reason) in in_place(loan) {
        // Neighbouring allocations may have merged into one span, and a trace charges each by itself.
        let allocations = tables
            .allocations
            .range(..span.end())
            .rev()
            .map(|(_, &(whole, _))| whole.intersection(span));
        allocations
            .take_while(|part| !part.is_empty())
            .for_each(|part| tables.journal.in_place(part, *device, reason));
    }
}

/// What is to be parked or mapped now that `request`, which `took` this long, has ended.
pub(super) fn aftermath(tables: &mut Tables, request: &Request, took: Duration) -> Vec<Leg> {
    let leg = match request.terms() {
        Some(&Terms { device, .. }) if !tables.is_mappable(device) => {
            let Some(DeviceTables { turns: Some(turns), loans, .. }) = tables.device_mut(device)
            else {
                return Vec::new();
            };
            request.spans().for_each(|span| turns.ended(span, took, *loans));
            // It is the host's turn with these, so it is spared the fault.
            Leg::new(Aim::Map(Location::Host), request.spans().flat_map(|span| turns.guarded(span)))
        }
        terms => {
            let chunks: Vec<_> = request
                .spans()
                .flat_map(|span| tables.chunks.within(span))
                .map(|(chunk, _)| chunk)
                .collect();
            chunks
                .iter()
                .for_each(|&chunk| tables.chunks.update(chunk, |state| state.reserved = false));
            match terms {
                Some(_) => run::idle_devices(tables),
                // While they were held, the host shared these with a GPU. From now on it must wait.
                None => Leg::new(
                    Aim::Park,
                    chunks.into_iter().filter(|&chunk| tables.is_lent_in_place(chunk)),
                ),
            }
        }
    };
    [leg].into_iter().filter(|leg| !leg.is_done()).collect()
}

/// Tells a GPU that checks accesses what the loans now allow for the chunks of `loan`.
fn permit(executor: &Executor, loan: &Request) -> Result<()> {
    let table = loan.terms().and_then(|terms| executor.hardware.place(terms.device).table.as_ref());
    let Some(table) = table.filter(|table| table.is_checked()) else { return Ok(()) };
    let allowed = |chunk| {
        executor.update(|tables| tables.reservations.loan_of(chunk)).map(|(_, access)| access)
    };
    in_place(loan).for_each(|(span, _)| housekeeper::release(executor, span, Duration::ZERO));
    loan.spans().flat_map(Span::iter).try_for_each(|chunk| table.permit(chunk, &|| allowed(chunk)))
}
