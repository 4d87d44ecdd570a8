//! Streams. Each is a queue with a thread of its own, so work really runs beside the caller.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, LazyLock};
use std::thread;

use parking_lot::{Condvar, Mutex};

use crate::bus::{Bus, Footprint};
use crate::{Result, driver};

/// The default stream, which takes turns with every blocking stream.
pub(crate) static LEGACY: LazyLock<Arc<Stream>> = LazyLock::new(|| Stream::new(Kind::Legacy));
/// The end of each stream that may have work left, including destroyed ones.
static TAILS: Mutex<Vec<(Kind, Point)>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Legacy,
    Blocking,
    NonBlocking,
    /// Takes turns with every other stream.
    Barrier,
}

#[derive(Default)]
struct Progress {
    finished: Mutex<u64>,
    advanced: Condvar,
}

/// The place in a stream behind its first `count` items.
#[derive(Clone, Default)]
pub(crate) struct Point {
    progress: Arc<Progress>,
    count: u64,
}

impl Point {
    pub(crate) fn is_reached(&self) -> bool {
        *self.progress.finished.lock() >= self.count
    }

    /// Waits until the point is reached. Fails if the context has died.
    pub(crate) fn wait(&self) -> Result {
        let Progress { finished, advanced } = &*self.progress;
        advanced.wait_while(&mut finished.lock(), |finished| *finished < self.count);
        driver::alive()
    }
}

type Item = Box<dyn FnOnce() -> Result + Send>;

pub(crate) struct Stream {
    pub(crate) id: u64,
    kind: Kind,
    /// The stream's end, and the way to its thread once that has been started.
    queue: Mutex<(Point, Option<Sender<Item>>)>,
}

impl Stream {
    pub(crate) fn new(kind: Kind) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Arc::new(Self { id: NEXT.fetch_add(1, Relaxed), kind, queue: Mutex::default() })
    }

    /// Queues a kernel or a copy.
    pub(crate) fn run(
        &self,
        footprint: Footprint,
        work: impl FnOnce(&mut Bus) -> Result + Send + 'static,
    ) -> Point {
        self.push(Some(Box::new(|| work(&mut Bus::new(footprint)))))
    }

    /// Queues a function that runs on the host.
    pub(crate) fn call(&self, function: impl FnOnce() + Send + 'static) {
        self.push(Some(Box::new(|| {
            function();
            Ok(())
        })));
    }

    /// Makes later work wait for `point`.
    pub(crate) fn wait_for(&self, point: Point) {
        self.push(Some(Box::new(move || point.wait())));
    }

    /// The point behind everything that new work on this stream would wait for.
    pub(crate) fn end(&self) -> Point {
        self.push(None)
    }

    fn push(&self, item: Option<Item>) -> Point {
        let mut tails = TAILS.lock();
        tails.retain(|(_, tail)| !tail.is_reached());
        let precedes = |other| {
            matches!(
                (other, self.kind),
                (Kind::Legacy, Kind::Blocking)
                    | (Kind::Blocking, Kind::Legacy)
                    | (Kind::Barrier, _)
                    | (_, Kind::Barrier)
            )
        };
        let ahead = tails.iter().filter(|tail| precedes(tail.0)).map(|tail| tail.1.clone());
        let waits = ahead.map(|point| Box::new(move || point.wait()) as Item);
        let (end, sender) = &mut *self.queue.lock();
        for item in waits.chain(item) {
            let sender = sender.get_or_insert_with(|| start_thread(end.progress.clone()));
            sender.send(item).expect("the thread outlives its stream");
            end.count += 1;
        }
        tails.retain(|(_, tail)| !Arc::ptr_eq(&tail.progress, &end.progress));
        tails.push((self.kind, end.clone()));
        end.clone()
    }
}

fn start_thread(progress: Arc<Progress>) -> Sender<Item> {
    let (sender, items) = mpsc::channel::<Item>();
    let serve = move || {
        for item in items {
            // An item fails only by killing the context, which every later call reports. A panic
            // is a bug in the simulator, and would leave the stream's waiters hanging.
            let run = std::panic::AssertUnwindSafe(|| driver::alive().and_then(|()| item()));
            _ = std::panic::catch_unwind(run).unwrap_or_else(|_| std::process::abort());
            *progress.finished.lock() += 1;
            progress.advanced.notify_all();
        }
    };
    thread::Builder::new().name("sim-cuda".into()).spawn(serve).expect("a thread can be started");
    sender
}

/// Waits for the work that has been queued so far, on every stream.
pub(crate) fn synchronize_all() -> Result {
    let tails = TAILS.lock().clone();
    tails.iter().try_for_each(|(_, tail)| tail.wait())
}

/// Makes all later work wait for the work that has been queued so far, on every stream.
pub(crate) fn barrier() {
    Stream::new(Kind::Barrier).end();
}
