//! Teams, with real processes: under `uvm run`, or with the feature `mpi` under `mpirun`.

#![allow(unsafe_code)]

mod atomics;
mod data;
mod failures;
mod harness;
mod kernels;
mod model;
mod nodes;
mod rules;
