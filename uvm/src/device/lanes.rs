//! The link between pools of CPU memory: the copy lanes.

#![allow(unsafe_code)]

use std::sync::Arc;

use super::{Completion, Link, Pace, Transfer};
use crate::gang::{Gang, Priority};
use crate::{CHUNK_SIZE, copy};

/// A copy is shared out in this many pieces, so that the lanes finish together.
const PIECES: usize = 4;
const PIECE: usize = CHUNK_SIZE / PIECES;

#[derive(Debug)]
pub(crate) struct Lanes(pub(crate) Arc<Gang>);

impl Link for Lanes {
    fn pace(&self) -> Pace {
        // Moving a frame interrupts every core that is busy. So the lanes copy a large wave with
        // no system calls, and are asleep while it is mapped.
        Pace { wave: 32 * self.0.size().max(4), depth: 1 }
    }

    unsafe fn start(&self, transfers: &[Transfer], priority: Priority) -> Completion {
        // With few cores, a lane that is woken for part of one chunk would get in the faulter's way.
        let threads = transfers.len() * (self.0.size() / 2).clamp(1, PIECES);
        // The program needs cores, and its share of the memory's speed.
        let most =
            if priority == Priority::Background { self.0.size().div_ceil(4) } else { threads };
        self.0.for_each(transfers.len() * PIECES, threads.min(most), priority, |index| {
            let (transfer, offset) = (transfers[index / PIECES], index % PIECES * PIECE);
            let to = transfer.to.pointer().wrapping_add(offset);
            // SAFETY: the caller gave us both frames, and each index is a different piece.
            unsafe {
                match transfer.from {
                    Some(from) => copy::stream(from.pointer().add(offset), to, PIECE),
                    None => to.write_bytes(0, PIECE),
                }
            }
        });
        Box::new(|| Ok(()))
    }
}
