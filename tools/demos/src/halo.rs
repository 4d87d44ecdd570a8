//! A stencil split across PEs.
//!
//! Heat spreads over a square plate with cold edges. The PEs form a grid, and each keeps one block
//! of the plate on its own device. A sweep reads the neighbours' edges from the symmetric heap and
//! writes its own there, so the blocks never come back to the host. Heat is an integer, which makes
//! every sum the same however the plate is cut.

mod gpu;

use std::mem;
use std::ops::Range;

use anyhow::{Context as _, Result, ensure};
use uvm_runtime::team::{Config, Context, Op, Sharing, Slot, Symmetric, Team, World};
use uvm_runtime::{DeviceKind, Launch, Managed, Stream};

use crate::{Demo, Outcome, items_in};

const SWEEPS: usize = 8;
/// The rows that are checked at a time.
const BAND: usize = 128;

/// A block's sides, in the order that their edges have in the heap. Opposites differ in bit 0.
const NORTH: usize = 0;
const SOUTH: usize = 1;
const WEST: usize = 2;
const EAST: usize = 3;

fn first_heat(y: usize, x: usize) -> u32 {
    ((y * 31 + x * 17) % 4093 * ((x ^ y) % 1021)) as u32
}

fn diffuse(centre: u32, around: [u32; 4]) -> u32 {
    (4 * centre + around.iter().sum::<u32>()) / 8
}

/// One of the two directions of the grid: this PE's team along it, and its share of the plate.
struct Axis {
    team: Team,
    context: Context,
    rank: usize,
    pes: usize,
    cells: Range<usize>,
}

impl Axis {
    fn new(team: Team, side: usize) -> Result<Self> {
        let (rank, pes) = team.my_pe().zip(team.n_pes()).context("a PE is outside the grid")?;
        ensure!(side >= pes, "{side} cells cannot be cut in {pes}: choose a larger --size");
        let cells = rank * side / pes..(rank + 1) * side / pes;
        Ok(Self { team, context: team.create_context(Sharing::Shareable)?, rank, pes, cells })
    }
}

/// The four edges of a block, each with room for a whole side of the plate.
struct Edges(Symmetric<u32>);

impl Edges {
    fn of(&self, side: usize) -> &[Slot<u32>] {
        let len = self.0.len() / 4;
        &self.0[side * len..][..len]
    }
}

/// This PE's part of the plate.
struct Block {
    across: Axis,
    down: Axis,
    old: Managed<u32>,
    new: Managed<u32>,
    /// The cells just outside the block. Those beyond the plate stay 0.
    halo: Edges,
    /// The cells just inside it.
    rim: Edges,
}

impl Block {
    fn new(demo: &Demo<'_>, world: World, side: usize) -> Result<Self> {
        let pes = world.n_pes();
        let xrange = (1..pes).find(|x| x * x >= pes && pes.is_multiple_of(*x)).unwrap_or(pes);
        let one = Config::new().with_contexts(1);
        let (row, column) = Team::WORLD.split_2d(xrange, one, one)?;
        let (across, down) = (Axis::new(row, side)?, Axis::new(column, side)?);

        let (width, height) = (across.cells.len(), down.cells.len());
        let heat = |at| first_heat(down.cells.start + at / width, across.cells.start + at % width);
        let old = demo.runtime.alloc_with(width * height, heat)?;
        let new = demo.runtime.zeroed(old.len())?;
        demo.runtime.set_name(&old, "even sweeps")?;
        demo.runtime.set_name(&new, "odd sweeps")?;
        let (halo, rim) = (Edges(world.alloc(4 * side)?), Edges(world.alloc(4 * side)?));
        old.chunks(width).enumerate().for_each(|(y, row)| note_rim(&rim, y, height, row));
        Ok(Self { across, down, old, new, halo, rim })
    }

    /// Sends each edge of the rim to the halo of the neighbour on that side.
    fn exchange(&self) -> Result<()> {
        // Every neighbour must have finished with its halo.
        Team::WORLD.sync()?;
        let (width, height) = (self.across.cells.len(), self.down.cells.len());
        for (side, axis, step, len) in [
            (NORTH, &self.down, -1, width),
            (SOUTH, &self.down, 1, width),
            (WEST, &self.across, -1, height),
            (EAST, &self.across, 1, height),
        ] {
            if let Some(pe) = axis.rank.checked_add_signed(step).filter(|&pe| pe < axis.pes) {
                axis.context.put(&self.halo.of(side ^ 1)[..len], &self.rim.of(side)[..len], pe)?;
            }
        }
        Ok(Team::WORLD.barrier()?)
    }

    fn sweep_on_threads(&mut self, stream: &Stream) -> Result<()> {
        let (width, height) = (self.across.cells.len(), self.down.cells.len());
        let (halo, rim) = (&self.halo, &self.rim);
        stream.scope(|s| {
            let mut new = s.lend(&mut self.new);
            let args = (&self.old, new.tiles(width));
            s.launch_with(Launch::named("halo"), args, move |group, (old, row)| {
                let y = group.index();
                let outside = |side, index: usize| halo.of(side)[index].load();
                for (x, cell) in row.iter_mut().enumerate() {
                    let at = y * width + x;
                    let around = [
                        if y > 0 { old[at - width] } else { outside(NORTH, x) },
                        if y + 1 < height { old[at + width] } else { outside(SOUTH, x) },
                        if x > 0 { old[at - 1] } else { outside(WEST, y) },
                        if x + 1 < width { old[at + 1] } else { outside(EAST, y) },
                    ];
                    *cell = diffuse(old[at], around);
                }
                note_rim(rim, y, height, row);
            });
        })?;
        Ok(())
    }

