//! A set of free addresses in which finding room takes the same time however many holes there are.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::ADDRESS_LIMIT;
use crate::{CHUNK_SIZE, Chunk, Span};

/// The nodes of a binary tree over all chunks are numbered as in a heap: the children of `n` are
/// `2n` and `2n + 1`.
const ROOT: usize = 1;
const FIRST_LEAF: usize = ADDRESS_LIMIT / CHUNK_SIZE;

/// Free chunks, kept as gaps that are as long as they can be.
#[derive(Debug, Default)]
pub(super) struct FreeRanges {
    /// By first chunk.
    gaps: BTreeMap<Chunk, Span>,
    /// For each node of the tree, the length of the longest gap that starts below it, if any does.
    longest: FxHashMap<usize, usize>,
    /// Chunks that are never joined to the one before them.
    seams: BTreeSet<Chunk>,
}

impl FreeRanges {
    /// Adds `span`, none of which is free yet.
    pub(super) fn insert(&mut self, span: Span) {
        let below = self.last_before(span.start()).filter(|gap| gap.end() == span.start());
        let below = below.filter(|_| !self.seams.contains(&span.start()));
        let above = self.gaps.get(&span.end()).filter(|_| !self.seams.contains(&span.end()));
        let (start, end) = (below.unwrap_or(span).start(), above.unwrap_or(&span).end());
        self.set_gap((start..end).into());
        if end != span.end() {
            self.set_gap(Span::new(span.end(), 0));
        }
    }

    /// Keeps gaps from growing past the ends of `span`, none of which is free yet.
    pub(super) fn fence(&mut self, span: Span) {
        self.seams.extend([span.start(), span.end()]);
    }

    /// Removes `span`, which lies within one gap.
    pub(super) fn remove(&mut self, span: Span) {
        let gap = self.last_before(span.end()).expect("the span is free");
        if span.end() < gap.end() {
            self.set_gap((span.end()..gap.end()).into());
        }
        self.set_gap((gap.start()..span.start()).into());
    }

    pub(super) fn overlaps(&self, span: Span) -> bool {
        self.last_before(span.end()).is_some_and(|gap| gap.overlaps(span))
    }

    /// The length of the longest gap.
    pub(super) fn longest(&self) -> usize {
        self.longest_below(ROOT)
    }

    /// The gaps of at least `count` chunks, from the lowest up.
    pub(super) fn fitting(&self, count: usize) -> impl Iterator<Item = Span> {
        let from = move |chunk: Chunk| self.search(ROOT, count, (chunk..END).into(), [0, 1]);
        let mut next = Chunk::containing(0);
        std::iter::from_fn(move || from(next).inspect(|gap| next = gap.end()))
    }

    /// The highest `count` consecutive free chunks that are all below `limit`.
    pub(super) fn highest(&self, count: usize, limit: Chunk) -> Option<Span> {
        // A gap that starts here and is long enough is still long enough when cut at the limit.
        let starts = Span::from(Chunk::containing(0)..limit.after(1).before(count));
        let gap = self.search(ROOT, count, starts, [1, 0])?;
        Some(Span::new(gap.end().min(limit).before(count), count))
    }

    /// The first gap below `node` that has `count` chunks and starts in `starts`, when children are
    /// visited in `order`.
    fn search(&self, node: usize, count: usize, starts: Span, order: [usize; 2]) -> Option<Span> {
        let height = FIRST_LEAF.ilog2() - node.ilog2();
        let first = Chunk::containing(((node << height) - FIRST_LEAF) * CHUNK_SIZE);
        if !starts.overlaps(Span::new(first, 1 << height))
            || self.longest_below(node) < count.max(1)
        {
            return None;
        }
        if height == 0 {
            return Some(self.gaps[&first]);
        }
        order.into_iter().find_map(|side| self.search(2 * node + side, count, starts, order))
    }

    fn last_before(&self, chunk: Chunk) -> Option<Span> {
        self.gaps.range(..chunk).next_back().map(|(_, &gap)| gap)
    }

    fn longest_below(&self, node: usize) -> usize {
        self.longest.get(&node).copied().unwrap_or(0)
    }

    /// Replaces the gap that starts where `gap` does. An empty one removes it.
    fn set_gap(&mut self, gap: Span) {
        if gap.is_empty() {
            self.gaps.remove(&gap.start());
        } else {
            self.gaps.insert(gap.start(), gap);
        }
        let (mut node, mut length) = (FIRST_LEAF + gap.start().address() / CHUNK_SIZE, gap.len());
        while node >= ROOT && self.longest_below(node) != length {
            if length == 0 {
                self.longest.remove(&node);
            } else {
                self.longest.insert(node, length);
            }
            (node, length) = (node / 2, length.max(self.longest_below(node ^ 1)));
        }
    }
}

const END: Chunk = Chunk::containing(ADDRESS_LIMIT);

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNKS: usize = 96;

    /// The gaps of a bitmap of the chunks of `all`, with a seam at `seam`.
    fn gaps_of(is_free: &[bool], all: Span, seam: Chunk) -> Vec<Span> {
        let free: Vec<Chunk> = all.iter().zip(is_free).filter(|at| *at.1).map(|at| at.0).collect();
        let runs = free.chunk_by(|&a, &b| b == a.after(1) && b != seam);
        runs.map(|run| Span::new(run[0], run.len())).collect()
    }

    #[test]
    fn it_answers_as_a_bitmap_does() {
        let middle = END.before(FIRST_LEAF / 2 + CHUNKS / 3);
        for (seed, start) in [Chunk::containing(0), middle, END.before(CHUNKS)].iter().enumerate() {
            let mut random = fastrand::Rng::with_seed(seed as u64);
            let (all, seam) = (Span::new(*start, CHUNKS), start.after(CHUNKS / 2));
            let (mut free, mut is_free) = (FreeRanges::default(), [false; CHUNKS]);
            free.fence((seam..all.end()).into());
            for _ in 0..20_000 {
                let (first, count) = (random.usize(..CHUNKS), random.usize(1..8));
                let span = Span::new(start.after(first), count).intersection(all);
                let bits = &mut is_free[first..][..span.len()];
                assert_eq!(free.overlaps(span), bits.contains(&true));
                let was_free = bits[0];
                let crosses = span.start() < seam && seam < span.end();
                if !crosses && !bits.contains(&!was_free) {
                    bits.fill(!was_free);
                    if was_free { free.remove(span) } else { free.insert(span) }
                }

                let gaps = gaps_of(&is_free, all, seam);
                assert_eq!(free.longest(), gaps.iter().map(|gap| gap.len()).max().unwrap_or(0));
                assert!(free.fitting(count).eq(gaps.iter().copied().filter(|g| g.len() >= count)));
                let bounds = Span::new(*start, random.usize(..=CHUNKS));
                let cut = gaps.iter().map(|gap| gap.intersection(bounds));
                let highest = cut.rev().find(|gap| gap.len() >= count);
                let highest = highest.map(|gap| Span::new(gap.end().before(count), count));
                assert_eq!(free.highest(count, bounds.end()), highest);
            }
            gaps_of(&is_free, all, seam).into_iter().for_each(|gap| free.remove(gap));
            assert!(free.gaps.is_empty() && free.longest.is_empty());
        }
    }
}
