//! Choosing the way to each PE.
//!
//! | The PE's heap is | Puts and gets are |
//! |---|---|
//! | mapped here | copies |
//! | in this PE's segment, with IPC off | writes and reads of the segment's file |
//! | elsewhere | messages |

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{Ordering, fence};

use uvm::Result;

use crate::job::Standing;
use crate::network::Network;
use crate::round::{Note, PIECE, Round};
use crate::segment::{Segment, unavailable};
use crate::{Source, Target};

#[derive(Debug)]
pub(crate) struct Fabric {
    pub(crate) pe: usize,
    /// By world rank.
    pub(crate) peers: Vec<Peer>,
    pub(crate) heap: Range<usize>,
    pub(crate) segment: Segment,
    pub(crate) network: Option<Network>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Peer {
    /// Its place, if it shares this PE's segment.
    pub(crate) place: Option<usize>,
    /// Where its heap is mapped here.
    pub(crate) heap: Option<usize>,
}

impl Fabric {
    /// # Safety
    ///
    /// As [`Segment::round`].
    pub(crate) unsafe fn round(&self, round: Round<'_>) -> Note {
        let place = |pe: usize| self.peers[pe].place;
        match &self.network {
            Some(network) if round.seats.iter().any(|seat| place(seat.pe).is_none()) => {
                network.round(round)
            }
            // SAFETY: passed on to the caller.
            _ => unsafe {
                self.segment.round(round, |pe| place(pe).expect("it shares the segment"))
            },
        }
    }

    /// Where `pe`'s copy of the heap's byte at `address` is mapped here.
    pub(crate) fn address_on(&self, pe: usize, address: usize) -> Option<usize> {
        let offset = self.heap.contains(&address).then(|| address - self.heap.start)?;
        Some(self.peers.get(pe)?.heap? + offset)
    }

    fn file_offset(&self, pe: usize, address: usize) -> Option<usize> {
        let start = self.segment.heap_offset(self.peers[pe].place?, self.heap.len());
        Some(start + address - self.heap.start)
    }

    /// Makes `addresses` of this PE's heap read as zero, and gives their memory back.
    pub(crate) fn erase(&self, addresses: &Range<usize>) -> Result<()> {
        let offset = self.file_offset(self.pe, addresses.start).expect("a PE has a place");
        self.segment.erase(offset, addresses.len())
    }

    /// # Safety
    ///
    /// As many bytes as `source` has, and at least one, lie in the heap at `address`.
    pub(crate) unsafe fn put(
        &self,
        pe: usize,
        address: usize,
        source: Source<'_, u8>,
    ) -> Result<()> {
        if let Some(address) = self.address_on(pe, address) {
            // SAFETY: passed on to the caller.
            unsafe { Target::in_heap(address, source.len()) }.fill(source);
        } else if let Some(start) = self.file_offset(pe, address) {
            staged(source.len(), |offset, stage| {
                Target::from(&mut *stage).fill(source.part(offset, PIECE));
                self.segment.file()?.write_all_at(stage, (start + offset) as u64)
            })?;
        } else if let Some(network) = &self.network {
            // SAFETY: passed on to the caller.
            unsafe { network.put(pe, address, source) };
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As many bytes as `target` has, and at least one, lie in the heap at `address`.
    pub(crate) unsafe fn get(
        &self,
        pe: usize,
        address: usize,
        target: Target<'_, u8>,
    ) -> Result<()> {
        if let Some(address) = self.address_on(pe, address) {
            // SAFETY: passed on to the caller.
            target.fill(unsafe { Target::in_heap(address, target.len()) }.source());
        } else if let Some(start) = self.file_offset(pe, address) {
            staged(target.len(), |offset, stage| {
                self.segment.file()?.read_exact_at(stage, (start + offset) as u64)?;
                target.part(offset, PIECE).fill((&*stage).into());
                Ok(())
            })?;
        } else if let Some(network) = &self.network {
            // SAFETY: passed on to the caller.
            unsafe { network.get(pe, address, target) };
        }
        Ok(())
    }

    pub(crate) fn quiet(&self) {
        fence(Ordering::SeqCst);
        if let Some(network) = &self.network {
            network.quiet();
        }
    }

    /// Tells `uvm run`, if that started this PE, how far it has got.
    pub(crate) fn record(&self, standing: Standing) {
        if self.network.is_none() {
            standing.write(&self.segment, self.pe);
        }
    }

    /// Leaves the job, after the last round.
    pub(crate) fn disconnect(&self) {
        self.record(Standing::Finalized);
        self.network.iter().for_each(Network::stop);
    }
}

/// Calls `copy` with the offset of each piece of `len` bytes, and ordinary memory of that piece's
/// size. A system call could not be given the caller's memory, which may be managed.
fn staged(len: usize, mut copy: impl FnMut(usize, &mut [u8]) -> std::io::Result<()>) -> Result<()> {
    let mut stage = vec![0; len.min(PIECE)];
    let piece = |offset| copy(offset, &mut stage[..PIECE.min(len - offset)]);
    (0..len).step_by(PIECE).try_for_each(piece).map_err(unavailable)
}
