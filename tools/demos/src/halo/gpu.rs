//! The sweep on a GPU.

#![allow(unsafe_code)]

use anyhow::Result;
use uvm_runtime::cuda::{Function, Geometry, Params};
use uvm_runtime::{Launch, Stream};

use super::Block;

const THREADS: usize = 256;

impl Block {
    /// Loads the kernel, and lets it reach the edges.
    pub(super) fn prepare_gpu(&mut self, stream: &Stream) -> Result<Function> {
        self.halo.0.attach(stream.runtime())?;
        self.rim.0.attach(stream.runtime())?;
        Ok(stream.device().load_ptx(include_str!("sweep.ptx"))?.function("sweep")?)
    }

    pub(super) fn sweep_on_gpu(&mut self, stream: &Stream, kernel: &Function) -> Result<()> {
        let launch = Launch::named("halo").reads(&self.old).writes(&self.new);
        let params = Params::new()
            .pointer(self.old.as_ptr())
            .pointer(self.new.as_mut_ptr())
            .pointer(self.halo.0.as_ptr())
            .pointer(self.rim.0.as_ptr());
        let sizes = [self.rim.0.len() / 4, self.across.cells.len(), self.down.cells.len()];
        let params = sizes.into_iter().fold(params, Params::value);
        let geometry = Geometry::new(self.old.len().div_ceil(THREADS), THREADS);
        // SAFETY: the parameters match. The kernel writes the new cells and the rim, and reads the
        // old cells and the halo, which no PE writes until the next exchange.
        Ok(unsafe { stream.launch_cuda(launch, kernel, geometry, params) }.wait()?)
    }
}
