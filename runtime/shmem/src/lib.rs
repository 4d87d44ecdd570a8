//! OpenSHMEM's C interface to uvm's teams, which `include/shmem.h` declares and documents.
//!
//! It is linked into `libuvm`, so that a program with both interfaces has one runtime.
//! The routines that exist for many types come from the table in `routines.txt`. Each of them calls
//! one generic function here.
//!
//! # Safety
//!
//! Every function has the same contract: a pointer is null, or valid for the elements that the
//! header says are read or written through it. Handles are never dereferenced.

#![allow(unsafe_code)]

/// Defines each function under the C name or names before it.
macro_rules! export {
    () => {};
    ([$($name:expr),+] $signature:tt $(-> $output:ty)? $body:block $($rest:tt)*) => {
        export!(@names [$($name),+] { $signature $(-> $output)? $body });
        export!($($rest)*);
    };
    (@names [$($name:expr),+] $function:tt) => { $(export!(@one $name, $function);)+ };
    (@one $name:expr, { $($function:tt)+ }) => {
        const _: () = {
            // SAFETY: only another SHMEM library has these names, and a program links one.
            #[unsafe(export_name = $name)]
            unsafe extern "C" fn routine $($function)+
        };
    };
}

mod active;
mod arguments;
mod atomic;
mod collective;
mod fold;
mod heap;
mod lock;
mod outcome;
mod rma;
mod signal;
mod team;
mod typed;
mod wait;
mod world;
