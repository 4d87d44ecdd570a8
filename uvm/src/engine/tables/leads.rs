//! The windows that are fetched ahead of scans, while the program works on earlier ones.

use std::collections::VecDeque;

use crate::{Access, Chunk, Location, Span};

/// How many leads are remembered that no scan has reached.
const MOST_WAITING: usize = 32;

/// One such window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lead {
    /// Its number in a trace. Later leads have higher ones.
    pub(crate) request: u64,
    pub(crate) span: Span,
    pub(crate) is_upward: bool,
    pub(crate) side: Location,
    pub(crate) access: Access,
    /// True if the scan had to wait for the lead before, and so is faster than the link.
    pub(crate) is_urgent: bool,
}

impl Lead {
    /// The chunk that the scan comes to first. It is left parked, so that its touch shows that.
    pub(crate) fn marker(&self) -> Chunk {
        if self.is_upward { self.span.start() } else { self.span.end().before(1) }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Leads {
    /// The oldest first.
    fetching: VecDeque<Lead>,
    unreached: VecDeque<Lead>,
}

impl Leads {
    pub(crate) fn begin(&mut self, lead: Lead) {
        self.fetching.push_back(lead);
        self.unreached.retain(|earlier| !earlier.span.overlaps(lead.span));
        self.unreached.truncate(MOST_WAITING - 1);
        self.unreached.push_front(lead);
    }

    pub(crate) fn finish(&mut self, lead: Lead) {
        self.fetching.retain(|&other| other != lead);
    }

    /// The lead whose marker is `chunk`, the first time that its side touches that.
    pub(crate) fn reach(&mut self, chunk: Chunk, side: Location) -> Option<Lead> {
        let index = self.unreached.iter().position(|it| it.marker() == chunk && it.side == side)?;
        self.unreached.remove(index)
    }

    /// Those that are being fetched, the oldest first.
    pub(crate) fn fetching(&self) -> impl DoubleEndedIterator<Item = &Lead> {
        self.fetching.iter()
    }

    pub(crate) fn is_fetching(&self, span: Span) -> bool {
        self.fetching().any(|lead| lead.span.overlaps(span))
    }
}

/// Waits for the leads that were being fetched when it first looked, so a scan cannot starve it.
#[derive(Debug, Default)]
pub(crate) struct Settling(Option<u64>);

impl Settling {
    pub(crate) fn is_over(&mut self, leads: &Leads) -> bool {
        let latest = || leads.fetching().next_back().map_or(0, |lead| lead.request);
        let awaited = *self.0.get_or_insert_with(latest);
        leads.fetching().next().is_none_or(|oldest| oldest.request > awaited)
    }
}
