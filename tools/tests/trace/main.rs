//! The tracer from end to end: recording, `uvm trace` and `uvm report`.

#![allow(unsafe_code)]

mod command;
mod findings;
mod headroom;
mod input;
mod job;
mod page;
mod recording;
mod sources;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;
use uvm_runtime::{Builder, CHUNK_SIZE, Counters, Managed, Runtime, ThreadDevice};
use uvm_tests::WORDS;

const UVM: &str = env!("CARGO_BIN_EXE_uvm");
const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/trace");

/// A trace in a directory of its own.
struct Trace {
    directory: TempDir,
    path: PathBuf,
}

impl Trace {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        Self { path: directory.path().join("trace.jsonl"), directory }
    }

    fn with(contents: impl AsRef<[u8]>) -> Self {
        let trace = Self::new();
        fs::write(&trace.path, contents).unwrap();
        trace
    }

    /// Records `program`, and gives its runtime's last counters too.
    fn of(builder: Builder, program: impl FnOnce(&Runtime)) -> (Self, Counters) {
        let trace = Self::new();
        let rt = builder.trace(&trace.path).build().unwrap();
        program(&rt);
        (trace, rt.counters())
    }

    fn beside(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// `uvm` with `args`, in the trace's directory.
    fn uvm(&self, args: &[&str]) -> Command {
        let mut command = Command::new(UVM);
        command.args(args).current_dir(&self.directory);
        command
    }

    fn report(&self, options: &[&str]) -> Output {
        self.uvm(&["report", "trace.jsonl"]).args(options).output().unwrap()
    }

    fn json(&self) -> Value {
        json_of(&self.path)
    }

    /// The records of one type.
    fn records(&self, kind: &str) -> Vec<Value> {
        let text = fs::read_to_string(&self.path).unwrap();
        let records = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        records.filter(|record| record["type"] == kind).collect()
    }
}

fn json_of(trace: &Path) -> Value {
    let output = Command::new(UVM).args(["report", "--json"]).arg(trace).output().unwrap();
    serde_json::from_str(&stdout(output)).unwrap()
}

/// What a command that succeeded printed.
#[track_caller]
fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}: {}", output.status, stderr(&output));
    String::from_utf8(output.stdout).unwrap()
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

fn fixture() -> String {
    fs::read_to_string(format!("{HERE}/fixtures/version-1.jsonl")).unwrap()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

/// The text under `key` in each of `rows`.
fn column<'a>(rows: &'a Value, key: &str) -> Vec<&'a str> {
    items(rows).iter().map(|row| row[key].as_str().unwrap()).collect()
}

/// The one of `rows` that has `value` under `key`.
#[track_caller]
fn row<'a>(rows: &'a Value, key: &str, value: &str) -> &'a Value {
    let found = items(rows).iter().find(|row| row[key] == value);
    found.unwrap_or_else(|| panic!("no {key} is {value}: {rows:#}"))
}

/// A device of `chunks` chunks. With one worker no fault is served after its kernel has ended, so
/// counts are exact.
fn device(chunks: usize) -> Builder {
    Runtime::builder().device(ThreadDevice::new(chunks * CHUNK_SIZE).workers(1)).read_ahead(0)
}

/// `chunks` chunks of ones on the host.
fn named(rt: &Runtime, name: &str, chunks: usize) -> Managed<u64> {
    let buffer = rt.alloc_with(chunks * WORDS, |_| 1).unwrap();
    rt.set_name(&buffer, name).unwrap();
    buffer
}

/// Reads a word of each chunk.
fn read(words: &[u64]) {
    words.iter().step_by(WORDS).for_each(|word| _ = std::hint::black_box(*word));
}

/// A kernel that reads a word of each chunk, and does not say so.
fn read_on_device(rt: &Runtime, words: &[u64]) {
    rt.stream(0).unwrap().scope(|s| _ = s.launch(1, |_, _| read(words))).unwrap();
}

/// A kernel that changes a word of each chunk, and says so.
fn bump_on_device(rt: &Runtime, words: &mut [u64]) {
    let stream = rt.stream(0).unwrap();
    let launch = uvm_runtime::Launch::named("bump");
    stream
        .scope(|s| _ = s.launch_with(launch, s.lend(words).tiles(WORDS), |_, tile| tile[99] += 1))
        .unwrap();
}
