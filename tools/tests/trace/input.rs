//! `uvm report` on old, damaged, foreign and large files.

use std::fmt::Write;
use std::fs;

use serde_json::{Value, json};

use crate::{HERE, Trace, column, fixture, items, row, stderr, stdout};

/// Markup, a way out of a script, a terminal command and a change of direction.
pub(crate) const NASTY: &str = "</script><img src=x onerror=alert(1)>\u{1b}[2J\u{9b}\n\u{202e}`";

/// The fixture, in which a buffer with a finding and a kernel are named [`NASTY`].
pub(crate) fn nasty() -> Trace {
    let name = format!(r#""name":{}"#, json!(NASTY));
    Trace::with(fixture().replace(r#""name":"flag""#, &name).replace(r#""name":"relax""#, &name))
}

/// The fixture's first two lines, and `rounds` rounds of a fault and a migration over 4096 chunks.
pub(crate) fn long(rounds: u64) -> Trace {
    let mut text: String = fixture().split_inclusive('\n').take(2).collect();
    text += r#"{"type":"allocation","address":0,"bytes":8589934592,"managed":true,"site":7,"runtime":1}"#;
    for request in 0..rounds {
        let (address, to) = ((request % 4096) << 21, -((request / 4096 % 2) as i64));
        let common = format!(
            r#""request":{request},"address":{address},"time":{},"runtime":1"#,
            request * 9000
        );
        let from = -1 - to;
        write!(
            text,
            r#"
            {{"type":"migration","from":{from},"to":{to},"cause":"fault","duplicate":false,"duration":5,{common}}}
            {{"type":"fault","thread":1,"side":{to},"write":true,"stall":8,"answer":"fetched","window":[0,0],{common}}}"#
        )
        .unwrap();
    }
    Trace::with(text)
}

#[track_caller]
fn refusal(contents: impl AsRef<[u8]>) -> String {
    let output = Trace::with(contents).report(&[]);
    assert!(output.status.code() == Some(1) && output.stdout.is_empty(), "{output:?}");
    stderr(&output)
}

#[test]
fn a_version_1_trace_keeps_opening() {
    let trace = Trace::with(fixture());
    let report = trace.json();
    assert_eq!(
        report["totals"],
        serde_json::from_str::<Value>(
            &fs::read_to_string(format!("{HERE}/fixtures/version-1.totals.json")).unwrap()
        )
        .unwrap()
    );
    for (kind, buffer) in [
        ("capacity-thrash", "grid"),
        ("ping-pong", "flag"),
        ("missing-prefetch", "samples"),
        ("read-only-copied-back", "table"),
        ("wasted-prefetch", "spare"),
    ] {
        let found = |it: &Value| it["kind"] == kind && it["buffer"] == buffer;
        assert!(items(&report["findings"]).iter().any(found), "{kind}");
        assert!(stdout(trace.report(&[])).contains(&format!("{kind} in {buffer}: ")));
    }
    assert_eq!(report["complete"], true);
}

#[test]
fn line_ends_a_byte_order_mark_blank_lines_and_later_keys_change_nothing() {
    let (text, plain) = (fixture(), Trace::with(fixture()).json());
    for variant in [
        text.replace('\n', "\r\n"),
        format!("\u{feff}{text}"),
        format!("\n \n{}", text.replace('\n', "\n\r\n\t\n")),
        text.trim_end().to_owned(),
        text.replace("}\n", ",\"later\":[1]}\n"),
    ] {
        assert_eq!(Trace::with(variant).json(), plain);
    }
}

#[test]
fn a_trace_that_is_cut_short_is_reported_up_to_where_it_ends() {
    let text = fixture();
    let start = text.match_indices(r#"{"type":"fault""#).nth(10).unwrap().0;
    let line = text[..start].lines().count() + 1;
    for (rest, within_a_line) in
        [("", false), ("{\"ty", true), ("{\"type\":\"fault\",\n", true), ("\0\0\0", true)]
    {
        let trace = Trace::with(format!("{}{rest}", &text[..start]));
        let (report, warning) = (trace.json(), stderr(&trace.report(&["--html", "page.html"])));
        assert_eq!((&report["totals"]["faults"], &report["complete"]), (&json!(10), &json!(false)));
        assert!(warning.contains("warning: the trace is cut short"));
        assert_eq!(warning.contains(&format!("line {line}:")), within_a_line, "{warning}");
    }
}

#[test]
fn records_of_a_later_type_are_skipped_with_a_warning() {
    let report = Trace::with(fixture().replace("}\n", "}\n{\"type\":\"later\"}\n")).json();
    assert_eq!(report["totals"], Trace::with(fixture()).json()["totals"]);
    assert!(report["warnings"][0].as_str().unwrap().contains("skipped, the first in line 2"));
}

#[test]
fn later_answers_and_causes_still_count() {
    let later = fixture().replace("\"fetched\"", "\"later\"").replace("\"prefetch\"", "\"later\"");
    assert_eq!(Trace::with(later).json()["totals"], Trace::with(fixture()).json()["totals"]);
}

#[test]
fn dropped_records_are_reported() {
    let kept = fixture().replace(r#""type":"allocation""#, r#""type":"dropped","records":3"#);
    let report = Trace::with(kept).json();
    assert_eq!(report["dropped_records"], 3 * 5);
    assert!(report["warnings"][0].as_str().unwrap().starts_with("15 records could not be written"));
    assert_eq!(column(&report["buffers"], "source")[0], "(unknown)");
}

#[test]
fn what_is_not_a_trace_is_refused_with_the_cause_and_the_line() {
    let text = fixture();
    let header = text.split_inclusive('\n').next().unwrap();
    let after_header = |line: &str| text.replacen(header, &format!("{header}\n{line}\n"), 1);
    let lines = text.lines().count();
    for (contents, expected) in [
        (String::new(), "it is empty".to_owned()),
        ("name,size\nx,1\n".into(), "line 1: this is not a uvm trace".into()),
        ("\n{\"level\":\"info\"}\n".into(), "line 2: this is not a uvm trace".into()),
        ("[".repeat(100_000), "line 1: this is not a uvm trace".into()),
        (
            text.replacen("\"version\":1", "\"version\":2", 1),
            "line 1: the trace has format version 2".into(),
        ),
        (after_header("{\"type\":"), "line 3: this is not a trace record".into()),
        (
            after_header("{\"type\":\"free\"}"),
            "line 3: this is not a trace record: missing field `address`".into(),
        ),
        (after_header(&"x".repeat(17 << 20)), "line 3: it is too long".into()),
        (text.replace('\n', "\r"), "line 1: the header is not one line of JSON".into()),
        (text.repeat(2), format!("line {}: a second trace", lines + 1)),
    ] {
        let error = refusal(contents);
        assert!(error.contains(&format!("trace.jsonl: {expected}")), "{error}");
    }
    assert!(refusal(b"\xff\xfe{\0").contains("UTF-16"));
    assert!(refusal(b"\x1f\x8b\x08\0").contains("gunzip"));
    let endless = Trace::new().uvm(&["report", "/dev/zero"]).current_dir("/").output().unwrap();
    assert!(stderr(&endless).contains("line 1: it is too long"));
}

#[test]
fn absurd_numbers_crash_nothing() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..10 {
        let mut text = String::new();
        for (index, line) in fixture().lines().enumerate() {
            let mut record: Value = serde_json::from_str(line).unwrap();
            for (key, value) in record.as_object_mut().unwrap() {
                if index > 0 && value.is_number() && random.u8(..10) == 0 {
                    *value = match &**key {
                        "from" | "to" | "side" | "device" => json!(random.i8(..)),
                        "thread" | "runtime" | "sample" => json!(random.u32(..3)),
                        _ => json!([0, 1, u64::MAX - 1, u64::MAX][random.usize(..4)]),
                    };
                }
            }
            writeln!(text, "{record}").unwrap();
        }
        stdout(Trace::with(text).report(&["--html", "page.html", "--perfetto", "timeline.json"]));
    }
}

#[test]
fn names_stay_text_on_the_terminal_and_whole_in_json() {
    let trace = nasty();
    let text = stdout(trace.report(&[]));
    assert!(text.contains(r"</script><img src=x onerror=alert(1)>\u{1b}[2J\u{9b}\n\u{202e}"));
    assert!(!text.contains(['\u{1b}', '\u{9b}', '\u{202e}']));
    assert_eq!(row(&trace.json()["findings"], "kind", "ping-pong")["buffer"], NASTY);
    assert!(!refusal(fixture().replace("true", &json!(NASTY).to_string())).contains('\u{1b}'));
}

#[test]
fn a_report_never_overwrites_its_trace() {
    let trace = Trace::with(fixture());
    for option in ["--html", "--perfetto"] {
        assert!(stderr(&trace.report(&[option, "./trace.jsonl"])).contains("is the trace itself"));
    }
    assert_eq!(fs::read_to_string(&trace.path).unwrap(), fixture());
}

#[test]
fn two_outputs_never_share_a_file() {
    let trace = Trace::with(fixture());
    for (html, perfetto) in [("./x", "x"), ("-", "/dev/stdout")] {
        let output = trace.report(&["--html", html, "--perfetto", perfetto]);
        assert!(stderr(&output).contains("the same file"), "{output:?}");
    }
    assert!(stderr(&trace.report(&["--html", "-", "--json"])).contains("standard output"));
}

#[test]
fn a_dash_is_standard_input_or_output() {
    let trace = Trace::with(fixture());
    let piped = |args: &[&str]| {
        trace.uvm(args).stdin(fs::File::open(&trace.path).unwrap()).output().unwrap()
    };
    assert_eq!(stdout(piped(&["report", "-"])), stdout(trace.report(&[])));
    assert!(stderr(&piped(&["report", "-", "--html", "trace.jsonl"])).contains("the trace itself"));
    stdout(trace.report(&["--html", "page.html"]));
    let page = fs::read_to_string(trace.beside("page.html")).unwrap();
    assert!(stdout(trace.report(&["--html", "-"])) == page && !trace.beside("-").exists());
}

#[test]
fn without_a_trace_it_says_how_to_record_one() {
    assert!(stderr(&Trace::new().uvm(&["report"]).output().unwrap()).contains("`uvm trace -- "));
}

#[test]
fn the_perfetto_timeline_has_every_fault_kernel_and_byte() {
    let trace = Trace::with(fixture());
    stdout(trace.report(&["--perfetto", "timeline.json"]));
    let timeline: Value =
        serde_json::from_slice(&fs::read(trace.beside("timeline.json")).unwrap()).unwrap();
    let events = |key: &'static str, value: &'static str| {
        items(&timeline["traceEvents"]).iter().filter(move |event| event[key] == value)
    };
    let bytes = |event: &Value| event["args"]["bytes"].as_u64().unwrap();
    assert_eq!(events("cat", "fault").count(), trace.records("fault").len());
    assert_eq!(events("cat", "kernel").count(), trace.records("kernel").len());
    assert_eq!(
        events("ph", "b").map(bytes).sum::<u64>() >> 21,
        trace.records("migration").len() as u64
    );
    assert_eq!(events("ph", "b").count(), events("ph", "e").count());
    assert_eq!(
        events("name", "device 0").map(bytes).max(),
        trace.json()["totals"]["peak_device_bytes"].as_u64()
    );
}

#[test]
fn a_long_trace_is_counted_exactly_and_its_page_stays_small() {
    let trace = long(220_000);
    let report: Value =
        serde_json::from_str(&stdout(trace.report(&["--json", "--html", "page.html"]))).unwrap();
    assert_eq!([&report["totals"]["faults"], &report["totals"]["migrations"]], [220_000; 2]);
    assert!(fs::metadata(trace.beside("page.html")).unwrap().len() < 5 << 20);
}

#[test]
fn a_fault_that_is_recorded_after_its_kernel_has_ended_is_still_the_kernels() {
    let mut records: Vec<String> = fixture().lines().map(String::from).collect();
    for at in 1..records.len() - 1 {
        let is = |at: usize, text| records[at].contains(text);
        if is(at, r#""type":"fault""#) && is(at + 1, r#""type":"done""#) && !is(at, "late") {
            records[at] = records[at].replacen('{', r#"{"late":1,"#, 1);
            records.swap(at, at + 1);
        }
    }
    let late = records.join("\n");
    assert!(late.contains("late"));
    assert_eq!(Trace::with(late).json()["kernels"], Trace::with(fixture()).json()["kernels"]);
}

#[test]
fn a_fault_that_is_recorded_after_its_buffer_was_freed_is_still_the_buffers() {
    let text = fixture();
    let mut records: Vec<&str> = text.lines().collect();
    let fault =
        records.remove(records.iter().rposition(|it| it.contains(r#""type":"fault""#)).unwrap());
    records
        .insert(records.iter().rposition(|it| it.contains(r#""type":"free""#)).unwrap() + 1, fault);
    assert_eq!(
        Trace::with(records.join("\n")).json()["buffers"],
        Trace::with(&text).json()["buffers"]
    );
}
