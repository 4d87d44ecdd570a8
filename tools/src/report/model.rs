//! The report. Its fields are the keys of `--json`, and are kept as they are.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::AddAssign;

use serde::Serialize;
use uvm_runtime::internal::trace::record::{Answer, Fault, Place};

pub(super) const CHUNK: u64 = uvm_runtime::CHUNK_SIZE as u64;
pub(super) const LONGEST_STALLS: usize = 10;

#[derive(Debug, Serialize)]
pub(super) struct Report {
    pub(super) program: String,
    pub(super) pid: u32,
    pub(super) duration_ns: u64,
    pub(super) complete: bool,
    pub(super) dropped_records: u64,
    pub(super) warnings: Vec<String>,
    pub(super) totals: Totals,
    pub(super) stalls: Stalls,
    pub(super) processes: Vec<Process>,
    pub(super) headroom: Vec<Headroom>,
    pub(super) findings: Vec<Finding>,
    pub(super) buffers: Vec<Buffer>,
    pub(super) kernels: Vec<Kernel>,
    pub(super) lines: Vec<Line>,
    pub(super) longest_stalls: Vec<Stall>,
}

impl Report {
    /// Puts the dearest first in each list.
    pub(super) fn rank(&mut self) {
        self.findings.sort_by_key(|finding| Reverse(finding.time_lost_ns));
        self.buffers.sort_by_key(|row| row.paging.rank());
        self.kernels.sort_by_key(|row| (row.paging.rank(), Reverse(row.duration_ns)));
        self.lines.sort_by_key(|row| row.paging.rank());
        self.longest_stalls.sort_by_key(|stall| Reverse(stall.stall_ns));
    }
}

/// One trace's share of a report.
#[derive(Debug, Serialize)]
pub(super) struct Process {
    pub(super) program: String,
    pub(super) pid: u32,
    pub(super) duration_ns: u64,
    #[serde(flatten)]
    pub(super) paging: Paging,
}

/// What better eviction could save on one device.
#[derive(Debug, Serialize)]
pub(super) struct Headroom {
    /// Its place in [`Report::processes`].
    pub(super) process: usize,
    pub(super) device: String,
    pub(super) capacity: u64,
    pub(super) bytes_to_device: u64,
    /// No policy could have brought in less.
    pub(super) least_bytes_to_device: u64,
    /// Empty unless every launch names its ranges.
    pub(super) curve: Vec<Point>,
}

#[derive(Debug, Serialize)]
pub(super) struct Point {
    pub(super) capacity: u64,
    pub(super) least_bytes_to_device: u64,
}

/// As [`uvm_runtime::Counters`], over all the runtimes.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(super) struct Totals {
    pub(super) faults: u64,
    pub(super) device_faults: u64,
    pub(super) remap_faults: u64,
    pub(super) in_place_faults: u64,
    pub(super) thrash_faults: u64,
    pub(super) migrations: u64,
    pub(super) bytes_to_device: u64,
    pub(super) bytes_between_devices: u64,
    pub(super) bytes_to_host: u64,
    pub(super) evictions: u64,
    pub(super) peak_device_bytes: u64,
    pub(super) bytes_in_place: u64,
}

impl Totals {
    pub(super) fn fault(&mut self, fault: &Fault) {
        self.faults += 1;
        self.device_faults += u64::from(fault.side != Place::HOST);
        self.remap_faults += u64::from(fault.answer == Answer::Remapped);
        self.in_place_faults +=
            u64::from(matches!(fault.answer, Answer::InPlace | Answer::Guarded));
        self.thrash_faults += u64::from(fault.answer == Answer::Guarded);
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, more: Self) {
        self.faults += more.faults;
        self.device_faults += more.device_faults;
        self.remap_faults += more.remap_faults;
        self.in_place_faults += more.in_place_faults;
        self.thrash_faults += more.thrash_faults;
        self.migrations += more.migrations;
        self.bytes_to_device += more.bytes_to_device;
        self.bytes_between_devices += more.bytes_between_devices;
        self.bytes_to_host += more.bytes_to_host;
        self.evictions += more.evictions;
        self.peak_device_bytes = self.peak_device_bytes.max(more.peak_device_bytes);
        self.bytes_in_place = self.bytes_in_place.saturating_add(more.bytes_in_place);
    }
}

#[derive(Debug, Serialize)]
pub(super) struct Stalls {
    pub(super) total_ns: u64,
    pub(super) p50_ns: u64,
    pub(super) p90_ns: u64,
    pub(super) p99_ns: u64,
    pub(super) max_ns: u64,
    #[serde(skip)]
    pub(super) all_ns: Vec<u64>,
}

