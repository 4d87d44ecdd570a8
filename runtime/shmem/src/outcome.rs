//! Telling a C program how a call went.

use std::ffi::c_int;
use std::io::{self, Write};

use uvm_runtime::{Error, ErrorKind, Result};
use uvm_team::{Team, World};

/// Says on stderr what went wrong. OpenSHMEM gives a program no other way to learn it.
#[cold]
pub(crate) fn report(error: &Error) {
    let who = World::current().map_or(String::new(), |world| format!("PE {}: ", world.my_pe()));
    _ = io::stderr().write_all(format!("uvm-shmem: {who}{error}\n").as_bytes());
}

/// The result of a routine that returns a status.
pub(crate) fn status(outcome: Result<()>) -> c_int {
    outcome.inspect_err(report).map_or_else(|error| error.code(), |()| 0)
}

/// The status of a call on `team`. OpenSHMEM defines what `SHMEM_TEAM_INVALID` gives, and programs
/// rely on it, so that is not reported.
#[inline(never)]
pub(crate) fn status_on(team: Team, outcome: Result<()>) -> c_int {
    if team == Team::INVALID { ErrorKind::InvalidValue as c_int } else { status(outcome) }
}

/// The result of a routine that has no way to fail.
#[inline]
pub(crate) fn or_abort<T>(outcome: Result<T>) -> T {
    outcome.unwrap_or_else(|error| {
        report(&error);
        std::process::abort()
    })
}

/// Passes on the `arguments` of the collective call `name`. If they are bad, the team's other
/// members are told so.
pub(crate) fn or_refuse<T>(team: Team, name: &str, arguments: Result<T>) -> Result<T> {
    arguments.inspect_err(|error| team.refuse(error)).map_err(|error| error.context(name))
}
