//! The record of what an engine did. Everything that is counted passes through here, and is traced
//! by the same call, so a trace adds up to the counters.

#![allow(unsafe_code)]

use std::time::Duration;

use serde::Serialize;

use crate::device::Frame;
use crate::pages::Fault;
use crate::trace::record::{self, Answer, Cause, Event, Migration, Reason};
use crate::trace::{Faulting, Tracer, current_request, nanos};
use crate::{Access, CHUNK_SIZE, Chunk, Location, Span};

/// What a runtime has done since it was built.
///
/// Counts are exact while one side runs at a time. When the host and a thread device run at once,
/// each may reach the other's chunks without a fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counters {
    /// Faults served, from either side.
    pub faults: u64,
    /// Of `faults`, those taken by a device's threads.
    pub device_faults: u64,
    /// Of `faults`, those whose chunk was already on the right side and only had to be mapped.
    pub remap_faults: u64,
    /// Of `faults`, those answered by using the chunk where it was.
    pub in_place_faults: u64,
    /// Of `in_place_faults`, those that the thrash guard decided.
    pub thrash_faults: u64,
    /// Chunks copied from one pool to another. The first touch of a chunk copies nothing.
    pub migrations: u64,
    /// Bytes copied into any device's pool.
    pub bytes_to_device: u64,
    /// Of `bytes_to_device`, those that came from another device.
    pub bytes_between_devices: u64,
    /// Bytes copied into the host's pool.
    pub bytes_to_host: u64,
    /// Chunks put out of a device's pool to make room.
    pub evictions: u64,
    /// The most that any one device's pool has held.
    pub peak_device_bytes: u64,
    /// Questions that a custom policy did not answer, because it blocked or panicked.
    pub policy_failures: u64,
    /// Bytes that launches and loans have let a GPU reach on the host. A chunk counts once for each.
    pub bytes_in_place: u64,
}

impl Counters {
    /// What happened after `earlier` was read. `peak_device_bytes` stays the overall peak.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let rise = |field: fn(&Self) -> u64| field(self).saturating_sub(field(earlier));
        Self {
            faults: rise(|c| c.faults),
            device_faults: rise(|c| c.device_faults),
            remap_faults: rise(|c| c.remap_faults),
            in_place_faults: rise(|c| c.in_place_faults),
            thrash_faults: rise(|c| c.thrash_faults),
            migrations: rise(|c| c.migrations),
            bytes_to_device: rise(|c| c.bytes_to_device),
            bytes_between_devices: rise(|c| c.bytes_between_devices),
            bytes_to_host: rise(|c| c.bytes_to_host),
            evictions: rise(|c| c.evictions),
            peak_device_bytes: self.peak_device_bytes,
            policy_failures: rise(|c| c.policy_failures),
            bytes_in_place: rise(|c| c.bytes_in_place),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Journal {
    counters: Counters,
    tracer: Tracer,
    /// A copy whose release is implied by the migration that was just traced.
    departed: Option<(Chunk, Location)>,
}

impl Journal {
    pub(crate) fn new(tracer: Tracer) -> Self {
        Self { tracer, ..Self::default() }
    }

    pub(crate) fn counters(&self) -> Counters {
        self.counters
    }

    pub(crate) fn fault(
        &mut self,
        fault: &Fault,
        side: Location,
        answer: Answer,
        window: Span,
        traced: Option<Faulting>,
    ) {
        let counters = &mut self.counters;
        counters.faults += 1;
        counters.device_faults += u64::from(side != Location::Host);
        counters.remap_faults += u64::from(answer == Answer::Remapped);
        counters.in_place_faults += u64::from(matches!(answer, Answer::InPlace | Answer::Guarded));
        counters.thrash_faults += u64::from(answer == Answer::Guarded);

        let Some(traced) = traced else { return };
        self.tracer.record(|| {
            Event::Fault(record::Fault {
                request: current_request(),
                thread: fault.thread.number(),
                side: side.into(),
                write: fault.access == Access::Write,
                address: fault.address as u64,
                stall: nanos(fault.received.elapsed()),
                answer,
                window: (address(window.start()), address(window.end())),
                pc: traced.origin.pc,
                stack: traced.origin.stack,
            })
        });
    }

    /// `chunk` has its first frame, at `to`.
    pub(crate) fn populate(&mut self, chunk: Chunk, to: Location) {
        let (address, to) = (address(chunk), to.into());
        self.tracer.record(|| Event::Populate { address, to, request: current_request() });
    }

    /// `chunk` has been copied. If it is a `duplicate`, the source keeps its copy.
    pub(crate) fn migration(
        &mut self,
        chunk: Chunk,
        [from, to]: [Location; 2],
        cause: Cause,
        duplicate: bool,
        took: Duration,
        sample: Option<u32>,
    ) {
        let (counters, bytes) = (&mut self.counters, CHUNK_SIZE as u64);
        counters.migrations += 1;
        if to == Location::Host {
            counters.bytes_to_host += bytes;
        } else {
            counters.bytes_to_device += bytes;
            counters.bytes_between_devices += if from == Location::Host { 0 } else { bytes };
        }

        self.tracer.record(|| {
            self.departed = (!duplicate).then_some((chunk, from));
            Event::Migration(Migration {
                address: address(chunk),
                from: from.into(),
                to: to.into(),
                cause,
                request: current_request(),
                duplicate,
                duration: nanos(took),
                sample,
            })
        });
    }

    /// `chunk` no longer has a frame at `from`.
    pub(crate) fn release(&mut self, chunk: Chunk, from: Location, evicted: bool) {
        self.counters.evictions += u64::from(evicted);
        if self.departed.take_if(|departed| *departed == (chunk, from)).is_none() {
            let (address, from) = (address(chunk), from.into());
            let event = || Event::Release { address, from, evicted, request: current_request() };
            self.tracer.record(event);
        }
    }

    /// A loan lets `device` reach `span` on the host.
    pub(crate) fn in_place(&mut self, span: Span, device: Location, reason: Reason) {
        let (address, bytes, device) = (address(span.start()), span.bytes() as u64, device.into());
        self.counters.bytes_in_place += bytes;
        self.tracer.record(|| Event::InPlace {
            address,
            bytes,
            device,
            reason,
            request: current_request(),
        });
    }

    pub(crate) fn occupancy(&mut self, chunks: usize) {
        let bytes = (chunks * CHUNK_SIZE) as u64;
        if bytes > self.counters.peak_device_bytes {
            self.counters.peak_device_bytes = bytes;
            self.tracer.record(|| Event::Peak { bytes });
        }
    }
}

fn address(chunk: Chunk) -> u64 {
    chunk.address() as u64
}

/// A hash of a few cache lines from all over `frame`. It lets a report see most of the writes that
/// caused no fault, and takes a small part of a copy's time.
///
/// # Safety
///
/// The frame is in CPU memory, full and parked.
pub(crate) unsafe fn sample(frame: Frame) -> u32 {
    const LINES: usize = 16;
    // Odd, so that the lines fall in different columns of an array and different sets of a cache.
    const STRIDE: usize = CHUNK_SIZE / LINES + 101 * 64;
    // SAFETY: each line is aligned and lies in the frame, which nobody writes.
    let line = |at| unsafe { frame.pointer().add(at * STRIDE).cast::<[u64; 8]>().read() };
    let mix =
        |hash: u64, word: u64| (hash.rotate_left(29) ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    // Each is a cache miss. Fetched before any is hashed, they overlap.
    let lines: [_; LINES] = std::hint::black_box(std::array::from_fn(line));
    (mix(lines.into_iter().flatten().fold(0, mix), 0) >> 32) as u32
}
