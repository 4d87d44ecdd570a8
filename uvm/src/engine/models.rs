//! Loom models of the engine. They run its real code on pretend hardware, in every order of up to two
//! preemptions, and fail on a deadlock or a broken assertion.

use std::sync::Arc;
use std::time::Duration;

use loom::thread;

use super::planner::{Aim, Application, Cause, Leaning, Leg};
use super::rig::{GPU, Rig, THREADS, chunk, fault};
use super::{housekeeper, reserve, run};
use crate::Access::{Read, Write};
use crate::Location::Host;
use crate::{Access, Advice, Location, Span, ThreadId};

/// The threads that the models' faults come from.
const ON_HOST: i32 = 1;
const WORKER: i32 = 2;

impl Rig {
    /// Touches the first chunk as a thread does, which faults until the touch succeeds.
    fn touch(&self, thread: i32, access: Access) -> u32 {
        loop {
            if let Some(value) = self.machine.lock().touch(chunk(0), access) {
                return value;
            }
            super::fault::serve(&self.executor, fault(thread, chunk(0), access));
            // A fault that was queued is served by whoever ends the loan.
            self.executor.wait(|tables| match tables.reservations.has_touches() {
                true => super::executor::Poll::Pending(None),
                false => super::executor::Poll::Ready(()),
            });
        }
    }

    fn prefetch(&self, span: Span, to: Location) {
        self.executor
            .run(Cause::Prefetch, |_| vec![Leg::new(Aim::Bring(to, Read), [span])])
            .unwrap();
    }

    /// Runs a kernel on the GPU that adds one to the first chunk.
    fn launch(&self) {
        let ranges = vec![(chunk(0).into(), Write)];
        let loan = reserve::lend(
            &self.executor,
            Application {
                device: GPU,
                ranges,
                thread: ThreadId(3),
                kept: None,
                insists: false,
                leaning: Leaning::Advised,
            },
        );
        self.machine.lock().touch_on_gpu(chunk(0), Write);
        reserve::end(&self.executor, loan.unwrap());
    }
}

/// Runs `threads` at once, from a state in which the first chunk is mapped on the host, and checks
/// that the chunk has been written `writes` times.
fn race(read_mostly: bool, writes: u32, threads: &'static [fn(&Rig)]) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (model.preemption_bound.or(Some(2)), 100_000);
    let spawn = |body: Box<dyn FnOnce() + Send>| {
        thread::Builder::new().stack_size(1 << 16).spawn(body).unwrap()
    };
    let run_all = move || {
        let rig = Arc::new(Rig::new());
        rig.executor.update(|tables| {
            tables.hints.update(chunk(0).into(), |hints| hints.read_mostly = read_mostly);
            tables.runs.enlist(ThreadId(WORKER), THREADS);
            tables.runs.start(THREADS);
        });
        rig.prefetch(chunk(0).into(), Host);
        let start = |&body: &fn(&Rig)| {
            let rig = Arc::clone(&rig);
            spawn(Box::new(move || body(&rig)))
        };
        let others: Vec<_> = threads[1..].iter().map(start).collect();
        threads[0](&rig);
        others.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(rig.touch(ON_HOST, Read), writes);
        let copies: Vec<_> =
            rig.executor.update(|tables| tables.chunks.get(chunk(0)).copies().collect());
        assert!(
            copies.iter().all(|&(_, frame)| rig.machine.lock().value(frame) == writes),
            "a copy is stale"
        );
    };
    // The model's first thread has too small a stack.
    model.check(move || spawn(Box::new(run_all)).join().unwrap());
}

#[test]
fn writers_on_both_sides_race_a_prefetch() {
    race(
        false,
        2,
        &[
            |rig| rig.prefetch(chunk(0).into(), THREADS),
            |rig| _ = rig.touch(ON_HOST, Write),
            |rig| _ = rig.touch(WORKER, Write),
        ],
    );
}

#[test]
fn a_write_races_the_making_of_a_duplicate() {
    race(
        true,
        1,
        &[
            |rig| {
                run::prepare(&rig.executor, THREADS, &[], false);
                assert!(rig.touch(WORKER, Read) <= 1);
            },
            |rig| assert_eq!(rig.touch(ON_HOST, Write), 1),
        ],
    );
}

#[test]
fn a_held_chunk_never_faults() {
    race(
        true,
        1,
        &[
            |rig| {
                let hold =
                    reserve::hold(&rig.executor, chunk(0).into(), ThreadId(ON_HOST)).unwrap();
                rig.machine.lock().touch(chunk(0), Write).expect("a system call would have failed");
                reserve::end(&rig.executor, hold);
            },
            |rig| rig.prefetch(chunk(0).into(), GPU),
            |rig| run::prepare(&rig.executor, THREADS, &[], false),
        ],
    );
}

#[test]
fn a_touch_waits_for_a_kernel_and_is_then_served() {
    race(false, 3, &[|rig| (0..2).for_each(|_| rig.launch()), |rig| _ = rig.touch(ON_HOST, Write)]);
}

#[test]
fn a_kernel_keeps_its_extent_from_evictions_and_from_the_housekeeper() {
    race(
        false,
        1,
        &[Rig::launch, |rig| {
            rig.prefetch(Span::new(chunk(3), 3), GPU);
            housekeeper::release(&rig.executor, Span::EVERYTHING, Duration::ZERO);
        }],
    );
}

#[test]
fn a_kernel_that_reaches_a_chunk_in_place_races_a_touch_and_a_prefetch() {
    race(
        false,
        3,
        &[
            |rig| {
                rig.executor.update(|tables| {
                    tables.hints.update(chunk(0).into(), |hints| hints.apply(Advice::AccessedBy(1)))
                });
                (0..2).for_each(|_| rig.launch());
            },
            |rig| {
                rig.prefetch(chunk(1).into(), GPU);
                rig.touch(ON_HOST, Write);
            },
        ],
    );
}

#[test]
fn a_kernel_races_a_hold() {
    race(
        false,
        2,
        &[Rig::launch, |rig| {
            let hold = reserve::hold(&rig.executor, chunk(0).into(), ThreadId(ON_HOST)).unwrap();
            rig.machine.lock().touch(chunk(0), Write).expect("a system call would have failed");
            reserve::end(&rig.executor, hold);
        }],
    );
}
