//! The demos' kernels on a GPU.
//!
//! Each is one launch over all its data, however large. The runtime brings to the GPU what fits,
//! and the kernel reaches the rest in place on the host.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use anyhow::Result;
use uvm_runtime::cuda::{Geometry, Module, Params};
use uvm_runtime::{Device, Event, Launch, Stream};

use super::bfs::{self, Search};
use super::list::Node;
use super::pagerank::{self, Ranking};
use super::text::TILE;

/// The threads of a block.
const BLOCK: usize = 256;

/// Each method returns when its kernel has ended. It takes slices of the runtime's buffers.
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
        assert_eq!(x.len(), y.len());
        let launch = Launch::new().reads(x).writes(&*y);
        let params = Params::new().value(a).pointer(x.as_ptr()).pointer(y.as_mut_ptr());
        // SAFETY: the kernel reads and writes as many elements as `x` and `y` have.
        unsafe { self.map("saxpy", launch, params, y.len()) }
    }

    pub(super) fn stencil(&self, old: &[f32], new: &mut [f32]) -> Result<()> {
        assert_eq!(old.len(), new.len());
        let launch = Launch::new().reads(old).writes(&*new);
        let params = Params::new().pointer(old.as_ptr()).pointer(new.as_mut_ptr());
        // SAFETY: the kernel reads and writes as many cells as `old` and `new` have.
        unsafe { self.map("stencil", launch, params, new.len()) }
    }

    pub(super) fn pingpong(&self, words: &mut [u64]) -> Result<()> {
        let launch = Launch::new().writes(&*words);
        let params = Params::new().pointer(words.as_mut_ptr());
        // SAFETY: the kernel touches only `words`.
        unsafe { self.map("pingpong", launch, params, words.len()) }
    }

    /// The launch names nothing, so the kernel may follow pointers into any of the runtime's memory.
    ///
    /// # Safety
    ///
    /// Each head leads through live nodes to null.
    pub(super) unsafe fn list(&self, heads: &mut [Node]) -> Result<()> {
        let params = Params::new().pointer(heads.as_mut_ptr());
        // SAFETY: the kernel writes `heads`, and the caller vouches for where they lead.
        unsafe { self.map("list", Launch::new(), params, heads.len()) }
    }

    pub(super) fn lines(&self, text: &[u8], total: &mut AtomicU64) -> Result<()> {
        let launch = Launch::new().reads(text).writes(std::slice::from_ref(total));
        let params = Params::new().pointer(text.as_ptr()).value(text.len()).value(TILE);
        let geometry = Geometry::new(text.len().div_ceil(TILE), BLOCK);
        // SAFETY: the kernel reads `text` and adds to `total`.
        unsafe { self.run("lines", launch, geometry, params.pointer(total.as_ptr())) }.map(drop)
    }

    pub(super) fn search(
        &self,
        text: &[u8],
        needle: &[u8],
        found: &mut AtomicU64,
    ) -> Result<Event> {
        /// With the largest blocks, the fewest tiles are under way when a match ends the kernel.
        const THREADS: usize = 1024;
        let needle = self.stream.runtime().alloc_from(needle)?;
        self.stream.runtime().set_name(&needle, "needle")?;
        let launch = Launch::new().reads(text).reads(&needle).writes(std::slice::from_ref(found));
        let params = Params::new()
            .pointer(text.as_ptr())
            .value(text.len())
            .value(TILE)
            .pointer(needle.as_ptr())
            .value(needle.len())
            .pointer(found.as_ptr())
            .control();
        let geometry = Geometry::new(text.len().div_ceil(TILE), THREADS);
        // SAFETY: the kernel reads `text` and the needle, and writes `found`.
        unsafe { self.run("search", launch, geometry, params) }
    }

    /// # Safety
    ///
    /// The arrays of `ranking` have the lengths that it was made with.
    pub(super) unsafe fn pagerank(&self, ranking: &mut Ranking, base: f64) -> Result<()> {
        let Ranking { links, degrees, ranks, shares, next_shares, sums } = ranking;
        let (sources, starts) = links.arrays();
        let launch = Launch::new().reads(sources).reads(starts).reads(&*degrees).reads(&*shares);
        let launch = launch.writes(&*next_shares).writes(&*ranks);
        let params = Params::new()
            .pointer(sources.as_ptr())
            .pointer(starts.as_ptr())
            .pointer(degrees.as_ptr())
            .pointer(shares.as_ptr())
            .pointer(next_shares.as_mut_ptr())
            .pointer(ranks.as_mut_ptr())
            .pointer(sums.as_mut_ptr())
            .value(links.nodes())
            .value(base)
            .value(pagerank::DAMPING);
        let geometry = Geometry::new(links.nodes().div_ceil(pagerank::TILE), pagerank::TILE);
        // SAFETY: the kernel stays within those arrays, all of which are named or force-host.
        unsafe { self.run("pagerank", launch, geometry, params) }.map(drop)
    }

    /// # Safety
    ///
    /// `frontier` is part of the queue, and the nodes in the queue are just those with a level.
    pub(super) unsafe fn bfs(
        &self,
        search: &mut Search,
        frontier: Range<usize>,
        level: u32,
    ) -> Result<()> {
        let Search { levels, queue, tail, links } = search;
        let (targets, starts) = links.arrays();
        let launch = Launch::new().reads(targets).reads(starts).writes(&*levels).writes(&*queue);
        let params = Params::new()
            .pointer(targets.as_ptr())
            .pointer(starts.as_ptr())
            .pointer(levels.as_ptr())
            .pointer(queue.as_ptr())
            .pointer(tail.as_ptr())
            .value(frontier.start)
            .value(frontier.end)
            .value(u64::from(level));
        let geometry = Geometry::new(frontier.len().div_ceil(bfs::TILE), BLOCK);
        // SAFETY: the kernel queues each node once, so it stays within those arrays, all of which
        // are named or force-host.
        unsafe { self.run("bfs", launch, geometry, params) }.map(drop)
    }

    /// Runs a kernel with a thread for each of `count` items, and `count` as its last parameter.
    ///
    /// # Safety
    ///
    /// As [`Stream::launch_cuda`], but only until this returns.
    unsafe fn map(&self, name: &str, launch: Launch, params: Params, count: usize) -> Result<()> {
        let geometry = Geometry::new(count.div_ceil(BLOCK), BLOCK);
        // SAFETY: passed on to the caller.
        unsafe { self.run(name, launch, geometry, params.value(count)) }.map(drop)
    }

    /// # Safety
    ///
    /// As [`Stream::launch_cuda`], but only until this returns.
    unsafe fn run(
        &self,
        name: &str,
        launch: Launch,
        geometry: Geometry,
        params: Params,
    ) -> Result<Event> {
        let function = self.module.function(name)?;
        // SAFETY: passed on to the caller.
        let event = unsafe { self.stream.launch_cuda(launch, &function, geometry, params) };
        self.stream.synchronize()?;
        Ok(event)
    }
}
