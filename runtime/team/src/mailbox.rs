//! Rounds and deals between PEs that share a segment.
//!
//! In a round:
//!
//! 1. A member fills its own mailbox, counts itself in at the first member's door, and waits.
//! 2. The last to arrive then has all the mailboxes. It compares their notes, folds their inputs
//!    into the first member's result, and lets the others go. If the round fails, it replaces each
//!    member's note with the reason. If all only synchronise, there is nothing to compare.
//! 3. The result stays until the team's next round, which needs every reader to arrive.
//! 4. Each mailbox has two inputs, which rounds use in turn. So an input stays until the round
//!    after the next, and in a deal the members read each other's.
//!
//! A team's last round has no inputs and no result, so its slots can be used again at once.

use std::cell::UnsafeCell;

use crossbeam::utils::CachePadded;
use uvm::Result;

use crate::Target;
use crate::door::Door;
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

    pub(crate) fn round(self, round: Round<'_>) -> Result<()> {
        if self.call.note.is_sync() {
            return self.meet(0, || ());
        }
        let rounds = self.of(0).door.rounds();
        // SAFETY: step 4.
        Target::from(unsafe { &mut *self.input(self.call.rank, rounds) }).fill(round.input);
        // SAFETY: by step 2 the mailboxes are ours, and by step 3 nobody reads the result.
        self.meet(round.input.len(), || unsafe { self.fold(rounds, &round) })?;
        if round.output.len() > 0 {
            // SAFETY: step 3.
            let result = unsafe { &*self.of(0).result.get() };
            round.output.fill(result[..round.output.len()].into());
        }
        Ok(())
    }

    pub(crate) fn deal(self, deal: Deal<'_>) -> Result<()> {
        let (rounds, members) = (self.of(0).door.rounds(), self.call.seats.len());
        // SAFETY: step 4.
        let mine = unsafe { &mut *self.input(self.call.rank, rounds) };
        let parcels = if deal.is_alike { 1 } else { members };
        for (rank, parcel) in mine.chunks_exact_mut(deal.len).take(parcels).enumerate() {
            (deal.give)(rank, parcel);
        }
        self.meet(0, || ())?;
        let start = if deal.is_alike { 0 } else { self.call.rank * deal.len };
        for rank in 0..members {
            // SAFETY: step 4.
            let theirs = unsafe { &*self.input(rank, rounds) };
            (deal.take)(rank, &theirs[start..][..deal.len]);
        }
        Ok(())
    }

    fn of(&self, rank: usize) -> &'a Mailbox {
        let Seat { pe, slot } = self.call.seats[rank];
        self.segment.mailbox((self.place)(pe), slot)
    }

    /// The input of the member `rank` in the round that follows `rounds` others.
    fn input(&self, rank: usize, rounds: u64) -> *mut [u8; PIECE] {
        self.of(rank).inputs[rounds as usize % 2].get()
    }

    fn letters(&self) -> impl Iterator<Item = *mut Letter> {
        (0..self.call.seats.len()).map(|rank| self.of(rank).letter.get())
    }

    /// Steps 1 and 2. The last to arrive calls `conclude` if all make the same call.
    fn meet(&self, len: usize, conclude: impl FnOnce()) -> Result<()> {
        let Call { seats, rank, note } = self.call;
        let mine = self.of(rank).letter.get();
        // SAFETY: between rounds a letter is its member's. One that is left as it is stays in the
        // other members' caches, which makes a repeated call much faster.
        unsafe {
            if (*mine).note != *note || (*mine).len != len {
                *mine = Letter { note: *note, len };
            }
        }
        // SAFETY: by step 2, all the letters are ours.
        let work = || match unsafe { self.disagreement() } {
            // SAFETY: as above.
            Some(note) => self.letters().for_each(|letter| unsafe { (*letter).note = note }),
            None => conclude(),
        };
        let ticket = self.of(0).door.arrive(rank, seats.len(), !note.is_sync());
        ticket.pass(work, |is_over| self.segment.spin(is_over));
        // SAFETY: the round is over.
        unsafe { (*mine).note.outcome() }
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
    unsafe fn fold(&self, rounds: u64, round: &Round<'_>) {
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
