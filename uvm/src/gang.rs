//! Threads that help a caller finish one piece of work.
//!
//! The caller posts a step function, calls it until it reports that nothing is left, withdraws it,
//! and waits for the helpers that are still inside. Because the caller works too, work never waits
//! for a free helper, and small work needs no wake-up at all.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::Result;
use crate::sys::spawn::spawn;
use crate::sys::thread::{die, forked};

/// Whether helpers leave other work for this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// The program is running, and nothing waits for this yet.
    Background,
    /// Helpers come when they are free.
    Normal,
    /// Helpers come as soon as they finish a step.
    Urgent,
}

type Step<'a> = dyn Fn() -> bool + Sync + 'a;

struct Task {
    step: &'static Step<'static>,
    priority: Priority,
    /// Helpers that may be using `step`. Raised only under the queue's lock, while posted.
    inside: Arc<AtomicUsize>,
    /// How many more helpers may join.
    places: usize,
}

#[derive(Default)]
struct Queue {
    tasks: Vec<Task>,
    closed: bool,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    posted: Condvar,
    left: Condvar,
    /// Urgent tasks that have places left.
    calling: AtomicUsize,
}

/// A set of sleeping helper threads.
pub struct Gang {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
}

impl Gang {
    /// A gang in which `size` threads work at once, the caller included. Each helper holds what
    /// `enlist` returns for as long as it lives.
    pub fn new<G>(
        name: &str,
        size: usize,
        enlist: impl Fn() -> G + Clone + Send + 'static,
    ) -> Result<Self> {
        let mut gang = Self { shared: Arc::default(), helpers: Vec::new() };
        for _ in 1..size {
            let (shared, enlist) = (Arc::clone(&gang.shared), enlist.clone());
            gang.helpers.push(spawn(name, move || {
                let _enlisted = enlist();
                shared.help();
            })?);
        }
        Ok(gang)
    }

