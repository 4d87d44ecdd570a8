//! Counting how many ranges cover each chunk, at a cost that does not depend on their length.

use rangemap::{RangeMap, RangeSet};

use crate::{Chunk, Span};

/// A multiset of chunks.
#[derive(Debug, Default)]
pub(crate) struct Coverage {
    counts: RangeMap<Chunk, usize>,
    size: usize,
}

impl Coverage {
    /// The number of chunks that are covered at least once.
    pub(crate) fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn count(&self, chunk: Chunk) -> usize {
        self.counts.get(&chunk).copied().unwrap_or(0)
    }

    pub(crate) fn overlaps(&self, spans: impl IntoIterator<Item = Span>) -> bool {
        self.size > 0
            && spans.into_iter().any(|span| !span.is_empty() && self.counts.overlaps(&span.range()))
    }

    /// The number of `chunks` that are not covered.
    pub(crate) fn missing(&self, chunks: &RangeSet<Chunk>) -> usize {
        chunks
            .iter()
            .flat_map(|range| self.counts.gaps(range))
            .map(|gap| Span::from(gap).len())
            .sum()
    }

    pub(crate) fn spans(&self) -> impl Iterator<Item = Span> {
        self.counts.iter().map(|(range, _)| range.clone().into())
    }

    /// Covers each of `spans` once more if `change` is 1, and once less if it is -1.
    pub(crate) fn adjust(&mut self, spans: impl IntoIterator<Item = Span>, change: isize) {
        for span in spans {
            let range = &span.range();
            let clip = |piece: &std::ops::Range<Chunk>| span.intersection(piece.clone().into());
            let covered =
                self.counts.overlapping(range).map(|(piece, &count)| (clip(piece), count));
            let gaps = self.counts.gaps(range).map(|gap| (gap.into(), 0));
            for (piece, before) in covered.chain(gaps).collect::<Vec<_>>() {
                self.size += if before == 0 { piece.len() } else { 0 };
                match before.checked_add_signed(change).expect("the chunks were covered") {
                    0 => {
                        self.counts.remove(piece.range());
                        self.size -= piece.len();
                    }
                    after => self.counts.insert(piece.range(), after),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_counts_as_an_array_would(ranges in prop::collection::vec((0..12usize, 1..6usize), 1..20)) {
            let all = Span::new(Chunk::containing(0), 17);
            let (mut coverage, mut counts) = (Coverage::default(), [0usize; 17]);
            for change in [1, -1] {
                for &(start, length) in &ranges {
                    coverage.adjust([Span::new(all.start().after(start), length)], change);
                    counts[start..][..length].iter_mut().for_each(|count| *count = count.wrapping_add_signed(change));
                    prop_assert!(all.iter().map(|chunk| coverage.count(chunk)).eq(counts));
                    let covered = counts.iter().filter(|&&count| count > 0).count();
                    prop_assert_eq!((coverage.size(), coverage.missing(&[all.range()].into())), (covered, 17 - covered));
                }
            }
        }
    }
}
