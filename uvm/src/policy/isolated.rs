//! Runs a custom policy where it cannot hold up a fault (invariant 4).
//!
//! The policy lives on its own thread and takes calls from a queue. A question that is not
//! answered in time goes unanswered, as do later ones until the policy has caught up. A policy that
//! panics, is late too often or lets its queue fill is never called again.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crossbeam::channel::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};

use super::{EvictionPolicy, Miss, Ranker, ReadAheadPolicy};
use crate::sys::spawn::spawn;
use crate::{Chunk, Result, Span};

const PATIENCE: Duration = Duration::from_millis(250);
const MAX_LATE: u32 = 4;
const MAX_BACKLOG: usize = 1 << 20;

type Call<P> = Box<dyn FnOnce(&mut P) + Send>;

pub(crate) struct Isolated<P: ?Sized> {
    calls: Option<Sender<Call<P>>>,
    /// Disconnects when the call that was late has ended.
    overdue: Option<Receiver<()>>,
    late: u32,
    failures: Arc<AtomicU64>,
}

impl<P: ?Sized + Send + 'static> Isolated<P> {
    /// Moves `policy` to a new thread. Each question that it fails to answer adds to `failures`.
    pub(crate) fn new(mut policy: Box<P>, failures: Arc<AtomicU64>) -> Result<Self> {
        let (calls, queue) = channel::unbounded::<Call<P>>();
        // Never joined, as it may be blocked for good. It ends when the queue is dropped.
        spawn("uvm-policy", move || queue.into_iter().for_each(|call| call(&mut policy)))?;
        Ok(Self { calls: Some(calls), overdue: None, late: 0, failures })
    }

    fn tell(&mut self, call: impl FnOnce(&mut P) + Send + 'static) {
        let send = |calls: &Sender<Call<P>>| {
            calls.len() < MAX_BACKLOG && calls.send(Box::new(call)).is_ok()
        };
        self.calls = self.calls.take().filter(send);
    }

    fn ask<R: Send + 'static>(
        &mut self,
        call: impl FnOnce(&mut P) -> R + Send + 'static,
    ) -> Option<R> {
        self.overdue.take_if(|overdue| overdue.try_recv() == Err(TryRecvError::Disconnected));
        let answer = if self.overdue.is_none() { self.wait_for(call) } else { None };
        self.failures.fetch_add(u64::from(answer.is_none()), Ordering::Relaxed);
        answer
    }

    fn wait_for<R: Send + 'static>(
        &mut self,
        call: impl FnOnce(&mut P) -> R + Send + 'static,
    ) -> Option<R> {
        let (reply, answer) = channel::bounded(1);
        let (running, overdue) = channel::bounded::<()>(0);
        self.tell(move |policy| {
            let result = call(policy);
            drop(running);
            _ = reply.send(result);
        });
        let answer = answer.recv_timeout(PATIENCE);
        if matches!(answer, Err(RecvTimeoutError::Timeout)) {
            (self.overdue, self.late) = (Some(overdue), self.late + 1);
            self.calls.take_if(|_| self.late == MAX_LATE);
        }
        answer.ok()
    }
}

impl Ranker for Isolated<dyn EvictionPolicy> {}

impl EvictionPolicy for Isolated<dyn EvictionPolicy> {
    fn arrived(&mut self, chunk: Chunk) {
        self.tell(move |policy| policy.arrived(chunk));
    }

    fn left(&mut self, chunk: Chunk, evicted: bool) {
        self.tell(move |policy| policy.left(chunk, evicted));
    }

    fn used(&mut self, chunks: Span) {
        self.tell(move |policy| policy.used(chunks));
    }

    fn victims(&mut self, incoming: Chunk, count: usize) -> Vec<Chunk> {
        // Copied over there, because the policy's own vector could be of any size.
        let ranking = move |policy: &mut dyn EvictionPolicy| {
            policy.victims(incoming, count).iter().take(count).copied().collect()
        };
        self.ask(ranking).unwrap_or_default()
    }
}

impl ReadAheadPolicy for Isolated<dyn ReadAheadPolicy> {
    fn window(&mut self, miss: &Miss) -> Span {
        let miss = *miss;
        self.ask(move |policy| policy.window(&miss)).unwrap_or(miss.chunk.into())
    }
}
