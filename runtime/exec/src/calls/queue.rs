//! Calls that queue work on the GPU: launches above all.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::time::Instant;

use uvm_runtime::Device;
use uvm_runtime::internal::cuda::{Marker, sys as cu};
use uvm_runtime::internal::exec;
use uvm_runtime::internal::exec::plain::Observed;

use super::{Call, Outcome, say_once};
use crate::gate;
use crate::server::Server;

/// What a launch was given.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    /// A `CUfunction` or a `CUkernel`.
    pub(super) function: usize,
    /// The sizes of its grid and its blocks.
    pub(super) shape: [u32; 6],
    pub(super) params: *const *const u8,
    pub(super) extra: *const usize,
}

/// The beginning of `CUlaunchConfig`.
#[repr(C)]
pub(super) struct Configuration {
    shape: [u32; 6],
    shared_memory: u32,
    stream: usize,
}

/// Passes on a call that queues work, and needs nothing else.
pub(super) fn gated(call: Call<'_>) -> Outcome {
    gate::pass(|| {
        if Server::get().is_some_and(|server| !server.is_current()) {
            gate::note_context(gate::current_context(), true);
        }
        call.forward()
    })
}

/// Passes on a call whose work may use any memory, and finds managed memory wherever it is.
pub(super) unsafe fn lent(call: Call<'_>, stream: usize) -> Outcome {
    let Some(server) = Server::get() else { return gated(call) };
    let lend = |device: &Device| exec::lend_to_work(device, None);
    // SAFETY: the program passes a live stream.
    unsafe { server.lending(call.stream(stream), lend, || gated(call)) }
        .map_err(|error| call.fail(error))?
}

/// Passes on one of the driver's own copies, which can use managed memory only on the card.
pub(super) unsafe fn resident(call: Call<'_>, stream: usize) -> Outcome {
    let Some(server) = Server::get() else { return gated(call) };
    // SAFETY: the program passes a live stream.
    let queued = unsafe { server.lending(call.stream(stream), Device::lend_all, || gated(call)) };
    queued.map_err(|error| call.fail(error))?.inspect_err(|_| {
        if server.has_managed() && server.balance().1 > 0 {
            _ = call.refuse("it can use managed memory only while all of that fits on the GPU");
        }
    })
}

pub(super) unsafe fn launch(call: Call<'_>, kernel: Kernel, stream: usize) -> Outcome {
    let Some(server) = Server::get() else { return gated(call) };
    // SAFETY: the program passes a loaded kernel with its parameters, and a live stream.
    unsafe {
        let (stream, name) = (call.stream(stream), || kernel.name());
        let traced = exec::trace_launch(&server.managed.device, name);
        let is_observed = server.plain.is_overflowing() && !gate::is_captured(stream);
        let observed = is_observed
            .then(|| server.plain.observe(kernel.function, kernel.shape, &kernel.words()));
        observed.iter().for_each(|observed| rearrange(server, observed));

        let queue = || match &observed {
            Some(observed) => measured(server, observed, stream, || gated(call)),
            None => gated(call),
        };
        let lend = |device: &Device| exec::lend_to_work(device, None);
        let queued = server.lending(stream, lend, queue).map_err(|error| call.fail(error))?;
        traced.into_iter().for_each(|it| it.end(queued.map_or("error", |()| "queued")));
        queued
    }
}

pub(super) unsafe fn launch_configured(
    call: Call<'_>,
    configuration: *const Configuration,
    function: usize,
    params: *const *const u8,
    extra: *const usize,
) -> Outcome {
    // SAFETY: the program passes a configuration, and see `launch`.
    unsafe {
        let Some(&Configuration { shape, stream, .. }) = configuration.as_ref() else {
            return call.forward();
        };
        launch(call, Kernel { function, shape, params, extra }, stream)
    }
}

/// Brings what the launch and those after it will reuse, if that pays.
fn rearrange(server: &Server, launch: &Observed) {
    let Some(plan) = server.plain.plan(launch) else { return };
    let exchange = || {
        let began = Instant::now();
        // SAFETY: the gate is closed.
        unsafe { server.plain.exchange(plan) }
            .map(|bytes| server.tally.moved(bytes, began.elapsed()))
    };
    if let Some(Err(error)) = gate::while_closed(server.context, exchange) {
        say_once(
            "exchange",
            format_args!("some memory stays on the host, which is slower: {error}"),
        );
    }
}

