//! Repeated sweeps over two arrays: the loop that FIFO eviction serves worst.

use std::mem;
use std::time::Duration;

use anyhow::Result;
use uvm_runtime::{Launch, Stream};

use super::{Demo, Outcome, items_in};

const TILE: usize = 1 << 14;
const SWEEPS: usize = 8;

fn first_heat(index: usize) -> f32 {
    (index % 4093 * (index % 7)) as f32
}

/// Fills `new`, which stands for the cells from `start` on, with one step of diffusion from `old`.
fn diffuse(old: &[f32], start: usize, new: &mut [f32]) {
    let last = old.len() - 1;
    for (index, cell) in (start..).zip(new) {
        let (left, right) = (old[index.saturating_sub(1)], old[last.min(index + 1)]);
        *cell = ((left + old[index]) + (old[index] + right)) * 0.25;
    }
}

/// Lets heat spread along a rod of `size` bytes. The result is the heat in it, which is conserved.
pub fn stencil(demo: &Demo<'_>, size: usize) -> Result<Outcome> {
    let len = items_in(size, 2 * size_of::<f32>())?;
    let mut old = demo.runtime.alloc_with(len, first_heat)?;
    let mut new = demo.runtime.zeroed::<f32>(len)?;
    demo.runtime.set_name(&old, "even")?;
    demo.runtime.set_name(&new, "odd")?;

    let mut time = Duration::ZERO;
    for sweep in 1..=SWEEPS {
        time += demo.timed(&format!("running sweep {sweep} of {SWEEPS}"), || match &demo.gpu {
            Some(gpu) => gpu.stencil(&old, &mut new),
            None => on_threads(&demo.stream, &old, &mut new),
        })?;
        mem::swap(&mut old, &mut new);
    }

    demo.announce("checking");
    let size = 2 * size_of_val(&*old);
    let outcome = Outcome {
        result: old.iter().map(|&heat| f64::from(heat)).sum::<f64>().into(),
        verified: (0..).step_by(TILE).zip(old.chunks(TILE)).all(|(at, t)| is_right(t, at, len)),
        size,
        bytes_processed: SWEEPS * size,
        time,
        ..Outcome::default()
    };
    Ok(outcome.with("sweeps", SWEEPS))
}

fn on_threads(stream: &Stream, old: &[f32], new: &mut [f32]) -> Result<()> {
    Ok(stream.scope(|s| {
        let mut new = s.lend(new);
        s.launch_with(Launch::named("stencil"), (old, new.tiles(TILE)), |group, (old, new)| {
            diffuse(old, group.index() * TILE, new);
        });
    })?)
}

/// Works out one tile afresh. Only the cells within [`SWEEPS`] of it can have reached it.
fn is_right(tile: &[f32], start: usize, len: usize) -> bool {
    let reach = start.saturating_sub(SWEEPS)..len.min(start + tile.len() + SWEEPS);
    let mut old: Vec<f32> = reach.clone().map(first_heat).collect();
    let mut new = old.clone();
    for _ in 0..SWEEPS {
        diffuse(&old, 0, &mut new);
        mem::swap(&mut old, &mut new);
    }
    old[start - reach.start..].starts_with(tile)
}
