//! What programs ask of their memory: prefetch, hold, lend, discard, advise and query.

use std::sync::Arc;
use std::time::Duration;

use rangemap::RangeSet;

use super::planner::{Aim, Application, Cause, Leaning, Leg};
use super::tables::Tables;
use super::tables::reservations::Ticket;
use super::{Engine, Piece, housekeeper, reserve, run};
use crate::trace::record::{Entry, Event, Use};
use crate::trace::{self, Caller};
use crate::{Access, Advice, CHUNK_SIZE, Location, RangeInfo, Residency, Result, Span, ThreadId};

/// Keeps a batch's line in a trace short enough to read.
const MOST_TRACED_ENTRIES: usize = 100_000;

/// How long a prefetch waits for running kernels, if a GPU reaches its chunks in place.
const PATIENCE: Duration = Duration::from_millis(100);

/// A batch of prefetches that has been checked and is ready to run.
#[derive(Debug)]
pub struct Prefetch {
    engine: Arc<Engine>,
    /// One for each destination, the host first. No chunk is in two.
    legs: Vec<Leg>,
    pieces: Vec<Piece>,
    caller: Option<Caller>,
}

impl Engine {
    /// Checks a batch, whose empty entries are none. Where entries overlap, the later one wins.
    #[track_caller]
    pub fn plan_prefetch(
        self: &Arc<Self>,
        entries: impl IntoIterator<Item = Result<Option<(Piece, Location)>>>,
    ) -> Result<Prefetch> {
        let check = |(piece, location): (Piece, Location)| {
            piece
                .check_owner(self)
                .and(piece.check_managed())
                .and(self.check_location(location))?;
            Ok((piece, location))
        };
        let checked = entries.into_iter().enumerate().filter_map(|(index, entry)| {
            let checked = entry.transpose()?.and_then(check);
            Some(checked.map_err(|error| error.context(format_args!("prefetch entry {index}"))))
        });
        let entries: Vec<_> = checked.collect::<Result<_>>()?;
        let mut taken = RangeSet::new();
        let mut spans = vec![Vec::new(); self.devices.len() + 1];
        for (piece, location) in entries.iter().rev().filter(|(piece, _)| !piece.span().is_empty())
        {
            let range = piece.span().range();
            let left: Vec<Span> = taken.gaps(&range).map(Span::from).collect();
            spans[location.slot()].extend(left.into_iter().rev());
            taken.insert(range);
        }
        let leg = |(slot, spans): (usize, Vec<Span>)| {
            Leg::new(Aim::Bring(Location::from_slot(slot), Access::Read), spans.into_iter().rev())
                .patient(PATIENCE)
        };
        let legs = spans.into_iter().enumerate().map(leg).filter(|leg| !leg.is_done()).collect();
        let pieces = entries.into_iter().map(|(piece, _)| piece).collect();
        let prefetch =
            Prefetch { engine: Arc::clone(self), legs, pieces, caller: self.tracer().caller() };
        self.executor()?.check_memory(&prefetch.legs).map_err(|error| error.context("prefetch"))?;
        self.update(|tables| {
            for (span, to) in prefetch.entries() {
                tables.hints.update(span, |hints| hints.last_prefetch = Some(to));
            }
        })?;
        Ok(prefetch)
    }

    /// Lets the work of `device` use `pieces`, resident or in place, until the loan is dropped.
    #[track_caller]
    pub fn lend(
        self: &Arc<Self>,
        device: usize,
        pieces: Vec<(Piece, Access)>,
        borrower: Borrower,
    ) -> Result<Loan> {
        let (device, site) = (Location::Device(device), std::panic::Location::caller());
        self.check_location(device)?;
        pieces.iter().try_for_each(|(piece, _)| piece.check_owner(self))?;
        let _traced = self.tracer().begin(self.tracer().caller(), |request, thread, site| {
            let ranges = pieces.iter().map(|(piece, access)| (piece.addresses(), *access));
            let ranges = ranges.map(|(it, access)| Use::new(it.start, it.len(), access)).collect();
            Event::Loan { request, thread, site, device: device.into(), ranges }
        });
        let (thread, kept, leaning) = match borrower {
            Borrower::Caller => {
                (ThreadId::current(), Some(trace::caller_or(site)), Leaning::Advised)
            }
            Borrower::WorkOf(thread) => (thread, None, Leaning::Advised),
            Borrower::Lookup => (ThreadId::current(), None, Leaning::InPlace),
        };
        let (ranges, insists) = (spans(&pieces), kept.is_some());
        let application = Application { device, ranges, thread, kept, insists, leaning };
        let ticket = reserve::lend(self.executor()?, application)?;
        Ok(Loan { engine: Arc::clone(self), ticket: Some(ticket), _pieces: pieces })
    }

