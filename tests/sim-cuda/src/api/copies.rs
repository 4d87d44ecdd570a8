//! Copies and fills. They rely on their mappings from the moment that they are queued.
//!
//! Like the real driver, this one makes some copies with the CPU. Those reach whatever the CPU has
//! at a registered address now, and not the pages that were pinned there.

use std::ffi::c_void;
use std::slice;
use std::sync::mpsc;

use super::range;
use super::streams::stream;
use crate::bus::{Bus, Footprint};
use crate::pages::Steady;
use crate::table::{self, Access, Backing, Table};
use crate::{Result, os, require};

/// The CPU reads a host source that is smaller than this, even if it is registered.
const INLINE_LIMIT: usize = 32 << 10;

/// The kind of memory at one end of a copy.
#[derive(Clone, Copy, PartialEq)]
enum Memory {
    Card,
    Pinned,
    Pageable,
}

/// Checks one end of a copy, and adds its mappings to `footprint`.
fn resolve(
    table: &Table,
    footprint: &mut Footprint,
    start: usize,
    bytes: usize,
    access: Access,
) -> Result<Memory> {
    let range = range(start, bytes)?;
    if table.find(start).is_none() {
        require(start != 0 && !table.is_reserved(&range))?;
        return Ok(Memory::Pageable);
    }
    let mappings = table.covering(&range)?;
    let on_card = mappings.iter().all(|mapping| !mapping.backing.is_host());
    // Only the card's memory can be crossed from one mapping to the next.
    require(on_card || mappings.len() == 1)?;
    require(mappings.iter().all(|mapping| mapping.access >= access))?;
    let uses = mappings.iter().filter_map(|mapping| table.start_using(mapping.range.start));
    uses.for_each(|mapping| footprint.add(mapping));
    Ok(if on_card { Memory::Card } else { Memory::Pinned })
}

/// The CPU's pointer for `address`. If pinned pages have left it, the program is about to get other
/// bytes or to fault inside the driver, which is hard to diagnose without this notice.
fn through_cpu(address: usize) -> *mut u8 {
    if let Some(Backing::Registered(pin)) = table::lock().find(address).map(|m| &*m.backing)
        && let (gpu, cpu) = Steady::new().locate(pin, address)
        && gpu.start != cpu
    {
        eprintln!(
            "simulated CUDA driver: the CPU copies {address:#x}, whose pinned pages have left"
        );
    }
    os::pointer(address)
}

/// A copy that has been checked.
struct Transfer {
    to: (usize, Memory),
    from: (usize, Memory),
    bytes: usize,
    footprint: Footprint,
}

impl Transfer {
    fn new(to: usize, from: usize, bytes: usize) -> Result<Self> {
        let table = table::lock();
        let mut footprint = Footprint::new("a copy", &table);
        let to = (to, resolve(&table, &mut footprint, to, bytes, Access::Write)?);
        let from = (from, resolve(&table, &mut footprint, from, bytes, Access::Read)?);
        Ok(Self { to, from, bytes, footprint })
    }

    /// Queues the copy. Pageable memory is read or written before this returns.
    ///
    /// # Safety
    ///
    /// An end in host memory is mapped for the CPU until the copy is over.
    unsafe fn queue(self, handle: usize, batched: bool) -> Result {
        use Memory::{Card, Pageable, Pinned};
        let Self { to: (to, target), from: (from, source), bytes, footprint } = self;
        let stream = stream(handle)?;
        // SAFETY: passed on to the caller.
        let stage = move || unsafe { slice::from_raw_parts(through_cpu(from), bytes) }.to_vec();
        match (source, target) {
            (Pinned, Card) if bytes < INLINE_LIMIT => {
                stream.run(footprint, move |bus| bus.write(to, &stage()));
            }
            (Card, Card | Pinned) | (Pinned, Card) => {
                stream.run(footprint, move |bus| bus.copy(to, from, bytes));
            }
            (Pinned, Pinned) if batched => {
                stream.run(footprint, move |bus| bus.copy(to, from, bytes));
            }
            (Pageable, Card) => {
                let staged = stage();
                stream.run(footprint, move |bus| bus.write(to, &staged));
            }
            (Card, Pageable) => {
                let (sender, staged) = mpsc::channel();
                let read =
                    move |bus: &mut Bus| bus.read(from, bytes).map(|all| _ = sender.send(all));
                stream.run(footprint, read).wait()?;
                let staged = staged.recv().expect("the copy succeeded");
                // SAFETY: passed on to the caller.
                unsafe { os::pointer(to).copy_from(staged.as_ptr(), bytes) };
            }
            (Pinned | Pageable, Pinned | Pageable) => {
                stream.end().wait()?;
                // SAFETY: passed on to the caller.
                unsafe { through_cpu(to).copy_from(through_cpu(from), bytes) };
            }
        }
        Ok(())
    }
}

