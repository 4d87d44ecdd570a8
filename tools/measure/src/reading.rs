//! What the kernel that reads rows should find.

use super::data::pattern;

/// The words that a warp reads at once.
const ROW: usize = 64;

/// What one launch of the kernel `add_rows` reads: as many rows as the data has.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub(super) rows: usize,
    pub(super) at_random: bool,
    /// The sum of the words that it reads.
    pub(super) sum: u64,
}

impl Reading {
    /// A reading of the first `bytes` bytes of the [`pattern`].
    pub(super) fn new(bytes: usize, at_random: bool) -> Self {
        let rows = bytes / 8 / ROW;
        let row = |read| if at_random { random_row(read, rows) } else { read };
        let words = (0..rows).map(row).flat_map(|row| row * ROW..(row + 1) * ROW);
        Self { rows, at_random, sum: words.map(pattern).fold(0, u64::wrapping_add) }
    }

    pub(super) fn bytes(self) -> usize {
        self.rows * ROW * 8
    }
}

/// The row that a random read takes. It must agree with `kernels.cu`.
fn random_row(read: usize, rows: usize) -> usize {
    let bits = (read + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let bits = (bits ^ (bits >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    ((bits >> 32) * rows) >> 32
}
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_reads_spread_evenly_and_do_not_follow_each_other() {
        let (rows, mut quarters) = (1 << 16, [0usize; 4]);
        let taken: Vec<usize> = (0..rows).map(|read| random_row(read, rows)).collect();
        taken.iter().for_each(|row| quarters[row * 4 / rows] += 1);
        assert!(quarters.iter().all(|count| count.abs_diff(rows / 4) < rows / 100), "{quarters:?}");
        assert!(taken.windows(2).filter(|pair| pair[0].abs_diff(pair[1]) < 8).count() < 64);
    }
}
