//! Allocations, and the pieces of them that requests name.

#![allow(unsafe_code)]

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::executor::Executor;
use super::{Engine, housekeeper, reserve};
use crate::space::Space;
use crate::trace::record::Event;
use crate::{Bytes, CHUNK_SIZE, Result, Span, fail};

/// What kind of memory an allocation is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// It migrates.
    Managed,
    /// It is in the space, and stays on the host.
    ForceHost,
    /// It is the caller's own, and stays on the host.
    Borrowed,
}

/// Memory that every device of an engine can use. It is freed on drop.
#[derive(Debug)]
pub struct Allocation {
    engine: Arc<Engine>,
    addresses: Range<usize>,
    placement: Placement,
    /// True if it is force-host memory that the engine's GPU can reach.
    attached: bool,
}

/// Part of an allocation, which it keeps alive.
#[derive(Clone, Debug)]
pub struct Piece {
    allocation: Arc<Allocation>,
    addresses: Range<usize>,
    _kept: Option<Arc<dyn Debug + Send + Sync>>,
}

impl Engine {
    /// Allocates `bytes` of managed memory, rounded up to whole chunks. It reads as zero.
    #[track_caller]
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Allocation> {
        self.check_size(bytes)?;
        let count = bytes.div_ceil(CHUNK_SIZE);
        let owner = Arc::<Executor>::downgrade(&self.executor);
        let span = match self.executor.hardware.gpu() {
            Some((_, table)) => self.space.take_sliced(count, owner, |slice| table.reserve(slice)),
            None => self.space.take_managed(count, owner),
        }?;
        self.update(|tables| tables.allocations.insert(span.start(), (span, false)))?;
        let (engine, addresses) = (Arc::clone(self), span.addresses());
        Ok(Allocation { engine, addresses, placement: Placement::Managed, attached: false }
            .traced())
    }

    /// Allocates `bytes` of force-host memory. It reads as zero.
    #[track_caller]
    pub fn allocate_host(self: &Arc<Self>, bytes: usize) -> Result<Allocation> {
        self.check_size(bytes)?;
        let start = self.space.take_plain(bytes)?.start().address();
        self.attach(start..start + bytes, Placement::ForceHost)
    }

    /// Lets the devices use the caller's own memory at `addresses`, as force-host memory.
    ///
    /// # Safety
    ///
    /// The memory stays readable and writable for as long as any device's work uses it.
    #[track_caller]
    pub unsafe fn borrow_host(self: &Arc<Self>, addresses: Range<usize>) -> Result<Allocation> {
        Self::check_process()?;
        if self.space.is_managed_or_free(Span::covering(addresses.clone())) {
            fail!(
                InvalidHostPointer,
                "{:#x} is in the managed range, not the caller's own memory",
                addresses.start
            );
        }
        self.attach(addresses, Placement::Borrowed)
    }

    fn check_size(&self, bytes: usize) -> Result<()> {
        Self::check_process()?;
        let most = self.space.span().bytes();
        if !(1..=most).contains(&bytes) {
            fail!(
                InvalidBufferSize,
                "an allocation must be 1 byte to {}, not {bytes} bytes",
                Bytes(most)
            );
        }
        Ok(())
    }

    #[track_caller]
    fn attach(
        self: &Arc<Self>,
        addresses: Range<usize>,
        placement: Placement,
    ) -> Result<Allocation> {
        let mut allocation =
            Allocation { engine: Arc::clone(self), addresses, placement, attached: false };
        if let Some((_, table)) = self.executor.hardware.gpu() {
            housekeeper::with_pins_to_spare(&self.executor, || {
                table.attach(allocation.addresses())
            })?;
            allocation.attached = true;
        }
        Ok(allocation.traced())
    }
}

