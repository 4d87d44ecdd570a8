//! For each finding: a program with the mistake has it, and with the advice applied has it no more.

use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::{Value, json};
use uvm_runtime::cuda::{Geometry, Params};
use uvm_runtime::{
    Access, Advice, Builder, CHUNK_SIZE, Counters, Eviction, Launch, Location, MIB, Managed,
    Runtime, parse_size,
};
use uvm_tests::{DEVICE, WORDS};

use crate::{
    HERE, Trace, bump_on_device, column, device, fixture, items, named, read, read_on_device, row,
    stdout,
};

struct Run {
    findings: Value,
    counters: Counters,
}

impl Run {
    fn of(builder: Builder, program: impl FnOnce(&Runtime)) -> Self {
        let (trace, counters) = Trace::of(builder, program);
        Self { findings: trace.json()["findings"].take(), counters }
    }

    fn kinds(&self) -> Vec<&str> {
        column(&self.findings, "kind")
    }

    /// The advice of its only finding, which is of `kind`, about `chunks` chunks of `buffer`.
    #[track_caller]
    fn advice(&self, kind: &str, buffer: &str, chunks: usize) -> &str {
        assert_eq!(self.kinds(), [kind], "{:#}", self.findings);
        let finding = &self.findings[0];
        assert_eq!(finding["buffer"], buffer);
        assert_eq!(finding["bytes"], chunks * CHUNK_SIZE);
        assert!(finding["time_lost_ns"].as_u64() > Some(0));
        finding["advice"].as_str().unwrap()
    }

    #[track_caller]
    fn clean(self) -> Counters {
        assert!(self.kinds().is_empty(), "{:#}", self.findings);
        self.counters
    }
}

fn prefetch(rt: &Runtime, words: &[u64], to: Location) {
    rt.stream(0).unwrap().prefetch(words, to).unwrap().wait().unwrap();
}

#[test]
fn ping_pong_goes_with_a_force_host_buffer() {
    let take_turns = |rt: &Runtime, flag: &mut [u64]| {
        for _ in 0..6 {
            bump_on_device(rt, flag);
            flag[99] += 1;
        }
    };
    let before = Run::of(device(4), |rt| take_turns(rt, &mut named(rt, "flag", 1)));
    assert!(before.advice("ping-pong", "flag", 10).contains("`rt.host_buffer(len)`"));
    assert!(
        before.findings[0]["line_to_edit"].as_str().unwrap().contains("main.rs:"),
        "the allocation"
    );
    let after = Run::of(device(4), |rt| take_turns(rt, &mut rt.host_buffer(WORDS).unwrap()));
    assert_eq!((before.counters.faults, after.clean().faults), (12, 0));
}

#[test]
fn capacity_thrash_goes_with_the_memory_that_it_asks_for() {
    let sweeps = |rt: &Runtime| {
        let mut grid = named(rt, "grid", 6);
        prefetch(rt, &grid, DEVICE);
        (0..3).for_each(|_| bump_on_device(rt, &mut grid));
    };
    let before = Run::of(device(4).eviction(Eviction::Fifo), sweeps);
    let advice = before.advice("capacity-thrash", "grid", 12);
    assert!(
        advice.contains("`thread_device(12 * MIB)`") && advice.contains("adaptive"),
        "{advice}"
    );
    let (_, rest) = advice.split_once("UVM_DEVICE_MEMORY=").unwrap();
    let advised = parse_size(rest.split('`').next().unwrap()).unwrap();
    let after = Run::of(device(advised / CHUNK_SIZE), sweeps).clean();
    assert_eq!(
        (before.counters.bytes_to_device, after.bytes_to_device),
        (36 * MIB as u64, 12 * MIB as u64)
    );
}

#[test]
fn capacity_thrash_of_a_small_buffer_goes_with_a_preferred_location() {
    let run = |advice: Advice| {
        Run::of(device(4).eviction(Eviction::Fifo), |rt| {
            let mut hot = named(rt, "hot", 2);
            rt.advise(&hot, advice).unwrap();
            for _ in 0..3 {
                read_on_device(rt, &hot);
                bump_on_device(rt, &mut hot);
                bump_on_device(rt, &mut rt.zeroed(4 * WORDS).unwrap());
            }
        })
    };
    let before = run(Advice::UnsetPreferredLocation);
    let call = "`rt.advise(&hot, Advice::PreferredLocation(Location::Device(0)))`";
    assert!(before.advice("capacity-thrash", "hot", 4).contains(call));
    let moved = [before.counters, run(Advice::PreferredLocation(DEVICE)).clean()];
    assert_eq!(moved.map(|it| it.bytes_to_device), [12 * MIB as u64, 4 * MIB as u64]);
    // There it would have no effect.
    assert!(!run(Advice::ReadMostly).advice("capacity-thrash", "hot", 4).contains(call));
}

