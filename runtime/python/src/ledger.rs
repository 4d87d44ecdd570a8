//! Which chunks of an allocation are lent to a GPU, whose work can outlast a `with` block.
//!
//! The ledger keeps a record for each range of chunks and not for each loan, so no call costs more
//! as loans accumulate.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rangemap::RangeMap;
use uvm_runtime::{CHUNK_SIZE, Event, Loan, Region};

/// The event of a loan that is ending. It equals only its own clones.
#[derive(Clone)]
struct Ending(Arc<Event>);

impl PartialEq for Ending {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Ending {}

#[derive(Clone, Default, PartialEq, Eq)]
struct Record {
    /// The number of loans that a block or a tensor still shares.
    shared: usize,
    /// The loan that began to end last. Loans end in that order, so it stands for all of them.
    last_use: Option<Ending>,
    /// The same, among the loans that may write.
    last_write: Option<Ending>,
}

/// The records of one allocation, by chunk number.
#[derive(Default)]
pub(crate) struct Ledger(Mutex<RangeMap<usize, Record>>);

impl Ledger {
    /// Records a new loan of `region`.
    pub(crate) fn begin(&self, region: Region) {
        update(&mut self.0.lock(), region, |record| record.shared += 1);
    }

    /// Ends `loan`, which [`begin`](Self::begin) recorded, after the GPU's queued work.
    pub(crate) fn end(&self, region: Region, writable: bool, loan: Loan) {
        // The lock makes the order of the records the order in which the loans end.
        let mut records = self.0.lock();
        let ending = Some(Ending(Arc::new(loan.end_after_all())));
        update(&mut records, region, |record| {
            record.shared -= 1;
            record.last_use.clone_from(&ending);
            if writable {
                record.last_write.clone_from(&ending);
            }
        });
    }

    /// Whether a block or a tensor keeps any chunk of `region` on the GPU.
    pub(crate) fn is_lent(&self, region: Region) -> bool {
        let records = self.0.lock();
        chunks(region)
            .is_some_and(|at| records.overlapping(at).any(|(_, record)| record.shared > 0))
    }

    /// The events of the ending loans whose work a new use of `region` could race with.
    pub(crate) fn conflicts(&self, region: Region, writable: bool) -> Vec<Arc<Event>> {
        let records = self.0.lock();
        let overlapping = chunks(region).into_iter().flat_map(|at| records.overlapping(at));
        let conflict = |(_, record): (_, &Record)| {
            if writable { record.last_use.clone() } else { record.last_write.clone() }
        };
        overlapping.filter_map(conflict).map(|ending| ending.0).collect()
    }
}

/// The numbers of the chunks that `region` overlaps, unless it is empty.
fn chunks(region: Region) -> Option<Range<usize>> {
    let (start, end) = (region.address(), region.address() + region.bytes());
    (start < end).then(|| start / CHUNK_SIZE..end.div_ceil(CHUNK_SIZE))
}

fn update(records: &mut RangeMap<usize, Record>, region: Region, change: impl Fn(&mut Record)) {
    let Some(chunks) = chunks(region) else { return };
    let known = records
        .overlapping(&chunks)
        .map(|(at, record)| (at.start.max(chunks.start)..at.end.min(chunks.end), record.clone()));
    let new = records.gaps(&chunks).map(|at| (at, Record::default()));
    for (at, mut record) in known.chain(new).collect::<Vec<_>>() {
        change(&mut record);
        records.insert(at, record);
    }
}
