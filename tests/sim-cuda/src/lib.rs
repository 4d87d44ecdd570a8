//! A stand-in for `libcuda.so.1`, so that uvm's GPU code is tested on machines without a GPU.
//! The script `run` beside this crate starts a command on it. It is never installed.
//!
//! The simulated GPU has a page table of its own ([`table`]). Each [`stream`] is a thread, and
//! [`kernels`] are host functions that reach memory only through that table ([`bus`]). Registered
//! host memory is a set of [`pages`], not of addresses. To follow those pages when the program
//! moves or drops them, the library is also preloaded and wraps the system calls ([`interpose`]).
//!
//! Where a real GPU would fail only with unlucky timing, this one always fails, and says why on
//! stderr. `tests/tests/conformance` checks the rules that both share. Tests make calls fail and
//! memory run out through [`control`].
//!
//! The lock order is the driver's gate, the streams, the table, and then the pages.

#![allow(unsafe_code)]

mod api;
mod bus;
mod capture;
mod control;
mod driver;
mod interpose;
mod kernels;
mod os;
mod pages;
mod stream;
mod table;

use cudarc::driver::sys::CUresult as Status;

type Result<T = ()> = std::result::Result<T, Status>;

/// The unit of the virtual memory calls.
const GRANULE: usize = 2 << 20;

/// Refuses a call with `CUDA_ERROR_INVALID_VALUE` unless `condition` holds.
fn require(condition: bool) -> Result {
    if condition { Ok(()) } else { Err(Status::CUDA_ERROR_INVALID_VALUE) }
}

fn overlap(a: &std::ops::Range<usize>, b: &std::ops::Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}
