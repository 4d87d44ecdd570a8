//! Finding the other PEs, and agreeing with them on the symmetric heap.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use memmap2::Advice;
use uvm::{Bytes, CHUNK_SIZE, ErrorKind, Result, SharedRange, fail, parse_switch, setting};

use crate::bounds::Bounds;
use crate::descriptor::Descriptor;
use crate::fabric::{Fabric, Peer, Way};
use crate::globals::Globals;
use crate::handle::MAX_SIZE;
use crate::launcher::Launcher;
use crate::meeting::Meeting;
use crate::network::Network;
use crate::segment::{Segment, unavailable};
use crate::table::{Group, Ranks, SHARED_SLOT, Table, WORLD_SLOT};
use crate::{job, settings};

/// What a PE tells the others about itself.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    heap_size: u64,
    /// The same for PEs that can map each other's heaps, and 0 if IPC is off.
    node: u64,
    segment: Descriptor,
    /// The same for PEs whose global variables are symmetric with each other's.
    program: u64,
    globals_start: u64,
    globals_len: u64,
}

/// Joins the world. Whatever fails after the PEs have found each other fails on all of them,
/// so none is left waiting, and each leaves the job as if it had finalized.
pub(crate) fn start(globals: Globals) -> Result<(Fabric, Table)> {
    let mut fabric = connect(globals)?;
    let table = settle(&mut fabric).inspect_err(|_| fabric.disconnect())?;
    Ok((fabric, table))
}

/// Gives `fabric` its heaps, and makes the predefined teams.
fn settle(fabric: &mut Fabric) -> Result<Table> {
    let (pe, pes) = (fabric.pe, fabric.peers.len());
    if pes > MAX_SIZE {
        fail!(InvalidValue, "a world can have {MAX_SIZE} PEs, not {pes}");
    }
    let world = Group::predefined(Ranks::all(pes), pe, WORLD_SLOT);

    let card = Card::new(fabric);
    let cards = meet(fabric, &world).gather(card)?;
    let size = cards[0].heap_size as usize;
    if let Some(other) = cards.iter().position(|card| card.heap_size as usize != size) {
        let theirs = Bytes(cards[other].heap_size as usize);
        fail!(
            InvalidValue,
            "UVM_SYMMETRIC_SIZE is {} on PE 0, but {theirs} on PE {other}",
            Bytes(size)
        );
    }
    let node = cards[pe].node;
    let neighbours: Vec<usize> =
        (0..pes).filter(|&other| other == pe || (node != 0 && cards[other].node == node)).collect();

    if let Some(network) = &fabric.network {
        let segment = cards[neighbours[0]].open_segment(neighbours.len());
        let segment = meet(fabric, &world).agree(segment)?;
        fabric.segment = segment.into();
        for (place, &neighbour) in neighbours.iter().enumerate() {
            fabric.peers[neighbour].place = Some(place);
        }
        network.ring_at(&fabric.segment, neighbours.partition_point(|&other| other < pe));
    }
    fabric.segment.offer_cpus();

    let own = common_range(&meet(fabric, &world), size)?;
    let heap = own.address()..own.address() + size;
    let longest = cards.iter().map(|card| card.globals_len as usize).max().unwrap_or(0);
    let room = longest.next_multiple_of(CHUNK_SIZE);
    // A mapped range is taken for good, so none is mapped until every PE has room for all.
    let placed = fabric.segment.make_room(size, room).and_then(|()| {
        Ok((Bounds::new(heap.clone())?, place_heaps(fabric, own, &neighbours, size)?))
    });
    let (bounds, ranges) = meet(fabric, &world).agree(placed)?;
    let mut peers = find_ways(fabric, &cards, heap.start, room);
    let mapped = neighbours.iter().zip(ranges).try_for_each(|(&other, range)| {
        peers[other] = map(fabric, other, peers[other], range)?;
        Ok(())
    });
    meet(fabric, &world).agree(mapped)?;
    (fabric.peers, fabric.bounds) = (peers, bounds);
    fabric.segment.count_cpus();

    let shared = Ranks::evenly_strided(&neighbours).filter(|_| node != 0);
    Ok(Table::new(world, shared.map(|ranks| Group::predefined(ranks, pe, SHARED_SLOT))))
}

fn meet<'a>(fabric: &'a Fabric, world: &'a Group) -> Meeting<'a> {
    Meeting::new(fabric, world, "init", format_args!(""))
}

/// A fabric that can run rounds, and has no heap yet.
fn connect(globals: Globals) -> Result<Fabric> {
    let bounds = Bounds::new(0..0)?;
    let (segment, network, pe, pes) = if let Some((segment, pe)) = job::join()? {
        let pes = segment.places();
        (segment, None, pe, pes)
    } else {
        // Before the network, which a failure here would leave running.
        let segment = Segment::create(1)?;
        match Network::start(Launcher::detect())? {
            Some((network, pe, pes)) => (segment, Some(network), pe, pes),
            None => (segment, None, 0, 1),
        }
    };
    let peer = |other| Peer { place: network.is_none().then_some(other), ..Peer::default() };
    let peers = (0..pes).map(peer).collect();
    Ok(Fabric { pe, peers, bounds, globals, segment: Arc::new(segment), network })
}

