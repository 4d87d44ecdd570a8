//! Workloads that check their own answers.
//!
//! Each is a function from a [`Demo`] to an [`Outcome`]. It builds its data on the host, runs its
//! kernels on the runtime's first device, and compares what they made with an answer that was
//! worked out without migrating anything.

mod bfs;
mod edge_list;
mod gpu;
mod graph;
mod halo;
mod lines;
mod links;
mod list;
mod listing;
mod matrix_market;
mod pagerank;
mod pingpong;
mod saxpy;
mod search;
mod stencil;
#[cfg(test)]
mod tests;
mod text;

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Map, Value};
use uvm_runtime::internal::{Bytes, machine};
use uvm_runtime::{DeviceKind, Runtime, Stream};

pub use bfs::bfs;
use gpu::Gpu;
pub use graph::Graph;
pub use halo::halo;
pub use lines::lines;
pub use list::list;
pub use pagerank::pagerank;
pub use pingpong::pingpong;
pub use saxpy::saxpy;
pub use search::search;
pub use stencil::stencil;
pub use text::Text;

/// What a workload runs on.
pub struct Demo<'a> {
    /// The runtime, whose counters are reported afterwards.
    pub runtime: &'a Runtime,
    /// A stream on its first device.
    pub stream: Stream,
    /// The kernels for that device, if it is a GPU.
    gpu: Option<Gpu>,
    progress: &'a dyn Fn(&str),
}

impl<'a> Demo<'a> {
    /// Prepares to run workloads on `runtime`. They tell `progress` what they are doing.
    pub fn new(runtime: &'a Runtime, progress: &'a dyn Fn(&str)) -> Result<Self> {
        let device = runtime.device(0)?;
        let gpu = (device.kind() == DeviceKind::Cuda).then(|| Gpu::new(&device)).transpose()?;
        Ok(Self { runtime, stream: device.stream()?, gpu, progress })
    }

    /// Says what is going on.
    pub fn announce(&self, doing: &str) {
        (self.progress)(doing);
    }

    /// Announces `work`, does it and says how long it took.
    pub fn timed(&self, doing: &str, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        self.announce(doing);
        let start = Instant::now();
        work().map(|()| start.elapsed())
    }
}

impl fmt::Debug for Demo<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Demo").field("stream", &self.stream).finish_non_exhaustive()
    }
}

/// What a workload found.
#[derive(Debug, Default, Serialize)]
pub struct Outcome {
    /// Its answer.
    pub result: Value,
    /// Whether the host agrees with the answer.
    pub verified: bool,
    /// The bytes of data that it worked on.
    pub size: usize,
    /// The bytes that its kernels went over, counting every pass.
    pub bytes_processed: usize,
    /// How long that took, with the migrations but without setting up and checking.
    #[serde(skip)]
    pub time: Duration,
    /// Facts that only this workload has.
    #[serde(flatten)]
    pub details: Map<String, Value>,
    /// What those of the facts that are codes mean, in words.
    #[serde(skip)]
    pub meanings: BTreeMap<&'static str, &'static str>,
    /// Another process of the same job prints the report, so this one only sets its exit status.
    #[serde(skip)]
    pub silent: bool,
}

impl Outcome {
    /// Adds a fact to the report.
    #[must_use]
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.details.insert(key.to_owned(), value.into());
        self
    }
}

/// How many items of `item` bytes make up `size` bytes, if the host has room for them.
pub fn items_in(size: usize, item: usize) -> Result<usize> {
    let available = machine::available_memory();
    ensure!(
        size <= available,
        "{} of data do not fit in the {} of memory that are available: choose a smaller --size",
        Bytes(size),
        Bytes(available)
    );
    Ok(size.div_ceil(item))
}
