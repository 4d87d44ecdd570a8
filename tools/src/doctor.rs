//! `uvm doctor`: what this machine allows, and the remedy for whatever it lacks.
//!
//! It finds out by building a runtime and migrating through it, as a program would.

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use serde::Serialize;
use uvm::{Bytes, machine};
use uvm_benches::demo::{self, Demo};
use uvm_runtime::{CHUNK_SIZE, MIB, Mover, Runtime};

use crate::options::Device;
use crate::output;

/// The device's pool. The migration uses a quarter of it.
const CAPACITY: usize = 64 * MIB;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The kind of device to try
    #[arg(long, value_enum, default_value_t)]
    device: Device,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// Its fields are the JSON keys. Those that need a runtime are null if none could be built.
#[derive(Debug, Default, Serialize)]
struct Report {
    ok: bool,
    userfaultfd: Option<&'static str>,
    mover: Option<String>,
    huge_pages: Option<String>,
    base: Option<usize>,
    span: Option<usize>,
    checks: Vec<Check>,
}

#[derive(Debug, Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    detail: String,
    remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Programs work, but slower or with a restriction.
    Limited,
    Failed,
}

impl Check {
    fn ok(name: &'static str, detail: impl Into<String>) -> Self {
        Self { name, status: Status::Ok, detail: detail.into(), remedy: None }
    }

    fn limited(name: &'static str, detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { status: Status::Limited, remedy: Some(remedy.into()), ..Self::ok(name, detail) }
    }

    /// The library's errors end with their remedy.
    fn failed(name: &'static str, detail: &str, error: &anyhow::Error) -> Self {
        Self { status: Status::Failed, ..Self::limited(name, detail, format!("{error:#}")) }
    }
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let report = Report::examine(args.device);
    let printed = if args.json { output::json(&report) } else { report.print() };
    if report.ok { printed.map(|()| ExitCode::SUCCESS) } else { Ok(ExitCode::FAILURE) }
}

impl Report {
    fn examine(device: Device) -> Self {
        let mut report = Self { huge_pages: machine::huge_page_mode(), ..Self::default() };
        report.checks.extend(settings());
        // Threads come first, so that a missing GPU does not hide what else is there.
        match build(Device::Threads) {
            Ok(runtime) => report.describe(&runtime),
            Err(error) => report.checks.extend([
                Check::failed("runtime", "it cannot start", &error),
                huge_pages(report.huge_pages.as_deref(), None),
            ]),
        }
        if device == Device::Cuda && report.userfaultfd.is_some() {
            let missing = |error| vec![Check::failed("gpu", "none can be used", &error)];
            report.checks.extend(gpu().unwrap_or_else(missing));
        }
        report.ok = report.checks.iter().all(|check| check.status != Status::Failed);
        report
    }

    fn describe(&mut self, runtime: &Runtime) {
        let (addresses, restricted) = (runtime.addresses(), runtime.is_user_mode_only());
        self.userfaultfd = Some(if restricted { "user-mode-only" } else { "full" });
        self.mover = Some(runtime.mover().to_string());
        (self.base, self.span) = (Some(addresses.start), Some(addresses.len()));
        let range = format!("{} at {:#x}", Bytes(addresses.len()), addresses.start);
        self.checks.extend([
            userfaultfd(restricted),
            mover(runtime.mover()),
            Check::ok("addresses", range),
            huge_pages(self.huge_pages.as_deref(), gets_huge_pages(runtime)),
            migration("migration", runtime),
        ]);
    }

    fn print(&self) -> Result<()> {
        let mut out = io::stdout().lock();
        for Check { name, status, detail, remedy } in &self.checks {
            let status = match status {
                Status::Ok => "ok",
                Status::Limited => "limited",
                Status::Failed => "FAILED",
            };
            writeln!(out, "{status:<9}{name:<15}{detail}")?;
            remedy.iter().try_for_each(|remedy| writeln!(out, "{:24}-> {remedy}", ""))?;
        }
        Ok(writeln!(out, "\nuvm {} here.", if self.ok { "works" } else { "does not work" })?)
    }
}

fn build(device: Device) -> Result<Runtime> {
    Ok(uvm_benches::builder(device.into(), CAPACITY).build()?)
}

