//! `uvm trace`: runs a program with `UVM_TRACE` set, and stands in for it until it ends.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{self, Path, PathBuf};
use std::process::{self, Child, Command, ExitCode, ExitStatus};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use nix::sys::prctl;
use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use uvm_runtime::{Eviction, parse_size};

use crate::report;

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
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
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
    let (output, program) = (&args.output, Path::new(&args.command[0]));
    let mut command = Command::new(program);
    command.args(&args.command[1..]);
    command.env("UVM_TRACE", path::absolute(output)?).env(uvm::trace::KEEP, "1");
    command.envs(args.device_memory.map(|bytes| ("UVM_DEVICE_MEMORY", bytes.to_string())));
    command.envs(args.eviction.map(|policy| ("UVM_EVICTION", policy.to_string())));
    command.envs(args.read_ahead.map(|chunks| ("UVM_READ_AHEAD", chunks.to_string())));

    let earlier = siblings(output);
    let destination =
        Destination::clear(output).with_context(|| format!("cannot write {}", output.display()))?;
    let status = match supervise(&mut command) {
        Ok(status) => status,
        Err(error) => {
            eprintln!("uvm: cannot run {}: {error}", program.display());
            // As shells do.
            return Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
                127
            } else {
                126
            }));
        }
    };

    if let Some(destination) = destination {
        let own = destination.is_written().then_some(output.clone());
        let traces: Vec<_> = own.into_iter().chain(&siblings(output) - &earlier).collect();
        // Nothing that goes wrong here may hide how the program ended.
        _ = summarize(program, &traces, &mut io::stderr().lock());
    }
    Ok(end_like(status))
}

/// An empty file for the trace. Whatever was there before comes back on drop, unless a new trace
/// has taken its place.
struct Destination<'a> {
    path: &'a Path,
    aside: Option<PathBuf>,
}

impl<'a> Destination<'a> {
    /// None if `path` is a pipe or a device, which is written as it is and cannot be read back.
    fn clear(path: &'a Path) -> Result<Option<Self>> {
        let aside = match fs::metadata(path) {
            Ok(about) if about.is_dir() => bail!("it is a directory"),
            Ok(about) if !about.is_file() => return Ok(None),
            Ok(_) => {
                let file = File::options().append(true).open(path)?;
                if let Err((_, Errno::EWOULDBLOCK)) =
                    Flock::lock(file, FlockArg::LockSharedNonblock)
                {
                    bail!("another program is being traced to it: choose another file with -o");
                }
                if path.is_symlink() {
                    File::create(path)?;
                    return Ok(Some(Self { path, aside: None }));
                }
                let aside = path.with_extension(format!("before-{}", process::id()));
                fs::rename(path, &aside)?;
                Some(aside)
            }
            Err(_) => None,
        };
        let destination = Self { path, aside };
        File::create(path)?;
        Ok(Some(destination))
    }

    fn is_written(&self) -> bool {
        fs::metadata(self.path).is_ok_and(|about| about.len() > 0)
    }
}

impl Drop for Destination<'_> {
    fn drop(&mut self) {
        _ = match (&self.aside, self.is_written()) {
            (Some(aside), true) => fs::remove_file(aside),
            (Some(aside), false) => fs::rename(aside, self.path),
            (None, false) if !self.path.is_symlink() => fs::remove_file(self.path),
            (None, _) => Ok(()),
        };
    }
}

/// The traces that further processes have written beside `output`.
fn siblings(output: &Path) -> BTreeSet<PathBuf> {
    let directory = output.parent().filter(|parent| !parent.as_os_str().is_empty());
    let entries = fs::read_dir(directory.unwrap_or(".".as_ref())).into_iter().flatten().flatten();
    let paths = entries.map(|entry| output.with_file_name(entry.file_name()));
    paths.filter(|path| uvm::trace::is_sibling(output, path)).collect()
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

fn summarize(program: &Path, traces: &[PathBuf], out: &mut impl Write) -> io::Result<()> {
    if traces.is_empty() {
        writeln!(
            out,
            "uvm: {} never used the uvm library, so there is no trace",
            program.display()
        )?;
    }
    traces.iter().try_for_each(|trace| report::summarize(trace, out))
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
