//! Unpacking the weights that come next, all with one launch.
//!
//! With one token, launching a kernel takes the host longer than a GPU takes to unpack a weight. So
//! if the packed weights leave some of the budget spare, that *room* is filled a run at a time.

#![allow(unsafe_code)]

mod order;

use std::ops::Range;

use uvm_runtime::Result;

use self::order::Order;
use crate::codec::{JOBS, Job, Unpacker};
use crate::{CudaStream, Pager, Step};

/// Where a packed weight lies.
#[derive(Clone, Debug)]
pub struct Packing {
    /// The segments that have its pieces.
    pub step: Step,
    /// The addresses of those.
    pub packed: Range<usize>,
    /// How far apart they are.
    pub stride: usize,
    /// Its size once it is unpacked, which is whole blocks.
    pub size: usize,
}

/// Puts a model's packed weights, which are known by their numbers, in the room in turn.
///
/// A weight stays there only until the next is asked for. All work on the room is on one stream.
#[derive(Debug)]
pub struct Stage {
    unpacker: Unpacker,
    weights: Vec<Packing>,
    order: Order,
    room: Range<usize>,
    stream: Option<CudaStream>,
    /// The weights that are in the room, each with its offset there.
    present: Vec<(usize, usize)>,
}

impl Stage {
    /// It has no room yet.
    ///
    /// # Safety
    ///
    /// The `weights` are in the memory of the pager that each call is given.
    pub unsafe fn new(unpacker: Unpacker, weights: Vec<Packing>) -> Self {
        let (order, present) = (Order::new(weights.len()), Vec::new());
        Self { unpacker, weights, order, room: 0..0, stream: None, present }
    }

    /// Uses `room` from now on, with `stream`.
    ///
    /// # Safety
    ///
    /// `room` is the device's memory, begins at a multiple of 16, and is left to the stage until it
    /// is given another and the work so far is done. Only `stream` can have earlier work on a new one.
    pub unsafe fn begin_pass(
        &mut self,
        pager: &Pager,
        room: Range<usize>,
        stream: Option<CudaStream>,
    ) -> Result<()> {
        self.order.begin_pass();
        self.present.clear();
        self.room = room;
        if self.stream != stream && !pager.is_capturing(stream) {
            pager.order_streams(self.stream, stream)?;
            self.stream = stream;
        }
        Ok(())
    }

    /// Whether `weight` can be staged for work on `stream`. A CUDA graph would outlast the room.
    pub fn takes(&self, pager: &Pager, weight: usize, stream: Option<CudaStream>) -> bool {
        let fits = self.weights[weight].size <= self.room.len();
        fits && stream == self.stream && !pager.is_capturing(stream)
    }

    /// Notes a use of `weight`, and returns its offset if it is in the room. This never waits.
    pub fn find(&mut self, weight: usize) -> Option<usize> {
        self.order.note(weight);
        self.present.iter().find(|(present, _)| *present == weight).map(|&(_, offset)| offset)
    }

    /// Unpacks `weight` at the start of the room, and behind it those that are expected next.
    /// Returns false if the pager has no room for their packed forms.
    pub fn fill(&mut self, pager: &Pager, weight: usize) -> Result<bool> {
        let (mut run, mut jobs, mut step) = (Vec::new(), Vec::new(), Step::new());
        let mut end = self.room.start;
        for next in self.order.from(weight).take(JOBS) {
            let Packing { step: own, packed, stride, size } = self.weights[next].clone();
            if end + size > self.room.end || run.iter().any(|&(earlier, _)| earlier == next) {
                break;
            }
            run.push((next, end - self.room.start));
            jobs.push(Job { packed, stride, numbers: end..end + size });
            step.extend(own);
            end += size;
        }
        self.present.clear();
        if jobs.is_empty() {
            return Ok(false);
        }
        let Some(_lent) = pager.try_operate(step, self.stream)? else { return Ok(false) };
        // SAFETY: the pieces are lent until the stream has read them. The room is ours, and the
        // stream gets to this after all earlier work on it.
        unsafe { self.unpacker.run(&jobs, self.stream) }?;
        self.present = run;
        Ok(true)
    }
}
