//! How near eviction and read-ahead come to the optimum, on the orders in which programs work.

use anyhow::{Result, ensure};
use fastrand::Rng;
use uvm_runtime::internal;
use uvm_runtime::{Access, CHUNK_SIZE, DeviceKind, MIB, Region};

use super::data::{Data, WORDS};
use super::eviction::fewest_misses;
use super::{Bench, Row};

/// The pool's chunks, whatever the size of the run. Bytes are counted, so no more are needed.
const POOL: usize = 32;
/// The data's chunks.
const SIZES: [usize; 3] = [POOL * 5 / 4, POOL * 3 / 2, POOL * 2];
const PASSES: usize = 12;

/// The chunks that a program touches, in order, when it has this many.
type Pattern = fn(usize, &mut Rng) -> Vec<usize>;

const PATTERNS: [Pattern; 8] =
    [cyclic, back_and_forth, stencil, wavefront, matrix_product, table_and_scan, zipf, phases];

/// The geometric means, over all the patterns and sizes. The spread is the best and the worst one.
pub(super) fn mean(bench: &mut Bench) -> Result<Vec<Row>> {
    let (mut random, mut samples) = (Rng::with_seed(1), Vec::new());
    for size in SIZES {
        for pattern in PATTERNS {
            let touches = pattern(size, &mut random);
            let builder = internal::builder(bench.kind, POOL * CHUNK_SIZE).thrash_guard(false);
            let data = Data::new(&builder.build()?, size * CHUNK_SIZE)?;
            visit(&data, &touches)?;
            let counters = data.runtime().counters();
            ensure!(
                counters.in_place_faults + counters.bytes_in_place == 0,
                "a chunk was reached in place: {counters:?}"
            );
            let brought = counters.bytes_to_device as f64;
            let least = (fewest_misses(&touches, POOL) * CHUNK_SIZE) as f64;
            samples.push((brought / MIB as f64, least / MIB as f64));
            data.verify()?;
        }
    }
    let geometric = |values: &mut [f64]| {
        (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
    };
    Ok(vec![Row::of("MiB", "the offline optimum (Belady)", &samples, geometric)])
}

/// A kernel touches the chunks. A GPU cannot fault, so it is lent one at a time.
fn visit(data: &Data, touches: &[usize]) -> Result<()> {
    let device = data.device();
    if device.kind() != DeviceKind::Cuda {
        let kernel = || touches.iter().for_each(|&chunk| data.touch(chunk));
        return Ok(data.stream.scope(|scope| scope.launch(1, |_, ()| kernel())).map(drop)?);
    }
    ensure!(device.extent() == CHUNK_SIZE, "the optimum assumes extents of one chunk");
    let region = |chunk: usize| Region::of(&data.words[chunk * WORDS..][..WORDS]);
    Ok(touches.iter().try_for_each(|&at| device.lend(&[(region(at), Access::Write)]).map(drop))?)
}

fn cyclic(size: usize, _: &mut Rng) -> Vec<usize> {
    (0..PASSES).flat_map(|_| 0..size).collect()
}

fn back_and_forth(size: usize, _: &mut Rng) -> Vec<usize> {
    (0..PASSES / 2).flat_map(|_| (0..size).chain((0..size).rev())).collect()
}

/// Each row of one array is made from three of the other, and then the two change places.
fn stencil(size: usize, _: &mut Rng) -> Vec<usize> {
    let rows = size / 2;
    let sweep = |from: usize, to: usize| {
        let touches = move |row: usize| {
            [from + row.saturating_sub(1), from + row, from + (rows - 1).min(row + 1), to + row]
        };
        (0..rows).flat_map(touches)
    };
    (0..PASSES / 2).flat_map(|_| sweep(0, rows).chain(sweep(rows, 0))).collect()
}

/// Each tile of a grid is made from those above it and to its left, diagonal by diagonal.
fn wavefront(size: usize, _: &mut Rng) -> Vec<usize> {
    let width = (size as f64).sqrt().round() as usize;
    let mut tiles: Vec<_> = (0..size / width * width).collect();
    tiles.sort_by_key(|tile| tile / width + tile % width);
    let touches = |tile: usize| {
        let left = (!tile.is_multiple_of(width)).then(|| tile - 1);
        [tile.checked_sub(width), left, Some(tile)].into_iter().flatten()
    };
    tiles.into_iter().flat_map(touches).collect::<Vec<_>>().repeat(PASSES)
}

fn matrix_product(size: usize, _: &mut Rng) -> Vec<usize> {
    let side = (size as f64 / 3.0).sqrt().round() as usize;
    let depth = (size - side * side) / (2 * side);
    let (b, c) = (side * depth, 2 * side * depth);
    let tile = |at: usize| {
        (0..depth).flat_map(move |k| [at / side * depth + k, b + k * side + at % side, c + at])
    };
    (0..side * side).flat_map(tile).collect::<Vec<_>>().repeat(PASSES / 3)
}

/// A scan looks up two entries of a table, of half a pool, for each of its chunks.
fn table_and_scan(size: usize, random: &mut Rng) -> Vec<usize> {
    let scan = (0..PASSES).flat_map(|_| POOL / 2..size);
    scan.flat_map(|chunk| [chunk, random.usize(..POOL / 2), random.usize(..POOL / 2)]).collect()
}

/// The chunk of rank `n` is touched in proportion to `1 / n`.
fn zipf(size: usize, random: &mut Rng) -> Vec<usize> {
    let mut ranked: Vec<_> = (0..size).collect();
    random.shuffle(&mut ranked);
    let add = |sum: &mut f64, rank: usize| {
        *sum += 1.0 / rank as f64;
        Some(*sum)
    };
    let sums: Vec<f64> = (1..=size).scan(0.0, add).collect();
    let touch = |_| {
        let point = random.f64() * sums[size - 1];
        ranked[sums.partition_point(|&sum| sum < point)]
    };
    (0..60 * POOL).map(touch).collect()
}

/// Sweeps of everything, then of a part that fits, then random touches of another such part.
fn phases(size: usize, random: &mut Rng) -> Vec<usize> {
    const PART: usize = POOL * 3 / 4;
    let mut touches = Vec::new();
    for _ in 0..2 {
        let [swept, probed] = [(); 2].map(|()| random.usize(..=size - PART));
        touches.extend((0..4).flat_map(|_| 0..size));
        touches.extend((0..8).flat_map(|_| swept..swept + PART));
        touches.extend((0..8 * PART).map(|_| probed + random.usize(..PART)));
    }
    touches
}
