//! `uvm report`: what a trace says about a program, and what to change in it.
//!
//! The trace is [read](read) once. [`replay`] follows each buffer and request through it,
//! [`chunks`] says why each copy was avoidable, and [`findings`] turns that into advice. The
//! result is a [`Report`]. [`job`] adds up those of several processes, and the other modules only
//! present it.

mod chunks;
mod demand;
mod findings;
mod html;
mod job;
mod model;
mod perfetto;
mod read;
mod replay;
mod symbols;
mod text;
mod timeline;
mod unwind;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use uvm_runtime::internal;

use self::model::Report;
use self::replay::Detail;
use self::timeline::Timeline;
use crate::output;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A trace from `uvm trace` or UVM_TRACE, or one from each process of a job; - is standard input
    #[arg(value_name = "FILE", default_value = "uvm-trace.jsonl")]
    files: Vec<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page with the findings and a timeline; - is standard output
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,
    /// Also write a timeline for ui.perfetto.dev; - is standard output
    #[arg(long, value_name = "OUT")]
    perfetto: Option<PathBuf>,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    args.check()?;
    let detail = if args.outputs().next().is_some() { Detail::Timeline } else { Detail::Headroom };
    let analyses = args.files.iter().map(|file| analyse(file, detail));
    let (reports, timelines): (Vec<_>, Vec<_>) = analyses.collect::<Result<_>>()?;
    let report = job::merge(reports);
    text::warnings(&report).for_each(internal::warn);
    if let Some(path) = &args.html {
        save(path, |out| html::write(&report, &timelines, out))?;
    }
    if let Some(path) = &args.perfetto {
        save(path, |out| perfetto::write(&report, &timelines, out))?;
    }
    if args.json {
        output::json(&report)?;
    } else if !args.outputs().any(is_standard) {
        text::full(&report, &mut io::stdout().lock())?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn outputs(&self) -> impl Iterator<Item = &Path> {
        self.html.iter().chain(&self.perfetto).map(PathBuf::as_path)
    }

    /// Refuses outputs that would overwrite the trace or each other.
    fn check(&self) -> Result<()> {
        let stdin = Path::new("/dev/stdin");
        let traces: Vec<&Path> =
            self.files.iter().map(|it| if is_standard(it) { stdin } else { it }).collect();
        let mut seen = HashSet::new();
        if let Some(twice) =
            traces.iter().find(|trace| identity(trace).is_some_and(|it| !seen.insert(it)))
        {
            bail!("{} is given twice, and would count twice", twice.display());
        }
        let written = |out| identity(if is_standard(out) { Path::new("/dev/stdout") } else { out });
        for out in self.outputs() {
            if traces.iter().any(|trace| trace.is_file() && written(out) == identity(trace)) {
                bail!("{} is the trace itself: write the report to another file", out.display());
            }
            if self.json && is_standard(out) {
                bail!("--json takes standard output: give --html and --perfetto a file");
            }
        }
        if let (Some(html), Some(perfetto)) = (&self.html, &self.perfetto)
            && (html == perfetto || written(html).is_some_and(|it| Some(it) == written(perfetto)))
        {
            bail!("--html and --perfetto name the same file");
        }
        Ok(())
    }
}

/// Whether `path` stands for standard input or output.
fn is_standard(path: &Path) -> bool {
    path == Path::new("-")
}

/// The inode of a file, or if there is none yet, that of its directory and its name there.
fn identity(path: &Path) -> Option<(u64, u64, Option<&OsStr>)> {
    let (about, name) = match fs::metadata(path) {
        Ok(about) => (about, None),
        Err(_) => (fs::metadata(path::absolute(path).ok()?.parent()?).ok()?, path.file_name()),
    };
    Some((about.dev(), about.ino(), name))
}

/// Prints a few lines on stderr about the trace at `path`, or about why it cannot be read.
pub(crate) fn summarize(path: &Path) {
    match analyse(path, Detail::Summary) {
        Ok((report, _)) => text::summary(&report, path).into_iter().for_each(internal::warn),
        Err(error) => internal::warn(error),
    }
}

fn open(path: &Path) -> Result<File> {
    if is_standard(path) {
        return Ok(io::stdin().as_fd().try_clone_to_owned()?.into());
    }
    File::open(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => anyhow!("{error}. Record a trace with `uvm trace -- PROGRAM`"),
        _ => error.into(),
    })
}

/// The timeline stays empty unless `detail` asks for it.
fn analyse(path: &Path, detail: Detail) -> Result<(Report, Timeline)> {
    let replayed = || {
        let progress = output::progress();
        progress.set_message("reading the trace");
        let (header, mut reader) = read::open(open(path)?)?;
        let mut replay = replay::Replay::new(detail);
        while let Some(record) = reader.next()? {
            replay.add(record);
        }
        anyhow::Ok(replay.finish(header, reader.gaps()))
    };
    // The cause may quote the file.
    replayed().map_err(|error| anyhow!(text::plain(&format!("{}: {error:#}", path.display()))))
}

fn save(path: &Path, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<()> {
    let file = match is_standard(path) {
        true => io::stdout().as_fd().try_clone_to_owned().map(File::from),
        false => File::create(path),
    };
    let saved = file.map(BufWriter::new).and_then(|mut out| {
        write(&mut out)?;
        out.flush()
    });
    saved.with_context(|| format!("cannot write {}", path.display()))
}
