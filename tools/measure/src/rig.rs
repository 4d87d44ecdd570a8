//! What the cases need that depends on the kind of device: its kernels, and its baselines.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use uvm_runtime::{Location, Stream};

use super::data::Data;
use super::gpu::Gpu;

/// The things that a case is compared with. None of them uses managed memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Baseline {
    /// The fastest plain copy of all the data in this direction.
    BestCopy(Location),
    /// The same in both directions at once.
    BothWays,
    /// The fastest copy to the host that one thread can make.
    LoneCopy,
    /// The obvious way to get the data to the host.
    Textbook,
    /// [`Rig::increment`] over all the data.
    Kernel,
    /// [`LAUNCHES`] round trips.
    Launches,
}

/// How many launches one sample of their latency takes.
pub(super) const LAUNCHES: u32 = 2000;

pub(super) trait Rig {
    /// What `baseline` is on this device, in words.
    fn describe(&self, baseline: Baseline) -> String;

    /// Runs `baseline` once.
    fn time(&mut self, baseline: Baseline) -> Result<Duration>;

    /// Adds one to the words of `chunks` in a kernel, and waits for it.
    fn increment(&self, data: &mut Data, chunks: Range<usize>) -> Result<()>;

    /// Launches a kernel that does nothing, and waits for it.
    fn launch_nothing(&self, stream: &Stream) -> Result<()>;

    /// The rig as a GPU's, for the cases that no other device has.
    fn as_gpu(&mut self) -> Option<&mut Gpu> {
        None
    }
}