    /// Lets `device` hold `bytes`, which is at most what it was opened with. If it has more, all
    /// that is not lent leaves it. Returns false, and keeps the old capacity, if that is not enough.
    pub fn resize(&self, device: usize, bytes: usize) -> Result<bool> {
        let (executor, device) = (self.executor()?, Location::Device(device));
        let resize = |tables: &mut Tables| {
            tables.announce();
            tables.ledger(device).resize(bytes / CHUNK_SIZE)
        };
        if executor.update(resize) {
            return Ok(true);
        }
        executor.run(Cause::Prefetch, |tables| {
            let residents = tables.ledger(device).residents().iter().copied();
            vec![Leg::new(Aim::Bring(Location::Host, Access::Write), residents)]
        })?;
        housekeeper::release(executor, Span::EVERYTHING, Duration::ZERO);
        Ok(executor.update(resize))
    }

    /// Lends `pieces`, which are this engine's, to work that `submitter` has queued for a GPU,
    /// if there is nothing to wait for, copy, check or trace, and nobody to overtake.
    pub fn lend_if_ready(
        self: &Arc<Self>,
        device: usize,
        pieces: &[(Piece, Access)],
        submitter: ThreadId,
    ) -> Option<Loan> {
        let (device, executor) = (Location::Device(device), self.executor().ok()?);
        if self.tracer().is_on() || executor.hardware.table(device).is_checked() {
            return None;
        }
        let application = Application {
            device,
            ranges: spans(pieces),
            thread: submitter,
            kept: None,
            insists: false,
            leaning: Leaning::Advised,
        };
        let ticket = match application.ranges.iter().all(|(span, _)| span.is_empty()) {
            true => None,
            false => Some(reserve::lend_if_ready(executor, &application)?),
        };
        Some(Loan { engine: Arc::clone(self), ticket, _pieces: pieces.to_vec() })
    }
}

fn spans(pieces: &[(Piece, Access)]) -> Vec<(Span, Access)> {
    pieces.iter().map(|(piece, access)| (piece.span(), *access)).collect()
}

impl Prefetch {
    /// The pieces that it names.
    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// Moves the chunks. Held and lent ones stay, as do those that a full device has no room for.
    pub fn run(&self) -> Result<()> {
        let _traced = self.engine.tracer().begin(self.caller.clone(), |request, thread, site| {
            let entries =
                self.entries().take(MOST_TRACED_ENTRIES).map(|(span, to)| Entry::new(span, to));
            Event::Batch { request, thread, site, entries: entries.collect() }
        });
        let executor = self.engine.executor()?;
        executor.allow_head_start();
        let checked = executor.check_memory(&self.legs);
        let plan = |tables: &mut Tables| {
            self.entries().for_each(|(span, to)| tables.note_prefetch(span, to));
            self.legs.clone()
        };
        let moved = checked.and_then(|()| executor.run(Cause::Prefetch, plan));
        moved.map_err(|error| error.context("prefetch"))
    }

    fn entries(&self) -> impl Iterator<Item = (Span, Location)> {
        let ranges =
            self.legs.iter().flat_map(|leg| leg.chunks.iter().map(move |range| (range, leg)));
        ranges.filter_map(|(range, leg)| Some((range.clone().into(), leg.destination()?)))
    }
}

/// On whose behalf a loan is made, which decides what it can safely wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Borrower {
    /// The calling thread, which ends the loan when it chooses.
    Caller,
    /// Work that this thread submitted, and that ends by itself.
    WorkOf(ThreadId),
    /// Such work of the calling thread, which reads too little for anything to be worth moving.
    Lookup,
}

/// Keeps pieces on a device until dropped.
#[derive(Debug)]
pub struct Loan {
    engine: Arc<Engine>,
    /// None if it has no managed memory, and so has nothing to reserve.
    ticket: Option<Ticket>,
    _pieces: Vec<(Piece, Access)>,
}

impl Loan {
    /// Says that the loan will now end by itself, so that its thread may wait for it.
    pub fn disown(&mut self) {
        if let Some(ticket) = self.ticket {
            _ = self.engine.update(|tables| tables.reservations.disown(ticket));
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let (Some(ticket), Ok(executor)) = (self.ticket, self.engine.executor()) {
            reserve::end(executor, ticket);
        }
    }
}

/// Keeps a piece mapped on the host, writable and the only copy, until dropped.
#[derive(Debug)]
pub struct Hold(Piece, Ticket);

impl Drop for Hold {
    fn drop(&mut self) {
        _ = self.0.engine().executor().map(|executor| reserve::end(executor, self.1));
    }
}

impl Piece {
    /// Brings the piece to the host and keeps it there. It waits for any loan of the piece to end.
    #[track_caller]
    pub fn hold(&self) -> Result<Hold> {
        self.hold_for(ThreadId::current())
    }

