//! `uvm stress`, as a user runs it. It has its own watchdog.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::Value;
use uvm_runtime::DEFAULT_BASE;

fn stress(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_uvm"));
    command.arg("stress").args(arguments.split(' '));
    command
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
fn each_mover_migrates_and_loses_nothing() {
    for mover in uvm_tests::movers().iter().map(ToString::to_string) {
        let mut command = stress("--seconds 3 --seed 7 --json");
        let output = command.env("UVM_MOVER", &mover).env("UVM_USER_MODE_ONLY", "1").output();
        let output = output.unwrap();
        assert!(output.status.success(), "{}", stderr(&output));
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let count = |key: &str| report[key].as_u64().unwrap();
        assert!(count("migrations") > 0 && count("writes") > 0, "{report}");
        assert_eq!(report["ok"], true);
        assert_eq!((count("lost_writes"), count("seed")), (0, 7));
        assert_eq!((&report["mover"], &report["hung"]), (&mover.into(), &false.into()));
    }
}

#[test]
fn it_works_on_the_smallest_pool() {
    let output = stress("--seconds 1").env("UVM_DEVICE_MEMORY", "2M").output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("passed: ") && text.ends_with(" 0 lost\n"), "{text}");
}

#[test]
fn memory_that_changes_behind_its_back_fails_the_run() {
    let mut command = stress("--seconds 300 --json");
    // With signals, the write below would not fail while the chunk is away, but make a page there.
    command.env("UVM_FAULTS", "userfaultfd");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let process = PathBuf::from(format!("/proc/{}", child.id()));
    while child.try_wait().unwrap().is_none() {
        // Any earlier, the write would put a page in addresses that are only reserved.
        let maps = fs::read_to_string(process.join("maps")).unwrap_or_default();
        let start = format!("{DEFAULT_BASE:x}-");
        if maps.lines().any(|line| line.starts_with(&start) && line.contains(" rw")) {
            // This fails while the chunk is not mapped.
            let memory = File::options().write(true).open(process.join("mem"));
            _ = memory.and_then(|memory| memory.write_at(&[0; 8], DEFAULT_BASE as u64));
        }
        thread::sleep(Duration::from_millis(1));
    }
    let output = child.wait_with_output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(
        output.status.code() == Some(1) && report["lost_writes"].as_u64() > Some(0),
        "{report}"
    );
    assert_eq!(report["ok"], false);
    assert!(stderr(&output).contains("did not hold what was last written"), "{}", stderr(&output));
}

#[test]
fn a_gpu_passes_or_is_reported_missing() {
    let output = stress("--seconds 3 --device cuda").output().unwrap();
    match uvm_runtime::Runtime::builder().cuda_device(uvm_runtime::CHUNK_SIZE).build() {
        Ok(_) => assert!(output.status.success(), "{}", stderr(&output)),
        Err(error) => assert_eq!(stderr(&output), format!("uvm: {error}\n")),
    }
}

#[test]
fn a_bad_duration_is_refused() {
    for seconds in ["0", "-1", "NaN", "1e99", "soon"] {
        let output = stress(&format!("--seconds {seconds}")).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(stderr(&output).contains("seconds above 0"), "{}", stderr(&output));
    }
}