/// A program's kernels, over its three buffers.
type Shape = fn(&Runtime, &mut [Managed<u64>; 3]);

#[test]
fn a_preferred_location_is_advised_only_where_it_saves_copies() {
    let together: Shape = |rt, [a, b, c]| {
        let rows = || a.chunks(WORDS).zip(b.chunks(WORDS)).zip(c.chunks(WORDS));
        let kernel = || rows().for_each(|((a, b), c)| [a, b, c].into_iter().for_each(read));
        (0..8).for_each(|_| {
            rt.stream(0).unwrap().scope(|s| _ = s.launch(1, |_, _| kernel())).unwrap()
        });
    };
    let in_turn: Shape = |rt, all| {
        (0..24).for_each(|turn| bump_on_device(rt, &mut all[turn % 3]));
    };
    let beside_a_stream: Shape = |rt, [hot, ..]| {
        for _ in 0..6 {
            bump_on_device(rt, hot);
            bump_on_device(rt, &mut named(rt, "batch", 8));
        }
    };
    let beside_reused_blocks: Shape = |rt, [hot, ..]| {
        for _ in 0..6 {
            bump_on_device(rt, hot);
            let mut block = named(rt, "block", 10);
            (0..5).for_each(|_| bump_on_device(rt, &mut block));
        }
    };
    let mut advised = 0;
    for shape in [together, in_turn, beside_a_stream, beside_reused_blocks] {
        for eviction in [Eviction::Fifo, Eviction::Adaptive] {
            let run = |preferred: &str| {
                Run::of(device(10).eviction(eviction).thrash_guard(false), |rt| {
                    let allocate = |name| {
                        let buffer = named(rt, name, 4);
                        if name == preferred {
                            rt.advise(&buffer, Advice::PreferredLocation(DEVICE)).unwrap();
                        }
                        buffer
                    };
                    shape(rt, &mut ["a", "b", "c"].map(allocate));
                })
            };
            let before = run("");
            assert!(before.counters.evictions > 0);
            let prefers =
                |it: &&Value| it["advice"].as_str().unwrap().contains("PreferredLocation");
            for finding in items(&before.findings).iter().filter(prefers) {
                let after = run(finding["buffer"].as_str().unwrap());
                assert!(after.counters.migrations < before.counters.migrations, "{finding:#}");
                advised += 1;
            }
        }
    }
    assert!(advised > 0);
}

#[test]
fn capacity_thrash_blames_a_line_that_faulted() {
    let (trace, _) = Trace::of(device(4).eviction(Eviction::Fifo), |rt| {
        let (grid, other) = (named(rt, "grid", 4), named(rt, "other", 4));
        for _ in 0..8 {
            prefetch(rt, &grid, DEVICE);
            read_on_device(rt, &grid);
            read_on_device(rt, &other);
        }
        read_on_device(rt, &grid[..WORDS]);
    });
    let report = trace.json();
    let is_it = |it: &&Value| it["kind"] == "capacity-thrash" && it["buffer"] == "grid";
    let line = items(&report["findings"]).iter().find(is_it).unwrap()["source"].as_str().unwrap();
    assert_ne!(row(&report["lines"], "source", line)["faults"], 0);
}

/// A GPU launch that says it reads `words`.
fn read_on_gpu(rt: &Runtime, words: &[u64]) {
    let ptx = ".version 7.0\n.target sm_60\n.address_size 64\n.visible .entry nothing() { ret; }";
    let kernel = rt.device(0).unwrap().load_ptx(ptx).unwrap().function("nothing").unwrap();
    let (stream, launch) = (rt.stream(0).unwrap(), Launch::new().reads(words));
    // SAFETY: the kernel touches nothing.
    unsafe { stream.launch_cuda(launch, &kernel, Geometry::new(1, 1), Params::new()) }
        .wait()
        .unwrap();
}

/// Runs `launches` of a GPU over a table, and then reads that on the host.
fn on_gpu(launches: usize, prepare: fn(&Runtime, &[u64])) -> Run {
    Run::of(Runtime::builder().cuda_device(16 * CHUNK_SIZE), |rt| {
        let table = named(rt, "table", 6);
        prepare(rt, &table);
        (0..launches).for_each(|_| read_on_gpu(rt, &table));
        prefetch(rt, &table, Location::Host);
    })
}