/// Which ends of a copy the name of the call says are on the GPU.
#[derive(Clone, Copy, PartialEq)]
enum OnGpu {
    Unsaid,
    Target,
    Source,
    Both,
}

/// # Safety
///
/// As for [`Transfer::queue`].
unsafe fn copy(to: usize, from: usize, bytes: usize, on_gpu: OnGpu, stream: usize) -> Result {
    if bytes == 0 {
        return Ok(());
    }
    let copy = Transfer::new(to, from, bytes)?;
    require(copy.to.1 != Memory::Pageable || !matches!(on_gpu, OnGpu::Target | OnGpu::Both))?;
    require(copy.from.1 != Memory::Pageable || !matches!(on_gpu, OnGpu::Source | OnGpu::Both))?;
    // SAFETY: passed on to the caller.
    unsafe { copy.queue(stream, false) }
}

fn fill<const N: usize>(to: usize, pattern: [u8; N], count: usize, handle: usize) -> Result {
    if count == 0 {
        return Ok(());
    }
    let table = table::lock();
    let mut footprint = Footprint::new("a fill", &table);
    require(to.is_multiple_of(N))?;
    let memory = resolve(&table, &mut footprint, to, count.saturating_mul(N), Access::Write)?;
    require(memory != Memory::Pageable)?;
    drop(table);
    stream(handle)?.run(footprint, move |bus| bus.fill(to, &pattern, count));
    Ok(())
}

/// Exports each copy in its asynchronous form, and in the form that waits on the default stream.
macro_rules! copies {
    ($($queued:ident, $waiting:ident: $on_gpu:ident;)*) => {$(entry_points! { Context:
        fn $queued(to: usize, from: usize, bytes: usize, stream: usize) {
            // SAFETY: the caller passes valid host memory.
            unsafe { copy(to, from, bytes, OnGpu::$on_gpu, stream) }
        }

        fn $waiting(to: usize, from: usize, bytes: usize) {
            // SAFETY: the caller passes valid host memory.
            unsafe { copy(to, from, bytes, OnGpu::$on_gpu, 0) }?;
            stream(0)?.end().wait()
        }
    })*};
}

copies! {
    cuMemcpyAsync, cuMemcpy: Unsaid;
    cuMemcpyHtoDAsync_v2, cuMemcpyHtoD_v2: Target;
    cuMemcpyDtoHAsync_v2, cuMemcpyDtoH_v2: Source;
    cuMemcpyDtoDAsync_v2, cuMemcpyDtoD_v2: Both;
}

entry_points! { Context:
    fn cuMemcpyBatchAsync_v2(
        targets: *const usize,
        sources: *const usize,
        sizes: *const usize,
        count: usize,
        _attributes: *const c_void,
        _attribute_starts: *const usize,
        attribute_count: usize,
        stream: usize,
    ) {
        // A batch cannot use the legacy stream, whose handles are 0 and 1.
        require(count > 0 && attribute_count > 0 && stream > 1)?;
        // SAFETY: the caller passes three lists of `count` entries.
        let entry = |i| unsafe { Transfer::new(*targets.add(i), *sources.add(i), *sizes.add(i)) };
        let copies = (0..count).map(entry).collect::<Result<Vec<_>>>()?;
        // A batch promises no order, so running it backwards exposes a caller that expects one.
        // SAFETY: the caller passes valid host memory.
        copies.into_iter().rev().try_for_each(|copy| unsafe { copy.queue(stream, true) })
    }

    fn cuMemsetD8Async(to: usize, value: u8, count: usize, stream: usize) {
        fill(to, [value], count, stream)
    }

    fn cuMemsetD16Async(to: usize, value: u16, count: usize, stream: usize) {
        fill(to, value.to_ne_bytes(), count, stream)
    }

    fn cuMemsetD32Async(to: usize, value: u32, count: usize, stream: usize) {
        fill(to, value.to_ne_bytes(), count, stream)
    }
}
