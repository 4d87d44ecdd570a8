//! `uvm demo`: runs a workload, and shows how it paged.

mod report;

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use indicatif::ProgressBar;
use uvm_demos::{self as demo, Demo, Graph, Outcome, Text};
use uvm_runtime::internal;
use uvm_runtime::{MIB, parse_size};

use self::report::Report;
use crate::options::{self, Device};
use crate::output;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// What to run
    #[arg(value_enum, default_value_t)]
    workload: Workload,
    /// Bytes of data to make up, such as 512M or 2G [default: 256M; 32M for pingpong, and for pagerank on threads]
    #[arg(long, value_name = "SIZE", value_parser = positive_size, conflicts_with = "input")]
    size: Option<usize>,
    /// Bytes that the device's pool holds [default: UVM_DEVICE_MEMORY, or else 64M]
    #[arg(long, value_name = "SIZE", value_parser = options::device_memory)]
    device_memory: Option<usize>,
    /// The kind of device
    #[arg(long, value_enum, default_value_t)]
    device: Device,
    /// The text for lines and search, or an edge list for pagerank and bfs; - is standard input
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// What search looks for
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    needle: Option<OsString>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
enum Workload {
    /// y = a * x + y, in one pass
    #[default]
    Saxpy,
    /// Repeated sweeps over two arrays
    Stencil,
    /// A kernel follows raw pointers that the host stored
    List,
    /// The host and the device take turns with one buffer
    Pingpong,
    /// Ranks a random graph, or the edge list --input
    Pagerank,
    /// Searches a random graph, or the edge list --input, breadth first
    Bfs,
    /// Counts the newlines of --input
    Lines,
    /// Looks for --needle in --input, and stops at a match
    Search,
    /// A stencil split across the PEs that uvm run or mpirun starts
    Halo,
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.pad(value.get_name()))
    }
}

fn positive_size(text: &str) -> Result<usize> {
    let size = parse_size(text)?;
    ensure!(size > 0, "it must be above 0");
    Ok(size)
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    args.check()?;
    if args.device_memory.is_some() {
        // SAFETY: the process has no other thread yet.
        #[allow(unsafe_code)]
        unsafe {
            std::env::remove_var("UVM_DEVICE_MEMORY");
        }
    }
    let capacity = args.device_memory.unwrap_or(64 * MIB);
    let runtime = internal::builder(args.device.into(), capacity).build()?;
    let outcome = {
        // The PEs of a job share one terminal.
        let is_first = std::env::var_os("UVM_PE").is_none_or(|pe| pe == "0");
        let bar = if is_first { output::progress() } else { ProgressBar::hidden() };
        let progress = |doing: &str| bar.set_message(format!("{}: {doing}", args.workload));
        progress("setting up");
        args.dispatch(&Demo::new(&runtime, &progress)?)?
    };

    let report = Report::new(args.workload.to_string(), &runtime.device(0)?, &outcome);
    let printed = match (outcome.silent, args.json) {
        (true, _) => Ok(()),
        (false, true) => output::json(&report),
        (false, false) => report.print(),
    };
    ensure!(outcome.verified, "{} gave a wrong answer", args.workload);
    printed.map(|()| ExitCode::SUCCESS)
}

impl Args {
    /// Refuses the options that the workload would ignore.
    fn check(&self) -> Result<()> {
        use Workload::{Bfs, Lines, Pagerank, Search};
        let workload = self.workload;
        if self.input.is_some() && !matches!(workload, Pagerank | Bfs | Lines | Search) {
            bail!("{workload} reads no --input: lines, search, pagerank and bfs do");
        }
        if self.needle.is_some() && workload != Search {
            bail!("{workload} takes no --needle: search does");
        }
        Ok(())
    }

    fn dispatch(&self, demo: &Demo<'_>) -> Result<Outcome> {
        let (large, small) = (self.size.unwrap_or(256 * MIB), self.size.unwrap_or(32 * MIB));
        let text = || {
            let missing = || format!("{} needs --input FILE", self.workload);
            Text::open(self.input.as_ref().with_context(missing)?)
        };
        let graph = |random: fn(usize) -> Result<Graph>, size| {
            self.input.as_deref().map_or_else(|| random(size), Graph::read)
        };
        match self.workload {
            Workload::Saxpy => demo::saxpy(demo, large),
            Workload::Stencil => demo::stencil(demo, large),
            Workload::List => demo::list(demo, large),
            Workload::Pingpong => demo::pingpong(demo, small),
            Workload::Pagerank => {
                let size = if self.device == Device::Cuda { large } else { small };
                demo::pagerank(demo, &graph(Graph::to_rank, size)?)
            }
            Workload::Bfs => demo::bfs(demo, &graph(Graph::to_search, large)?),
            Workload::Halo => demo::halo(demo, large),
            Workload::Lines => demo::lines(demo, text()?),
            Workload::Search => {
                let needle = self.needle.as_ref().context("search needs --needle TEXT")?;
                demo::search(demo, text()?, needle.as_bytes())
            }
        }
    }
}
