//! `uvm run`: starts PEs, and stops them all as soon as one can no longer be waited for.

#![allow(unsafe_code)]

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use clap::builder::RangedU64ValueParser;
use nix::sys::prctl;
use nix::sys::signal::{self, Signal};
use nix::unistd::{Pid, getpid};
use uvm_runtime::internal;
use uvm_runtime::team::job::{Job, MAX_PES, Standing};

use crate::child::{self, Received, STOPPING, Signals, code};

/// How long PEs have to end by themselves before they are killed.
const GRACE: Duration = Duration::from_secs(2);
/// How often the roster is read, in milliseconds. Nothing announces that a PE has joined.
const TICK: u8 = 100;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// How many PEs to start
    #[arg(short = 'n', long, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_PES as u64))]
    pes: usize,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut launcher = Launcher::new(args.pes)?;
    let status = (0..args.pes)
        .try_for_each(|pe| launcher.start(&args.command, pe))
        .and_then(|()| launcher.supervise());
    if status.is_err() {
        launcher.stop(Some(Received::TERMINATE))?;
    }
    status.map(ExitCode::from)
}

struct Launcher {
    job: Job,
    signals: Signals,
    /// Each PE's process, and how it ended.
    pes: Vec<(Pid, Option<ExitStatus>)>,
    /// The children that this process had before it became `uvm run`. They are no part of the job.
    inherited: HashSet<Pid>,
    /// The children that have been asked to stop.
    asked: HashSet<Pid>,
    /// When a PE was first seen to have ended without finalizing.
    lost_at: Option<Instant>,
}

impl Launcher {
    fn new(pes: usize) -> anyhow::Result<Self> {
        // Whatever the PEs leave behind becomes our child, so that it can be found and stopped.
        prctl::set_child_subreaper(true)?;
        let signals = Signals::watch(STOPPING.into_iter().filter(|&signal| !is_ignored(signal)))?;
        let (inherited, asked) = (children(), HashSet::new());
        Ok(Self { job: Job::new(pes)?, signals, pes: Vec::new(), inherited, asked, lost_at: None })
    }

    fn start(&mut self, words: &[OsString], pe: usize) -> anyhow::Result<()> {
        let mut command = child::command(words);
        command.stdin(if pe == 0 { Stdio::inherit() } else { Stdio::null() });
        self.job.enlist(&mut command, pe);
        let child = self.signals.spawn(&mut command);
        let child = child.with_context(|| format!("cannot start {:?}", words[0]))?;
        self.pes.push((Pid::from_raw(child.id() as i32), None));
        Ok(())
    }

    /// Waits for the job to end, and returns its exit status.
    fn supervise(&mut self) -> anyhow::Result<u8> {
        loop {
            self.reap();
            // A Ctrl-C reaches the PEs too, and is not their failure.
            if let Some(&request) = self.signals.take()?.first() {
                self.stop(Some(request))?;
                return Ok(128 + request.signal as u8);
            }
            let standings = self.job.standings();
            for (pe, standing) in standings.iter().enumerate() {
                if let Standing::Ending(status) = *standing {
                    if status != 0 {
                        internal::warn(format_args!("PE {pe} ended the job with status {status}"));
                    }
                    self.stop(None)?;
                    if self.pes[pe].1.is_some_and(|ended| ended.signal() == Some(libc::SIGKILL)) {
                        internal::warn(format_args!(
                            "PE {pe} was killed: it had {GRACE:?} to exit"
                        ));
                    }
                    return Ok(status);
                }
            }
            if let Some((pe, status)) = self.deserter(&standings) {
                let missed = match standings[pe] {
                    _ if !status.success() => "",
                    Standing::Absent => " without calling init",
                    _ => " without calling finalize",
                };
                internal::warn(format_args!(
                    "PE {pe} {}{missed}, so the job stops",
                    describe(status)
                ));
                return self.stop(Some(Received::TERMINATE)).map(|()| code(status).max(1));
            }
            if let Some(pe) = self.lost(&standings) {
                internal::warn(format_args!(
                    "PE {pe} ended without calling finalize, so the job stops"
                ));
                return self.stop(Some(Received::TERMINATE)).map(|()| 1);
            }
            if self.pes.iter().all(|(_, status)| status.is_some()) {
                let Some((pe, status)) = self.ended().find(|(_, status)| !status.success()) else {
                    return Ok(0);
                };
                internal::warn(format_args!("PE {pe} {}", describe(status)));
                return self.stop(Some(Received::TERMINATE)).map(|()| code(status));
            }
            self.signals.wait(TICK)?;
        }
    }

