//! Many jobs at once, in any order, on hardware that may fail at any call.
//!
//! The real planner decides and the real executor acts, one turn at a time, while the test reads
//! and writes every chunk in every way that the hardware and the reservations allow.

#![cfg(not(feature = "loom"))]

use proptest::prelude::*;

use super::*;
use crate::ThreadId;
use crate::engine::executor::{Execution, Poll};
use crate::engine::reserve::{self, Application};
use crate::engine::rig::{CHUNKS, GPU, Rig, THREADS, chunk};
use crate::engine::tables::reservations::{Kind, Request, Ticket, Verdict};

#[derive(Clone, Debug)]
enum Event {
    Start(Cause, Vec<(Aim, Span)>),
    Hold(Span),
    Lend(Location, Span, Access),
    End(usize),
    /// One of the jobs takes its next turn.
    Turn(usize),
    Fail(u32),
    Slip,
    Write(usize),
}

fn event() -> impl Strategy<Value = Event> {
    let span = || {
        (0..CHUNKS, 1..7usize)
            .prop_map(|(start, count)| Span::new(chunk(start), count.min(CHUNKS - start)))
    };
    let among = |places: &[Location]| prop::sample::select(places.to_vec());
    let access = || prop::sample::select(vec![Access::Read, Access::Write]);
    let prefetch = (among(&[Location::Host, THREADS, GPU]), span())
        .prop_map(|(to, span)| (Aim::Bring(to, Access::Read), span));
    let upkeep = prop::sample::select(vec![Aim::Park, Aim::Collapse, Aim::Map(THREADS)]);
    prop_oneof![
        2 => prop::collection::vec(prefetch, 1..3).prop_map(|legs| Event::Start(Cause::Prefetch, legs)),
        2 => (among(&[Location::Host, THREADS]), access(), span())
            .prop_map(|(side, access, span)| Event::Start(Cause::Fault(side), vec![(Aim::Bring(side, access), span)])),
        1 => (upkeep, span()).prop_map(|leg| Event::Start(Cause::Upkeep, vec![leg])),
        1 => span().prop_map(Event::Hold),
        3 => (among(&[THREADS, GPU]), span(), access()).prop_map(|(to, span, access)| Event::Lend(to, span, access)),
        4 => any::<usize>().prop_map(Event::End),
        60 => any::<usize>().prop_map(Event::Turn),
        1 => (1..3u32).prop_map(Event::Fail),
        1 => Just(Event::Slip),
        6 => (0..CHUNKS).prop_map(Event::Write),
    ]
}

struct Running<'a> {
    execution: Execution<'a>,
    /// The reservation that the job is for.
    reservation: Option<(Ticket, Request)>,
    acts_next: bool,
    /// The tables' version when it went to sleep. Only a change wakes it.
    asleep: Option<u64>,
}

struct World<'a> {
    rig: &'a Rig,
    jobs: Vec<Running<'a>>,
    /// The reservations whose jobs have succeeded.
    kept: Vec<(Ticket, Request)>,
    expected: [u32; CHUNKS],
    /// Whether the hardware has ever been told to fail.
    unreliable: bool,
}

impl<'a> World<'a> {
    fn start(&mut self, cause: Cause, legs: Vec<Leg>, reservation: Option<(Ticket, Request)>) {
        let mut execution = Execution::new(&self.rig.executor, cause);
        execution.job.set_legs(legs);
        self.jobs.push(Running { execution, reservation, acts_next: false, asleep: None });
    }

    /// Grants `request` and starts its job, unless it would have to wait.
    fn reserve(&mut self, request: Request) {
        let granted = self.rig.executor.update(|tables| {
            reserve::refusal(tables, &request).ok()?;
            let now = crate::sync::now();
            let ticket = tables.reservations.join(request.clone(), now);
            let Verdict::Go = tables.reservations.verdict(ticket, now) else {
                tables.reservations.leave(ticket);
                return None;
            };
            tables.reservations.grant(ticket);
            Some((ticket, reserve::missing(tables, &request)))
        });
        match (granted, request.terms()) {
            (Some((ticket, legs)), Some(_)) => {
                self.start(Cause::Loan, legs, Some((ticket, request)))
            }
            (Some((ticket, _)), None) => {
                let leg = Leg::new(Aim::Bring(Location::Host, Access::Write), request.spans());
                self.start(Cause::Hold, vec![leg], Some((ticket, request)));
            }
            (None, _) => {}
        }
    }

