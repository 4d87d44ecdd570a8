//! `uvm doctor`: what this machine allows, and the remedy for whatever it lacks.
//!
//! It finds out by building a runtime and migrating through it, as a program would.

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use serde::Serialize;
use uvm_demos::{self as demo, Demo};
use uvm_runtime::internal::{self, Bytes, Faults, machine};
use uvm_runtime::{CHUNK_SIZE, Location, MIB, Mover, Runtime};

use crate::options::Device;
use crate::output;

/// The device's pool. The migration uses a quarter of it.
const CAPACITY: usize = 64 * MIB;
/// The variables that the library reads, after `UVM_`.
const VARIABLES: [&str; 23] = [
    "BASE",
    "CHECK",
    "DEVICE_MEMORY",
    "EVICTION",
    "EXEC_DEVICE_MEMORY",
    "EXEC_HOST_MEMORY",
    "EXEC_MOVES",
    "EXEC_TALLY",
    "FAULTS",
    "IPC",
    "JOB",
    "MOVER",
    "NODE",
    "PE",
    "PES",
    "READ_AHEAD",
    "SPAN",
    "SYMMETRIC_SIZE",
    "THRASH_GUARD",
    "TRACE",
    "TRACE_KEEP",
    "TRACE_REPLACE",
    "USER_MODE_ONLY",
];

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
    fault_source: Option<String>,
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
    advice: Option<String>,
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
        Self { name, status: Status::Ok, detail: detail.into(), advice: None }
    }

    fn limited(name: &'static str, detail: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { status: Status::Limited, advice: Some(advice.into()), ..Self::ok(name, detail) }
    }

    /// The library's errors end with their remedy.
    fn failed(name: &'static str, detail: &str, error: &anyhow::Error) -> Self {
        Self { status: Status::Failed, ..Self::limited(name, detail, format!("{error:#}")) }
    }
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let checks = settings();
    // An exported `UVM_TRACE` is meant for a program, whose trace this would replace.
    if env::var_os(internal::trace::REPLACE).is_none() {
        // SAFETY: the process has no other thread yet.
        #[allow(unsafe_code)]
        unsafe {
            env::remove_var("UVM_TRACE");
        }
    }
    let report = Report::examine(args.device, checks);
    let printed = if args.json { output::json(&report) } else { report.print() };
    if report.ok { printed.map(|()| ExitCode::SUCCESS) } else { Ok(ExitCode::FAILURE) }
}

impl Report {
    fn examine(device: Device, checks: Vec<Check>) -> Self {
        let mut report = Self { huge_pages: machine::huge_page_mode(), checks, ..Self::default() };
        // Threads come first, so that a missing GPU does not hide what else is there.
        match build(Device::Threads) {
            Ok(runtime) => report.describe(&runtime),
            Err(error) => report.checks.extend([
                Check::failed("runtime", "it cannot start", &error),
                huge_pages(report.huge_pages.as_deref(), None),
            ]),
        }
        if device == Device::Cuda && report.fault_source.is_some() {
            let missing = |error| vec![Check::failed("gpu", "none can be used", &error)];
            report.checks.extend(gpu().unwrap_or_else(missing));
        }
        report.ok = report.checks.iter().all(|check| check.status != Status::Failed);
        report
    }

    fn describe(&mut self, runtime: &Runtime) {
        let (addresses, restricted) = (runtime.addresses(), runtime.is_user_mode_only());
        let faults = internal::faults(runtime);
        self.fault_source = Some(faults.to_string());
        self.userfaultfd = (faults == Faults::Userfaultfd).then_some(if restricted {
            "user-mode-only"
        } else {
            "full"
        });
        self.mover = Some(runtime.mover().to_string());
        (self.base, self.span) = (Some(addresses.start), Some(addresses.len()));
        let range = format!("{} at {:#x}", Bytes(addresses.len()), addresses.start);
        self.checks.extend(match faults {
            Faults::Userfaultfd => vec![userfaultfd(restricted), mover(runtime.mover())],
            Faults::Signal => vec![signals()],
        });
        self.checks.extend([
            Check::ok("addresses", range),
            huge_pages(self.huge_pages.as_deref(), gets_huge_pages(runtime)),
            migration("migration", runtime),
        ]);
    }

