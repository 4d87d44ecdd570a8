//! Allocating and freeing, at once or in stream order.

use std::ptr;

use parking_lot::Mutex;
use uvm_runtime::internal::cuda::{Marker, sys as cu};
use uvm_runtime::internal::exec::LARGEST_BLOCK;
use uvm_runtime::{Advice, CHUNK_SIZE, Location};

use super::{Call, Outcome, Properties, Status, region, store};
use crate::cache::StreamId;
use crate::gate;
use crate::server::Server;

/// `CU_MEM_ATTACH_GLOBAL` and `CU_MEM_ATTACH_HOST`.
const ATTACH_GLOBAL: u32 = 1;
pub(super) const ATTACH_HOST: u32 = 2;

/// The pools that the program has made and that are served, each with its GPU.
static POOLS: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());

pub(super) unsafe fn plain(call: Call<'_>, start: *mut usize, bytes: usize) -> Outcome {
    let Some(server) = Server::current().filter(|_| bytes > 0 && !start.is_null()) else {
        return call.forward();
    };
    // SAFETY: the program passes a place for the address.
    unsafe { store(start, server.allocate_plain(bytes).map_err(|error| call.fail(error))?) }
}

pub(super) unsafe fn pitched(
    call: Call<'_>,
    start: *mut usize,
    pitch: *mut usize,
    [width, height]: [usize; 2],
    element: u32,
) -> Outcome {
    let is_valid = [4, 8, 16].contains(&element) && width > 0 && height > 0 && !start.is_null();
    if !is_valid || Server::current().is_none() {
        return call.forward();
    }
    let row = width.checked_next_multiple_of(512).ok_or(Status::OUT_OF_MEMORY)?;
    // SAFETY: the program passes places for both.
    unsafe { store(pitch, row).and_then(|()| plain(call, start, row.saturating_mul(height))) }
}

/// This call is never passed on.
pub(super) unsafe fn managed(
    call: Call<'_>,
    start: *mut usize,
    bytes: usize,
    flags: u32,
) -> Outcome {
    if uvm_runtime::internal::check_process().is_err() {
        return Err(Status::NOT_INITIALIZED);
    }
    if gate::current_context().is_null() {
        return Err(cu::CUresult::CUDA_ERROR_INVALID_CONTEXT.into());
    }
    let Some(server) = Server::current().filter(|server| server.is_current()) else {
        return Err(call.refuse("managed memory is served in the first GPU's primary context only"));
    };
    if bytes == 0 || start.is_null() || ![ATTACH_GLOBAL, ATTACH_HOST].contains(&flags) {
        return Err(Status::INVALID_VALUE);
    }
    let address = server.allocate_managed(bytes).map_err(|error| call.fail(error))?;
    // Advice covers whole chunks, and a small block's neighbours may be the GPU's.
    if flags == ATTACH_HOST && bytes > LARGEST_BLOCK {
        _ = server
            .runtime()
            .advise(region(address, bytes), Advice::PreferredLocation(Location::Host));
    }
    // SAFETY: the program passes a place for the address.
    unsafe { store(start, address) }
}

pub(super) fn free(call: Call<'_>, address: usize) -> Outcome {
    let Some(server) = Server::get().filter(|server| server.owns(address)) else {
        return call.forward();
    };
    server.set_live(address, false).ok_or(Status::INVALID_VALUE)?;
    server.release_when_idle([address]);
    Ok(())
}

/// The server, if it serves allocations on `stream`. Those of a graph belong to the graph.
unsafe fn ordered_server(stream: cu::CUstream) -> Option<&'static Server> {
    // SAFETY: the program passes a live stream.
    Server::current().filter(|server| server.is_current() && !unsafe { gate::is_captured(stream) })
}