/// Addresses that are free again once this is dropped.
#[derive(Debug)]
struct Vacated(&'static Space, Span);

impl Drop for Vacated {
    fn drop(&mut self) {
        // SAFETY: the span was taken for an allocation that is gone.
        unsafe { self.0.release(self.1) };
    }
}

/// Frees the frames of the managed allocation at `addresses`, once no job is using them, and
/// calls `erased`.
///
/// If running kernels keep the GPU from letting go of it, the housekeeper finishes the job.
fn vacate(executor: &Executor, addresses: Vacated, erased: impl FnOnce()) {
    let span = addresses.1;
    executor.update(|tables| tables.allocations.insert(span.start(), (span, true)));
    reserve::erase(executor, span);
    erased();
    housekeeper::release(executor, span, Duration::ZERO);
    let forgotten = executor.update(|tables| {
        let pinned = tables.gpu.is_some_and(|gpu| tables.ledger(gpu).is_in_place(span));
        (!pinned).then(|| tables.forget(span))
    });
    if forgotten.is_none() {
        // SAFETY: the allocation is gone.
        unsafe { addresses.0.close(span) };
        executor.update(|tables| tables.unfinished_frees.push((span, Box::new(addresses))));
    }
}

impl Allocation {
    #[track_caller]
    fn traced(self) -> Self {
        if let Some(site) = self.engine.tracer().caller() {
            let (address, bytes) = (self.addresses.start as u64, self.addresses.len() as u64);
            let managed = self.placement == Placement::Managed;
            self.engine.tracer().record(|| Event::Allocation { address, bytes, managed, site });
        }
        self
    }

    /// Its addresses. Those of a managed allocation are whole chunks.
    pub fn addresses(&self) -> Range<usize> {
        self.addresses.clone()
    }

    /// What kind of memory it is.
    pub fn placement(&self) -> Placement {
        self.placement
    }

    /// The part of it at `addresses`, or none if they do not all lie within it.
    pub fn piece(self: &Arc<Self>, addresses: Range<usize>) -> Option<Piece> {
        let Range { start, end } = addresses;
        let within = self.addresses.start <= start && start <= end && end <= self.addresses.end;
        within.then(|| Piece { allocation: Arc::clone(self), addresses, _kept: None })
    }

    /// All of it.
    pub fn whole(self: &Arc<Self>) -> Piece {
        Piece { allocation: Arc::clone(self), addresses: self.addresses(), _kept: None }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Ok(executor) = self.engine.executor() else { return };
        let addresses = (self.placement != Placement::Borrowed)
            .then(|| Vacated(self.engine.space, Span::covering(self.addresses())));
        // The record must come before the addresses can be used again.
        let record =
            || self.engine.tracer().record(|| Event::Free { address: self.addresses.start as u64 });
        match (addresses, executor.hardware.gpu()) {
            (Some(addresses), _) if self.placement == Placement::Managed => {
                vacate(executor, addresses, record)
            }
            (_addresses, gpu) => {
                gpu.filter(|_| self.attached).inspect(|(_, table)| table.detach(self.addresses()));
                record();
            }
        }
    }
}

impl Piece {
    /// Makes the piece and its clones keep `value` alive too.
    #[must_use]
    pub fn keeping(self, value: Arc<dyn Debug + Send + Sync>) -> Self {
        Self { _kept: Some(value), ..self }
    }

    /// The allocation that it is part of.
    pub fn allocation(&self) -> &Arc<Allocation> {
        &self.allocation
    }

    /// Its addresses.
    pub fn addresses(&self) -> Range<usize> {
        self.addresses.clone()
    }

    /// The managed chunks that it overlaps: none, if it is force-host memory.
    pub fn span(&self) -> Span {
        let managed = self.allocation.placement == Placement::Managed;
        Span::covering(self.addresses.start..if managed { self.addresses.end } else { 0 })
    }

    /// Fails unless it is managed memory.
    pub fn check_managed(&self) -> Result<()> {
        if self.allocation.placement != Placement::Managed {
            fail!(
                InvalidValue,
                "{:#x} is force-host memory, which never moves",
                self.addresses.start
            );
        }
        Ok(())
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        &self.allocation.engine
    }

    /// Fails unless `engine` made it.
    pub fn check_owner(&self, engine: &Engine) -> Result<()> {
        if !std::ptr::eq(&**self.engine(), engine) {
            fail!(InvalidValue, "{:#x} belongs to another runtime", self.addresses.start);
        }
        Ok(())
    }
}
