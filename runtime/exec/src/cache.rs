//! Stream-ordered allocations that have been freed, and that earlier work may still be using.

use std::collections::BTreeMap;
use std::thread::{self, ThreadId};

use uvm_runtime::internal::cuda::{Marker, sys as cu};

use crate::driver::{PER_THREAD_STREAM, Status};

/// Tells one stream from every other, which its handle does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamId(u64, Option<ThreadId>);

impl StreamId {
    /// # Safety
    ///
    /// `stream` is a live stream, or one of CUDA's default streams.
    pub(crate) unsafe fn of(stream: cu::CUstream) -> Result<Self, Status> {
        let mut number = 0;
        // SAFETY: the caller vouches for the stream, and the call only writes `number`.
        Status::from(unsafe { cu::cuStreamGetId(stream, &mut number) }).result()?;
        Ok(Self(number, (stream == PER_THREAD_STREAM).then(|| thread::current().id())))
    }
}

/// By size and address: the stream that freed each, and the marker behind its last use.
#[derive(Debug, Default)]
pub(crate) struct Cache(BTreeMap<(usize, usize), (StreamId, Marker)>);

impl Cache {
    pub(crate) fn add(&mut self, address: usize, bytes: usize, stream: StreamId, freed: Marker) {
        self.0.insert((bytes, address), (stream, freed));
    }

    /// The address of a block of `bytes`, or a quarter more, that work on `stream` can use next.
    pub(crate) fn take(&mut self, bytes: usize, stream: StreamId) -> Option<usize> {
        /// Asking the driver about every block of a busy stream would cost more than a new block.
        const MOST_ASKED: usize = 4;
        let fitting = || self.0.range((bytes, 0)..=(bytes.saturating_add(bytes / 4), usize::MAX));
        let own = fitting().find(|(_, (freed_on, _))| *freed_on == stream);
        let unused = || fitting().take(MOST_ASKED).find(|(_, (_, freed))| is_reached(freed));
        let key = *own.or_else(unused)?.0;
        self.0.remove(&key).map(|_| key.1)
    }

    /// Removes the blocks that no work uses any longer, and returns their addresses.
    pub(crate) fn take_unused(&mut self) -> Vec<usize> {
        let mut unused = Vec::new();
        self.0.retain(|&(_, address), (_, freed)| {
            let is_unused = is_reached(freed);
            unused.extend(is_unused.then_some(address));
            !is_unused
        });
        unused
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

fn is_reached(marker: &Marker) -> bool {
    marker.poll("the work ahead of a free").is_some()
}
