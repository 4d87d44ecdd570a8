//! What the end-to-end tests share.

#![allow(unsafe_code)]

mod child;
mod simulator;

use std::thread;
use std::time::{Duration, Instant};

pub use child::{Child, Ended, NOBODY};
pub use simulator::Simulator;
use uvm_runtime::{Builder, CHUNK_SIZE, Location, Managed, Mover, Region, Runtime};

/// The `u64`s in a chunk.
pub const WORDS: usize = CHUNK_SIZE / 8;
/// The first device.
pub const DEVICE: Location = Location::Device(0);

/// A runtime with one thread device of `chunks` chunks, and no read-ahead, so that counts are exact.
pub fn exact(chunks: usize) -> Builder {
    Runtime::builder().thread_device(chunks * CHUNK_SIZE).read_ahead(0)
}

/// The movers that this kernel has.
pub fn movers() -> Vec<Mover> {
    let works = |&mover: &Mover| exact(1).mover(mover).build().is_ok_and(|rt| rt.mover() == mover);
    let movers: Vec<Mover> = [Mover::Move, Mover::Mremap].into_iter().filter(works).collect();
    assert!(!movers.is_empty(), "no mover works");
    movers
}

/// Whether the tests have been told to serve faults by signals.
pub fn uses_signals() -> bool {
    std::env::var("UVM_FAULTS").is_ok_and(|faults| faults == "signal")
}

/// Waits for what another thread is sure to bring about.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(300), "it never happened");
        thread::sleep(Duration::from_micros(200));
    }
}

/// `chunks` chunks on the host, in which each word holds its own index.
pub fn numbered(rt: &Runtime, chunks: usize) -> Managed<u64> {
    rt.alloc_with(chunks * WORDS, |index| index as u64).unwrap()
}

/// Whether each word still holds its own index.
pub fn is_numbered(words: &[u64]) -> bool {
    words.iter().enumerate().all(|(index, &word)| word == index as u64)
}

/// Where each chunk is, one character each: `H` for the host, a device's number, `*` for several
/// places and `.` for none.
pub fn layout(rt: &Runtime, region: impl Into<Region>) -> String {
    let letter = |chunk: &uvm_runtime::Residency| match chunk.only() {
        Some(Location::Device(device)) => char::from_digit(device as u32, 16).unwrap(),
        Some(_) => 'H',
        None if chunk.is_untouched() => '.',
        None => '*',
    };
    rt.query(region).unwrap().chunks.iter().map(letter).collect()
}

/// How many of the pages of `region` the kernel says are present. This touches none of them.
pub fn present_pages(region: impl Into<Region>) -> usize {
    let region = region.into();
    let mut pages = vec![0u8; region.bytes().div_ceil(4096)];
    let start = std::ptr::without_provenance_mut(region.address());
    // SAFETY: `pages` has a byte for each page, of any size.
    assert_eq!(unsafe { libc::mincore(start, region.bytes(), pages.as_mut_ptr()) }, 0);
    pages.iter().filter(|&&page| page & 1 == 1).count()
}