/// The variables that override programs' settings, if any are set.
fn settings() -> Option<Check> {
    let mut set: Vec<String> = env::vars_os()
        .filter(|(name, value)| name.as_encoded_bytes().starts_with(b"UVM_") && !value.is_empty())
        .map(|(name, value)| format!("{}={value:?}", name.display()))
        .collect();
    set.sort();
    (!set.is_empty()).then(|| Check::ok("settings", set.join(" ")))
}

fn userfaultfd(user_mode_only: bool) -> Check {
    if !user_mode_only {
        return Check::ok("userfaultfd", "full: system calls can fault chunks in");
    }
    Check::limited(
        "userfaultfd",
        "user-mode-only, as is usual without root: system calls cannot fault chunks in",
        "hold managed memory before passing it to one, or get access to /dev/userfaultfd",
    )
}

fn mover(mover: Mover) -> Check {
    if mover == Mover::Move {
        return Check::ok("mover", "move (UFFDIO_MOVE)");
    }
    // Each chunk that arrives by `mremap` can cost a mapping.
    let room = machine::max_map_count().map_or(String::new(), |count| {
        format!(", and vm.max_map_count can limit it to {}", Bytes(count * CHUNK_SIZE))
    });
    Check::limited(
        "mover",
        format!("mremap: it is slower{room}"),
        "use Linux 6.8 or later, with UVM_MOVER unset",
    )
}

/// `granted` says whether managed memory was seen to get huge pages.
fn huge_pages(mode: Option<&str>, granted: Option<bool>) -> Check {
    let slow = |why: &str, remedy| {
        Check::limited("huge pages", format!("{why}: migration is several times slower"), remedy)
    };
    match (mode, granted) {
        (None, None | Some(false)) => {
            slow("not in this kernel", "use one built with CONFIG_TRANSPARENT_HUGEPAGE")
        }
        (Some("never"), None | Some(false)) => slow(
            "never",
            "run `echo madvise | sudo tee /sys/kernel/mm/transparent_hugepage/enabled`",
        ),
        (Some(mode), Some(false)) => slow(
            &format!("{mode}, but this process got none"),
            "see that no parent has set PR_SET_THP_DISABLE, or free and compact memory",
        ),
        (mode, _) => Check::ok("huge pages", mode.unwrap_or("granted")),
    }
}

fn gets_huge_pages(runtime: &Runtime) -> Option<bool> {
    let _touched = runtime.alloc_from(&[1u8]).ok()?;
    Some(machine::huge_page_bytes()? > 0)
}

fn gpu() -> Result<Vec<Check>> {
    let runtime = build(Device::Cuda)?;
    let device = runtime.device(0)?;
    let card = format!("{}, with {} multiprocessors", device.name(), device.workers());
    let compiler = match device.compile(r#"extern "C" __global__ void nothing() {}"#) {
        Ok(_) => Check::ok("nvrtc", "CUDA C++ compiles"),
        Err(error) => Check::limited("nvrtc", "only PTX can be launched", error.to_string()),
    };
    Ok(vec![Check::ok("gpu", card), compiler, migration("gpu migration", &runtime)])
}

fn migration(name: &'static str, runtime: &Runtime) -> Check {
    match migrate(runtime) {
        Ok(detail) => Check::ok(name, detail),
        Err(error) => Check::failed(name, "it does not work", &error),
    }
}

/// Sends a buffer to the device and back a few times, and checks every word of it.
fn migrate(runtime: &Runtime) -> Result<String> {
    let device = runtime.device(0)?;
    let outcome = demo::pingpong(&Demo::new(runtime, &|_| ())?, CAPACITY / 4)?;
    let counters = runtime.counters();
    let [there, back] = [counters.bytes_to_device, counters.bytes_to_host].map(|n| n as usize);
    ensure!(outcome.verified, "data came back changed: report this, with the kernel's version");
    ensure!(there > 0 && back > 0, "nothing moved: report this, with the kernel's version");
    let (name, there, back) = (device.name(), Bytes(there), Bytes(back));
    Ok(format!("{there} to {name} and {back} back, all of it intact"))
}