    /// How many threads work at once, the caller included.
    pub fn size(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Calls `step` on up to `threads` threads, this one included, until it returns `false`.
    ///
    /// Once `step` has returned `false` it must keep doing so. A panic in it aborts the process.
    pub fn run(&self, threads: usize, priority: Priority, step: &Step<'_>) {
        let places = threads.min(self.size()).saturating_sub(1);
        if places == 0 {
            return drain(step, || true);
        }
        let shared = &*self.shared;
        let inside = Arc::new(AtomicUsize::new(0));
        // SAFETY: helpers use `step` only while counted in `inside`. Before this function returns
        // it withdraws the task and sees that count at zero, and it cannot unwind in between.
        let step = unsafe { std::mem::transmute::<&Step<'_>, &'static Step<'static>>(step) };
        shared.edit(&mut shared.queue.lock(), |tasks| {
            tasks.push(Task { step, priority, inside: Arc::clone(&inside), places });
        });
        // Not `notify_all`, which wakes each helper only when the one before it has got going.
        (0..places).for_each(|_| _ = shared.posted.notify_one());

        drain(step, || true);

        shared.withdraw(&mut shared.queue.lock(), &inside);
        let alone = || inside.load(Ordering::Acquire) == 0;
        if !spin_until(HAND_OFF, alone) {
            shared.left.wait_while(&mut shared.queue.lock(), |_| !alone());
        }
    }

    /// Calls `each` once for every index below `count`, on up to `threads` threads.
    pub fn for_each(
        &self,
        count: usize,
        threads: usize,
        priority: Priority,
        each: impl Fn(usize) + Sync,
    ) {
        let next = AtomicUsize::new(0);
        self.run(threads.min(count), priority, &|| {
            let index = next.fetch_add(1, Ordering::Relaxed);
            (index < count).then(|| each(index)).is_some()
        });
    }
}

impl Shared {
    fn help(&self) {
        let mut queue = self.queue.lock();
        while !queue.closed {
            let joined = self.edit(&mut queue, |tasks| {
                let open = tasks.iter_mut().rev().filter(|task| task.places > 0);
                let task = open.max_by_key(|task| task.priority)?;
                task.places -= 1;
                task.inside.fetch_add(1, Ordering::Relaxed);
                Some((task.step, task.priority, Arc::clone(&task.inside)))
            });
            let Some((step, priority, inside)) = joined else {
                self.posted.wait(&mut queue);
                continue;
            };
            let mut called_away = false;
            MutexGuard::unlocked(&mut queue, || {
                drain(step, || {
                    called_away =
                        priority < Priority::Urgent && self.calling.load(Ordering::Relaxed) > 0;
                    !called_away
                });
            });
            if called_away {
                let mut tasks = queue.tasks.iter_mut();
                if let Some(task) = tasks.find(|task| Arc::ptr_eq(&task.inside, &inside)) {
                    task.places += 1;
                }
            } else {
                self.withdraw(&mut queue, &inside);
            }
            if inside.fetch_sub(1, Ordering::Release) == 1 {
                self.left.notify_all();
            }
        }
    }

    fn withdraw(&self, queue: &mut Queue, inside: &Arc<AtomicUsize>) {
        self.edit(queue, |tasks| tasks.retain(|task| !Arc::ptr_eq(&task.inside, inside)));
    }

    /// Changes the posted tasks and keeps `calling` true to them.
    fn edit<R>(&self, queue: &mut Queue, change: impl FnOnce(&mut Vec<Task>) -> R) -> R {
        let result = change(&mut queue.tasks);
        let calling = |task: &&Task| task.priority == Priority::Urgent && task.places > 0;
        self.calling.store(queue.tasks.iter().filter(calling).count(), Ordering::Relaxed);
        result
    }
}

/// Calls `step` for as long as it has work and `stay` agrees.
fn drain(step: &Step<'_>, mut stay: impl FnMut() -> bool) {
    let steps = std::panic::AssertUnwindSafe(|| while step() && stay() {});
    if std::panic::catch_unwind(steps).is_err() {
        die("a thread panicked in work that others share");
    }
}

/// About how long it takes a thread to sleep and be woken.
pub const HAND_OFF: Duration = Duration::from_micros(50);

/// Polls `done` for as long as `patience`, and says whether it came true.
pub fn spin_until(patience: Duration, mut done: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !done() {
        if started.elapsed() > patience {
            return false;
        }
        std::thread::yield_now();
    }
    true
}

impl Drop for Gang {
    fn drop(&mut self) {
        if forked() {
            return std::mem::forget(std::mem::take(&mut self.helpers));
        }
        self.shared.queue.lock().closed = true;
        self.shared.posted.notify_all();
        for helper in self.helpers.drain(..) {
            // A helper cannot panic: `drain` aborts instead.
            _ = helper.join();
        }
    }
}

impl fmt::Debug for Gang {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gang").field("size", &self.size()).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::AtomicBool;
    use std::thread;

    use super::*;

    #[test]
    fn every_index_is_visited_once_with_callers_competing() {
        let gang = Gang::new("test", 4, || ()).unwrap();
        thread::scope(|scope| {
            for priority in [Priority::Normal, Priority::Urgent, Priority::Normal] {
                let gang = &gang;
                scope.spawn(move || {
                    for count in 0..200 {
                        let visits: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                        let visit = |i: usize| _ = visits[i].fetch_add(1, Ordering::Relaxed);
                        gang.for_each(count, 4, priority, visit);
                        assert!(visits.into_iter().all(|visits| visits.into_inner() == 1));
                    }
                });
            }
        });
    }

    #[test]
    fn a_helper_leaves_normal_work_for_urgent_work() {
        let gang = Gang::new("test", 2, || ()).unwrap();
        let (helped, finished) = (AtomicBool::new(false), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                gang.run(2, Priority::Normal, &|| {
                    helped.fetch_or(thread::current().name() == Some("test"), Ordering::Relaxed);
                    !finished.load(Ordering::Relaxed)
                });
            });
            while !helped.load(Ordering::Relaxed) {
                thread::yield_now();
            }
            // Only two threads at once can pass the barrier.
            let both = Barrier::new(2);
            gang.for_each(2, 2, Priority::Urgent, |_| _ = both.wait());
            assert!(!finished.swap(true, Ordering::Relaxed));
        });
    }
}
