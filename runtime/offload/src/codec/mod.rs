//! Packing 16-bit numbers without loss, in a form that a GPU unpacks as fast as it copies.
//!
//! Rotated left by one bit, a floating-point number has its exponent in its high byte. In a model's
//! weights that byte takes few values, so it is replaced by a *code* of some *width*: the index of
//! one of the commonest values, or all ones for an *escape*, whose byte is kept apart. The low byte
//! stays as it is. A bfloat16 weight then takes about 70% of its size, and a float16 one about 90%.
//!
//! An array is cut into *pieces* of [`PIECE`] bytes. Each is packed by itself, and they lie a fixed
//! *stride* apart, so any run of them can be unpacked alone. A piece has, in this order:
//!
//! | Bytes | What |
//! |---|---|
//! | 127, and 1 | The high byte for each code, and the width |
//! | 4 for each block, padded to 16 | The index of the block's first escape |
//! | 1,024 + 128 × width for each block | Its low bytes, and then a *plane* for each bit of the codes |
//! | The rest | The escapes |
//!
//! A *block* is 1,024 numbers, which one warp unpacks. Each of its 32 *lanes* has four runs of eight
//! numbers, and one word of each plane. The escapes are in the order of the lanes.

mod unpacker;

use std::array;
use std::cmp::Reverse;

use rayon::prelude::*;

pub(crate) use self::unpacker::JOBS;
pub use self::unpacker::{Job, Unpacker};

/// The bytes of an array that are packed together.
pub const PIECE: usize = 1 << 20;
/// Unpacking writes a multiple of this many bytes.
pub const BLOCK_BYTES: usize = 2 * BLOCK;

const BLOCK: usize = 1024;
const LANES: usize = 32;
const PER_LANE: usize = BLOCK / LANES;
const HEADER: usize = 128;
const PLANE: usize = 4 * LANES;
const ALIGNMENT: usize = 16;

/// Where the `nth` number of `lane` is in its block.
fn place(lane: usize, nth: usize) -> usize {
    nth / 8 * (8 * LANES) + lane * 8 + nth % 8
}

/// Which bit of a plane's word belongs to a lane's `nth` number. One shift and one mask then give a
/// GPU the bits of four neighbours, each in a byte of its own.
fn bit(nth: usize) -> usize {
    nth % 4 * 8 + nth / 4
}

fn split(number: u16) -> [u8; 2] {
    number.rotate_left(1).to_le_bytes()
}

/// Where the parts of one piece are.
#[derive(Clone, Copy, Debug)]
struct Layout {
    blocks: usize,
    width: usize,
}

impl Layout {
    fn escape(self) -> usize {
        (1 << self.width) - 1
    }

    /// Where the low bytes of `block` begin. After the last block come the escapes.
    fn record(self, block: usize) -> usize {
        let index = (4 * self.blocks).next_multiple_of(ALIGNMENT);
        HEADER + index + block * (BLOCK + self.width * PLANE)
    }

    fn word(self, block: usize, plane: usize, lane: usize) -> usize {
        self.record(block) + BLOCK + plane * PLANE + 4 * lane
    }
}

/// The best way to pack one piece.
struct Coding {
    layout: Layout,
    /// All high bytes, the commonest first.
    ranked: [u8; 256],
    size: usize,
}

impl Coding {
    fn of(numbers: &[u16]) -> Self {
        let mut counts = [0usize; 256];
        numbers.iter().for_each(|&number| counts[usize::from(split(number)[1])] += 1);
        let mut ranked = array::from_fn(|high| high as u8);
        ranked.sort_by_key(|&high| Reverse(counts[usize::from(high)]));
        let with_width = |width| {
            let layout = Layout { blocks: numbers.len().div_ceil(BLOCK), width };
            let escapes = ranked[layout.escape()..].iter().map(|&high| counts[usize::from(high)]);
            Self { layout, ranked, size: layout.record(layout.blocks) + escapes.sum::<usize>() }
        };
        (1..8).map(with_width).min_by_key(|coding| coding.size).expect("there are widths")
    }
}

/// The least stride at which [`pack`] can put the pieces of `numbers`.
pub fn stride(numbers: &[u16]) -> usize {
    let sizes = numbers.par_chunks(PIECE / 2).map(|piece| Coding::of(piece).size);
    sizes.max().unwrap_or(0).next_multiple_of(ALIGNMENT)
}

/// The packed size of `numbers`, with their pieces `stride` apart.
pub fn packed_size(numbers: &[u16], stride: usize) -> usize {
    let last = numbers.chunks(PIECE / 2).enumerate().next_back();
    last.map_or(0, |(before, last)| before * stride + Coding::of(last).size)
}

/// Packs `numbers` into `packed`, which has their [`packed_size`].
pub fn pack(numbers: &[u16], stride: usize, packed: &mut [u8]) {
    assert!(packed.len() >= packed_size(numbers, stride), "there is no room for the last piece");
    let pieces = numbers.par_chunks(PIECE / 2).zip(packed.par_chunks_mut(stride));
    pieces.for_each(|(numbers, packed)| pack_piece(numbers, packed));
}

/// Fills `numbers`, which is whole blocks, from the pieces that begin with `packed`. It ends where
/// a piece does.
pub fn unpack(packed: &[u8], stride: usize, numbers: &mut [u16]) {
    let pieces = numbers.par_chunks_mut(PIECE / 2).enumerate();
    pieces.for_each(|(index, numbers)| unpack_piece(&packed[index * stride..], numbers));
}

