//! Lending managed memory to the work that the program queues.
//!
//! A kernel may follow any pointer, so it gets a loan of everything, which ends when its stream has
//! passed it. A touch from the host waits for that.

use std::time::{Duration, Instant};

use uvm_runtime::internal::cuda::sys as cu;
use uvm_runtime::{Counters, Device, Loan, Result};

use crate::driver::Status;
use crate::gate;
use crate::server::Server;

impl Server {
    /// Calls `queue`, which puts work on `stream`, with the loan that `lend` makes.
    ///
    /// There is no loan if there is no managed memory, if the work is for another context, or if it
    /// goes into a graph, whose own launch will get one.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream, or one of CUDA's default streams.
    pub(crate) unsafe fn lending(
        &self,
        stream: cu::CUstream,
        lend: impl FnOnce(&Device) -> Result<Loan>,
        queue: impl FnOnce() -> Result<(), Status>,
    ) -> Result<Result<(), Status>> {
        // SAFETY: passed on to the caller.
        if !self.has_managed() || !self.is_current() || unsafe { gate::is_captured(stream) } {
            return Ok(queue());
        }
        self.managed.wait_for_host_functions();
        let began =
            self.tally.has_overflowed().then(|| (self.runtime().counters(), Instant::now()));
        let loan = lend(&self.managed.device)?;
        began.into_iter().for_each(|(before, began)| self.tally_loan(before, began.elapsed()));
        let queued = queue();
        // SAFETY: passed on to the caller.
        self.managed.note_loan(unsafe { loan.end_after(stream.cast()) }?);
        Ok(queued)
    }

    fn tally_loan(&self, before: Counters, took: Duration) {
        let since = self.runtime().counters().since(&before);
        let in_place = since.bytes_in_place as usize;
        self.tally.moved((since.bytes_to_device + since.bytes_to_host) as usize, took);
        self.tally.in_place(in_place, self.plain.link_time(in_place));
    }
}
