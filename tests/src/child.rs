//! Running a test in a process of its own, under a watchdog.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid};

/// The id of the user and the group `nobody`.
pub const NOBODY: u32 = 65534;

const MARK: &str = "UVM_TEST_CHILD";
/// Far longer than any test takes, even emulated. Only a hang reaches it.
const WATCHDOG: Duration = Duration::from_secs(600);

/// Runs the calling test again in a new process, where a closure is called.
///
/// What the test does before the call happens in both processes, so a test has only one child.
#[derive(Debug)]
pub struct Child(Command);

/// How a [`Child`] ended.
#[derive(Debug)]
pub struct Ended {
    /// Its exit status.
    pub status: ExitStatus,
    /// What it wrote to stdout and stderr.
    pub output: String,
}

impl Child {
    /// A child for the calling test.
    #[expect(clippy::new_without_default, reason = "it depends on the calling thread")]
    pub fn new() -> Self {
        // This path works even for a user who cannot enter the build directory.
        Self::with(Command::new("/proc/self/exe"))
    }

    /// A child that `command` starts, when it is given the test program's arguments.
    pub fn with(mut command: Command) -> Self {
        let test = thread::current().name().expect("tests' threads are named").to_owned();
        command
            .args([&test, "--exact", "--nocapture", "--include-ignored"])
            .env(MARK, "1")
            .stdin(Stdio::null());
        Self(command)
    }

    /// Sets an environment variable.
    #[must_use]
    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// Runs as `nobody` if this is root.
    #[must_use]
    pub fn unprivileged(mut self) -> Self {
        if Uid::effective().is_root() {
            self.0.uid(NOBODY).gid(NOBODY).current_dir("/");
        }
        self
    }

    /// Calls `body` in the child, and says how that ended.
    pub fn run(mut self, body: impl FnOnce()) -> Ended {
        if env::var_os(MARK).is_some() {
            body();
            println!("{MARK} finished");
            std::process::exit(0);
        }
        let (mut reader, writer) = std::io::pipe().unwrap();
        let mut child = self.0.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
        drop(self);
        let pid = Pid::from_raw(child.id() as i32);
        let (alive, done) = mpsc::channel::<()>();
        let watchdog = thread::spawn(move || {
            let hung = done.recv_timeout(WATCHDOG) == Err(mpsc::RecvTimeoutError::Timeout);
            hung && kill(pid, Signal::SIGKILL).is_ok()
        });
        let mut output = Vec::new();
        reader.read_to_end(&mut output).unwrap();
        drop(alive);
        let (hung, status) = (watchdog.join().unwrap(), child.wait().unwrap());
        let output = String::from_utf8_lossy(&output).into_owned();
        assert!(!hung, "the child hung:\n{output}");
        Ended { status, output }
    }

    /// Calls `body` in the child, and fails unless it returns there.
    pub fn check(self, body: impl FnOnce()) {
        self.output(body);
    }

    /// The same, and returns what the child wrote.
    pub fn output(self, body: impl FnOnce()) -> String {
        let Ended { status, output } = self.run(body);
        assert!(
            status.success() && output.contains(MARK),
            "the child ended with {status}:\n{output}"
        );
        output
    }
}
