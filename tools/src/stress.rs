//! `uvm stress`: the mixed workload, on the user's own machine.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use indicatif::HumanCount;
use uvm_runtime::internal::{self, Bytes};
use uvm_stress::{self as stress, Report};

use crate::options::Device;
use crate::output;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// How long to run, unless something goes wrong first
    #[arg(long, value_name = "N", default_value = "10", value_parser = parse_seconds)]
    #[arg(allow_negative_numbers = true)]
    seconds: Duration,
    /// Fixes what each thread does, though not how they interleave [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The device to migrate to and from
    #[arg(long, value_enum, default_value_t)]
    device: Device,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    // Small enough to survive programs that read JSON numbers as doubles.
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let progress = output::progress();
    let show = |report: &Report| progress.set_message(totals(report));
    let report = stress::run(args.device.into(), args.seconds, seed, show)?;
    drop(progress);

    let printed = if args.json { output::json(&report) } else { print(&report) };
    if report.ok {
        return printed.map(|()| ExitCode::SUCCESS);
    }
    // A failure counts even if nobody is reading stdout.
    report.failures.iter().for_each(internal::warn);
    Ok(ExitCode::FAILURE)
}

fn print(report: &Report) -> anyhow::Result<()> {
    let Report { device, mover, seed, seconds, actors, .. } = report;
    let verdict = if report.ok { "passed" } else { "FAILED" };
    let mut out = io::stdout();
    writeln!(
        out,
        "{actors} actors for {seconds:.1} s; device {device}, mover {mover}, seed {seed}"
    )?;
    Ok(writeln!(out, "{verdict}: {}", totals(report))?)
}

fn totals(report: &Report) -> String {
    let [migrations, writes, lost] =
        [report.migrations, report.writes, report.lost_writes].map(HumanCount);
    let in_place = match report.bytes_in_place {
        0 => String::new(),
        bytes => format!("{} reached in place, ", Bytes(bytes as usize)),
    };
    format!("{migrations} migrations, {in_place}{writes} writes, {lost} lost")
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("give a number of seconds above 0")
}
