//! Making and ending holds and loans: wait for a turn in the queue, and then bring the chunks.

use rangemap::RangeSet;

use super::executor::{Executor, Poll};
use super::planner::{Aim, Cause, Leg};
use super::tables::Tables;
use super::tables::reservations::{Kind, Obstacle, Request, Stall, Terms, Ticket, Verdict};
use super::{fault, run};
use crate::policy::News;
use crate::sys::process::warn;
use crate::trace::Caller;
use crate::{Access, Bytes, CHUNK_SIZE, Location, Result, Span, ThreadId, fail, sync};

/// A loan that is being asked for.
#[derive(Debug)]
pub(super) struct Application {
    pub(super) device: Location,
    pub(super) ranges: Vec<(Span, Access)>,
    pub(super) thread: ThreadId,
    /// Where it is made, if `thread` is to keep it. Otherwise it ends by itself.
    pub(super) kept: Option<Caller>,
}

/// Brings `span` to the host and keeps it there, mapped and writable, until it is [ended](end).
pub(super) fn hold(executor: &Executor, span: Span, thread: ThreadId) -> Result<Ticket> {
    let ticket = acquire(executor, Request::new(thread, span, Kind::Hold))?;
    let legs = vec![Leg::new(Aim::Bring(Location::Host, Access::Write), [span])];
    let brought = executor.check_memory(&legs).and_then(|()| executor.run(Cause::Hold, |_| legs));
    brought.map(|()| ticket).inspect_err(|_| end(executor, ticket))
}

/// Frees the frames of `span`, once no loan is using them.
pub(super) fn discard(executor: &Executor, span: Span, thread: ThreadId) -> Result<()> {
    let ticket = acquire(executor, Request::new(thread, span, Kind::Discard))?;
    erase(executor, span);
    end(executor, ticket);
    Ok(())
}

/// Frees the frames of `span`, which nothing has reserved.
pub(super) fn erase(executor: &Executor, span: Span) {
    let touched = |tables: &mut Tables| {
        vec![Leg::new(Aim::Erase, tables.chunks.within(span).map(|(chunk, _)| chunk))]
    };
    executor.run(Cause::Upkeep, touched).expect("erasing drops what it cannot move");
}

/// Brings the ranges to the device and keeps them there, until the loan is [ended](end).
pub(super) fn lend(executor: &Executor, application: Application) -> Result<Ticket> {
    executor.allow_head_start();
    let request = executor.update(|tables| draft(tables, application));
    let ticket = acquire(executor, request.clone())?;
    let legs = executor.update(|tables| missing(tables, &request));
    let brought = executor.check_memory(&legs).and_then(|()| executor.run(Cause::Loan, |_| legs));
    brought.and_then(|()| permit(executor, &request)).inspect_err(|_| end(executor, ticket))?;
    executor.update(|tables| note_use(tables, &request));
    executor.advisers.deliver();
    Ok(ticket)
}

/// Makes a loan to a GPU if there is nothing to wait for, move or check, and nobody to overtake.
pub(super) fn lend_if_ready(executor: &Executor, application: Application) -> Option<Ticket> {
    let granted = executor.try_update(|tables| {
        let (request, now) = (draft(tables, application), sync::now());
        let overtakes =
            tables.reservations.has_waiters() || tables.progress.head_start(now).is_some();
        if overtakes || !missing(tables, &request).is_empty() || refusal(tables, &request).is_err()
        {
            return None;
        }
        note_use(tables, &request);
        let ticket = tables.reservations.join(request, now);
        let Verdict::Go = tables.reservations.verdict(ticket, now) else {
            tables.reservations.leave(ticket);
            return None;
        };
        tables.reservations.grant(ticket);
        Some(ticket)
    });
    executor.advisers.deliver();
    granted?
}

/// Ends a hold, a loan or a discard, and serves the faults that were waiting for it.
pub(super) fn end(executor: &Executor, ticket: Ticket) {
    let (request, on_threads, awaited) = executor.update(|tables| {
        let request = tables.reservations.end(ticket);
        let device = request.terms().map(|terms| terms.device);
        if device.is_none_or(|device| tables.is_mappable(device)) {
            let chunks = request.spans().flat_map(|span| tables.chunks.within(span));
            let marked: Vec<_> =
                chunks.filter(|(_, state)| state.reserved).map(|(chunk, _)| chunk).collect();
            marked
                .into_iter()
                .for_each(|chunk| tables.chunks.update(chunk, |state| state.reserved = false));
        }
        tables.announce();
        (
            request,
            device.is_some_and(|device| tables.is_mappable(device)),
            tables.reservations.has_touches(),
        )
    });
    // If the device has failed, its next use reports that.
    _ = permit(executor, &request);
    if on_threads {
        run::park_idle_devices(executor);
    }
    if awaited {
        fault::serve_queued(executor);
    }
}

