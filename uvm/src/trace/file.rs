//! Trace files: one for each path and process, open until the process ends.
//!
//! Child processes inherit `UVM_TRACE`. A process therefore locks its file, and one that finds the
//! file taken writes beside it: `trace.jsonl` becomes `trace.PID.jsonl`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};
use std::sync::Once;
use std::time::Duration;
use std::{env, iter, process};

use parking_lot::Mutex;
use serde::Serialize;

use super::code::stamp;
use super::record::{Event, FORMAT, Header, Record, VERSION};
use super::sink::{Destination, Sink};
use crate::sys::process::{at_exit, is_locked_elsewhere, warn};
use crate::{ErrorKind, Kept, Result, forked, parse_switch, setting};

/// While this switch is on, a file that has anything in it counts as taken. That keeps apart
/// the traces of processes that run one after another.
pub const KEEP: &str = "UVM_TRACE_KEEP";
/// The [`stamp`] of an earlier trace, which is replaced in spite of [`KEEP`]. The first process to
/// do so changes the stamp, and a run that records nothing changes nothing.
pub const REPLACE: &str = "UVM_TRACE_REPLACE";

struct Shared {
    asked: PathBuf,
    file: Kept,
    sink: Sink,
}

static FILES: Mutex<Vec<Shared>> = Mutex::new(Vec::new());

/// The sink of this process's trace at `path`.
pub(super) fn open(path: &Path) -> Result<Sink> {
    let explain = |error: io::Error| {
        ErrorKind::Io.error(format_args!("cannot write the trace {}: {error}", path.display()))
    };
    let asked = path::absolute(path).map_err(explain)?;
    let mut files = FILES.lock();
    files.retain(|shared| {
        shared.file.get().and_then(File::metadata).is_ok_and(|about| about.nlink() > 0)
    });
    if let Some(shared) = files.iter().find(|shared| shared.asked == asked) {
        return Ok(shared.sink.clone());
    }
    let keep = setting(KEEP, parse_switch)?.unwrap_or(false);
    let file = claim(&asked, keep).and_then(Kept::new).map_err(explain)?;
    let copy = file.get().and_then(File::try_clone).and_then(Kept::new).map_err(explain)?;
    let mut out = BufWriter::with_capacity(1 << 16, copy);
    let program = env::current_exe().unwrap_or_default().to_string_lossy().into_owned();
    let header = Header { format: FORMAT.into(), version: VERSION, pid: process::id(), program };
    write_line(&mut out, &header).and_then(|()| out.flush()).map_err(explain)?;

    let sink = Sink::start(Writer(Some(out)))?;
    files.push(Shared { asked, file, sink: sink.clone() });
    static FINISH: Once = Once::new();
    FINISH.call_once(|| at_exit(finish));
    Ok(sink)
}

/// An empty file that no other process writes: the one at `path`, or a new one beside it. A
/// stream is taken as it is.
fn claim(path: &Path, keep: bool) -> io::Result<File> {
    let file = match File::options().append(true).create(true).open(path) {
        // The parent may have had privileges that this process lacks.
        Err(error) if path.is_file() => return claim_beside(path).map_err(|_| error),
        opened => opened?,
    };
    if is_stream(path) {
        return Ok(file);
    }
    let is_earlier = || env::var(REPLACE).is_ok_and(|earlier| Some(earlier) == stamp(path));
    if is_locked_elsewhere(&file) || (keep && file.metadata()?.len() > 0 && !is_earlier()) {
        return claim_beside(path);
    }
    file.set_len(0).map(|()| file)
}

fn claim_beside(path: &Path) -> io::Result<File> {
    // A process keeps its id across `exec`, and ids are reused.
    let mut tag = process::id().to_string();
    while fs::exists(sibling(path, &tag))? {
        tag.push_str("-1");
    }
    // It is as private as the file that was asked for.
    let mode = fs::metadata(path)?.mode() & 0o666 | 0o600;
    File::options().write(true).create_new(true).mode(mode).open(sibling(path, &tag))
}

/// Whether `path` is only ever appended to: a pipe, a device, or a descriptor such as
/// `/dev/stderr`, whose file belongs to whoever opened it.
pub fn is_stream(path: &Path) -> bool {
    const MOST_LINKS: usize = 40;
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let is_descriptor = |link: PathBuf| {
        let directory = link.parent().and_then(|directory| directory.canonicalize().ok());
        directory.is_some_and(|it| it.starts_with("/proc") && it.ends_with("fd"))
    };
    fs::metadata(path).is_ok_and(|about| !about.is_file())
        || iter::successors(Some(path.to_owned()), follow).take(MOST_LINKS).any(is_descriptor)
}

fn sibling(path: &Path, tag: &str) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    for part in [tag.as_ref()].into_iter().chain(path.extension()) {
        name.push(".");
        name.push(part);
    }
    path.with_file_name(name)
}

/// Whether `other` is a name that a process would use when it finds `path` taken.
pub fn is_sibling(path: &Path, other: &Path) -> bool {
    let name = other.file_name().unwrap_or_default().to_string_lossy();
    let is_tag = |part: &&str| part.split('-').all(|number| number.parse::<u32>().is_ok());
    name.split('.').filter(is_tag).any(|tag| sibling(path, tag) == other)
}

extern "C" fn finish() {
    if !forked() {
        FILES.lock().iter().for_each(|shared| shared.sink.settle(Record::now(0, Event::Exit)));
    }
}

fn write_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    out.write_all(b"\n")
}

/// None once writing has failed.
struct Writer(Option<BufWriter<Kept>>);

impl Writer {
    fn attempt(&mut self, work: impl FnOnce(&mut BufWriter<Kept>) -> io::Result<()>) {
        if let Some(Err(error)) = self.0.as_mut().map(work) {
            warn(format_args!("the trace ends here, because it cannot be written: {error}"));
            self.0 = None;
        }
    }
}

impl Destination for Writer {
    const PATIENCE: Duration = Duration::from_secs(30);

    fn write(&mut self, record: &Record) {
        self.attempt(|out| write_line(out, record));
    }

    fn flush(&mut self) {
        self.attempt(Write::flush);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn siblings_are_named_after_the_file_and_recognised() {
        for (path, beside) in [("d/t.jsonl", "d/t.42.jsonl"), ("t", "t.42"), ("1.2.x", "1.2.42.x")]
        {
            assert_eq!(sibling(path.as_ref(), "42"), Path::new(beside));
            assert!(is_sibling(path.as_ref(), beside.as_ref()));
            assert!(!is_sibling(path.as_ref(), path.as_ref()));
        }
        assert!(!is_sibling("t.jsonl".as_ref(), "t.old.jsonl".as_ref()));
    }
}
