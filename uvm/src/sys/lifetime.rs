//! Ending a process when the program's own threads have all ended.
//!
//! The C library exits when the last thread calls `pthread_exit`. uvm's threads would keep that
//! from happening, and take no signals. So once the thread that loaded uvm has ended, which is
//! usually the main one, another looks now and then for any thread that is not uvm's.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;
use std::{process, ptr, thread};

use parking_lot::Mutex;
use procfs::process::Process;

use super::spawn::spawn_service;
use super::thread::{ThreadId, forked};

const INTERVAL: Duration = Duration::from_millis(500);

static OURS: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());
/// The process in which the thread that loaded uvm is known to be alive, or 0.
static WITNESSED: AtomicU32 = AtomicU32::new(0);
static HAS_THREADS: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        let mut key = 0;
        // SAFETY: the first call only writes `key`, and the value is never used as a pointer.
        let is_set = unsafe {
            libc::pthread_key_create(&mut key, Some(on_end)) == 0
                && libc::pthread_setspecific(key, ptr::dangling()) == 0
        };
        WITNESSED.store(if is_set { process::id() } else { 0 }, SeqCst);
    }
    extern "C" fn on_end(_: *mut c_void) {
        WITNESSED.store(0, SeqCst);
        watch_if_needed();
    }
    on_load
};

/// Runs `body` as one of uvm's own threads.
pub(super) fn run_as_ours<R>(body: impl FnOnce() -> R) -> R {
    struct Enrolled(i32);
    impl Drop for Enrolled {
        fn drop(&mut self) {
            if !forked() {
                OURS.lock().remove(&self.0);
            }
        }
    }
    let enrolled = Enrolled(ThreadId::current().0);
    OURS.lock().insert(enrolled.0);
    if !HAS_THREADS.swap(true, SeqCst) {
        watch_if_needed();
    }
    body()
}

fn watch_if_needed() {
    static WATCH: Once = Once::new();
    if HAS_THREADS.load(SeqCst) && WITNESSED.load(SeqCst) != process::id() && !forked() {
        WATCH.call_once(|| _ = spawn_service(c"uvm-lifetime", watch));
    }
}

fn watch() {
    loop {
        thread::sleep(INTERVAL);
        // A listing can miss a thread that starts while its starter ends. Two that agree cannot.
        if only_ours().is_some_and(|threads| only_ours() == Some(threads)) {
            process::exit(0);
        }
    }
}

/// The process's threads, if they are all uvm's. The main thread stays listed after its end.
fn only_ours() -> Option<Vec<i32>> {
    let process =
        Process::myself().ok().filter(|it| it.stat().is_ok_and(|stat| stat.state == 'Z'))?;
    let threads = process.tasks().ok()?.map(|task| Some(task.ok()?.tid));
    let threads: Vec<i32> = threads.collect::<Option<_>>()?;
    let ours = OURS.lock();
    threads.iter().all(|id| *id == process.pid || ours.contains(id)).then_some(threads)
}
