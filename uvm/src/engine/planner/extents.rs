//! Changing what backs the extents of a GPU: its own memory, host memory in place, or nothing.
//!
//! No change is atomic, and a kernel that touched an extent halfway through one would end the
//! context. So an extent loses its backing only while no loan relies on that (invariant 8).

use std::time::Duration;

use super::Job;
use crate::engine::tables::{Goal, Need, Tables};
use crate::{Chunk, ErrorKind, Location, Result, Span};

/// A call that changes the backing of one extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Change {
    pub(crate) gpu: Location,
    pub(crate) extent: Span,
    pub(crate) kind: ChangeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ChangeKind {
    /// Give it GPU memory.
    Back,
    /// Take its GPU memory back.
    Retire,
    /// Stop reaching it in place, if the running kernels end within this time.
    Withdraw(Duration),
}

/// Whether a chunk's extent lets it go on to its goal.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub(super) enum Clearance {
    Granted,
    /// Never, as far as this job is concerned.
    Denied,
    /// Not until another job, or an eviction that has just been added, is over.
    Later,
    /// Not until room has been made.
    Full,
    After(Change),
}

impl Job {
    /// What `chunk` needs before it can have a new frame at `to`.
    pub(super) fn clear_for_frame(
        &mut self,
        tables: &mut Tables,
        chunk: Chunk,
        to: Location,
        patience: Duration,
    ) -> Clearance {
        let Some(device) = tables.device(to) else { return Clearance::Granted };
        let extent = tables.extent(chunk, to);
        let change = |extent, kind| Clearance::After(Change { gpu: to, extent, kind });
        let in_place = device.ledger.is_in_place(extent);
        if tables.reservations.reaches_in_place(to, extent) || (in_place && self.kernels_persist) {
            return Clearance::Denied;
        }
        match device.ledger.need(extent) {
            Need::Nothing => Clearance::Granted,
            Need::Patience => Clearance::Later,
            Need::Eviction => Clearance::Full,
            _ if in_place => self.withdrawal(tables, to, extent, patience),
            Need::Backing => change(extent, ChangeKind::Back),
            Need::Retirement(idle) => change(idle, ChangeKind::Retire),
        }
    }

    /// What `chunk` needs before `gpu` can reach it in place: no chunk of its extent may be resident.
    pub(super) fn clear_for_anchor(
        &mut self,
        tables: &mut Tables,
        chunk: Chunk,
        gpu: Location,
    ) -> Clearance {
        let extent = tables.extent(chunk, gpu);
        assert!(!tables.reservations.keeps_resident(gpu, extent), "a loan relies on the extent");
        let ledger = tables.ledger(gpu);
        if ledger.is_changing(extent) {
            return Clearance::Later;
        } else if ledger.is_idle(extent) {
            return Clearance::After(Change { gpu, extent, kind: ChangeKind::Retire });
        }
        let residents: Vec<_> = ledger.residents().range(extent.range()).copied().collect();
        if residents.is_empty() {
            ledger.put_in_place(extent);
            return Clearance::Granted;
        }
        for resident in residents {
            if !tables.chunks.get(resident).busy {
                self.evict(tables, resident, gpu);
            }
        }
        Clearance::Later
    }

    /// The change that leaves the extent which begins with `chunk` unbacked, if it is idle or in
    /// place, and no loan needs it.
    pub(super) fn clear_for_release(
        &mut self,
        tables: &mut Tables,
        chunk: Chunk,
        gpu: Location,
        patience: Duration,
    ) -> Clearance {
        let ledger = tables.ledger(gpu);
        let Some(extent) = ledger.releasable(chunk.into()).next() else { return Clearance::Denied };
        if ledger.is_changing(extent) {
            Clearance::Later
        } else if ledger.is_idle(extent) {
            Clearance::After(Change { gpu, extent, kind: ChangeKind::Retire })
        } else if self.kernels_persist || tables.reservations.reaches_in_place(gpu, extent) {
            Clearance::Denied
        } else {
            self.withdrawal(tables, gpu, extent, patience)
        }
    }

    fn withdrawal(
        &mut self,
        tables: &mut Tables,
        gpu: Location,
        extent: Span,
        patience: Duration,
    ) -> Clearance {
        self.release_homeless(tables);
        if tables.chunks.within(extent).any(|(_, state)| state.busy && state.anchor.is_some()) {
            return Clearance::Later;
        }
        Clearance::After(Change { gpu, extent, kind: ChangeKind::Withdraw(patience) })
    }

    /// Leads `chunk` off `device`.
    pub(super) fn evict(&mut self, tables: &mut Tables, chunk: Chunk, device: Location) {
        // A duplicate is gone at once, and nothing would land to show it.
        self.replan |= self.admit(tables, chunk, Goal::Evicted(device)).is_none();
    }

    /// Records whether `change` was made.
    pub(super) fn changed(
        &mut self,
        tables: &mut Tables,
        Change { gpu, extent, kind }: Change,
        made: Result<bool>,
    ) {
        let done = made == Ok(true);
        tables.ledger(gpu).end_change(extent, kind == ChangeKind::Back && done);
        tables.announce();
        if let ChangeKind::Withdraw(_) = kind {
            self.kernels_persist = !done;
            for chunk in anchored(tables, extent) {
                tables.chunks.update(chunk, |state| state.busy = false);
                done.then(|| tables.drop_anchor(chunk));
            }
            done.then(|| tables.ledger(gpu).withdraw(extent));
        }
        match made {
            // The job goes on with the memory that the pool has already.
            Err(error) if error.kind() == ErrorKind::OutOfDeviceMemory => {
                tables.ledger(gpu).squeeze()
            }
            Err(error) => self.fail(error),
            Ok(_) => {}
        }
    }
}

impl Change {
    /// Keeps other jobs off the extent until the change is over. A withdrawal also makes the
    /// anchored chunks busy, so that no loan finds them ready and no copy goes into their anchors.
    pub(super) fn begin(self, tables: &mut Tables) {
        tables.ledger(self.gpu).begin_change(self.extent);
        if let ChangeKind::Withdraw(_) = self.kind {
            for chunk in anchored(tables, self.extent) {
                tables.chunks.update(chunk, |state| state.busy = true);
            }
        }
    }
}

fn anchored(tables: &Tables, extent: Span) -> Vec<Chunk> {
    let chunks = tables.chunks.within(extent);
    chunks.filter(|(_, state)| state.anchor.is_some()).map(|(chunk, _)| chunk).collect()
}
