//! Choosing the way to each PE.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use uvm::{Access, Result, fail};

use crate::blocks::Blocks;
use crate::bounds::Bounds;
use crate::globals::Globals;
use crate::job::Standing;
use crate::mailbox::Mailboxes;
use crate::network::Network;
use crate::round::{Call, Deal, PIECE, Round, Seat};
use crate::segment::Segment;
use crate::update::{Change, Word};

#[derive(Debug)]
pub(crate) struct Fabric {
    pub(crate) pe: usize,
    /// By world rank.
    pub(crate) peers: Vec<Peer>,
    pub(crate) bounds: Bounds,
    pub(crate) globals: Globals,
    pub(crate) segment: Arc<Segment>,
    pub(crate) network: Option<Network>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Peer {
    /// Its place, if it shares this PE's segment.
    pub(crate) place: Option<usize>,
    /// The way to its heap, from init on.
    pub(crate) heap: Option<Way>,
    /// The way to its global variables, if it runs the same program.
    pub(crate) globals: Option<Way>,
}

/// How a byte of a PE is reached.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Way {
    /// It is mapped here, at this address.
    Mapped(usize),
    /// IPC is off, and it is at this offset of the segment, which is mapped for each call.
    File(usize),
    /// It takes a message, and has this address in its own PE.
    Network(usize),
}

impl Way {
    #[inline]
    fn after(self, bytes: usize) -> Self {
        match self {
            Self::Mapped(address) => Self::Mapped(address + bytes),
            Self::File(offset) => Self::File(offset + bytes),
            Self::Network(address) => Self::Network(address + bytes),
        }
    }
}

impl Fabric {
    /// The network, unless all the `seats` are in the segment.
    fn network_for(&self, seats: &[Seat]) -> Option<&Network> {
        let is_spread = || seats.iter().any(|seat| self.peers[seat.pe].place.is_none());
        self.network.as_ref().filter(|_| is_spread())
    }

    pub(crate) fn is_local(&self, seats: &[Seat]) -> bool {
        self.network_for(seats).is_none()
    }

    fn place(&self, pe: usize) -> usize {
        self.peers[pe].place.expect("it shares the segment")
    }

    /// # Safety
    ///
    /// No other thread of this PE runs a round in the same slot meanwhile.
    pub(crate) unsafe fn round(&self, call: Call<'_>, round: Round<'_>) -> Result<()> {
        match self.network_for(call.seats) {
            Some(network) => network.round(call, round).outcome(),
            None => {
                // SAFETY: passed on to the caller.
                unsafe { Mailboxes::new(&self.segment, call, |pe| self.place(pe)) }.round(round)
            }
        }
    }

    /// The most bytes that a parcel of a deal can have. No element is cut in two at its multiples.
    pub(crate) fn parcel_size(&self, seats: &[Seat], is_alike: bool) -> usize {
        const LINE: usize = 64;
        let size = match self.is_local(seats) {
            true if is_alike => PIECE,
            true => PIECE / seats.len(),
            false => 8 * PIECE / seats.len(),
        };
        size.clamp(LINE, PIECE) / LINE * LINE
    }

    /// # Safety
    ///
    /// As [`round`](Self::round).
    pub(crate) unsafe fn deal(&self, call: Call<'_>, deal: Deal<'_>) -> Result<()> {
        match self.network_for(call.seats) {
            Some(network) => network.deal(call, deal).outcome(),
            // SAFETY: passed on to the caller.
            None => unsafe { Mailboxes::new(&self.segment, call, |pe| self.place(pe)) }.deal(deal),
        }
    }

    /// The way to `pe`'s copy of the byte at `address`, if that is in the heap or is a variable.
    #[inline(always)]
    pub(crate) fn way_to(&self, pe: usize, address: usize) -> Option<Way> {
        let peer = self.peers.get(pe)?;
        if self.bounds.heap.contains(&address) {
            return Some(peer.heap?.after(address - self.bounds.heap.start));
        }
        let is_variable = self.globals.are_variables(&(address..address.checked_add(1)?));
        Some(peer.globals.filter(|_| is_variable)?.after(address - self.globals.extent().start))
    }

    /// The way to `pe`'s copy of `addresses`. Fails unless they are symmetric, and allow `access`.
    #[inline(always)]
    pub(crate) fn check(&self, pe: usize, addresses: Range<usize>, access: Access) -> Result<Way> {
        match self.way_to(pe, addresses.start) {
            Some(way) if self.bounds.heap.contains(&addresses.start) => {
                self.bounds.check(&addresses).map(|()| way)
            }
            Some(way) if self.globals.are_variables(&addresses) => Ok(way),
            _ => self.check_unusual(pe, addresses, access),
        }
    }