/// Waits until `request` is granted. It fails if that could never happen.
fn acquire(executor: &Executor, request: Request) -> Result<Ticket> {
    let (mut unsent, mut ticket) = (Some(request.clone()), Ticket::default());
    loop {
        let verdict = executor.wait(|tables| {
            let now = sync::now();
            if let Some(request) = unsent.take() {
                tables.progress.advanced(request.thread);
                ticket = tables.reservations.join(request, now);
                tables.announce();
            }
            let verdict =
                refusal(tables, &request).map(|()| tables.reservations.verdict(ticket, now));
            match verdict {
                Ok(Verdict::Wait(deadline)) => return Poll::Pending(deadline),
                Ok(Verdict::Suspicious(_)) => return Poll::Ready(verdict),
                Ok(Verdict::Go) => tables.reservations.grant(ticket),
                Ok(Verdict::Never(..)) | Err(_) => tables.reservations.leave(ticket),
            }
            tables.announce();
            Poll::Ready(verdict)
        });
        match verdict? {
            Verdict::Go => return Ok(ticket),
            Verdict::Never(Obstacle::Room, stalls) => fail!(
                OutOfDeviceMemory,
                "the ranges do not fit beside the loans that must be ended first: {}",
                Stall::list(&stalls)
            ),
            Verdict::Never(_, stalls) => {
                let device = if request.terms().is_some() { "another device" } else { "a device" };
                fail!(
                    InvalidOperation,
                    "the range is lent to {device}: end the loan first ({})",
                    Stall::list(&stalls)
                )
            }
            Verdict::Suspicious(stall) => warn(stall.warning()),
            Verdict::Wait(_) => {}
        }
    }
}

/// Fails if `request` is of a kind that is refused instead of waiting.
pub(super) fn refusal(tables: &Tables, request: &Request) -> Result<()> {
    if let Some(Terms { device, extents, capacity: Some(capacity), .. }) = request.terms() {
        let size: usize = extents.iter().map(|extent| Span::from(extent.clone()).len()).sum();
        if size > *capacity {
            fail!(
                OutOfDeviceMemory,
                "the ranges need {}, and {device} holds {}: name less at a time, or give it more memory",
                Bytes(size * CHUNK_SIZE),
                Bytes(capacity * CHUNK_SIZE)
            );
        }
    }
    if !matches!(request.kind, Kind::Hold)
        && request.spans().any(|span| tables.reservations.holds_any(span))
    {
        fail!(InvalidOperation, "part of the range is held: release the hold first");
    }
    Ok(())
}

pub(super) fn draft(
    tables: &Tables,
    Application { device, ranges, thread, kept }: Application,
) -> Request {
    let (mut chunks, mut written, mut extents) =
        <(RangeSet<_>, RangeSet<_>, RangeSet<_>)>::default();
    for (span, access) in ranges {
        let Some(last) = span.iter().next_back() else { continue };
        chunks.insert(span.range());
        written.extend((access == Access::Write).then(|| span.range()));
        extents
            .insert(tables.extent(span.start(), device).start()..tables.extent(last, device).end());
    }
    let capacity = tables.device(device).map(|device| device.ledger.capacity());
    Request { thread, chunks, kind: Kind::Loan(Terms { device, written, extents, capacity, kept }) }
}

/// The legs that bring the chunks of a loan, except those that a GPU can use as they are.
pub(super) fn missing(tables: &Tables, loan: &Request) -> Vec<Leg> {
    let Some(Terms { device, written, .. }) = loan.terms() else { return Vec::new() };
    let read = loan.chunks.iter().flat_map(|range| written.gaps(range));
    let leg = |access, spans: &mut dyn Iterator<Item = Span>| {
        let aim = Aim::Bring(*device, access);
        match tables.is_mappable(*device) {
            true => Leg::new(aim, spans),
            false => Leg::new(aim, spans.flat_map(|span| tables.chunks.unready(span, access))),
        }
    };
    let legs = [
        leg(Access::Write, &mut written.iter().cloned().map(Span::from)),
        leg(Access::Read, &mut read.map(Span::from)),
    ];
    legs.into_iter().filter(|leg| !leg.is_done()).collect()
}

fn note_use(tables: &mut Tables, loan: &Request) {
    let Some(&Terms { device, .. }) = loan.terms() else { return };
    for span in loan.spans() {
        tables.note_use(span, device);
        tables.outbox.news.push((device, News::Used(span)));
    }
}

/// Tells a GPU that checks accesses what the loans now allow for the chunks of `loan`.
fn permit(executor: &Executor, loan: &Request) -> Result<()> {
    let table = loan.terms().and_then(|terms| executor.hardware.place(terms.device).table.as_ref());
    let allowed = |chunk| {
        executor.update(|tables| tables.reservations.loan_of(chunk)).map(|(_, access)| access)
    };
    table.map_or(Ok(()), |table| loan.spans().try_for_each(|span| table.permit(span, &allowed)))
}
