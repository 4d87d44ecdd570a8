//! The threads that take faults and hand them to the owners of their addresses.
//!
//! One thread at a time sleeps until a fault arrives. It lets the next thread take over and serves
//! that fault itself, so a fault costs one wake-up. Faults come in bursts, so it then stays awake
//! for a moment, and the next one costs no wake-up at all.
//!
//! Serving a fault can mean a long wait, for a driver or a policy. While all the threads are busy
//! and none finishes, a supervisor starts more, so faults that wait cannot hold up the others.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use crate::gang::spin_until;
use crate::pages::Fault;
use crate::space::Space;
use crate::sys::spawn::spawn_service;
use crate::{Access, Chunk, Result, ThreadId, machine};

/// Long enough for a thread that was just woken to fault again.
const LINGER: Duration = Duration::from_micros(100);
/// How long all the threads may be stuck before another is started.
const PATIENCE: Duration = Duration::from_millis(1);
/// How long to wait after a thread could not be started.
const RETRY: Duration = Duration::from_millis(50);

struct Service {
    space: &'static Space,
    /// Held by the thread that polls for the next fault.
    polling: Mutex<()>,
    /// Held by the thread that sleeps until the next fault.
    sleeping: Mutex<()>,
    roster: Mutex<Roster>,
    /// Signalled when the last free thread takes a fault.
    all_busy: Condvar,
}

/// Starts the threads. They sleep while nothing faults.
pub(crate) fn start(space: &'static Space) -> Result<()> {
    let usual = (machine::cores() + 1).clamp(4, 17);
    let service = Arc::new(Service {
        space,
        polling: Mutex::default(),
        sleeping: Mutex::default(),
        roster: Mutex::new(Roster { usual, ..Roster::default() }),
        all_busy: Condvar::new(),
    });
    service.add_thread()?;
    // With fewer threads the service is slower, and just as right.
    _ = (1..usual).try_for_each(|_| service.add_thread());
    _ = spawn_service(c"uvm-supervisor", move || service.supervise());
    Ok(())
}

impl Service {
    /// Serves faults until enough other threads are free.
    fn work(&self) {
        loop {
            let fault = self.next_fault();
            let mut roster = self.roster.lock();
            if !roster.begin(fault) {
                continue;
            }
            if roster.free == 0 {
                self.all_busy.notify_one();
            }
            drop(roster);
            self.serve(fault);
            if !self.roster.lock().rejoin() {
                return;
            }
        }
    }

    fn next_fault(&self) -> Fault {
        let faults = self.space.faults();
        if let Some(_alone) = self.polling.try_lock() {
            let mut taken = None;
            spin_until(LINGER, || {
                taken = faults.take();
                taken.is_some()
            });
            if let Some(fault) = taken {
                return fault;
            }
        }
        let _alone = self.sleeping.lock();
        loop {
            match faults.take() {
                Some(fault) => return fault,
                None => faults.wait(),
            }
        }
    }

    /// Serves `fault`, and the repeats of it that arrive meanwhile.
    fn serve(&self, fault: Fault) {
        let (faults, chunk) = (self.space.faults(), fault.chunk());
        // Dropping an owner can end its runtime, which is slow, so it is done after the last repeat.
        let mut owners = Vec::new();
        let mut next = Some(fault);
        while let Some(fault) = next {
            let owner = self.space.owner(chunk);
            match &owner {
                Some(owner) => owner.serve(fault),
                None if !self.space.span().contains(chunk) => faults.dismiss(fault),
                // The chunk was freed meanwhile. The thread tries again and gets its SIGSEGV.
                None => faults.wake(chunk.into()),
            }
            next = self.roster.lock().finish(fault);
            if next.is_some() {
                owners.extend(owner);
                owners.dedup_by(|a, b| Arc::ptr_eq(a, b));
            }
        }
    }

    fn add_thread(self: &Arc<Self>) -> Result<()> {
        self.roster.lock().free += 1;
        let service = Arc::clone(self);
        let started = spawn_service(c"uvm-fault", move || service.work());
        started.inspect_err(|_| self.roster.lock().free -= 1)
    }

    fn supervise(self: Arc<Self>) {
        let mut roster = self.roster.lock();
        loop {
            self.all_busy.wait_while(&mut roster, |roster| roster.free > 0);
            let rejoined = roster.rejoined;
            MutexGuard::unlocked(&mut roster, || std::thread::sleep(PATIENCE));
            if roster.rejoined == rejoined {
                MutexGuard::unlocked(&mut roster, || {
                    if self.add_thread().is_err() {
                        std::thread::sleep(RETRY);
                    }
                });
            }
        }
    }
}

/// What makes two messages the same fault.
type Touch = (ThreadId, Chunk, Access);

fn touch_of(fault: Fault) -> Touch {
    (fault.thread, fault.chunk(), fault.access)
}

/// Which faults are being served, and how many threads are left for others.
#[derive(Default)]
struct Roster {
    /// The number of threads that an idle service keeps.
    usual: usize,
    free: usize,
    /// How often a thread has become free.
    rejoined: u64,
    /// The faults being served, each with the latest repeat of it that has arrived meanwhile.
    serving: FxHashMap<Touch, Option<Fault>>,
}

impl Roster {
    /// Says whether the calling thread is to serve `fault`.
    ///
    /// A waiting thread repeats its fault after each signal that it handles. A repeat is left to
    /// the thread that has the first message, so a fault never occupies two. It cannot be dropped,
    /// because it may be a new fault from a thread that has just been woken.
    #[must_use]
    fn begin(&mut self, fault: Fault) -> bool {
        match self.serving.entry(touch_of(fault)) {
            Entry::Occupied(mut repeat) => {
                repeat.insert(Some(fault));
                false
            }
            Entry::Vacant(entry) => {
                entry.insert(None);
                self.free -= 1;
                true
            }
        }
    }

    /// Notes that `fault` was served. Returns a repeat that the calling thread must serve next.
    #[must_use]
    fn finish(&mut self, fault: Fault) -> Option<Fault> {
        let repeat = self.serving.remove(&touch_of(fault))??;
        self.serving.insert(touch_of(fault), None);
        Some(repeat)
    }

    /// Says whether a thread that has finished is still needed, and if so counts it as free.
    #[must_use]
    fn rejoin(&mut self) -> bool {
        let needed = self.free < self.usual;
        self.free += usize::from(needed);
        self.rejoined += 1;
        needed
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::CHUNK_SIZE;

    fn read_at(address: usize) -> Fault {
        let (thread, received) = (ThreadId::current(), Instant::now());
        Fault { address, access: Access::Read, protected: false, registers: None, thread, received }
    }

    #[test]
    fn repeats_occupy_no_thread_and_the_latest_is_served() {
        let mut roster = Roster { usual: 2, free: 2, ..Roster::default() };
        assert!(roster.begin(read_at(0)));
        assert!((1..100).all(|address| !roster.begin(read_at(address))));
        assert!(roster.begin(read_at(CHUNK_SIZE)), "another chunk is another fault");
        assert_eq!(roster.free, 0);

        assert_eq!(roster.finish(read_at(0)).map(|repeat| repeat.address), Some(99));
        assert!(roster.finish(read_at(99)).is_none() && roster.rejoin());
        assert!(roster.begin(read_at(0)));
    }
}
