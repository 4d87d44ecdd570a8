//! `uvm exec`, with programs that know only CUDA's driver. Those that need a GPU run on the
//! simulated driver and on a real one alike.

#![allow(unsafe_code)]

#[path = "../command/mod.rs"]
#[allow(dead_code, reason = "other tests use the rest")]
mod command;
mod gpu;
mod managed;
mod plain;
mod process;

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::LazyLock;

use uvm_tests::Child;

/// Runs the calling test again under `uvm exec OPTIONS`, as an ordinary user.
fn exec(options: &str) -> Child {
    // The child inherits this descriptor, and may be unable to enter the build directory.
    static TESTS: LazyLock<OwnedFd> =
        LazyLock::new(|| nix::unistd::dup(File::open("/proc/self/exe").unwrap()).unwrap());
    let line = format!("exec {options} -- /proc/self/fd/{}", TESTS.as_raw_fd());
    Child::with(command::unprivileged(&line))
}

/// The lines of `output` that uvm wrote.
fn said(output: &str) -> Vec<&str> {
    output.lines().filter_map(|line| Some(line.split_once("uvm: ")?.1)).collect()
}
