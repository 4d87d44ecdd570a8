//! The record of what an engine did. Everything that is counted passes through here.

use serde::Serialize;

use crate::sys::uffd::Fault;
use crate::{CHUNK_SIZE, Location};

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
        }
    }
}

/// How a fault was answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    /// The chunk was copied to the toucher's side, or first created there.
    Fetched,
    /// The chunk was on the toucher's side already.
    Remapped,
    /// The toucher uses the chunk where it is.
    InPlace,
    /// As `InPlace`, because the device was thrashing.
    Guarded,
    /// Work that was already under way brought the chunk.
    Joined,
}

#[derive(Debug, Default)]
pub(crate) struct Journal {
    counters: Counters,
}

impl Journal {
    pub(crate) fn counters(&self) -> Counters {
        self.counters
    }

    pub(crate) fn fault(&mut self, _fault: &Fault, side: Location, answer: Answer) {
        let counters = &mut self.counters;
        counters.faults += 1;
        counters.device_faults += u64::from(side != Location::Host);
        counters.remap_faults += u64::from(answer == Answer::Remapped);
        counters.in_place_faults += u64::from(matches!(answer, Answer::InPlace | Answer::Guarded));
        counters.thrash_faults += u64::from(answer == Answer::Guarded);
    }

    pub(crate) fn migration(&mut self, from: Location, to: Location) {
        let (counters, bytes) = (&mut self.counters, CHUNK_SIZE as u64);
        counters.migrations += 1;
        if to == Location::Host {
            counters.bytes_to_host += bytes;
        } else {
            counters.bytes_to_device += bytes;
            counters.bytes_between_devices += if from == Location::Host { 0 } else { bytes };
        }
    }

    pub(crate) fn eviction(&mut self) {
        self.counters.evictions += 1;
    }

    pub(crate) fn occupancy(&mut self, chunks: usize) {
        let peak = &mut self.counters.peak_device_bytes;
        *peak = (*peak).max((chunks * CHUNK_SIZE) as u64);
    }
}
