//! The CUDA streams on which a framework computes.

#![allow(unsafe_code)]

use std::ptr;

use uvm_runtime::cuda::{Function, Geometry, Params};
use uvm_runtime::{Device, Loan, Result, internal};

/// One of the program's own streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CudaStream(usize);

impl CudaStream {
    /// # Safety
    ///
    /// `handle` is a stream that is never destroyed, and is only used with its own GPU.
    pub unsafe fn new(handle: usize) -> Self {
        Self(handle)
    }

    fn raw<T>(self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.0)
    }

    /// Whether its work goes into a graph, instead of running.
    pub(crate) fn is_capturing(self, gpu: &Device) -> bool {
        // SAFETY: see `new`. A GPU that has failed captures nothing, and says so when next used.
        unsafe { internal::is_capturing(gpu, self.raw()) }.unwrap_or(false)
    }

    /// Ends `loan` once the work so far is done.
    pub(crate) fn end(self, loan: Loan) {
        // SAFETY: see `new`. A GPU that has failed does no more work, and says so when next used.
        _ = unsafe { loan.end_after(self.raw()) };
    }

    /// Makes the work from now on wait for what is on `earlier` so far.
    pub(crate) fn follow(self, earlier: Self, gpu: &Device) -> Result<()> {
        // SAFETY: see `new`.
        unsafe { internal::order_streams(gpu, earlier.raw(), self.raw()) }
    }

    /// # Safety
    ///
    /// `params` match the kernel, and what it touches stays usable until it has run.
    pub(crate) unsafe fn launch(
        self,
        kernel: &Function,
        geometry: Geometry,
        params: &Params,
    ) -> Result<()> {
        // SAFETY: passed on to the caller, and see `new`.
        unsafe { internal::launch_on(self.raw(), kernel, geometry, params) }
    }
}
