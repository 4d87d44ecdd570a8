//! One actor's visit to one chunk: the reads and writes that would notice a fault in migration.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use uvm_runtime::cuda::{Function, Geometry, Params};
use uvm_runtime::{CHUNK_SIZE, Launch, Result, Stream};

/// The words in a chunk.
pub(super) const WORDS: usize = CHUNK_SIZE / 8;
/// The pages in a chunk. An actor owns a word in each, so some lie ahead of a copy and some behind.
pub(super) const PAGES: usize = CHUNK_SIZE / 4096;
const WORDS_PER_PAGE: usize = WORDS / PAGES;

/// The indices of the words in `chunks`.
pub(super) fn words(chunks: &Range<usize>) -> Range<usize> {
    chunks.start * WORDS..chunks.end * WORDS
}

/// What `word` holds after it has been written `version` times. It differs from what any other word
/// would, so that a frame at the wrong address shows too.
pub(super) fn stamp(word: &AtomicU64, version: u64) -> u64 {
    let address = std::ptr::from_ref(word).addr() as u64;
    (address | 1).wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_mul(version)
}

#[derive(Clone, Copy)]
pub(super) struct Visit<'a> {
    pub(super) chunk: &'a [AtomicU64],
    pub(super) actor: usize,
    /// How often the actor's words have been written before.
    pub(super) version: u64,
    /// How often to write them now. With none, they are only read.
    pub(super) writes: u64,
    /// For each page, the bits of the actor's word that were found wrong.
    pub(super) wrong: &'a [AtomicU64],
}

impl<'a> Visit<'a> {
    /// The actor's word in `page`.
    pub(super) fn word(&self, page: usize) -> &'a AtomicU64 {
        &self.chunk[page * WORDS_PER_PAGE + (self.actor + 8 * page) % WORDS_PER_PAGE]
    }

    /// Makes the visit to `pages`, checking each word before each write.
    pub(super) fn make(&self, pages: impl Iterator<Item = usize> + Clone) {
        for version in self.version..self.version + self.writes.max(1) {
            for page in pages.clone() {
                let word = self.word(page);
                let next = stamp(word, version + 1);
                let found = match self.writes {
                    0 => word.load(Relaxed),
                    // An exchange misses as a write. A load and a store miss as a read first.
                    _ if version % 2 == 0 => word.swap(next, Relaxed),
                    _ => (word.load(Relaxed), word.store(next, Relaxed)).0,
                };
                if found != stamp(word, version) {
                    self.wrong[page].store(found ^ stamp(word, version), Relaxed);
                }
            }
        }
    }

    /// The `Visit` of `visit.cu`.
    fn for_gpu(&self) -> GpuVisit {
        let [chunk, wrong] =
            [self.chunk, self.wrong].map(|words| words.as_ptr().expose_provenance());
        [chunk as u64, self.actor as u64, self.version, self.writes, wrong as u64]
    }
}

pub(super) type GpuVisit = [u64; 5];

/// Makes `visits` in one launch.
pub(super) fn make_on_threads(visits: &[Visit<'_>], stream: &Stream, launch: Launch) -> Result<()> {
    const GROUPS: usize = 4;
    stream.scope(|scope| {
        scope.launch_with(launch, GROUPS, move |group, ()| {
            visits.iter().for_each(|visit| visit.make((group.index()..PAGES).step_by(GROUPS)));
        });
    })
}

/// Makes `visits` in one launch of `kernel`, which is the one in `visit.cu`. The launch or a loan
/// must cover their chunks. `table` is force-host memory with room for them.
#[allow(unsafe_code)]
pub(super) fn make_on_gpu(
    visits: &[Visit<'_>],
    stream: &Stream,
    launch: Launch,
    kernel: &Function,
    table: &mut [GpuVisit],
) -> Result<()> {
    let table = &mut table[..visits.len()];
    table.iter_mut().zip(visits).for_each(|(entry, visit)| *entry = visit.for_gpu());
    let (geometry, params) =
        (Geometry::new(visits.len(), PAGES), Params::new().pointer(table.as_ptr()));
    // SAFETY: the parameter is the kernel's. It touches only force-host memory and this actor's
    // words of the chunks, which nothing else uses until it has ended.
    unsafe { stream.launch_cuda(launch, kernel, geometry, params) };
    stream.synchronize()
}
