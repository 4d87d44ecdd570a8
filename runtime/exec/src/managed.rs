//! Lending managed memory to the work that the program queues.
//!
//! A kernel may follow any pointer, so it gets a loan of everything, which ends when its stream has
//! passed it. A touch from the host waits for that.

use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use uvm_runtime::internal::cuda::{Marker, sys as cu};
use uvm_runtime::{Counters, Device, Event, Loan, Location, Region, Result, Stream};

use crate::calls::Status;
use crate::gate;
use crate::server::Server;

/// How long a loan waits for host functions, which may themselves be waiting for the lender.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Managed {
    pub(crate) device: Device,
    /// For copies and prefetches that the calling thread waits for.
    foreground: Mutex<Stream>,
    /// For prefetches to the host, which wait for kernels.
    background: Stream,
    /// It ends with the latest loan.
    latest: Mutex<Option<Event>>,
    /// The markers behind the host functions that have been queued, and may not have run.
    host_functions: Mutex<Vec<Marker>>,
}

impl Managed {
    pub(crate) fn new(device: Device) -> Result<Self> {
        let (foreground, background) = (Mutex::new(device.stream()?), device.stream()?);
        let (latest, host_functions) = Default::default();
        Ok(Self { device, foreground, background, latest, host_functions })
    }

    /// Has `queue` put commands on a stream of the runtime, and waits for them.
    pub(crate) fn run(&self, queue: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        let stream = self.foreground.lock();
        queue(&stream).and(stream.synchronize())
    }

    /// Moves `region`. The GPU gets it before the next launch, and the host after the last.
    pub(crate) fn prefetch(&self, region: Region, to: Location) -> Result<()> {
        if to != Location::Host {
            return self.run(|stream| stream.prefetch(region, to).map(drop));
        }
        if self.background.is_idle() {
            // A prefetch is a hint, so an earlier one's failure only has to be cleared.
            _ = self.background.synchronize();
        }
        self.latest.lock().iter().for_each(|loan| _ = self.background.wait_for(loan));
        self.background.prefetch(region, to).map(drop)
    }

    /// Notes that a host function has been queued ahead of `marker`. It may touch managed memory,
    /// and would wait for ever if that were lent to work behind it.
    pub(crate) fn note_host_function(&self, marker: Marker) {
        let mut markers = self.host_functions.lock();
        markers.retain(|marker| marker.poll("a host function").is_none());
        markers.push(marker);
    }

    fn wait_for_host_functions(&self) {
        let began = Instant::now();
        loop {
            let mut markers = self.host_functions.lock();
            markers.retain(|it| it.poll("a host function").is_none() && began.elapsed() < PATIENCE);
            if markers.is_empty() {
                return;
            }
            drop(markers);
            thread::sleep(Duration::from_micros(20));
        }
    }
}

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
        *self.managed.latest.lock() = Some(unsafe { loan.end_after(stream.cast()) }?);
        Ok(queued)
    }

    fn tally_loan(&self, before: Counters, took: Duration) {
        let since = self.runtime().counters().since(&before);
        let in_place = since.bytes_in_place as usize;
        self.tally.moved((since.bytes_to_device + since.bytes_to_host) as usize, took);
        self.tally.in_place(in_place, self.plain.link_time(in_place));
    }
}
