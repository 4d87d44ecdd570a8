//! Pretend hardware for testing the engine's real code. Each frame holds one number.
//!
//! It is strict: it panics if a frame is copied while mapped, a pool outgrows its capacity, or a GPU
//! uses an address that nothing backs. It can also be told to fail its next calls.

#![allow(unsafe_code)]
#![cfg_attr(feature = "loom", allow(dead_code, reason = "the models use less of it"))]

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::executor::Executor;
use super::tables::{DeviceTables, Ledger, Tables};
use crate::device::{
    Completion, DevicePageTable, Frame, Hardware, Link, Pace, Place, Pool, Transfer, Vacant,
};
use crate::gang::Priority;
use crate::pages::{Fault, PageTable, Placed, Refusal, Shared};
use crate::policy::{Advisers, Fifo, Ranker, Sequential};
use crate::space::SliceGuard;
use crate::sync::{self, Mutex};
use crate::sys::Errno;
use crate::{Access, Chunk, ErrorKind, Location, Result, Span, ThreadId};

pub(super) const THREADS: Location = Location::Device(0);
pub(super) const GPU: Location = Location::Device(1);
/// The number of chunks in the one allocation.
pub(super) const CHUNKS: usize = 9;
/// The capacity of each device, and the size of the GPU's extents.
const CAPACITY: usize = 4;
const EXTENT: usize = 2;
/// What a frame holds when it is handed out.
const GARBAGE: u32 = 1_000_000;

pub(super) fn chunk(index: usize) -> Chunk {
    Chunk::containing(1 << 40).after(index)
}

pub(super) fn fault(thread: i32, chunk: Chunk, access: Access) -> Fault {
    let (address, thread) = (chunk.address(), ThreadId(thread));
    Fault { address, access, protected: false, registers: None, thread, received: sync::now() }
}

/// What the GPU reaches after an anchored frame has been abandoned.
fn dropped_pages() -> Frame {
    Frame::at(chunk(CHUNKS))
}

/// The state of the pretend hardware.
#[derive(Debug, Default)]
pub(super) struct Machine {
    /// The frames that have been handed out, with their pools and contents.
    frames: BTreeMap<Frame, (Location, u32)>,
    /// The CPU's page table.
    mapped: BTreeMap<Chunk, (Frame, Access)>,
    /// The chunks that have GPU memory at their address.
    backed: BTreeSet<Chunk>,
    /// The host frames that the GPU reaches in place.
    anchors: BTreeMap<Chunk, Frame>,
    /// The number of coming calls that fail, of those that can.
    pub(super) failures: u32,
    /// If set, the next frame to be shared is written first, and its chunk is noted here.
    pub(super) slip: Option<Option<Chunk>>,
}

impl Machine {
    /// What the processor does: the touch happens whole or not at all. A write adds one.
    pub(super) fn touch(&mut self, chunk: Chunk, access: Access) -> Option<u32> {
        let &(frame, _) = self.mapped.get(&chunk).filter(|(_, allowed)| *allowed >= access)?;
        Some(self.apply(frame, access))
    }

    /// The same for a kernel on the GPU, which cannot fault.
    pub(super) fn touch_on_gpu(&mut self, chunk: Chunk, access: Access) -> u32 {
        let resident = self.backed.contains(&chunk).then(|| Frame::at(chunk));
        let frame = resident.or(self.anchors.get(&chunk).copied());
        self.apply(frame.expect("a kernel touched a chunk that nothing backs"), access)
    }

    pub(super) fn value(&self, frame: Frame) -> u32 {
        self.frames[&frame].1
    }

    pub(super) fn frames_in_use(&self) -> usize {
        self.frames.len()
    }

    pub(super) fn mapping(&self, chunk: Chunk) -> Option<(Frame, Access)> {
        self.mapped.get(&chunk).copied()
    }

    fn apply(&mut self, frame: Frame, access: Access) -> u32 {
        let (_, value) = self.frames.get_mut(&frame).expect("a free frame was used");
        *value += u32::from(access == Access::Write);
        *value
    }

    fn try_call(&mut self) -> Result<()> {
        let fails = self.failures > 0;
        self.failures = self.failures.saturating_sub(1);
        if fails { Err(ErrorKind::DeviceError.error("as told")) } else { Ok(()) }
    }

    fn assert_parked(&self, frame: Frame) {
        assert!(
            self.mapped.values().all(|&(mapped, _)| mapped != frame),
            "a mapped frame was used"
        );
    }

