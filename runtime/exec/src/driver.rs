//! The driver's statuses and special handles.

use std::ptr;

use uvm_runtime::internal::cuda::sys as cu;

/// `CU_STREAM_PER_THREAD`.
pub(crate) const PER_THREAD_STREAM: cu::CUstream = ptr::without_provenance_mut(2);

/// A `CUresult`. A driver may return values that are newer than any enumeration of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub(crate) struct Status(u32);

pub(crate) type Outcome = Result<(), Status>;

impl Status {
    pub(crate) const SUCCESS: Self = Self(0);
    pub(crate) const INVALID_VALUE: Self = Self(1);
    pub(crate) const OUT_OF_MEMORY: Self = Self(2);
    pub(crate) const NOT_INITIALIZED: Self = Self(3);
    pub(crate) const INVALID_DEVICE: Self = Self(101);
    pub(crate) const PEER_ACCESS_UNSUPPORTED: Self = Self(217);
    pub(crate) const NOT_SUPPORTED: Self = Self(801);
    pub(crate) const UNKNOWN: Self = Self(999);

    pub(crate) fn result(self) -> Outcome {
        if self == Self::SUCCESS { Ok(()) } else { Err(self) }
    }
}

impl From<cu::CUresult> for Status {
    fn from(status: cu::CUresult) -> Self {
        Self(status as u32)
    }
}
