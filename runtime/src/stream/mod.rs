//! Streams: commands that run in order, beside the host and other streams.

#![allow(unsafe_code)]

mod doze;
mod event;
mod queue;
mod roster;
mod uses;
mod work;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

pub(crate) use event::GPU_PATIENCE;
pub use event::{Event, Reason, Status};
pub(crate) use queue::Queue;
pub(crate) use roster::Roster;
pub(crate) use uses::Uses;
pub(crate) use work::Work;

use uvm::ThreadId;

use crate::cuda::GpuStream;
use crate::{Batch, Device, Location, Region, Result, Runtime, worker};

/// A queue of commands for one device. Calls return at once, with an [`Event`].
///
/// After a command fails, the kernels, copies, prefetches and discards behind it are skipped, until
/// [`synchronize`](Self::synchronize) has reported the failure. Dropping a stream waits for its
/// commands, except inside a kernel, and leaves a failure for [`Runtime::synchronize`] to report.
#[derive(Debug)]
pub struct Stream {
    device: Device,
    pub(crate) queue: Arc<Queue>,
    pub(crate) gpu_stream: Arc<OnceLock<GpuStream>>,
    thread: Option<JoinHandle<()>>,
}

impl Stream {
    pub(crate) fn new(device: Device) -> Result<Self> {
        uvm::Engine::check_process()?;
        static STREAMS: AtomicUsize = AtomicUsize::new(0);
        let shared = &device.runtime().shared;
        let number = STREAMS.fetch_add(1, Ordering::Relaxed);
        let queue = Queue::new(number, Arc::clone(&shared.busy_queues));
        let (served, on) = (Arc::clone(&queue), device.clone());
        let thread = uvm::spawn("uvm-stream", move || {
            let shared = &on.runtime().shared;
            served.serve(&on, |failure| _ = shared.orphaned_failure.lock().get_or_insert(failure));
            shared.queues.remove(&served);
        })?;
        shared.queues.add(&queue);
        Ok(Self { device, queue, gpu_stream: Arc::default(), thread: Some(thread) })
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
    /// Chunks that are held or on loan stay where they are, and so does whatever a device has no
    /// room for beside the rest of the region.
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
        self.prefetch_batch(Batch::new().add(region, location))
    }

    /// Queues all of `batch` as one job. It never evicts its own chunks.
    ///
    /// # Errors
    ///
    /// Fails, queueing nothing, if it names another runtime's buffers or needs more host memory
    /// than there is.
    #[track_caller]
    pub fn prefetch_batch(&self, batch: &Batch) -> Result<Event> {
        let prefetch = self.runtime().shared.engine.plan_prefetch(batch.resolve(self.runtime()))?;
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
    /// Fails unless `region` lies in one managed allocation. If one of the chunks is held or on
    /// loan from this thread, the event fails; so does the call, for a hold, if the stream is idle.
    ///
    /// # Safety
    ///
    /// This writes zeros to `region`, at some time before its event ends.
    pub unsafe fn discard(&self, region: impl Into<Region>) -> Result<Event> {
        let region = region.into();
        let piece = self.runtime().resolve("discard", region)?;
        // A command that is still queued may be about to release the hold.
        let (asker, now) = (ThreadId::current(), self.is_idle());
        piece.as_ref().map_or(Ok(()), |piece| piece.check_discard(now))?;
        // SAFETY: passed on to the caller.
        let discard = move || piece.map_or(Ok(()), |piece| unsafe { piece.discard(asker) });
        Ok(self.submit(Event::new(), Uses::Only(vec![region]), Work::Task(Box::new(discard))))
    }

    /// Makes the commands queued from now on wait for `event`, which may be any stream's. If it
    /// fails, they are skipped. The event that this returns says only that the wait is over.
    ///
    /// ```
    /// # use uvm_runtime::{Location, MIB, Runtime};
    /// # let rt = Runtime::builder().thread_device(8 * MIB).build()?;
    /// let (copying, computing) = (rt.stream(0)?, rt.stream(0)?);
    /// let x = rt.alloc_with(8 * MIB, |_| 1u8)?;
    /// computing.scope(|s| {
    ///     // Each half comes in while the one before is used.
    ///     for half in x.chunks(4 * MIB) {
    ///         s.wait_for(&copying.prefetch(half, Location::Device(0))?);
    ///         s.launch((1, half), |_, ((), half)| assert_eq!(half[0], 1));
    ///     }
    ///     Ok::<(), uvm_runtime::Error>(())
    /// })??;
    /// # Ok::<(), uvm_runtime::Error>(())
    /// ```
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
        worker::refuse_inside("synchronize")?;
        uvm::Engine::check_process()?;
        self.queue.latest().inspect(Event::attend);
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
        if let Some(thread) = self.thread.take().filter(|_| !worker::is_running_here()) {
            // The thread catches the panics of whatever it runs.
            _ = thread.join();
        }
        // Logged here: a subscriber may need a lock that this thread holds.
        if let Some(error) = self.queue.unreported() {
            tracing::warn!(target: "uvm", %error, "a stream was dropped without being synchronised");
        }
    }
}
