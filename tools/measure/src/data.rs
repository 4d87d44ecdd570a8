//! A managed buffer whose contents can be checked.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use uvm_runtime::{CHUNK_SIZE, Device, Location, Managed, Runtime, Stream};

use super::row::{gigabytes_per_second, time};

/// The words in a chunk.
pub(super) const WORDS: usize = CHUNK_SIZE / 8;

/// What the word at `index` starts as. No two are alike.
pub(super) fn pattern(index: usize) -> u64 {
    (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub(super) struct Data {
    pub(super) words: Managed<u64>,
    pub(super) stream: Stream,
    /// What has been added to every word.
    pub(super) added: u64,
}

impl Data {
    pub(super) fn new(runtime: &Runtime, bytes: usize) -> Result<Self> {
        Ok(Self {
            words: runtime.alloc_with(bytes / 8, pattern)?,
            stream: runtime.stream(0)?,
            added: 0,
        })
    }

    pub(super) fn runtime(&self) -> &Runtime {
        self.stream.runtime()
    }

    pub(super) fn device(&self) -> &Device {
        self.stream.device()
    }

    pub(super) fn bytes(&self) -> usize {
        self.words.len() * 8
    }

    pub(super) fn chunks(&self) -> Range<usize> {
        0..self.words.len() / WORDS
    }

    pub(super) fn expected(&self, index: usize) -> u64 {
        pattern(index).wrapping_add(self.added)
    }

    pub(super) fn place(&self, location: Location) -> Result<()> {
        Ok(self.stream.prefetch(&self.words, location)?.wait()?)
    }

    /// Reads the first word of `chunk`.
    pub(super) fn touch(&self, chunk: usize) {
        std::hint::black_box(self.words[chunk * WORDS]);
    }

    /// Starts with everything on the other side, and times `work`, which must bring it all `to`.
    pub(super) fn migration(
        &mut self,
        to: Location,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<f64> {
        self.place(if to == Location::Host { Location::Device(0) } else { Location::Host })?;
        // Lets the threads of that move go to sleep, as they would have in a real program.
        std::thread::sleep(Duration::from_millis(2));
        let before = self.runtime().counters();
        let took = time(|| work(self))?;
        let counted = self.runtime().counters().since(&before);
        let moved =
            if to == Location::Host { counted.bytes_to_host } else { counted.bytes_to_device };
        ensure!(
            moved == self.bytes() as u64,
            "{moved} of {} bytes migrated to the {to}",
            self.bytes()
        );
        Ok(gigabytes_per_second(self.bytes(), took))
    }

    pub(super) fn verify(&self) -> Result<()> {
        self.place(Location::Host)?;
        let wrong =
            self.words.iter().enumerate().position(|(index, &word)| word != self.expected(index));
        ensure!(wrong.is_none(), "word {} of the data is wrong", wrong.unwrap_or_default());
        Ok(())
    }
}
