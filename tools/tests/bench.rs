//! `uvm bench`, from the outside. The cases check their own answers, and no test judges a time.

mod command;

use command::{json, unprivileged, uvm};
use serde_json::{Value, json};

/// The rows of `cases` at the smallest size.
fn rows(cases: &str, device: &str) -> Vec<Value> {
    let line = format!("bench {cases} --device {device} --size 64M --json");
    serde_json::from_value(json(&unprivileged(&line).output().unwrap(), 0)).unwrap()
}

fn targets(rows: &[Value]) -> Value {
    rows.iter().map(|row| json!([row["case"], row["target"]])).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_is_measured_on_memory_that_stays_on_the_host() {
    let rows = rows("in-place-read oversubscribed-launch oversubscribed-random ping-pong", "cuda");
    let expected = json!([
        ["in-place-read", { "at_least": 0.95 }],
        ["oversubscribed-launch", { "at_most": 1.15 }],
        ["oversubscribed-random", { "at_most": 0.85 }],
        ["ping-pong", { "at_most": 5.0 }],
    ]);
    assert_eq!(targets(&rows), expected);
    let filled = [1, 2].map(|row| rows[row]["details"]["first_launch_moved_mib"].as_f64());
    assert_eq!(filled, [Some(32.0), Some(16.0)]);
}

#[test]
fn small_blocks_take_little_more_memory_than_they_hold() {
    let rows = rows("small-allocations small-allocations-memory", "threads");
    assert_eq!(rows[0]["target"], json!({ "at_most": 10.0 }));
    assert_eq!(rows[1]["met"], true, "{}", rows[1]);
}

#[test]
fn a_case_for_a_gpu_is_refused_on_threads() {
    let output = uvm("bench ping-pong").output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && message.contains("does not apply"), "{output:?}");
}

#[test]
fn eviction_stays_near_the_optimum_on_every_pattern() {
    let row = &rows("patterns", "threads")[0];
    let [mean, worst] = [&row["ratio"], &row["spread"][1]].map(|ratio| ratio.as_f64().unwrap());
    // The figures move a little with the number of cores.
    assert!(mean < 1.6 && worst < 3.0, "{row}");
}
