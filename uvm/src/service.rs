//! The threads that take faults from the kernel and hand them to their engines.
//!
//! One thread at a time waits in `read`. When a fault arrives it lets the next thread take over and
//! serves that fault itself, so a fault costs one wake-up and a slow one delays no other.

use std::panic::{self, AssertUnwindSafe};

use parking_lot::Mutex;

use crate::space::Space;
use crate::sys::thread::{die, spawn};
use crate::{Result, machine};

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
    static READER: Mutex<()> = Mutex::new(());
    loop {
        let reading = READER.lock();
        let fault = space.uffd().next_fault();
        drop(reading);
        let fault = fault.unwrap_or_else(|e| die(format_args!("cannot read the userfaultfd: {e}")));
        match space.owner(fault.chunk()) {
            Some(engine) => engine.serve(fault),
            None if fault.protected && !space.span().contains(fault.chunk()) => {
                // A swapped-out page can carry its write protection home with it.
                _ = space.uffd().unprotect(fault.chunk().into());
                space.wake(fault.chunk().into());
            }
            // The chunk was freed meanwhile. The thread tries again and gets its SIGSEGV.
            None => space.wake(fault.chunk().into()),
        }
    }
}
