//! One report for several processes.

use std::fs;

use serde_json::Value;

use crate::{Trace, fixture, items, row, stderr, stdout};

/// The fixture, beside `other.jsonl`: the same from process 7, cut short and with `flag` renamed.
pub(crate) fn pair() -> Trace {
    let (trace, text) = (Trace::with(fixture()), fixture());
    let mut header: Value = serde_json::from_str(text.lines().next().unwrap()).unwrap();
    header["pid"] = 7.into();
    let records: Vec<_> = text.lines().skip(1).take(190).collect();
    let other = format!("{header}\n{}\n", records.join("\n")).replace("\"flag\"", "\"done\"");
    fs::write(trace.beside("other.jsonl"), other).unwrap();
    trace
}

#[test]
fn a_job_adds_up_its_processes_and_gives_each_ones_share() {
    let trace = pair();
    let parts = [trace.json(), crate::json_of(&trace.beside("other.jsonl"))];
    let job: Value =
        serde_json::from_str(&stdout(trace.report(&["other.jsonl", "--json"]))).unwrap();
    let sum = |figure: &dyn Fn(&Value) -> &Value| -> u64 {
        parts.iter().map(|part| figure(part).as_u64().unwrap()).sum()
    };
    for key in ["faults", "migrations", "bytes_to_device", "bytes_to_host", "evictions"] {
        assert_eq!(job["totals"][key], sum(&|part| &part["totals"][key]), "{key}");
    }
    assert_eq!(job["stalls"]["total_ns"], sum(&|part| &part["stalls"]["total_ns"]));
    assert_eq!(
        row(&job["buffers"], "name", "grid")["faults"],
        sum(&|part| &row(&part["buffers"], "name", "grid")["faults"])
    );
    assert_eq!(
        row(&job["findings"], "kind", "capacity-thrash")["bytes"],
        sum(&|part| &row(&part["findings"], "kind", "capacity-thrash")["bytes"])
    );
    assert_eq!(row(&job["findings"], "buffer", "done")["process"], 1);
    for (process, part) in items(&job["processes"]).iter().zip(&parts) {
        assert_eq!(
            [&process["pid"], &process["faults"]],
            [&part["pid"], &part["totals"]["faults"]]
        );
    }
    assert_eq!(job["complete"], false);

    let output = trace.report(&["other.jsonl", "--perfetto", "timeline.json"]);
    assert!(stderr(&output).contains("warning: process 7: the trace is cut short"));
    assert!(stdout(output).contains("of all stalls"));
    let timeline = fs::read_to_string(trace.beside("timeline.json")).unwrap();
    assert!(timeline.contains("Faults of process 7"));
}

#[test]
fn no_trace_of_a_job_counts_twice_or_is_overwritten() {
    let trace = pair();
    assert!(stderr(&trace.report(&["other.jsonl", "./trace.jsonl"])).contains("given twice"));
    let output = trace.report(&["other.jsonl", "--html", "other.jsonl"]);
    assert!(stderr(&output).contains("is the trace itself"));
}
