//! Streams, and the commands that move memory.

use std::ffi::{c_int, c_void};

use uvm_runtime::Stream;

use crate::argument::{Output, array, range};
use crate::event::uvm_event_t;
use crate::handle::{Object, get, take};
use crate::kernel;
use crate::memory::uvm_location_t;
use crate::runtime::{find_device, uvm_runtime_t};
use crate::status::{call, call_traced, uvm_status_t};

/// Commands that run in order on one device, beside the host and other streams.
///
/// After a command fails, the kernels and the moves of memory behind it are skipped, until
/// uvm_stream_synchronize has reported the failure.
pub type uvm_stream_t = *mut Stream;

impl Object for Stream {
    const NAME: &str = "uvm_stream_t";
}

/// Makes a stream on one of the runtime's devices.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_stream_create(
    runtime: uvm_runtime_t,
    device: c_int,
    stream: *mut uvm_stream_t,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let stream = unsafe { Output::new("stream", stream) };
    call(|| stream.create(|| find_device(runtime, device)?.stream()))
}

/// Does uvm_stream_synchronize and returns its status, and destroys the stream whatever that is.
/// Inside a kernel it does not wait, and learns of no failure.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_stream_destroy(stream: uvm_stream_t) -> uvm_status_t {
    call(|| {
        let stream = take(stream)?;
        if kernel::is_running_here() { Ok(()) } else { stream.synchronize() }
    })
}

/// Waits for everything queued so far, and returns the first failure since the last call. The
/// stream then works again.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_stream_synchronize(stream: uvm_stream_t) -> uvm_status_t {
    call(|| get(stream)?.synchronize())
}

/// Says whether everything that was queued has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_stream_is_idle(stream: uvm_stream_t, idle: *mut bool) -> uvm_status_t {
    // SAFETY: rule 1.
    let idle = unsafe { Output::new("idle", idle) };
    call(|| idle.set(get(stream)?.is_idle()))
}

/// Makes an event that ends when everything queued so far has. It is skipped if any of that fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_stream_record(
    stream: uvm_stream_t,
    event: *mut uvm_event_t,
) -> uvm_status_t {
    // SAFETY: rule 1.
    let event = unsafe { Output::new("event", event) };
    call(|| event.create(|| Ok(get(stream)?.record())))
}

/// Makes the commands queued from now on wait for `event`, which may be any stream's. If it fails,
/// they are skipped.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_stream_wait_for(stream: uvm_stream_t, event: uvm_event_t) -> uvm_status_t {
    call(|| {
        get(stream)?.wait_for(&*get(event)?);
        Ok(())
    })
}

/// Queues a move of every chunk that the range overlaps to `location`. Held and lent chunks stay
/// where they are, and so does whatever a device has no room for.
#[unsafe(no_mangle)]
pub extern "C" fn uvm_prefetch(
    start: *const c_void,
    bytes: usize,
    location: uvm_location_t,
    stream: uvm_stream_t,
) -> uvm_status_t {
    call_traced(|| get(stream)?.prefetch(range(start, bytes)?, location.resolve()?).map(drop))
}

/// Queues `count` prefetches as one job, which never evicts its own chunks.
///
/// Location k applies from entry `starts[k]` up to the next start, and the last one to the end.
/// Where entries overlap, the later one wins. In C, an array of `void *` needs a cast to be
/// `pointers`. Nothing is queued unless:
///
/// - no array is null, `flags` is 0, and there are 1 to `count` locations that all exist;
/// - the first start is 0, starts rise strictly, and the last is below `count`;
/// - each size is a multiple of 2 MiB above 0, and each entry lies in one managed allocation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_prefetch_batch(
    pointers: *const *const c_void,
    sizes: *const usize,
    count: usize,
    locations: *const uvm_location_t,
    starts: *const usize,
    location_count: usize,
    flags: u64,
    stream: uvm_stream_t,
) -> uvm_status_t {
    call_traced(|| {
        let (stream, locations) = (get(stream)?, locations.cast());
        // SAFETY: rule 2.
        unsafe {
            stream.prefetch_batch_raw(
                pointers,
                sizes,
                count,
                locations,
                starts,
                location_count,
                flags,
            )
        }
        .map(drop)
    })
}

/// Queues a discard of the chunks that lie wholly inside the range. Their frames are freed
/// uncopied, and they read as zero. Nothing else may use them meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_discard(
    start: *mut c_void,
    bytes: usize,
    stream: uvm_stream_t,
) -> uvm_status_t {
    call(|| {
        let (stream, range) = (get(stream)?, range(start, bytes)?);
        // SAFETY: rule 3.
        unsafe { stream.discard(range) }.map(drop)
    })
}

/// Queues a copy of `bytes` bytes. The ranges may be any mix of managed, force-host, ordinary and
/// CUDA memory, and must not overlap. Managed memory is used where it is, even while it is lent.
/// Work on the program's own CUDA streams is not waited for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_copy(
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    stream: uvm_stream_t,
) -> uvm_status_t {
    // SAFETY: rule 3.
    call_traced(|| unsafe { get(stream)?.copy(to.cast(), from.cast(), bytes) }.map(drop))
}

/// Queues a fill of `bytes` bytes with copies of a pattern, which is 1, 2, 4 or 8 bytes long and
/// divides `bytes`. The range may be any that uvm_copy takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uvm_fill(
    to: *mut c_void,
    bytes: usize,
    pattern: *const c_void,
    pattern_bytes: usize,
    stream: uvm_stream_t,
) -> uvm_status_t {
    call_traced(|| {
        // SAFETY: rule 2.
        let pattern = unsafe { array("pattern", pattern.cast::<u8>(), pattern_bytes, Ok) }?;
        // SAFETY: rule 3.
        unsafe { get(stream)?.fill(to.cast(), bytes, &pattern) }.map(drop)
    })
}