    /// The same, on behalf of `asker`. It fails instead of waiting for a loan that `asker` keeps.
    #[track_caller]
    pub fn hold_for(&self, asker: ThreadId) -> Result<Hold> {
        let tracer = self.engine().tracer();
        let _traced = tracer.begin(tracer.caller(), |request, thread, site| {
            let (address, bytes) = (self.addresses().start as u64, self.addresses().len() as u64);
            Event::Hold { request, thread, site, address, bytes }
        });
        let held = reserve::hold(self.engine().executor()?, self.span(), asker);
        held.map(|ticket| Hold(self.clone(), ticket)).map_err(|error| error.context("hold"))
    }

    /// Fails if a discard of the piece would always be refused or, if it is for `now`, at present.
    pub fn check_discard(&self, now: bool) -> Result<()> {
        let span = Span::inside(self.addresses());
        let unheld = |()| {
            if now {
                self.engine().update(|tables| reserve::check_unheld(tables, span))?
            } else {
                Ok(())
            }
        };
        self.check_managed().and_then(unheld).map_err(|error| error.context("discard"))
    }

    /// Frees the frames of the chunks that lie wholly inside the piece, so that they read as zero.
    /// It waits for loans of them, unless `asker` has yet to end one.
    ///
    /// # Safety
    ///
    /// This writes to the piece, so nothing else may be using it.
    #[allow(unsafe_code)]
    pub unsafe fn discard(&self, asker: ThreadId) -> Result<()> {
        let discard =
            |()| reserve::discard(self.engine().executor()?, Span::inside(self.addresses()), asker);
        self.check_managed().and_then(discard).map_err(|error| error.context("discard"))
    }

    /// Records `advice` for every chunk that the piece overlaps.
    pub fn advise(&self, advice: Advice) -> Result<()> {
        let named = match advice {
            Advice::PreferredLocation(location) => location,
            Advice::AccessedBy(device) | Advice::UnsetAccessedBy(device) => {
                Location::Device(device)
            }
            _ => Location::Host,
        };
        let checked = self.check_managed().and(self.engine().check_location(named));
        checked.map_err(|error| error.context("advise"))?;
        let (executor, span) = (self.engine().executor()?, self.span());
        executor.update(|tables| tables.hints.update(span, |hints| hints.apply(advice)));
        if advice == Advice::UnsetReadMostly {
            // Chunks that are in use or pinned keep their copies until they next move.
            _ = executor.run(Cause::Upkeep, |tables| {
                let duplicated =
                    tables.chunks.within(span).filter(|(_, state)| state.is_duplicated());
                vec![Leg::new(Aim::Collapse, duplicated.map(|(chunk, _)| chunk))]
            });
        }
        if matches!(
            advice,
            Advice::UnsetReadMostly | Advice::UnsetAccessedByHost | Advice::ReadMostly
        ) {
            run::park_idle_devices(executor);
        }
        Ok(())
    }

    /// For each chunk of a managed piece, the locations that can use it without moving it or waiting.
    /// A lent chunk belongs to its borrower, wherever its bytes are.
    pub fn whereabouts(&self) -> Result<Vec<Residency>> {
        self.engine().update(|tables| {
            let find = |chunk| match tables.reservations.loan_of(chunk) {
                _ if tables.reservations.is_held(chunk) => tables.chunks.get(chunk).residency(),
                Some((device, _)) => Residency::NOWHERE.with(device, true),
                None => tables.chunks.get(chunk).residency(),
            };
            self.span().iter().map(find).collect()
        })
    }

    /// The advice on the piece, and where its chunks are.
    pub fn query(&self) -> Result<RangeInfo> {
        let span = Span::covering(self.addresses());
        if self.check_managed().is_err() {
            let chunks = vec![Residency::NOWHERE.with(Location::Host, true); span.len()];
            return Ok(RangeInfo { force_host: true, chunks, ..RangeInfo::default() });
        }
        let mut chunks = vec![Residency::NOWHERE; span.len()];
        Ok(self.engine().executor()?.settled(|tables| {
            for (chunk, state) in tables.chunks.within(span) {
                chunks[Span::from(span.start()..chunk).len()] = state.residency();
            }
            let in_place = tables.chunks.within(span).filter(|(_, state)| {
                state.anchor.is_some() && state.frame(Location::Host).is_some()
            });
            RangeInfo {
                bytes_in_place: in_place.count() * CHUNK_SIZE,
                ..tables.hints.describe(span, chunks)
            }
        }))
    }
}
