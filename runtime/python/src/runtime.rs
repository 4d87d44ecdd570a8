//! Runtimes and their devices.

#![allow(unsafe_code)]

use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use uvm_runtime::internal::{self, Faults, fail};
use uvm_runtime::{Access, Advice, BufferFlags, Builder, CudaDevice, ThreadDevice};

use crate::loan::Loan;
use crate::memory::{Hold, Memory};
use crate::place::{Place, location, place};
use crate::stream::Stream;
use crate::{call, named, traced};

fn access(writable: bool) -> Access {
    if writable { Access::Write } else { Access::Read }
}

#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct DeviceConfig(uvm_runtime::DeviceConfig);

#[pymethods]
impl DeviceConfig {
    #[staticmethod]
    fn threads(capacity: usize) -> Self {
        Self(ThreadDevice::new(capacity).into())
    }

    #[staticmethod]
    fn cuda(
        ordinal: usize,
        capacity: Option<usize>,
        pinned_limit: Option<usize>,
        check: bool,
    ) -> Self {
        let device = CudaDevice::new(ordinal).check(check);
        let device = capacity.into_iter().fold(device, CudaDevice::capacity);
        Self(pinned_limit.into_iter().fold(device, CudaDevice::pinned_limit).into())
    }
}

#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct Runtime(uvm_runtime::Runtime);

#[derive(IntoPyObject)]
struct RangeInfo {
    force_host: bool,
    read_mostly: bool,
    preferred_location: Option<Place>,
    accessed_by: Vec<usize>,
    accessed_by_host: bool,
    bytes_in_place: usize,
    last_prefetch: Option<Place>,
    chunks: Vec<Vec<Place>>,
}

#[pymethods]
impl Runtime {
    #[new]
    fn new(
        py: Python<'_>,
        devices: Vec<Py<DeviceConfig>>,
        eviction: &str,
        read_ahead: Option<usize>,
        copy_lanes: Option<usize>,
        warm_reserve: Option<usize>,
        trace: Option<PathBuf>,
    ) -> PyResult<Self> {
        call(py, || {
            let builder = uvm_runtime::Runtime::builder().eviction(eviction.parse()?);
            let builder = devices.iter().map(|d| d.get().0.clone()).fold(builder, Builder::device);
            let builder = read_ahead.into_iter().fold(builder, Builder::read_ahead);
            let builder = copy_lanes.into_iter().fold(builder, Builder::copy_lanes);
            let builder = warm_reserve.into_iter().fold(builder, Builder::warm_reserve);
            trace.into_iter().fold(builder, Builder::trace).build().map(Self)
        })
    }

    fn device(&self, py: Python<'_>, index: usize) -> PyResult<Device> {
        call(py, || self.0.device(index).map(Device))
    }

    fn allocate(&self, py: Python<'_>, size: usize, force_host: bool) -> PyResult<Memory> {
        let flags = if force_host { BufferFlags::FORCE_HOST } else { BufferFlags::NONE };
        traced(py, || {
            // An empty array still needs an address.
            // SAFETY: there is no host pointer.
            let buffer = unsafe { self.0.create_buffer(flags, size.max(1), std::ptr::null_mut()) }?;
            Ok(Memory::new(buffer, size))
        })
    }

    fn advise(
        &self,
        py: Python<'_>,
        memory: &Memory,
        advice: &str,
        place: Option<Place>,
    ) -> PyResult<()> {
        call(py, || {
            let advice = match (advice, place.map(location)) {
                ("READ_MOSTLY", None) => Advice::ReadMostly,
                ("UNSET_READ_MOSTLY", None) => Advice::UnsetReadMostly,
                ("PREFERRED_LOCATION", Some(location)) => Advice::PreferredLocation(location),
                ("UNSET_PREFERRED_LOCATION", None) => Advice::UnsetPreferredLocation,
                ("ACCESSED_BY", Some(location)) => Advice::accessed_by(location),
                ("UNSET_ACCESSED_BY", Some(location)) => Advice::unset_accessed_by(location),
                (_, Some(location)) => {
                    fail!(InvalidValue, "advise: {advice} cannot name {location}")
                }
                (_, None) => fail!(InvalidValue, "advise: {advice} needs a location"),
            };
            self.0.advise(memory, advice)
        })
    }

    fn query(&self, py: Python<'_>, memory: &Memory) -> PyResult<RangeInfo> {
        let info = call(py, || self.0.query(memory))?;
        Ok(RangeInfo {
            force_host: info.force_host,
            read_mostly: info.read_mostly,
            preferred_location: info.preferred_location.map(place),
            accessed_by: info.accessed_by,
            accessed_by_host: info.accessed_by_host,
            bytes_in_place: info.bytes_in_place,
            last_prefetch: info.last_prefetch.map(place),
            chunks: info.chunks.iter().map(|at| at.locations().map(place).collect()).collect(),
        })
    }

    fn hold(&self, py: Python<'_>, memory: &Memory) -> PyResult<Hold> {
        traced(py, || self.0.hold(memory).map(Hold::from))
    }

    fn set_name(&self, py: Python<'_>, memory: &Memory, name: &str) -> PyResult<()> {
        call(py, || self.0.set_name(memory, name))
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.0.synchronize())
    }

    /// As a JSON object.
    fn counters(&self, py: Python<'_>) -> PyResult<String> {
        let counters = call(py, || Ok(self.0.counters()))?;
        serde_json::to_string(&counters).map_err(|error| PyValueError::new_err(error.to_string()))
    }

    fn uses_signals(&self) -> bool {
        internal::faults(&self.0) == Faults::Signal
    }

    fn is_user_mode_only(&self) -> bool {
        self.0.is_user_mode_only()
    }
}

#[pyclass(frozen, module = "uvm._native")]
pub(crate) struct Device(pub(crate) uvm_runtime::Device);

#[pymethods]
impl Device {
    fn kind(&self) -> String {
        self.0.kind().to_string()
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn capacity(&self) -> usize {
        self.0.capacity()
    }

    fn extent(&self) -> usize {
        self.0.extent()
    }

    fn ordinal(&self) -> Option<usize> {
        self.0.ordinal()
    }

    fn stream(&self, py: Python<'_>) -> PyResult<Stream> {
        call(py, || self.0.stream().map(Stream::from))
    }

    /// A loan for each range, so that each can end by itself. The flag says that it is writable.
    fn lend(&self, py: Python<'_>, ranges: Vec<(Py<Memory>, bool)>) -> PyResult<Vec<Loan>> {
        let range =
            |(memory, writable): &(Py<Memory>, bool)| (memory.get().into(), access(*writable));
        let lend = |entry @ (memory, writable): &(Py<Memory>, bool)| {
            let (memory, loan) = (memory.get(), self.0.lend(&[range(entry)])?);
            let ledger = self.0.ordinal().map(|_| memory.ledger.clone());
            Ok(Loan::new(loan, memory.into(), *writable, ledger))
        };
        named(py, || {
            // Lending them all in one step first keeps two threads from waiting for each other.
            let all = || self.0.lend(&ranges.iter().map(range).collect::<Vec<_>>());
            let _all = (ranges.len() > 1).then(all).transpose()?;
            ranges.iter().map(lend).collect()
        })
    }
}
