//! An engine's policies, which are told and asked things outside the engine's lock.
//!
//! News is posted under that lock, so it is in order. It is delivered afterwards, and always before
//! the next question.

use std::collections::VecDeque;

use parking_lot::Mutex;
use rangemap::RangeSet;

use super::{EvictionPolicy, Miss, ReadAheadPolicy};
use crate::{Chunk, Location, Span};

/// One call of an [`EvictionPolicy`] that returns nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum News {
    Arrived(Chunk),
    Left { chunk: Chunk, evicted: bool },
    Used(Span),
}

/// An eviction policy, as the engine asks it.
pub(crate) trait Ranker: EvictionPolicy {
    /// As [`victims`](EvictionPolicy::victims), but it need not rank the chunks that are `lent`.
    fn victims_besides(
        &mut self,
        _lent: &RangeSet<Chunk>,
        incoming: Chunk,
        count: usize,
    ) -> Vec<Chunk> {
        self.victims(incoming, count)
    }
}

pub(crate) struct Advisers {
    /// One for each device.
    eviction: Vec<Adviser>,
    read_ahead: Mutex<Box<dyn ReadAheadPolicy>>,
}

struct Adviser {
    policy: Mutex<Box<dyn Ranker>>,
    mail: Mutex<VecDeque<News>>,
}

impl Advisers {
    pub(crate) fn new(
        eviction: Vec<Box<dyn Ranker>>,
        read_ahead: Box<dyn ReadAheadPolicy>,
    ) -> Self {
        let adviser = |policy| Adviser { policy: Mutex::new(policy), mail: Mutex::default() };
        Self {
            eviction: eviction.into_iter().map(adviser).collect(),
            read_ahead: Mutex::new(read_ahead),
        }
    }

    fn of(&self, device: Location) -> &Adviser {
        &self.eviction[device.device().expect("the host evicts nothing")]
    }

    /// Queues `news` for the policy of `device`, without waiting for that policy.
    pub(crate) fn post(&self, device: Location, news: News) {
        self.of(device).mail.lock().push_back(news);
    }

    /// Delivers the news to every policy that is not answering a question.
    pub(crate) fn deliver(&self) {
        for adviser in &self.eviction {
            if let Some(mut policy) = adviser.policy.try_lock() {
                adviser.deliver(&mut **policy);
            }
        }
    }

    pub(crate) fn victims(
        &self,
        device: Location,
        lent: &RangeSet<Chunk>,
        incoming: Chunk,
        count: usize,
    ) -> Vec<Chunk> {
        let mut policy = self.of(device).policy.lock();
        self.of(device).deliver(&mut **policy);
        policy.victims_besides(lent, incoming, count)
    }

    /// The policy's window for `miss`, cut down to what is allowed and stretched to include the miss.
    pub(crate) fn window(&self, miss: &Miss) -> Span {
        let hint = self.read_ahead.lock().window(miss).intersection(miss.allocation);
        if hint.is_empty() {
            return miss.chunk.into();
        }
        let start = hint.start().clamp(miss.chunk.before(miss.limit - 1), miss.chunk);
        let end = hint.end().clamp(miss.chunk.after(1), start.after(miss.limit));
        (start..end).into()
    }
}

impl Adviser {
    fn deliver(&self, policy: &mut dyn Ranker) {
        let mail = std::mem::take(&mut *self.mail.lock());
        for news in mail {
            match news {
                News::Arrived(chunk) => policy.arrived(chunk),
                News::Left { chunk, evicted } => policy.left(chunk, evicted),
                News::Used(span) => policy.used(span),
            }
        }
    }
}