pub(super) unsafe fn in_order(
    call: Call<'_>,
    start: *mut usize,
    bytes: usize,
    pool: Option<usize>,
    stream: usize,
) -> Outcome {
    let stream = call.stream(stream);
    // SAFETY: the program passes a live stream.
    let server = unsafe { ordered_server(stream) }.filter(|_| bytes > 0 && !start.is_null());
    let Some(server) = server.filter(|server| pool.is_none_or(|pool| is_served(server, pool)))
    else {
        return call.forward();
    };
    // Sizes are rounded, so that a block serves many requests.
    let unit = if bytes > LARGEST_BLOCK { CHUNK_SIZE } else { 512 };
    let bytes = bytes.checked_next_multiple_of(unit).unwrap_or(usize::MAX);
    // SAFETY: as above.
    let stream = unsafe { StreamId::of(stream) }?;
    let cached = server.cache.lock().take(bytes, stream);
    let address = match cached {
        Some(address) => {
            server.set_live(address, true);
            address
        }
        None => server.allocate_plain(bytes).map_err(|error| call.fail(error))?,
    };
    // SAFETY: the program passes a place for the address.
    unsafe { store(start, address) }
}

pub(super) unsafe fn free_in_order(call: Call<'_>, address: usize, stream: usize) -> Outcome {
    let stream = call.stream(stream);
    let Some((server, (_, allocation))) =
        Server::get().and_then(|it| Some((it, it.allocation(address)?)))
    else {
        return free(call, address);
    };
    // SAFETY: the program passes a live stream.
    if unsafe { gate::is_captured(stream) } {
        return Err(Status::INVALID_VALUE);
    } else if allocation.is_managed || !server.is_current() {
        return free(call, address);
    }
    // SAFETY: as above.
    let (id, marker) = unsafe { (StreamId::of(stream)?, Marker::record(server.context, stream)) };
    let marker = marker.map_err(|error| call.fail(error))?;
    server.set_live(address, false).ok_or(Status::INVALID_VALUE)?;
    server.cache.lock().add(address, allocation.bytes, id, marker);
    Ok(())
}

fn is_served(server: &Server, pool: usize) -> bool {
    let (ordinal, mut default) = (server.context.ordinal(), ptr::null_mut());
    // SAFETY: the call only writes `default`.
    unsafe { cu::cuDeviceGetDefaultMemPool(&mut default, ordinal as i32) };
    pool == default.addr() || POOLS.lock().contains(&(pool, ordinal))
}

pub(super) unsafe fn create_pool(
    call: Call<'_>,
    pool: *mut usize,
    wanted: *const Properties,
) -> Outcome {
    // SAFETY: the program passes a pool's properties.
    let Some(&Properties { kind, handle_types, place }) = (unsafe { wanted.as_ref() }) else {
        return call.forward();
    };
    pool_of_kind(call, kind)?;
    // A pool that other processes may share stays with the driver.
    if let Some(gpu) = place.gpu().filter(|_| handle_types == 0) {
        // SAFETY: the driver has stored the new pool there.
        let pool = unsafe { pool.read() };
        POOLS.lock().push((pool, gpu));
    }
    Ok(())
}

/// Passes on a call that gives a pool, unless that would be one of managed memory.
pub(super) fn pool_of_kind(call: Call<'_>, kind: u32) -> Outcome {
    match kind {
        Properties::MANAGED => Err(call.refuse("use cuMemAllocManaged instead of a managed pool")),
        _ => call.forward(),
    }
}

pub(super) fn destroy_pool(call: Call<'_>, pool: usize) -> Outcome {
    POOLS.lock().retain(|&(known, _)| known != pool);
    trim_pool(call)
}

pub(super) fn trim_pool(call: Call<'_>) -> Outcome {
    Server::get().into_iter().for_each(Server::trim);
    call.forward()
}

/// Programs that size themselves to the card see the capacity, and so stay on the GPU. They also
/// see a little free while the host has room, so that those which ask before each allocation go on.
pub(super) unsafe fn sizes(call: Call<'_>, free: *mut usize, total: *mut usize) -> Outcome {
    call.forward()?;
    if let Some(server) = Server::current() {
        let room = server.balance().0.max(server.host_room().min(server.capacity / 8));
        // SAFETY: the driver has accepted both places, and allows either to be null.
        unsafe { _ = (store(free, room), store(total, server.capacity)) };
    }
    Ok(())
}

/// A real reset would destroy the runtime's streams and pins, so this frees the program's memory.
pub(super) fn reset(call: Call<'_>, device: i32) -> Outcome {
    match Server::get().filter(|server| server.context.ordinal() == device as usize) {
        Some(server) => {
            server.reset();
            gate::drain(server.context)
        }
        None => call.forward(),
    }
}
