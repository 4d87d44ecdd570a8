//! Giving back what a GPU no longer needs, and the thread that does so as time passes.
//!
//! The thread retires extents that have stayed empty, unpins frames that were discarded or freed
//! while kernels ran, and warns about faults that have waited too long. While it has none of these
//! to look after, it sleeps without a timeout.

use std::sync::Weak;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError};

use super::executor::Executor;
use super::planner::{Aim, Cause, Leg};
use super::tables::Tables;
use crate::sys::process::warn;
use crate::{ErrorKind, Location, Result, Span, spawn, sync};

/// Memory is given back after one to two of these, so that a loop which refills it keeps it.
const ROUND: Duration = Duration::from_millis(500);
/// The longest that a round holds launches back. Kernels that always overlap leave no other moment.
const INTERRUPTION: Duration = Duration::from_millis(50);
/// How long a call that would otherwise fail waits for the running kernels.
const LAST_RESORT: Duration = Duration::from_secs(10);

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
    let stall = executor.update(|tables| tables.reservations.suspicious_wait(sync::now()));
    stall.inspect(|stall| warn(stall.warning()));
    release_extents(executor, INTERRUPTION, |tables| {
        // Whatever had taken the card's memory may have given it back.
        tables.ledger(gpu).relax();
        tables.ledger(gpu).stale()
    });
    drop(executor.update(Tables::finish_frees));
    executor.update(Tables::keep_housekeeper)
}

/// Leaves unbacked the extents in `span` that are idle, or are in place and not lent. For the
/// latter, the running kernels must end within `patience`.
pub(super) fn release(executor: &Executor, span: Span, patience: Duration) {
    if let Some((gpu, _)) = executor.hardware.gpu() {
        release_extents(executor, patience, |tables| tables.ledger(gpu).releasable(span).collect());
    }
}

fn release_extents(
    executor: &Executor,
    patience: Duration,
    extents: impl FnOnce(&mut Tables) -> Vec<Span>,
) {
    let legs = |tables: &mut Tables| {
        vec![Leg::new(Aim::Release, extents(tables).into_iter().map(Span::start)).patient(patience)]
    };
    executor.run(Cause::Upkeep, legs).expect("releasing an extent cannot fail");
}

/// Calls `pin`. If that runs out of memory, it unpins what no loan is using, and calls it once more.
pub(super) fn with_pins_to_spare(executor: &Executor, pin: impl Fn() -> Result<()>) -> Result<()> {
    match pin() {
        Err(error) if error.kind() == ErrorKind::OutOfHostMemory => {
            release(executor, Span::EVERYTHING, LAST_RESORT);
            pin()
        }
        outcome => outcome,
    }
}
