//! What the driver is given to start a kernel.

use std::ffi::c_void;
use std::ptr;

use uvm::cuda::sys as cu;

use super::Function;
use crate::{Grid, Result};

/// The shape of a launch. A CUDA block is a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Geometry {
    pub(super) grid: Grid,
    block: Grid,
    shared_memory: usize,
}

impl Geometry {
    /// A `grid` of blocks, each with `block` threads.
    pub fn new(grid: impl Into<Grid>, block: impl Into<Grid>) -> Self {
        Self { grid: grid.into(), block: block.into(), shared_memory: 0 }
    }

    /// Gives each block `bytes` of dynamic shared memory.
    pub fn shared_memory(self, bytes: usize) -> Self {
        Self { shared_memory: bytes, ..self }
    }
}

/// A kernel's parameters, in order. They are copied.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Params(
    /// None stands for the control record.
    Vec<Option<Vec<u8>>>,
);

impl Params {
    /// No parameters.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a pointer. What it points to must also be named by the [launch](crate::Launch).
    pub fn pointer<T>(self, pointer: *const T) -> Self {
        self.value(pointer.expose_provenance())
    }

    /// Adds a number or a plain struct.
    pub fn value(self, value: impl bytemuck::NoUninit) -> Self {
        self.bytes(bytemuck::bytes_of(&value))
    }

    /// Adds one parameter, given as its bytes.
    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.push(Some(bytes.to_vec()));
        self
    }

    /// Adds the `uvm_control *` that [`uvm_device.cuh`](super::HEADER) needs.
    pub fn control(mut self) -> Self {
        self.0.push(None);
        self
    }

    pub(super) fn has_control(&self) -> bool {
        self.0.contains(&None)
    }
}

impl Function {
    /// Queues the kernel on `stream`. `control` is the address of its control record, if it has one.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of its GPU, and `params` match the kernel. The GPU may use what that
    /// touches until it has ended.
    pub(crate) unsafe fn start(
        &self,
        stream: cu::CUstream,
        Geometry { grid, block, shared_memory }: Geometry,
        params: &Params,
        control: cu::CUdeviceptr,
    ) -> Result<()> {
        let narrow = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
        let ([gx, gy, gz], [bx, by, bz]) = (grid.size().map(narrow), block.size().map(narrow));
        let (shared, control) = (narrow(shared_memory), control.to_ne_bytes());
        self.allow_shared_memory(shared_memory)?;
        let params = params.0.iter().map(|param| param.as_deref().unwrap_or(&control));
        let mut params: Vec<*mut c_void> =
            params.map(|bytes| bytes.as_ptr().cast_mut().cast()).collect();
        let (params, extra) = (params.as_mut_ptr(), ptr::null_mut());
        // SAFETY: passed on to the caller.
        let launched = self.context().call("starting", || unsafe {
            cu::cuLaunchKernel(self.raw(), gx, gy, gz, bx, by, bz, shared, stream, params, extra)
        });
        launched.map_err(|error| {
            error.context(format_args!("{:?} blocks of {:?} threads", grid.size(), block.size()))
        })
    }
}
