//! The rules that the simulated CUDA driver shares with NVIDIA's. The same tests run on both, so
//! that the simulation cannot drift. They use raw driver calls and nothing of uvm.

#![allow(unsafe_code)]

mod gpu;
mod memory;
mod pins;
mod streams;
