//! Recording what an engine does, for a file and for `tracing` subscribers.
//!
//! Whoever has something to record builds an [`Event`] and puts it on each sink's queue, which
//! never blocks (invariant 4). While nothing listens, every call here is one branch.
//!
//! A fault, a batch, a kernel, a hold and a loan are *requests*. Each does its work on one thread,
//! so the migrations that a thread lands belong to the request that it has open.

mod code;
mod file;
pub mod record;
mod sink;
mod subscriber;

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};
use std::{fmt, panic};

pub use code::stamp;
pub use file::{KEEP, REPLACE, is_sibling, is_stream};
pub use record::Caller;
use record::{Event, Record};
use sink::Sink;

use crate::pages::Fault;
use crate::{Config, DeviceInfo, Result, ThreadId, forked};

/// How many runtimes are being traced.
static TRACED: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static CALLER: RefCell<Option<Caller>> = const { RefCell::new(None) };
    static REQUEST: Cell<u64> = const { Cell::new(0) };
}

/// Whether any runtime of this process is being traced. While none is, only a loan needs its
/// [`Caller`].
#[inline]
pub fn is_enabled() -> bool {
    TRACED.load(Ordering::Relaxed) > 0
}

/// Calls `body`, and has traces name `caller` as the place of the allocations, batches, holds,
/// loans and launches that it makes on this thread.
///
/// Rust callers are known without this. It is for bindings to other languages.
pub fn with_caller<R>(caller: Caller, body: impl FnOnce() -> R) -> R {
    struct Restore(Option<Caller>);
    impl Drop for Restore {
        fn drop(&mut self) {
            _ = CALLER.try_with(|caller| caller.replace(self.0.take()));
        }
    }
    // A C program may call from its exit handlers, when thread-locals are gone.
    let swap = || Restore(CALLER.try_with(|known| known.replace(Some(caller))).unwrap_or(None));
    let _restore = swap();
    body()
}

/// The caller that [`with_caller`] has named, or else `site`.
pub(crate) fn caller_or(site: &panic::Location<'_>) -> Caller {
    let named = CALLER.try_with(|caller| caller.borrow().clone()).unwrap_or(None);
    named.unwrap_or_else(|| Caller::Source { file: site.file().into(), line: site.line() })
}

/// Shows the file and line. For an address those are looked up in the debug information, and without
/// any the address is shown, with its function's name if that is known.
impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = match self {
            Self::Source { file, line } => return write!(f, "{file}:{line}"),
            Self::Address(address) => *address,
        };
        let mut found = None;
        backtrace::resolve(std::ptr::without_provenance_mut(address), |symbol| {
            let line = symbol.filename().zip(symbol.lineno());
            let line = line.map(|(file, line)| format!("{}:{line}", file.display()));
            found = found
                .take()
                .or(line)
                .or(symbol.name().map(|name| format!("{address:#x} in {name}")));
        });
        f.write_str(&found.unwrap_or_else(|| format!("{address:#x}")))
    }
}

/// The number of the request that this thread has open, or 0.
pub(crate) fn current_request() -> u64 {
    REQUEST.get()
}

/// A number that no request has had. Later ones are higher.
pub(crate) fn new_request() -> u64 {
    static REQUESTS: AtomicU64 = AtomicU64::new(1);
    REQUESTS.fetch_add(1, Ordering::Relaxed)
}

/// Has what this thread records belong to `request`, until the one that it has open ends.
pub(crate) fn resume_request(request: u64) {
    REQUEST.set(request);
}

pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}

impl Record {
    fn now(runtime: u32, event: Event) -> Self {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        Self { event, time: nanos(EPOCH.elapsed()), runtime }
    }
}

/// Records the events of one engine, or does nothing.
#[derive(Clone, Default)]
pub struct Tracer(Option<Arc<Recorder>>);

struct Recorder {
    runtime: u32,
    sinks: Vec<Sink>,
    code: code::Map,
}

