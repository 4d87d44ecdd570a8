//! `uvm doctor`, on this machine and in processes that are denied what it has.

#![allow(unsafe_code)]

mod command;

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use command::{json, unprivileged, uvm};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use serde_json::Value;
use uvm_runtime::{DEFAULT_BASE, GIB, TIB};

/// The report of a doctor that must find that uvm works, or that it does not.
#[track_caller]
fn examine(command: &mut Command, works: bool) -> Value {
    let report = json(&command.arg("--json").output().unwrap(), i32::from(!works));
    assert_eq!(report["ok"], works);
    for check in report["checks"].as_array().unwrap() {
        assert_eq!(check["status"] == "ok", check["advice"].is_null(), "{check:#}");
    }
    report
}

/// Checks that the check `name` has `status`, and says `words` somewhere.
#[track_caller]
fn expect(report: &Value, name: &str, status: &str, words: &str) {
    let checks = report["checks"].as_array().unwrap();
    let check = checks.iter().find(|check| check["name"] == name);
    let right = |check: &Value| check["status"] == status && check.to_string().contains(words);
    assert!(check.is_some_and(right), "{report:#}");
}

/// A doctor whose process calls `restrict` first.
fn restricted(restrict: fn() -> nix::Result<()>) -> Command {
    let mut command = uvm("doctor");
    // SAFETY: each of the functions that this file passes only makes system calls.
    unsafe { command.pre_exec(move || restrict().map_err(io::Error::from)) };
    command
}

/// Refuses both ways of opening a userfaultfd, as a container's seccomp profile does.
fn block_userfaultfd() -> nix::Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};
    const USERFAULTFD_IOC_NEW: u32 = 0xAA00;
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let skip = |value, if_equal, otherwise| step(BPF_JMP | BPF_JEQ, value, if_equal, otherwise);
    let mut filter = [
        load(0),
        skip(libc::SYS_userfaultfd as u32, 3, 0),
        skip(libc::SYS_ioctl as u32, 0, 3),
        load(24),
        skip(USERFAULTFD_IOC_NEW, 0, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    prctl::set_no_new_privs()?;
    // SAFETY: the program and its filter outlive the call.
    let set = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    nix::errno::Errno::result(set).map(drop)
}

#[test]
fn it_migrates_for_every_user() {
    for user in [uvm, unprivileged] {
        let report = examine(&mut user("doctor"), true);
        assert_eq!((&report["base"], &report["span"]), (&DEFAULT_BASE.into(), &(3 * TIB).into()));
        assert!(matches!(report["userfaultfd"].as_str(), Some("full" | "user-mode-only")));
        assert!(matches!(report["mover"].as_str(), Some("move" | "mremap")));
        expect(&report, "addresses", "ok", "3 TiB at 0x90000000000");
        expect(&report, "migration", "ok", "128 MiB back");
    }
}

#[test]
fn restrictions_come_with_their_remedies() {
    let mut command = restricted(|| prctl::set_thp_disable(true));
    let report = examine(command.env("UVM_USER_MODE_ONLY", "1").env("UVM_MOVER", "mremap"), true);
    assert_eq!([&report["userfaultfd"], &report["mover"]], ["user-mode-only", "mremap"]);
    expect(&report, "settings", "ok", "UVM_MOVER");
    expect(&report, "userfaultfd", "limited", "hold managed memory");
    expect(&report, "mover", "limited", "Linux 6.17");
    expect(&report, "huge pages", "limited", "slower");
}

#[test]
fn signals_stand_in_for_a_blocked_userfaultfd() {
    let report = examine(&mut restricted(block_userfaultfd), true);
    assert!(report["userfaultfd"].is_null() && report["fault_source"] == "signal", "{report:#}");
    expect(&report, "faults", "limited", "userfaultfd is denied");
    expect(&report, "migration", "ok", "intact");
}

#[test]
fn a_blocked_userfaultfd_that_is_insisted_on_is_explained() {
    let mut command = restricted(block_userfaultfd);
    let output = command.env("UVM_FAULTS", "userfaultfd").output().unwrap();
    expect(&examine(&mut command, false), "runtime", "failed", "seccomp");
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("-> userfaultfd is blocked") && text.ends_with("does not work here.\n"));
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn a_limit_on_addresses_is_explained() {
    let limit = || setrlimit(Resource::RLIMIT_AS, TIB as u64, TIB as u64);
    expect(&examine(&mut restricted(limit), false), "runtime", "failed", "UVM_SPAN");
    assert_eq!(examine(restricted(limit).env("UVM_SPAN", "4G"), true)["span"], 4 * GIB);
}

#[test]
fn a_bad_setting_is_named() {
    let report = examine(uvm("doctor").env("UVM_READ_AHEAD", "lots"), false);
    expect(&report, "runtime", "failed", "UVM_READ_AHEAD");
}

#[test]
fn a_misspelt_variable_is_named_and_no_documented_one_is() {
    let report = examine(uvm("doctor").env("UVM_DEVICE_MEM", "4M"), true);
    expect(&report, "spelling", "limited", "UVM_DEVICE_MEM=");

    let pages =
        concat!(include_str!("../../docs/settings.md"), include_str!("../../docs/teams.md"));
    let rows = pages.lines().filter_map(|line| line.strip_prefix("| `UVM_")?.split('`').next());
    let mut command = uvm("doctor");
    command.env_clear().envs(rows.map(|name| (format!("UVM_{name}"), "?")));
    let report = examine(&mut command, false);
    assert!(!report.to_string().contains("spelling"), "{report:#}");
}

#[test]
fn an_exported_trace_is_listed_and_left_alone() {
    let trace = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&trace, "a program's trace").unwrap();
    expect(&examine(uvm("doctor").env("UVM_TRACE", trace.path()), true), "settings", "ok", "TRACE");
    assert_eq!(std::fs::read_to_string(&trace).unwrap(), "a program's trace");
}

#[test]
fn a_pool_that_gets_no_addresses_is_not_taken_for_a_bug() {
    let limit = || setrlimit(Resource::RLIMIT_AS, 4_096_000_000, 4_096_000_000);
    let output = restricted(limit).env("UVM_SPAN", "1G").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.ends_with(" here.\n") && !text.contains("report this"), "{output:?}");
}

#[test]
fn a_missing_gpu_hides_nothing_else() {
    let report = examine(uvm("doctor --device cuda").env("CUDA_VISIBLE_DEVICES", ""), false);
    expect(&report, "gpu", "failed", "none can be used");
    expect(&report, "migration", "ok", "intact");
}

#[test]
#[ignore = "needs a GPU"]
fn it_migrates_to_a_gpu() {
    let report = examine(&mut uvm("doctor --device cuda"), true);
    expect(&report, "gpu", "ok", "multiprocessors");
    expect(&report, "gpu migration", "ok", "128 MiB back");
}
