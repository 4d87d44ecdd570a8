//! Allocations in the symmetric heap, and a runtime's buffers as the ends of copies.

use std::ops::Deref;

use bytemuck::Pod;

use super::{Slot, Source, Target, World};
use crate::{BufferFlags, HostBuffer, Managed, RawBuffer, Region, Result, Runtime};

/// Elements that every PE has a copy of, at the same address.
///
/// It is force-host memory, which kernels use in place, and derefs to this PE's [`Slot`]s. Dropping
/// it does not wait for the other PEs, which can still use this one's copy. Its addresses are used
/// again once they have all dropped it.
#[derive(Debug)]
pub struct Symmetric<T> {
    world: World,
    /// This comes before `memory`, so that kernels have finished before the heap reuses it.
    attachments: Attachments,
    memory: uvm_team::Symmetric<T>,
}

/// The buffers through which runtimes know an allocation. Dropping them waits for queued work.
#[derive(Debug, Default)]
struct Attachments(Vec<RawBuffer>);

impl Drop for Attachments {
    fn drop(&mut self) {
        if !uvm::forked() {
            self.0.drain(..).for_each(RawBuffer::release);
        }
    }
}

impl<T: Pod> Symmetric<T> {
    pub(super) fn new(world: World, memory: uvm_team::Symmetric<T>) -> Self {
        Self { world, attachments: Attachments::default(), memory }
    }

    /// The address of the first element, which is the same on every PE.
    pub fn as_ptr(&self) -> *mut T {
        self.memory.as_ptr()
    }

    /// The copy that the PE with the world rank `pe` has, if this one can load and store it. It can
    /// for itself and, unless IPC is off, for the other PEs of its node.
    ///
    /// A rank in any other team, even the shared one, must first be [translated](super::Team::translate_pe).
    pub fn on(&self, pe: usize) -> Option<&[Slot<T>]> {
        self.memory.on(pe)
    }

    /// This PE's copy as a plain slice, as [`Scope::lend`](crate::Scope::lend) takes.
    ///
    /// # Safety
    ///
    /// No other PE reads or writes that copy while the slice lives.
    pub unsafe fn as_mut_slice(&mut self) -> &mut [T] {
        // SAFETY: `self` is borrowed mutably, and the caller answers for the other PEs.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len()) }
    }

    /// Makes every copy that this PE can [reach](Self::on) a force-host buffer of `runtime`, for as
    /// long as this lives. A GPU needs that, and pins them. A thread device does not.
    ///
    /// # Errors
    ///
    /// Fails if they are attached to that runtime already, or one of its devices refuses them.
    pub fn attach(&mut self, runtime: &Runtime) -> Result<()> {
        let flags = BufferFlags::FORCE_HOST | BufferFlags::USE_HOST_POINTER;
        let buffers = (0..self.world.n_pes())
            .filter_map(|pe| self.world.pointer_on(self.as_ptr().cast(), pe))
            // SAFETY: heaps stay mapped and writable.
            .map(|start| unsafe {
                runtime.create_buffer(flags, self.memory.size(), start.as_ptr())
            })
            .collect::<Result<Vec<_>>>();
        self.attachments.0.extend(buffers.map_err(|error| error.context("attach"))?);
        Ok(())
    }

    /// Drops it on every PE, and gives its memory back to the system at once. This is a collective
    /// call of the world team, and a barrier.
    ///
    /// # Errors
    ///
    /// As every [collective call](uvm_team#collective-calls). It is dropped all the same.
    pub fn free(self) -> Result<()> {
        drop(self.attachments);
        self.memory.free()
    }
}

impl<T: Pod> Deref for Symmetric<T> {
    type Target = [Slot<T>];

    fn deref(&self) -> &[Slot<T>] {
        &self.memory
    }
}

impl<T: Pod> From<&Symmetric<T>> for Region {
    fn from(buffer: &Symmetric<T>) -> Self {
        Self::of(&buffer[..])
    }
}

impl<'a, T: Pod> From<&'a Symmetric<T>> for Source<'a, T> {
    fn from(buffer: &'a Symmetric<T>) -> Self {
        Self::from(&buffer[..])
    }
}

impl<'a, T: Pod> From<&'a Symmetric<T>> for Target<'a, T> {
    fn from(buffer: &'a Symmetric<T>) -> Self {
        Self::from(&buffer[..])
    }
}

macro_rules! runtime_buffers {
    ($($buffer:ty),*) => {$(
        impl<'a, T: Pod + Send + Sync> From<&'a $buffer> for Source<'a, T> {
            fn from(buffer: &'a $buffer) -> Self {
                Self::from(&buffer[..])
            }
        }

        impl<'a, T: Pod + Send + Sync> From<&'a mut $buffer> for Target<'a, T> {
            fn from(buffer: &'a mut $buffer) -> Self {
                Self::from(&mut buffer[..])
            }
        }
    )*};
}

runtime_buffers!(Managed<T>, HostBuffer<'_, T>);
