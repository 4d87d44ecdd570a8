//! What the library records, and for whom.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};
use uvm_runtime::trace::{self, Caller};
use uvm_runtime::{
    Access, Advice, CHUNK_SIZE, ErrorKind, Launch, Location, Runtime, Termination, ThreadDevice,
};
use uvm_tests::{Child, DEVICE, WORDS};

use crate::{Trace, bump_on_device, column, device, items, named, read, read_on_device, row};

/// Does a little of everything that is recorded, on a device of four chunks and one other.
fn everything(rt: &Runtime) {
    let (mut a, b, mut fresh) = (named(rt, "a", 6), named(rt, "b", 2), rt.zeroed(WORDS).unwrap());
    rt.advise(&b, Advice::ReadMostly).unwrap();
    read_on_device(rt, &b);
    bump_on_device(rt, &mut fresh);
    bump_on_device(rt, &mut a);
    rt.stream(1).unwrap().prefetch(&a[4 * WORDS..], Location::Device(1)).unwrap();
    drop(rt.device(0).unwrap().lend(&[((&b).into(), Access::Read)]).unwrap());
    read_on_device(rt, &b);
    a.discard(..WORDS).unwrap();
    drop(a.hold(..3 * WORDS).unwrap());
    rt.advise(&a, Advice::AccessedBy(0)).unwrap();
    read_on_device(rt, &a);
    read(&a);
}

fn two_devices() -> uvm_runtime::Builder {
    device(4).device(ThreadDevice::new(4 * CHUNK_SIZE).workers(1))
}

#[test]
#[ignore = "needs a GPU"]
fn what_a_gpu_reaches_in_place_is_traced_with_its_reason() {
    let (trace, counters) = Trace::of(Runtime::builder().cuda_device(CHUNK_SIZE), |rt| {
        let (held, large) = (named(rt, "held", 1), named(rt, "large", 3));
        let _hold = held.hold(..).unwrap();
        drop(rt.device(0).unwrap().lend_all().unwrap());
        read(&large);
    });
    let (report, mut reasons) = (trace.json(), trace.records("in-place"));
    reasons.sort_by_key(|record| record["address"].as_u64());
    assert_eq!(column(&json!(reasons), "reason"), ["hold", "capacity"]);
    assert_eq!(report["totals"]["bytes_in_place"], counters.bytes_in_place);
    let buffers =
        ["held", "large"].map(|name| &row(&report["buffers"], "name", name)["bytes_in_place"]);
    assert_eq!(buffers, [CHUNK_SIZE, 2 * CHUNK_SIZE]);
    assert!(crate::stdout(trace.report(&[])).contains("and 6 MiB reached in place"));
}

#[test]
fn the_totals_equal_the_counters_and_every_table_adds_up_to_them() {
    let (trace, counters) = Trace::of(two_devices(), everything);
    let (report, mut counters) = (trace.json(), json!(counters));
    counters.as_object_mut().unwrap().remove("policy_failures");
    assert_eq!(report["totals"], counters);
    for (key, count) in counters.as_object().unwrap() {
        assert!(
            count != 0 || key == "thrash_faults" || key == "bytes_in_place",
            "the program has no {key}"
        );
    }
    for table in ["buffers", "lines"] {
        for key in ["faults", "bytes_to_device", "bytes_to_host", "evictions"] {
            let sum: u64 = items(&report[table]).iter().map(|row| row[key].as_u64().unwrap()).sum();
            assert_eq!(counters[key], sum, "{key} of {table}");
        }
    }
    let in_kernels = items(&report["kernels"]).iter().map(|row| row["faults"].as_u64().unwrap());
    assert_eq!(counters["device_faults"], in_kernels.sum::<u64>());
    assert_eq!((&report["complete"], &report["warnings"]), (&json!(true), &json!([])));
}

#[test]
fn a_stall_is_tied_to_its_thread_its_buffer_and_what_it_evicted() {
    let (trace, _) = Trace::of(device(1), |rt| {
        let (victim, mut intruder) = (named(rt, "victim", 1), named(rt, "intruder", 1));
        rt.stream(0).unwrap().prefetch(&victim, DEVICE).unwrap();
        bump_on_device(rt, &mut intruder);
    });
    let (fault, report) = (&trace.records("fault")[0], trace.json());
    let eviction = trace.records("migration").into_iter().find(|it| it["cause"] == "eviction");
    assert_eq!(eviction.unwrap()["request"], fault["request"]);
    let stall = row(&report["longest_stalls"], "buffer", "intruder");
    assert_eq!(stall["thread"], trace.records("kernel")[0]["thread"]);
    assert_eq!((&stall["side"], &stall["offset"]), (&json!(0), &json!(99 * 8)));
    assert_eq!(stall["evicted"], json!(["victim"]));
    assert_eq!(row(&report["kernels"], "name", "bump")["evictions"], 1);
}