    /// The heat in the whole plate, and in its hottest row.
    fn measure(&self) -> Result<(u64, u64)> {
        let rows = self.old.chunks(self.across.cells.len());
        let mut rows: Vec<u64> = rows.map(|row| row.iter().copied().map(u64::from).sum()).collect();
        self.across.team.reduce(Op::Sum, &mut rows)?;
        let (mut total, mut most) = ([rows.iter().sum()], [rows.into_iter().max().unwrap_or(0)]);
        self.down.team.reduce(Op::Sum, &mut total)?;
        self.down.team.reduce(Op::Max, &mut most)?;
        Ok((total[0], most[0]))
    }

    /// Whether the block is what the host gets without the other PEs.
    fn is_right(&self, side: usize) -> bool {
        let (columns, width) = (&self.across.cells, self.across.cells.len());
        self.down
            .cells
            .clone()
            .step_by(BAND)
            .zip(self.old.chunks(BAND * width))
            .all(|(y, band)| band == work_out(y..y + band.len() / width, columns.clone(), side))
    }
}

/// Copies to `rim` the cells of a block's row `y` that lie on its edges.
fn note_rim(rim: &Edges, y: usize, height: usize, row: &[u32]) {
    rim.of(WEST)[y].store(row[0]);
    rim.of(EAST)[y].store(row[row.len() - 1]);
    for (side, _) in [(NORTH, 0), (SOUTH, height - 1)].into_iter().filter(|&(_, edge)| edge == y) {
        rim.of(side).iter().zip(row).for_each(|(slot, &heat)| slot.store(heat));
    }
}

/// Works out part of the plate afresh. Only the cells within [`SWEEPS`] of it can have reached it.
fn work_out(rows: Range<usize>, columns: Range<usize>, side: usize) -> Vec<u32> {
    let reach =
        |part: &Range<usize>| part.start.saturating_sub(SWEEPS)..side.min(part.end + SWEEPS);
    let (ys, xs) = (reach(&rows), reach(&columns));
    // With a cold cell all round.
    let width = xs.len() + 2;
    let index = |y: usize, x: usize| (y + 1 - ys.start) * width + (x + 1 - xs.start);
    let cells =
        |ys: Range<usize>, xs: Range<usize>| ys.flat_map(move |y| xs.clone().map(move |x| (y, x)));
    let mut old = vec![0; (ys.len() + 2) * width];
    let mut new = old.clone();
    cells(ys.clone(), xs.clone()).for_each(|(y, x)| old[index(y, x)] = first_heat(y, x));
    for _ in 0..SWEEPS {
        cells(ys.clone(), xs.clone()).map(|(y, x)| index(y, x)).for_each(|at| {
            new[at] = diffuse(old[at], [at - width, at + width, at - 1, at + 1].map(|at| old[at]));
        });
        mem::swap(&mut old, &mut new);
    }
    cells(rows, columns).map(|(y, x)| old[index(y, x)]).collect()
}

/// Lets heat spread over a plate of about `size` bytes, which all the PEs share out. The result is
/// the heat that is left in it. Only PE 0 reports.
pub fn halo(demo: &Demo<'_>, size: usize) -> Result<Outcome> {
    let side = items_in(size, 2 * size_of::<u32>())?.isqrt();
    let world = World::init()?;
    let mut block = Block::new(demo, world, side)?;
    let on_gpu = demo.stream.device().kind() == DeviceKind::Cuda;
    let kernel = on_gpu.then(|| block.prepare_gpu(&demo.stream)).transpose()?;

    let time = (1..=SWEEPS).map(|sweep| {
        demo.timed(&format!("running sweep {sweep} of {SWEEPS}"), || {
            block.exchange()?;
            match &kernel {
                Some(kernel) => block.sweep_on_gpu(&demo.stream, kernel)?,
                None => block.sweep_on_threads(&demo.stream)?,
            }
            mem::swap(&mut block.old, &mut block.new);
            Ok(())
        })
    });
    let time = time.sum::<Result<_>>()?;

    demo.announce("checking");
    let (heat, max_row_heat) = block.measure()?;
    // Each PE has checked its cells, and the world's own sum checks the teams'.
    let own: u64 = block.old.iter().copied().map(u64::from).sum();
    let mut sums = [u64::from(!block.is_right(side)), own];
    Team::WORLD.reduce(Op::Sum, &mut sums)?;
    world.finalize()?;

    let size = 2 * size_of::<u32>() * side * side;
    let outcome = Outcome {
        result: heat.into(),
        verified: sums == [0, heat],
        size,
        bytes_processed: SWEEPS * size,
        time,
        silent: world.my_pe() != 0,
        ..Outcome::default()
    };
    let grid = format!("{} x {}", block.across.pes, block.down.pes);
    Ok(outcome
        .with("max_row_heat", max_row_heat)
        .with("pes", world.n_pes())
        .with("grid", grid)
        .with("sweeps", SWEEPS))
}