    fn ended(&self) -> impl Iterator<Item = (usize, ExitStatus)> {
        self.pes.iter().enumerate().filter_map(|(pe, &(_, status))| Some((pe, status?)))
    }

    /// A PE that has died, or has exited while others may be waiting for it.
    fn deserter(&self, standings: &[Standing]) -> Option<(usize, ExitStatus)> {
        let uses_teams = standings.iter().any(|&standing| standing != Standing::Absent);
        self.ended().find(|&(pe, status)| match standings[pe] {
            Standing::Finalized => status.signal().is_some(),
            _ => uses_teams || !status.success(),
        })
    }

    /// A PE that has ended without finalizing, behind a script that goes on. The script is given a
    /// while to end too, because only it can tell how the PE ended.
    fn lost(&mut self, standings: &[Standing]) -> Option<usize> {
        let is_lost = |&pe: &usize| standings[pe] == Standing::Joined && self.job.has_ended(pe);
        let pe = (0..standings.len()).find(is_lost)?;
        (self.lost_at.get_or_insert_with(Instant::now).elapsed() > GRACE).then_some(pe)
    }

    /// Ends the PEs and all that they started. They get `request`, or without one are told to exit.
    fn stop(&mut self, request: Option<Received>) -> anyhow::Result<()> {
        if request.is_none() {
            self.job.dismiss();
        }
        let deadline = Instant::now() + GRACE;
        loop {
            self.reap();
            // Each process that ends hands us its children, such as the PE behind a script.
            let mut left = &children() - &self.inherited;
            left.extend(self.pes.iter().filter(|pe| pe.1.is_none()).map(|pe| pe.0));
            if left.is_empty() {
                return Ok(());
            }
            for child in left {
                if Instant::now() > deadline {
                    _ = signal::kill(child, Signal::SIGKILL);
                } else if let Some(request) = request
                    && self.asked.insert(child)
                {
                    request.pass_to(child);
                }
            }
            self.signals.wait(TICK)?;
            self.signals.take()?;
        }
    }

    /// Collects the children that have ended.
    fn reap(&mut self) {
        let mut raw = 0;
        // SAFETY: `raw` is valid. Unlike `nix`'s, this call copes with real-time signals.
        while let child @ 1.. = unsafe { libc::waitpid(-1, &mut raw, libc::WNOHANG) } {
            let child = Pid::from_raw(child);
            self.inherited.remove(&child);
            self.asked.remove(&child);
            if let Some(pe) = self.pes.iter_mut().find(|pe| **pe == (child, None)) {
                pe.1 = Some(ExitStatus::from_raw(raw));
            }
        }
    }
}

/// Whether we were started with `signal` ignored, as `nohup` does.
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a `sigaction`, and without a new one the call only reads the old.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Our own children. Their ids cannot be reused before we reap them.
fn children() -> HashSet<Pid> {
    let processes = procfs::process::all_processes().into_iter().flatten();
    let stats = processes.filter_map(|process| process.ok()?.stat().ok());
    stats
        .filter(|stat| stat.ppid == getpid().as_raw())
        .map(|stat| Pid::from_raw(stat.pid))
        .collect()
}

fn describe(status: ExitStatus) -> String {
    match status.signal().map(|number| (number, Signal::try_from(number))) {
        Some((_, Ok(signal))) => format!("was killed by {signal}"),
        Some((number, _)) => format!("was killed by signal {number}"),
        None => format!("exited with status {}", code(status)),
    }
}
