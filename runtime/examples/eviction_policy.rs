//! A custom eviction policy, last in, first out, against FIFO on a loop larger than the device.

use uvm_runtime::policy::{Chunk, EvictionPolicy};
use uvm_runtime::{Builder, CHUNK_SIZE, Eviction, Result, Runtime, ThreadDevice};

/// The resident chunks, in order of arrival.
struct Lifo(Vec<Chunk>);

impl EvictionPolicy for Lifo {
    fn arrived(&mut self, chunk: Chunk) {
        self.0.push(chunk);
    }

    fn left(&mut self, chunk: Chunk, _evicted: bool) {
        self.0.retain(|&resident| resident != chunk);
    }

    fn victims(&mut self, _incoming: Chunk, count: usize) -> Vec<Chunk> {
        self.0.iter().rev().take(count).copied().collect()
    }
}

/// The chunks that ten passes over 20 of them bring to a device that holds 16.
fn chunks_brought(builder: Builder) -> Result<u64> {
    let rt = builder.device(ThreadDevice::new(16 * CHUNK_SIZE).workers(1)).build()?;
    let (data, stream) = (rt.alloc_with(20 * CHUNK_SIZE, |_| 1u8)?, rt.stream(0)?);
    for _ in 0..10 {
        stream.scope(|s| {
            s.launch(20, |group, ()| assert_eq!(data[group.index() * CHUNK_SIZE], 1));
        })?;
    }
    Ok(rt.counters().bytes_to_device / CHUNK_SIZE as u64)
}

fn main() -> Result<()> {
    let fifo = chunks_brought(Runtime::builder().eviction(Eviction::Fifo))?;
    let lifo = chunks_brought(Runtime::builder().eviction_policy(|_capacity| Lifo(Vec::new())))?;
    println!("FIFO brought {fifo} chunks, and LIFO {lifo}");
    assert!(lifo < fifo);
    Ok(())
}
