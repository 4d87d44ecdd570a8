//! One report for the traces of several processes. Rows with one name are added up.

use std::cmp::Reverse;
use std::collections::btree_map::{BTreeMap, Entry};

use super::model::{LONGEST_STALLS, Report, Stalls};

/// Adds up the `reports` of single processes, of which there is at least one.
pub(super) fn merge(mut reports: Vec<Report>) -> Report {
    if reports.len() == 1 {
        return reports.remove(0);
    }
    let mut reports = reports.into_iter().enumerate().map(|(index, mut report)| {
        report.findings.iter_mut().for_each(|it| it.process = index);
        report.longest_stalls.iter_mut().for_each(|it| it.process = index);
        report.headroom.iter_mut().for_each(|it| it.process = index);
        for warning in &mut report.warnings {
            warning.insert_str(0, &format!("process {}: ", report.pid));
        }
        report
    });
    let mut job = reports.next().expect("there is a trace");
    let mut stalls = std::mem::take(&mut job.stalls.all_ns);
    for report in reports {
        job.duration_ns = job.duration_ns.max(report.duration_ns);
        job.complete &= report.complete;
        job.dropped_records = job.dropped_records.saturating_add(report.dropped_records);
        job.totals += report.totals;
        stalls.extend(report.stalls.all_ns);
        job.warnings.extend(report.warnings);
        job.processes.extend(report.processes);
        job.headroom.extend(report.headroom);
        job.findings.extend(report.findings);
        job.buffers.extend(report.buffers);
        job.kernels.extend(report.kernels);
        job.lines.extend(report.lines);
        job.longest_stalls.extend(report.longest_stalls);
    }
    job.stalls = Stalls::of(stalls);
    add_up_rows(&mut job);
    job.rank();
    job.longest_stalls.truncate(LONGEST_STALLS);
    job
}

fn add_up_rows(job: &mut Report) {
    // The first of each kind is kept, so its evidence is that of the process that lost most.
    job.findings.sort_by_key(|it| Reverse(it.time_lost_ns));
    add_up(
        &mut job.findings,
        |it| (it.kind, it.buffer.clone(), it.advice.clone()),
        |sum, more| {
            sum.time_lost_ns = sum.time_lost_ns.saturating_add(more.time_lost_ns);
            sum.bytes += more.bytes;
        },
    );
    for finding in &mut job.findings {
        let pid = job.processes[finding.process].pid;
        finding.evidence += &format!(" That is in process {pid}, which lost most to it.");
    }
    add_up(
        &mut job.buffers,
        |it| it.name.clone(),
        |sum, more| {
            sum.allocations += more.allocations;
            sum.bytes = sum.bytes.max(more.bytes);
            sum.paging += more.paging;
        },
    );
    add_up(
        &mut job.kernels,
        |it| it.name.clone(),
        |sum, more| {
            sum.launches += more.launches;
            sum.duration_ns = sum.duration_ns.saturating_add(more.duration_ns);
            more.reasons.into_iter().for_each(|(why, n)| *sum.reasons.entry(why).or_default() += n);
            sum.paging += more.paging;
        },
    );
    add_up(
        &mut job.lines,
        |it| it.source.clone(),
        |sum, more| {
            sum.buffers.extend(more.buffers);
            sum.evicted.extend(more.evicted);
            sum.paging += more.paging;
        },
    );
}

/// Leaves one of `rows` for each `key`, to which the later ones have been added.
fn add_up<T, K: Ord>(rows: &mut Vec<T>, key: impl Fn(&T) -> K, add: impl Fn(&mut T, T)) {
    let mut sums = BTreeMap::new();
    for row in rows.drain(..) {
        match sums.entry(key(&row)) {
            Entry::Vacant(entry) => _ = entry.insert(row),
            Entry::Occupied(entry) => add(entry.into_mut(), row),
        }
    }
    rows.extend(sums.into_values());
}
