//! OpenSHMEM's C interface to uvm's teams, which `include/shmem.h` declares and documents.
//!
//! It is linked into `libuvm`, so that a program with both interfaces has one runtime.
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

mod data;
mod team;
mod world;

use std::ffi::c_int;
use std::io::{self, Write};

use uvm_runtime::team::World;
use uvm_runtime::{Error, ErrorKind, Result};

/// Says on stderr what went wrong. OpenSHMEM gives a program no other way to learn it.
fn report(error: &Error) {
    let who = World::current().map_or(String::new(), |world| format!("PE {}: ", world.my_pe()));
    _ = io::stderr().write_all(format!("uvm-shmem: {who}{error}\n").as_bytes());
}

/// The result of a routine that returns a status.
fn status(outcome: Result<()>) -> c_int {
    outcome.inspect_err(report).map_or_else(|error| error.code(), |()| 0)
}

/// The result of a routine that has no way to fail.
fn or_abort<T>(outcome: Result<T>) -> T {
    outcome.unwrap_or_else(|error| {
        report(&error);
        std::process::abort()
    })
}

/// A rank, a size or a count that C gave as an `int`.
fn natural(name: &str, value: c_int) -> Result<usize> {
    usize::try_from(value).map_err(|_| {
        ErrorKind::InvalidValue.error(format_args!("{name} cannot be negative, and is {value}"))
    })
}

/// The error for the null argument `name`.
fn null(name: &str) -> Error {
    ErrorKind::InvalidValue.error(format_args!("{name} is NULL"))
}