    fn end(&mut self, ticket: Ticket) {
        self.rig.executor.update(|tables| (tables.reservations.end(ticket), tables.announce()));
    }

    /// Returns false if the job is asleep.
    fn turn(&mut self, index: usize) -> bool {
        let (executor, job) = (&self.rig.executor, &mut self.jobs[index]);
        if std::mem::take(&mut job.acts_next) {
            job.execution.act();
            return true;
        }
        if job.asleep == Some(executor.update(|tables| tables.version())) {
            return false;
        }
        let (poll, version) =
            executor.update(|tables| (job.execution.decide(tables), tables.version()));
        job.asleep = matches!(poll, Poll::Pending(_)).then_some(version);
        job.acts_next = matches!(poll, Poll::Ready(None));
        if let Poll::Ready(Some(result)) = poll {
            assert!(result.is_ok() || self.unreliable, "{result:?}");
            match (self.jobs.swap_remove(index).reservation, result) {
                (Some((ticket, _)), Err(_)) => self.end(ticket),
                (reservation, _) => self.kept.extend(reservation),
            }
        }
        true
    }

    fn happen(&mut self, event: Event) {
        let thread = ThreadId(1);
        match event {
            Event::Start(cause, legs) => {
                // No chunk is in two legs of a batch.
                let apart = |(index, &(aim, span)): (usize, &(Aim, Span))| {
                    Leg::new(
                        aim,
                        span.iter().filter(|&chunk| {
                            !legs[..index].iter().any(|(_, earlier)| earlier.contains(chunk))
                        }),
                    )
                };
                self.start(cause, legs.iter().enumerate().map(apart).collect(), None);
            }
            Event::Hold(span) => self.reserve(Request::new(thread, span, Kind::Hold)),
            Event::Lend(device, span, access) => {
                let application =
                    Application { device, ranges: vec![(span, access)], thread, kept: None };
                self.reserve(
                    self.rig.executor.update(|tables| reserve::draft(tables, application)),
                );
            }
            Event::End(index) if !self.kept.is_empty() => {
                let (ticket, _) = self.kept.swap_remove(index % self.kept.len());
                self.end(ticket);
            }
            Event::Turn(index) if !self.jobs.is_empty() => _ = self.turn(index % self.jobs.len()),
            Event::End(_) | Event::Turn(_) => {}
            Event::Fail(calls) => {
                (self.rig.machine.lock().failures, self.unreliable) = (calls, true)
            }
            Event::Slip => self.rig.machine.lock().slip = Some(None),
            Event::Write(index) => {
                let written = self.rig.machine.lock().touch(chunk(index), Access::Write);
                self.expected[index] += u32::from(written.is_some());
            }
        }
    }

    /// Uses every chunk in every way that is allowed now, and checks what it holds.
    fn check(&mut self) {
        let mut machine = self.rig.machine.lock();
        let index = |at: Chunk| Span::from(chunk(0)..at).len();
        if let Some(Some(written)) = machine.slip.take_if(|slip| slip.is_some()) {
            self.expected[index(written)] += 1;
        }
        for (_, request) in &self.kept {
            for chunk in request.spans().flat_map(Span::iter) {
                let writes = request.terms().is_none_or(|terms| terms.written.contains(&chunk));
                let access = if writes { Access::Write } else { Access::Read };
                let seen = match request.terms().map(|terms| terms.device) {
                    None => machine.touch(chunk, access).expect("a held chunk would fault"),
                    Some(GPU) => machine.touch_on_gpu(chunk, access),
                    Some(_) => continue,
                };
                self.expected[index(chunk)] += u32::from(writes);
                assert_eq!(seen, self.expected[index(chunk)], "under {request:?}");
            }
        }
        for (index, &expected) in self.expected.iter().enumerate() {
            assert_eq!(machine.touch(chunk(index), Access::Read).unwrap_or(expected), expected);
        }
    }

