//! The timeline in the JSON trace event format, which Perfetto opens.

use std::collections::HashMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use super::model::{CHUNK, Report};
use super::timeline::Timeline;

/// The format calls its groups of tracks processes.
const GROUPS: [&str; 4] = ["Kernels and requests", "Faults", "Copies", "Pools"];

pub(super) fn write(
    report: &Report,
    timelines: &[Timeline],
    out: &mut impl Write,
) -> io::Result<()> {
    write!(out, r#"{{"otherData":{},"traceEvents":["#, json!({ "program": report.program }))?;
    let mut separator = "\n";
    let mut event = |event: Value| {
        out.write_all(std::mem::replace(&mut separator, ",\n").as_bytes())?;
        serde_json::to_writer(&mut *out, &event).map_err(io::Error::from)
    };
    for (index, (process, timeline)) in report.processes.iter().zip(timelines).enumerate() {
        let groups = std::array::from_fn(|group| index * GROUPS.len() + group + 1);
        let of = if timelines.len() > 1 {
            format!(" of process {}", process.pid)
        } else {
            String::new()
        };
        for (name, pid) in GROUPS.into_iter().zip(groups) {
            let args = json!({ "name": format!("{name}{of}") });
            event(json!({ "ph": "M", "name": "process_name", "pid": pid, "args": args }))?;
        }
        events(timeline, groups, &mut event)?;
    }
    writeln!(out, "\n]}}")
}

fn events(
    timeline: &Timeline,
    [requests, faults, copies, pools]: [usize; GROUPS.len()],
    mut event: impl FnMut(Value) -> io::Result<()>,
) -> io::Result<()> {
    let source = |id: super::symbols::SourceId| &timeline.sources[id.0 as usize];
    for it in &timeline.requests {
        event(json!({
            "ph": "X", "pid": requests, "tid": it.thread, "cat": it.kind,
            "name": it.name.as_deref().unwrap_or(it.kind),
            "ts": micros(it.start), "dur": micros(it.end - it.start),
            "args": { "source": source(it.source) },
        }))?;
    }
    // Slices on one track must not overlap, but a woken thread can fault again before its last
    // fault is recorded.
    let mut free_from = HashMap::new();
    for it in &timeline.faults {
        let free_from = free_from.entry(it.thread).or_insert(0);
        let start = it.start.max(*free_from);
        let end = it.start.saturating_add(it.stall).max(start);
        *free_from = end.saturating_add(1);
        event(json!({
            "ph": "X", "pid": faults, "tid": it.thread, "cat": "fault",
            "name": timeline.allocations[it.allocation].name,
            "ts": micros(start), "dur": micros(end - start),
            "args": {
                "side": it.side.location().to_string(), "write": it.write,
                "address": format!("{:#x}", it.address), "source": source(it.source),
                "evictions": it.evictions,
            },
        }))?;
    }
    for (id, it) in timeline.waves.iter().enumerate() {
        let name = format!("{} to {}", it.from.location(), it.to.location());
        for (phase, time) in [("b", it.start), ("e", it.end)] {
            event(json!({
                "ph": phase, "pid": copies, "tid": copies, "cat": "copy", "name": name,
                "id2": { "local": format!("{id:#x}") }, "ts": micros(time),
                "args": { "cause": it.cause, "bytes": u64::from(it.chunks) * CHUNK },
            }))?;
        }
    }
    for pool in &timeline.pools {
        // A wave lands in steps that are too close to tell apart.
        for close in pool.steps.chunk_by(|a, b| a.0 / 10_000 == b.0 / 10_000) {
            let (time, chunks) = close[close.len() - 1];
            event(json!({
                "ph": "C", "pid": pools, "name": pool.name, "ts": micros(time),
                "args": { "bytes": chunks * CHUNK },
            }))?;
        }
    }
    Ok(())
}

fn micros(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}