fn keep_on_host(rt: &Runtime, words: &[u64]) {
    rt.advise(words, Advice::AccessedBy(0)).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn what_a_gpu_reads_once_stops_moving_with_accessed_by_advice() {
    let before = on_gpu(1, |_, _| ());
    let advice = &row(&before.findings, "kind", "moved-to-read-once")["advice"];
    assert!(advice.as_str().unwrap().contains("`rt.advise(&table, Advice::AccessedBy(0))`"));
    assert_eq!((before.counters.migrations, on_gpu(1, keep_on_host).clean().migrations), (12, 0));
    assert!(!on_gpu(2, |_, _| ()).kinds().contains(&"moved-to-read-once"));
}

#[test]
#[ignore = "needs a GPU"]
fn what_a_gpu_reuses_in_place_crosses_the_link_less_with_either_fix() {
    let crossed =
        |run: &Run| run.counters.bytes_in_place / CHUNK_SIZE as u64 + run.counters.migrations;
    let before = on_gpu(8, keep_on_host);
    assert!(before.advice("reused-in-place", "table", 42).contains("`stream.prefetch(&table, "));
    let prefetched = on_gpu(8, |rt, words| {
        keep_on_host(rt, words);
        prefetch(rt, words, DEVICE);
    });
    assert_eq!([&before, &prefetched, &on_gpu(8, |_, _| ())].map(crossed), [48, 12, 12]);
    on_gpu(2, keep_on_host).clean();
}

#[test]
fn missing_prefetch_goes_with_a_prefetch_in_either_direction() {
    let run = |there: bool, back: bool| {
        Run::of(device(8), |rt| {
            let mut x = named(rt, "x", 6);
            there.then(|| prefetch(rt, &x, DEVICE));
            bump_on_device(rt, &mut x);
            back.then(|| prefetch(rt, &x, Location::Host));
            read(&x);
        })
    };
    let (inbound, outbound) = (run(false, true), run(true, false));
    let call = |run: &Run, call| run.advice("missing-prefetch", "x", 6).contains(call);
    assert!(call(&inbound, "`stream.prefetch(&x, Location::Device(0))`"));
    assert!(call(&outbound, "`stream.prefetch(&x, Location::Host)`"));
    assert_eq!((inbound.counters.faults, outbound.counters.faults), (6, 6));
    assert_eq!(run(true, true).clean().faults, 0);
}

#[test]
fn one_chunk_that_bounces_leaves_the_others_their_missing_prefetch() {
    let run = Run::of(device(8), |rt| {
        let mut x = named(rt, "x", 6);
        for _ in 0..6 {
            bump_on_device(rt, &mut x);
            x[99] += 1;
        }
    });
    assert_eq!(row(&run.findings, "kind", "ping-pong")["bytes"], 10 * CHUNK_SIZE);
    assert_eq!(row(&run.findings, "kind", "missing-prefetch")["bytes"], 5 * CHUNK_SIZE);
}

#[test]
fn a_stall_counts_towards_what_it_read_ahead_whatever_its_answer() {
    let fetched = Trace::with(fixture()).json();
    let remapped = Trace::with(fixture().replace("\"fetched\"", "\"remapped\"")).json();
    let finding = |report: &Value| {
        let is_it = |it: &&Value| it["kind"] == "missing-prefetch" && it["buffer"] == "samples";
        items(&report["findings"]).iter().find(is_it).unwrap().clone()
    };
    assert!(finding(&remapped)["time_lost_ns"] != 0 && finding(&remapped)["source"].is_string());
    assert_eq!(finding(&remapped), finding(&fetched));
}

#[test]
fn read_only_copied_back_goes_with_read_mostly() {
    let run = |advised: bool| {
        Run::of(device(8), |rt| {
            let table = named(rt, "table", 4);
            advised.then(|| rt.advise(&table, Advice::ReadMostly).unwrap());
            for _ in 0..3 {
                prefetch(rt, &table, DEVICE);
                read_on_device(rt, &table);
                read(&table);
            }
        })
    };
    let before = run(false);
    let advice = before.advice("read-only-copied-back", "table", 12);
    assert!(advice.contains("`rt.advise(&table, Advice::ReadMostly)`"));
    assert_eq!(
        (before.counters.bytes_to_host, run(true).clean().bytes_to_host),
        (24 * MIB as u64, 0)
    );
}

#[test]
fn a_write_that_no_launch_or_fault_shows_is_not_taken_for_a_read() {
    let run = Run::of(device(8), |rt| {
        let cells = rt.alloc_with(4 * WORDS, |_| AtomicU64::new(0)).unwrap();
        let stream = rt.stream(0).unwrap();
        stream.prefetch(&cells, DEVICE).unwrap();
        // The load faults, and leaves the chunk writable.
        let bump = |at: &AtomicU64| at.store(at.load(Ordering::SeqCst) + 1, Ordering::SeqCst);
        stream
            .scope(|s| _ = s.launch(1, |_, _| cells.iter().step_by(WORDS).for_each(bump)))
            .unwrap();
        stream.prefetch(&cells, Location::Host).unwrap();
    });
    assert_eq!(run.clean().bytes_to_host, 8 * MIB as u64);
}

#[test]
fn wasted_prefetch_goes_when_only_what_is_used_is_prefetched() {
    let run = |chunks: usize| {
        Run::of(device(8), |rt| {
            let mut x = named(rt, "x", 8);
            prefetch(rt, &x[..chunks * WORDS], DEVICE);
            bump_on_device(rt, &mut x[..2 * WORDS]);
        })
    };
    let before = run(8);
    let advice = before.advice("wasted-prefetch", "x", 6);
    assert!(advice.contains("`stream.prefetch(&x[used], Location::Device(0))`"));
    assert!(before.findings[0]["source"].as_str().unwrap().contains("findings.rs:"));
    let after = run(2).clean();
    assert_eq!(
        (before.counters.bytes_to_device, after.bytes_to_device),
        (16 * MIB as u64, 4 * MIB as u64)
    );
}

#[test]
fn a_prefetch_that_is_evicted_before_its_kernel_is_wasted() {
    let run = Run::of(device(4), |rt| {
        let (early, mut needed) = (named(rt, "early", 4), named(rt, "needed", 4));
        prefetch(rt, &early, DEVICE);
        prefetch(rt, &needed, DEVICE);
        bump_on_device(rt, &mut needed);
    });
    run.advice("wasted-prefetch", "early", 4);
}

#[test]
fn a_well_tuned_program_has_no_findings() {
    let counters = Run::of(device(8).read_ahead(64), |rt| {
        let (table, mut data) = (named(rt, "table", 4), named(rt, "data", 12));
        rt.advise(&table, Advice::ReadMostly).unwrap();
        prefetch(rt, &table, DEVICE);
        drop(rt.device(0).unwrap().lend(&[((&table).into(), Access::Read)]).unwrap());
        // More than fits, a part at a time, with round trips that are all planned.
        for part in data.chunks_mut(4 * WORDS) {
            for _ in 0..3 {
                prefetch(rt, part, DEVICE);
                bump_on_device(rt, part);
                prefetch(rt, part, Location::Host);
                read(part);
            }
        }
    })
    .clean();
    assert_eq!(counters.migrations, 4 + 72);
}

#[test]
fn findings_are_ranked_by_time_lost() {
    let findings = Trace::with(fixture()).json()["findings"].take();
    let lost: Vec<_> = items(&findings).iter().map(|it| it["time_lost_ns"].as_u64()).collect();
    assert!(lost.len() >= 5 && lost.is_sorted_by(|a, b| a >= b), "{lost:?}");
}

/// The code in the fixture's advice, had its buffers been allocated at `site`.
fn calls_for(site: &Value) -> Vec<String> {
    let line = |line| {
        let mut record: Value = serde_json::from_str(line).unwrap();
        if record["type"] == "allocation" {
            record["site"] = site.clone();
        }
        format!("{record}\n")
    };
    let report = Trace::with(fixture().lines().map(line).collect::<String>()).json();
    let advice = column(&report["findings"], "advice").concat();
    advice.split('`').skip(1).step_by(2).map(String::from).collect()
}

#[test]
fn the_advice_for_c_compiles() {
    let mut calls = calls_for(&json!(7));
    calls.retain(|call| call.starts_with("uvm_"));
    let body = calls.join(";\n");
    for call in ["uvm_buffer_create(", "uvm_buffer_pointer(", "uvm_prefetch(", "uvm_advise("] {
        assert!(body.contains(call), "{body}");
    }
    let program = Trace::new();
    let text = format!(
        "#include <uvm.h>
        float *grid, *flag, *samples, *table, *spare;
        void advised(uvm_runtime_t rt, uvm_stream_t stream, size_t size) {{ {body}; }}"
    );
    fs::write(program.beside("advised.c"), text).unwrap();
    let mut compile = Command::new("cc");
    compile.args(["-fsyntax-only", "-Wall", "-Werror"]).arg(program.beside("advised.c"));
    stdout(compile.arg(format!("-I{HERE}/../../../runtime/capi/include")).output().unwrap());
}

#[test]
fn a_script_gets_python_whatever_it_is_called() {
    for file in ["model.py", "<stdin>", "/home/me/.local/bin/train", "train.v2"] {
        let calls = calls_for(&json!({ "file": file, "line": 1 }));
        assert!(calls.iter().any(|call| call == "rt.host_buffer(shape, dtype)"), "{file}");
    }
}