    fn print(&self) -> Result<()> {
        let mut out = io::stdout().lock();
        for Check { name, status, detail, advice } in &self.checks {
            let status = match status {
                Status::Ok => "ok",
                Status::Limited => "limited",
                Status::Failed => "FAILED",
            };
            writeln!(out, "{status:<9}{name:<15}{detail}")?;
            advice.iter().try_for_each(|advice| writeln!(out, "{:24}-> {advice}", ""))?;
        }
        Ok(writeln!(out, "\nuvm {} here.", if self.ok { "works" } else { "does not work" })?)
    }
}

fn build(device: Device) -> Result<Runtime> {
    Ok(internal::builder(device.into(), CAPACITY).build()?)
}

/// The variables that override programs' settings, and those that only look as if they did.
fn settings() -> Vec<Check> {
    let (mut known, mut unknown) = (Vec::new(), Vec::new());
    for (name, value) in env::vars_os().filter(|(_, value)| !value.is_empty()) {
        if let Some(rest) = name.to_string_lossy().strip_prefix("UVM_") {
            let list = if VARIABLES.contains(&rest) { &mut known } else { &mut unknown };
            list.push(format!("UVM_{rest}={value:?}"));
        }
    }
    let [known, unknown] = [known, unknown].map(|mut list| {
        list.sort();
        (!list.is_empty()).then(|| list.join(" "))
    });
    let unknown = unknown.map(|list| {
        let advice = "correct or unset it: docs/settings.md has the names";
        Check::limited("spelling", format!("uvm does not read {list}"), advice)
    });
    known.map(|list| Check::ok("settings", list)).into_iter().chain(unknown).collect()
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

fn signals() -> Check {
    let why = if internal::open_userfaultfd().is_ok() {
        "as UVM_FAULTS asks"
    } else {
        "since userfaultfd is denied or missing"
    };
    let room = machine::max_map_count().map_or(String::new(), |count| {
        format!(", and vm.max_map_count allows {} of scattered data", Bytes(count / 2 * CHUNK_SIZE))
    });
    Check::limited(
        "faults",
        format!(
            "signals, {why}: migration is a little slower, system calls cannot fault chunks in, \
             a thread that blocks SIGSEGV dies if it faults{room}"
        ),
        "hold managed memory before passing it to a system call. docs/containers.md has the rest",
    )
}

fn mover(mover: Mover) -> Check {
    if mover == Mover::Move {
        return Check::ok("mover", "move (UFFDIO_MOVE)");
    }
    // Each chunk that arrives by `mremap` can cost two mappings.
    let room = machine::max_map_count().map_or(String::new(), |count| {
        format!(
            ", and vm.max_map_count can slow it further beyond {} of scattered data",
            Bytes(count / 2 * CHUNK_SIZE)
        )
    });
    Check::limited(
        "mover",
        format!("mremap: it is slower{room}"),
        "use Linux 6.17 or later, or 6.12 from 6.12.43 on, with UVM_MOVER unset",
    )
}

/// `granted` says whether managed memory was seen to get huge pages.
fn huge_pages(mode: Option<&str>, granted: Option<bool>) -> Check {
    let slow = |why: &str, advice| {
        Check::limited("huge pages", format!("{why}: migration is several times slower"), advice)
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
    let demo = Demo::new(runtime, &|_| ())?;
    // A fault that cannot move its chunk uses it in place. A prefetch says why it cannot.
    let probe = runtime.alloc_with(CAPACITY / 4, |_| 1u8)?;
    demo.stream.prefetch(&probe, Location::Device(0))?.wait()?;
    drop(probe);

    let before = runtime.counters();
    let outcome = demo::pingpong(&demo, CAPACITY / 4)?;
    let moved = runtime.counters().since(&before);
    let (there, back) = (moved.bytes_to_device as usize, moved.bytes_to_host as usize);
    ensure!(outcome.verified, "data came back changed: report this, with the kernel's version");
    ensure!(there > 0 && back > 0, "nothing moved: report this, with the kernel's version");
    let (name, there, back) = (device.name(), Bytes(there), Bytes(back));
    Ok(format!("{there} to {name} and {back} back, all of it intact"))
}
