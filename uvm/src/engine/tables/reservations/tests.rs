use super::*;
use crate::engine::rig::{GPU, THREADS, chunk, fault};
use crate::trace::Caller;

const CAPACITY: usize = 4;

/// A queue with a clock of its own.
struct Desk(Reservations, Instant);

fn loan(thread: i32, device: Location, chunks: std::ops::Range<usize>) -> Request {
    let span = Span::from(chunk(chunks.start)..chunk(chunks.end));
    let kept = Some(Caller::Source { file: "lender.rs".into(), line: thread as u32 });
    let ((written, in_place), resident) = (Default::default(), [span.range()].into());
    let capacity = Some(CAPACITY);
    let terms = Terms { device, written, resident, in_place, capacity, kept, preparing: false };
    Request::new(ThreadId(thread), span, Kind::Loan(terms))
}

fn hold(thread: i32, index: usize) -> Request {
    Request::new(ThreadId(thread), chunk(index).into(), Kind::Hold)
}

fn touch(thread: i32, index: usize) -> Request {
    let kind = Kind::Touch(fault(thread, chunk(index), Access::Read), GPU);
    Request::new(ThreadId(thread), chunk(index).into(), kind)
}

impl Desk {
    fn new() -> Self {
        Self(Reservations::default(), Instant::now())
    }

    fn ask(&mut self, request: Request) -> (Ticket, Verdict) {
        let ticket = self.0.join(request, self.1);
        (ticket, self.0.verdict(ticket, self.1))
    }

    /// Grants the request if its turn has come.
    fn goes(&mut self, ticket: Ticket) -> bool {
        let goes = matches!(self.0.verdict(ticket, self.1), Verdict::Go);
        goes.then(|| self.0.grant(ticket, self.1)).is_some()
    }

    #[track_caller]
    fn granted(&mut self, request: Request) -> Ticket {
        let ticket = self.0.join(request, self.1);
        assert!(self.goes(ticket));
        ticket
    }

    #[track_caller]
    fn waits(&mut self, request: Request) -> Ticket {
        let (ticket, verdict) = self.ask(request);
        assert!(matches!(verdict, Verdict::Wait(_)), "{verdict:?}");
        ticket
    }
}

#[test]
fn a_later_loan_yields_to_whatever_it_would_hinder_and_to_nothing_else() {
    for (earlier, unrelated) in [
        (hold(2, 0), loan(4, GPU, 1..2)),
        (touch(2, 0), loan(4, GPU, 1..2)),
        (loan(2, THREADS, 0..1), loan(4, GPU, 1..2)),
        (loan(2, GPU, 4..8), loan(4, THREADS, 1..2)),
    ] {
        let mut desk = Desk::new();
        let first = desk.granted(loan(1, GPU, 0..1));
        let (earlier, later) = (desk.waits(earlier), desk.waits(loan(3, GPU, 0..1)));
        desk.granted(unrelated);
        desk.0.end(first);
        assert!(!desk.goes(later));
        assert!(matches!(desk.0.verdict(earlier, desk.1), Verdict::Go));
        desk.0.leave(earlier);
        assert!(desk.goes(later));
    }
}

#[test]
fn a_thread_does_not_yield_to_a_request_that_waits_for_it() {
    let mut desk = Desk::new();
    desk.granted(loan(1, GPU, 0..1));
    desk.waits(hold(2, 0));
    desk.granted(loan(1, GPU, 0..1));
}

#[test]
fn a_loan_that_never_ends_delays_later_ones_only_once() {
    let mut desk = Desk::new();
    desk.granted(loan(1, GPU, 0..1));
    desk.waits(hold(2, 0));
    let later = desk.waits(loan(3, GPU, 0..1));
    desk.1 += FIRST_PATIENCE;
    assert!(desk.goes(later));
    desk.0.end(later);
    desk.granted(loan(3, GPU, 0..1));
}

#[test]
fn overlapping_loans_of_any_length_cannot_starve_a_hold() {
    const TICK: Duration = Duration::from_millis(100);
    for length in [1, 10, 300] {
        let mut desk = Desk::new();
        // Each of two lenders has its ticket, and once that is granted, the tick at which it ends.
        let first = |(thread, end)| (desk.granted(loan(thread, GPU, 0..1)), Some(end));
        let mut lenders = [(0, length), (1, length / 2)].map(first);
        let hold = desk.waits(hold(2, 0));
        let served = (0..20 * length).any(|tick| {
            desk.1 += TICK;
            for (thread, (ticket, end)) in (0..).zip(&mut lenders) {
                if end.take_if(|end| *end <= tick).is_some() {
                    desk.0.end(*ticket);
                    *ticket = desk.0.join(loan(thread, GPU, 0..1), desk.1);
                }
                *end = end.or_else(|| desk.goes(*ticket).then_some(tick + length));
            }
            desk.goes(hold)
        });
        assert!(served, "with loans of {length} ticks");
    }
}

#[test]
fn a_circle_of_touches_names_every_loan() {
    let mut desk = Desk::new();
    (1..4).for_each(|thread| {
        _ = desk.granted(loan(thread, GPU, thread as usize..thread as usize + 1))
    });
    desk.waits(touch(1, 2));
    desk.waits(touch(2, 3));
    let (_, Verdict::Never(Obstacle::Touch, stalls)) = desk.ask(touch(3, 1)) else { panic!() };
    let story = Stall::list(&stalls);
    assert!(
        (1..4).all(|line| story
            .contains(&format!("thread {line} has lent to a device at lender.rs:{line}"))),
        "{story}"
    );
}

#[test]
fn a_call_gives_way_before_a_touch_does() {
    let mut desk = Desk::new();
    desk.granted(loan(1, GPU, 1..2));
    let second = desk.granted(loan(2, GPU, 2..3));
    let call = desk.waits(hold(1, 2));
    desk.waits(touch(2, 1));
    assert!(matches!(desk.0.verdict(call, desk.1), Verdict::Never(Obstacle::Conflict, _)));
    desk.0.disown(second);
    assert!(matches!(desk.0.verdict(call, desk.1), Verdict::Wait(_)));
}

#[test]
fn room_is_hopeless_only_if_the_loans_of_waiting_threads_take_it() {
    let mut desk = Desk::new();
    desk.granted(loan(1, GPU, 0..2));
    desk.granted(loan(2, GPU, 2..4));
    desk.waits(loan(1, GPU, 4..6));
    assert!(matches!(desk.ask(loan(2, GPU, 6..7)).1, Verdict::Never(Obstacle::Room, _)));
}

#[test]
fn a_long_wait_for_a_kept_loan_is_reported_once() {
    let mut desk = Desk::new();
    let ending = desk.granted(loan(1, GPU, 0..1));
    desk.0.disown(ending);
    desk.granted(loan(2, GPU, 1..2));
    let [patient, stuck] = [0, 1].map(|index| desk.waits(hold(3 + index as i32, index)));
    assert!(desk.0.suspicious_wait(desk.1 + SUSPICIOUS / 2).is_none());
    desk.1 += SUSPICIOUS;
    let Verdict::Suspicious(stall) = desk.0.verdict(stuck, desk.1) else { panic!() };
    assert!(stall.warning().contains("lender.rs:2"));
    for ticket in [patient, stuck] {
        assert!(matches!(desk.0.verdict(ticket, desk.1), Verdict::Wait(None)));
    }
}
