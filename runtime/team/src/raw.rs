//! What the C interface needs beyond the stable one: memory without Rust's types, and OpenSHMEM's
//! other collectives. It may change in any release.

use bytemuck::Pod;
use uvm::{Access, Result, fail};

pub use crate::blocks::Blocks;
use crate::collective::check_pair;
pub use crate::reduction::{Reduction, combine};
pub use crate::round::Fold;
use crate::table::{ACTIVE_SLOT, Group, Ranks};
use crate::{Context, Slot, Source, Target, Team, World};

/// As [`Context::put`], but errors do not name the call.
///
/// # Safety
///
/// `source` is readable, and has as many blocks as `target`, of the same length.
#[inline(always)]
pub unsafe fn put(context: Context, target: Blocks, source: Blocks, pe: usize) -> Result<()> {
    let (fabric, pe) = context.address(pe)?;
    // SAFETY: passed on to the caller.
    if target.size() == 0 { Ok(()) } else { unsafe { fabric.put(pe, target, source) } }
}

/// As [`Context::get`], but errors do not name the call.
///
/// # Safety
///
/// `target` is writable, and has as many blocks as `source`, of the same length.
#[inline(always)]
pub unsafe fn get(context: Context, target: Blocks, source: Blocks, pe: usize) -> Result<()> {
    let (fabric, pe) = context.address(pe)?;
    // SAFETY: passed on to the caller.
    if source.size() == 0 { Ok(()) } else { unsafe { fabric.get(pe, target, source) } }
}

/// As [`Team::reduce_into`], with any reduction.
pub fn reduce(team: Team, how: Reduction, target: Target<u8>, source: Source<u8>) -> Result<()> {
    team.reduce_bytes(how, target, source)
}

/// Reduces the sources of the members before this one into `target`, and its own too if
/// `is_inclusive`. The first member's exclusive result is zero.
pub fn scan(
    team: Team,
    (how, is_inclusive): (Reduction, bool),
    target: Target<u8>,
    source: Source<u8>,
) -> Result<()> {
    let name = if is_inclusive { "inscan" } else { "exscan" };
    team.meet(name, format_args!("{}", how.over(target.len())), |_, meeting| {
        meeting.check(check_pair(target, source))?;
        let counted = meeting.group.rank + usize::from(is_inclusive);
        let (last, mut folded) = (meeting.group.seats.len() - 1, Vec::new());
        meeting.deal(
            (target.len(), true),
            // SAFETY: they are the bytes of a source.
            |_, offset, parcel| unsafe { Blocks::of(source).read(offset, parcel) },
            |rank, offset, parcel| {
                match rank {
                    0 if counted == 0 => folded = vec![0; parcel.len()],
                    0 => parcel.clone_into(&mut folded),
                    _ if rank < counted => (how.fold)(&mut folded, parcel),
                    _ => {}
                }
                if rank == last {
                    target.part(offset, parcel.len()).fill((&folded).into());
                }
            },
        )
    })
}

/// Puts the members' sources one after another at `target`, in the order of their ranks. If
/// `is_fixed`, they must all be as long.
///
/// # Safety
///
/// `target` is null, or writable for all those bytes.
pub unsafe fn collect(
    team: Team,
    target: *mut u8,
    source: Source<u8>,
    is_fixed: bool,
) -> Result<()> {
    let (len, source) = (source.len(), Blocks::of(source));
    let (name, bytes) =
        if is_fixed { ("fcollect", format!("{len} bytes")) } else { ("collect", String::new()) };
    team.meet(name, format_args!("{bytes}"), |_, meeting| {
        let members = meeting.group.seats.len();
        let lens = if is_fixed { vec![len; members] } else { meeting.gather(Ok(len))? };
        let mut next = target.cast_const();
        let parts = lens.iter().map(|&len| {
            if target.is_null() && len > 0 {
                fail!(InvalidValue, "dest is NULL");
            }
            let after = next.wrapping_add(len);
            Blocks::new(std::mem::replace(&mut next, after), len, 0, 1)
        });
        let parts = meeting.check(parts.collect::<Result<Vec<_>>>())?;
        meeting.deal(
            (lens.iter().copied().max().unwrap_or(0), true),
            // SAFETY: they are the bytes of a source.
            |_, offset, parcel| unsafe { source.read(offset, parcel) },
            // SAFETY: passed on to the caller.
            |rank, offset, parcel| unsafe { parts[rank].write(offset, parcel) },
        )
    })
}

/// Cuts each member's `source` into one part for each member, and fills each member's `target` with
/// the parts for it, in the order of the ranks.
///
/// # Safety
///
/// `source` is readable and `target` is writable. They have as many bytes.
pub unsafe fn all_to_all(team: Team, target: Blocks, source: Blocks) -> Result<()> {
    team.meet("alltoall", format_args!("{} bytes", source.size()), |_, meeting| {
        let len = source.size() / meeting.group.seats.len();
        // SAFETY: passed on to the caller.
        unsafe {
            meeting.deal(
                (len, false),
                |rank, offset, parcel| source.read(rank * len + offset, parcel),
                |rank, offset, parcel| target.write(rank * len + offset, parcel),
            )
        }
    })
}

impl World {
    /// Whether `pe` has a copy of the byte at `address`, which gets can read.
    pub fn is_symmetric(self, address: usize, pe: usize) -> bool {
        let byte = address..address.saturating_add(1);
        pe < self.n_pes() && self.fabric().check(pe, byte, Access::Read).is_ok()
    }

    /// Fails unless other PEs can write this one's `slots`, or there are none.
    pub fn check_writable<T: Pod>(self, slots: &[Slot<T>]) -> Result<()> {
        let addresses = Source::from(slots).addresses();
        if !addresses.is_empty() {
            self.fabric().check(self.my_pe(), addresses, Access::Write)?;
        }
        Ok(())
    }

    /// Sleeps until `is_over`, which looks at this PE's symmetric memory.
    pub fn wait_until(self, is_over: impl FnMut() -> bool) {
        self.fabric().wait_until(is_over);
    }

    /// Lets another PE run, if some have no processor. This is for calls that programs poll with.
    pub fn make_way(self) {
        if self.fabric().segment.is_crowded() || self.fabric().network.is_some() {
            std::thread::yield_now();
        }
    }

    /// Calls `body` with a team of the PEs `start + i * stride`, for each `i` below `size`.
    ///
    /// # Safety
    ///
    /// Those PEs, of which this is one, all make this call with the same ranks. None has a thread
    /// in another such call, from when the first of them enters this one.
    pub unsafe fn with_team_of(
        self,
        (start, stride, size): (usize, isize, usize),
        body: impl FnOnce(Team) -> Result<()>,
    ) -> Result<()> {
        let ranks = Ranks::new(start, stride, size, self.n_pes())?;
        let team = self.table_mut().insert(Group::predefined(ranks, self.my_pe(), ACTIVE_SLOT));
        let outcome = body(team);
        // The slot is free only after a round that leaves nothing to read.
        let synced = team.sync();
        self.table_mut().release(ACTIVE_SLOT);
        outcome.and(synced)
    }
}
