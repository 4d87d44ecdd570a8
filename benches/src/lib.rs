//! The workloads and benchmarks behind `uvm demo`, `uvm bench` and `cargo bench`.
//!
//! This crate serves the `uvm` command, and has no stable interface of its own.

pub mod bench;
pub mod demo;
pub mod halo;
pub mod stress;

use uvm_runtime::{Builder, DeviceKind, Runtime};

/// A runtime with one device of `kind` that holds `capacity` bytes.
pub fn builder(kind: DeviceKind, capacity: usize) -> Builder {
    match kind {
        DeviceKind::Cuda => Runtime::builder().cuda_device(capacity),
        _ => Runtime::builder().thread_device(capacity),
    }
}
