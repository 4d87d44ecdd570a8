//! The figures of the closing line of `uvm exec`.

#![allow(unsafe_code)]

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fmt, io};

use uvm::Bytes;

/// What overflowing has cost, in all the processes of one `uvm exec`. It lives in a file that they
/// map, so it is complete however they end.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Tally {
    /// The most bytes that any process had beyond the GPU's share.
    peak: AtomicU64,
    /// Bytes and nanoseconds.
    moved: [AtomicU64; 2],
    in_place: [AtomicU64; 2],
}

impl Tally {
    /// The tally in `file`, which is empty or has been one before. It stays mapped for good.
    pub fn in_file(file: &File) -> io::Result<&'static Self> {
        file.set_len(size_of::<Self>() as u64)?;
        let mapping = Box::leak(Box::new(memmap2::MmapRaw::map_raw(file)?));
        // SAFETY: the mapping is aligned and long enough, and any bytes are a set of atomics.
        Ok(unsafe { &*mapping.as_ptr().cast() })
    }

    /// Notes that `bytes` do not fit now.
    pub fn overflowing(&self, bytes: usize) {
        self.peak.fetch_max(bytes as u64, Ordering::Relaxed);
    }

    /// Notes that `bytes` have crossed the link to change sides.
    pub fn moved(&self, bytes: usize, took: Duration) {
        add(&self.moved, bytes, took);
    }

    /// Notes that a kernel reaches `bytes` on the host.
    pub fn in_place(&self, bytes: usize, took: Duration) {
        add(&self.in_place, bytes, took);
    }

    /// Whether anything did not fit.
    pub fn has_overflowed(&self) -> bool {
        self.peak.load(Ordering::Relaxed) > 0
    }
}

fn add([total, time]: &[AtomicU64; 2], bytes: usize, took: Duration) {
    total.fetch_add(bytes as u64, Ordering::Relaxed);
    time.fetch_add(took.as_nanos() as u64, Ordering::Relaxed);
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = |count: &AtomicU64| Bytes(count.load(Ordering::Relaxed) as usize);
        let seconds = |nanos: &AtomicU64| nanos.load(Ordering::Relaxed) as f64 / 1e9;
        write!(
            f,
            "up to {} did not fit on the GPU. Moving {} took {:.2} s, and kernels spent about {:.2} s \
             reaching {} on the host",
            bytes(&self.peak),
            bytes(&self.moved[0]),
            seconds(&self.moved[1]),
            seconds(&self.in_place[1]),
            bytes(&self.in_place[0]),
        )
    }
}
