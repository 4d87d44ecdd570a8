//! Running other programs, and passing on the signals that are meant for them.

#![allow(unsafe_code)]

use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitCode, ExitStatus};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpgid, getpgrp, getpid, getppid};
use uvm_runtime::internal;

/// The signals that ask a program to stop. `SIGKILL` is passed on by the kernel.
pub(crate) const STOPPING: [Signal; 4] =
    [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];

/// A signal that was sent to this process.
#[derive(Clone, Copy)]
pub(crate) struct Received {
    pub(crate) signal: Signal,
    /// Whether it was typed at the terminal, which sends it to our whole process group.
    typed: bool,
}

impl Received {
    pub(crate) const TERMINATE: Self = Self { signal: Signal::SIGTERM, typed: false };

    pub(crate) fn pass_to(self, child: Pid) {
        if !self.typed || getpgid(Some(child)) != Ok(getpgrp()) {
            _ = signal::kill(child, self.signal);
        }
    }
}

/// Takes some signals, and the ends of children, in place of their usual effect.
pub(crate) struct Signals {
    descriptor: SignalFd,
    /// The mask that this process started with, which its children get.
    mask: SigSet,
}

impl Signals {
    pub(crate) fn watch(signals: impl IntoIterator<Item = Signal>) -> io::Result<Self> {
        let watched: SigSet = signals.into_iter().chain([Signal::SIGCHLD]).collect();
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let descriptor = SignalFd::with_flags(&watched, flags)?;
        // SAFETY: no handler is installed. If the signal were ignored, statuses would be lost.
        unsafe { signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        Ok(Self { descriptor, mask: watched.thread_swap_mask(SigmaskHow::SIG_BLOCK)? })
    }

    /// Starts `command` as a child that does not outlive this process.
    pub(crate) fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        let (mask, parent) = (self.mask, getpid());
        let prepare = move || {
            mask.thread_set_mask().and(prctl::set_pdeathsig(Signal::SIGKILL))?;
            if getppid() == parent { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
        };
        // SAFETY: it only makes system calls, which are allowed between fork and exec.
        unsafe { command.pre_exec(prepare) }.spawn()
    }

    /// Takes the signals that have arrived, other than the ends of children.
    pub(crate) fn take(&self) -> io::Result<Vec<Received>> {
        let mut received = Vec::new();
        while let Some(info) = self.descriptor.read_signal()? {
            let signal = Signal::try_from(info.ssi_signo as i32)?;
            // A hang-up comes from the kernel too, but may go to the session's leader alone.
            let typed = matches!(signal, Signal::SIGINT | Signal::SIGQUIT)
                && info.ssi_code == libc::SI_KERNEL;
            received.extend((signal != Signal::SIGCHLD).then_some(Received { signal, typed }));
        }
        Ok(received)
    }

    /// Sleeps until a signal has arrived or a child has ended, for `timeout` at most.
    pub(crate) fn wait(&self, timeout: impl Into<PollTimeout>) -> io::Result<()> {
        match poll(&mut [PollFd::new(self.descriptor.as_fd(), PollFlags::POLLIN)], timeout) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

/// The command that `words` spell: a program and its arguments.
pub(crate) fn command(words: &[OsString]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

/// Runs `command` in this process's stead, calls `afterwards` if it ran, and ends as it did.
pub(crate) fn stand_in(command: &mut Command, afterwards: impl FnOnce()) -> ExitCode {
    match supervise(command) {
        Ok(status) => {
            afterwards();
            end_like(status)
        }
        Err(error) => {
            let program = Path::new(command.get_program()).display();
            internal::warn(format_args!("cannot run {program}: {error}"));
            // As shells do.
            ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
        }
    }
}

fn supervise(command: &mut Command) -> io::Result<ExitStatus> {
    let others = [Signal::SIGALRM, Signal::SIGUSR1, Signal::SIGUSR2];
    let signals = Signals::watch(STOPPING.into_iter().chain(others))?;
    let mut child = signals.spawn(command)?;
    loop {
        let received = signals.take()?;
        if let Some(status) = child.try_wait()? {
            return Ok(signals.mask.thread_set_mask().map(|()| status)?);
        }
        received.into_iter().for_each(|signal| signal.pass_to(Pid::from_raw(child.id() as i32)));
        signals.wait(PollTimeout::NONE)?;
    }
}

/// Exits with `status`, or dies of the same signal.
fn end_like(status: ExitStatus) -> ExitCode {
    if let Some(number) = status.signal() {
        // A core of this process would take the place of the program's.
        _ = prctl::set_dumpable(false);
        // SAFETY: no handler is installed, and raising a signal touches no memory.
        unsafe {
            libc::signal(number, libc::SIG_DFL);
            libc::raise(number);
        }
    }
    ExitCode::from(code(status))
}

/// The status as a shell reports it.
pub(crate) fn code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