impl Tracer {
    /// Records to the file that `config` names, and to this thread's subscriber if it is interested.
    pub(crate) fn new(config: &Config, devices: &[DeviceInfo]) -> Result<Self> {
        static RUNTIMES: AtomicU32 = AtomicU32::new(1);
        let sinks = [config.trace.as_deref().map(file::open).transpose()?, subscriber::open()?];
        let sinks: Vec<Sink> = sinks.into_iter().flatten().collect();
        let tracer = Self((!sinks.is_empty()).then(|| {
            TRACED.fetch_add(1, Ordering::Relaxed);
            let runtime = RUNTIMES.fetch_add(1, Ordering::Relaxed);
            Arc::new(Recorder { runtime, sinks, code: code::Map::default() })
        }));
        let describe = |device: &DeviceInfo| record::Device {
            kind: format!("{:?}", device.kind).to_lowercase(),
            name: device.name.clone(),
            capacity: device.capacity as u64,
        };
        tracer.record(|| Event::Runtime {
            devices: devices.iter().map(describe).collect(),
            eviction: config.custom_eviction.is_none().then(|| config.eviction.to_string()),
        });
        Ok(tracer)
    }

    /// Whether anything listens.
    #[inline]
    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// Records what `event` returns.
    #[inline]
    pub fn record(&self, event: impl FnOnce() -> Event) {
        if let Some(recorder) = &self.0 {
            recorder.record(event());
        }
    }

    /// Records that the runtime is gone, and waits a while for that to be written.
    pub fn end(&self) {
        if let Some(Recorder { runtime, sinks, .. }) = self.0.as_deref().filter(|_| !forked()) {
            let end = Record::now(*runtime, Event::End);
            sinks.iter().for_each(|sink| sink.settle(end.clone()));
        }
    }

    /// The place in the program that the current call came from.
    #[inline]
    #[track_caller]
    pub fn caller(&self) -> Option<Caller> {
        self.caller_or(panic::Location::caller())
    }

    /// The caller that [`with_caller`] has named, or else `site`.
    #[inline]
    pub fn caller_or(&self, site: &panic::Location<'_>) -> Option<Caller> {
        self.0.as_ref().map(|recorder| recorder.caller_or(site))
    }

    /// Opens a request of `caller` on this thread. `event` describes it, given its number, the
    /// thread's and the caller.
    #[inline]
    pub fn begin(
        &self,
        caller: Option<Caller>,
        event: impl FnOnce(u64, u32, Caller) -> Event,
    ) -> Option<Request> {
        let (recorder, caller) = self.0.as_ref().zip(caller)?;
        let open = Open::new();
        recorder.record(event(open.request, ThreadId::current().number(), caller));
        Some(Request { recorder: Arc::clone(recorder), open, began: Instant::now(), reason: None })
    }

    /// Opens a request for `fault`, and notes where its thread is. That thread must still wait.
    #[inline]
    pub(crate) fn begin_fault(&self, fault: &Fault) -> Option<Faulting> {
        let recorder = self.0.as_ref()?;
        let origin = recorder.code.origin(fault, |module| recorder.record(module));
        Some(Faulting { _open: Open::new(), origin: origin.unwrap_or_default() })
    }
}

impl fmt::Debug for Tracer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tracer").field(&self.is_on()).finish()
    }
}

impl Recorder {
    fn record(&self, event: Event) {
        let record = Record::now(self.runtime, event);
        if let Some((last, others)) = self.sinks.split_last().filter(|_| !forked()) {
            others.iter().for_each(|sink| sink.offer(record.clone()));
            last.offer(record);
        }
    }

    fn caller_or(&self, site: &panic::Location<'_>) -> Caller {
        let caller = caller_or(site);
        if let Caller::Address(address) = caller {
            self.code.cover(address as u64, |module| self.record(module));
        }
        caller
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        TRACED.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Makes a new request this thread's, until dropped.
struct Open {
    request: u64,
    outer: u64,
}

impl Open {
    fn new() -> Self {
        let request = new_request();
        Self { request, outer: REQUEST.replace(request) }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        REQUEST.set(self.outer);
    }
}

/// A fault that is being served.
pub(crate) struct Faulting {
    _open: Open,
    pub(crate) origin: code::Origin,
}

/// A request that is under way. It ends when this is dropped, on the thread that began it.
pub struct Request {
    recorder: Arc<Recorder>,
    open: Open,
    began: Instant,
    reason: Option<&'static str>,
}

impl Request {
    /// Ends a kernel, for `reason`.
    pub fn end(mut self, reason: &'static str) {
        self.reason = Some(reason);
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let (request, duration) = (self.open.request, nanos(self.began.elapsed()));
        self.recorder.record(Event::Done {
            request,
            duration,
            reason: self.reason.map(Into::into),
        });
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.open.request).finish()
    }
}
