//! Making the report, once every record has been played.

use std::collections::BTreeSet;

use uvm_runtime::internal::trace::record::Header;

use super::{Effects, Freed, Replay};
use crate::report::findings::{Case, Rivals};
use crate::report::model::{
    Finding, Headroom, Line, Paging, Process, Report, Stall, Stalls, Totals,
};
use crate::report::read::Gaps;
use crate::report::symbols::SourceId;
use crate::report::text::count;
use crate::report::timeline::{Timeline, Touch};

impl Replay {
    pub(in crate::report) fn finish(mut self, header: Header, gaps: Gaps) -> (Report, Timeline) {
        let ended = !self.runtimes.is_empty() && self.runtimes.values().all(|it| it.ended);
        let complete = gaps.cut_at.is_none() && (self.exited || ended);
        while let Some((&request, _)) = self.open.last_key_value() {
            self.end(request, None);
        }
        while let Some((&address, live)) = self.live.iter_mut().next() {
            if complete {
                live.chunks.end();
            }
            self.retire(address);
        }

        let (findings, headroom) = (self.findings(), self.headroom());
        let (stalls, totals) = (Stalls::of(std::mem::take(&mut self.stalls)), self.totals);
        let Totals { faults, bytes_to_device, bytes_to_host, bytes_in_place, evictions, .. } =
            totals;
        let stall_ns = stalls.total_ns;
        let paging =
            Paging { faults, stall_ns, bytes_to_device, bytes_to_host, bytes_in_place, evictions };
        let (program, pid) = (header.program.clone(), header.pid);
        let mut report = Report {
            processes: vec![Process { program, pid, duration_ns: self.now, paging }],
            headroom,
            program: header.program,
            pid: header.pid,
            duration_ns: self.now,
            complete,
            dropped_records: self.dropped,
            warnings: self.warnings(complete, gaps),
            findings,
            lines: self.lines.iter().map(|(&source, did)| self.line(source, did)).collect(),
            longest_stalls: self
                .longest
                .iter()
                .map(|(it, evicted)| self.stall(it, evicted))
                .collect(),
            totals,
            stalls,
            buffers: self.freed.into_values().map(|freed| freed.row).collect(),
            kernels: self.kernels.into_values().collect(),
        };
        report.rank();
        self.timeline.sources = self.sources.into_labels();
        (report, self.timeline)
    }

    fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for freed @ Freed { row: buffer, evidence, runtime, language } in self.freed.values() {
            let pools = self.runtimes.get(runtime).map_or(&[][..], |runtime| &runtime.pools);
            let (language, rivals, sources) = (*language, self.rivals_of(freed), &self.sources);
            findings.extend(Case { buffer, evidence, language, pools, rivals, sources }.findings());
        }
        findings
    }

    fn rivals_of(&self, buffer: &Freed) -> Rivals {
        let mut rivals = Rivals::default();
        // Only a buffer that comes back has rivals, and few do.
        if buffer.evidence.returns() == 0 {
            return rivals;
        }
        for Freed { row, evidence, runtime, .. } in self.freed.values() {
            if row.name != buffer.row.name && *runtime == buffer.runtime && evidence.arrivals > 0 {
                rivals.arrivals += evidence.arrivals;
                rivals.returns += evidence.returns();
                rivals.uses = rivals.uses.saturating_add(evidence.uses);
                rivals.largest = rivals.largest.max(row.bytes);
            }
        }
        rivals
    }

    fn headroom(&self) -> Vec<Headroom> {
        let mut headroom = Vec::new();
        for runtime in self.runtimes.values() {
            let names = self.timeline.pools.iter().skip(runtime.plotted_at + 1);
            for ((pool, demand), plotted) in runtime.pools.iter().zip(&runtime.demands).zip(names) {
                let (device, capacity) = (plotted.name.clone(), pool.capacity);
                if let Some([bytes_to_device, least_bytes_to_device]) = demand.bounds(capacity) {
                    let curve = demand.curve(capacity);
                    headroom.push(Headroom {
                        process: 0,
                        device,
                        capacity,
                        bytes_to_device,
                        least_bytes_to_device,
                        curve,
                    });
                }
            }
        }
        headroom
    }

    fn warnings(&self, complete: bool, Gaps { cut_at, unknown_at }: Gaps) -> Vec<String> {
        let at = cut_at.map(|line| format!(" in the middle of line {line}")).unwrap_or_default();
        let cut = format!(
            "the trace is cut short{at}: the program crashed, was killed or is still running. \
             This reports it up to where it ends"
        );
        let dropped = format!(
            "{} could not be written in time and had to be dropped, so the totals are too low \
             and findings may be wrong",
            count(self.dropped, "record")
        );
        let unknown = unknown_at.map(|line| {
            format!("records of unknown types were skipped, the first in line {line}: upgrade uvm")
        });
        let own = [(!complete).then_some(cut), (self.dropped > 0).then_some(dropped), unknown];
        own.into_iter().flatten().chain(self.sources.warnings()).collect()
    }

    fn names(&self, allocations: &BTreeSet<usize>) -> BTreeSet<String> {
        allocations.iter().map(|&id| self.timeline.allocations[id].name.clone()).collect()
    }

    fn line(&self, source: SourceId, effects: &Effects) -> Line {
        let source = &self.sources[source];
        let (file, line) = source.line.clone().unzip();
        Line {
            source: source.label.clone(),
            file,
            line,
            function: source.function.clone(),
            paging: effects.paging,
            buffers: self.names(&effects.touched),
            evicted: self.names(&effects.evicted),
        }
    }

    fn stall(&self, touch: &Touch, evicted: &BTreeSet<usize>) -> Stall {
        let allocation = &self.timeline.allocations[touch.allocation];
        Stall {
            process: 0,
            stall_ns: touch.stall,
            time_ns: touch.start,
            thread: touch.thread,
            side: touch.side,
            write: touch.write,
            buffer: allocation.name.clone(),
            offset: touch.address - allocation.address,
            source: self.sources[touch.source].label.clone(),
            evicted: self.names(evicted),
        }
    }
}
