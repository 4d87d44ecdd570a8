//! `uvm report`: what a trace says about a program, and what to change in it.
//!
//! The trace is [read](read) once. [`replay`] follows each buffer and request through it,
//! [`chunks`] says why each copy was avoidable, and [`findings`] turns that into advice. The
//! result is a [`Report`], which the other modules only present.

mod chunks;
mod findings;
mod html;
mod model;
mod perfetto;
mod read;
mod replay;
mod symbols;
mod text;
mod timeline;
mod unwind;

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};

use self::model::Report;
use self::timeline::Timeline;
use crate::output;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A trace from `uvm trace` or UVM_TRACE
    #[arg(default_value = "uvm-trace.jsonl")]
    file: PathBuf,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page with the findings and a timeline
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,
    /// Also write a timeline for ui.perfetto.dev
    #[arg(long, value_name = "OUT")]
    perfetto: Option<PathBuf>,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let identity = |path| fs::metadata(path).ok().map(|about| (about.dev(), about.ino()));
    for out in args.html.iter().chain(&args.perfetto) {
        if identity(out).is_some() && identity(out) == identity(&args.file) {
            bail!("{} is the trace itself: write the report to another file", out.display());
        }
    }
    if args.html.is_some() && args.html == args.perfetto {
        bail!("--html and --perfetto name the same file");
    }

    let (report, timeline) = analyse(&args.file, args.html.is_some() || args.perfetto.is_some())?;
    text::warnings(&report, &mut io::stderr())?;
    if let Some(path) = &args.html {
        save(path, |out| html::write(&report, &timeline, out))?;
    }
    if let Some(path) = &args.perfetto {
        save(path, |out| perfetto::write(&report, &timeline, out))?;
    }
    if args.json {
        output::json(&report)?;
    } else {
        text::full(&report, &mut io::stdout().lock())?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Writes a few lines about the trace at `path`, or about why it cannot be read.
pub(crate) fn summarize(path: &Path, out: &mut impl Write) -> io::Result<()> {
    match analyse(path, false) {
        Ok((report, _)) => text::summary(&report, path, out),
        Err(error) => writeln!(out, "uvm: {error}"),
    }
}

/// The timeline stays empty unless it is `plotted`.
fn analyse(path: &Path, plotted: bool) -> Result<(Report, Timeline)> {
    let replayed = || {
        let progress = output::progress();
        progress.set_message("reading the trace");
        let (header, mut reader) = read::open(File::open(path)?)?;
        let mut replay = replay::Replay::new(plotted);
        while let Some(record) = reader.next()? {
            replay.add(record);
        }
        anyhow::Ok(replay.finish(header, reader.gaps()))
    };
    // The cause may quote the file.
    replayed().map_err(|error| anyhow!(text::plain(&format!("{}: {error:#}", path.display()))))
}

fn save(path: &Path, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<()> {
    let saved = File::create(path).map(BufWriter::new).and_then(|mut out| {
        write(&mut out)?;
        out.flush()
    });
    saved.with_context(|| format!("cannot write {}", path.display()))
}
