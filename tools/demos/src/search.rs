//! A kernel that ends itself as soon as it has its answer.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use memchr::memmem::Finder;
use uvm_runtime::{Event, Launch, Reason, Stream, Termination};

use super::text::TILE;
use super::{Demo, Outcome, Text};

const NOWHERE: u64 = u64::MAX;

/// Looks for `needle` in `text`. The result is the offset of a match, not always of the first.
pub fn search(demo: &Demo<'_>, text: Text, needle: &[u8]) -> Result<Outcome> {
    ensure!(!needle.is_empty(), "the needle is empty: give --needle some text to look for");
    let finder = Finder::new(needle);
    let mut windows = text.windows(demo, needle.len() - 1)?;
    let mut found = demo.runtime.host_buffer::<AtomicU64>(1)?;
    demo.runtime.set_name(&found, "found")?;
    found[0] = NOWHERE.into();

    let (mut result, mut verified, mut reason) = (None, true, Reason::Completion);
    let (mut groups_run, mut groups_total, mut time) = (0, 0, Duration::ZERO);
    while result.is_none() && windows.advance(demo, |_| ())? {
        let bytes = windows.bytes();
        let exists = finder.find(bytes).is_some();
        time += demo.timed("running the kernel", || {
            let event = match &demo.gpu {
                Some(gpu) => gpu.search(bytes, needle, &mut found[0])?,
                None => on_threads(&demo.stream, bytes, &finder, &found[0])?,
            };
            (reason, groups_run) = (event.reason()?, groups_run + event.groups_run()?);
            Ok(())
        })?;
        groups_total += bytes.len().div_ceil(TILE);

        let at = Some(*found[0].get_mut()).filter(|&at| at != NOWHERE).map(|at| at as usize);
        let matches = |at| bytes.get(at..).is_some_and(|rest: &[u8]| rest.starts_with(needle));
        verified &= at.map_or(!exists, matches);
        verified &= at.is_some() == (reason == Reason::ControlledSuccess);
        result = at.map(|at| windows.offset() + at);
    }

    let size = windows.total();
    let meaning = match reason {
        Reason::Completion => "completion",
        Reason::ControlledSuccess => "controlled success",
        Reason::ControlledFailure => "controlled failure",
        _ => "error",
    };
    let outcome = Outcome {
        result: result.into(),
        verified,
        size,
        bytes_processed: size.min(groups_run * TILE),
        time,
        meanings: [("reason", meaning)].into(),
        ..Outcome::default()
    };
    Ok(outcome
        .with("reason", reason as i32)
        .with("groups_run", groups_run)
        .with("groups_total", groups_total))
}

/// Each group tries the places of its tile, and reads on into the next to do so.
fn on_threads(
    stream: &Stream,
    bytes: &[u8],
    finder: &Finder<'_>,
    found: &AtomicU64,
) -> Result<Event> {
    Ok(stream.scope(|s| {
        let args = (bytes.len().div_ceil(TILE), bytes);
        s.launch_with(Launch::named("search"), args, |group, ((), bytes)| {
            let start = group.index() * TILE;
            let end = bytes.len().min(start + TILE + finder.needle().len() - 1);
            if let Some(at) = finder.find(&bytes[start..end]) {
                found.fetch_min((start + at) as u64, Ordering::Relaxed);
                group.terminate(Termination::Success);
            }
        })
    })?)
}
