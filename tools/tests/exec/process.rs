//! The command itself, and how the library gets into a process.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use uvm_runtime::{Location, Runtime};

use crate::command::{unprivileged, uvm};
use crate::exec;
use crate::gpu::{Gpu, MIB};

fn shell(script: &str) -> Command {
    let mut command = unprivileged("exec -- sh -c");
    command.arg(script);
    command
}

fn text(output: &Output) -> [String; 2] {
    [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned())
}

fn compile(directory: &Path, name: &str, source: &str, options: &[&str]) -> PathBuf {
    let (output, path) = (directory.join(name), directory.join(name).with_extension("c"));
    fs::write(&path, source).unwrap();
    let mut cc = Command::new("cc");
    cc.env("LIBRARY_PATH", std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default());
    assert!(
        cc.arg(path).arg("-o").arg(&output).args(options).arg("-ldl").status().unwrap().success()
    );
    output
}

fn other_preload(directory: &Path) -> String {
    let source = include_str!("programs/other_preload.c");
    let library = compile(directory, "other", source, &["-shared", "-fPIC"]);
    format!("{} {}", library.display(), std::env::var("LD_PRELOAD").unwrap_or_default())
}

#[test]
fn a_program_without_a_gpu_keeps_its_streams_and_its_status_and_gets_no_thread() {
    let script = "cat; grep Threads /proc/$$/status; echo to stderr >&2; exit 7";
    let mut child = shell(script).stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"hello\n").unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(text(&output), ["hello\nThreads:\t1\n", "to stderr\n"]);
    assert_eq!(output.status.code(), Some(7));
    assert_eq!(uvm("exec -- no-such-program").output().unwrap().status.code(), Some(127));
}

#[test]
fn signals_reach_the_program_and_its_death_shows() {
    let mut child = shell("echo ready; exec sleep 600").spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    kill(Pid::from_raw(child.id() as i32), Signal::SIGUSR1).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGUSR1));
}

#[test]
fn descendants_get_the_library_once() {
    let count = "grep -c 'r-xp.*libuvm-exec' /proc/self/maps";
    assert_eq!(text(&shell(&format!("sh -c \"{count}\"")).output().unwrap()), ["1\n", ""]);
    let mut nested = uvm("exec --");
    nested.args([env!("CARGO_BIN_EXE_uvm"), "exec", "--", "sh", "-c", count]);
    assert_eq!(text(&nested.output().unwrap()), ["1\n", ""]);
}

#[test]
fn jax_is_told_to_grow_unless_the_user_has_chosen() {
    let script = "echo $XLA_PYTHON_CLIENT_PREALLOCATE $XLA_PYTHON_CLIENT_MEM_FRACTION";
    assert_eq!(text(&shell(script).output().unwrap())[0], "false 1000\n");
    let chosen = shell(script).env("XLA_PYTHON_CLIENT_MEM_FRACTION", ".5").output().unwrap();
    assert_eq!(text(&chosen)[0], ".5\n");
}

#[test]
fn another_preloaded_library_finds_the_next_definition() {
    let directory = tempfile::tempdir().unwrap();
    let source = "#include <stdio.h>\nint main(void) { return puts(\"text\") < 0; }";
    let program = compile(directory.path(), "puts", source, &[]);
    let output =
        uvm("exec --").arg(program).env("LD_PRELOAD", other_preload(directory.path())).output();
    assert_eq!(text(&output.unwrap()), ["wrapped text\n", ""]);
}

#[test]
#[ignore = "needs a GPU"]
fn every_way_of_finding_the_driver_leads_to_uvm_and_then_to_other_libraries() {
    let directory = tempfile::tempdir().unwrap();
    let source = include_str!("programs/finds_driver.c");
    let program = compile(directory.path(), "finds", source, &["-l:libcuda.so.1"]);
    let mut command = uvm("exec --device-memory 16M --");
    let output =
        command.arg(program).env("LD_PRELOAD", other_preload(directory.path())).output().unwrap();
    let [stdout, stderr] = text(&output);
    let ways = ["linked", "dlsym", "cuGetProcAddress"].map(|way| format!("asked, {way}: 16 MiB\n"));
    assert_eq!(stdout, ways.concat() + "forked\n", "{stderr}");
    assert!(output.status.success() && stderr.starts_with("uvm: up to 80 MiB"), "{stderr}");
}

#[test]
#[ignore = "needs a GPU"]
fn a_program_may_have_a_runtime_of_its_own() {
    exec("--device-memory 16M").env("UVM_BASE", "0x100000000000").check(|| {
        let gpu = Gpu::open();
        let (plain, managed) = (gpu.allocate(14 * MIB), gpu.managed(8));
        gpu.number(plain, 14 * MIB);
        let rt = Runtime::builder().cuda_device(8 * MIB).build().unwrap();
        let (x, stream) = (uvm_tests::numbered(&rt, 6), rt.stream(0).unwrap());
        for slice in x.chunks(x.len() / 2).cycle().take(6) {
            stream.prefetch(slice, Location::Device(0)).unwrap().wait().unwrap();
            gpu.add(std::ptr::null_mut(), plain, 14 * MIB, 1);
        }
        assert!(uvm_tests::is_numbered(&x) && gpu.is_numbered(plain, 14 * MIB, 6));
        assert!(!rt.addresses().contains(&(managed as usize)) && rt.counters().evictions > 0);
    });
}

/// Runs Python's `source` with a trace, which must succeed. Returns the paths of both.
fn trace_python(directory: &Path, source: &str) -> [PathBuf; 2] {
    let [program, trace] = ["program.py", "run.jsonl"].map(|name| directory.join(name));
    fs::write(&program, source).unwrap();
    let line = format!("exec --trace {} -- python3 {}", trace.display(), program.display());
    let output = uvm(&line).output().unwrap();
    assert!(output.status.success(), "{:?}", text(&output));
    [program, trace]
}

#[test]
#[ignore = "needs a GPU"]
fn a_trace_names_the_python_lines_that_allocate() {
    let directory = tempfile::tempdir().unwrap();
    let [program, trace] = trace_python(directory.path(), include_str!("programs/allocates.py"));
    let output = uvm(&format!("report --json {}", trace.display())).output().unwrap();
    let report = crate::command::json(&output, 0);
    let names = report["buffers"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap());
    let expected = [12, 14].map(|line| format!("{}:{line}", program.display()));
    assert_eq!(Vec::from_iter(names), expected);
}

#[test]
#[ignore = "needs a GPU"]
fn looking_for_those_lines_does_not_disturb_an_interpreter_that_exits() {
    let directory = tempfile::tempdir().unwrap();
    for _ in 0..10 {
        trace_python(directory.path(), include_str!("programs/exits_allocating.py"));
    }
}
