//! The program's own `cuMemCreate` and `cuMemMap`. It reserves addresses from the driver as usual.

use std::num::NonZeroU64;
use std::ops::Range;

use uvm_runtime::CHUNK_SIZE;
use uvm_runtime::internal::cuda::sys as cu;
use uvm_runtime::internal::exec::plain::Store;

use super::{Call, Outcome, Place, Properties, Status, array, store};
use crate::server::Server;

/// The top bits of a handle that stands for a store. The driver's own handles are addresses.
const TAG: u64 = 0x7576 << 48;

/// `CUmemAllocationProp`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Wanted {
    properties: Properties,
    windows_only: usize,
    compression: u8,
    rdma: u8,
    usage: u16,
    reserved: [u8; 4],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct Rights {
    place: Place,
    flags: u32,
}

fn handle_of(Store(number): Store) -> u64 {
    TAG | number.get()
}

fn store_of(handle: u64) -> Option<(&'static Server, Store)> {
    let number = NonZeroU64::new(handle ^ TAG).filter(|number| number.get() >> 48 == 0)?;
    Some((Server::get()?, Store(number)))
}

pub(super) unsafe fn create(
    call: Call<'_>,
    handle: *mut u64,
    bytes: usize,
    wanted: *const Wanted,
) -> Outcome {
    // SAFETY: the program passes an allocation's properties.
    let wanted = unsafe { wanted.as_ref() }.filter(|wanted| {
        wanted.properties.kind == Properties::PINNED && wanted.compression == 0 && wanted.usage == 0
    });
    let is_valid = bytes > 0 && bytes.is_multiple_of(CHUNK_SIZE) && !handle.is_null();
    let gpu = wanted.and_then(|wanted| wanted.properties.place.gpu()).filter(|_| is_valid);
    let Some(server) = gpu.and_then(Server::of) else { return call.forward() };
    let made =
        server.admit(bytes, || server.plain.create(bytes)).map_err(|error| call.fail(error))?;
    // SAFETY: the program passes a place for the handle.
    unsafe { store(handle, handle_of(made)) }
}

pub(super) fn release(call: Call<'_>, handle: u64) -> Outcome {
    let Some((server, store)) = store_of(handle) else { return call.forward() };
    server.plain.release(store).map_err(|error| call.fail(error))
}

pub(super) fn map(
    call: Call<'_>,
    start: usize,
    bytes: usize,
    offset: usize,
    handle: u64,
) -> Outcome {
    let Some((server, store)) = store_of(handle) else { return call.forward() };
    if offset != 0 {
        return Err(Status::NOT_SUPPORTED);
    }
    server.plain.map(store, start..start.saturating_add(bytes)).map_err(|error| call.fail(error))
}

/// A range of addresses, as the mappings that are served and the gaps between them.
struct Parts {
    server: &'static Server,
    served: Vec<Range<usize>>,
    gaps: Vec<Range<usize>>,
}

impl Parts {
    /// None if nothing in the range is served.
    fn of(start: usize, bytes: usize) -> Option<Self> {
        let (server, end) = (Server::get()?, start.saturating_add(bytes));
        let served = Some(server.plain.mappings(start..end)).filter(|served| !served.is_empty())?;
        let starts = [start].into_iter().chain(served.iter().map(|mapping| mapping.end));
        let ends = served.iter().map(|mapping| mapping.start).chain([end]);
        let gaps = starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty());
        Some(Self { server, gaps: gaps.collect(), served })
    }
}

pub(super) unsafe fn unmap(call: Call<'_>, start: usize, bytes: usize) -> Outcome {
    let Some(Parts { server, served, gaps }) = Parts::of(start, bytes) else {
        return call.forward();
    };
    let is_whole = |it: &Range<usize>| start <= it.start && it.end - start <= bytes;
    if !served.iter().all(|it| is_whole(it) && server.plain.program_mapping(it.start).is_some()) {
        return Err(Status::INVALID_VALUE);
    }
    // SAFETY: the program has finished with the range.
    unsafe {
        gaps.into_iter()
            .try_for_each(|it| Status::from(cu::cuMemUnmap(it.start as _, it.len())).result())?;
        served
            .into_iter()
            .try_for_each(|it| server.plain.unmap(it.start))
            .map_err(|error| call.fail(error))
    }
}

/// A mapping that is served can be read and written from the start, whatever is asked for here.
pub(super) unsafe fn set_access(
    call: Call<'_>,
    start: usize,
    bytes: usize,
    rights: *const Rights,
    count: usize,
) -> Outcome {
    let Some(Parts { server, gaps, .. }) = Parts::of(start, bytes) else { return call.forward() };
    let is_foreign =
        |it: &Rights| it.flags != 0 && it.place.gpu() != Some(server.context.ordinal());
    // SAFETY: the program passes that many.
    if unsafe { array(rights, count) }?.iter().any(is_foreign) {
        return Err(call.refuse("only its own GPU can reach memory that may be on the host"));
    }
    // SAFETY: these are the program's own arguments, for a part of its range.
    let set = |it: Range<usize>| unsafe {
        cu::cuMemSetAccess(it.start as _, it.len(), rights.cast(), count)
    };
    gaps.into_iter().try_for_each(|gap| Status::from(set(gap)).result())
}

pub(super) unsafe fn retain(call: Call<'_>, handle: *mut u64, address: usize) -> Outcome {
    let Some(server) = Server::get().filter(|server| server.owns(address)) else {
        return call.forward();
    };
    let retained = (!handle.is_null()).then(|| server.plain.retain(address)).flatten();
    // SAFETY: the program passes a place for the handle.
    unsafe { store(handle, handle_of(retained.ok_or(Status::INVALID_VALUE)?)) }
}

pub(super) unsafe fn properties(call: Call<'_>, wanted: *mut Wanted, handle: u64) -> Outcome {
    let Some((server, _)) = store_of(handle) else { return call.forward() };
    let place = Place::numbered(server.context.ordinal() as i32);
    let properties = Properties { kind: Properties::PINNED, handle_types: 0, place };
    let answer =
        Wanted { properties, windows_only: 0, compression: 0, rdma: 0, usage: 0, reserved: [0; 4] };
    // SAFETY: the program passes a place for them.
    unsafe { store(wanted, answer) }
}

const UNSHARABLE: &str =
    "memory that may move to the host cannot be shared with another process or GPU";

/// Passes on a call that would share `handle`, unless that is served.
pub(super) fn share_handle(call: Call<'_>, handle: u64) -> Outcome {
    store_of(handle).map_or_else(|| call.forward(), |_| Err(call.refuse(UNSHARABLE)))
}

/// Passes on a call that would share the memory at `address`, unless that is served.
pub(super) fn share(call: Call<'_>, address: usize) -> Outcome {
    match Server::get().is_some_and(|server| server.owns(address)) {
        true => Err(call.refuse(UNSHARABLE)),
        false => call.forward(),
    }
}

/// Programs that ask first then copy between GPUs, instead of reaching across.
pub(super) unsafe fn can_access_peer(call: Call<'_>, answer: *mut i32) -> Outcome {
    // SAFETY: the driver has accepted the place.
    call.forward().and_then(|()| unsafe { store(answer, 0) })
}

pub(super) fn enable_peer_access(call: Call<'_>) -> Outcome {
    _ = call.refuse(UNSHARABLE);
    Err(Status::PEER_ACCESS_UNSUPPORTED)
}
