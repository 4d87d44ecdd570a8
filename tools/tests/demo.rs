//! `uvm demo`, from the outside.

mod command;

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;
use std::process::{Command, Stdio};

use command::{json, unprivileged, uvm};
use serde_json::Value;
use tempfile::NamedTempFile;
use uvm_runtime::{CHUNK_SIZE, DEFAULT_BASE, KIB, MIB};

/// The report of a demo that must get its answer right.
#[track_caller]
fn verified(command: &mut Command) -> Value {
    let report = json(&command.arg("--json").output().unwrap(), 0);
    assert_eq!(report["verified"], true, "{report:#}");
    assert!(number(&report, "peak_device_bytes") <= number(&report, "device_memory"), "{report:#}");
    report
}

/// Checks that a demo is refused, with a message that contains `cause`.
#[track_caller]
fn refused(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{command:?}: {output:?}");
    assert!(message.contains(cause) && output.stdout.is_empty(), "{command:?}: {output:?}");
}

#[track_caller]
fn number(report: &Value, key: &str) -> usize {
    report[key].as_u64().unwrap_or_else(|| panic!("{key} is no number in {report:#}")) as usize
}

/// The bytes that reached the device. A GPU uses in place what does not fit, and so do workers
/// that find every frame busy.
fn reached(report: &Value) -> usize {
    let in_place =
        number(report, "bytes_in_place") + number(report, "in_place_faults") * CHUNK_SIZE;
    number(report, "bytes_to_device") + in_place
}

/// Checks that the data overflowed the pool: threads evicted some, or a GPU reached it in place.
#[track_caller]
fn overflowed(report: &Value) {
    let key = if report["device"] == "cuda" { "bytes_in_place" } else { "evictions" };
    assert!(number(report, key) > 0, "{key} in {report:#}");
}

/// A file that every user can read.
fn file(contents: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(contents.as_ref()).unwrap();
    file.as_file().set_permissions(Permissions::from_mode(0o644)).unwrap();
    file
}

/// `len` bytes of digits, with newlines at random among them.
fn text(len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..len).map(|_| b"0123456789\n"[random.usize(..11)]).collect()
}

fn newlines(text: &[u8]) -> usize {
    text.iter().filter(|&&byte| byte == b'\n').count()
}

