//! The interface of `parking_lot`, over loom's locks.

use std::loom::sync;
use std::ops::{Deref, DerefMut};

#[derive(Debug, Default)]
pub struct Mutex<T>(sync::Mutex<T>);

pub struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    /// None only while the lock is let go.
    held: Option<sync::MutexGuard<'a, T>>,
}

#[derive(Debug, Default)]
pub struct Condvar(sync::Condvar);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard { mutex: self, held: self.0.lock().ok() }
    }
}

impl<T> MutexGuard<'_, T> {
    pub fn unlocked<R>(guard: &mut Self, work: impl FnOnce() -> R) -> R {
        guard.held = None;
        let result = work();
        *guard = guard.mutex.lock();
        result
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.held.as_ref().unwrap()
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.held.as_mut().unwrap()
    }
}

impl Condvar {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        guard.held = self.0.wait(guard.held.take().unwrap()).ok();
    }

    pub fn wait_while<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        mut go_on: impl FnMut(&mut T) -> bool,
    ) {
        while go_on(guard) {
            self.wait(guard);
        }
    }

    /// The timeout may end at any moment, so this is as if it ended at once.
    pub fn wait_for<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        _timeout: std::time::Duration,
    ) -> bool {
        MutexGuard::unlocked(guard, std::thread::yield_now);
        true
    }

    /// Time does not pass in a model, so this never times out.
    pub fn wait_while_for<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        go_on: impl FnMut(&mut T) -> bool,
        _timeout: std::time::Duration,
    ) {
        self.wait_while(guard, go_on);
    }

    /// The result says that a thread may have been woken. The product ignores it.
    pub fn notify_one(&self) -> bool {
        self.0.notify_one();
        true
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}
