//! Telling which kernel a fault belongs to.

use std::collections::VecDeque;

use uvm_runtime::internal::trace::record::{Fault, Place, Use};

use super::Open;

/// Requests whose ends were dropped pile up, and are not worth looking through.
const MOST_OPEN: usize = 256;
const MOST_ENDED: usize = 64;

/// The kernels that have ended lately. A fault is recorded after its thread has been woken, so its
/// kernel can end first.
#[derive(Default)]
pub(super) struct Ended(VecDeque<Open>);

impl Ended {
    pub(super) fn push(&mut self, kernel: Open) {
        self.0.truncate(MOST_ENDED - 1);
        self.0.push_front(kernel);
    }

    /// The kernel that took `fault` at the time `start`.
    pub(super) fn culprit<'a>(
        &'a self,
        running: impl Iterator<Item = &'a Open>,
        (runtime, fault, start): (u32, &Fault, u64),
    ) -> Option<&'a Open> {
        let ended = self.0.iter().filter(|it| it.is_on(runtime, fault.side));
        let candidates = ended.filter(|it| it.request.end >= start).chain(running);
        // Kernels that run at once share the workers, so the record cannot say whose fault it is.
        let names = |range: &Use| fault.address.wrapping_sub(range.address) < range.bytes;
        candidates.max_by_key(|it| {
            (
                it.request.start <= start,
                it.request.thread == fault.thread,
                it.ranges.iter().any(names),
            )
        })
    }
}

impl Open {
    fn is_on(&self, runtime: u32, device: Place) -> bool {
        (self.runtime, self.device) == (runtime, device)
    }
}

/// Those of the `open` requests that are kernels on `device`.
pub(super) fn running<'a>(
    open: impl DoubleEndedIterator<Item = &'a Open>,
    runtime: u32,
    device: Place,
) -> impl Iterator<Item = &'a Open> {
    let is_kernel = move |it: &&Open| it.is_on(runtime, device) && it.request.name.is_some();
    open.rev().take(MOST_OPEN).filter(is_kernel)
}
