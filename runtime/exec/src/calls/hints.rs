//! Prefetch, advice and questions about ranges of managed memory. None of these is passed on.

use std::ffi::c_void;

use uvm_runtime::internal::exec::LARGEST_BLOCK;
use uvm_runtime::{Advice, Location, Region};

use super::allocate::ATTACH_HOST;
use super::{Call, Outcome, Place, Status, array, region, store};
use crate::server::Server;

/// `CU_DEVICE_INVALID`.
const NO_DEVICE: i32 = -2;

/// The range, if it lies in one managed allocation.
fn managed(start: usize, bytes: usize) -> Result<(&'static Server, Region), Status> {
    let is_within = |server: &&Server| {
        server
            .allocation(start)
            .is_some_and(|(all, it)| it.is_managed && (1..=all.end - start).contains(&bytes))
    };
    Ok((Server::get().filter(is_within).ok_or(Status::INVALID_VALUE)?, region(start, bytes)))
}

fn location(server: &Server, place: Place) -> Result<Location, Status> {
    match place.kind {
        Place::DEVICE if place.gpu() == Some(server.context.ordinal()) => Ok(Location::Device(0)),
        Place::DEVICE => Err(Status::INVALID_DEVICE),
        // The host, one of its NUMA nodes, or the nearest of them.
        Place::HOST..=4 => Ok(Location::Host),
        _ => Err(Status::INVALID_VALUE),
    }
}

pub(super) fn prefetch(call: Call<'_>, start: usize, bytes: usize, to: Place) -> Outcome {
    let (server, region) = managed(start, bytes)?;
    server.managed.prefetch(region, location(server, to)?).map_err(|error| call.fail(error))
}

/// Each place applies from its entry of `firsts` up to the next.
pub(super) unsafe fn prefetch_batch(
    call: Call<'_>,
    (starts, sizes, count): (*const usize, *const usize, usize),
    (places, firsts, place_count): (*const Place, *const usize, usize),
) -> Outcome {
    // SAFETY: the program passes arrays of these lengths.
    let (starts, sizes, places, firsts) = unsafe {
        (
            array(starts, count)?,
            array(sizes, count)?,
            array(places, place_count)?,
            array(firsts, place_count)?,
        )
    };
    let is_ordered = firsts.first() == Some(&0) && firsts.is_sorted_by(|a, b| a < b);
    if !is_ordered || firsts.last() >= Some(&count) {
        return Err(Status::INVALID_VALUE);
    }
    let place = |entry| places[firsts.partition_point(|&first| first <= entry) - 1];
    let check = |entry| location(managed(starts[entry], sizes[entry])?.0, place(entry)).map(drop);
    (0..count).try_for_each(check)?;
    (0..count).try_for_each(|entry| prefetch(call, starts[entry], sizes[entry], place(entry)))
}

/// A discard allows the contents to change, and does not ask for that.
pub(super) unsafe fn discard_batch(
    starts: *const usize,
    sizes: *const usize,
    count: usize,
) -> Outcome {
    // SAFETY: the program passes arrays of this length.
    let mut entries = unsafe { array(starts, count)?.iter().zip(array(sizes, count)?) };
    entries.try_for_each(|(&start, &bytes)| managed(start, bytes).map(drop))
}

pub(super) fn advise(
    call: Call<'_>,
    start: usize,
    bytes: usize,
    advice: u32,
    place: Place,
) -> Outcome {
    let (server, region) = managed(start, bytes)?;
    let advice = match advice {
        1 => Advice::ReadMostly,
        2 => Advice::UnsetReadMostly,
        3 => Advice::PreferredLocation(location(server, place)?),
        4 => Advice::UnsetPreferredLocation,
        5 => Advice::accessed_by(location(server, place)?),
        6 => Advice::unset_accessed_by(location(server, place)?),
        _ => return Err(Status::INVALID_VALUE),
    };
    server.runtime().advise(region, advice).map_err(|error| call.fail(error))
}

/// Any kernel may still use memory that is attached to the host or to another stream, as on a GPU
/// that can fault. So an attachment says only where the memory is best kept.
pub(super) fn attach(call: Call<'_>, start: usize, bytes: usize, flags: u32) -> Outcome {
    let whole = Server::get().and_then(|server| server.allocation(start)).map(|(whole, _)| whole);
    let whole = whole.filter(|whole| whole.start == start && [0, whole.len()].contains(&bytes));
    let (server, region) = managed(start, whole.map_or(0, |whole| whole.len()))?;
    let advice = match flags {
        ATTACH_HOST => Advice::PreferredLocation(Location::Host),
        1 | 4 => Advice::UnsetPreferredLocation,
        _ => return Err(Status::INVALID_VALUE),
    };
    // Advice covers whole chunks, and a small block's neighbours may be attached otherwise.
    let advised = (region.bytes() > LARGEST_BLOCK).then(|| server.runtime().advise(region, advice));
    advised.unwrap_or(Ok(())).map_err(|error| call.fail(error))
}

pub(super) unsafe fn attribute(
    call: Call<'_>,
    (place, room): (*mut c_void, usize),
    attribute: u32,
    start: usize,
    bytes: usize,
) -> Outcome {
    let (server, region) = managed(start, bytes)?;
    let info = server.runtime().query(region).map_err(|error| call.fail(error))?;
    let number = |location| match location {
        Some(Location::Host) => -1,
        Some(_) => server.context.ordinal() as i32,
        None => NO_DEVICE,
    };
    let kind =
        |location: Option<_>| location.map_or(0, |_| Place::numbered(number(location)).kind as i32);
    let values = match attribute {
        3 if room > 0 && room.is_multiple_of(4) => {
            let host = info.accessed_by_host.then_some(Location::Host);
            let all = info.accessed_by.iter().map(|&device| Location::Device(device)).chain(host);
            all.map(|location| number(Some(location))).collect()
        }
        _ if room != 4 => return Err(Status::INVALID_VALUE),
        1 => vec![info.read_mostly.into()],
        2 | 6 => vec![number(info.preferred_location)],
        4 | 8 => vec![number(info.last_prefetch)],
        5 => vec![kind(info.preferred_location)],
        7 => vec![kind(info.last_prefetch)],
        _ => return Err(Status::INVALID_VALUE),
    };
    (0..room / 4).try_for_each(|index| {
        let value = values.get(index).copied().unwrap_or(NO_DEVICE);
        // SAFETY: the program passes `room` bytes there.
        unsafe { store(place.cast::<i32>().wrapping_add(index), value) }
    })
}

pub(super) unsafe fn attributes(
    call: Call<'_>,
    (places, rooms, wanted, count): (*const *mut c_void, *const usize, *const u32, usize),
    start: usize,
    bytes: usize,
) -> Outcome {
    // SAFETY: the program passes arrays of this length, and places with that much room.
    unsafe {
        let (places, rooms, wanted) =
            (array(places, count)?, array(rooms, count)?, array(wanted, count)?);
        (0..count).try_for_each(|i| attribute(call, (places[i], rooms[i]), wanted[i], start, bytes))
    }
}
