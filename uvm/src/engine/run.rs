//! Making the right touches fault on a device whose threads share the host's page table.
//!
//! When a run starts, the host's chunks are parked, so that the device's touches fault. When the
//! last run ends, the device's are parked, so that the host's do. Both cost time only for what was
//! touched in between.

use std::sync::Arc;

use super::Engine;
use crate::{Chunk, Location, Span, ThreadId};

/// While this lives, the device's workers count as the device and its chunks may stay mapped.
#[derive(Debug)]
pub struct Run {
    engine: Arc<Engine>,
    device: usize,
}

/// Takes a thread off a device's roll when dropped.
struct Enlisted(Arc<Engine>, ThreadId);

impl Engine {
    /// Makes the calling thread a worker of `device`, until the result is dropped.
    pub fn enlist(self: &Arc<Self>, device: usize) -> impl Drop + use<> {
        let thread = ThreadId::current();
        if let Ok(mut engine) = self.lock() {
            engine.workers.insert(thread, device);
        }
        Enlisted(Arc::clone(self), thread)
    }

    /// Starts a run on `device`. Each kernel in it is announced with [`Run::prepare`].
    pub fn start_run(self: &Arc<Self>, device: usize) -> Run {
        if let Ok(mut engine) = self.lock() {
            engine.pools[device].runs += 1;
        }
        Run { engine: Arc::clone(self), device }
    }

    /// Says that the calling thread is not stuck on the chunks that it last faulted on.
    pub fn note_progress(&self) {
        // Only a hint, so it is not worth waiting for.
        if let Some(mut state) = self.state.try_lock() {
            state.progress.advanced(ThreadId::current());
        }
    }
}

impl Run {
    /// Parks the host's chunks, only those of `arguments` if `narrow`, and maps the chunks of
    /// `arguments` that the device already has.
    ///
    /// Failures are ignored: a chunk left mapped is reached in place, and one left parked faults.
    pub fn prepare(&mut self, arguments: &[Span], narrow: bool) {
        let Ok(mut engine) = self.engine.lock() else { return };
        let side = Location::Device(self.device);
        engine.observe_pause();

        let pool = &mut engine.pools[self.device];
        if pool.runs == 1 {
            pool.epoch += 1;
            pool.guard.iter_mut().for_each(|guard| guard.next_run());
        }
        if arguments.iter().map(|span| span.len()).sum::<usize>() <= pool.budget.capacity() {
            arguments.iter().for_each(|&span| pool.policy.used(span));
        }

        let everything = [self.engine.space.span()];
        let on_host = &engine.exposed[Location::Host.slot()];
        let covered = if narrow { arguments } else { &everything };
        let mut mapped: Vec<Chunk> =
            covered.iter().flat_map(|span| on_host.range(span.range())).copied().collect();
        mapped.retain(|&chunk| !engine.hints.get(chunk).leaves_in_place(side, Location::Host));
        engine.park(mapped);
        engine.park_idle_devices();

        let named = arguments.iter().flat_map(|&span| engine.chunks_in(span));
        let ready =
            named.filter(|(_, state)| state.frame(side).is_some() && state.is_parked_and_free());
        let mut ready: Vec<Chunk> = ready.map(|(chunk, _)| chunk).collect();
        ready.sort_unstable();
        ready.dedup();
        _ = engine.map(side, &ready);
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let Ok(mut engine) = self.engine.lock() else { return };
        let pool = &mut engine.pools[self.device];
        pool.runs -= 1;
        pool.epoch += u64::from(pool.runs == 0);
        engine.park_idle_devices();
    }
}

impl Drop for Enlisted {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.0.lock() {
            engine.workers.remove(&self.1);
            engine.progress.advanced(self.1);
        }
    }
}
