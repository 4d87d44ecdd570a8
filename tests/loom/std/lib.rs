//! The standard library, with the parts that synchronise replaced by loom's.
//!
//! The models depend on this crate under the name `std`, so the product's files need no change.

pub use std::*;

pub use loom;

pub mod thread {
    pub use loom::thread::{JoinHandle, spawn, yield_now};
}

pub mod sync {
    pub use std::sync::{Arc, Weak};

    pub use loom::sync::atomic;

    /// Only one thread may set it.
    #[derive(Debug)]
    pub struct OnceLock<T>(atomic::AtomicBool, std::sync::OnceLock<T>);

    impl<T> OnceLock<T> {
        #[expect(clippy::new_without_default, reason = "the product never asks for one")]
        pub fn new() -> Self {
            Self(atomic::AtomicBool::new(false), std::sync::OnceLock::new())
        }

        pub fn get(&self) -> Option<&T> {
            self.0.load(atomic::Ordering::Acquire).then(|| self.1.get())?
        }

        pub fn set(&self, value: T) -> Result<(), T> {
            self.1.set(value).map(|()| self.0.store(true, atomic::Ordering::Release))
        }
    }
}

pub mod time {
    pub use std::time::Duration;

    /// Every wait has already lasted too long, so polling looks once and then sleeps.
    #[derive(Clone, Copy, Debug)]
    pub struct Instant;

    impl Instant {
        pub fn now() -> Self {
            Self
        }

        pub fn elapsed(&self) -> Duration {
            Duration::MAX
        }

        pub fn saturating_duration_since(&self, _earlier: Self) -> Duration {
            Duration::MAX
        }
    }

    impl std::ops::Sub for Instant {
        type Output = Duration;

        fn sub(self, _earlier: Self) -> Duration {
            Duration::MAX
        }
    }
}
