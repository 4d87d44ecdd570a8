//! `wc -l` as a kernel.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
use uvm_runtime::{Launch, Stream};

use super::text::TILE;
use super::{Demo, Outcome, Text};

fn newlines(bytes: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', bytes).count() as u64
}

/// Counts the newlines of `text`. The host counts them too, as they are read.
pub fn lines(demo: &Demo<'_>, text: Text) -> Result<Outcome> {
    let mut windows = text.windows(demo, 0)?;
    let mut counter = demo.runtime.host_buffer::<AtomicU64>(1)?;
    demo.runtime.set_name(&counter, "counter")?;
    let (mut expected, mut time) = (0, Duration::ZERO);

    while windows.advance(demo, |piece| expected += newlines(piece))? {
        time += demo.timed("running the kernel", || match &demo.gpu {
            Some(gpu) => gpu.lines(windows.bytes(), &mut counter[0]),
            None => on_threads(&demo.stream, windows.bytes(), &counter[0]),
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

fn on_threads(stream: &Stream, text: &[u8], total: &AtomicU64) -> Result<()> {
    Ok(stream.scope(|s| {
        let args = (text.len().div_ceil(TILE), text);
        s.launch_with(Launch::named("lines"), args, |group, ((), text)| {
            let start = group.index() * TILE;
            total
                .fetch_add(newlines(&text[start..text.len().min(start + TILE)]), Ordering::Relaxed);
        });
    })?)
}
