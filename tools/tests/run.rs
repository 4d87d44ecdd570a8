//! `uvm run` with programs that know nothing of teams. Those that do are in `teams/`.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

fn uvm_run(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_uvm"));
    command.arg("run").args(arguments);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Three PEs that each run `script`.
fn start(script: &str) -> Child {
    uvm_run(&["-n", "3", "--", "sh", "-c", script]).spawn().unwrap()
}

/// Starts a script in which each PE prints a process's id, and returns those.
fn start_and_list(script: &str) -> (Child, Vec<String>) {
    let mut job = start(script);
    let lines = BufReader::new(job.stdout.as_mut().unwrap()).lines();
    let ids = lines.take(3).map(Result::unwrap).collect();
    (job, ids)
}

fn stderr(output: &Output) -> &str {
    std::str::from_utf8(&output.stderr).unwrap()
}

#[track_caller]
fn assert_gone(ids: &[String]) {
    assert_eq!(ids.len(), 3);
    assert!(ids.iter().all(|id| !Path::new("/proc").join(id).exists()), "{ids:?}");
}

#[test]
fn each_pe_gets_its_number_and_the_arguments_and_only_the_first_gets_input() {
    let script = r#"echo "$UVM_PE/$UVM_PES [$1] [$2] [$(cat)]""#;
    let mut job = uvm_run(&["-n", "3", "sh", "-c", script, "sh", "-n", "a $b"]).spawn().unwrap();
    job.stdin.take().unwrap().write_all(b"input").unwrap();
    let output = job.wait_with_output().unwrap();
    let mut lines: Vec<_> = output.stdout.lines().map(Result::unwrap).collect();
    lines.sort();
    assert_eq!(lines, ["0/3 [-n] [a $b] [input]", "1/3 [-n] [a $b] []", "2/3 [-n] [a $b] []"]);
    assert_eq!((output.status.code(), stderr(&output)), (Some(0), ""));
}

#[test]
fn bad_arguments_are_named() {
    for (arguments, words) in [
        (&["-n", "0", "true"][..], "0 is not in 1..=1024"),
        (&["-n", "1025", "true"], "1025 is not in 1..=1024"),
        (&["-n", "two", "true"], "'two'"),
        (&["true"], "--pes"),
        (&["-n", "2"], "PROGRAM"),
        (&["-n", "2", "--", "./no such program"], "cannot start \"./no such program\""),
    ] {
        let output = uvm_run(arguments).output().unwrap();
        assert!(!output.status.success() && stderr(&output).contains(words), "{output:?}");
    }
}

#[test]
fn a_failure_stops_the_others_and_all_that_they_started() {
    for (ending, code, words) in [
        ("exit 5", 5, "PE 0 exited with status 5"),
        ("kill -USR1 $$", 138, "PE 0 was killed by SIGUSR1"),
        ("kill -40 $$", 168, "PE 0 was killed by signal 40"),
    ] {
        // These ignore the request to stop, and leave a process in another session.
        let script = format!("trap '' TERM; setsid sleep 600 & echo $!; read _ && {ending}; wait");
        let (mut job, sleepers) = start_and_list(&script);
        job.stdin.take().unwrap().write_all(b"go\n").unwrap();
        let output = job.wait_with_output().unwrap();
        assert!(
            output.status.code() == Some(code) && stderr(&output).contains(words),
            "{output:?}"
        );
        assert_gone(&sleepers);
    }
}

#[test]
fn a_signal_to_the_launcher_reaches_the_pes() {
    let (job, pes) = start_and_list("trap 'echo bye >&2; exit' TERM; sleep 600 & echo $$; wait");
    kill(Pid::from_raw(job.id() as i32), Signal::SIGTERM).unwrap();
    let output = job.wait_with_output().unwrap();
    assert_eq!((output.status.code(), stderr(&output)), (Some(143), "bye\nbye\nbye\n"));
    assert_gone(&pes);
}
