//! Finding the other PEs, and agreeing with them on the symmetric heap.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};

use bytemuck::{Pod, Zeroable};
use uvm::{
    Bytes, CHUNK_SIZE, ErrorKind, GIB, Result, SharedRange, TIB, fail, parse_size, parse_switch,
    setting,
};

use crate::collective::Meeting;
use crate::descriptor::Descriptor;
use crate::fabric::{Fabric, Peer};
use crate::handle::MAX_SIZE;
use crate::job;
use crate::network::Network;
use crate::segment::{Segment, unavailable};
use crate::table::{Group, Ranks, SHARED_SLOT, Table, WORLD_SLOT};

const DEFAULT_HEAP_SIZE: usize = GIB;

/// What a PE tells the others about itself.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    heap_size: u64,
    /// The same for PEs that can map each other's heaps, and 0 if IPC is off.
    node: u64,
    segment: Descriptor,
}

/// The sign that one of MPI's launchers started this process.
#[derive(Clone, Copy)]
#[cfg_attr(feature = "mpi", expect(dead_code, reason = "MPI itself knows more"))]
pub(crate) struct MpiLaunch {
    /// The variable that shows it.
    pub(crate) variable: &'static str,
    /// Whether that says that there is no other rank. PMIx gives no size.
    pub(crate) is_alone: bool,
}

impl MpiLaunch {
    fn detect() -> Option<Self> {
        let variables = [("OMPI_COMM_WORLD_SIZE", true), ("PMI_SIZE", true), ("PMIX_RANK", false)];
        variables.into_iter().find_map(|(variable, is_size)| {
            let value = std::env::var_os(variable)?;
            Some(Self { variable, is_alone: is_size && value == "1" })
        })
    }
}

/// Joins the world. Whatever fails after the PEs have found each other fails on all of them,
/// so none is left waiting, and each leaves the job as if it had finalized.
pub(crate) fn start() -> Result<(Fabric, Table)> {
    let mut fabric = connect()?;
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

    if fabric.network.is_some() {
        let segment = cards[neighbours[0]].open_segment(neighbours.len());
        let segment = meet(fabric, &world).agree(segment)?;
        fabric.segment = segment;
        for (place, &neighbour) in neighbours.iter().enumerate() {
            fabric.peers[neighbour].place = Some(place);
        }
    }

    let own = common_range(&meet(fabric, &world), size)?;
    let heap = own.address()..own.address() + size;
    // A mapped range is taken for good, so none is mapped until every PE has room for all.
    let ranges = meet(fabric, &world).agree(place_heaps(fabric, own, &neighbours, size))?;
    let peers =
        meet(fabric, &world).agree(map_heaps(fabric, neighbours.iter().zip(ranges), size))?;
    (fabric.peers, fabric.heap) = (peers, heap);

    let shared = Ranks::evenly_strided(&neighbours).filter(|_| node != 0);
    Ok(Table::new(world, shared.map(|ranks| Group::predefined(ranks, pe, SHARED_SLOT))))
}

fn meet<'a>(fabric: &'a Fabric, world: &'a Group) -> Meeting<'a> {
    Meeting::new(fabric, world, format_args!("init()"))
}

/// A fabric that can run rounds, and has no heap yet.
fn connect() -> Result<Fabric> {
    let (segment, network, pe, pes) = if let Some((segment, pe)) = job::join()? {
        let pes = segment.roster().len();
        (segment, None, pe, pes)
    } else {
        // Before the network, which a failure here would leave running.
        let segment = Segment::create(1)?;
        match Network::start(MpiLaunch::detect())? {
            Some((network, pe, pes)) => (segment, Some(network), pe, pes),
            None => (segment, None, 0, 1),
        }
    };
    let peer = |other| Peer { place: network.is_none().then_some(other), heap: None };
    Ok(Fabric { pe, peers: (0..pes).map(peer).collect(), heap: 0..0, segment, network })
}

impl Card {
    fn new(fabric: &Fabric) -> Result<Self> {
        let heap_size = match setting("UVM_SYMMETRIC_SIZE", parse_heap_size)? {
            Some(size) => size,
            None => setting("SHMEM_SYMMETRIC_SIZE", parse_heap_size)?.unwrap_or(DEFAULT_HEAP_SIZE),
        };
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

fn parse_heap_size(text: &str) -> Result<usize> {
    match parse_size(text)? {
        size @ 1..=TIB => Ok(size.next_multiple_of(CHUNK_SIZE)),
        _ => fail!(InvalidValue, "the symmetric heap can be 1 byte to 1 TiB, not {text}"),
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
    fabric.segment.add_heaps(size)?;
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

/// Maps each PE's heap at its range.
fn map_heaps<'a>(
    fabric: &Fabric,
    ranges: impl Iterator<Item = (&'a usize, SharedRange)>,
    size: usize,
) -> Result<Vec<Peer>> {
    let (segment, mut peers) = (&fabric.segment, fabric.peers.clone());
    for (&pe, range) in ranges {
        let offset = segment.heap_offset(peers[pe].place.expect("a neighbour has a place"), size);
        peers[pe].heap = Some(range.map(segment.file().map_err(unavailable)?, offset)?);
    }
    Ok(peers)
}
