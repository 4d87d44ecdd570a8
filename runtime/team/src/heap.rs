//! The symmetric heap's allocator, and its allocations.
//!
//! Each PE keeps its own record of what is free, and an allocation takes the lowest addresses that
//! are free on all of them. So a PE can drop its part of an allocation by itself, and its copy stays
//! as it is until the others have dropped theirs.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::{Deref, Range};

use bytemuck::Pod;
use uvm::{Bytes, ErrorKind, KIB, Result, fail};

use crate::gaps::Gaps;
use crate::{Slot, Team, World};

/// Allocations take whole pages, which are what a GPU pins and what the kernel takes back.
const UNIT: usize = 4 * KIB;

#[derive(Debug)]
pub(crate) struct Heap {
    free: Gaps,
    /// Where each allocation starts, and the end of what was asked for.
    live: BTreeMap<usize, usize>,
}

impl Heap {
    pub(crate) fn new(addresses: Range<usize>) -> Self {
        Self { free: Gaps::new(addresses), live: BTreeMap::new() }
    }

    /// Fails unless `addresses` lie in one allocation.
    pub(crate) fn check(&self, addresses: &Range<usize>) -> Result<()> {
        let Range { start, end } = *addresses;
        match self.live.range(..=start).next_back() {
            Some((_, &limit)) if end <= limit => Ok(()),
            Some((_, &limit)) if start < limit => fail!(
                InvalidValue,
                "{} bytes at {start:#x} run past the end of their allocation, at {limit:#x}",
                end - start
            ),
            _ => {
                fail!(InvalidValue, "{start:#x} is not in a live allocation of the symmetric heap")
            }
        }
    }
}

/// Elements that every PE has a copy of, at the same address. Dropping it waits for no other PE.
#[derive(Debug)]
pub struct Symmetric<T> {
    world: World,
    /// Whole units.
    addresses: Range<usize>,
    len: usize,
    _elements: PhantomData<Slot<T>>,
}

impl World {
    /// Allocates `len` zeroed elements on every PE. This is a collective call of the world team.
    pub fn alloc<T: Pod>(self, len: usize) -> Result<Symmetric<T>> {
        const { assert!(align_of::<T>() <= UNIT, "symmetric memory is aligned to 4 KiB at most") };
        let (fabric, bytes) = (self.fabric(), len.saturating_mul(size_of::<T>()));
        let size = bytes.max(1).checked_next_multiple_of(UNIT).unwrap_or(usize::MAX);
        let full = || {
            ErrorKind::OutOfResources.error(format_args!(
                "no {} are free in the symmetric heap of {}: raise UVM_SYMMETRIC_SIZE",
                Bytes(size),
                Bytes(fabric.heap.len())
            ))
        };
        Team::WORLD.meet("alloc", format_args!("{bytes} bytes"), |_, meeting| {
            // A put to an allocation that has been dropped must not land in this one.
            fabric.quiet();
            let mut start = 0;
            loop {
                let offer = self.heap().read().free.find(start, size);
                let offers = meeting.extremes(offer.ok_or_else(full))?;
                start = *offers.end();
                if *offers.start() == start {
                    break;
                }
            }
            let addresses = start..start + size;
            meeting.agree(fabric.erase(&addresses))?;
            let mut heap = self.heap().write();
            heap.free.take(addresses.clone());
            heap.live.insert(start, start + bytes);
            Ok(Symmetric { world: self, addresses, len, _elements: PhantomData })
        })
    }
}

impl<T: Pod> Symmetric<T> {
    /// The address of the first element, which is the same on every PE.
    pub fn as_ptr(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.addresses.start)
    }

    /// The copy that the PE with the world rank `pe` has, if this one can load and store it.
    pub fn on(&self, pe: usize) -> Option<&[Slot<T>]> {
        let start = self.world.pointer_on(self.as_ptr(), pe)?;
        // SAFETY: heaps stay mapped, and that PE keeps its copy for as long as this one does.
        Some(unsafe { std::slice::from_raw_parts(start.as_ptr().cast(), self.len) })
    }

    /// The bytes of the heap that it takes, which are whole pages.
    pub fn size(&self) -> usize {
        self.addresses.len()
    }

    /// Drops it on every PE, and gives its memory back to the system. This is a collective call of
    /// the world team.
    pub fn free(self) -> Result<()> {
        let start = self.addresses.start;
        Team::WORLD.meet_unless_exiting("free", format_args!("{start:#x}"), |world, meeting| {
            world.fabric().quiet();
            meeting.sync().and_then(|()| world.fabric().erase(&self.addresses))
        })
    }
}

impl<T: Pod> Deref for Symmetric<T> {
    type Target = [Slot<T>];

    fn deref(&self) -> &[Slot<T>] {
        // SAFETY: the heap stays mapped, any bytes are a `T`, and a slot has a `T`'s layout.
        unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), self.len) }
    }
}

impl<T> Drop for Symmetric<T> {
    fn drop(&mut self) {
        if uvm::forked() {
            return;
        }
        let mut heap = self.world.heap().write();
        heap.live.remove(&self.addresses.start);
        heap.free.give_back(self.addresses.clone());
    }
}
