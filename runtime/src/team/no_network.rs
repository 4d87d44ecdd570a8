//! What stands in for the network in a build without MPI.

use uvm::fail;

use super::round::{Note, Round};
use super::{Source, Target};
use crate::Result;

#[derive(Debug)]
pub(super) enum Network {}

impl Network {
    /// Fails under `mpirun`, where each rank would otherwise be a world of its own.
    pub(super) fn start() -> Result<Option<(Self, usize, usize)>> {
        let several = |name| std::env::var_os(name).is_some_and(|size| size != "1");
        if several("OMPI_COMM_WORLD_SIZE") || several("PMI_SIZE") {
            fail!(
                Unavailable,
                "mpirun started this program, but uvm was built without its feature `mpi`: \
                 build it with that, or start the program with `uvm run`"
            );
        }
        Ok(None)
    }

    pub(super) fn round(&self, _: Round<'_>) -> Note {
        match *self {}
    }

    pub(super) unsafe fn put(&self, _pe: usize, _address: usize, _: Source<'_, u8>) {
        match *self {}
    }

    pub(super) unsafe fn get(&self, _pe: usize, _address: usize, _: Target<'_, u8>) {
        match *self {}
    }

    pub(super) fn quiet(&self) {
        match *self {}
    }

    pub(super) fn stop(&self) {
        match *self {}
    }

    pub(super) fn abort(&self, _status: i32) {
        match *self {}
    }
}
