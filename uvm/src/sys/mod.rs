//! The system calls. Nothing else in the crate makes one, except through `std` or the GPU driver.

#![allow(unsafe_code)]

pub(crate) mod descriptor;
pub(crate) mod freeze;
pub(crate) mod futex;
mod lifetime;
mod loader;
pub(crate) mod memory;
pub(crate) mod process;
pub(crate) mod segv;
pub(crate) mod spare;
pub(crate) mod spawn;
pub(crate) mod thread;
pub(crate) mod uffd;

use std::fmt::Display;

pub(crate) use nix::errno::Errno;

use crate::{Error, ErrorKind, machine};

/// Explains a failed call on the address space, with its remedy where there is one.
pub(crate) fn explain(doing: impl Display, errno: Errno) -> Error {
    let cause = match errno {
        Errno::ENOMEM => machine::exhausted_limit(),
        Errno::EBUSY => ErrorKind::InvalidOperation
            .error("its pages are pinned, as they are during direct I/O: try again afterwards"),
        Errno::ESTALE => ErrorKind::InvalidOperation.error(
            "the program has replaced or dropped its pages, as mmap, munmap and madvise can: \
             use discard instead",
        ),
        Errno::EAGAIN => ErrorKind::OutOfResources.error(
            "more memory would be locked than `ulimit -l` allows: \
             call mlockall with MCL_FUTURE only after uvm's memory has been allocated",
        ),
        _ => ErrorKind::Unavailable.error(errno),
    };
    cause.context(doing)
}
