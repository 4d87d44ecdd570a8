//! Unpacking in a device's memory: with a kernel on a GPU, and with the CPU's twin otherwise.

#![allow(unsafe_code)]

use std::ops::Range;
use std::{ptr, slice};

use uvm_runtime::cuda::{Function, Geometry, Params};
use uvm_runtime::{Device, Result};

use super::{BLOCK_BYTES, LANES, unpack};
use crate::CudaStream;

/// As in `unpack.cu`.
const WARPS: usize = 8;
/// How many jobs one launch does, as in `unpack.cu`.
pub(crate) const JOBS: usize = 8;

/// The arguments of [`unpack`], as addresses. Both ranges begin at multiples of 16.
#[derive(Clone, Debug)]
pub struct Job {
    /// The pieces.
    pub packed: Range<usize>,
    /// How far apart they are.
    pub stride: usize,
    /// The whole blocks to fill.
    pub numbers: Range<usize>,
}

impl Job {
    fn blocks(&self) -> usize {
        self.numbers.len() / BLOCK_BYTES
    }
}

/// Unpacks on one device.
#[derive(Clone, Debug)]
pub struct Unpacker(Option<Function>);

impl Unpacker {
    /// Loads the kernel, if `device` is a GPU.
    pub fn new(device: &Device) -> Result<Self> {
        let load = |_| device.load_ptx(include_str!("unpack.ptx"))?.function("uvm_unpack");
        device.ordinal().map(load).transpose().map(Self)
    }

    /// Queues `jobs` on a GPU's `stream`, or does them at once.
    ///
    /// # Safety
    ///
    /// The device may use their ranges until it has done the work, and nothing else writes them.
    pub unsafe fn run(&self, jobs: &[Job], stream: Option<CudaStream>) -> Result<()> {
        match self.0.as_ref().zip(stream) {
            // SAFETY: passed on to the caller.
            Some(gpu) => jobs.chunks(JOBS).try_for_each(|jobs| unsafe { queue(gpu, jobs) })?,
            // SAFETY: passed on to the caller.
            None => jobs.iter().for_each(|job| unsafe { run_here(job) }),
        }
        Ok(())
    }
}

/// # Safety
///
/// As [`Unpacker::run`].
unsafe fn queue((kernel, stream): (&Function, CudaStream), jobs: &[Job]) -> Result<()> {
    let mut table = [[0; 4]; JOBS];
    for (row, job) in table.iter_mut().zip(jobs) {
        *row = [job.packed.start, job.stride, job.numbers.start, job.blocks()];
    }
    let most = jobs.iter().map(Job::blocks).max().unwrap_or(0);
    let geometry = Geometry::new([most.div_ceil(WARPS), jobs.len()], WARPS * LANES);
    // SAFETY: that is the kernel's parameter, and the caller vouches for the memory.
    unsafe { stream.launch(kernel, geometry, &Params::new().value(table)) }
}

/// # Safety
///
/// As [`Unpacker::run`], on a thread device.
unsafe fn run_here(Job { packed, stride, numbers }: &Job) {
    let from = ptr::with_exposed_provenance(packed.start);
    let to = ptr::with_exposed_provenance_mut(numbers.start);
    // SAFETY: a thread device's memory is the host's, and the caller vouches for it.
    let (packed, numbers) = unsafe {
        (
            slice::from_raw_parts(from, packed.len()),
            slice::from_raw_parts_mut(to, numbers.len() / 2),
        )
    };
    unpack(packed, *stride, numbers);
}
