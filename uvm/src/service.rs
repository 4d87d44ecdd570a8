//! The threads that take faults from the kernel and hand them to their engines.
//!
//! One thread at a time sleeps until a fault arrives. It lets the next thread take over and serves
//! that fault itself, so a fault costs one wake-up and a slow one delays no other. Faults come in
//! bursts, so it then stays awake for a moment, and the next one costs no wake-up at all.

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use parking_lot::Mutex;

use crate::gang::spin_until;
use crate::pages::{Fault, FaultSource};
use crate::space::Space;
use crate::sys::thread::{die, spawn};
use crate::{Result, machine};

/// Long enough for a thread that was just woken to fault again.
const LINGER: Duration = Duration::from_micros(100);

/// Starts the threads. They run for the life of the process, and sleep while nothing faults.
pub(crate) fn start(space: &'static Space) -> Result<()> {
    for started in 0..(machine::cores() + 1).clamp(4, 17) {
        let body = move || {
            _ = panic::catch_unwind(AssertUnwindSafe(|| serve(space)));
            die("the fault service panicked");
        };
        match spawn("uvm-fault", body) {
            Err(error) if started == 0 => return Err(error),
            // Fewer threads are slower, and just as right.
            Err(_) => break,
            Ok(_detached) => {}
        }
    }
    Ok(())
}

fn serve(space: &Space) -> ! {
    let faults = space.faults();
    loop {
        let fault = next_fault(faults);
        match space.owner(fault.chunk()) {
            Some(owner) => owner.serve(fault),
            None if !space.span().contains(fault.chunk()) => faults.dismiss(fault),
            // The chunk was freed meanwhile. The thread tries again and gets its SIGSEGV.
            None => faults.wake(fault.chunk().into()),
        }
    }
}

fn next_fault(faults: &dyn FaultSource) -> Fault {
    static AWAKE: Mutex<()> = Mutex::new(());
    static ASLEEP: Mutex<()> = Mutex::new(());
    if let Some(_alone) = AWAKE.try_lock() {
        let mut taken = None;
        spin_until(LINGER, || {
            taken = faults.take();
            taken.is_some()
        });
        if let Some(fault) = taken {
            return fault;
        }
    }
    let _alone = ASLEEP.lock();
    loop {
        match faults.take() {
            Some(fault) => return fault,
            None => faults.wait(),
        }
    }
}