    /// Changes one entry of the CPU's page table.
    fn shift(
        &mut self,
        Placed { chunk, frame }: Placed,
        access: Option<Access>,
    ) -> Option<Refusal> {
        if self.try_call().is_err() {
            return Some(Refusal { chunk, errno: Errno::EBUSY });
        }
        match access {
            Some(access) => assert_eq!(self.mapped.insert(chunk, (frame, access)), None),
            None => assert_eq!(self.mapped.remove(&chunk).map(|(mapped, _)| mapped), Some(frame)),
        }
        None
    }
}

/// One location's view of the machine. It plays every part.
#[derive(Debug)]
struct Part(Arc<Mutex<Machine>>, Location);

/// An executor with a thread device, a GPU and one allocation.
pub(super) struct Rig {
    pub(super) executor: Executor,
    pub(super) machine: Arc<Mutex<Machine>>,
}

impl Rig {
    pub(super) fn new() -> Self {
        let machine = Arc::<Mutex<Machine>>::default();
        let part = |location| Arc::new(Part(Arc::clone(&machine), location));
        let place = |at| Place {
            pool: part(at),
            link: part(at),
            table: (at == GPU).then(|| part(at) as _),
        };
        let hardware = Hardware {
            pages: part(Location::Host),
            places: [Location::Host, THREADS, GPU].map(place).into(),
        };
        let devices = [None, Some(EXTENT)]
            .map(|extent| DeviceTables::new(Ledger::new(CAPACITY, extent), false));
        let mut tables = Tables::new(devices.into(), Some(GPU), Default::default());
        tables.allocations.insert(chunk(0), (Span::new(chunk(0), CHUNKS), false));
        let policies = [(); 2].map(|()| Box::new(Fifo::default()) as Box<dyn Ranker>);
        let advisers = Advisers::new(policies.into(), Box::new(Sequential::default()));
        let bell = crossbeam::channel::bounded(1).0;
        Self {
            executor: Executor::new(tables, hardware, advisers, Default::default(), 1, bell),
            machine,
        }
    }
}

impl PageTable for Part {
    fn adopt(&self, _: Span) -> Result<()> {
        unreachable!("these pools have no homes")
    }

    unsafe fn park(&self, frames: &[Placed]) -> Vec<Refusal> {
        frames.iter().filter_map(|&placed| self.0.lock().shift(placed, None)).collect()
    }

    unsafe fn map(&self, frames: &[Placed]) -> Vec<Refusal> {
        frames
            .iter()
            .filter_map(|&placed| self.0.lock().shift(placed, Some(Access::Write)))
            .collect()
    }

    unsafe fn map_own_pages(&self, unmapped: &[Placed], mapped: &[Placed]) -> Vec<Refusal> {
        for placed in mapped {
            assert_eq!(self.0.lock().mapping(placed.chunk), Some((placed.frame, Access::Write)));
        }
        // SAFETY: nothing here is real memory.
        unsafe { self.map(unmapped) }
    }

    unsafe fn share(&self, frames: &[(Placed, Option<Frame>)]) -> Vec<Shared> {
        let share = |&(placed, _): &(Placed, _)| {
            let mut machine = self.0.lock();
            match machine.shift(placed, Some(Access::Read)) {
                Some(refusal) => Shared::Refused(refusal),
                None if machine.slip == Some(None) => {
                    machine.slip = Some(Some(placed.chunk));
                    machine.apply(placed.frame, Access::Write);
                    Shared::Written
                }
                None => Shared::Intact,
            }
        };
        frames.iter().map(share).collect()
    }

    fn allow_writes(&self, chunk: Chunk) {
        self.0.lock().mapped.get_mut(&chunk).expect("the chunk is mapped").1 = Access::Write;
    }

    unsafe fn abandon(&self, placed: Placed) {
        let mut machine = self.0.lock();
        machine.mapped.remove(&placed.chunk).expect("the chunk is mapped");
        if machine.anchors.get(&placed.chunk) == Some(&placed.frame) {
            machine.frames.remove(&placed.frame);
            machine.anchors.insert(placed.chunk, dropped_pages());
        }
    }

    fn diagnose(&self, _: Fault) {}

    fn wake(&self, _: Span) {}
}