#[test]
fn kernels_have_their_names_and_reasons() {
    let (trace, _) = Trace::of(device(1), |rt| {
        let stream = rt.stream(0).unwrap();
        stream.launch(Launch::named("search"), 1, |_| ());
        stream.launch(Launch::named("search"), 1, |group| group.terminate(Termination::Success));
        stream.launch(Launch::named("check"), 1, |group| group.terminate(Termination::Failure));
        stream.synchronize().unwrap_err();
    });
    let kernels = &trace.json()["kernels"];
    let reasons = |name| &row(kernels, "name", name)["reasons"];
    assert_eq!(reasons("search"), &json!({ "completion": 1, "controlled-success": 1 }));
    assert_eq!(reasons("check"), &json!({ "controlled-failure": 1 }));
}

#[test]
fn calls_are_known_by_their_lines_unless_a_caller_is_given() {
    let mut lines = Vec::new();
    let (trace, _) = Trace::of(device(4), |rt| {
        assert!(trace::is_enabled());
        let (stream, arena) = (rt.stream(0).unwrap(), rt.arena());
        let (x, first) = (rt.alloc_from(&[1u8]).unwrap(), line!());
        let _y = rt.host_buffer::<u8>(1).unwrap();
        arena.alloc(1u8).unwrap();
        let _z = trace::with_caller(Caller::Source { file: "model.py".into(), line: 7 }, || {
            stream.prefetch(&x, DEVICE).unwrap().wait().unwrap();
            stream.launch(Launch::new(), 1, |_| ());
            rt.zeroed::<u8>(1).unwrap()
        });
        lines.extend((first..first + 3).map(|line| json!({ "file": file!(), "line": line })));
    });
    let sites = |kind| trace.records(kind).into_iter().map(|mut record| record["site"].take());
    let python = json!({ "file": "model.py", "line": 7 });
    lines.push(python.clone());
    assert_eq!(sites("allocation").collect::<Vec<_>>(), lines);
    assert_eq!(sites("batch").chain(sites("kernel")).collect::<Vec<_>>(), [python.clone(), python]);
}

#[test]
fn an_ordinary_users_runtimes_share_one_file_that_exit_completes() {
    // The child leaves by `exit`, so it must not make a directory.
    let trace = std::env::var_os("UVM_TRACE").is_none().then(Trace::new);
    let mut child = Child::new().unprivileged();
    if let Some(trace) = &trace {
        fs::set_permissions(&trace.directory, Permissions::from_mode(0o777)).unwrap();
        child = child.env("UVM_TRACE", &trace.path);
    }
    child.check(|| {
        assert!(!trace::is_enabled());
        for name in ["first", "second"] {
            let rt = device(1).trace("/overridden/by/the/environment").build().unwrap();
            bump_on_device(&rt, &mut named(&rt, name, 1));
            (name == "second").then(|| std::mem::forget(rt));
        }
    });
    let report = trace.unwrap().json();
    let mut names = column(&report["buffers"], "name");
    names.sort_unstable();
    assert_eq!((names, &report["complete"]), (vec!["first", "second"], &json!(true)));
    assert_ne!(report["longest_stalls"][0]["source"], "(unknown)");
}

#[test]
fn a_file_that_cannot_be_written_is_an_error_that_names_it() {
    for path in ["/no/such/directory/trace.jsonl", "/dev/full"] {
        let error = device(1).trace(path).build().unwrap_err();
        assert!(error.kind() == ErrorKind::Io && error.to_string().contains(path), "{error}");
    }
}

/// Passes on each event's fields, whenever `gate` is free.
struct Listener {
    gate: Arc<Mutex<()>>,
    events: Sender<BTreeMap<&'static str, String>>,
}

impl Subscriber for Listener {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "uvm::trace"
    }

    fn event(&self, event: &Event<'_>) {
        let (_open, mut fields) = (self.gate.lock(), BTreeMap::new());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            fields.insert(field.name(), format!("{value:?}"));
        });
        _ = self.events.send(fields);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn a_blocked_subscriber_stalls_neither_faults_nor_the_file_and_later_gets_the_same_records() {
    // Whether a call site is of interest is cached for the process.
    Child::new().check(|| {
        let (gate, (events, heard)) = (Arc::new(Mutex::new(())), mpsc::channel());
        let closed = gate.lock().unwrap();
        let listener = Listener { gate: Arc::clone(&gate), events };
        let (trace, _) =
            tracing::subscriber::with_default(listener, || Trace::of(two_devices(), everything));
        assert_eq!(trace.json()["complete"], true);
        assert!(heard.try_recv().is_err());
        drop(closed);

        let mut expected = Vec::new();
        for line in fs::read_to_string(&trace.path).unwrap().lines().skip(1) {
            let record: BTreeMap<String, Value> = serde_json::from_str(line).unwrap();
            let field = |(key, value): (String, Value)| match &*key {
                "type" => ("message".to_owned(), value.as_str().unwrap().to_owned()),
                _ => (key, value.to_string()),
            };
            let fields = record.into_iter().filter(|(_, value)| !value.is_null());
            expected.push(json!(fields.map(field).collect::<BTreeMap<_, _>>()).to_string());
        }
        let next = |_| json!(heard.recv_timeout(Duration::from_secs(300)).unwrap()).to_string();
        let mut events: Vec<_> = (0..expected.len()).map(next).collect();
        events.sort();
        expected.sort();
        assert_eq!(events, expected);
    });
}
