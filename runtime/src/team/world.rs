//! Joining the other PEs, and leaving them.

use std::fmt;
use std::ptr::NonNull;

use bytemuck::Pod;

use super::Symmetric;
use crate::{Result, worker};

/// This process as one of the PEs.
#[derive(Clone, Copy)]
pub struct World(uvm_team::World);

impl World {
    /// Joins the other PEs, and waits until they have all called this. It may be called again, and
    /// each call needs its own [`finalize`](Self::finalize).
    ///
    /// # Errors
    ///
    /// Fails if a setting is wrong on any PE, if the PEs have no free addresses in common for the
    /// heap, inside a kernel, and after the last `finalize`. A call that fails needs no `finalize`.
    pub fn init() -> Result<Self> {
        uvm_team::World::init(worker::refuse_inside).map(Self)
    }

    /// The world that this process has joined.
    ///
    /// # Errors
    ///
    /// Fails before [`init`](Self::init), after the last [`finalize`](Self::finalize), and in a
    /// forked child.
    pub fn current() -> Result<Self> {
        uvm_team::World::current().map(Self)
    }

    /// This PE's rank among all of them.
    pub fn my_pe(self) -> usize {
        self.0.my_pe()
    }

    /// The number of PEs.
    pub fn n_pes(self) -> usize {
        self.0.n_pes()
    }

    /// How many teams a PE can be in at once, besides the world and the shared team.
    pub fn max_teams(self) -> usize {
        self.0.max_teams()
    }

    /// Allocates `len` elements that are all zero on every PE, in whole pages of 4 KiB. This is a
    /// collective call of the world team, and a barrier.
    ///
    /// # Errors
    ///
    /// As every [collective call](uvm_team#collective-calls), and if the heap has no room.
    pub fn alloc<T: Pod>(self, len: usize) -> Result<Symmetric<T>> {
        self.0.alloc(len).map(|memory| Symmetric::new(self, memory))
    }

    /// Where this PE can load and store `pe`'s copy of the symmetric memory at `pointer`, if it can.
    pub fn pointer_on<T>(self, pointer: *const T, pe: usize) -> Option<NonNull<T>> {
        self.0.pointer_on(pointer, pe)
    }

    /// Matches one [`init`](Self::init), and is a barrier. The last also destroys every team and
    /// context. Symmetric memory stays, as memory of this PE.
    ///
    /// A PE that exits without this stops the others. No other thread may be using teams.
    ///
    /// # Errors
    ///
    /// Fails if there is no `init` to match. If other PEs make other collective calls with this one
    /// meanwhile, those fail, and so does this, once they have all finalized.
    pub fn finalize(self) -> Result<()> {
        self.0.finalize()
    }

    /// Ends every PE, and the job, with `status`. One PE calls it, at any time.
    ///
    /// Unless MPI ends it first, the caller runs its exit handlers, for which `uvm run` allows two
    /// seconds. They can still put and get, but no collective call waits: those that only
    /// synchronise, free, destroy or finalize succeed, and the others fail.
    pub fn global_exit(self, status: i32) -> ! {
        self.0.global_exit(status)
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
