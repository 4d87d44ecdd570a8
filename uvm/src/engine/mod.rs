//! One runtime's memory: the state of its chunks, and everything that moves them.
//!
//! | Part | Job |
//! |---|---|
//! | [`tables`] | What is known: chunk states, capacity, reservations and runs |
//! | [`planner`] | From a job and the tables to the next action. It does nothing else |
//! | [`executor`] | Owns the lock, and takes the planner's actions outside it |
//! | [`fault`], [`ahead`], [`reserve`], [`run`], [`housekeeper`] | Turn what happens into jobs |
//! | [`allocation`], [`requests`] | The handles and calls that `uvm-runtime` uses |
//! | [`plain`] | Memory that only the GPU reaches, which shares its capacity with the chunks |
//!
//! A fault goes from the service to [`fault`], which decides where the chunk should be, and from
//! there to the [`executor`] and its [`planner`]. A prefetch starts in [`requests`] instead.

mod ahead;
mod allocation;
mod executor;
mod fault;
mod housekeeper;
#[cfg(all(test, feature = "loom"))]
mod models;
pub mod plain;
mod planner;
mod requests;
mod reserve;
#[cfg(test)]
mod rig;
mod run;
mod setup;
mod tables;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use self::allocation::{Allocation, Piece, Placement};
use self::executor::Executor;
pub use self::requests::{Borrower, Hold, Loan, Prefetch};
pub use self::run::Run;
use self::tables::Tables;
use crate::pages::Fault;
use crate::space::{Owner, Space};
use crate::sys::thread::forked;
use crate::trace::Tracer;
use crate::{Counters, DeviceInfo, Faults, Location, Mover, Result, ThreadId, fail};

/// The memory manager of one runtime.
pub struct Engine {
    space: &'static Space,
    mover: Mover,
    devices: Vec<DeviceInfo>,
    policy_failures: Arc<AtomicU64>,
    executor: Arc<Executor>,
}

impl Engine {
    /// The devices, in the order that they are numbered.
    pub fn devices(&self) -> &[DeviceInfo] {
        &self.devices
    }

    /// The mover in use.
    pub fn mover(&self) -> Mover {
        self.mover
    }

    /// How the process hears of touches.
    pub fn faults(&self) -> Faults {
        self.space.faults().kind()
    }

    /// The addresses that the process has reserved.
    pub fn addresses(&self) -> Range<usize> {
        self.space.span().addresses()
    }

    /// Whether the faults of system calls go unserved, as they do for ordinary users.
    pub fn is_user_mode_only(&self) -> bool {
        self.space.is_user_mode_only()
    }

    /// What has happened so far.
    pub fn counters(&self) -> Counters {
        let count = |executor: &Executor| executor.settled(|tables| tables.journal.counters());
        let mut counters = self.executor().map(count).unwrap_or_default();
        counters.policy_failures = self.policy_failures.load(Ordering::Relaxed);
        counters
    }

    /// Where its events are recorded.
    pub fn tracer(&self) -> &Tracer {
        &self.executor.tracer
    }

    /// Says that the calling thread is not stuck on the chunks that it last faulted on.
    pub fn note_progress(&self) {
        // This is only a hint, so it is not worth waiting for.
        self.executor.try_update(|tables| tables.progress.advanced(ThreadId::current()));
    }

    /// Fails unless `location` exists.
    pub fn check_location(&self, location: Location) -> Result<()> {
        if matches!(location, Location::Device(device) if device >= self.devices.len()) {
            fail!(InvalidValue, "there is no {location}: the runtime has {}", self.devices.len());
        }
        Ok(())
    }

    /// Fails in a forked child, where nothing of the engine may be used.
    #[inline]
    pub fn check_process() -> Result<()> {
        if forked() {
            fail!(
                InvalidOperation,
                "managed memory does not survive fork: start the child with exec or spawn"
            );
        }
        Ok(())
    }

    fn executor(&self) -> Result<&Executor> {
        Self::check_process().map(|()| &*self.executor)
    }

    fn update<R>(&self, change: impl FnOnce(&mut Tables) -> R) -> Result<R> {
        Ok(self.executor()?.update(change))
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("devices", &self.devices).finish_non_exhaustive()
    }
}

impl Owner for Executor {
    fn serve(&self, fault: Fault) {
        fault::serve(self, fault);
    }
}
