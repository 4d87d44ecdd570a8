//! Loom models of the hand-offs between threads. Loom runs each in every order, up to a bound on
//! preemptions, and fails on a data race, a deadlock or a broken assertion.
//!
//! The product's source files are compiled here unchanged. This one crate answers to the names of
//! all the crates that they use, and `stand_ins` has whatever else they mention. It is a program and
//! not a test, because those files' own unit tests cannot run under loom.

extern crate self as parking_lot;
extern crate self as uvm;

mod gang_models;
mod locks;
mod stand_ins;
mod stream;

#[allow(dead_code)]
#[path = "../../../uvm/src/error.rs"]
mod error;
#[allow(dead_code)]
#[path = "../../../uvm/src/gang.rs"]
mod gang;
#[allow(dead_code)]
#[path = "../../../runtime/src/region.rs"]
mod region;

use std::loom::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use error::{Error, ErrorKind, Result};
use locks::{Condvar, Mutex, MutexGuard};
use region::Region;
use stand_ins::*;

/// A number in plain memory. Loom fails the model if two uses of it race.
#[derive(Clone, Debug, Default)]
struct Plain(Arc<Cell>);

#[derive(Debug, Default)]
struct Cell(UnsafeCell<u32>);

// SAFETY: loom runs one thread at a time, and panics before any use that would be a race.
unsafe impl Sync for Cell {}

impl Plain {
    fn get(&self) -> u32 {
        // SAFETY: as above.
        self.0.0.with(|value| unsafe { *value })
    }

    fn set(&self, new: u32) {
        // SAFETY: as above.
        self.0.0.with_mut(|value| unsafe { *value = new });
    }

    fn add(&self) {
        self.set(self.get() + 1);
    }
}

macro_rules! check {
    ($($model:path),* $(,)?) => {$(
        print!("{} ... ", stringify!($model));
        std::io::Write::flush(&mut std::io::stdout()).unwrap();
        println!("ok, in {} orders", explore($model));
    )*};
}

fn explore(model: fn()) -> usize {
    let mut builder = std::loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    let orders = Arc::new(core::sync::atomic::AtomicUsize::new(0));
    let counted = Arc::clone(&orders);
    builder.check(move || {
        counted.fetch_add(1, Relaxed);
        model();
    });
    orders.load(Relaxed)
}

fn main() {
    check!(
        stream::commands_run_in_order_and_are_dropped_before_they_end,
        stream::a_failure_crosses_streams_and_is_reported_once,
        stream::synchronising_races_the_end_of_the_stream,
        stream::an_idle_stream_has_ended_its_events,
        stream::a_freed_allocation_outlives_the_command_that_uses_it,
        stream::a_launch_races_a_free_that_finds_its_queue_empty,
        stream::a_waiter_races_the_thread_for_a_lone_kernel,
        stream::the_failure_of_a_lone_kernel_is_reported_once,
        gang_models::work_is_done_once_and_over_on_return,
        gang_models::urgent_work_calls_the_helper_away,
    );
}
