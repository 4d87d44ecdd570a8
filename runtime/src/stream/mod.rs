//! Streams: commands that run in order, beside the host and other streams.

#![allow(unsafe_code)]

mod event;
mod queue;

use std::sync::Arc;
use std::thread::JoinHandle;

pub(crate) use event::GPU_PATIENCE;
pub use event::{Event, Reason, Status};
pub(crate) use queue::{Queue, Uses, Work};

use crate::{Batch, Device, Location, Region, Result, Runtime, kernel};

/// A queue of commands for one device. Calls return at once, with an [`Event`].
///
/// After a command fails, the kernels, prefetches and discards behind it are skipped, until
/// [`synchronize`](Self::synchronize) has reported the failure. Dropping a stream waits for its
/// commands, except inside a kernel.
#[derive(Debug)]
pub struct Stream {
    device: Device,
    queue: Arc<Queue>,
    thread: Option<JoinHandle<()>>,
}

impl Stream {
    pub(crate) fn new(device: Device) -> Result<Self> {
        uvm::Engine::check_process()?;
        let queue = Arc::new(Queue::default());
        let (served, on) = (Arc::clone(&queue), device.clone());
        let thread = uvm::spawn("uvm-stream", move || served.serve(&on))?;
        device.runtime().shared.add_queue(&queue);
        Ok(Self { device, queue, thread: Some(thread) })
    }

    /// The device that runs its kernels.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The runtime that it belongs to.
    pub fn runtime(&self) -> &Runtime {
        self.device.runtime()
    }

    /// Queues a move of every chunk that `region` overlaps to `location`.
    ///
    /// Held and lent chunks stay where they are, and so does whatever a device has no room for
    /// beside the rest of the region.
    ///
    /// # Errors
    ///
    /// Fails, queueing nothing, unless `region` lies in one managed allocation and `location`
    /// exists, and if it needs more host memory than there is.
    #[track_caller]
    pub fn prefetch(
        &self,
        region: impl Into<Region>,
        location: impl Into<Location>,
    ) -> Result<Event> {
        let (piece, location) =
            (self.runtime().resolve("prefetch", region.into())?, location.into());
        self.prefetch_batch(&Batch {
            entries: piece.map(|piece| (piece, location)).into_iter().collect(),
            mismatched: None,
        })
    }

    /// Queues all of `batch` as one job. It never evicts its own chunks.
    ///
    /// # Errors
    ///
    /// Fails, queueing nothing, if it names another runtime's buffers or needs more host memory
    /// than there is.
    #[track_caller]
    pub fn prefetch_batch(&self, batch: &Batch) -> Result<Event> {
        if let Some(entry) = batch.mismatched {
            uvm::fail!(
                InvalidValue,
                "prefetch entry {entry}: the device belongs to another runtime than the buffer"
            );
        }
        let prefetch = self.runtime().shared.engine.plan_prefetch(batch.entries.clone())?;
        let uses =
            prefetch.pieces().iter().map(|piece| Region::spanning(piece.addresses())).collect();
        Ok(self.submit(
            Event::new(),
            Uses::Only(uses),
            Work::Task(Box::new(move || prefetch.run())),
        ))
    }

    /// Queues a discard of the chunks that lie wholly inside `region`. Their frames are freed
    /// uncopied, and they read as zero. [`Scope::discard`](crate::Scope::discard) is the safe form.
    ///
    /// # Errors
    ///
    /// Fails unless `region` lies in one managed allocation, and if one of the chunks is held.
    ///
    /// # Safety
    ///
    /// This writes zeros to `region`, at some time before its event ends.
    pub unsafe fn discard(&self, region: impl Into<Region>) -> Result<Event> {
        let region = region.into();
        let piece = self.runtime().resolve("discard", region)?;
        piece.as_ref().map_or(Ok(()), uvm::Piece::check_discard)?;
        // SAFETY: passed on to the caller.
        let discard = move || piece.map_or(Ok(()), |piece| unsafe { piece.discard() });
        Ok(self.submit(Event::new(), Uses::Only(vec![region]), Work::Task(Box::new(discard))))
    }

    /// Makes the commands queued from now on wait for `event`, which may be any stream's. If it
    /// fails, they are skipped.
    pub fn wait_for(&self, event: &Event) -> Event {
        self.submit(Event::new(), Uses::NOTHING, Work::Wait(event.clone()))
    }

    /// An event that ends when everything queued so far has. It is skipped if any of that fails.
    pub fn record(&self) -> Event {
        self.submit(Event::new(), Uses::NOTHING, Work::Task(Box::new(|| Ok(()))))
    }

    /// Drops `value`, such as a hold or a buffer, when everything queued so far has ended. It does
    /// so even after a failure.
    pub fn release(&self, value: impl Send + 'static) -> Event {
        self.submit(Event::new(), Uses::NOTHING, Work::Release(Box::new(value)))
    }

    /// Whether everything that was queued has ended.
    pub fn is_idle(&self) -> bool {
        self.queue.is_idle()
    }

    /// Waits for everything queued so far.
    ///
    /// # Errors
    ///
    /// Returns the first failure since the last call, after which the stream works again. Refused
    /// inside a kernel.
    pub fn synchronize(&self) -> Result<()> {
        kernel::refuse_inside("synchronize")?;
        self.queue.synchronize().wait()
    }

    pub(crate) fn submit(&self, event: Event, uses: Uses, work: Work) -> Event {
        self.runtime().shared.engine.note_progress();
        self.queue.push(event, uses, work)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if uvm::forked() {
            return std::mem::forget(self.thread.take());
        }
        self.queue.close();
        if let Some(thread) = self.thread.take().filter(|_| !kernel::is_running_here()) {
            // The thread catches the panics of whatever it runs.
            _ = thread.join();
        }
        // Logged here: a subscriber may need a lock that this thread holds.
        if let Some(error) = self.queue.take_unreported() {
            tracing::warn!(target: "uvm", %error, "a stream was dropped without being synchronised");
        }
    }
}
