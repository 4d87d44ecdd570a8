//! Running the calling test again as every PE of a job.
//!
//! A test begins with [`as_pe`], which in a PE runs the PE's part and exits. What follows it runs
//! only in the test's own process, and starts the jobs.

use std::ffi::OsString;
use std::fmt::Debug;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, io, thread};

use nix::unistd::Uid;
use tempfile::TempDir;
use uvm_runtime::team::World;
use uvm_runtime::{ErrorKind, Result};
use uvm_tests::{Ended, NOBODY};

pub(crate) const MPI: bool = cfg!(feature = "mpi");
pub(crate) const IPC: bool = !cfg!(feature = "no-ipc");

const CASE: &str = "UVM_TEST_CASE";
/// A letter for each PE: the name of its node, or `-` to turn its IPC off.
const NODES: &str = "UVM_TEST_NODES";
const FINISHED: &str = "a PE finished";
/// Seconds. Far longer than any job takes, so only a hang reaches it.
const WATCHDOG: &str = "600";

/// In a PE, the job's case and the rank that the launcher gave it.
pub(crate) fn launched() -> Option<(String, usize)> {
    let rank = env::var(if MPI { "OMPI_COMM_WORLD_RANK" } else { "UVM_PE" });
    Some((env::var(CASE).ok()?, rank.map_or(0, |rank| rank.parse().unwrap())))
}

/// In a PE, the letter of each PE's node.
pub(crate) fn nodes() -> Vec<u8> {
    env::var(NODES).unwrap().into_bytes()
}

pub(crate) fn set_env(name: &str, value: &str) {
    // SAFETY: a PE runs one test, which calls this before it starts any thread.
    unsafe { env::set_var(name, value) };
}

/// In a PE, calls `body` between init and finalize, and exits.
pub(crate) fn as_pe(body: impl FnOnce(World)) {
    as_process(|_, rank| {
        let world = World::init().unwrap();
        assert_eq!((world.my_pe(), world.n_pes()), (rank, nodes().len()));
        body(world);
        world.finalize().unwrap();
    });
}

/// In a PE, calls `body` with the case and the rank, and exits.
pub(crate) fn as_process(body: impl FnOnce(&str, usize)) {
    let Some((case, rank)) = launched() else { return };
    match nodes()[rank] {
        b'-' => set_env("UVM_IPC", "0"),
        b'a' => {}
        node => set_env("UVM_NODE", &char::from(node).to_string()),
    }
    body(&case, rank);
    say(FINISHED);
    std::process::exit(0);
}

/// Prints a line that other PEs' output cannot split.
pub(crate) fn say(line: &str) {
    io::stdout().write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// Fails unless `outcome` is an error of `kind` whose message has `words`.
#[track_caller]
pub(crate) fn refused<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[derive(Debug)]
pub(crate) struct Job {
    nodes: String,
    case: String,
    environment: Vec<(&'static str, OsString)>,
    /// Holds copies of the programs, where any user can run them.
    public: Option<TempDir>,
}

impl Job {
    /// A job with one PE for each letter of `nodes`.
    pub(crate) fn on(nodes: &str) -> Self {
        Self { nodes: nodes.to_owned(), case: String::new(), environment: Vec::new(), public: None }
    }

    /// 1, 2, 5 and 8 PEs on one node, and the last three on two nodes and with IPC off.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let one = ["a", "aa", "aaaaa", "aaaaaaaa"];
        one.into_iter().chain(["ab", "aaabb", "abababab", "-----"]).map(Self::on)
    }

    pub(crate) fn pes(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn case(self, case: &str) -> Self {
        Self { case: case.to_owned(), ..self }
    }

    pub(crate) fn env(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.environment.push((name, value.into()));
        self
    }

    /// Runs as `nobody` if this is root.
    pub(crate) fn unprivileged(self) -> Self {
        let public = Uid::effective().is_root().then(|| TempDir::new().unwrap());
        Self { public, ..self }
    }

    /// `program`, or a copy that the job's user can run.
    fn reachable(&self, program: &Path) -> PathBuf {
        let Some(public) = &self.public else { return program.to_owned() };
        // If this process wrote it, another test's fork could keep it open and so unable to run.
        assert!(Command::new("cp").arg(program).arg(public.path()).status().unwrap().success());
        public.path().join(program.file_name().unwrap())
    }

    /// The launcher, under a watchdog, and ready for a program and its arguments.
    pub(crate) fn launcher(&self) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--kill-after=10", WATCHDOG]).stdin(Stdio::null());
        command.envs(self.environment.iter().cloned());
        if MPI {
            // Between nodes TCP, on loopback, is all that there is.
            let spread = self.nodes.bytes().any(|node| node != b'a');
            let ways = if spread { "self,tcp" } else { "self,vader" };
            command.args(["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
            for (name, value) in [
                ("pml", "ob1"),
                ("btl", ways),
                ("btl_tcp_if_include", "lo"),
                ("oob_tcp_if_include", "lo"),
                ("mpi_yield_when_idle", "0"),
            ] {
                command.args(["--mca", name, value]);
            }
        } else {
            command.arg(self.reachable(env!("CARGO_BIN_EXE_uvm").as_ref())).arg("run");
        }
        if let Some(public) = &self.public {
            std::os::unix::fs::chown(public, Some(NOBODY), Some(NOBODY)).unwrap();
            command.uid(NOBODY).gid(NOBODY).current_dir(public);
            command.env("HOME", public.path()).env("TMPDIR", public.path());
        }
        command.args(["-n", &self.pes().to_string()]);
        command
    }

    /// Runs the calling test as the job's PEs, until they and all that they started have ended.
    pub(crate) fn run(&self) -> Ended {
        self.run_in(r#"exec "$@""#)
    }

    /// The same, where each PE is a shell `script` whose arguments run the test.
    pub(crate) fn run_in(&self, script: &str) -> Ended {
        let test = thread::current().name().unwrap().to_owned();
        let (mut reader, writer) = io::pipe().unwrap();
        let mut launcher = (self.launcher().args(["sh", "-c", script, "sh"]))
            .arg(self.reachable(&env::current_exe().unwrap()))
            .args([&test, "--exact", "--nocapture", "--include-ignored"])
            .envs([(CASE, &self.case), (NODES, &self.nodes)])
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .spawn()
            .unwrap();
        let mut output = Vec::new();
        reader.read_to_end(&mut output).unwrap();
        let (status, output) = (launcher.wait().unwrap(), String::from_utf8_lossy(&output).into());
        assert_ne!(status.code(), Some(124), "{self:?} hung:\n{output}");
        Ended { status, output }
    }

    /// Fails unless every PE gets to the end of its part.
    pub(crate) fn check(self) {
        let Ended { status, output } = self.run();
        let finished = output.matches(FINISHED).count();
        assert!(status.success() && finished == self.pes(), "{self:?}, {status}:\n{output}");
    }
}

/// The state of a process or a thread, such as `S` for asleep, unless it is gone.
pub(crate) fn state(id: impl std::fmt::Display) -> Option<char> {
    let process = procfs::process::Process::new(id.to_string().parse().ok()?).ok()?;
    Some(process.stat().ok()?.state)
}
