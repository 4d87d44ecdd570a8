//! `wc -l` as a kernel.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
use uvm_runtime::{KIB, Launch};

use super::{Demo, Outcome, Text};

const TILE: usize = 64 * KIB;

fn newlines(bytes: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', bytes).count() as u64
}

/// Counts the newlines of `text`. The host counts them too, as they are read.
pub fn lines(demo: &Demo<'_>, text: Text) -> Result<Outcome> {
    let mut windows = text.windows(demo, 0)?;
    let counter = demo.runtime.host_buffer::<AtomicU64>(1)?;
    let (mut expected, mut time) = (0, Duration::ZERO);

    while windows.advance(demo, |piece| expected += newlines(piece))? {
        let bytes = windows.bytes();
        time += demo.timed("running the kernel", || {
            Ok(demo.stream.scope(|s| {
                let args = (bytes.len().div_ceil(TILE), bytes, &counter);
                s.launch_with(Launch::named("lines"), args, |group, ((), bytes, counter)| {
                    let tile = bytes.chunks(TILE).nth(group.index()).unwrap_or_default();
                    counter[0].fetch_add(newlines(tile), Ordering::Relaxed);
                });
            })?)
        })?;
    }

    let (count, size) = (counter[0].load(Ordering::Relaxed), windows.total());
    Ok(Outcome {
        result: count.into(),
        verified: count == expected,
        size,
        bytes_processed: size,
        time,
        ..Outcome::default()
    })
}
