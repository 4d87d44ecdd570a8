//! Rounds and deals between PEs that share a segment.
//!
//! In a round:
//!
//! 1. A member fills its own mailbox, counts itself in at the first member's door, and waits.
//! 2. The last to arrive then has all the mailboxes. It compares their notes, folds their inputs
//!    into the first member's result, and rings the door's bell. If the round fails, it replaces
//!    each member's note with the reason.
//! 3. The result stays until the team's next round, which needs every reader to arrive.
//! 4. Each mailbox has two inputs, which rounds use in turn. So an input stays until the round after
//!    the next, and in a deal the members read each other's.
//!
//! A team's last round has no inputs and no result, so its slots can be used again at once.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU32, Ordering};

use crossbeam::utils::CachePadded;

use crate::Target;
use crate::bell::Bell;
use crate::round::{Call, Deal, Note, PIECE, Round, Seat};
use crate::segment::Segment;

type Buffer = UnsafeCell<[u8; PIECE]>;

/// Any bytes are a mailbox.
#[repr(C)]
pub(crate) struct Mailbox {
    door: CachePadded<Door>,
    letter: CachePadded<UnsafeCell<Letter>>,
    inputs: [Buffer; 2],
    result: Buffer,
}

#[repr(C)]
struct Door {
    arrived: AtomicU32,
    /// It rings at the end of each round.
    bell: Bell,
}

#[derive(PartialEq)]
#[repr(C)]
struct Letter {
    note: Note,
    /// How many bytes of the input are to be folded.
    len: usize,
}

/// One member's view of the mailboxes of its team, for one round.
pub(crate) struct Mailboxes<'a, P> {
    segment: &'a Segment,
    call: Call<'a>,
    place: P,
}

impl<'a, P: Fn(usize) -> usize> Mailboxes<'a, P> {
    /// The mailboxes of `call`'s members, which are all in `segment`, at `place(pe)`.
    ///
    /// # Safety
    ///
    /// No other thread of this PE runs a round in the same slot meanwhile.
    pub(crate) unsafe fn new(segment: &'a Segment, call: Call<'a>, place: P) -> Self {
        Self { segment, call, place }
    }

    pub(crate) fn round(self, round: Round<'_>) -> Note {
        let rounds = self.of(0).door.bell.rings();
        // SAFETY: step 4.
        Target::from(unsafe { &mut *self.input(self.call.rank, rounds) }).fill(round.input);
        // SAFETY: by step 2 the mailboxes are ours, and by step 3 nobody reads the result.
        let note = self.meet(rounds, round.input.len(), || unsafe { self.fold(rounds, &round) });
        if !note.is_failure() && round.output.len() > 0 {
            // SAFETY: step 3.
            let result = unsafe { &*self.of(0).result.get() };
            round.output.fill(result[..round.output.len()].into());
        }
        note
    }

    pub(crate) fn deal(self, deal: Deal<'_>) -> Note {
        let (rounds, members) = (self.of(0).door.bell.rings(), self.call.seats.len());
        // SAFETY: step 4.
        let mine = unsafe { &mut *self.input(self.call.rank, rounds) };
        let parcels = if deal.is_alike { 1 } else { members };
        for (rank, parcel) in mine.chunks_exact_mut(deal.len).take(parcels).enumerate() {
            (deal.give)(rank, parcel);
        }
        let note = self.meet(rounds, 0, || ());
        if !note.is_failure() {
            let start = if deal.is_alike { 0 } else { self.call.rank * deal.len };
            for rank in 0..members {
                // SAFETY: step 4.
                let theirs = unsafe { &*self.input(rank, rounds) };
                (deal.take)(rank, &theirs[start..][..deal.len]);
            }
        }
        note
    }

    fn of(&self, rank: usize) -> &'a Mailbox {
        let Seat { pe, slot } = self.call.seats[rank];
        self.segment.mailbox((self.place)(pe), slot)
    }

    /// The input of the member `rank` in the round that follows `rounds` others.
    fn input(&self, rank: usize, rounds: u32) -> *mut [u8; PIECE] {
        self.of(rank).inputs[rounds as usize % 2].get()
    }

    fn letters(&self) -> impl Iterator<Item = *mut Letter> {
        (0..self.call.seats.len()).map(|rank| self.of(rank).letter.get())
    }

    /// Steps 1 and 2. The last to arrive calls `conclude` if all make the same call.
    fn meet(&self, rounds: u32, len: usize, conclude: impl FnOnce()) -> Note {
        let (mine, door) = (self.of(self.call.rank).letter.get(), &self.of(0).door);
        let letter = Letter { note: *self.call.note, len };
        // SAFETY: between rounds a letter is its member's. One that is left as it is stays in the
        // other members' caches, which makes a repeated call much faster.
        unsafe {
            if *mine != letter {
                *mine = letter;
            }
        }
        if door.arrived.fetch_add(1, Ordering::AcqRel) as usize + 1 == self.call.seats.len() {
            // SAFETY: by step 2, all the letters are ours.
            unsafe { self.disagreement() }.map_or_else(conclude, |note| {
                // SAFETY: as above.
                self.letters().for_each(|letter| unsafe { (*letter).note = note });
            });
            door.arrived.store(0, Ordering::Relaxed);
            door.bell.ring();
        } else if !self.segment.spin(|| door.bell.rings() != rounds) {
            while door.bell.rings() == rounds && door.bell.arm() == rounds {
                door.bell.sleep(rounds, None);
            }
        }
        // SAFETY: the round is over.
        unsafe { (*mine).note }
    }

    /// Why the round fails, if it does.
    ///
    /// # Safety
    ///
    /// Nothing else uses the letters.
    unsafe fn disagreement(&self) -> Option<Note> {
        // SAFETY: passed on to the caller.
        let mut notes = self.letters().map(|letter| unsafe { &(*letter).note });
        let mut note = *notes.next().expect("a team has a member");
        (!notes.all(|other| note.merge(other)) || note.is_failure()).then_some(note)
    }

    /// # Safety
    ///
    /// Nothing else uses the letters, the inputs or the result.
    unsafe fn fold(&self, rounds: u32, round: &Round<'_>) {
        // SAFETY: passed on to the caller.
        let (result, mut inputs) = unsafe {
            let input = |(rank, letter): (usize, *mut Letter)| {
                &(&*self.input(rank, rounds))[..(*letter).len]
            };
            let inputs = self.letters().enumerate().map(input);
            (&mut *self.of(0).result.get(), inputs.filter(|input| !input.is_empty()))
        };
        if let Some(first) = inputs.next() {
            let result = &mut result[..first.len()];
            result.copy_from_slice(first);
            inputs.for_each(|input| (round.fold)(result, input));
        }
    }
}