    /// Lets every job finish, and then compares the tables with the hardware.
    fn finish(mut self) {
        for _ in 0..10_000 {
            let mut moved = false;
            for index in (0..self.jobs.len()).rev() {
                moved |= self.turn(index);
                self.check();
            }
            assert!(moved || self.jobs.is_empty(), "every job is asleep");
        }
        assert!(self.jobs.is_empty(), "the jobs go on for ever");
        self.rig.executor.update(|tables| {
            let (machine, mut frames) = (self.rig.machine.lock(), 0);
            for (chunk, expected) in (0..CHUNKS).map(chunk).zip(self.expected) {
                let state = tables.chunks.get(chunk);
                assert!(!state.busy && (expected == 0 || state.copies().count() > 0));
                assert!(state.copies().all(|(_, frame)| machine.value(frame) == expected));
                let mapping =
                    state.mapping.and_then(|at| Some((state.frame(at.location)?, at.access)));
                assert_eq!(machine.mapping(chunk), mapping);
                for device in [THREADS, GPU] {
                    let charged =
                        tables.device(device).unwrap().ledger.residents().contains(&chunk);
                    assert_eq!(charged, state.frame(device).is_some());
                }
                let lent = self.kept.iter().filter(|(_, loan)| loan.chunks.contains(&chunk));
                assert!(
                    lent.filter_map(|(_, loan)| loan.terms())
                        .all(|terms| state.frame(terms.device).is_some())
                );
                frames += state.copies().count();
            }
            assert_eq!(machine.frames_in_use(), frames, "a frame was leaked");
        });
    }
}

fn play(read_mostly: Span, events: Vec<Event>) -> Rig {
    let rig = Rig::new();
    rig.executor.update(|tables| {
        tables.hints.update(read_mostly, |hints| hints.read_mostly = true);
        tables.runs.start(THREADS);
    });
    let mut world = World {
        rig: &rig,
        jobs: Vec::new(),
        kept: Vec::new(),
        expected: [0; CHUNKS],
        unreliable: false,
    };
    for event in events {
        world.happen(event);
        world.check();
    }
    world.finish();
    rig
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn no_order_of_jobs_and_failures_loses_a_write_leaks_a_frame_or_hangs(
        read_mostly in 0..CHUNKS,
        events in prop::collection::vec(event(), 0..400),
    ) {
        play(Span::new(chunk(0), read_mostly), events);
    }
}

#[test]
fn the_frames_that_a_batch_needs_include_its_evictions() {
    let bring = |to, start, count| (Aim::Bring(to, Access::Read), Span::new(chunk(start), count));
    let fill = Event::Start(Cause::Prefetch, vec![bring(GPU, 0, 4), bring(Location::Host, 4, 2)]);
    let rig = play(Span::new(chunk(4), 1), vec![fill]);
    let needed = |legs: &[(Aim, Span)]| {
        let legs: Vec<_> = legs.iter().map(|&(aim, span)| Leg::new(aim, [span])).collect();
        rig.executor.update(|tables| frames_needed(tables, &legs))
    };
    assert_eq!(needed(&[bring(GPU, 6, 3)]), [3, 0, 0], "untouched chunks push others out");
    assert_eq!(
        needed(&[bring(GPU, 4, 2)]),
        [1, 0, 0],
        "only the read-mostly chunk keeps its frame"
    );
    assert_eq!(needed(&[bring(GPU, 6, 2), bring(Location::Host, 0, 2)]), [2, 0, 0]);
    assert_eq!(needed(&[bring(THREADS, 0, 9)]), [0, 4, 0], "what does not fit stays");
    assert_eq!(needed(&[bring(GPU, 0, 4)]), [0, 0, 0]);
}
