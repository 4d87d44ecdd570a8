//! The thread that does for a GPU what only the passing of time calls for.
//!
//! It gives back GPU memory that has stayed empty, and warns about faults that have waited too long.
//! While there is neither idle memory nor a waiting fault, it sleeps without a timeout.

use std::sync::Weak;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError};

use super::executor::{Executor, Poll};
use crate::sys::process::warn;
use crate::{Location, Result, Span, spawn, sync};

/// Memory is given back after one to two of these, so that a loop which refills it keeps it.
const ROUND: Duration = Duration::from_millis(500);

/// Starts the thread. It ends when the sender of `bell` is dropped.
pub(super) fn start(executor: Weak<Executor>, gpu: Location, bell: Receiver<()>) -> Result<()> {
    let keep_house = move || {
        for () in &bell {
            while bell.recv_timeout(ROUND) == Err(RecvTimeoutError::Timeout)
                && executor.upgrade().is_some_and(|executor| do_round(&executor, gpu))
            {}
        }
    };
    spawn("uvm-keeper", keep_house).map(drop)
}

/// Returns whether another round is needed.
fn do_round(executor: &Executor, gpu: Location) -> bool {
    let (stale, stall) = executor.update(|tables| {
        (tables.ledger(gpu).stale(), tables.reservations.suspicious_wait(sync::now()))
    });
    stall.inspect(|stall| warn(stall.warning()));
    stale.into_iter().for_each(|extent| retire(executor, gpu, extent));
    executor.update(|tables| tables.keep_housekeeper())
}

/// Gives back the memory of the idle extents in `span`.
pub(super) fn retire(executor: &Executor, gpu: Location, span: Span) {
    while let Some(extent) = executor.wait(|tables| {
        let ledger = tables.ledger(gpu);
        let idle = ledger.idle_within(span).next();
        idle.inspect(|&extent| ledger.begin_change(extent));
        if idle.is_none() && ledger.is_changing(span) {
            Poll::Pending(None)
        } else {
            Poll::Ready(idle)
        }
    }) {
        executor.hardware.table(gpu).retire(extent);
        executor.update(|tables| {
            tables.ledger(gpu).end_change(extent, false);
            tables.announce();
        });
    }
    executor.tidy();
}