impl Pool for Part {
    fn take(&self, chunks: &[Chunk], _: Priority) -> Result<Vec<Vacant>> {
        let Some(mut machine) = (!chunks.is_empty()).then(|| self.0.lock()) else {
            return Ok(Vec::new());
        };
        machine.try_call()?;
        let take = |&chunk: &Chunk| {
            let mut homes = (1..).map(|index| Frame::at(Chunk::containing(0).after(index)));
            let frame = match self.1 {
                GPU => machine.backed.contains(&chunk).then(|| Frame::at(chunk)),
                _ => homes.find(|frame| !machine.frames.contains_key(frame)),
            };
            let frame = frame.expect("the extent is backed");
            assert_eq!(machine.frames.insert(frame, (self.1, GARBAGE)), None);
            let taken = machine.frames.values().filter(|(pool, _)| *pool == self.1).count();
            assert!(self.1 == Location::Host || taken <= CAPACITY, "{} is over capacity", self.1);
            Vacant { frame, zeroed: false }
        };
        Ok(chunks.iter().map(take).collect())
    }

    fn give(&self, frame: Frame, _: bool) {
        let mut machine = self.0.lock();
        machine.assert_parked(frame);
        assert!(
            machine.anchors.values().all(|&anchor| anchor != frame),
            "the GPU reaches a free frame"
        );
        assert_eq!(machine.frames.remove(&frame).map(|(pool, _)| pool), Some(self.1));
    }

    fn trim(&self) {}

    fn growth(&self, _: usize) -> usize {
        0
    }
}

impl Link for Part {
    fn pace(&self) -> Pace {
        Pace { wave: 2, depth: 2 }
    }

    /// It reads at the start and writes at the end, so a write in between would be lost.
    unsafe fn start(&self, transfers: &[Transfer], _: Priority) -> Completion {
        let (shared, machine) = (Arc::clone(&self.0), self.0.lock());
        let read = |from| (machine.assert_parked(from), machine.value(from)).1;
        let values: Vec<_> = transfers.iter().map(|t| (t.to, t.from.map_or(0, read))).collect();
        Box::new(move || {
            let mut machine = shared.lock();
            machine.try_call()?;
            values
                .into_iter()
                .for_each(|(to, value)| machine.frames.get_mut(&to).unwrap().1 = value);
            Ok(())
        })
    }
}

impl DevicePageTable for Part {
    fn reserve(&self, _: Span) -> Result<SliceGuard> {
        unreachable!("the rig has its one allocation")
    }

    fn back(&self, extent: Span) -> Result<()> {
        let mut machine = self.0.lock();
        machine.try_call().map_err(|error| ErrorKind::OutOfDeviceMemory.error(error))?;
        assert!(
            extent
                .iter()
                .all(|chunk| machine.backed.insert(chunk) && !machine.anchors.contains_key(&chunk)),
            "{extent:?} was backed twice"
        );
        assert!(machine.backed.len() <= CAPACITY, "the GPU is over capacity");
        Ok(())
    }

    fn retire(&self, extent: Span) {
        let mut machine = self.0.lock();
        for chunk in extent.iter() {
            assert!(
                machine.backed.remove(&chunk) && !machine.frames.contains_key(&Frame::at(chunk))
            );
        }
    }

    fn is_checked(&self) -> bool {
        false
    }

    fn permit(&self, _: Chunk, _: &dyn Fn() -> Option<Access>) -> Result<()> {
        unreachable!("accesses are not checked")
    }

    fn anchor(&self, run: &[Placed]) -> Result<()> {
        let mut machine = self.0.lock();
        machine.try_call()?;
        if run.iter().any(|placed| machine.anchors.get(&placed.chunk) == Some(&dropped_pages())) {
            crate::fail!(OutOfResources, "the GPU still reaches dropped pages there");
        }
        for &Placed { chunk, frame } in run {
            assert_eq!(
                machine.mapping(chunk),
                Some((frame, Access::Write)),
                "pinning it would fault"
            );
            assert!(
                machine.anchors.insert(chunk, frame).is_none() && !machine.backed.contains(&chunk)
            );
        }
        Ok(())
    }

    fn withdraw(&self, extent: Span, _: Duration) -> bool {
        let mut machine = self.0.lock();
        machine
            .try_call()
            .map(|()| machine.anchors.retain(|&chunk, _| !extent.contains(chunk)))
            .is_ok()
    }

    fn pinnable(&self) -> usize {
        usize::MAX
    }

    fn attach(&self, _: Range<usize>) -> Result<()> {
        unreachable!("the rig has no force-host memory")
    }

    fn detach(&self, _: Range<usize>) {
        unreachable!("the rig has no force-host memory")
    }
}
