//! The sweep on a GPU.

#![allow(unsafe_code)]

use anyhow::Result;
use uvm_runtime::cuda::{Function, Geometry, Params};
use uvm_runtime::{CHUNK_SIZE, Launch, Stream};

use super::Block;

const THREADS: usize = 256;

impl Block {
    /// Loads the kernel, and lets it reach the edges.
    pub(super) fn prepare_gpu(&mut self, stream: &Stream) -> Result<Function> {
        self.halo.0.attach(stream.runtime())?;
        self.rim.0.attach(stream.runtime())?;
        Ok(stream.device().load_ptx(include_str!("sweep.ptx"))?.function("sweep")?)
    }

    /// Sweeps a quarter of the pool at a time, since all that a launch names must fit in it.
    pub(super) fn sweep_on_gpu(&mut self, stream: &Stream, kernel: &Function) -> Result<()> {
        let (width, height, len) = (self.across.cells.len(), self.down.cells.len(), self.old.len());
        let step = (stream.device().capacity() / 4).max(CHUNK_SIZE) / size_of::<u32>();
        for first in (0..len).step_by(step) {
            let end = len.min(first + step);
            let reach = first.saturating_sub(width)..len.min(end + width);
            let launch =
                Launch::named("halo").reads(&self.old[reach]).writes(&self.new[first..end]);
            let params = Params::new()
                .pointer(self.old.as_ptr())
                .pointer(self.new.as_mut_ptr())
                .pointer(self.halo.0.as_ptr())
                .pointer(self.rim.0.as_ptr());
            let sizes = [self.rim.0.len() / 4, width, height, first, end];
            let params = sizes.into_iter().fold(params, Params::value);
            let geometry = Geometry::new((end - first).div_ceil(THREADS), THREADS);
            // SAFETY: the parameters match. The kernel writes those cells and the rim, and reads
            // their neighbours and the halo, which no PE writes until the next exchange.
            unsafe { stream.launch_cuda(launch, kernel, geometry, params) }.wait()?;
        }
        Ok(())
    }
}
