//! The CUDA driver, loaded at run time: checked calls, and owners for its streams and events.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::time::Duration;
use std::{mem, ptr, thread};

use crossbeam::queue::ArrayQueue;
use parking_lot::{Mutex, RwLock, RwLockWriteGuard};

use super::sys::{self as cu, CUdevice_attribute, CUresult};
use crate::{ErrorKind, Result, fail};

const SPARE_EVENTS: usize = 256;

thread_local! {
    /// The context of the thread's innermost [`Entered`].
    static ENTERED: Cell<cu::CUcontext> = const { Cell::new(ptr::null_mut()) };
}

/// Turns the status of a call that was `doing` something into a result.
pub fn check(status: CUresult, doing: &str) -> Result<()> {
    let kind = match status {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfDeviceMemory,
        _ => ErrorKind::DeviceError,
    };
    let mut text = ptr::null();
    // SAFETY: the driver stores a static C string, or null for a status that it does not know.
    let text = unsafe {
        cu::cuGetErrorString(status, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    Err(kind.error(format_args!("{doing}: {} ({status:?})", text.to_string_lossy())))
}

/// The version of CUDA that the driver implements: 12040 is 12.4.
pub fn driver_version() -> usize {
    let mut version = 0;
    // SAFETY: the call only writes `version`.
    unsafe { cu::cuDriverGetVersion(&mut version) };
    version as usize
}

/// A GPU's primary context, the one that CUDA's runtime and libraries use too. It is kept for the
/// life of the process, like the addresses that are reserved in it.
#[derive(Debug)]
pub struct Context {
    raw: cu::CUcontext,
    device: cu::CUdevice,
    ordinal: usize,
    /// Shared by uvm's running kernels.
    kernels: RwLock<()>,
    /// The events of dropped markers. Making and destroying one costs as much as a launch.
    spare_events: ArrayQueue<usize>,
}

/// While this lasts, none of uvm's kernels runs on a GPU.
///
/// Some calls wait for running kernels with the driver locked, so that meanwhile no fault can be
/// served and no kernel cancelled. They are made in a pause, which does its waiting outside.
#[derive(Debug)]
#[must_use]
pub struct Pause<'a> {
    _exclusive: Option<RwLockWriteGuard<'a, ()>>,
}

/// Keeps a [`Pause`] from beginning. Unlike a lock's guard, it can be dropped on another thread.
#[derive(Debug)]
#[must_use]
pub struct Running(&'static Context);

impl Drop for Running {
    fn drop(&mut self) {
        // SAFETY: this stands for a read guard that was forgotten.
        unsafe { self.0.kernels.force_unlock_read() };
    }
}

/// While this lives, a context is current on its thread.
struct Entered {
    outer: cu::CUcontext,
    mode: cu::CUstreamCaptureMode,
}

impl Entered {
    /// It is none if `context` has been entered already.
    fn new(context: &Context) -> Result<Option<Self>, CUresult> {
        // The driver does not survive a fork either.
        if crate::forked() {
            return Err(CUresult::CUDA_ERROR_NOT_INITIALIZED);
        }
        if ENTERED.get() == context.raw {
            return Ok(None);
        }
        // SAFETY: the context is never released.
        let pushed = unsafe { cu::cuCtxPushCurrent_v2(context.raw) };
        if pushed != CUresult::CUDA_SUCCESS {
            return Err(pushed);
        }
        // While any thread captures a graph, the default mode forbids even asking about an event.
        let mut mode = cu::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the call only swaps `mode` with the thread's.
        unsafe { cu::cuThreadExchangeStreamCaptureMode(&mut mode) };
        Ok(Some(Self { outer: ENTERED.replace(context.raw), mode }))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        ENTERED.set(self.outer);
        // SAFETY: these undo the swap and the push that made it, on the same thread.
        unsafe {
            cu::cuThreadExchangeStreamCaptureMode(&mut self.mode);
            cu::cuCtxPopCurrent_v2(&mut ptr::null_mut());
        }
    }
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// The context of the GPU that CUDA numbers `ordinal`.
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &Context>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        if let Some(context) = open.get(&ordinal) {
            return Ok(context);
        }
        let context = Self::open(ordinal).map_err(|error| {
            ErrorKind::DeviceNotFound.error(format_args!("cannot use GPU {ordinal}: {error}"))
        })?;
        Ok(open.entry(ordinal).or_insert(Box::leak(Box::new(context))))
    }

    fn open(ordinal: usize) -> Result<Self> {
        if cu::load().is_err() {
            fail!(
                DeviceNotFound,
                "NVIDIA's driver (libcuda.so.1) is not installed: install it, or use a thread device"
            );
        }
        let (mut count, mut device, mut raw) = (0, 0, ptr::null_mut());
        // SAFETY: each call only writes the variable that it is given.
        unsafe {
            check(cu::cuInit(0), "starting the driver")?;
            if driver_version() < 12_000 {
                fail!(Unavailable, "the driver is too old: uvm needs 525 (CUDA 12.0) or later");
            }
            check(cu::cuDeviceGetCount(&mut count), "counting the GPUs")?;
            if ordinal >= count as usize {
                fail!(DeviceNotFound, "this process can see {count}; check CUDA_VISIBLE_DEVICES");
            }
            check(cu::cuDeviceGet(&mut device, ordinal as i32), "finding it")?;
            check(cu::cuDevicePrimaryCtxRetain(&mut raw, device), "opening its context")?;
        }
        Ok(Self {
            raw,
            device,
            ordinal,
            kernels: RwLock::default(),
            spare_events: ArrayQueue::new(SPARE_EVENTS),
        })
    }

    /// The driver's handle.
    pub fn raw(&self) -> cu::CUcontext {
        self.raw
    }

    /// The GPU's number, as CUDA counts them.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// Makes `call` with this context current, and leaves the thread's own as it was.
    pub fn call(&self, doing: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        check(self.status(call), doing)
    }

    /// The same, for calls whose status needs a closer look.
    pub fn status(&self, call: impl FnOnce() -> CUresult) -> CUresult {
        Entered::new(self).map_or_else(|status| status, |_entered| call())
    }

    /// Makes this context current just once for all the calls that `work` makes through it.
    pub fn within<R>(&self, work: impl FnOnce() -> R) -> R {
        // If that fails, each of the calls says so.
        let _entered = Entered::new(self);
        work()
    }

    /// Waits for everything queued on the GPU, which is `doing` something.
    pub fn synchronize(&self, doing: &str) -> Result<()> {
        // SAFETY: the call takes no arguments.
        self.call(doing, || unsafe { cu::cuCtxSynchronize() })
    }

    /// Waits until a kernel may be launched: outside any [`Pause`].
    pub fn run(&'static self) -> Running {
        mem::forget(self.kernels.read());
        Running(self)
    }

    /// The same, unless that needs waiting.
    pub fn try_run(&'static self) -> Option<Running> {
        self.kernels.try_read().map(mem::forget).map(|()| Running(self))
    }

    /// Waits for the running kernels, and holds back new ones.
    pub fn pause(&self) -> Pause<'_> {
        // A forked child would wait for ever, and every call fails there anyway.
        Pause { _exclusive: (!crate::forked()).then(|| self.kernels.write()) }
    }

    /// The same, unless the running kernels outlast `patience`.
    pub(super) fn pause_within(&self, patience: Duration) -> Option<Pause<'_>> {
        match crate::forked() {
            true => Some(self.pause()),
            false => {
                self.kernels.try_write_for(patience).map(|guard| Pause { _exclusive: Some(guard) })
            }
        }
    }

    /// Waits until no kernel happens to be running. Kernels that always overlap leave no such
    /// moment, so now and then it holds new ones back, but only briefly: one may never end.
    pub(super) fn lull(&self) -> Pause<'_> {
        const POLL: Duration = Duration::from_millis(1);
        const POLLS_PER_HOLD: usize = 500;
        const HOLD: Duration = Duration::from_millis(50);
        let attempt = |poll: usize| {
            thread::sleep(POLL);
            match poll % POLLS_PER_HOLD {
                0 => self.kernels.try_write_for(HOLD),
                _ => self.kernels.try_write(),
            }
        };
        Pause { _exclusive: (1..).find_map(attempt) }
    }

    /// One of the GPU's attributes, or 0 if the driver does not know it.
    pub fn attribute(&self, attribute: CUdevice_attribute) -> usize {
        let mut value = 0;
        // SAFETY: the call only writes `value`.
        unsafe { cu::cuDeviceGetAttribute(&mut value, attribute, self.device) };
        usize::try_from(value).unwrap_or(0)
    }

    /// The GPU's compute capability: 90 is 9.0.
    pub fn architecture(&self) -> usize {
        10 * self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
            + self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    }

    pub(super) fn name(&self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the call writes at most the length that it is given.
        let status = unsafe { cu::cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device) };
        check(status, "naming the GPU")?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// The card's free and total memory.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call only writes the two variables.
        self.call("measuring the GPU's memory", || unsafe {
            cu::cuMemGetInfo_v2(&mut free, &mut total)
        })?;
        Ok((free, total))
    }
}

