//! What stands in for the network in a build without MPI.

use uvm::{Result, fail};

use crate::round::{Note, Round};
use crate::startup::MpiLaunch;
use crate::{Source, Target};

#[derive(Debug)]
pub(crate) enum Network {}

impl Network {
    /// Fails under `mpirun`, where each rank would otherwise be a world of its own.
    pub(crate) fn start(launch: Option<MpiLaunch>) -> Result<Option<(Self, usize, usize)>> {
        if let Some(MpiLaunch { variable, is_alone: false }) = launch {
            fail!(
                Unavailable,
                "an MPI launcher started this program, but uvm was built without its feature \
                 `mpi`: build it with that, start the program with `uvm run`, or unset {variable} \
                 to run alone"
            );
        }
        Ok(None)
    }

    pub(crate) fn round(&self, _: Round<'_>) -> Note {
        match *self {}
    }

    pub(crate) unsafe fn put(&self, _pe: usize, _address: usize, _: Source<'_, u8>) {
        match *self {}
    }

    pub(crate) unsafe fn get(&self, _pe: usize, _address: usize, _: Target<'_, u8>) {
        match *self {}
    }

    pub(crate) fn quiet(&self) {
        match *self {}
    }

    pub(crate) fn stop(&self) {
        match *self {}
    }

    pub(crate) fn abort(&self, _status: i32) {
        match *self {}
    }
}
