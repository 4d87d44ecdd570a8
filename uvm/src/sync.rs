//! The engine's lock and clock. In the loom models they are loom's, and time stands still.

#[cfg(all(test, feature = "loom"))]
pub(crate) use modelled::*;
#[cfg(not(all(test, feature = "loom")))]
pub(crate) use real::*;

#[cfg(not(all(test, feature = "loom")))]
mod real {
    pub(crate) use std::thread::sleep;
    use std::time::Instant;

    pub(crate) use parking_lot::{Condvar, Mutex, MutexGuard};

    pub(crate) fn now() -> Instant {
        Instant::now()
    }

    /// Unlocks until `condvar` is notified or the `deadline` has passed.
    pub(crate) fn wait<'a, T>(
        condvar: &Condvar,
        mut guard: MutexGuard<'a, T>,
        deadline: Option<Instant>,
    ) -> MutexGuard<'a, T> {
        match deadline {
            Some(deadline) => _ = condvar.wait_until(&mut guard, deadline),
            None => condvar.wait(&mut guard),
        }
        guard
    }
}

#[cfg(all(test, feature = "loom"))]
mod modelled {
    use std::sync::LazyLock;
    use std::time::{Duration, Instant};

    pub(crate) use loom::sync::{Condvar, MutexGuard};

    #[derive(Debug, Default)]
    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }

        pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
            self.0.try_lock().ok()
        }
    }

    pub(crate) fn now() -> Instant {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        *START
    }

    pub(crate) fn sleep(_: Duration) {}

    pub(crate) fn wait<'a, T>(
        condvar: &Condvar,
        guard: MutexGuard<'a, T>,
        _: Option<Instant>,
    ) -> MutexGuard<'a, T> {
        condvar.wait(guard).unwrap()
    }
}
