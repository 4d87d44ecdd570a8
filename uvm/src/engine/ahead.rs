//! Fetching the next window of a scan while the program works on this one.
//!
//! Once a scan has earned a large window, and spends time on its data, the window after it becomes a
//! [`Lead`], which a thread fetches in the background. The touch of a lead's marker starts the next.
//! So the link stays busy, and is never more than two leads in front of the program.
//!
//! A lead is only begun where it should evict nothing. Whatever the program asks for next waits for
//! the leads that are under way, so none can undo that, and the counters are exact.

use std::sync::Weak;

use crossbeam::channel::Receiver;

use super::executor::Executor;
use super::planner::{Aim, Cause, Leg};
use super::tables::{Lead, Tables};
use crate::pages::Fault;
use crate::policy::Miss;
use crate::{Chunk, Result, Span, spawn, trace};

/// The smallest window that a lead follows.
const EARNED: usize = 32;

/// Starts a thread. It ends when the sender of `leads` is dropped.
pub(super) fn start(executor: Weak<Executor>, leads: Receiver<Lead>) -> Result<()> {
    let serve = move || {
        for lead in leads {
            executor.upgrade().inspect(|executor| fetch(executor, lead));
        }
    };
    spawn("uvm-ahead", serve).map(drop)
}

/// Begins a lead behind the `window` that `miss` has fetched, if that is worth it.
pub(super) fn after_window(tables: &mut Tables, fault: &Fault, miss: &Miss, window: Span) {
    let is_upward = miss.chunk < window.start().after(window.len() / 2);
    let fetched = Lead {
        request: 0,
        span: window,
        is_upward,
        side: miss.side,
        access: miss.access,
        is_urgent: false,
    };
    // With no work to overlap, the fault itself is the fastest way to fetch.
    if window.len() >= EARNED && tables.progress.dwelt_beside(window, fault) {
        begin(tables, fetched, miss.limit - window.len());
    }
}

/// Begins a lead behind one that a scan has reached. It has `limit` chunks at most.
pub(super) fn after_lead(tables: &mut Tables, reached: Lead, limit: usize) {
    // Large leads keep the link busier, and small ones keep the program waiting less.
    let is_urgent = tables.leads.is_fetching(reached.span);
    begin(tables, Lead { is_urgent, ..reached }, if is_urgent { limit } else { limit / 2 });
}

/// Begins a lead that is like `earlier` and comes after it, if there is room.
fn begin(tables: &mut Tables, earlier: Lead, limit: usize) {
    let Lead { span, side, .. } = earlier;
    let Some(allocation) = tables.live_allocation(span.start()) else { return };
    let length = (2 * span.len()).min(limit);
    let start = if earlier.is_upward { span.end() } else { span.start().before(length) };
    let span = Span::new(start, length).intersection(allocation);

    let promised: usize = tables.leads.fetching().map(|lead| lead.span.len()).sum();
    let has_room = tables.device(side).is_none_or(|it| it.ledger.room() >= promised + span.len());
    let is_missing = |chunk| tables.chunks.get(chunk).frame(side).is_none();
    if has_room && span.iter().any(is_missing) && !tables.leads.is_fetching(span) {
        let lead = Lead { request: trace::new_request(), span, ..earlier };
        tables.leads.begin(lead);
        tables.outbox.leads.push(lead);
    }
}

fn fetch(executor: &Executor, lead: Lead) {
    let is_urgent = lead.is_urgent;
    let legs = |tables: &mut Tables| {
        let belongs = |&chunk: &Chunk| {
            let is_unadvised = tables.advised_place(chunk, lead.side).is_none();
            tables.chunks.get(chunk).mapping.is_none() && is_unadvised
        };
        // Mapping interrupts a running program for each chunk. The marker's fault does it at once.
        let (parked, mapped): (Vec<_>, Vec<_>) =
            lead.span.iter().filter(belongs).partition(|&it| !is_urgent || it == lead.marker());
        let aim = Aim::Bring(lead.side, lead.access);
        vec![Leg::new(aim, parked).unmapped(), Leg::new(aim, mapped)]
    };
    // The touch of the marker is recorded as the fault that brought them.
    trace::resume_request(lead.request);
    // What has not come will fault, and a failure is reported then.
    _ = match is_urgent {
        true => executor.run(Cause::Fault(lead.side), legs),
        false => executor.run_in_background(Cause::Fault(lead.side), legs),
    };
    executor.update(|tables| {
        tables.leads.finish(lead);
        tables.announce();
    });
}
