//! Calls that queue work on the GPU: launches above all.

use std::ptr;
use std::time::Instant;

use uvm_runtime::Device;
use uvm_runtime::internal::cuda::{Marker, sys as cu};
use uvm_runtime::internal::exec;
use uvm_runtime::internal::exec::plain::Observed;

use super::kernel::Kernel;
use super::{Call, Outcome, say_once};
use crate::gate;
use crate::server::Server;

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
