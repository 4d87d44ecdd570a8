//! The `uvm` command.

mod bench;
mod child;
mod demo;
mod doctor;
mod exec;
mod options;
mod output;
mod report;
mod run;
mod stress;
mod trace;

use std::io;
use std::process::ExitCode;

use clap::Parser;
use uvm_runtime::internal;

/// Unified virtual memory in user space
#[derive(Debug, Parser)]
#[command(name = "uvm", version)]
enum Command {
    /// Run an unmodified CUDA program past the GPU's memory
    Exec(exec::Args),
    /// Run a workload that checks its own answer, and show how it paged
    Demo(demo::Args),
    /// Check what this machine allows
    Doctor(doctor::Args),
    /// Measure migration against the hardware's plain copy
    Bench(bench::Args),
    /// Run a program and record its faults and migrations
    Trace(trace::Args),
    /// Say why a traced program paged, and what to change
    Report(report::Args),
    /// Start a program as several PEs
    Run(run::Args),
    /// Look for lost writes under a mixed workload
    Stress(stress::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Exec(args) => exec::run(&args),
        Command::Demo(args) => demo::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Trace(args) => trace::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Run(args) => run::run(&args),
        Command::Stress(args) => stress::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        // A reader that has seen enough, such as `head`, is no failure.
        if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        internal::warn(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}
