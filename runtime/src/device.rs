//! A runtime's devices: what they report, and lending memory to them.

use uvm::{Borrower, DeviceInfo, Piece, fail};

use crate::{Access, DeviceKind, Location, Region, Result, Runtime, Stream, worker};

/// One of a runtime's devices.
#[derive(Clone, Debug)]
pub struct Device {
    runtime: Runtime,
    index: usize,
}

impl Device {
    /// The [query](Self::query) for [`cache_line`](Self::cache_line).
    pub const CACHE_LINE: u32 = 0x101D;
    /// The [query](Self::query) for what kernels can do with force-host memory: a set of the
    /// `HOST_` bits.
    pub const HOST_MEMORY_CAPABILITIES: u32 = 0x4190;
    /// The [query](Self::query) for how kernels can end themselves: a set of the `TERMINATION_`
    /// bits.
    pub const TERMINATION_CAPABILITIES: u32 = 0x41EE;

    /// Kernels can read and write force-host memory.
    pub const HOST_ACCESS: u64 = 1;
    /// Kernels can use atomics on it.
    pub const HOST_ATOMIC_ACCESS: u64 = 2;
    /// The host can use it while kernels do.
    pub const HOST_CONCURRENT_ACCESS: u64 = 4;
    /// Kernels' atomics on it are atomic against the host's.
    pub const HOST_CONCURRENT_ATOMIC_ACCESS: u64 = 8;

    /// A kernel can end itself with success.
    pub const TERMINATION_SUCCESS: u64 = 1;
    /// A kernel can end itself with failure.
    pub const TERMINATION_FAILURE: u64 = 2;
    /// An event tells why its kernel ended.
    pub const TERMINATION_REASON: u64 = 4;

    pub(crate) fn new(runtime: Runtime, index: usize) -> Self {
        Self { runtime, index }
    }

    /// The runtime that it belongs to.
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// Its number in the runtime.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The location of its pool.
    pub fn location(&self) -> Location {
        Location::Device(self.index)
    }

    /// What it is made of.
    pub fn kind(&self) -> DeviceKind {
        self.info().kind
    }

    /// A name for people, such as the card's.
    pub fn name(&self) -> &str {
        &self.info().name
    }

    /// The most that its pool holds, in bytes.
    pub fn capacity(&self) -> usize {
        self.info().capacity
    }

    /// The unit in which its capacity is taken and freed, in bytes: a chunk, or on a GPU up to 16.
    /// Extents tile each allocation from its start.
    pub fn extent(&self) -> usize {
        self.info().extent
    }

    /// The threads that run one kernel, or a GPU's multiprocessors.
    pub fn workers(&self) -> usize {
        self.info().workers
    }

    /// The size of its cache line.
    pub fn cache_line(&self) -> usize {
        self.info().cache_line
    }

    /// Answers one of the numbered queries, which have OpenCL's values.
    ///
    /// # Errors
    ///
    /// Fails if the number is none of them.
    pub fn query(&self, query: u32) -> Result<u64> {
        Ok(match query {
            Self::CACHE_LINE => self.cache_line() as u64,
            Self::HOST_MEMORY_CAPABILITIES => {
                let shared =
                    if self.info().host_atomics { Self::HOST_CONCURRENT_ATOMIC_ACCESS } else { 0 };
                Self::HOST_ACCESS | Self::HOST_ATOMIC_ACCESS | Self::HOST_CONCURRENT_ACCESS | shared
            }
            Self::TERMINATION_CAPABILITIES => {
                Self::TERMINATION_SUCCESS | Self::TERMINATION_FAILURE | Self::TERMINATION_REASON
            }
            _ => fail!(InvalidValue, "{query:#x} is not a device query"),
        })
    }

    /// A new stream on this device.
    ///
    /// # Errors
    ///
    /// Fails if no thread can be started.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(self.clone())
    }

    /// Lets work that the runtime does not launch itself use `ranges` on the device.
    ///
    /// If they fit in the pool they are resident when this returns, whatever the advice on them, and
    /// it waits for other threads' loans to leave room. Of a larger loan, and of one that does not
    /// fit beside this thread's own, the part that is worth most is resident. A GPU reaches the rest,
    /// and anything that is held, in place on the host.
    ///
    /// While a range is lent to a GPU, a touch from the host waits for the loan to end. If that
    /// could never happen, because the touching thread made the loan, the process aborts with a
    /// message. A range lent to a thread device stays usable from any thread.
    ///
    /// ```
    /// # use uvm_runtime::{Access, MIB, Runtime};
    /// # let rt = Runtime::builder().thread_device(4 * MIB).build()?;
    /// let (device, x) = (rt.device(0)?, rt.zeroed::<u8>(2 * MIB)?);
    /// let loan = device.lend(&[((&x).into(), Access::Read)])?;
    /// assert_eq!(rt.query(&x)?.bytes_at(device.location()), 2 * MIB);
    /// drop(loan);
    /// # Ok::<(), uvm_runtime::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if a range is not in one allocation, inside a kernel, if the host cannot back or pin what
    /// stays there, and if it could only wait for a loan that this thread keeps.
    #[track_caller]
    pub fn lend(&self, ranges: &[(Region, Access)]) -> Result<Loan> {
        self.lend_pieces(|| self.pieces(ranges))
    }

    /// Lends all that the runtime has allocated so far, for writing. The work may then follow any
    /// pointer that is stored there.
    ///
    /// # Errors
    ///
    /// As [`lend`](Self::lend).
    #[track_caller]
    pub fn lend_all(&self) -> Result<Loan> {
        self.lend_pieces(|| Ok(self.everything()))
    }

    #[track_caller]
    fn lend_pieces(&self, pieces: impl FnOnce() -> Result<Vec<(Piece, Access)>>) -> Result<Loan> {
        worker::refuse_inside("lend").and(uvm::Engine::check_process())?;
        let pieces = pieces().map_err(|error| error.context("lend"))?;
        self.lend_to(Borrower::Caller, pieces).map_err(|error| error.context("lend"))
    }

    #[track_caller]
    pub(crate) fn lend_to(&self, borrower: Borrower, pieces: Vec<(Piece, Access)>) -> Result<Loan> {
        let loan = self.runtime.shared.engine.lend(self.index, pieces, borrower)?;
        Ok(Loan { loan, device: self.clone() })
    }

    pub(crate) fn everything(&self) -> Vec<(Piece, Access)> {
        self.runtime.shared.registry.all().map(|piece| (piece, Access::Write)).collect()
    }

    pub(crate) fn pieces(&self, ranges: &[(Region, Access)]) -> Result<Vec<(Piece, Access)>> {
        let piece = |&(region, access): &(Region, Access)| {
            let piece = self.runtime.shared.registry.resolve(region).transpose()?;
            Some(piece.map(|piece| (piece, access)))
        };
        ranges.iter().filter_map(piece).collect()
    }

    pub(crate) fn info(&self) -> &DeviceInfo {
        &self.runtime.shared.engine.devices()[self.index]
    }
}

impl From<&Device> for Location {
    fn from(device: &Device) -> Self {
        device.location()
    }
}

/// Ranges that [`Device::lend`] keeps on a device. Dropping it ends the loan at once.
///
/// Another thread may be given it to end, but it counts as its maker's until then. If that other
/// thread first touches, holds or discards its ranges, it waits for itself, with a warning.
#[derive(Debug)]
#[must_use = "the loan ends when this is dropped"]
pub struct Loan {
    pub(crate) loan: uvm::Loan,
    pub(crate) device: Device,
}
