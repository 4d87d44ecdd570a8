//! Making the right touches fault on a device whose threads share the host's page table.
//!
//! A mapped chunk can be used by every thread. So before a kernel starts, the chunks that its device
//! has no copy of are parked, and when the last run ends, so are those that the host has no copy
//! of. Both cost time only for what was touched in between.

use std::sync::Arc;

use super::Engine;
use super::executor::Executor;
use super::planner::{Aim, Cause, Leg};
use super::tables::Tables;
use crate::policy::News;
use crate::{Chunk, Location, Residency, Span, ThreadId};

/// While this lives, the device's workers count as the device and its chunks may stay mapped.
#[derive(Debug)]
pub struct Run {
    engine: Arc<Engine>,
    device: Location,
}

/// Takes a thread off a device's roll when dropped.
struct Enlisted(Arc<Engine>, ThreadId);

impl Engine {
    /// Makes the calling thread a worker of `device`, until the result is dropped.
    pub fn enlist(self: &Arc<Self>, device: usize) -> impl Drop + use<> {
        let thread = ThreadId::current();
        _ = self.update(|tables| tables.runs.enlist(thread, Location::Device(device)));
        Enlisted(Arc::clone(self), thread)
    }

    /// Starts a run on `device`. Each kernel in it is announced with [`Run::prepare`].
    pub fn start_run(self: &Arc<Self>, device: usize) -> Run {
        let device = Location::Device(device);
        _ = self.update(|tables| tables.runs.start(device));
        Run { engine: Arc::clone(self), device }
    }
}

impl Run {
    /// Makes the device fault on the host's chunks, or if `narrow` on those of `arguments`, and maps
    /// the chunks of `arguments` that the device already has.
    pub fn prepare(&mut self, arguments: &[Span], narrow: bool) {
        if let Ok(executor) = self.engine.executor() {
            prepare(executor, self.device, arguments, narrow);
        }
    }
}

/// Failures are ignored: a chunk left mapped is reached in place, and one left parked faults.
pub(super) fn prepare(executor: &Executor, device: Location, arguments: &[Span], narrow: bool) {
    executor.allow_head_start();
    let is_ready = executor.settled(|tables| {
        announce(tables, device, arguments);
        let mut to_park = to_park(tables, device, arguments, narrow);
        to_park.next().or_else(|| to_map(tables, device, arguments).next()).is_none()
    });
    let legs = |tables: &mut Tables| {
        let park = Leg::new(Aim::Park, to_park(tables, device, arguments, narrow));
        vec![park, Leg::new(Aim::Map(device), to_map(tables, device, arguments))]
    };
    match is_ready {
        true => executor.advisers.deliver(),
        false => _ = executor.run(Cause::Upkeep, legs),
    }
}

/// Tells the policies of a kernel.
fn announce(tables: &mut Tables, device: Location, arguments: &[Span]) {
    let alone = tables.runs.next_kernel(device);
    let guard = tables.device_mut(device).and_then(|device| device.guard.as_mut());
    guard.filter(|_| alone).into_iter().for_each(|guard| guard.next_run());
    if arguments.iter().map(|span| span.len()).sum::<usize>() <= tables.ledger(device).capacity() {
        tables.outbox.news.extend(arguments.iter().map(|&span| (device, News::Used(span))));
    }
}

fn to_park(
    tables: &Tables,
    device: Location,
    arguments: &[Span],
    narrow: bool,
) -> impl Iterator<Item = Chunk> {
    let foreign =
        move |copies: Residency| copies.contains(Location::Host) && !copies.contains(device);
    let covered = if narrow { arguments } else { &[Span::EVERYTHING] };
    let on_host = covered.iter().flat_map(move |&span| tables.chunks.mapped(span, foreign));
    let unadvised =
        move |&chunk: &Chunk| !tables.hints.get(chunk).leaves_in_place(device, Location::Host);
    on_host.filter(unadvised).chain(of_idle_devices(tables))
}

fn to_map(tables: &Tables, device: Location, arguments: &[Span]) -> impl Iterator<Item = Chunk> {
    let named = arguments.iter().flat_map(|&span| tables.chunks.within(span));
    let parked =
        named.filter(move |(_, state)| state.mapping.is_none() && state.frame(device).is_some());
    parked.map(|(chunk, _)| chunk)
}

/// Parks the chunks that have copies only on devices which are not running.
pub(super) fn park_idle_devices(executor: &Executor) {
    // A chunk that will not move is reached in place, which is just as right.
    _ = executor.run(Cause::Upkeep, |tables| vec![idle_devices(tables)]);
}

pub(super) fn idle_devices(tables: &Tables) -> Leg {
    Leg::new(Aim::Park, of_idle_devices(tables))
}

fn of_idle_devices(tables: &Tables) -> impl Iterator<Item = Chunk> {
    let idle = tables.chunks.mapped(Span::EVERYTHING, |copies| tables.runs.are_idle(copies));
    idle.filter(|&chunk| tables.advised_place(chunk, Location::Host).is_none())
}

impl Drop for Run {
    fn drop(&mut self) {
        if let Ok(executor) = self.engine.executor() {
            let end = |tables: &mut Tables| {
                tables.runs.end(self.device);
                of_idle_devices(tables).next().is_some()
            };
            if executor.update(end) {
                park_idle_devices(executor);
            }
        }
    }
}

impl Drop for Enlisted {
    fn drop(&mut self) {
        _ = self.0.update(|tables| {
            tables.runs.dismiss(self.1);
            tables.progress.advanced(self.1);
        });
    }
}
