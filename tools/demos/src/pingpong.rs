//! The host and the device take turns with one buffer, so that all of it moves on every turn.

use std::time::Duration;

use anyhow::Result;
use uvm_runtime::{Launch, Stream};

use super::{Demo, Outcome, items_in};

const TILE: usize = 1 << 13;
const ROUNDS: u64 = 8;

// The two do not commute, so a turn that is lost, repeated or out of order shows.
fn device_turn(word: u64) -> u64 {
    word.wrapping_mul(3)
}

fn host_turn(word: u64) -> u64 {
    word.wrapping_add(1)
}

/// Has each side in turn update every word of `size` bytes. The result is a checksum.
pub fn pingpong(demo: &Demo<'_>, size: usize) -> Result<Outcome> {
    let len = items_in(size, size_of::<u64>())?;
    let mut words = demo.runtime.alloc_with(len, |index| index as u64)?;
    demo.runtime.set_name(&words, "words")?;

    let mut time = Duration::ZERO;
    for round in 1..=ROUNDS {
        time += demo.timed(&format!("running round {round} of {ROUNDS}"), || {
            match &demo.gpu {
                Some(gpu) => gpu.pingpong(&mut words)?,
                None => on_threads(&demo.stream, &mut words)?,
            }
            words.iter_mut().for_each(|word| *word = host_turn(*word));
            Ok(())
        })?;
    }

    demo.announce("checking");
    let expected = |first| (0..ROUNDS).fold(first, |word, _| host_turn(device_turn(word)));
    let size = size_of_val(&*words);
    let outcome = Outcome {
        result: words.iter().fold(0, |sum: u32, &word| sum.wrapping_add(word as u32)).into(),
        verified: (0..).zip(&*words).all(|(index, &word)| word == expected(index)),
        size,
        bytes_processed: ROUNDS as usize * size,
        time,
        ..Outcome::default()
    };
    Ok(outcome.with("rounds", ROUNDS))
}

fn on_threads(stream: &Stream, words: &mut [u64]) -> Result<()> {
    Ok(stream.scope(|s| {
        s.launch_with(Launch::named("pingpong"), s.lend(words).tiles(TILE), |_, tile| {
            tile.iter_mut().for_each(|word| *word = device_turn(*word));
        });
    })?)
}
