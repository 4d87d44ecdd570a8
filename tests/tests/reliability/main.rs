//! What could lose a write or hang, each in a process of its own under a watchdog.

#![allow(unsafe_code)]

mod descriptors;
mod duplicates;
mod guest;
mod intercept;
mod loans;
mod machines;
mod mappings;
mod process;
mod races;
mod scale;
mod service;
mod signals;
mod support;
mod system_calls;
mod usage;
mod waits;