/// Has `queue` start the launch, and counts or times what that reaches on the host.
unsafe fn measured(
    server: &Server,
    launch: &Observed,
    stream: cu::CUstream,
    queue: impl FnOnce() -> Outcome,
) -> Outcome {
    let Some(in_place) = server.plain.in_place(launch) else { return queue() };
    server.tally.in_place(in_place.bytes, in_place.cost);
    // SAFETY: the program passes a live stream, and it is not being captured.
    unsafe {
        let stopwatch = server.plain.time(launch, in_place, stream);
        queue()
            .map(|()| stopwatch.into_iter().for_each(|it| server.plain.timed(launch, it, stream)))
    }
}

pub(super) unsafe fn host_function(call: Call<'_>, stream: usize) -> Outcome {
    let stream = call.stream(stream);
    call.forward()?;
    // SAFETY: the driver has accepted the stream.
    unsafe {
        let server = Server::get()
            .filter(|it| it.has_managed() && it.is_current() && !gate::is_captured(stream));
        if let Some(server) = server {
            let marker =
                Marker::record(server.context, stream).map_err(|error| call.fail(error))?;
            server.managed.note_host_function(marker);
        }
    }
    Ok(())
}

pub(super) unsafe fn end_capture(call: Call<'_>, stream: usize) -> Outcome {
    // SAFETY: the program passes a live stream.
    let ended = unsafe { gate::end_capture(call.stream(stream), || call.forward()) };
    Server::get().into_iter().for_each(|server| server.release_when_idle([]));
    ended
}

pub(super) fn destroy_context(call: Call<'_>, context: usize) -> Outcome {
    gate::pass(|| {
        gate::note_context(ptr::with_exposed_provenance_mut(context), false);
        call.forward()
    })
}

impl Kernel {
    /// `CU_LAUNCH_PARAM_BUFFER_POINTER` and `CU_LAUNCH_PARAM_BUFFER_SIZE`.
    const BUFFER: usize = 1;
    const BUFFER_SIZE: usize = 2;

    fn handle<T>(self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.function)
    }

    unsafe fn name(self) -> String {
        let mut name = ptr::null();
        // SAFETY: each call refuses a handle of the other kind, and otherwise gives a C string.
        unsafe {
            let found = cu::cuFuncGetName(&mut name, self.handle()).result();
            match found.or_else(|_| cu::cuKernelGetName(&mut name, self.handle()).result()) {
                Ok(()) => CStr::from_ptr(name).to_string_lossy().into_owned(),
                Err(_) => format!("the kernel {:#x}", self.function),
            }
        }
    }

    /// The aligned words of its parameters, any of which may be a pointer.
    ///
    /// Their sizes are asked for each time, because the driver reuses the handles of unloaded kernels.
    unsafe fn words(self) -> Vec<usize> {
        let mut words = Vec::new();
        let mut add = |start: *const u8, bytes: usize| {
            // SAFETY: the parameter has that many bytes.
            let word = |index| unsafe { start.cast::<usize>().add(index).read_unaligned() };
            words.extend((0..if start.is_null() { 0 } else { bytes / 8 }).map(word));
        };
        // SAFETY: the program passes a pointer to each parameter, or else a list that ends in null.
        unsafe {
            if !self.params.is_null() {
                let is_function = self.size(0, true).is_some();
                let sizes = (0..).map_while(|index| self.size(index, is_function));
                sizes
                    .enumerate()
                    .for_each(|(index, bytes)| add(self.params.add(index).read(), bytes));
            } else if let Some((buffer, size)) =
                self.extra(Self::BUFFER).zip(self.extra(Self::BUFFER_SIZE))
            {
                add(buffer.cast(), size.cast::<usize>().read());
            }
        }
        words
    }

    /// The size of a parameter, if it has that many and is of that kind.
    unsafe fn size(self, index: usize, is_function: bool) -> Option<usize> {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: each call refuses a handle of the other kind, and only writes the two variables.
        let status = unsafe {
            match is_function {
                true => cu::cuFuncGetParamInfo(self.handle(), index, &mut offset, &mut size),
                false => cu::cuKernelGetParamInfo(self.handle(), index, &mut offset, &mut size),
            }
        };
        status.result().ok().map(|()| size)
    }

    unsafe fn extra(self, key: usize) -> Option<*const c_void> {
        // SAFETY: the list has a value after each key, and ends in a null key.
        let entry = |index: usize| unsafe { self.extra.add(index).read() };
        let keys = (0..).step_by(2).take_while(|&index| !self.extra.is_null() && entry(index) != 0);
        let value = keys.filter(|&index| entry(index) == key).last().map(|index| entry(index + 1));
        value.filter(|&value| value != 0).map(ptr::with_exposed_provenance)
    }
}
