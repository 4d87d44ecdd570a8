//! Copies and fills. They rely on their mappings from the moment that they are queued.

use std::ffi::c_void;
use std::slice;
use std::sync::mpsc;

use super::range;
use super::streams::stream;
use crate::bus::Footprint;
use crate::table::{self, Access, Table};
use crate::{Result, os, require};

/// Adds one end of a copy to `footprint`. Returns false for ordinary, pageable host memory.
fn resolve(
    table: &Table,
    footprint: &mut Footprint,
    start: usize,
    bytes: usize,
    access: Access,
) -> Result<bool> {
    let range = range(start, bytes)?;
    if table.find(start).is_none() {
        require(start != 0 && !table.is_reserved(&range))?;
        return Ok(false);
    }
    let mappings = table.covering(&range)?;
    // Only GPU memory can be crossed from one mapping to the next.
    require(mappings.len() == 1 || mappings.iter().all(|mapping| !mapping.backing.is_host()))?;
    require(mappings.iter().all(|mapping| mapping.access >= access))?;
    let uses = mappings.iter().filter_map(|mapping| table.start_using(mapping.range.start));
    uses.for_each(|mapping| footprint.add(mapping));
    Ok(true)
}

/// A copy that has been checked. Each end is an address, and whether the GPU can reach it.
struct Copy {
    to: (usize, bool),
    from: (usize, bool),
    bytes: usize,
    footprint: Footprint,
}

impl Copy {
    fn new(to: usize, from: usize, bytes: usize) -> Result<Self> {
        let table = table::lock();
        let mut footprint = Footprint::new("a copy", &table);
        let to = (to, resolve(&table, &mut footprint, to, bytes, Access::Write)?);
        let from = (from, resolve(&table, &mut footprint, from, bytes, Access::Read)?);
        Ok(Self { to, from, bytes, footprint })
    }

    /// Queues the copy. The calling thread reads or writes pageable memory before this returns.
    ///
    /// # Safety
    ///
    /// An end that is pageable is valid memory.
    unsafe fn queue(self, handle: usize) -> Result {
        let (Self { to, from, bytes, footprint }, stream) = (self, stream(handle)?);
        match (to, from) {
            ((to, true), (from, true)) => {
                _ = stream.run(footprint, move |bus| bus.copy(to, from, bytes))
            }
            ((to, true), (from, false)) => {
                // SAFETY: passed on to the caller.
                let staged = unsafe { slice::from_raw_parts(os::pointer(from), bytes) }.to_vec();
                stream.run(footprint, move |bus| bus.write(to, &staged));
            }
            ((to, false), (from, true)) => {
                let (sender, staged) = mpsc::channel();
                stream
                    .run(footprint, move |bus| {
                        bus.read(from, bytes).map(|read| _ = sender.send(read))
                    })
                    .wait()?;
                let staged = staged.recv().expect("the copy succeeded");
                // SAFETY: passed on to the caller.
                unsafe { os::pointer(to).copy_from(staged.as_ptr(), bytes) };
            }
            ((to, false), (from, false)) => {
                stream.end().wait()?;
                // SAFETY: passed on to the caller.
                unsafe { os::pointer(to).copy_from(os::pointer(from), bytes) };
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
/// As for [`Copy::queue`].
unsafe fn copy(to: usize, from: usize, bytes: usize, on_gpu: OnGpu, stream: usize) -> Result {
    if bytes == 0 {
        return Ok(());
    }
    let copy = Copy::new(to, from, bytes)?;
    require(copy.to.1 || !matches!(on_gpu, OnGpu::Target | OnGpu::Both))?;
    require(copy.from.1 || !matches!(on_gpu, OnGpu::Source | OnGpu::Both))?;
    // SAFETY: passed on to the caller.
    unsafe { copy.queue(stream) }
}

fn fill<const N: usize>(to: usize, pattern: [u8; N], count: usize, handle: usize) -> Result {
    if count == 0 {
        return Ok(());
    }
    let table = table::lock();
    let mut footprint = Footprint::new("a fill", &table);
    require(to.is_multiple_of(N))?;
    require(resolve(&table, &mut footprint, to, count.saturating_mul(N), Access::Write)?)?;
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
        let entry = |i| unsafe { Copy::new(*targets.add(i), *sources.add(i), *sizes.add(i)) };
        let copies = (0..count).map(entry).collect::<Result<Vec<_>>>()?;
        // A batch promises no order, so running it backwards exposes a caller that expects one.
        // SAFETY: the caller passes valid host memory.
        copies.into_iter().rev().try_for_each(|copy| unsafe { copy.queue(stream) })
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
