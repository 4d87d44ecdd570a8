//! Moves the parts of two buffers that a kernel needs in one command, so that it takes no faults.

use uvm_runtime::{Batch, CHUNK_SIZE, Location, MIB, Result, Runtime};

fn main() -> Result<()> {
    let rt = Runtime::builder().thread_device(32 * MIB).build()?;
    let (device, stream) = (rt.device(0)?, rt.stream(0)?);
    let table = rt.alloc_with(32 * MIB, |i| i as u8)?;
    let mut out = rt.alloc_with(8 * MIB, |_| 1u8)?;
    let wanted = 12 * MIB..20 * MIB;

    // A batch borrows nothing, and could be queued again.
    let (mut there, mut back) = (Batch::new(), Batch::new());
    there.to_device(&device, &table, wanted.clone()).to_device(&device, &out, ..);
    back.to_host(&out, ..);

    stream.scope(|s| {
        s.prefetch_batch(&there);
        s.launch((&table[wanted], s.lend(&mut out).tiles(4096)), |group, (part, tile)| {
            for (out, value) in tile.iter_mut().zip(&part[group.index() * 4096..]) {
                *out = out.wrapping_add(*value);
            }
        });
        s.prefetch_batch(&back);
    })?;

    assert_eq!(out[41], 42);
    let (counters, left) = (rt.counters(), rt.query(&table)?.bytes_at(Location::Device(0)));
    println!("{} chunks moved, with {} faults", counters.migrations, counters.faults);
    println!("{} of the table's chunks are still on the device", left / CHUNK_SIZE);
    assert_eq!((counters.migrations, counters.faults), (12, 0));
    Ok(())
}
