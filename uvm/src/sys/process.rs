//! What the tracer needs of its process: other threads' whereabouts, file locks and exit handlers.

use std::fmt::Display;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use parking_lot::Mutex;

use super::Errno;
use super::descriptor::Kept;
use super::thread::ThreadId;

/// How much of a stack is read.
const STACK_BYTES: usize = 2048;
/// How many threads' files stay open.
const KEPT_THREADS: usize = 16;

/// Looks at other threads. It keeps its files open, since opening one costs as much as reading it.
#[derive(Default)]
pub(crate) struct Inspector {
    memory: OnceLock<Option<Kept>>,
    /// The most recently used last.
    threads: Mutex<Vec<(ThreadId, Kept)>>,
}

impl Inspector {
    /// The stack pointer and the program counter of `thread`, unless it is running.
    pub(crate) fn registers(&self, thread: ThreadId) -> Option<(u64, u64)> {
        let mut text = [0; 256];
        let mut read = |file: Kept| Some((file.get().ok()?.read_at(&mut text, 0).ok()?, file));
        let kept = self.threads.lock().extract_if(.., |(id, _)| *id == thread).next();
        // A kept file fails if its thread has ended and another has the same id.
        let (length, file) = kept
            .and_then(|(_, file)| read(file))
            .or_else(|| read(open(&format!("/proc/self/task/{thread}/syscall"))?))?;
        let mut threads = self.threads.lock();
        if threads.len() == KEPT_THREADS {
            threads.remove(0);
        }
        threads.push((thread, file));

        let fields = str::from_utf8(&text[..length]).ok()?.split_whitespace().rev();
        let mut values =
            fields.map(|field| u64::from_str_radix(field.strip_prefix("0x")?, 16).ok());
        let pc = values.next()??;
        Some((values.next()??, pc))
    }

    /// The words from `pointer` up, as far as they can be read.
    pub(crate) fn stack(&self, pointer: u64) -> Vec<u64> {
        let mut bytes = [0; STACK_BYTES];
        // Where a touch would fault this fails instead, even if the stack is managed (invariant 4).
        let memory = self.memory.get_or_init(|| open("/proc/self/mem"));
        let read =
            memory.as_ref().and_then(|memory| memory.get().ok()?.read_at(&mut bytes, pointer).ok());
        bytes[..read.unwrap_or(0)].as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect()
    }
}

fn open(path: &str) -> Option<Kept> {
    File::open(path).and_then(Kept::new).ok()
}

/// Locks `file` until it is closed, or says that somebody else has.
pub(crate) fn is_locked_elsewhere(file: &File) -> bool {
    // SAFETY: the call takes only an open descriptor and flags.
    let locked = unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) };
    Errno::result(locked) == Err(Errno::EWOULDBLOCK)
}

/// Has `handler` called when the process exits.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: it is a safe function, and the C library calls it before unloading its code.
    unsafe { libc::atexit(handler) };
}

/// Writes a line to stderr: in one call, so that those of several processes do not mix, and without
/// the lock that a faulting thread may hold.
pub fn warn(what: impl Display) {
    _ = nix::unistd::write(std::io::stderr(), format!("uvm: {what}\n").as_bytes());
}
