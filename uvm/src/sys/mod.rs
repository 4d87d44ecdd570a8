//! The system calls. Nothing else in the crate makes one, except through `std` or the GPU driver.

#![allow(unsafe_code)]

pub(crate) mod memory;
pub(crate) mod process;
pub(crate) mod reserve;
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
        _ => ErrorKind::Unavailable.error(errno),
    };
    cause.context(doing)
}
