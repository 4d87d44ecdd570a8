//! Many jobs at once, in any order, on hardware that may fail at any call.
//!
//! The real planner decides and the real executor acts, one turn at a time, while the test reads
//! and writes every chunk in every way that the hardware and the reservations allow.

#![cfg(not(feature = "loom"))]

use proptest::prelude::*;

use super::*;
use crate::engine::executor::{Execution, Poll};
use crate::engine::reserve;
use crate::engine::rig::{CHUNKS, GPU, Rig, THREADS, chunk};
use crate::engine::tables::reservations::{Kind, Request, Terms, Ticket, Verdict};
use crate::{Advice, ThreadId};

#[derive(Clone, Debug)]
enum Event {
    Start(Cause, Vec<(Aim, Span)>),
    Hold(Span),
    Discard(Span),
    Lend(Application),
    /// The next loan to the GPU brings nothing at first, as if it had found no room.
    GiveUp,
    Advise(Span, Advice),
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
    let upkeep =
        prop::sample::select(vec![Aim::Park, Aim::Collapse, Aim::Map(THREADS), Aim::Release]);
    let advice = prop::sample::select(vec![
        Advice::AccessedBy(1),
        Advice::UnsetAccessedBy(1),
        Advice::PreferredLocation(GPU),
    ]);
    let leaning = prop_oneof![4 => Just(Leaning::Advised), 1 => Just(Leaning::Resident), 1 => Just(Leaning::InPlace)];
    let lend = |(device, ranges, insists, leaning)| {
        Event::Lend(Application {
            device,
            ranges,
            thread: ThreadId(1),
            kept: None,
            insists,
            leaning,
        })
    };
    prop_oneof![
        2 => prop::collection::vec(prefetch, 1..3).prop_map(|legs| Event::Start(Cause::Prefetch, legs)),
        2 => (among(&[Location::Host, THREADS]), access(), span())
            .prop_map(|(side, access, span)| Event::Start(Cause::Fault(side), vec![(Aim::Bring(side, access), span)])),
        1 => (upkeep, span()).prop_map(|leg| Event::Start(Cause::Upkeep, vec![leg])),
        1 => span().prop_map(Event::Hold),
        1 => span().prop_map(Event::Discard),
        4 => (among(&[THREADS, GPU, GPU]), prop::collection::vec((span(), access()), 1..3), any::<bool>(), leaning).prop_map(lend),
        1 => (span(), advice).prop_map(|(span, advice)| Event::Advise(span, advice)),
        4 => any::<usize>().prop_map(Event::End),
        120 => any::<usize>().prop_map(Event::Turn),
        1 => (1..3u32).prop_map(Event::Fail),
        1 => Just(Event::Slip),
        1 => Just(Event::GiveUp),
        6 => (0..CHUNKS).prop_map(Event::Write),
    ]
}

fn index_of(at: Chunk) -> usize {
    Span::from(chunk(0)..at).len()
}

struct Running<'a> {
    execution: Execution<'a>,
    /// The reservation that the job is for.
    reservation: Option<(Ticket, Request)>,
    /// True if it is the reservation's first job.
    first: bool,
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
    gives_up: bool,
}

impl<'a> World<'a> {
    fn start(&mut self, cause: Cause, legs: Vec<Leg>, reservation: Option<(Ticket, Request)>) {
        let mut execution = Execution::new(&self.rig.executor, cause);
        execution.job.set_legs(legs);
        self.jobs.push(Running {
            execution,
            reservation,
            first: true,
            acts_next: false,
            asleep: None,
        });
    }

    /// Grants `request` and starts its job, unless it would have to wait.
    fn reserve(&mut self, request: Request) {
        let granted = self.rig.executor.update(|tables| {
            if matches!(request.kind, Kind::Discard)
                && request.spans().any(|span| tables.reservations.holds_any(span))
            {
                return None;
            }
            let now = crate::sync::now();
            let ticket = tables.reservations.join(request.clone(), now);
            let Verdict::Go = tables.reservations.verdict(ticket, now) else {
                tables.reservations.leave(ticket);
                return None;
            };
            tables.reservations.grant(ticket, now);
            Some((ticket, reserve::to_bring(tables, &request)))
        });
        let Some((ticket, legs)) = granted else { return };
        let (cause, legs) = match request.kind {
            Kind::Hold => (
                Cause::Hold,
                vec![Leg::new(Aim::Bring(Location::Host, Access::Write), request.spans())],
            ),
            Kind::Discard => (Cause::Upkeep, vec![Leg::new(Aim::Erase, request.spans())]),
            Kind::Loan(Terms { device: GPU, .. }) if std::mem::take(&mut self.gives_up) => {
                (Cause::Loan, Vec::new())
            }
            _ => (Cause::Loan, legs),
        };
        self.start(cause, legs, Some((ticket, request)));
    }

