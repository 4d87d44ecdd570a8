//! `uvm trace`: runs a program with `UVM_TRACE` set, and stands in for it until it ends.

mod destination;

use std::ffi::OsString;
use std::path::{self, Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use uvm_runtime::{Eviction, internal};

use self::destination::Destination;
use crate::{child, options, report};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Where to write the trace. Further processes write beside it, with their id in the name
    #[arg(short, long, value_name = "FILE", default_value = "uvm-trace.jsonl")]
    output: PathBuf,
    /// Give every device this much memory, such as 512M
    #[arg(long, value_name = "SIZE", value_parser = options::device_memory)]
    device_memory: Option<usize>,
    /// Use this eviction policy: adaptive or fifo
    #[arg(long, value_name = "NAME")]
    eviction: Option<Eviction>,
    /// Let a fault bring this many chunks at most; 0 turns read-ahead off
    #[arg(long, value_name = "CHUNKS")]
    read_ahead: Option<usize>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let mut command = child::command(&args.command);
    let recording = Recording::start(&args.output, &mut command)?;
    command.envs(args.device_memory.map(|bytes| ("UVM_DEVICE_MEMORY", bytes.to_string())));
    command.envs(args.eviction.map(|policy| ("UVM_EVICTION", policy.to_string())));
    command.envs(args.read_ahead.map(|chunks| ("UVM_READ_AHEAD", chunks.to_string())));
    Ok(child::stand_in(&mut command, move || recording.summarize()))
}

/// The trace of one run of a program.
pub(crate) struct Recording<'a> {
    program: PathBuf,
    path: &'a Path,
    /// None if the trace goes to a stream.
    destination: Option<Destination<'a>>,
}

impl<'a> Recording<'a> {
    /// Has `command` write its trace to `output`.
    pub(crate) fn start(output: &'a Path, command: &mut Command) -> Result<Self> {
        let path = if output == Path::new("-") { "/dev/stdout".as_ref() } else { output };
        let destination =
            Destination::claim(path).with_context(|| format!("cannot write {}", path.display()))?;
        command.env("UVM_TRACE", path::absolute(path)?).env(internal::trace::KEEP, "1");
        command.env(internal::trace::REPLACE, destination.as_ref().map_or("", Destination::stamp));
        Ok(Self { program: command.get_program().into(), path, destination })
    }

    /// Says on stderr what has been recorded.
    pub(crate) fn summarize(self) {
        self.destination.iter().for_each(|it| summarize(&self.program, self.path, it));
    }
}

/// Nothing that goes wrong here may hide how the program ended.
fn summarize(program: &Path, path: &Path, destination: &Destination<'_>) {
    const MOST_NAMED: usize = 8;
    let (traces, stale) = (destination.traces(), destination.stale());
    if traces.is_empty() {
        return internal::warn(format_args!(
            "there is no trace: {} never used the uvm library, failed to build a runtime, or \
             could not write {}",
            program.display(),
            path.display()
        ));
    }
    traces.iter().for_each(|trace| report::summarize(trace));
    if !stale.is_empty() {
        let names = stale.iter().take(MOST_NAMED).map(|path| path.display().to_string());
        let more = (stale.len() > MOST_NAMED).then(|| format!("{} more", stale.len() - MOST_NAMED));
        let names: Vec<String> = names.chain(more).collect();
        internal::warn(format_args!("left from earlier runs: {}", names.join(", ")));
    }
}
