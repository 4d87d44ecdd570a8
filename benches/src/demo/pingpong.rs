//! The host and the device take turns with one buffer, so that all of it moves on every turn.

use anyhow::Result;
use uvm_runtime::Launch;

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

    let time = (1..=ROUNDS).map(|round| {
        demo.timed(&format!("running round {round} of {ROUNDS}"), || {
            demo.stream.scope(|s| {
                let mut words = s.lend(&mut words);
                s.launch_with(Launch::named("pingpong"), words.tiles(TILE), |_, tile| {
                    tile.iter_mut().for_each(|word| *word = device_turn(*word));
                });
            })?;
            words.iter_mut().for_each(|word| *word = host_turn(*word));
            Ok(())
        })
    });
    let time = time.sum::<Result<_>>()?;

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
