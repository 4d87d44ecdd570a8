//! Managed memory by address: allocating it, advising on it and asking where it is.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;

use uvm_runtime::internal::fail;
use uvm_runtime::{Access, Advice, Location, RawLocation, Region, Residency, Result};

use crate::argument::{self, Growing, Output, array, range, text};
use crate::handle::get;
use crate::runtime::uvm_runtime_t;
use crate::status::{call, call_traced, uvm_status_t};

/// The size of a chunk, the unit of migration: 2 MiB.
#[expect(clippy::unnecessary_cast, reason = "it would be an int in C, and soon overflow")]
pub const UVM_CHUNK_SIZE: usize = (2 as usize) << 20;

/// The host, or a device.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct uvm_location_t {
    /// One of the UVM_LOCATION values.
    pub r#type: u32,
    /// The device's number. It is ignored for the host.
    pub id: c_int,
}

// Arrays of one are passed as arrays of the other.
const _: () = assert!(
    size_of::<uvm_location_t>() == size_of::<RawLocation>()
        && offset_of!(uvm_location_t, id) == offset_of!(RawLocation, id)
);

/// In the answer to a query: no location, or not the same one for the whole range.
pub const UVM_LOCATION_NONE: u32 = 0;
/// The pool of the device `id`.
pub const UVM_LOCATION_DEVICE: u32 = 1;
/// The host's pool.
pub const UVM_LOCATION_HOST: u32 = 2;

/// Memory that a launch or a loan uses.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct uvm_range_t {
    /// Its first byte.
    pub start: *const c_void,
    /// Its size. It lies within one allocation.
    pub bytes: usize,
    /// UVM_ACCESS_READ, UVM_ACCESS_WRITE, or both, which is the same as the second.
    pub access: u32,
}

/// The range is only read.
pub const UVM_ACCESS_READ: u32 = 1;
/// The range is written, and perhaps read.
pub const UVM_ACCESS_WRITE: u32 = 2;

/// Reads and prefetches make copies, and a write leaves one. Overrides the other advice.
pub const UVM_ADVICE_READ_MOSTLY: u32 = 1;
/// Withdraws that, and leaves one copy.
pub const UVM_ADVICE_UNSET_READ_MOSTLY: u32 = 2;
/// Data at the location is evicted last, and other devices reach it there if they can.
pub const UVM_ADVICE_PREFERRED_LOCATION: u32 = 3;
/// Withdraws that.
pub const UVM_ADVICE_UNSET_PREFERRED_LOCATION: u32 = 4;
/// The location reaches the range wherever it is, if it can. The host cannot reach a GPU's memory.
pub const UVM_ADVICE_ACCESSED_BY: u32 = 5;
/// Withdraws that.
pub const UVM_ADVICE_UNSET_ACCESSED_BY: u32 = 6;

/// A set of locations.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct uvm_residency_t {
    /// 1 if the host has a copy.
    pub host: u64,
    /// Bit n is set if device n has a copy.
    pub devices: u64,
}

/// What is known about a range. Each piece of advice is reported only if every chunk has it.
#[derive(Debug)]
#[repr(C)]
pub struct uvm_range_info_t {
    /// How many chunks it overlaps.
    pub chunks: usize,
    /// Its preferred location.
    pub preferred_location: uvm_location_t,
    /// Where it was last asked to be prefetched, whether or not it went.
    pub last_prefetch: uvm_location_t,
    /// Bit n is set if device n was advised to reach it in place.
    pub accessed_by: u64,
    /// 1 if it is advised read-mostly.
    pub read_mostly: c_int,
    /// 1 if it is force-host memory.
    pub force_host: c_int,
    /// The bytes of its chunks that a GPU has reached on the host, and that are still there for it.
    pub bytes_in_place: usize,
    /// 1 if the host was advised to reach it in place.
    pub accessed_by_host: c_int,
    /// Zero.
    pub reserved: c_int,
}

impl Growing for uvm_range_info_t {
    const FIRST_SIZE: usize = 40;
}

/// Allocates managed memory. The size rounds up to whole chunks, and the memory reads as zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_alloc(
    runtime: uvm_runtime_t,
    bytes: usize,
    start: *mut *mut c_void,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let start = unsafe { Output::new("start", start) };
    call_traced(|| start.address(|| Ok(get(runtime)?.alloc_raw(bytes)?.as_ptr())))
}

/// Allocates a block of managed memory, which shares its chunk with others if it is 1 MiB or less.
/// Its contents are unspecified. A block of 256 bytes or more is aligned to 256, and a smaller one
/// to 16 and for any type of its size. A block of 0 bytes has an address of its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_malloc(
    runtime: uvm_runtime_t,
    bytes: usize,
    start: *mut *mut c_void,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let start = unsafe { Output::new("start", start) };
    call_traced(|| start.address(|| Ok(get(runtime)?.malloc(bytes)?.as_ptr())))
}

/// Frees what uvm_alloc or uvm_malloc returned, after waiting for the queued work that may use it.
/// Inside a kernel it returns at once, and frees later. A hold or a loan keeps the memory until it
/// ends. Freeing NULL does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_free(runtime: uvm_runtime_t, start: *mut c_void) -> uvm_status_t {
    call(|| {
        let runtime = get(runtime)?;
        // SAFETY: rule 3.
        unsafe { runtime.free_raw(start.cast()) }
    })
}