fn pack_piece(numbers: &[u16], packed: &mut [u8]) {
    let Coding { layout, ranked, .. } = Coding::of(numbers);
    let mut codes = [0; 256];
    for (rank, &high) in ranked.iter().enumerate() {
        codes[usize::from(high)] = rank.min(layout.escape()) as u32;
    }
    packed[..HEADER].copy_from_slice(&ranked[..HEADER]);
    packed[HEADER - 1] = layout.width as u8;

    let (first_escape, mut escapes) = (layout.record(layout.blocks), 0);
    for (block, numbers) in numbers.chunks(BLOCK).enumerate() {
        write_word(packed, HEADER + 4 * block, escapes as u32);
        let record = layout.record(block);
        for lane in 0..LANES {
            let mut own = [0; PER_LANE];
            for nth in 0..PER_LANE {
                let number = numbers.get(place(lane, nth));
                let [low, high] = number.map_or([0, ranked[0]], |&number| split(number));
                packed[record + place(lane, nth)] = low;
                own[bit(nth)] = codes[usize::from(high)];
                if own[bit(nth)] as usize == layout.escape() {
                    packed[first_escape + escapes] = high;
                    escapes += 1;
                }
            }
            for plane in 0..layout.width {
                let bits = own.iter().enumerate().map(|(bit, code)| (code >> plane & 1) << bit);
                write_word(packed, layout.word(block, plane, lane), bits.sum());
            }
        }
    }
}

fn unpack_piece(packed: &[u8], numbers: &mut [u16]) {
    let layout = Layout { blocks: numbers.len() / BLOCK, width: packed[HEADER - 1].into() };
    for (block, numbers) in numbers.chunks_exact_mut(BLOCK).enumerate() {
        let mut escape =
            layout.record(layout.blocks) + read_word(packed, HEADER + 4 * block) as usize;
        let lows = &packed[layout.record(block)..][..BLOCK];
        for lane in 0..LANES {
            let mut quads = [0u32; PER_LANE / 4];
            for plane in 0..layout.width {
                let word = read_word(packed, layout.word(block, plane, lane));
                for (shift, quad) in quads.iter_mut().enumerate() {
                    *quad |= (word >> shift & 0x0101_0101) << plane;
                }
            }
            for (nth, code) in quads.into_iter().flat_map(u32::to_le_bytes).enumerate() {
                let is_escape = usize::from(code) == layout.escape();
                let high = packed[if is_escape { escape } else { code.into() }];
                escape += usize::from(is_escape);
                let at = place(lane, nth);
                numbers[at] = u16::from_le_bytes([lows[at], high]).rotate_right(1);
            }
        }
    }
}

fn write_word(packed: &mut [u8], at: usize, word: u32) {
    packed[at..][..4].copy_from_slice(&word.to_le_bytes());
}

fn read_word(packed: &[u8], at: usize) -> u32 {
    bytemuck::pod_read_unaligned(&packed[at..][..4])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Checks that each run of pieces comes back, and returns the share of their size that they took.
    fn round_trip(numbers: &[u16]) -> f64 {
        let stride = stride(numbers);
        let mut packed = vec![0xAA; packed_size(numbers, stride)];
        pack(numbers, stride, &mut packed);
        for first in 0..numbers.len().div_ceil(PIECE / 2) {
            let expected = &numbers[first * PIECE / 2..];
            let mut unpacked = vec![0; expected.len().next_multiple_of(BLOCK)];
            unpack(&packed[first * stride..], stride, &mut unpacked);
            assert!(unpacked[..expected.len()] == *expected);
        }
        packed.len() as f64 / size_of_val(numbers) as f64
    }

    /// About normally distributed, in bfloat16.
    fn weights(count: usize, random: &mut fastrand::Rng) -> Vec<u16> {
        let mut weight = || (0..4).map(|_| random.f32() - 0.5).sum::<f32>() / 30.0;
        (0..count).map(|_| (weight().to_bits() >> 16) as u16).collect()
    }

    #[test]
    fn weights_shrink_and_noise_does_not() {
        let mut random = fastrand::Rng::with_seed(1);
        assert!(round_trip(&weights(3 * PIECE / 2 + 5, &mut random)) < 0.71);
        assert!(round_trip(&Vec::from_iter((0..PIECE).map(|_| random.u16(..)))) > 1.0);
    }

    #[test]
    fn every_pattern_comes_back_at_every_width() {
        let mut random = fastrand::Rng::with_seed(2);
        for width in 1..8 {
            let common = |_| u16::from_le_bytes([7, random.u8(..(1 << width) - 1)]).rotate_right(1);
            let mut numbers = Vec::from_iter((0..=u16::MAX).chain((0..400_000).map(common)));
            random.shuffle(&mut numbers);
            assert_eq!(Coding::of(&numbers).layout.width, width);
            round_trip(&numbers);
        }
    }

    proptest! {
        #[test]
        fn any_numbers_come_back(
            mask: u16,
            numbers in prop::collection::vec((any::<u16>(), prop::bool::weighted(0.1)), 1..5000),
        ) {
            let narrowed = |&(number, is_rare)| if is_rare { number } else { number & mask };
            round_trip(&Vec::from_iter(numbers.iter().map(narrowed)));
        }
    }
}
