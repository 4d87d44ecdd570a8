//! The symmetric heap's allocator, and its allocations.
//!
//! Each PE keeps its own record of what is free, and an allocation takes the lowest addresses that
//! are free on all of them. So a PE can drop its part of an allocation by itself, and its copy stays
//! as it is until the others have dropped theirs.

use std::marker::PhantomData;
use std::ops::{Deref, Range};

use bytemuck::Pod;
use uvm::{Bytes, ErrorKind, Result};

use crate::bounds::UNIT;
use crate::{Slot, Team, World};

/// The size of the whole units that `bytes` take.
fn in_units(bytes: usize) -> usize {
    bytes.max(1).checked_next_multiple_of(UNIT).unwrap_or(usize::MAX)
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
        self.alloc_aligned(len, UNIT)
    }

    /// The same, at a multiple of `alignment`, which is a power of two.
    pub fn alloc_aligned<T: Pod>(self, len: usize, alignment: usize) -> Result<Symmetric<T>> {
        let (fabric, bytes) = (self.fabric(), len.saturating_mul(size_of::<T>()));
        let (size, alignment) = (in_units(bytes), alignment.max(UNIT));
        let aligned = match alignment {
            UNIT => String::new(),
            _ => format!(" at a multiple of {}", Bytes(alignment)),
        };
        let full = || {
            ErrorKind::OutOfResources.error(format_args!(
                "no {}{aligned} are free in the symmetric heap of {}: raise UVM_SYMMETRIC_SIZE",
                Bytes(size),
                Bytes(fabric.bounds.heap.len())
            ))
        };
        Team::WORLD.meet("alloc", format_args!("{bytes} bytes{aligned}"), |_, meeting| {
            // A put to an allocation that has been dropped must not land in this one.
            fabric.quiet();
            let mut start = 0;
            loop {
                let offer = self.gaps().lock().find_aligned(start, size, alignment);
                let offers = meeting.extremes(offer.ok_or_else(full))?;
                start = *offers.end();
                if *offers.start() == start {
                    break;
                }
            }
            let addresses = start..start + size;
            meeting.agree(fabric.erase(&addresses))?;
            self.gaps().lock().take(addresses.clone());
            fabric.bounds.set(addresses.clone(), start + bytes);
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

    /// Gives it `len` elements without moving it, and says whether there was room for that on every
    /// PE. This is a collective call of the world team.
    pub fn resize(&mut self, len: usize) -> Result<bool> {
        let (Range { start, end }, bytes) =
            (self.addresses.clone(), len.saturating_mul(size_of::<T>()));
        let new_end = start.saturating_add(in_units(bytes));
        let change = end.min(new_end)..end.max(new_end);
        Team::WORLD.meet("resize", format_args!("{start:#x}, {bytes} bytes"), |world, meeting| {
            let fabric = world.fabric();
            fabric.quiet();
            let fits = new_end <= end || world.gaps().lock().find(end, change.len()) == Some(end);
            if *meeting.extremes(Ok(fits.into()))?.start() == 0 {
                return Ok(false);
            }
            meeting.agree(if change.is_empty() { Ok(()) } else { fabric.erase(&change) })?;
            if new_end > end {
                world.gaps().lock().take(change);
            } else if new_end < end {
                fabric.bounds.set(change.clone(), 0);
                world.gaps().lock().give_back(change);
            }
            fabric.bounds.set(start..new_end, start + bytes);
            (self.addresses, self.len) = (start..new_end, len);
            Ok(true)
        })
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
        self.world.fabric().bounds.set(self.addresses.clone(), 0);
        self.world.gaps().lock().give_back(self.addresses.clone());
    }
}
