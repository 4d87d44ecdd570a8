//! What stands in for the network in a build without MPI.

use std::sync::Arc;

use uvm::Result;

use crate::blocks::Blocks;
use crate::launcher::Launcher;
use crate::round::{Call, Deal, Note, Round};
use crate::segment::Segment;
use crate::update::{Change, Word};

#[derive(Debug)]
pub(crate) enum Network {}

impl Network {
    pub(crate) fn start(launcher: Option<Launcher>) -> Result<Option<(Self, usize, usize)>> {
        launcher.map_or(Ok(()), Launcher::check_without_mpi).map(|()| None)
    }

    pub(crate) fn ring_at(&self, _: &Arc<Segment>, _place: usize) {
        match *self {}
    }

    pub(crate) fn round(&self, _: Call<'_>, _: Round<'_>) -> Note {
        match *self {}
    }

    pub(crate) fn deal(&self, _: Call<'_>, _: Deal<'_>) -> Note {
        match *self {}
    }

    pub(crate) unsafe fn put(&self, _pe: usize, _target: Blocks, _source: Blocks) {
        match *self {}
    }

    pub(crate) unsafe fn get(&self, _pe: usize, _target: Blocks, _source: Blocks) {
        match *self {}
    }

    pub(crate) unsafe fn update(&self, _pe: usize, _: Blocks, _: Change, _fetches: bool) -> Word {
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
