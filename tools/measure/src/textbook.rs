//! The fault handler of the manual page, as a baseline: each fault gets one `UFFDIO_COPY`.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use memmap2::MmapMut;
use userfaultfd::Event;
use uvm_runtime::CHUNK_SIZE;
use uvm_runtime::internal;

use super::data::WORDS;

/// How long it takes to read one word of each chunk of a region that is filled from `source`.
pub(super) fn fault_in(source: &[u64]) -> Result<Duration> {
    let mut region = MmapMut::map_anon(size_of_val(source))?;
    let (start, chunks) = (region.as_mut_ptr().expose_provenance(), source.len() / WORDS);
    let uffd = internal::open_userfaultfd()?;
    uffd.register(region.as_mut_ptr().cast(), region.len())?;
    let words: &[u64] = bytemuck::cast_slice(&region);

    // If the handler fails it closes the descriptor, which lets the reader finish on zeros.
    let handle = move || {
        for _ in 0..chunks {
            let Some(Event::Pagefault { addr, .. }) = uffd.read_event()? else {
                bail!("that was no fault")
            };
            let chunk = (addr.addr() - start) / CHUNK_SIZE;
            let to = std::ptr::with_exposed_provenance_mut(start + chunk * CHUNK_SIZE);
            // SAFETY: both are whole chunks of their buffers, and the reader has seen none of this one.
            unsafe { uffd.copy(source[chunk * WORDS..].as_ptr().cast(), to, CHUNK_SIZE, true) }?;
        }
        Ok(())
    };
    let took = thread::scope(|scope| {
        let handler = scope.spawn(handle);
        let started = Instant::now();
        (0..chunks).for_each(|chunk| _ = black_box(words[chunk * WORDS]));
        let took = started.elapsed();
        handler.join().expect("the handler does not panic").map(|()| took)
    })?;
    ensure!(
        words.iter().step_by(509).eq(source.iter().step_by(509)),
        "the textbook handler lost data"
    );
    Ok(took)
}
