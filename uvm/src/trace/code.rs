//! Where a faulting thread is in the program, and which files the program's code comes from.
//!
//! The kernel tells a waiting thread's program counter and stack pointer, and no other register.
//! So the trace keeps those words of the stack that could be return addresses, and a report works
//! out which of them are.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::record::{Event, Module};
use crate::pages::Fault;
use crate::sys::process::Inspector;

/// The most words of one stack that are kept.
const STACK_WORDS: usize = 16;
/// A library that was loaded this long ago is recognised in stacks.
const FRESH: Duration = Duration::from_secs(1);

/// As [`Fault`](super::record::Fault)'s fields.
#[derive(Default)]
pub(crate) struct Origin {
    pub(crate) pc: Option<u64>,
    pub(crate) stack: Vec<(u64, u64)>,
}

/// The executable mappings that have been recorded.
#[derive(Default)]
pub(super) struct Map {
    known: Mutex<Known>,
    inspector: Inspector,
}

#[derive(Default)]
struct Known {
    /// In order of address.
    modules: Vec<Module>,
    fresh_until: Option<Instant>,
}

impl Map {
    /// Makes sure that the module with `address` in it has been given to `record`.
    pub(super) fn cover(&self, address: u64, record: impl Fn(Event)) {
        let mut known = self.known.lock();
        if !known.contains(address) {
            known.refresh(record);
        }
    }

    /// Where the thread of `fault` waits, unless it has moved on. Modules that are new go to `record`.
    pub(super) fn origin(&self, fault: &Fault, record: impl Fn(Event)) -> Option<Origin> {
        let (stack_pointer, pc) =
            fault.registers.or_else(|| self.inspector.registers(fault.thread))?;
        let words = self.inspector.stack(stack_pointer);
        let mut known = self.known.lock();
        if !known.contains(pc) || known.fresh_until < Some(Instant::now()) {
            known.refresh(record);
        }
        let code = (0..).step_by(8).zip(words).filter(|&(_, word)| known.contains(word));
        Some(Origin { pc: Some(pc), stack: code.take(STACK_WORDS).collect() })
    }
}

impl Known {
    fn contains(&self, address: u64) -> bool {
        let after = self.modules.partition_point(|module| module.address <= address);
        self.modules[..after].last().is_some_and(|module| address - module.address < module.bytes)
    }

    fn refresh(&mut self, record: impl Fn(Event)) {
        let began = Instant::now();
        let maps = fs::read("/proc/self/maps").unwrap_or_default();
        let modules: Vec<_> = String::from_utf8_lossy(&maps).lines().filter_map(parse).collect();
        for new in modules.iter().filter(|module| !self.modules.contains(module)) {
            record(Event::Module(Module { stamp: stamp(new.path.as_ref()), ..new.clone() }));
        }
        self.modules = modules;
        // With tens of thousands of mappings this is slow, and must be rare.
        self.fresh_until = Some(began + FRESH.max(began.elapsed() * 100));
    }
}

/// A line of `/proc/self/maps`, if it is executable.
fn parse(line: &str) -> Option<Module> {
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    fields.next().filter(|permissions| permissions.contains('x'))?;
    let (address, offset) = (hex(start)?, hex(fields.next()?)?);
    let path = fields.nth(2).unwrap_or_default().trim_start().to_owned();
    Some(Module { address, bytes: hex(end)? - address, path, offset, stamp: None })
}

/// Text that changes when the file at `path` is rebuilt.
pub fn stamp(path: &Path) -> Option<String> {
    let about = fs::metadata(path).ok()?;
    Some(format!("{}@{}.{:09}", about.len(), about.mtime(), about.mtime_nsec()))
}
