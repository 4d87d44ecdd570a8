//! `uvm exec`: runs a program with the library that serves its GPU memory preloaded.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::{self, Command, ExitCode};

use anyhow::{Context, Result};
use nix::sys::memfd::{MFdFlags, memfd_create};
use uvm_runtime::internal::exec::{self, Tally};
use uvm_runtime::{internal, parse_size};

use crate::trace::Recording;
use crate::{child, options};

static LIBRARY: &[u8] = include_bytes!(env!("PRELOADED_LIBRARY"));

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The most GPU memory for each process, such as 8G [default: what is free, less 1 GiB]
    #[arg(long, value_name = "SIZE", value_parser = options::device_memory)]
    device_memory: Option<usize>,
    /// The most that each process may put on the host beyond that [default: half of what is available]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    host_memory: Option<usize>,
    /// Record a trace for `uvm report` in this file
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// A file in memory, which this process's descendants can open by its path for as long as it lives.
/// So nothing is left behind, and no directory has to be writable.
struct Shared(File);

impl Shared {
    fn new(name: &str) -> Result<Self> {
        let descriptor = memfd_create(name, MFdFlags::MFD_CLOEXEC);
        Ok(Self(descriptor.with_context(|| format!("cannot make {name} in memory"))?.into()))
    }

    fn path(&self) -> OsString {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd()).into()
    }
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let (mut library, counts) = (Shared::new("libuvm-exec.so")?, Shared::new("uvm-tally")?);
    library.0.write_all(LIBRARY)?;
    let tally = Tally::in_file(&counts.0)?;

    if args.device_memory.is_none() && env::var_os("UVM_DEVICE_MEMORY").is_some() {
        internal::warn("UVM_DEVICE_MEMORY does not limit `uvm exec`: use --device-memory");
    }
    let mut command = child::command(&args.command);
    // An outer `uvm exec` has preloaded the library already, and two would serve each other.
    if env::var_os(exec::TALLY).is_none() || env::var_os("LD_PRELOAD").is_none() {
        let others = env::var_os("LD_PRELOAD").filter(|others| !others.is_empty());
        let libraries: Vec<_> = [library.path()].into_iter().chain(others).collect();
        command.env("LD_PRELOAD", libraries.join(":".as_ref()));
    }
    command.env(exec::TALLY, counts.path());
    command.envs(args.device_memory.map(|bytes| (exec::DEVICE_MEMORY, bytes.to_string())));
    command.envs(args.host_memory.map(|bytes| (exec::HOST_MEMORY, bytes.to_string())));
    let_jax_grow(&mut command);
    let recording =
        args.trace.as_deref().map(|path| Recording::start(path, &mut command)).transpose()?;

    Ok(child::stand_in(&mut command, || {
        recording.into_iter().for_each(Recording::summarize);
        if tally.has_overflowed() {
            internal::warn(tally);
        }
    }))
}

/// JAX takes three quarters of the size that the GPU reports, and never asks for more. Unless the
/// user has chosen otherwise, this has it take what it needs.
fn let_jax_grow(command: &mut Command) {
    const PREALLOCATE: &str = "XLA_PYTHON_CLIENT_PREALLOCATE";
    const FRACTIONS: [&str; 2] = ["XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"];
    let wants_it = env::var(PREALLOCATE).is_ok_and(|it| !["false", "False", "0"].contains(&&*it));
    if !wants_it && FRACTIONS.iter().all(|name| env::var_os(name).is_none()) {
        command.env(PREALLOCATE, "false").env(FRACTIONS[0], "1000");
    }
}
