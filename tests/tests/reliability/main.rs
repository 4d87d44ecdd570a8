//! What could lose a write or hang, each in a process of its own under a watchdog.

#![allow(unsafe_code)]

mod intercept;
mod loans;
mod machines;
mod process;
mod races;
mod scale;
mod support;
mod system_calls;
mod usage;
