//! One pass over two arrays.

use anyhow::Result;
use uvm_runtime::{Launch, Stream};

use super::{Demo, Outcome, items_in};

const TILE: usize = 1 << 14;
const A: f32 = 2.5;

// Small whole numbers keep the arithmetic exact, and prime periods make every chunk different.
fn first_x(index: usize) -> f32 {
    (index % 4093) as f32
}

fn first_y(index: usize) -> f32 {
    (index % 1021) as f32
}

/// Computes `y = a * x + y` over `size` bytes. The result is the sum of `y`.
pub fn saxpy(demo: &Demo<'_>, size: usize) -> Result<Outcome> {
    let len = items_in(size, 2 * size_of::<f32>())?;
    let x = demo.runtime.alloc_with(len, first_x)?;
    let mut y = demo.runtime.alloc_with(len, first_y)?;
    demo.runtime.set_name(&x, "x")?;
    demo.runtime.set_name(&y, "y")?;

    let time = demo.timed("running the kernel", || match &demo.gpu {
        Some(gpu) => gpu.saxpy(A, &x, &mut y),
        None => on_threads(&demo.stream, &x, &mut y),
    })?;

    demo.announce("checking");
    let size = 2 * size_of_val(&*y);
    Ok(Outcome {
        result: y.iter().map(|&y| f64::from(y)).sum::<f64>().into(),
        verified: y.iter().enumerate().all(|(index, &y)| y == A * first_x(index) + first_y(index)),
        size,
        bytes_processed: size,
        time,
        ..Outcome::default()
    })
}

fn on_threads(stream: &Stream, x: &[f32], y: &mut [f32]) -> Result<()> {
    Ok(stream.scope(|s| {
        s.launch_with(Launch::named("saxpy"), (x, s.lend(y).tiles(TILE)), |group, (x, y)| {
            for (y, x) in y.iter_mut().zip(&x[group.index() * TILE..]) {
                *y += A * x;
            }
        });
    })?)
}