impl Card {
    fn new(fabric: &Fabric) -> Result<Self> {
        let heap_size = settings::heap_size()?;
        let ipc = setting("UVM_IPC", parse_switch)?.unwrap_or(true) && !cfg!(feature = "no-ipc");
        let mut node = DefaultHasher::new();
        setting("UVM_NODE", |name| Ok(name.to_owned()))?.hash(&mut node);
        if fabric.network.is_some() {
            // Equal for processes that may open each other's descriptors.
            for name in ["random/boot_id", "hostname"] {
                fs::read(format!("/proc/sys/kernel/{name}")).ok().hash(&mut node);
            }
            (fs::read_link("/proc/self/ns/pid").ok(), nix::unistd::geteuid()).hash(&mut node);
        }
        Ok(Self {
            heap_size: heap_size as u64,
            node: if ipc { node.finish() | 1 } else { 0 },
            segment: fabric.segment.file().and_then(Descriptor::of).map_err(unavailable)?,
            program: fabric.globals.program,
            globals_start: fabric.globals.extent().start as u64,
            globals_len: fabric.globals.extent().len() as u64,
        })
    }

    /// Opens this PE's segment, for `places` PEs.
    fn open_segment(&self, places: usize) -> Result<Segment> {
        let file = self.segment.open(true).map_err(|error| {
            ErrorKind::Unavailable.error(format_args!(
                "cannot open a neighbour's heap: {error}. Set UVM_IPC=0 to do without"
            ))
        })?;
        Segment::open(file, places)
    }
}

/// Takes the highest addresses that are free on every PE. Each offers its best, and then goes no
/// higher than the lowest offer, until the offers are the same.
fn common_range(meeting: &Meeting<'_>, size: usize) -> Result<SharedRange> {
    let mut highest = usize::MAX;
    loop {
        let offer = SharedRange::new(size, highest).map_err(|error| {
            let size = Bytes(size);
            error.context(format_args!("placing a symmetric heap of {size} (UVM_SYMMETRIC_SIZE)"))
        });
        let offers =
            meeting.extremes(offer.as_ref().map(SharedRange::address).map_err(Clone::clone))?;
        if offers.start() == offers.end() {
            return offer;
        }
        highest = *offers.start();
    }
}

/// A range for each of the `neighbours`: `own` for this PE, and the others wherever there is room.
fn place_heaps(
    fabric: &Fabric,
    own: SharedRange,
    neighbours: &[usize],
    size: usize,
) -> Result<Vec<SharedRange>> {
    let ranges = neighbours[1..].iter().map(|_| SharedRange::new(size, usize::MAX));
    let mut ranges = ranges.collect::<Result<Vec<_>>>().map_err(|error| {
        error.context(format_args!(
            "each PE maps the heaps of all {} PEs of its node, {} each: lower \
             UVM_SYMMETRIC_SIZE, raise UVM_SPAN or set UVM_IPC=0",
            neighbours.len(),
            Bytes(size)
        ))
    })?;
    ranges.insert(neighbours.partition_point(|&pe| pe < fabric.pe), own);
    Ok(ranges)
}

/// The ways to every PE's heap and global variables, before any are mapped. The segment has `room`
/// for each one's variables.
fn find_ways(fabric: &Fabric, cards: &[Card], heap: usize, room: usize) -> Vec<Peer> {
    let (segment, own) = (&fabric.segment, cards[fabric.pe]);
    let size = own.heap_size as usize;
    let ways = |(peer, card): (&Peer, &Card)| {
        let (heap, globals) = match peer.place {
            Some(place) => (
                Way::File(segment.heap_offset(place, size)),
                Way::File(segment.globals_offset(place, size, room)),
            ),
            None => (Way::Network(heap), Way::Network(card.globals_start as usize)),
        };
        let is_alike = card.program == own.program && own.globals_len > 0;
        Peer { heap: Some(heap), globals: is_alike.then_some(globals), ..*peer }
    };
    fabric.peers.iter().zip(cards).map(ways).collect()
}

/// Maps the heap of the neighbour `pe` at `range`, and its global variables.
fn map(fabric: &Fabric, pe: usize, mut peer: Peer, range: SharedRange) -> Result<Peer> {
    let (segment, extent) = (&fabric.segment, fabric.globals.extent());
    if let Some(Way::File(offset)) = peer.heap {
        peer.heap = Some(Way::Mapped(range.map(segment.file().map_err(unavailable)?, offset)?));
    }
    if let Some(Way::File(offset)) = peer.globals {
        let start = if pe == fabric.pe {
            fabric.globals.share(segment, offset).map(|()| extent.start)?
        } else {
            let window = ManuallyDrop::new(segment.window(offset..offset + extent.len(), false)?);
            window.advise(Advice::DontDump).map_err(unavailable)?;
            window.as_mut_ptr().expose_provenance()
        };
        peer.globals = Some(Way::Mapped(start));
    }
    Ok(peer)
}
