//! Replacing the pages of the program's own memory while its threads run.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::segv::{self, Server, Touch};
use super::{memory, spawn};

static WATCHED: OnceLock<Range<usize>> = OnceLock::new();
static IS_FROZEN: AtomicBool = AtomicBool::new(false);

/// Calls `body`, which may make `addresses` read-only for a while. A thread that writes to them
/// meanwhile waits until `body` returns, and then writes again.
///
/// # Panics
///
/// If it has been called before.
pub fn holding_writers<R>(addresses: Range<usize>, body: impl FnOnce() -> R) -> R {
    WATCHED.set(addresses).expect("a process does this once");
    segv::install(Server::Freeze, wait);
    // A signal handler that wrote on this thread would wait for ever.
    spawn::without_signals(|| {
        IS_FROZEN.store(true, SeqCst);
        let result = body();
        IS_FROZEN.store(false, SeqCst);
        result
    })
}

/// The signal for a write may arrive long after the thaw, so this stays installed.
fn wait(touch: &Touch<'_>) -> bool {
    if !WATCHED.get().is_some_and(|watched| watched.contains(&touch.address)) {
        return false;
    }
    while IS_FROZEN.load(SeqCst) {
        std::thread::yield_now();
    }
    memory::is_allowed(touch.address, touch.access)
}
