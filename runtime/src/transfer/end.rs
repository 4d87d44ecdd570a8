//! One end of a copy or a fill: what kind of memory it is, and where its next bytes are.

use std::ops::Range;
use std::ptr;

use uvm::cuda::Context;
use uvm::{Piece, Placement, fail};

use super::Job;
use crate::cuda::Reach;
use crate::{Access, CHUNK_SIZE, Device, Location, Region, Residency, Result, Runtime};

/// A range that has been checked.
pub(super) struct End {
    start: usize,
    kind: Kind,
}

enum Kind {
    Managed(Piece),
    /// Force-host, ordinary or CUDA memory.
    Fixed(Reach),
}

/// The first bytes of a range of an end, as far as they are all in the same places.
pub(super) struct Survey<'a> {
    end: &'a End,
    addresses: Range<usize>,
    copies: Residency,
}

/// One end of one step.
pub(super) struct Part {
    pub(super) address: usize,
    pub(super) bytes: usize,
    pub(super) managed: Option<ManagedPart>,
    reach: Reach,
}

/// Managed memory, and where a step uses it.
pub(super) struct ManagedPart {
    pub(super) piece: Piece,
    pub(super) place: Location,
    pub(super) access: Access,
}

impl End {
    pub(super) fn new(runtime: &Runtime, region: Region) -> Result<Self> {
        let (addresses, space) = (region.addresses(), runtime.addresses());
        let kind = if region.bytes() == 0 {
            Kind::Fixed(Reach::Cpu)
        } else if addresses.start == 0 || addresses.end > isize::MAX as usize {
            fail!(InvalidValue, "no memory has {} bytes at {:#x}", region.bytes(), addresses.start);
        } else if addresses.start < space.end && space.start < addresses.end {
            match runtime.shared.registry.resolve(region)? {
                Some(piece) if piece.allocation().placement() == Placement::Managed => {
                    Kind::Managed(piece)
                }
                _ => {
                    let gpu = runtime.devices().find_map(|device| device.info().context);
                    Kind::Fixed(gpu.map_or(Reach::Cpu, Reach::Both))
                }
            }
        } else {
            Kind::Fixed(Reach::of(addresses)?)
        };
        Ok(Self { start: region.address(), kind })
    }

    /// Finds out where the bytes at `offsets` begin.
    pub(super) fn survey(&self, offsets: Range<usize>) -> Result<Survey<'_>> {
        let addresses = self.start + offsets.start..self.start + offsets.end;
        let Kind::Managed(whole) = &self.kind else {
            return Ok(Survey { end: self, addresses, copies: Residency::default() });
        };
        let chunks = within(whole, addresses.clone()).whereabouts()?;
        let alike = chunks.iter().take_while(|&&copies| copies == chunks[0]).count();
        let end = addresses.end.min((addresses.start / CHUNK_SIZE + alike) * CHUNK_SIZE);
        Ok(Survey { end: self, addresses: addresses.start..end, copies: chunks[0] })
    }
}

fn within(whole: &Piece, addresses: Range<usize>) -> Piece {
    whole.allocation().piece(addresses).expect("a step lies within its end")
}

impl Survey<'_> {
    pub(super) fn bytes(&self) -> usize {
        self.addresses.len()
    }

    /// Where the bytes are, in the terms of the job's runtime. Untouched ones are nowhere.
    pub(super) fn place(&self, job: &Job) -> Option<Location> {
        match self.end.kind {
            Kind::Managed(_) => self.copies.locations().last(),
            Kind::Fixed(Reach::Gpu(gpu)) => {
                let is_it = |device: &Device| device.ordinal() == Some(gpu.ordinal());
                let device = job.device.runtime().devices().find(is_it);
                Some(device.map_or(Location::Host, |device| device.location()))
            }
            Kind::Fixed(_) => Some(Location::Host),
        }
    }

    /// The first `bytes` bytes, to be used at `beside` if that moves nothing.
    pub(super) fn part(
        &self,
        job: &Job,
        bytes: usize,
        beside: Location,
        access: Access,
    ) -> Result<Part> {
        let address = self.addresses.start;
        let whole = match &self.end.kind {
            &Kind::Fixed(reach) => return Ok(Part { address, bytes, managed: None, reach }),
            Kind::Managed(whole) => whole,
        };
        // A duplicate is read on a device, because a hold would drop the devices' copies.
        let stays =
            self.copies.contains(beside) && (access == Access::Write || beside != Location::Host);
        let place = self.place(job).filter(|_| !stays).unwrap_or(beside);
        let reach = match place {
            Location::Device(device) => {
                job.device.runtime().device(device)?.info().context.map_or(Reach::Cpu, Reach::Gpu)
            }
            _ => Reach::Cpu,
        };
        let piece = within(whole, address..address + bytes);
        Ok(Part { address, bytes, managed: Some(ManagedPart { piece, place, access }), reach })
    }
}

impl Part {
    /// The GPU that alone can reach it, if the CPU cannot.
    pub(super) fn exclusive_gpu(&self) -> Option<&'static Context> {
        if let Reach::Gpu(gpu) = self.reach { Some(gpu) } else { None }
    }

    pub(super) fn is_reached_by(&self, gpu: &Context) -> bool {
        self.reach.gpu().is_some_and(|own| ptr::eq(own, gpu))
    }

    pub(super) fn slice(&self, offset: usize, bytes: usize) -> Self {
        let address = self.address + offset;
        let managed = self.managed.as_ref().map(|managed| ManagedPart {
            piece: within(&managed.piece, address..address + bytes),
            ..*managed
        });
        Self { address, bytes, managed, reach: self.reach }
    }
}