/// Runs each of these on a thread device, and as an ignored test on a GPU.
macro_rules! on_each_device {
    ($($test:ident),* $(,)?) => {
        mod threads {
            $(#[test] fn $test() { super::$test("--device threads") })*
        }
        mod cuda {
            $(#[test] #[ignore = "needs a GPU"] fn $test() { super::$test("--device cuda") })*
        }
    };
}

on_each_device!(
    workloads_may_be_larger_than_the_device,
    a_device_of_one_chunk_is_enough,
    graphs_may_be_four_times_the_device,
    pagerank_finds_the_ranks_that_algebra_gives,
    bfs_takes_the_shortest_way_and_only_forwards,
    bfs_follows_a_hub_and_a_long_path,
    workloads_take_any_size,
    pingpong_moves_everything_on_every_turn,
    lines_counts_a_file_larger_than_the_device,
    search_finds_needles_across_tiles_and_chunks,
    search_stops_at_a_match_and_otherwise_runs_to_the_end,
    empty_input_has_no_lines_and_no_match,
);

fn workloads_may_be_larger_than_the_device(device: &str) {
    for workload in ["saxpy", "stencil", "list", "pingpong"] {
        let line = format!("demo {workload} --size 21M --device-memory 8M");
        let report = verified(&mut unprivileged(&format!("{line} {device}")));
        assert_eq!(number(&report, "size"), 21 * MIB);
        assert!(reached(&report) >= 21 * MIB, "{report:#}");
        assert!(number(&report, "faults") > 0, "{report:#}");
        overflowed(&report);
        let fitting = verified(&mut uvm(&format!("demo {workload} --size 21M")));
        assert_eq!((&fitting["result"], number(&fitting, "evictions")), (&report["result"], 0));
    }
}

fn workloads_take_any_size(device: &str) {
    for workload in ["saxpy", "stencil", "list", "pingpong"] {
        for size in [1, 17, 4 * MIB + 1] {
            let report = verified(&mut uvm(&format!("demo {workload} --size {size} {device}")));
            assert!((size..size + 16).contains(&number(&report, "size")), "{report:#}");
        }
    }
}

fn pingpong_moves_everything_on_every_turn(device: &str) {
    // A GPU's thrash guard would leave a few chunks on the host.
    let report = verified(&mut uvm(&format!("demo pingpong --size 12M {device}")));
    let moved = ["bytes_to_device", "bytes_to_host"].map(|key| number(&report, key));
    assert_eq!(moved, [number(&report, "rounds") * 12 * MIB; 2]);
}

fn lines_counts_a_file_larger_than_the_device(device: &str) {
    let text = text(13 * MIB + 5);
    let input = file(&text);
    for user in [uvm, unprivileged] {
        let line = format!("demo lines --device-memory 8M {device} --input");
        let report = verified(user(&line).arg(input.path()));
        assert_eq!(number(&report, "result"), newlines(&text));
        assert!(reached(&report) >= text.len(), "{report:#}");
        overflowed(&report);
    }
}

fn search_finds_needles_across_tiles_and_chunks(device: &str) {
    const NEEDLE: &str = "-naïve";
    let (len, tile) = (2 * CHUNK_SIZE + 100, 64 * KIB);
    let edges = [tile, CHUNK_SIZE].map(|edge| [edge - NEEDLE.len(), edge - 6, edge - 1, edge]);
    let mut text = text(len);
    // A start of the needle that leads nowhere.
    text[tile / 2..][..3].copy_from_slice(b"-na");
    for &at in edges.as_flattened().iter().chain(&[0, len - NEEDLE.len()]) {
        let input = file(&text);
        input.as_file().write_all_at(NEEDLE.as_bytes(), at as u64).unwrap();
        let line = format!("demo search --device-memory 8M {device} --needle {NEEDLE} --input");
        let report = verified(unprivileged(&line).arg(input.path()));
        assert_eq!((number(&report, "result"), number(&report, "reason")), (at, 1));
    }
}

fn search_stops_at_a_match_and_otherwise_runs_to_the_end(device: &str) {
    // Every tile has a match, so a group that is started is the last that its worker starts.
    let input = file([b"haystack".repeat(3 * MIB), b"need".to_vec()].concat());
    let search = |needle| {
        let line = format!("demo search --device-memory 8M {device} --needle {needle} --input");
        verified(uvm(&line).arg(input.path()))
    };
    let (found, missed) = (search("stack"), search("needle"));
    assert_eq!((number(&found, "result") % 8, number(&found, "reason")), (3, 1));
    assert!(number(&found, "groups_run") < number(&found, "groups_total"), "{found:#}");
    assert_eq!((&missed["result"], number(&missed, "reason")), (&Value::Null, 0));
    assert_eq!(missed["groups_run"], found["groups_total"]);
    assert_eq!(missed["groups_run"], missed["groups_total"]);
}

fn empty_input_has_no_lines_and_no_match(device: &str) {
    let (empty, short) = (file(""), file("ab"));
    for input in [empty.path(), short.path(), "/dev/null".as_ref()] {
        let run = |line| verified(unprivileged(&format!("{line} {device} --input")).arg(input));
        assert_eq!(run("demo lines")["result"], 0);
        let report = run("demo search --needle abc");
        assert_eq!((&report["result"], number(&report, "reason")), (&Value::Null, 0));
    }
}

#[test]
fn the_default_is_a_saxpy_that_evicts() {
    let output = uvm("demo").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    let row = |label| text.lines().find_map(|line| line.trim().strip_prefix(label)).unwrap().trim();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    assert!(text.starts_with("saxpy: 256 MiB of data"), "{text}");
    assert_eq!((row("verified"), row("peak on device")), ("yes", "64 MiB"));
    assert!(row("evictions").parse::<u32>().unwrap() > 0, "{text}");
    assert!(row("throughput").contains("GB/s"), "{text}");
}

fn a_device_of_one_chunk_is_enough(device: &str) {
    for workload in ["saxpy", "stencil", "list", "pingpong", "pagerank", "bfs"] {
        verified(&mut uvm(&format!("demo {workload} --size 5M --device-memory 2M {device}")));
    }
}

fn graphs_may_be_four_times_the_device(device: &str) {
    for workload in ["pagerank", "bfs"] {
        let line = format!("demo {workload} --size 32M");
        let report = verified(&mut unprivileged(&format!("{line} --device-memory 8M {device}")));
        assert!((32 * MIB..32 * MIB + KIB).contains(&number(&report, "size")), "{report:#}");
        overflowed(&report);
        let fitting = verified(&mut uvm(&line));
        for key in ["result", "iterations", "depth"] {
            assert_eq!(report[key], fitting[key], "{key}");
        }
        if report["device"] == "cuda" {
            // Every launch covers the whole graph, and after the first few nothing moves.
            let launches = report.get("iterations").unwrap_or(&report["depth"]).as_u64().unwrap();
            assert!(
                number(&report, "bytes_in_place") >= launches as usize * 24 * MIB,
                "{report:#}"
            );
            assert!(number(&report, "bytes_to_device") <= 16 * MIB, "{report:#}");
        }
    }
}

fn bfs_takes_the_shortest_way_and_only_forwards(device: &str) {
    // From 50, node 8 is one edge away as well as three, 9 is two away, and 1 only leads here.
    let input = file("source,target\n50,6\n6,7\n7,8\n50,8\n8,9\n9,50\n9,9\n1,50\n");
    let report = verified(unprivileged(&format!("demo bfs {device} --input")).arg(input.path()));
    let keys = ["result", "nodes", "edges", "source", "depth"];
    assert_eq!(keys.map(|key| number(&report, key)), [5, 6, 8, 50, 2]);
}

fn bfs_follows_a_hub_and_a_long_path(device: &str) {
    // The hub has more neighbours than a GPU's block has room to collect, and each is listed twice.
    let spokes = (0..20_000).map(|edge| format!("0 {}\n", 1 + edge / 2));
    let path = (10_000..10_100).map(|node| format!("{node} {}\n", node + 1));
    let input = file(spokes.chain(path).collect::<String>());
    let report = verified(uvm(&format!("demo bfs {device} --input")).arg(input.path()));
    assert_eq!(["result", "depth"].map(|key| number(&report, key)), [10_101, 101]);
}

#[test]
fn pipes_are_read_to_their_end() {
    let text = text(2 * CHUNK_SIZE + 7);
    for name in ["-", "/dev/stdin"] {
        let line = format!("demo lines --json --input {name}");
        let user = if name == "-" { unprivileged } else { uvm };
        let mut child = user(&line).stdin(Stdio::piped()).spawn().unwrap();
        let mut pipe = child.stdin.take().unwrap();
        text.chunks(100_003).for_each(|piece| pipe.write_all(piece).unwrap());
        drop(pipe);
        let report = json(&child.wait_with_output().unwrap(), 0);
        assert_eq!(
            ["result", "size"].map(|key| number(&report, key)),
            [newlines(&text), text.len()]
        );
    }
}

#[test]
fn files_that_misreport_their_size_are_read_whole() {
    for path in ["/proc/filesystems", "/sys/devices/system/cpu/possible"] {
        let text = fs::read(path).unwrap();
        assert_ne!(fs::metadata(path).unwrap().len(), text.len() as u64);
        let report = verified(unprivileged("demo lines --input").arg(path));
        assert_eq!(
            ["result", "size"].map(|key| number(&report, key)),
            [newlines(&text), text.len()]
        );
    }
}

#[test]
fn a_wrong_answer_is_reported_and_fails() {
    let mut child = uvm("demo lines --json --input -").stdin(Stdio::piped()).spawn().unwrap();
    let mut pipe = child.stdin.take().unwrap();
    // Once the pipe has taken all this, the host has counted the first chunk. Then damage it.
    pipe.write_all(&vec![b'x'; 3 * CHUNK_SIZE]).unwrap();
    let memory = File::options().write(true).open(format!("/proc/{}/mem", child.id())).unwrap();
    memory.write_all_at(b"\n", DEFAULT_BASE as u64).unwrap();
    drop(pipe);

    let output = child.wait_with_output().unwrap();
    let report = json(&output, 1);
    assert_eq!((&report["verified"], number(&report, "result")), (&Value::Bool(false), 1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("wrong answer"));
}

fn pagerank_finds_the_ranks_that_algebra_gives(device: &str) {
    // Two leaves point to a hub, which points nowhere. With damping 0.85 the hub gets 27/47.
    let input = file("# a star\r\nsource,target\r\n7,9000000000\r\n12,9000000000\r\n");
    let report =
        verified(unprivileged(&format!("demo pagerank {device} --input")).arg(input.path()));
    assert_eq!(["result", "nodes", "edges"].map(|key| number(&report, key)), [9_000_000_000, 3, 2]);
    let expected = [(9_000_000_000, 27.0), (7, 10.0), (12, 10.0)];
    assert_eq!(report["top"].as_array().unwrap().len(), expected.len());
    for (place, (id, share)) in expected.into_iter().enumerate() {
        let node = &report["top"][place];
        assert_eq!(number(node, "id"), id);
        assert!((node["rank"].as_f64().unwrap() - share / 47.0).abs() < 1e-9, "{report:#}");
    }
}

#[test]
fn pagerank_converges_on_the_slowest_kind_of_graph() {
    // Rank swings between two nodes, and only damping ends that.
    let mut child = uvm("demo pagerank --json --input -").stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"1 2\n2 1\n3 1\n").unwrap();
    let report = json(&child.wait_with_output().unwrap(), 0);
    assert!(number(&report, "result") == 1 && number(&report, "iterations") > 100, "{report:#}");
}

#[test]
fn input_that_cannot_be_read_is_named() {
    let (directory, secret) = (tempfile::tempdir().unwrap(), file("1 2\n"));
    secret.as_file().set_permissions(Permissions::from_mode(0o000)).unwrap();
    let missing = directory.path().join("no such file");
    for workload in ["lines", "pagerank", "bfs", "search --needle x"] {
        let line = format!("demo {workload} --input");
        refused(uvm(&line).arg(&missing), "no such file: No such file");
        refused(uvm(&line).arg(directory.path()), "Is a directory");
        refused(unprivileged(&line).arg(secret.path()), "Permission denied");
    }
    let (bad, empty) = (file("1 2\n\n2 three\n"), file(""));
    let cause = format!("{}: line 3, \"2 three\"", bad.path().display());
    refused(uvm("demo pagerank --input").arg(bad.path()), &cause);
    refused(uvm("demo pagerank --input").arg(empty.path()), "no edges");
}

#[test]
fn bad_options_are_refused_with_their_cause() {
    let cases = [
        ("sort", "possible values: saxpy"),
        ("--size 0", "above 0"),
        ("--size 12Q", "\"12Q\" is not a size"),
        ("--size=-1", "\"-1\" is not a size"),
        ("--size 99999999999T", "too large"),
        ("--size 1000T", "choose a smaller --size"),
        ("list --size 18446744073709551615", "choose a smaller --size"),
        ("pagerank --size 1000T", "choose a smaller --size"),
        ("pagerank --size 1000T", "three times its --size"),
        ("--device-memory 1M", "at least 2 MiB"),
        ("--device-memory lots", "--device-memory"),
        ("--device tpu", "threads, cuda"),
        ("lines", "lines needs --input"),
        ("lines --input /dev/null --size 1M", "cannot be used with"),
        ("lines --input /dev/null --needle x", "takes no --needle"),
        ("saxpy --input /dev/null", "reads no --input"),
        ("search --input /dev/null", "search needs --needle"),
        ("search --input /dev/null --needle=", "the needle is empty"),
    ];
    for (options, cause) in cases {
        refused(&mut uvm(&format!("demo {options}")), cause);
    }
    refused(uvm("demo").env("UVM_EVICTION", "lru"), "UVM_EVICTION");
    refused(uvm("demo --device cuda").env("CUDA_VISIBLE_DEVICES", ""), "GPU");
}

#[test]
fn the_devices_memory_comes_from_the_option_or_else_the_environment() {
    for (option, expected) in [("", 4 * MIB), ("--device-memory 32M", 32 * MIB)] {
        let mut command = uvm(&format!("demo --size 8M {option}"));
        let report = verified(command.env("UVM_DEVICE_MEMORY", "4M"));
        assert_eq!(number(&report, "device_memory"), expected);
    }
}

#[test]
fn search_spells_out_its_reason() {
    let input = file("haystack");
    let output = uvm("demo search --needle st --input").arg(input.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 (controlled success)\n"));
}

#[test]
fn an_error_is_printed_in_one_write() {
    let (ours, theirs) = UnixDatagram::pair().unwrap();
    uvm("demo lines").stderr(OwnedFd::from(theirs)).output().unwrap();
    let mut first = [0; 100];
    let len = ours.recv(&mut first).unwrap();
    assert_eq!(&first[..len], b"uvm: lines needs --input FILE\n");
}

#[test]
fn a_reader_that_has_gone_is_no_failure() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = uvm("demo --size 1K").stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}
