//! `uvm bench`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use uvm_measure::{Bench, CASES, Case, Row};
use uvm_runtime::internal::Bytes;
use uvm_runtime::parse_size;

use crate::options::Device;
use crate::output;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The cases to run [default: all but tenfold]
    #[arg(value_name = "CASE", value_parser = clap::builder::PossibleValuesParser::new(CASES.iter().map(|case| case.name)))]
    cases: Vec<String>,
    /// The kind of device to measure
    #[arg(long, value_enum, default_value_t)]
    device: Device,
    /// How much data each case moves
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "1G")]
    size: usize,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let cases = Case::select(&args.cases, args.device.into())?;
    let progress = output::progress();
    let show = |line: &dyn std::fmt::Display| match args.json {
        true => Ok(()),
        false => progress.suspend(|| writeln!(io::stdout(), "{line}")),
    };

    progress.set_message("warming up");
    let mut bench = Bench::new(args.device.into(), args.size)?;
    show(&format_args!("{}, {}\n\n{}", bench.device_name(), Bytes(args.size), Row::HEADING))?;
    let mut rows = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        progress.set_message(format!("{} ({} of {})", case.name, index + 1, cases.len()));
        let measured = bench.run(case).context(case.name)?;
        measured.iter().try_for_each(|row| show(row))?;
        rows.extend(measured);
    }
    progress.finish_and_clear();
    if args.json {
        output::json(&rows)?;
    }
    Ok(ExitCode::SUCCESS)
}
