//! Addresses in the space at which processes map each other's memory.

#![allow(unsafe_code)]

use std::fs::File;

use crate::space::Space;
use crate::sys::{self, memory};
use crate::{Chunk, Config, Engine, Result, Span};

/// Addresses that are set aside for a shared mapping. They are free again on drop.
#[derive(Debug)]
pub struct SharedRange {
    space: &'static Space,
    span: Span,
}

impl SharedRange {
    /// Takes the highest free addresses for `bytes`, a whole number of chunks, that start at or
    /// below `highest`. This reserves the space if no engine has.
    pub fn new(bytes: usize, highest: usize) -> Result<Self> {
        Engine::check_process()?;
        let mut config = Config::default();
        config.apply_environment()?;
        let space = Space::get((&config).into())?;
        let limit = Chunk::containing(highest.saturating_add(bytes));
        Ok(Self { space, span: space.take_plain_below(limit, bytes)? })
    }

    /// The address of its first byte.
    pub fn address(&self) -> usize {
        self.span.start().address()
    }

    /// Maps `file` here, from its byte `offset` on, for the life of the process, and returns the
    /// address. Devices can borrow that memory as they can the caller's own.
    pub fn map(self, file: &File, offset: usize) -> Result<usize> {
        // SAFETY: the span was taken for this range, and has not been used.
        unsafe { memory::map_shared(self.span, file, offset) }
            .map_err(|errno| sys::explain("mapping shared memory", errno))?;
        Ok(std::mem::ManuallyDrop::new(self).address())
    }
}

impl Drop for SharedRange {
    fn drop(&mut self) {
        // SAFETY: as in `map`, which does not drop a range that it has filled.
        unsafe { self.space.release(self.span) };
    }
}