    fn end(&mut self, ticket: Ticket) {
        let legs = self.rig.executor.update(|tables| {
            let (request, _) = tables.reservations.end(ticket);
            tables.announce();
            reserve::aftermath(tables, &request, Duration::ZERO)
        });
        self.start(Cause::Upkeep, legs, None);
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
            let Running { reservation, first, .. } = self.jobs.swap_remove(index);
            match (reservation, result) {
                (Some((ticket, _)), Err(_)) => self.end(ticket),
                (Some((ticket, request)), Ok(())) => self.go_on(ticket, request, first),
                (None, _) => {}
            }
        }
        true
    }

    /// Takes the next step for a reservation whose job has succeeded.
    fn go_on(&mut self, ticket: Ticket, mut request: Request, first: bool) {
        if let Kind::Discard = request.kind {
            request
                .spans()
                .flat_map(Span::iter)
                .for_each(|chunk| self.expected[index_of(chunk)] = 0);
            return self.end(ticket);
        }
        match self
            .rig
            .executor
            .update(|tables| reserve::settle(tables, ticket, &mut request, first))
        {
            Some(legs) => {
                self.start(Cause::Loan, legs, Some((ticket, request)));
                self.jobs.last_mut().unwrap().first = false;
            }
            None => self.kept.push((ticket, request)),
        }
    }

    /// Whether `chunk` is being discarded, so that it may hold either its bytes or zeros.
    fn is_in_doubt(&self, chunk: Chunk) -> bool {
        let mut requests = self.jobs.iter().filter_map(|job| job.reservation.as_ref());
        requests.any(|(_, request)| {
            matches!(request.kind, Kind::Discard) && request.chunks.contains(&chunk)
        })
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
            Event::Lend(application) => {
                self.reserve(self.rig.executor.update(|tables| draft(tables, &application)))
            }
            Event::Discard(span) => self.reserve(Request::new(thread, span, Kind::Discard)),
            Event::Advise(span, advice) => self
                .rig
                .executor
                .update(|tables| tables.hints.update(span, |hints| hints.apply(advice))),
            Event::Write(index) if self.is_in_doubt(chunk(index)) => {}
            Event::End(index) if !self.kept.is_empty() => {
                let (ticket, _) = self.kept.swap_remove(index % self.kept.len());
                self.end(ticket);
            }
            Event::Turn(index) if !self.jobs.is_empty() => _ = self.turn(index % self.jobs.len()),
            Event::End(_) | Event::Turn(_) => {}
            Event::Fail(calls) => {
                (self.rig.machine.lock().failures, self.unreliable) = (calls, true)
            }
            Event::GiveUp => self.gives_up = true,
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

        if (0..CHUNKS).any(|index| self.is_in_doubt(chunk(index))) {
            machine.slip.take_if(|slip| slip.is_none());
        }
        if let Some(Some(written)) = machine.slip.take_if(|slip| slip.is_some()) {
            self.expected[index_of(written)] += 1;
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
                self.expected[index_of(chunk)] += u32::from(writes);
                assert_eq!(seen, self.expected[index_of(chunk)], "under {request:?}");
            }
        }
        for (index, &expected) in
            self.expected.iter().enumerate().filter(|&(index, _)| !self.is_in_doubt(chunk(index)))
        {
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
        // They are taken out, because a failed assertion under the lock would abort.
        let tables = self.rig.executor.update(std::mem::take);
        let (machine, mut frames) = (self.rig.machine.lock(), 0);
        for (chunk, expected) in (0..CHUNKS).map(chunk).zip(self.expected) {
            let state = tables.chunks.get(chunk);
            assert!(!state.busy && (expected == 0 || state.copies().count() > 0));
            assert!(state.copies().all(|(_, frame)| machine.value(frame) == expected));
            let mapping = state.mapping.and_then(|at| Some((state.frame(at.location)?, at.access)));
            assert_eq!(machine.mapping(chunk), mapping);
            for device in [THREADS, GPU] {
                let charged = tables.device(device).unwrap().ledger.residents().contains(&chunk);
                assert_eq!(charged, state.frame(device).is_some());
            }
            let lent = self.kept.iter().filter(|(_, loan)| loan.chunks.contains(&chunk));
            for terms in lent.filter_map(|(_, loan)| loan.terms()) {
                let resident = state.frame(terms.device).is_some();
                assert!(resident || self.unreliable || !terms.resident.contains(&chunk));
                let shared =
                    !self.unreliable && mapping.is_some_and(|(_, access)| access == Access::Write);
                assert!(
                    !shared || terms.device != GPU || tables.reservations.is_held(chunk),
                    "the host need not wait"
                );
            }
            frames += state.copies().count()
                + usize::from(state.anchor.is_some() && state.frame(Location::Host).is_none());
        }
        assert_eq!(machine.frames_in_use(), frames, "a frame was leaked");
        drop(machine);
        self.rig.executor.update(|emptied| *emptied = tables);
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
        gives_up: false,
    };
    for event in events {
        world.happen(event);
        world.check();
    }
    world.finish();
    rig
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_order_of_jobs_and_failures_loses_a_write_leaks_a_frame_or_hangs(
        read_mostly in 0..CHUNKS,
        events in prop::collection::vec(event(), 0..700),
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
        let [exact, most] = [frames_needed, most_frames_needed]
            .map(|count| rig.executor.update(|tables| count(tables, &legs)));
        assert!(exact.iter().zip(&most).all(|(exact, most)| exact <= most), "{exact:?} {most:?}");
        exact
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

/// Makes and ends a launch's loan of each of `launches` in turn, and returns the chunks that each
/// copied to the GPU. Each launch is a list of first chunks and lengths.
fn fetched(rig: &Rig, launches: &[&[(usize, usize)]]) -> Vec<usize> {
    let copied =
        || rig.executor.update(|tables| tables.journal.counters().bytes_to_device) as usize;
    let launch = |ranges: &&[(usize, usize)]| {
        let ranges =
            ranges.iter().map(|&(start, count)| (Span::new(chunk(start), count), Access::Read));
        let application = Application {
            device: GPU,
            ranges: ranges.collect(),
            thread: ThreadId(1),
            kept: None,
            insists: false,
            leaning: Leaning::Advised,
        };
        let before = copied();
        reserve::end(&rig.executor, reserve::lend(&rig.executor, application).unwrap());
        (copied() - before) / crate::CHUNK_SIZE
    };
    launches.iter().map(launch).collect()
}

fn on_host() -> Rig {
    let all = (Aim::Bring(Location::Host, Access::Write), Span::new(chunk(0), CHUNKS));
    play(Span::new(chunk(0), 0), vec![Event::Start(Cause::Prefetch, vec![all])])
}

fn residents(rig: &Rig) -> Vec<usize> {
    rig.executor
        .update(|tables| tables.ledger(GPU).residents().iter().copied().map(index_of).collect())
}

#[test]
fn oversized_launches_settle_even_when_they_alternate() {
    let (low, high): (&[_], &[_]) = (&[(0, 6)], &[(4, 5)]);
    assert_eq!(fetched(&on_host(), &[low; 3]), [4, 0, 0]);
    let alternating = fetched(&on_host(), &[low, high].repeat(4));
    assert_eq!(alternating[2..], [0; 6], "{alternating:?}");
}

#[test]
fn a_launch_that_has_taken_over_gets_the_pool() {
    let (rig, low, high): (_, &[_], &[_]) = (on_host(), &[(0, 6)], &[(4, 5)]);
    fetched(&rig, &[low, high, low, low]);
    assert_eq!(residents(&rig), [0, 1, 2, 3]);
}

#[test]
fn small_and_preferred_ranges_are_resident_first() {
    let rig = on_host();
    fetched(&rig, &[&[(0, 6), (6, 2)]]);
    assert_eq!(residents(&rig), [0, 1, 6, 7]);
    rig.executor.update(|tables| {
        tables
            .hints
            .update(Span::new(chunk(2), 4), |hints| hints.apply(Advice::PreferredLocation(GPU)))
    });
    assert_eq!(fetched(&rig, &[&[(0, 8)], &[(0, 8)]]), [4, 0]);
    assert_eq!(residents(&rig), [2, 3, 4, 5]);
}
