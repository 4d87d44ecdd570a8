//! Packing small blocks into chunks. This is arithmetic on addresses, and never touches them.
//!
//! A chunk is 32 *pages*. A *slab* is a run of pages in one chunk, cut into blocks of one size. A
//! block is *live* until the program frees it, and *taken* until it may be handed out again.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::{CHUNK_SIZE, KIB};

/// The largest request that shares a chunk.
pub const LARGEST: usize = CHUNK_SIZE / 2;

const PAGES: u32 = u32::BITS;
const PAGE: usize = CHUNK_SIZE / PAGES as usize;

/// The size of the block that serves a request. Slabs start on pages, so a block is aligned to
/// every power of two that divides its size.
fn block_size(bytes: usize) -> usize {
    match bytes {
        0..=256 => bytes.max(1).next_multiple_of(16),
        _ => bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(256)),
    }
}

/// How many pages a slab of blocks of `size` has. Large blocks fill theirs exactly.
fn slab_pages(size: usize) -> u32 {
    if size <= 8 * KIB { 1 } else { (size >> size.trailing_zeros().min(PAGE.ilog2())) as u32 }
}

/// The chunk that `address` lies in, and the number of its page there.
fn locate(address: usize) -> (usize, u32) {
    (address - address % CHUNK_SIZE, (address % CHUNK_SIZE / PAGE) as u32)
}

/// Which pages of a chunk are in slabs. Each field has a bit for each page.
#[derive(Clone, Copy, Debug, Default)]
struct Pages {
    used: u32,
    /// The first page of each slab.
    first: u32,
}

impl Pages {
    fn mask(first: u32, count: u32) -> u32 {
        u32::MAX >> (PAGES - count) << first
    }

    /// The length of the longest run of unused pages.
    fn room(self) -> u32 {
        let shorten = |&runs: &u32| Some(runs & (runs >> 1));
        std::iter::successors(Some(!self.used), shorten).take_while(|&runs| runs != 0).count()
            as u32
    }
}

/// The state of 64 blocks of a slab, with a bit for each.
#[derive(Clone, Copy, Debug, Default)]
struct Row {
    taken: u64,
    live: u64,
}

#[derive(Debug)]
struct Slab {
    start: usize,
    size: usize,
    capacity: usize,
    taken: usize,
    rows: Vec<Row>,
    /// Every row before this one is full.
    first_open_row: usize,
}

impl Slab {
    /// Takes the lowest block that is available. There is one.
    fn take(&mut self) -> usize {
        while self.rows[self.first_open_row].taken == u64::MAX {
            self.first_open_row += 1;
        }
        let row = &mut self.rows[self.first_open_row];
        let bit = row.taken.trailing_ones() as usize;
        row.taken |= 1 << bit;
        row.live |= 1 << bit;
        self.taken += 1;
        self.start + (self.first_open_row * 64 + bit) * self.size
    }

    /// The number of the block that `address` lies in. Dividing 32 bits is faster than 64.
    fn index(&self, address: usize) -> usize {
        ((address - self.start) as u32 / self.size as u32) as usize
    }
}

/// The blocks in a set of chunks.
#[derive(Debug, Default)]
pub struct Blocks {
    chunks: FxHashMap<usize, Pages>,
    /// Every chunk, after the length of its longest run of unused pages.
    by_room: BTreeSet<(u32, usize)>,
    slabs: FxHashMap<usize, Slab>,
    /// For each block size, the slabs that have a block available.
    open: BTreeMap<usize, BTreeSet<usize>>,
}

impl Blocks {
    /// Adds the empty chunk that starts at `chunk`.
    pub fn add_chunk(&mut self, chunk: usize) {
        self.chunks.insert(chunk, Pages::default());
        self.by_room.insert((PAGES, chunk));
    }