    #[cold]
    fn check_unusual(&self, pe: usize, addresses: Range<usize>, access: Access) -> Result<Way> {
        let (start, len) = (addresses.start, addresses.len());
        let is_constant = self.globals.are_constants(&addresses);
        if !is_constant && !self.globals.are_variables(&(start..start + 1)) {
            let nor = match self.globals.extent().is_empty() {
                true => "",
                false => ", nor in a global or static variable of the executable",
            };
            fail!(
                InvalidValue,
                "{start:#x} is not in a live allocation of the symmetric heap{nor}"
            );
        } else if self.peers[pe].globals.is_none() {
            fail!(
                InvalidValue,
                "{start:#x} is a global variable, but PE {pe} runs another program"
            );
        } else if !is_constant {
            fail!(InvalidValue, "{len} bytes at {start:#x} run past the last global variable");
        } else if access == Access::Write {
            fail!(InvalidValue, "{start:#x} is in a constant, which cannot be written");
        }
        // Every PE's copy is the same.
        Ok(Way::Mapped(start))
    }

    /// Checks `pe`'s copy of `blocks`. Calls `near` with them if they can be mapped here, and
    /// otherwise `far` with them as that PE has them.
    #[inline(always)]
    fn reach<R>(
        &self,
        pe: usize,
        (blocks, access): (Blocks, Access),
        near: impl FnOnce(Blocks) -> R,
        far: impl FnOnce(&Network, Blocks) -> R,
    ) -> Result<R> {
        let extent = blocks.extent();
        let (address, _window) = match self.check(pe, extent.clone(), access)? {
            Way::Mapped(address) => (address, None),
            Way::File(offset) => {
                let is_dense = blocks.size() == extent.len();
                let window = self.segment.window(offset..offset + extent.len(), is_dense)?;
                (window.as_mut_ptr().expose_provenance(), Some(window))
            }
            Way::Network(address) => {
                let network = self.network.as_ref().expect("a far PE was found through it");
                return Ok(far(network, blocks.at(address)));
            }
        };
        let result = near(blocks.at(address));
        if access == Access::Write
            && let Some(place) = self.peers[pe].place
        {
            self.segment.bell(place).ring_if_armed();
        }
        Ok(result)
    }

    /// # Safety
    ///
    /// `source` is readable, and has as many blocks as `target`, of the same length.
    #[inline(always)]
    pub(crate) unsafe fn put(&self, pe: usize, target: Blocks, source: Blocks) -> Result<()> {
        // SAFETY: the target has been checked, and the caller answers for the source.
        unsafe {
            let far = |network: &Network, target| network.put(pe, target, source);
            self.reach(pe, (target, Access::Write), |target| target.fill(source), far)
        }
    }

    /// # Safety
    ///
    /// `target` is writable, and has as many blocks as `source`, of the same length.
    #[inline(always)]
    pub(crate) unsafe fn get(&self, pe: usize, target: Blocks, source: Blocks) -> Result<()> {
        // SAFETY: the source has been checked, and the caller answers for the target.
        unsafe {
            let far = |network: &Network, source| network.get(pe, target, source);
            self.reach(pe, (source, Access::Read), |source| target.fill(source), far)
        }
    }

    /// Changes `pe`'s copy of `target`. Returns what it was, if `fetches` asks for that.
    ///
    /// # Safety
    ///
    /// `target` is one aligned integer of the change's type.
    #[inline(always)]
    pub(crate) unsafe fn update(
        &self,
        pe: usize,
        target: Blocks,
        change: Change,
        fetches: bool,
    ) -> Result<Word> {
        // SAFETY: the target has been checked, and is aligned alike on every PE.
        unsafe {
            let far = |network: &Network, target| network.update(pe, target, change, fetches);
            self.reach(pe, (target, Access::Write), |at| change.apply(at.extent().start), far)
        }
    }

    /// Sleeps until `is_over`, which looks at this PE's symmetric memory.
    pub(crate) fn wait_until(&self, is_over: impl FnMut() -> bool) {
        self.segment.wait_until(self.place(self.pe), is_over);
    }

    /// Makes `addresses` of this PE's heap read as zero, and gives their memory back.
    pub(crate) fn erase(&self, addresses: &Range<usize>) -> Result<()> {
        let heap = &self.bounds.heap;
        let start = self.segment.heap_offset(self.place(self.pe), heap.len());
        self.segment.erase(start + (addresses.start - heap.start), addresses.len())
    }

    #[inline]
    pub(crate) fn quiet(&self) {
        fence(Ordering::SeqCst);
        if let Some(network) = &self.network
            && self.segment.places() < self.peers.len()
        {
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
