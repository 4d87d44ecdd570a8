//! Many small blocks, beside the C library's `malloc`.

use std::hint::black_box;

use anyhow::{Result, ensure};
use uvm_runtime::{CHUNK_SIZE, MIB, Runtime, internal};

use super::row::time;
use super::{Bench, Row};

const BLOCKS: usize = 100_000;
const BLOCK: usize = 64;

fn allocate(runtime: &Runtime, blocks: &mut Vec<*mut u8>) -> Result<()> {
    (0..BLOCKS)
        .try_for_each(|_| Ok(runtime.malloc(BLOCK).map(|block| blocks.push(block.as_ptr()))?))
}

fn free(runtime: &Runtime, blocks: &mut Vec<*mut u8>) -> Result<()> {
    // SAFETY: the blocks came from `allocate`, and nothing uses them.
    Ok(blocks.drain(..).try_for_each(|block| unsafe { runtime.free_raw(block) })?)
}

fn allocate_plain(blocks: &mut Vec<*mut u8>) {
    // SAFETY: any size may be asked for.
    blocks.extend((0..BLOCKS).map(|_| black_box(unsafe { libc::malloc(BLOCK) }).cast()));
}

fn free_plain(blocks: &mut Vec<*mut u8>) {
    // SAFETY: the blocks came from `allocate_plain`, and nothing uses them.
    blocks.drain(..).for_each(|block| unsafe { libc::free(block.cast()) });
}

/// The bytes that `malloc` has handed out, with its own overhead.
fn plain_bytes() -> usize {
    // SAFETY: the call takes no arguments.
    let info = unsafe { libc::mallinfo() };
    // The counts wrap, but their differences here are small.
    info.uordblks.wrapping_add(info.hblkhd).cast_unsigned() as usize
}

pub(super) fn time_taken(bench: &mut Bench) -> Result<Vec<Row>> {
    let runtime = internal::builder(bench.kind, bench.size).build()?;
    let mut blocks = Vec::with_capacity(BLOCKS);
    let row = Row::measure("ns", "malloc and free of the same blocks", 11, || {
        let ours =
            time(|| allocate(&runtime, &mut blocks).and_then(|()| free(&runtime, &mut blocks)))?;
        let plain = time(|| {
            allocate_plain(&mut blocks);
            free_plain(&mut blocks);
            Ok(())
        })?;
        Ok([ours, plain].map(|took| took.as_secs_f64() * 1e9 / BLOCKS as f64).into())
    })?;
    ensure!(runtime.counters().faults == 0, "allocating touched managed memory");
    Ok(vec![row])
}

/// Counts every chunk that has a block in it, and the bookkeeping in ordinary memory.
pub(super) fn memory_taken(bench: &mut Bench) -> Result<Vec<Row>> {
    let mut blocks = Vec::with_capacity(BLOCKS);
    let grown = |before: usize| (plain_bytes().wrapping_sub(before) as i32).max(0) as usize;
    let row = Row::measure("MiB", "malloc of the same blocks", 3, || {
        let runtime = internal::builder(bench.kind, bench.size).build()?;
        let before = plain_bytes();
        allocate(&runtime, &mut blocks)?;
        let bookkeeping = grown(before);
        blocks.sort_unstable();
        ensure!(blocks.is_sorted_by(|a, b| a.addr() + BLOCK <= b.addr()), "two blocks overlap");
        let chunks = blocks.chunk_by(|a, b| a.addr() / CHUNK_SIZE == b.addr() / CHUNK_SIZE).count();
        free(&runtime, &mut blocks)?;

        let before = plain_bytes();
        allocate_plain(&mut blocks);
        let plain = grown(before);
        free_plain(&mut blocks);
        Ok([chunks * CHUNK_SIZE + bookkeeping, plain].map(|bytes| bytes as f64 / MIB as f64).into())
    })?;
    Ok(vec![row])
}