    /// Takes a block for at most [`LARGEST`] bytes, or returns none if that needs another chunk.
    pub fn take(&mut self, bytes: usize) -> Option<usize> {
        let size = block_size(bytes);
        let start = match self.open.get(&size).and_then(BTreeSet::first) {
            Some(&start) => start,
            None => self.add_slab(size)?,
        };
        let slab = self.slabs.get_mut(&start).expect("an open slab exists");
        let block = slab.take();
        if slab.taken == slab.capacity {
            self.open.entry(size).or_default().remove(&start);
        }
        Some(block)
    }

    /// The live block that `address` lies in.
    pub(super) fn live(&mut self, address: usize) -> Option<Range<usize>> {
        let slab = self.slab(address)?;
        let index = slab.index(address);
        let start = slab.start + index * slab.size;
        (slab.rows.get(index / 64)?.live >> (index % 64) & 1 == 1).then(|| start..start + slab.size)
    }

    /// Ends the life of the block at `block`, which stays taken.
    pub(super) fn retire(&mut self, block: usize) {
        let slab = self.slab(block).expect("the block is taken");
        let index = slab.index(block);
        slab.rows[index / 64].live &= !(1 << (index % 64));
    }

    /// Makes the taken block at `block` available. If that leaves two chunks empty, one stays as a
    /// spare, and the other is removed and returned.
    #[must_use]
    pub fn release(&mut self, block: usize) -> Option<usize> {
        let slab = self.slab(block).expect("the block is taken");
        let index = slab.index(block);
        let row = &mut slab.rows[index / 64];
        row.taken &= !(1 << (index % 64));
        row.live &= row.taken;
        slab.first_open_row = slab.first_open_row.min(index / 64);
        slab.taken -= 1;

        let Slab { start, size, taken, capacity, .. } = *slab;
        if taken == 0 {
            return self.remove_slab(start, size);
        }
        if taken + 1 == capacity {
            self.open.entry(size).or_default().insert(start);
        }
        None
    }

    fn slab(&mut self, address: usize) -> Option<&mut Slab> {
        let (chunk, page) = locate(address);
        let pages = self.chunks.get(&chunk).filter(|pages| pages.used >> page & 1 == 1)?;
        let first = (pages.first & Pages::mask(0, page + 1)).ilog2() as usize;
        self.slabs.get_mut(&(chunk + first * PAGE))
    }

    /// Starts a slab in the fullest chunk that has room for it.
    fn add_slab(&mut self, size: usize) -> Option<usize> {
        let count = slab_pages(size);
        let &(_, chunk) = self.by_room.range((count, 0)..).next()?;
        let Pages { used, first } = self.chunks[&chunk];
        let page = (0..=PAGES - count).find(|&page| used & Pages::mask(page, count) == 0)?;
        let pages = Pages { used: used | Pages::mask(page, count), first: first | 1 << page };
        self.set_pages(chunk, pages);

        let (start, capacity) = (chunk + page as usize * PAGE, count as usize * PAGE / size);
        let rows = vec![Row::default(); capacity.div_ceil(64)];
        self.slabs.insert(start, Slab { start, size, capacity, taken: 0, rows, first_open_row: 0 });
        self.open.entry(size).or_default().insert(start);
        Some(start)
    }

    fn remove_slab(&mut self, start: usize, size: usize) -> Option<usize> {
        self.slabs.remove(&start);
        self.open.entry(size).or_default().remove(&start);
        let (chunk, page) = locate(start);
        let (Pages { used, first }, kept) =
            (self.chunks[&chunk], !Pages::mask(page, slab_pages(size)));
        self.set_pages(chunk, Pages { used: used & kept, first: first & kept });

        let &(_, surplus) = self.by_room.range((PAGES, 0)..).nth(1)?;
        self.by_room.remove(&(PAGES, surplus));
        self.chunks.remove(&surplus);
        Some(surplus)
    }

