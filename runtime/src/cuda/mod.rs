//! Kernels on an NVIDIA GPU, and lending memory to other CUDA code.
//!
//! A GPU cannot fault on managed memory. So a [launch](crate::Stream::launch_cuda) names the ranges
//! that it uses, or else may use everything. What fits is brought to the GPU first, and the kernel
//! reaches the rest in place on the host. Once it has ended, the host touches them as usual.
//!
//! ```no_run
//! use uvm_runtime::cuda::{Geometry, Params};
//! use uvm_runtime::{GIB, Launch, Runtime};
//!
//! let rt = Runtime::builder().cuda_device(GIB).build()?;
//! let source = r#"extern "C" __global__ void twice(float *x) {
//!     x[blockIdx.x * blockDim.x + threadIdx.x] *= 2;
//! }"#;
//! let twice = rt.device(0)?.compile(source)?.function("twice")?;
//!
//! let mut x = rt.alloc_with(1 << 20, |i| i as f32)?;
//! let (launch, params) = (Launch::new().writes(&x), Params::new().pointer(x.as_mut_ptr()));
//! // SAFETY: the kernel touches only `x`, which nothing else uses until it has ended.
//! unsafe { rt.stream(0)?.launch_cuda(launch, &twice, Geometry::new(4096, 256), params) }.wait()?;
//! assert_eq!(x[21], 42.0);
//! # Ok::<(), uvm_runtime::Error>(())
//! ```

#![allow(unsafe_code)]

mod arguments;
mod convoy;
pub(crate) mod copier;
pub(crate) mod foreign;
mod gpu_stream;
mod in_order;
mod launch;
mod module;
mod nvrtc;
mod pointer;

pub use arguments::{Geometry, Params};
pub(crate) use convoy::Leader;
pub(crate) use copier::{Copier, Operation};
pub(crate) use gpu_stream::GpuStream;
pub(crate) use launch::{GpuKernel, Progress};
pub use module::{Function, Module};
pub(crate) use pointer::Reach;

/// The text of `uvm_device.cuh`, which gives kernels controlled termination.
pub const HEADER: &str = include_str!("../../include/uvm_device.cuh");