/// Names the allocation that `start` lies in, for traces. Until then they know it by the source
/// line that made it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_set_name(
    runtime: uvm_runtime_t,
    start: *const c_void,
    name: *const c_char,
) -> uvm_status_t {
    call(|| {
        // SAFETY: rule 2.
        let name = unsafe { text("name", name) }?;
        get(runtime)?.set_name(range(start, 1)?, &name)
    })
}

/// Gives one of the UVM_ADVICE values for every chunk that the range overlaps. `location` is
/// ignored by advice that names none.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_advise(
    runtime: uvm_runtime_t,
    start: *const c_void,
    bytes: usize,
    advice: u32,
    location: uvm_location_t,
) -> uvm_status_t {
    call(|| {
        let advice = match advice {
            UVM_ADVICE_READ_MOSTLY => Advice::ReadMostly,
            UVM_ADVICE_UNSET_READ_MOSTLY => Advice::UnsetReadMostly,
            UVM_ADVICE_PREFERRED_LOCATION => Advice::PreferredLocation(location.resolve()?),
            UVM_ADVICE_UNSET_PREFERRED_LOCATION => Advice::UnsetPreferredLocation,
            UVM_ADVICE_ACCESSED_BY => Advice::accessed_by(location.resolve()?),
            UVM_ADVICE_UNSET_ACCESSED_BY => Advice::unset_accessed_by(location.resolve()?),
            _ => fail!(InvalidValue, "{advice} is not a UVM_ADVICE value"),
        };
        get(runtime)?.advise(range(start, bytes)?, advice)
    })
}

/// Fills `info`, which has `size` bytes, for a range within one allocation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_query(
    runtime: uvm_runtime_t,
    start: *const c_void,
    bytes: usize,
    info: *mut uvm_range_info_t,
    size: usize,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let info = unsafe { Output::sized("info", info, size) };
    call(|| {
        let known = get(runtime)?.query(range(start, bytes)?)?;
        info.set(uvm_range_info_t {
            chunks: known.chunks.len(),
            preferred_location: uvm_location_t::of(known.preferred_location),
            last_prefetch: uvm_location_t::of(known.last_prefetch),
            accessed_by: known.accessed_by.iter().map(|device| 1 << device).sum(),
            read_mostly: known.read_mostly.into(),
            force_host: known.force_host.into(),
            bytes_in_place: known.bytes_in_place,
            accessed_by_host: known.accessed_by_host.into(),
            reserved: 0,
        })
    })
}

/// Says where each chunk that the range overlaps is now. A chunk that was never touched is nowhere.
/// `chunks` has room for `capacity`, which must be enough. To get only their `count`, pass NULL
/// and 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_query_chunks(
    runtime: uvm_runtime_t,
    start: *const c_void,
    bytes: usize,
    chunks: *mut uvm_residency_t,
    capacity: usize,
    count: *mut usize,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let count = unsafe { Output::new("count", count) };
    call(|| {
        let known = get(runtime)?.query(range(start, bytes)?)?.chunks.into_iter().map(residency);
        // SAFETY: rule 1.
        unsafe { argument::fill("chunks", chunks, capacity, count, known) }
    })
}

/// Counts the bytes, in the chunks that the range overlaps, that have a copy at `location`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_query_bytes_at(
    runtime: uvm_runtime_t,
    start: *const c_void,
    bytes: usize,
    location: uvm_location_t,
    resident: *mut usize,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let resident = unsafe { Output::new("resident", resident) };
    call(|| {
        let (runtime, location) = (get(runtime)?, location.resolve()?);
        if let Location::Device(device) = location {
            runtime.device(device)?;
        }
        resident.set(runtime.query(range(start, bytes)?)?.bytes_at(location))
    })
}

impl uvm_location_t {
    pub(crate) fn resolve(self) -> Result<Location> {
        RawLocation { kind: self.r#type, id: self.id }.try_into()
    }

    fn of(location: Option<Location>) -> Self {
        let none = RawLocation { kind: UVM_LOCATION_NONE, id: 0 };
        let RawLocation { kind, id } = location.map_or(none, RawLocation::from);
        Self { r#type: kind, id }
    }
}

fn residency(chunk: Residency) -> uvm_residency_t {
    let mut set = uvm_residency_t::default();
    for location in chunk.locations() {
        match location {
            Location::Device(device) => set.devices |= 1 << device,
            _ => set.host = 1,
        }
    }
    set
}

/// Copies an array of ranges.
///
/// # Safety
///
/// Unless it is null, `start` points to `count` of them.
pub(crate) unsafe fn ranges(
    start: *const uvm_range_t,
    count: usize,
) -> Result<Vec<(Region, Access)>> {
    const BOTH: u32 = UVM_ACCESS_READ | UVM_ACCESS_WRITE;
    let convert = |uvm_range_t { start, bytes, access }| match access {
        UVM_ACCESS_READ => Ok((range(start, bytes)?, Access::Read)),
        UVM_ACCESS_WRITE | BOTH => Ok((range(start, bytes)?, Access::Write)),
        _ => fail!(InvalidValue, "{access} is not UVM_ACCESS_READ, UVM_ACCESS_WRITE or both"),
    };
    // SAFETY: passed on to the caller.
    unsafe { array("ranges", start, count, convert) }
}
