//! Reading a file or a pipe into managed memory.
//!
//! Input is read to its end, whatever size it claims. If it is too large for the host, or of
//! unknown size, it passes through one buffer a window at a time.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use uvm_runtime::internal::{Bytes, machine};
use uvm_runtime::{CHUNK_SIZE, KIB, MIB, Managed};

use super::Demo;

/// The bytes that one group of a kernel looks at.
pub(super) const TILE: usize = 64 * KIB;
/// The window for input that claims to be smaller, as pipes and the files of `/proc` do.
const WINDOW: usize = 256 * MIB;

/// Opens `path`, or standard input for `-`.
pub(super) fn open(path: &Path) -> io::Result<File> {
    if path == Path::new("-") {
        return Ok(io::stdin().as_fd().try_clone_to_owned()?.into());
    }
    File::open(path)
}

/// The input of [`lines`](super::lines()) and [`search`](super::search()).
#[derive(Debug)]
pub struct Text {
    file: File,
    name: String,
    /// The most bytes to hold at once. Those that are never read cost nothing.
    window: usize,
}

impl Text {
    /// Opens `path`, or standard input for `-`.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let file = open(path).with_context(|| format!("cannot open {name}"))?;
        let claimed = file.metadata().map_or(0, |metadata| metadata.len() as usize);
        let window = claimed.max(WINDOW).min(machine::available_memory() / 2);
        Ok(Self { file, name, window })
    }

    /// Holds no more than about `window` bytes at once.
    #[cfg(test)]
    pub(super) fn with_window(self, window: usize) -> Self {
        Self { window, ..self }
    }

    /// Starts reading windows, each of which begins with the last `overlap` bytes of the one before.
    pub(super) fn windows(self, demo: &Demo<'_>, overlap: usize) -> Result<Windows> {
        let buffer = demo.runtime.zeroed(self.window.max(1) + overlap)?;
        demo.runtime.set_name(&buffer, "text")?;
        Ok(Windows { text: self, buffer, overlap, offset: 0, len: 0 })
    }
}

/// A [`Text`] that is being read.
pub(super) struct Windows {
    text: Text,
    buffer: Managed<u8>,
    overlap: usize,
    offset: usize,
    len: usize,
}

impl Windows {
    /// The window, which is on the host when it has just been read.
    pub(super) fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    /// Where the window begins in the input.
    pub(super) fn offset(&self) -> usize {
        self.offset
    }

    /// The bytes that have been read so far.
    pub(super) fn total(&self) -> usize {
        self.offset + self.len
    }

    /// Reads the next window, and says whether there was more. `arrived` sees each new piece.
    pub(super) fn advance(
        &mut self,
        demo: &Demo<'_>,
        mut arrived: impl FnMut(&[u8]),
    ) -> Result<bool> {
        if self.len == self.buffer.len() {
            let kept = self.buffer[self.len - self.overlap..].to_vec();
            self.buffer.discard(..)?;
            self.buffer[..self.overlap].copy_from_slice(&kept);
            (self.offset, self.len) = (self.total() - self.overlap, self.overlap);
        } else if self.len > 0 {
            return Ok(false);
        }
        let before = self.len;
        while self.len < self.buffer.len() {
            demo.announce(&format!("reading: {}", Bytes(self.total())));
            let end = self.buffer.len().min(self.len + CHUNK_SIZE);
            let mut piece = self.buffer.hold_mut(self.len..end)?;
            let count = fill(&mut self.text.file, &mut piece)
                .with_context(|| format!("cannot read {}", self.text.name))?;
            arrived(&piece[..count]);
            self.len += count;
            if self.len < end {
                break;
            }
        }
        Ok(self.len > before)
    }
}

/// Reads until `buffer` is full or the input ends, and says how many bytes came.
fn fill(input: &mut File, buffer: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match input.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}