impl Stalls {
    pub(super) fn of(mut stalls: Vec<u64>) -> Self {
        stalls.sort_unstable();
        let rank = |percent: usize| (stalls.len() * percent).div_ceil(100).saturating_sub(1);
        let [p50_ns, p90_ns, p99_ns, max_ns] =
            [50, 90, 99, 100].map(|percent| stalls.get(rank(percent)).copied().unwrap_or(0));
        let total_ns = stalls.iter().copied().fold(0, u64::saturating_add);
        Self { total_ns, p50_ns, p90_ns, p99_ns, max_ns, all_ns: stalls }
    }
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    pub(super) kind: &'static str,
    pub(super) buffer: String,
    pub(super) time_lost_ns: u64,
    /// Copied for nothing, or too late.
    pub(super) bytes: u64,
    /// The source line that lost the most time to it.
    pub(super) source: Option<String>,
    pub(super) evidence: String,
    pub(super) advice: String,
    /// The source line at which to follow the advice.
    pub(super) line_to_edit: Option<String>,
    /// The place in [`Report::processes`] of the one that lost most.
    pub(super) process: usize,
}

/// What a buffer, a kernel or a source line cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub(super) struct Paging {
    pub(super) faults: u64,
    pub(super) stall_ns: u64,
    pub(super) bytes_to_device: u64,
    pub(super) bytes_to_host: u64,
    pub(super) bytes_in_place: u64,
    /// Of a buffer, those that it suffered. Otherwise those that it caused.
    pub(super) evictions: u64,
}

impl Paging {
    /// Sorts the dearest first.
    pub(super) fn rank(self) -> impl Ord {
        Reverse((self.stall_ns, self.bytes_to_device + self.bytes_to_host, self.bytes_in_place))
    }
}

impl AddAssign for Paging {
    fn add_assign(&mut self, more: Self) {
        self.faults += more.faults;
        self.stall_ns = self.stall_ns.saturating_add(more.stall_ns);
        self.bytes_to_device += more.bytes_to_device;
        self.bytes_to_host += more.bytes_to_host;
        self.bytes_in_place = self.bytes_in_place.saturating_add(more.bytes_in_place);
        self.evictions += more.evictions;
    }
}

/// The allocations that have one name, or else come from one source line.
#[derive(Debug, Default, Serialize)]
pub(super) struct Buffer {
    pub(super) name: String,
    /// Where the first was allocated.
    pub(super) source: String,
    pub(super) allocations: u64,
    /// The size of the largest.
    pub(super) bytes: u64,
    #[serde(flatten)]
    pub(super) paging: Paging,
}

/// The launches that have one name, or else come from one source line.
#[derive(Debug, Default, Serialize)]
pub(super) struct Kernel {
    pub(super) name: String,
    pub(super) source: String,
    pub(super) launches: u64,
    pub(super) duration_ns: u64,
    /// How many launches ended for each reason.
    pub(super) reasons: BTreeMap<String, u64>,
    #[serde(flatten)]
    pub(super) paging: Paging,
}

/// A place in the program that faulted, or asked for memory to move.
#[derive(Debug, Default, Serialize)]
pub(super) struct Line {
    /// `file:line`, or the best that is known instead.
    pub(super) source: String,
    pub(super) file: Option<String>,
    pub(super) line: Option<u32>,
    pub(super) function: Option<String>,
    #[serde(flatten)]
    pub(super) paging: Paging,
    /// The buffers that it faulted on or moved.
    pub(super) buffers: BTreeSet<String>,
    /// The buffers that had to make room for them.
    pub(super) evicted: BTreeSet<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Stall {
    /// Its place in [`Report::processes`].
    pub(super) process: usize,
    pub(super) stall_ns: u64,
    pub(super) time_ns: u64,
    pub(super) thread: u32,
    pub(super) side: Place,
    pub(super) write: bool,
    pub(super) buffer: String,
    pub(super) offset: u64,
    pub(super) source: String,
    pub(super) evicted: BTreeSet<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_the_nearest_rank() {
        let all = |s: Stalls| [s.p50_ns, s.p90_ns, s.p99_ns, s.max_ns, s.total_ns];
        assert_eq!(all(Stalls::of((1..=200).rev().collect())), [100, 180, 198, 200, 20100]);
        assert_eq!(all(Stalls::of(vec![7])), [7; 5]);
        assert_eq!(all(Stalls::of(Vec::new())), [0; 5]);
    }
}
