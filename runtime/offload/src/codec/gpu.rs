//! Unpacking on a GPU.

#![allow(unsafe_code)]

use uvm_runtime::cuda::{Function, Geometry, Params};
use uvm_runtime::{Device, Result};

use super::{BLOCK_BYTES, LANES};
use crate::CudaStream;

/// As in `unpack.cu`.
const WARPS: usize = 8;

/// The kernel that does what [`unpack`](super::unpack) does.
#[derive(Debug)]
pub struct Unpacker(Function);

impl Unpacker {
    /// Loads the kernel on `gpu`.
    pub fn new(gpu: &Device) -> Result<Self> {
        gpu.load_ptx(include_str!("unpack.ptx"))?.function("uvm_unpack").map(Self)
    }

    /// Queues the filling of `bytes` at the address `to` from the pieces at the address `packed`.
    ///
    /// # Safety
    ///
    /// The arguments are as [`unpack`](super::unpack) wants them. Both addresses are multiples of 16,
    /// and `stream` may use both ranges until it has done the work.
    pub unsafe fn queue(
        &self,
        stream: CudaStream,
        packed: usize,
        stride: usize,
        to: usize,
        bytes: usize,
    ) -> Result<()> {
        let blocks = bytes / BLOCK_BYTES;
        let params = [packed, stride, to, blocks].into_iter().fold(Params::new(), Params::value);
        let geometry = Geometry::new(blocks.div_ceil(WARPS), WARPS * LANES);
        // SAFETY: those are the kernel's parameters, and the caller vouches for the memory.
        unsafe { stream.launch(&self.0, geometry, &params) }
    }
}
