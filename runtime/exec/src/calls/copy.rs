//! Copies and fills.
//!
//! The driver's own work on plain memory, and are passed on. They fail on managed memory that is
//! partly on the host, so there the runtime does the work, a *row* at a time.

use std::ptr;

use uvm_runtime::internal::cuda::sys as cu;
use uvm_runtime::internal::exec::{self, ADDRESSES, Operation};
use uvm_runtime::{Access, Region, Result, Stream};

use super::queue::{gated, resident};
use super::{Call, Outcome, Status, array, region};
use crate::gate;
use crate::server::Server;

/// `CU_MEMORYTYPE_HOST` and `CU_MEMORYTYPE_ARRAY`.
const HOST_MEMORY: u32 = 1;
const ARRAY: u32 = 3;

/// When a call returns.
#[derive(Clone, Copy)]
pub(super) enum Order {
    /// Once its work on the default stream is done.
    Waits,
    /// Once its work has been queued on this stream.
    Queues(usize),
}

impl Order {
    fn stream(self) -> usize {
        if let Self::Queues(stream) = self { stream } else { 0 }
    }
}

fn is_managed(address: usize) -> bool {
    ADDRESSES.contains(&address)
}

fn ends(operation: Operation) -> impl Iterator<Item = (Region, Access)> {
    let (to, from, bytes) = match operation {
        Operation::Copy { to, from, bytes } => (to, Some(from), bytes),
        Operation::Fill { to, bytes, .. } => (to, None, bytes),
    };
    let ends = [(to, Access::Write)].into_iter().chain(from.map(|from| (from, Access::Read)));
    ends.filter(move |_| bytes > 0).map(move |(start, access)| (region(start, bytes), access))
}

/// Does `rows`, some of which use managed memory.
unsafe fn perform(call: Call<'_>, rows: &[Operation], order: Order) -> Outcome {
    let server = Server::get().filter(|server| server.is_current()).ok_or(Status::INVALID_VALUE)?;
    let (stream, fail) = (call.stream(order.stream()), |error| call.fail(error));
    let (managed, others): (Vec<_>, Vec<_>) =
        rows.iter().flat_map(|&row| ends(row)).partition(|(end, _)| is_managed(end.address()));
    let mut is_reached = true;
    for &(end, _) in managed.iter().chain(&others) {
        let Some((whole, _)) = server.allocation(end.address()) else {
            is_reached &= server.owns(end.address())
                || exec::reaches(&server.managed.device, end).map_err(fail)?;
            continue;
        };
        if end.bytes() > whole.end - end.address() {
            return Err(Status::INVALID_VALUE);
        }
    }
    // SAFETY: the program passes a live stream, and ranges that it may use in that stream's order.
    unsafe {
        let wait = || Status::from(cu::cuStreamSynchronize(stream)).result();
        if is_reached {
            let queue = || rows.iter().try_for_each(|row| row.queue(server.context, stream));
            let lend = |device: &_| exec::lend_to_work(device, Some(&managed));
            server.lending(stream, lend, || gate::pass(queue).map_err(fail)).map_err(fail)??;
            if let Order::Waits = order { wait() } else { Ok(()) }
        } else if gate::is_captured(stream) {
            Err(call.refuse("a graph cannot copy between managed and pageable memory"))
        } else {
            // As in CUDA, a copy with pageable memory is over when the call returns.
            wait()?;
            let queue = |own: &Stream| rows.iter().try_for_each(|&row| queue_on(own, row));
            gate::pass(|| server.managed.run(queue)).map_err(fail)
        }
    }
}

unsafe fn queue_on(stream: &Stream, row: Operation) -> Result<()> {
    let pointer = ptr::with_exposed_provenance_mut::<u8>;
    let Operation::Copy { to, from, bytes } = row else {
        unreachable!("a fill has only a managed end")
    };
    // SAFETY: the program may use both ranges, and waits for the copy.
    unsafe { stream.copy(pointer(to), pointer(from), bytes) }.map(drop)
}

pub(super) unsafe fn linear(
    call: Call<'_>,
    to: usize,
    from: usize,
    bytes: usize,
    order: Order,
) -> Outcome {
    match is_managed(to) || is_managed(from) {
        // SAFETY: passed on to the program.
        true => unsafe { perform(call, &[Operation::Copy { to, from, bytes }], order) },
        false => gated(call),
    }
}

pub(super) unsafe fn batch(
    call: Call<'_>,
    (targets, sources, sizes, count): (*const usize, *const usize, *const usize, usize),
    stream: usize,
) -> Outcome {
    // SAFETY: the program passes arrays of this length, and see `perform`.
    unsafe {
        let (targets, sources, sizes) =
            (array(targets, count)?, array(sources, count)?, array(sizes, count)?);
        if !targets.iter().chain(sources).copied().any(is_managed) {
            return gated(call);
        }
        let row = |i: usize| Operation::Copy { to: targets[i], from: sources[i], bytes: sizes[i] };
        perform(call, &Vec::from_iter((0..count).map(row)), Order::Queues(stream))
    }
}