    fn set_pages(&mut self, chunk: usize, pages: Pages) {
        let before = self.chunks.insert(chunk, pages).expect("the chunk was added");
        self.by_room.remove(&(before.room(), chunk));
        self.by_room.insert((pages.room(), chunk));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    /// [`Blocks`], beside a plain list of what it should contain.
    #[derive(Default)]
    struct Model {
        blocks: Blocks,
        chunks: BTreeSet<usize>,
        /// The end of each block that is taken, by its start.
        taken: BTreeMap<usize, usize>,
    }

    impl Model {
        fn take(&mut self, bytes: usize) -> usize {
            let start = self.blocks.take(bytes).unwrap_or_else(|| {
                let mut chunks = (1..).map(|number| number * CHUNK_SIZE);
                self.blocks.add_chunk(chunks.find(|&chunk| self.chunks.insert(chunk)).unwrap());
                self.blocks.take(bytes).expect("an empty chunk has room for any block")
            });
            let block = self.blocks.live(start + bytes.saturating_sub(1)).unwrap();
            assert_eq!(block.start, start);
            assert_eq!(locate(start).0, locate(block.end - 1).0);
            assert!(self.chunks.contains(&locate(start).0));
            let below = self.taken.range(..block.end).next_back();
            assert!(below.is_none_or(|(_, &end)| end <= start), "{block:x?} overlaps {below:x?}");
            self.taken.insert(start, block.end);
            start
        }

        fn release(&mut self, start: usize) {
            self.taken.remove(&start);
            if let Some(chunk) = self.blocks.release(start) {
                assert!(self.chunks.remove(&chunk));
                assert_eq!(self.taken.range(chunk..chunk + CHUNK_SIZE).next(), None);
            }
            assert_eq!(self.blocks.live(start), None);
        }
    }

    fn sizes() -> impl Strategy<Value = usize> {
        (0..=LARGEST.ilog2()).prop_flat_map(|bits| 0..=1usize << bits)
    }

    proptest! {
        #[test]
        fn blocks_never_overlap_and_all_chunks_but_one_come_back(
            steps in prop::collection::vec((0..4, sizes(), 1..100usize, any::<Index>()), 1..100),
        ) {
            let (mut model, mut live, mut retired) = (Model::default(), Vec::new(), Vec::new());
            for (step, bytes, count, index) in steps {
                for _ in 0..count {
                    match step {
                        0 | 1 => live.push(model.take(bytes)),
                        2 if !live.is_empty() => {
                            let block = live.swap_remove(index.index(live.len()));
                            model.blocks.retire(block);
                            prop_assert_eq!(model.blocks.live(block), None);
                            retired.push(block);
                        }
                        _ => retired.pop().into_iter().for_each(|block| model.release(block)),
                    }
                }
            }
            for &block in &live {
                prop_assert_eq!(model.blocks.live(block), Some(block..model.taken[&block]));
            }
            live.into_iter().chain(retired).for_each(|block| model.release(block));
            prop_assert!(model.chunks.len() <= 1 && model.blocks.slabs.is_empty());
        }

        #[test]
        fn blocks_are_aligned_and_waste_little(bytes in sizes()) {
            let mut model = Model::default();
            let natural = if bytes >= 256 { 256 } else { 1 << bytes.max(1).trailing_zeros() };
            for _ in 0..70 {
                prop_assert_eq!(model.take(bytes) % natural.max(16), 0);
            }
            let slack = if bytes <= 256 { 16 } else { (bytes / 4).max(255) };
            prop_assert!(block_size(bytes) <= bytes + slack);
        }
    }

    #[test]
    fn blocks_fill_their_chunks_and_holes_are_used_first() {
        let mut model = Model::default();
        let blocks: Vec<_> = (0..3 * CHUNK_SIZE / 64).map(|_| model.take(64)).collect();
        blocks.iter().step_by(3).for_each(|&block| model.release(block));
        blocks.iter().step_by(3).for_each(|&block| assert_eq!(model.take(64), block));
        assert_eq!(model.chunks.len(), 3);
    }

    #[test]
    fn the_unused_end_of_a_slab_is_not_a_block() {
        let mut model = Model::default();
        let blocks: Vec<_> = (0..PAGE / 48).map(|_| model.take(48)).collect();
        assert_eq!(model.blocks.live(blocks[0] + PAGE - 1), None);
        assert_eq!(model.blocks.live(blocks[0] + PAGE), None);
    }
}
