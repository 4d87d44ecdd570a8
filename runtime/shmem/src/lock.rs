//! Locks, which PEs get in the order in which they asked.
//!
//! This is the queue of Mellor-Crummey and Scott, in the two halves of the program's `long`. One
//! half, on PE 0, names the last PE in the queue. The other is each PE's place in the queue, so a
//! PE waits on its own memory, and can sleep. A PE is named by its rank plus one.

use std::ffi::{c_int, c_long};

use uvm_runtime::Result;
use uvm_runtime::internal::fail;
use uvm_team::{Context, Slot, Update, World};

use crate::arguments::slots;
use crate::outcome::or_abort;

/// In a place: a thread of this PE has the lock or is queueing for it. The others wait.
const CLAIMED: u32 = 1 << 31;
/// In a place: this PE has the lock.
const GRANTED: u32 = 1 << 30;
/// In a place: the name of the next PE in the queue.
const NEXT: u32 = GRANTED - 1;

struct Lock<'a> {
    world: World,
    last: &'a Slot<u32>,
    place: &'a Slot<u32>,
}

impl Lock<'_> {
    fn name(&self) -> u32 {
        self.world.my_pe() as u32 + 1
    }

    fn change_last(&self, update: Update<u32>) -> Result<u32> {
        Context::DEFAULT.fetch_update(self.last, update, 0)
    }

    fn change_place(&self, name: u32, update: Update<u32>) -> Result<()> {
        Context::DEFAULT.update(self.place, update, name as usize - 1)
    }

    /// Takes this PE's place for the calling thread, if no other has it.
    fn claim(&self) -> Result<bool> {
        let claim = Update::SetIf { expected: 0, new: CLAIMED };
        Ok(Context::DEFAULT.fetch_update(self.place, claim, self.world.my_pe())? == 0)
    }

    fn set(&self) -> Result<()> {
        while !self.claim()? {
            self.place.wait_until(|place| place == 0)?;
        }
        match self.change_last(Update::Set(self.name()))? {
            0 => self.change_place(self.name(), Update::Or(GRANTED)),
            before => {
                self.change_place(before, Update::Or(self.name()))?;
                self.place.wait_until(|place| place & GRANTED != 0).map(drop)
            }
        }
    }

    fn try_set(&self) -> Result<bool> {
        if self.claim()? {
            if self.change_last(Update::SetIf { expected: 0, new: self.name() })? == 0 {
                return self.change_place(self.name(), Update::Or(GRANTED)).map(|()| true);
            }
            self.change_place(self.name(), Update::Set(0))?;
        }
        self.world.make_way();
        Ok(false)
    }

    fn clear(&self) -> Result<()> {
        if self.place.load() & GRANTED == 0 {
            fail!(InvalidOperation, "this PE does not hold the lock");
        }
        Context::DEFAULT.quiet()?;
        let leave = Update::SetIf { expected: self.name(), new: 0 };
        if self.place.load() & NEXT != 0 || self.change_last(leave)? != self.name() {
            let next = self.place.wait_until(|place| place & NEXT != 0)? & NEXT;
            self.change_place(next, Update::Or(GRANTED))?;
        }
        self.change_place(self.name(), Update::Set(0))
    }
}

/// Makes the call `name` on the `lock`.
///
/// # Safety
///
/// The crate's contract.
unsafe fn call<T>(name: &str, lock: *mut c_long, body: fn(&Lock) -> Result<T>) -> T {
    // SAFETY: passed on to the caller.
    let outcome = unsafe { slots("lock", lock.cast(), 2) }.and_then(|halves| {
        let world = World::current()?;
        world.check_writable(halves)?;
        body(&Lock { world, last: &halves[0], place: &halves[1] })
    });
    or_abort(outcome.map_err(|error| error.context(name)))
}

export! {
    ["shmem_set_lock"] (lock: *mut c_long) {
        // SAFETY: the crate's contract.
        unsafe { call("set_lock", lock, |lock| lock.set()) }
    }

    ["shmem_test_lock"] (lock: *mut c_long) -> c_int {
        // SAFETY: the crate's contract.
        (!unsafe { call("test_lock", lock, |lock| lock.try_set()) }).into()
    }

    ["shmem_clear_lock"] (lock: *mut c_long) {
        // SAFETY: the crate's contract.
        unsafe { call("clear_lock", lock, |lock| lock.clear()) }
    }
}
