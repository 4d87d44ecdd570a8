//! The demos' kernels on a GPU.
//!
//! A GPU cannot fault, so all that a launch names must fit in its pool. Each kernel therefore goes
//! over its data a slice at a time, and the pool evicts the slices that it has finished with.

#![allow(unsafe_code)]

use std::ops::Range;
use std::slice;
use std::sync::atomic::AtomicU64;

use anyhow::Result;
use uvm_runtime::cuda::{Geometry, Module, Params};
use uvm_runtime::{CHUNK_SIZE, Device, Event, Launch, Reason, Stream};

use super::list::{LENGTH, Node};
use super::text::TILE;

/// The threads of a block.
const BLOCK: usize = 256;

/// Each method returns when its kernels have ended. It takes slices of the runtime's buffers.
#[derive(Debug)]
pub(super) struct Gpu {
    stream: Stream,
    module: Module,
}

impl Gpu {
    pub(super) fn new(device: &Device) -> Result<Self> {
        Ok(Self { stream: device.stream()?, module: device.load_ptx(include_str!("kernels.ptx"))? })
    }

    pub(super) fn saxpy(&self, a: f32, x: &[f32], y: &mut [f32]) -> Result<()> {
        self.slices(y.len(), size_of::<f32>()).try_for_each(|slice| {
            let (x, y) = (&x[slice.clone()], &mut y[slice]);
            let launch = Launch::new().reads(x).writes(&*y);
            let params = Params::new().value(a).pointer(x.as_ptr()).pointer(y.as_mut_ptr());
            // SAFETY: the kernel reads and writes as many elements as `x` and `y` have.
            unsafe { self.map("saxpy", launch, params, y.len()) }
        })
    }

    pub(super) fn stencil(&self, old: &[f32], new: &mut [f32]) -> Result<()> {
        self.slices(old.len(), size_of::<f32>()).try_for_each(|slice| {
            let reach = &old[slice.start.saturating_sub(1)..old.len().min(slice.end + 1)];
            let params = Params::new().pointer(old.as_ptr()).value(old.len()).value(slice.start);
            let new = &mut new[slice];
            let launch = Launch::new().reads(reach).writes(&*new);
            // SAFETY: the kernel writes `new`, and reads those cells of `old` and their neighbours.
            unsafe { self.map("stencil", launch, params.pointer(new.as_mut_ptr()), new.len()) }
        })
    }

    pub(super) fn pingpong(&self, words: &mut [u64]) -> Result<()> {
        self.slices(words.len(), size_of::<u64>()).try_for_each(|slice| {
            let words = &mut words[slice];
            let launch = Launch::new().writes(&*words);
            let params = Params::new().pointer(words.as_mut_ptr());
            // SAFETY: the kernel touches only `words`.
            unsafe { self.map("pingpong", launch, params, words.len()) }
        })
    }

    /// # Safety
    ///
    /// Each head leads only to its own [`LENGTH`] of `nodes`, and then to null.
    pub(super) unsafe fn list(&self, nodes: &[Node], heads: &mut [Node]) -> Result<()> {
        self.slices(heads.len(), LENGTH * size_of::<Node>()).try_for_each(|slice| {
            let nodes = &nodes[slice.start * LENGTH..nodes.len().min(slice.end * LENGTH)];
            let heads = &mut heads[slice];
            let launch = Launch::new().reads(nodes).writes(&*heads);
            let params = Params::new().pointer(heads.as_mut_ptr());
            // SAFETY: the kernel writes `heads`, and the caller vouches for where they lead.
            unsafe { self.map("list", launch, params, heads.len()) }
        })
    }

    pub(super) fn lines(&self, text: &[u8], total: &mut AtomicU64) -> Result<()> {
        self.slices(text.len(), 1).try_for_each(|slice| {
            let text = &text[slice];
            let launch = Launch::new().reads(text).writes(slice::from_ref(total));
            let params = Params::new().pointer(text.as_ptr()).value(text.len()).value(TILE);
            let (blocks, params) = (text.len().div_ceil(TILE), params.pointer(total.as_ptr()));
            // SAFETY: the kernel reads `text` and adds to `total`.
            unsafe { self.run("lines", launch, blocks, params) }.map(drop)
        })
    }

    /// Returns the events of the slices that it searched: all, or up to one with a match.
    pub(super) fn search(
        &self,
        text: &[u8],
        needle: &[u8],
        found: &mut AtomicU64,
    ) -> Result<Vec<Event>> {
        let needle = self.stream.runtime().alloc_from(needle)?;
        self.stream.runtime().set_name(&needle, "needle")?;
        let mut events = Vec::new();
        for slice in self.slices(text.len(), 1) {
            let reach = slice.start..text.len().min(slice.end + needle.len() - 1);
            let launch = Launch::new()
                .reads(&text[reach.clone()])
                .reads(&needle)
                .writes(slice::from_ref(found));
            let params = Params::new()
                .pointer(text.as_ptr())
                .value(reach.start)
                .value(reach.end)
                .value(TILE)
                .pointer(needle.as_ptr())
                .value(needle.len())
                .pointer(found.as_ptr())
                .control();
            // SAFETY: the kernel reads `reach` of `text` and the needle, and writes `found`.
            let event = unsafe { self.run("search", launch, slice.len().div_ceil(TILE), params) }?;
            let reason = event.reason()?;
            events.push(event);
            if reason != Reason::Completion {
                break;
            }
        }
        Ok(events)
    }

    /// Cuts `len` items of `item` bytes into slices. One takes a quarter of the pool, which leaves
    /// room for a second array and for the chunks on either side.
    fn slices(&self, len: usize, item: usize) -> impl Iterator<Item = Range<usize>> {
        let chunks = (self.stream.device().capacity() / CHUNK_SIZE / 4).max(1);
        let step = chunks * CHUNK_SIZE / item;
        (0..len).step_by(step).map(move |start| start..len.min(start + step))
    }

    /// Runs a kernel with a thread for each of `count` items, and `count` as its last parameter.
    ///
    /// # Safety
    ///
    /// As [`Stream::launch_cuda`], but only until this returns.
    unsafe fn map(&self, name: &str, launch: Launch, params: Params, count: usize) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.run(name, launch, count.div_ceil(BLOCK), params.value(count)) }.map(drop)
    }

    /// # Safety
    ///
    /// As [`Stream::launch_cuda`], but only until this returns.
    unsafe fn run(
        &self,
        name: &str,
        launch: Launch,
        blocks: usize,
        params: Params,
    ) -> Result<Event> {
        let (function, geometry) = (self.module.function(name)?, Geometry::new(blocks, BLOCK));
        // SAFETY: passed on to the caller.
        let event = unsafe { self.stream.launch_cuda(launch, &function, geometry, params) };
        self.stream.synchronize()?;
        Ok(event)
    }
}
