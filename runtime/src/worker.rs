//! Telling the threads that run commands from the program's own.

use std::cell::Cell;
use std::sync::Arc;

use uvm::{Engine, Result, fail};

thread_local! {
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

/// Makes the calling thread one of a device's workers. It counts as the host again once the result
/// is dropped.
pub(crate) fn become_worker(engine: &Arc<Engine>, device: usize) -> impl Drop + use<> {
    IS_WORKER.set(true);
    engine.enlist(device)
}

/// Whether the calling thread runs commands, so that what it waits for might be waiting for it.
pub(crate) fn is_running_here() -> bool {
    IS_WORKER.get()
}

/// Refuses the blocking call `name` inside a kernel.
pub(crate) fn refuse_inside(name: &str) -> Result<()> {
    if is_running_here() {
        fail!(InvalidOperation, "{name} blocks, so it cannot be called inside a kernel");
    }
    Ok(())
}
