//! The deprecated collectives of active sets: PEs that a call names, and that are in no team.

use std::ffi::{c_int, c_long};

use parking_lot::Mutex;
use uvm_runtime::Result;
use uvm_runtime::internal::fail;
use uvm_team::{Context, Slot, Team, Update, World};

use crate::arguments::{natural, slots};
use crate::collective;
use crate::fold::Operation;
use crate::outcome::{or_abort, or_refuse};

/// A routine's `PE_start`, `logPE_stride` and `PE_size`.
type Triplet = [c_int; 3];

/// Held during a collective that moves data. A PE has one team to lend to them all.
static TURN: Mutex<()> = Mutex::new(());

struct Set<'a> {
    world: World,
    start: usize,
    stride: usize,
    size: usize,
    /// The first element of `pSync`. It is zero between calls.
    count: &'a Slot<c_long>,
}

impl Set<'_> {
    /// # Safety
    ///
    /// The crate's contract holds for as long as the set lives.
    unsafe fn new([start, log_stride, size]: Triplet, sync: *mut c_long) -> Result<Self> {
        let world = World::current()?;
        let (start, size) = (natural("PE_start", start)?, natural("PE_size", size)?);
        let stride = 1 << natural("logPE_stride", log_stride)?.min(31);
        let end = start + size * stride;
        if size == 0 || end - stride >= world.n_pes() {
            let pes = world.n_pes();
            fail!(InvalidValue, "{size} PEs from PE {start}, {stride} apart, are not among {pes}");
        }
        if !(start..end).contains(&world.my_pe()) || (world.my_pe() - start) % stride != 0 {
            fail!(InvalidValue, "this PE is not among the {size} from PE {start}, {stride} apart");
        }
        // SAFETY: passed on to the caller.
        let sync = unsafe { slots("pSync", sync, 1) }?;
        world.check_writable(sync).map_err(|error| error.context("pSync"))?;
        Ok(Self { world, start, stride, size, count: &sync[0] })
    }

    /// Waits for all the members. The first counts the others as they come, and then lets each go.
    fn sync(&self) -> Result<()> {
        let add = |pe, amount| Context::DEFAULT.update(self.count, Update::Add(amount), pe);
        let take = |amount| {
            self.count.wait_until(|count| count >= amount)?;
            add(self.world.my_pe(), -amount)
        };
        if self.world.my_pe() == self.start {
            take(self.size as c_long - 1)?;
            (1..self.size).try_for_each(|rank| add(self.start + rank * self.stride, 1))
        } else {
            add(self.start, 1).and_then(|()| take(1))
        }
    }
}

/// Calls `body` with a team of the PEs in an active set.
///
/// # Safety
///
/// The crate's contract holds, and those PEs all make this call with the same triplet.
pub(crate) unsafe fn run(
    triplet: Triplet,
    sync: *mut c_long,
    body: &dyn Fn(Team) -> Result<()>,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    let set = unsafe { Set::new(triplet, sync) }.map_err(|error| error.context("active set"))?;
    let Some(_turn) = TURN.try_lock() else {
        fail!(InvalidOperation, "another thread is in a collective of an active set: use teams");
    };
    if set.size == set.world.n_pes() {
        return body(Team::WORLD);
    }
    set.sync()?;
    // SAFETY: every member has come here with its turn, so none is in another such call.
    unsafe { set.world.with_team_of((set.start, set.stride as isize, set.size), body) }
}

/// # Safety
///
/// As [`run`].
#[inline(never)]
pub(crate) unsafe fn reduce<O: Operation<T>, T>(
    triplet: Triplet,
    sync: *mut c_long,
    dest: *mut T,
    source: *const T,
    len: c_int,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe {
        run(triplet, sync, &|team| {
            let len = or_refuse(team, "reduce", natural("nreduce", len))?;
            collective::reduce::<O, T>(team, dest, source, len)
        })
    }
}

export! {
    ["shmem_barrier", "shmem_sync"]
    (start: c_int, log_stride: c_int, size: c_int, sync: *mut c_long) {
        // SAFETY: the crate's contract.
        let set = unsafe { Set::new([start, log_stride, size], sync) };
        let outcome = set.and_then(|set| Context::DEFAULT.quiet().and_then(|()| set.sync()));
        or_abort(outcome.map_err(|error| error.context("active set")));
    }
}
