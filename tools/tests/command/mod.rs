//! Running the `uvm` command as a user would.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;

use nix::unistd::Uid;
use serde_json::Value;
use uvm_tests::NOBODY;

/// `uvm`, with the words of `line` as its arguments.
pub(crate) fn uvm(line: &str) -> Command {
    // Through a descriptor, even a user who cannot enter the build directory can run it.
    static PROGRAM: LazyLock<File> =
        LazyLock::new(|| File::open(env!("CARGO_BIN_EXE_uvm")).unwrap());
    let mut command = Command::new(format!("/proc/self/fd/{}", PROGRAM.as_raw_fd()));
    command.arg0("uvm").args(line.split_whitespace());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The same, as `nobody` if this is root.
pub(crate) fn unprivileged(line: &str) -> Command {
    let mut command = uvm(line);
    if Uid::effective().is_root() {
        command.uid(NOBODY).gid(NOBODY).current_dir("/");
    }
    command
}

/// What a command printed, as JSON. It must have exited with `code`.
#[track_caller]
pub(crate) fn json(output: &Output, code: i32) -> Value {
    assert_eq!(output.status.code(), Some(code), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap_or_else(|error| panic!("{error}: {output:?}"))
}