/// Fills `height` rows, `pitch` bytes apart, with `width` copies of `pattern` each.
pub(super) unsafe fn fill(
    call: Call<'_>,
    (to, pitch): (usize, usize),
    pattern: &[u8],
    [width, height]: [usize; 2],
    order: Order,
) -> Outcome {
    if !is_managed(to) {
        return gated(call);
    }
    let bytes = width.saturating_mul(pattern.len());
    let span = pitch.saturating_mul(height.saturating_sub(1)).saturating_add(bytes);
    if !(to | pitch).is_multiple_of(pattern.len())
        || height > 1 && pitch < bytes
        || span > ADDRESSES.end - to
    {
        return Err(Status::INVALID_VALUE);
    }
    let (bytes, height) = if pitch == bytes { (span, height.min(1)) } else { (bytes, height) };
    let row =
        |row| Operation::Fill { to: to + row * pitch, word: Operation::word(to, pattern), bytes };
    // SAFETY: passed on to the program.
    unsafe { perform(call, &Vec::from_iter((0..height).map(row)), order) }
}

/// Work on `address` that only the driver can do, such as a copy to a CUDA array.
pub(super) unsafe fn by_driver(call: Call<'_>, address: usize, order: Order) -> Outcome {
    // SAFETY: passed on to the program.
    if is_managed(address) { unsafe { resident(call, order.stream()) } } else { gated(call) }
}

/// One end of a `CUDA_MEMCPY2D`.
#[derive(Clone, Copy)]
#[repr(C)]
struct FlatEnd {
    offset: [usize; 2],
    memory: Memory,
    pitch: usize,
}

/// One end of a `CUDA_MEMCPY3D` or a `CUDA_MEMCPY3D_PEER`.
#[derive(Clone, Copy)]
#[repr(C)]
struct SolidEnd {
    offset: [usize; 3],
    level: usize,
    memory: Memory,
    context: usize,
    pitch: usize,
    height: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Memory {
    kind: u32,
    host: usize,
    device: usize,
    array: usize,
}

/// `CUDA_MEMCPY2D`: the source, the destination and the size.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Flat([FlatEnd; 2], [usize; 2]);

/// `CUDA_MEMCPY3D` or `CUDA_MEMCPY3D_PEER`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Solid([SolidEnd; 2], [usize; 3]);

const _: () = assert!(
    size_of::<Flat>() == size_of::<cu::CUDA_MEMCPY2D>()
        && size_of::<Solid>() == size_of::<cu::CUDA_MEMCPY3D>()
);

impl From<Flat> for Solid {
    fn from(Flat(ends, [width, height]): Flat) -> Self {
        let solid = |FlatEnd { offset: [x, y], memory, pitch }| SolidEnd {
            offset: [x, y, 0],
            level: 0,
            memory,
            context: 0,
            pitch,
            height,
        };
        Self(ends.map(solid), [width, height, 1])
    }
}

impl SolidEnd {
    fn start(&self) -> Option<usize> {
        match self.memory.kind {
            ARRAY => None,
            HOST_MEMORY => Some(self.memory.host),
            _ => Some(self.memory.device),
        }
    }

    /// The address of a row of the copy.
    fn row(&self, y: usize, z: usize) -> Option<usize> {
        let [x, top, front] = self.offset;
        let row =
            front.checked_add(z)?.checked_mul(self.height)?.checked_add(top)?.checked_add(y)?;
        self.start()?.checked_add(row.checked_mul(self.pitch)?)?.checked_add(x)
    }
}

pub(super) unsafe fn shaped(
    call: Call<'_>,
    copy: *const (impl Copy + Into<Solid>),
    order: Order,
) -> Outcome {
    // SAFETY: the program passes a description of the copy.
    let Some(Solid(ends, [width, height, depth])) = unsafe { copy.as_ref() }.map(|&it| it.into())
    else {
        return call.forward();
    };
    if !ends.iter().filter_map(SolidEnd::start).any(is_managed) {
        return gated(call);
    } else if ends.iter().any(|end| end.start().is_none()) {
        // SAFETY: passed on to the program.
        return unsafe { resident(call, order.stream()) };
    } else if height > 1 && ends.iter().any(|end| end.pitch < width) {
        return Err(Status::INVALID_VALUE);
    }
    let is_packed = ends.iter().all(|end| end.pitch == width);
    let (bytes, rows) =
        if is_packed { (width.saturating_mul(height), height.min(1)) } else { (width, height) };
    let row =
        |(y, z)| Some(Operation::Copy { to: ends[1].row(y, z)?, from: ends[0].row(y, z)?, bytes });
    let rows: Option<Vec<_>> =
        (0..depth).flat_map(|z| (0..rows).map(move |y| (y, z))).map(row).collect();
    // SAFETY: passed on to the program.
    unsafe { perform(call, &rows.ok_or(Status::INVALID_VALUE)?, order) }
}
