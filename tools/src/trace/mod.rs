//! `uvm trace`: runs a program with `UVM_TRACE` set, and stands in for it until it ends.

#![allow(unsafe_code)]

mod destination;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{self, Path, PathBuf};
use std::process::{Child, Command, ExitCode, ExitStatus};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use uvm_runtime::Eviction;
use uvm_runtime::internal;

use self::destination::Destination;
use crate::{options, report};

/// The signals that are passed on. `SIGKILL` is too, by the kernel.
const PASSED: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGALRM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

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
    let program = Path::new(&args.command[0]);
    let path = if args.output == Path::new("-") { "/dev/stdout".as_ref() } else { &*args.output };
    let destination =
        Destination::claim(path).with_context(|| format!("cannot write {}", path.display()))?;

    let mut command = Command::new(program);
    command.args(&args.command[1..]);
    command.env("UVM_TRACE", path::absolute(path)?).env(internal::trace::KEEP, "1");
    command.env(internal::trace::REPLACE, destination.as_ref().map_or("", Destination::stamp));
    command.envs(args.device_memory.map(|bytes| ("UVM_DEVICE_MEMORY", bytes.to_string())));
    command.envs(args.eviction.map(|policy| ("UVM_EVICTION", policy.to_string())));
    command.envs(args.read_ahead.map(|chunks| ("UVM_READ_AHEAD", chunks.to_string())));
    let status = match supervise(&mut command) {
        Ok(status) => status,
        Err(error) => {
            internal::warn(format_args!("cannot run {}: {error}", program.display()));
            // As shells do.
            return Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
                127
            } else {
                126
            }));
        }
    };

    if let Some(destination) = destination {
        summarize(program, path, &destination);
    }
    Ok(end_like(status))
}

/// Runs `command` to its end, and gives it the signals that are sent to this process meanwhile.
fn supervise(command: &mut Command) -> io::Result<ExitStatus> {
    let watched: SigSet = PASSED.into_iter().chain([Signal::SIGCHLD]).collect();
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC)?;
    // SAFETY: no handler is installed. If the signal were ignored, the status would be lost.
    unsafe { signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let mask = watched.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let prepare = move || Ok(prctl::set_pdeathsig(Signal::SIGKILL).and(mask.thread_set_mask())?);
    // SAFETY: `prepare` makes two system calls and allocates nothing.
    let child = unsafe { command.pre_exec(prepare) }.spawn();
    let status = child.and_then(|child| relay(child, &signals));
    mask.thread_set_mask()?;
    status
}

fn relay(mut child: Child, signals: &SignalFd) -> io::Result<ExitStatus> {
    loop {
        let received = match signals.read_signal() {
            Ok(Some(received)) => received,
            Ok(None) | Err(Errno::EINTR) => continue,
            Err(errno) => return Err(errno.into()),
        };
        let signal = Signal::try_from(received.ssi_signo as i32)?;
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // The terminal sends these to the whole group, so the program has had its own.
        let typed = matches!(signal, Signal::SIGINT | Signal::SIGQUIT)
            && received.ssi_code == libc::SI_KERNEL;
        if signal != Signal::SIGCHLD && !typed {
            _ = signal::kill(Pid::from_raw(child.id() as i32), signal);
        }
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

/// Exits with `status`, or dies of the same signal.
fn end_like(status: ExitStatus) -> ExitCode {
    let Some(number) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    // A core of this process would take the place of the program's.
    _ = prctl::set_dumpable(false);
    // SAFETY: no handler is installed, and raising a signal touches no memory.
    unsafe {
        libc::signal(number, libc::SIG_DFL);
        libc::raise(number);
    }
    ExitCode::from(128 + number as u8)
}
