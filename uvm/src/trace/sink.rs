//! A queue of records, and the thread that takes them to something that may block.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{iter, thread};

use crossbeam::channel::{self, Sender};

use super::record::{Event, Record};
use crate::{Result, spawn};

/// The records that may wait. Any more are dropped, and counted.
const BACKLOG: usize = 1 << 17;
/// How long the thread lets records gather. Each time that it runs, it may take a copy lane's core.
const LINGER: Duration = Duration::from_millis(50);

/// Where records go in the end.
pub(super) trait Destination: Send + 'static {
    /// How long a runtime or a process that ends waits for it to catch up.
    const PATIENCE: Duration;

    fn write(&mut self, record: &Record);

    fn flush(&mut self) {}
}

/// A record, and perhaps something to drop once it has been flushed.
type Message = (Record, Option<Sender<()>>);

/// The sending end. The thread ends with the last clone.
#[derive(Clone)]
pub(super) struct Sink {
    queue: Sender<Message>,
    dropped: Arc<AtomicU64>,
    thread: thread::Thread,
    patience: Duration,
}

impl Sink {
    pub(super) fn start<D: Destination>(mut destination: D) -> Result<Self> {
        let (queue, waiting) = channel::unbounded::<Message>();
        let dropped = Arc::new(AtomicU64::new(0));
        let lost = Arc::clone(&dropped);
        let thread = spawn("uvm-trace", move || {
            while let Ok(first) = waiting.recv() {
                if first.1.is_none() {
                    thread::park_timeout(LINGER);
                }
                for (record, settled) in iter::once(first).chain(waiting.try_iter()) {
                    if let records @ 1.. = lost.swap(0, Ordering::Relaxed) {
                        destination.write(&Record::now(0, Event::Dropped { records }));
                    }
                    destination.write(&record);
                    if settled.is_some() {
                        destination.flush();
                    }
                }
                destination.flush();
            }
        })?;
        Ok(Self { queue, dropped, thread: thread.thread().clone(), patience: D::PATIENCE })
    }

    /// Queues `record` if there is room. It never waits.
    pub(super) fn offer(&self, record: Record) {
        if self.queue.len() >= BACKLOG || self.queue.send((record, None)).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Queues `record` even if there is no room, and waits a while for it to be flushed.
    pub(super) fn settle(&self, record: Record) {
        let (settled, wait) = channel::bounded(0);
        if self.queue.send((record, Some(settled))).is_ok() {
            self.thread.unpark();
            _ = wait.recv_timeout(self.patience);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes each record only when the test does.
    impl Destination for Sender<Event> {
        const PATIENCE: Duration = Duration::ZERO;

        fn write(&mut self, record: &Record) {
            self.send(record.event.clone()).unwrap();
        }
    }

    #[test]
    fn what_a_blocked_destination_misses_is_counted() {
        let (destination, events) = channel::bounded(0);
        let sink = Sink::start(destination).unwrap();
        let offered = BACKLOG as u64 + 1000;
        (0..offered).for_each(|bytes| sink.offer(Record::now(1, Event::Peak { bytes })));
        sink.settle(Record::now(1, Event::End));
        drop(sink);

        let (mut written, mut dropped, mut ended) = (0, 0, false);
        for event in events {
            match event {
                Event::Peak { .. } => written += 1,
                Event::Dropped { records } => dropped += records,
                _ => ended = true,
            }
        }
        assert!(ended && dropped >= 999);
        assert_eq!(written + dropped, offered);
    }
}