/// A CUDA stream that does not synchronise with the default one.
#[derive(Debug)]
pub struct Stream {
    context: &'static Context,
    raw: cu::CUstream,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// A new stream in `context`.
    pub fn new(context: &'static Context) -> Result<Self> {
        let (mut raw, flags) = (ptr::null_mut(), cu::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the call only writes `raw`.
        let create = || unsafe { cu::cuStreamCreate(&mut raw, flags) };
        context.call("creating a CUDA stream", create)?;
        Ok(Self { context, raw })
    }

    /// The driver's handle.
    pub fn raw(&self) -> cu::CUstream {
        self.raw
    }

    /// Waits for everything queued on it.
    pub fn synchronize(&self, doing: &str) -> Result<()> {
        // SAFETY: the stream is alive.
        self.context.call(doing, || unsafe { cu::cuStreamSynchronize(self.raw) })
    }

    /// A marker behind everything queued on it.
    pub fn mark(&self) -> Result<Marker> {
        // SAFETY: the stream is alive, and of this context.
        unsafe { Marker::record(self.context, self.raw) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and is not used again.
        _ = self.context.status(|| unsafe { cu::cuStreamDestroy_v2(self.raw) });
    }
}

/// A CUDA event that has been recorded in a stream.
#[derive(Debug)]
pub struct Marker {
    context: &'static Context,
    raw: cu::CUevent,
    is_timed: bool,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Marker {}

impl Marker {
    /// A marker behind everything queued on `stream`.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of `context`, or one of CUDA's default streams.
    pub unsafe fn record(context: &'static Context, stream: cu::CUstream) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe { Self::with(context, stream, false) }
    }

    /// The same, for a marker that notes the time at which it is reached.
    ///
    /// # Safety
    ///
    /// As [`record`](Self::record).
    pub unsafe fn timed(context: &'static Context, stream: cu::CUstream) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe { Self::with(context, stream, true) }
    }

    unsafe fn with(
        context: &'static Context,
        stream: cu::CUstream,
        is_timed: bool,
    ) -> Result<Self> {
        use cu::CUevent_flags::{CU_EVENT_DEFAULT, CU_EVENT_DISABLE_TIMING};
        let spare = (!is_timed).then(|| context.spare_events.pop()).flatten();
        let mut raw = ptr::with_exposed_provenance_mut(spare.unwrap_or(0));
        if spare.is_none() {
            let flags = if is_timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING } as u32;
            // SAFETY: the call only writes `raw`.
            let create = || unsafe { cu::cuEventCreate(&mut raw, flags) };
            context.call("creating a CUDA event", create)?;
        }
        let marker = Self { context, raw, is_timed };
        // SAFETY: the event is alive, and the caller vouches for the stream.
        context.call("recording a CUDA event", || unsafe { cu::cuEventRecord(raw, stream) })?;
        Ok(marker)
    }

    /// The driver's handle.
    pub fn raw(&self) -> cu::CUevent {
        self.raw
    }

    /// Whether the work ahead of it is known to have ended well.
    pub fn is_reached(&self) -> bool {
        self.query() == CUresult::CUDA_SUCCESS
    }

    fn query(&self) -> CUresult {
        // SAFETY: the event is alive.
        self.context.status(|| unsafe { cu::cuEventQuery(self.raw) })
    }

    /// How the work ahead of it, which was `doing` something, ended, if it has.
    pub fn poll(&self, doing: &str) -> Option<Result<()>> {
        match self.query() {
            CUresult::CUDA_SUCCESS => Some(Ok(())),
            CUresult::CUDA_ERROR_NOT_READY => None,
            // A query that fails does not show that the work has ended. A wait does.
            status => Some(self.wait(doing).and(check(status, doing))),
        }
    }

    /// The time from `earlier` to this marker. Both are [timed](Self::timed), and have been reached.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: the events are alive, and the call only writes `milliseconds`.
        self.context.call("timing the GPU", || unsafe {
            cu::cuEventElapsedTime(&mut milliseconds, earlier.raw, self.raw)
        })?;
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }

    /// Makes the work that is queued on `stream` from now on wait for it.
    ///
    /// # Safety
    ///
    /// As [`record`](Self::record).
    pub unsafe fn precede(&self, stream: cu::CUstream) -> Result<()> {
        // SAFETY: the event is alive, and the caller vouches for the stream.
        let wait = || unsafe { cu::cuStreamWaitEvent(stream, self.raw, 0) };
        self.context.call("ordering CUDA streams", wait)
    }

    /// Waits for the work ahead of it, which was `doing` something.
    pub fn wait(&self, doing: &str) -> Result<()> {
        // SAFETY: the event is alive.
        self.context.call(doing, || unsafe { cu::cuEventSynchronize(self.raw) })
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        if self.is_timed || self.context.spare_events.push(self.raw.expose_provenance()).is_err() {
            // SAFETY: the event is ours, and is not used again.
            _ = self.context.status(|| unsafe { cu::cuEventDestroy_v2(self.raw) });
        }
    }
}
