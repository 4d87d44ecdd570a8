//! Managed memory: moving it, and what its loans must wait for.

use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use uvm_runtime::internal::cuda::Marker;
use uvm_runtime::{Device, Event, Location, Region, Result, Stream};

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

    pub(crate) fn note_loan(&self, end: Event) {
        *self.latest.lock() = Some(end);
    }

    pub(crate) fn wait_for_host_functions(&self) {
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
