//! Joining the other PEs, and leaving them.

use std::cell::Cell;
use std::fmt;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use uvm::{Engine, Result, fail};

use crate::fabric::{Fabric, Way};
use crate::gaps::Gaps;
use crate::globals::Globals;
use crate::job::Standing;
use crate::meeting::Meeting;
use crate::table::{Group, MAX_TEAMS, Table};
use crate::{Team, startup, stdio};

/// This process as one of the PEs.
#[derive(Clone, Copy)]
pub struct World(&'static State);

struct State {
    fabric: Fabric,
    table: RwLock<Table>,
    /// It rises before each change of the table.
    table_version: AtomicU64,
    /// The heap's free addresses.
    gaps: Mutex<Gaps>,
    /// The calls of `init` that `finalize` has not matched yet. It never rises from 0.
    users: AtomicUsize,
    may_block: fn(&str) -> Result<()>,
}

static STATE: OnceLock<Result<State>> = OnceLock::new();
/// Held during `init` and `finalize`.
static CHANGING: Mutex<()> = Mutex::new(());

thread_local! {
    /// Whether this thread has called `global_exit`, so that no other PE will join its collectives.
    /// Other threads go on waiting in theirs until the process ends.
    pub(crate) static EXITING: Cell<bool> = const { Cell::new(false) };
}

impl World {
    /// Joins the other PEs. Every call that waits for them first gives its name to `may_block`, and
    /// fails if that does.
    pub fn init(may_block: fn(&str) -> Result<()>) -> Result<Self> {
        Self::join(may_block, Globals::default)
    }

    /// The same, and if this is the first call, makes the executable's global variables symmetric.
    pub fn init_with_globals(may_block: fn(&str) -> Result<()>) -> Result<Self> {
        Self::join(may_block, Globals::find)
    }

    fn join(may_block: fn(&str) -> Result<()>, globals: fn() -> Globals) -> Result<Self> {
        may_block("init").and(Engine::check_process())?;
        let _changing = CHANGING.lock();
        if let Ok(world) = Self::current() {
            world.0.users.fetch_add(1, Ordering::Relaxed);
            return Ok(world);
        }
        STATE.get_or_init(|| {
            let (fabric, table) =
                startup::start(globals()).map_err(|error| error.context("init"))?;
            Ok(State {
                gaps: Gaps::new(fabric.bounds.heap.clone()).into(),
                fabric,
                table: table.into(),
                table_version: AtomicU64::new(0),
                users: AtomicUsize::new(1),
                may_block,
            })
        });
        Self::current()
    }

    /// The world that this process has joined, and has not left.
    #[inline]
    pub fn current() -> Result<Self> {
        Engine::check_process()?;
        match STATE.get() {
            Some(Ok(state)) if state.users.load(Ordering::Relaxed) > 0 => Ok(Self(state)),
            Some(Ok(_)) => fail!(InvalidOperation, "this PE has finalized, and cannot join again"),
            Some(Err(error)) => Err(error.clone()),
            None => fail!(InvalidOperation, "this process is not a PE yet: call init first"),
        }
    }

    /// This PE's rank among all of them.
    pub fn my_pe(self) -> usize {
        self.fabric().pe
    }

    /// The number of PEs.
    #[inline]
    pub fn n_pes(self) -> usize {
        self.fabric().peers.len()
    }

    /// How many teams a PE can be in at once, besides the world and the shared team.
    pub fn max_teams(self) -> usize {
        MAX_TEAMS
    }

    /// Where this PE can load and store `pe`'s copy of the symmetric memory at `pointer`, if it can.
    pub fn pointer_on<T>(self, pointer: *const T, pe: usize) -> Option<NonNull<T>> {
        let Way::Mapped(address) = self.fabric().way_to(pe, pointer.addr())? else { return None };
        NonNull::new(std::ptr::with_exposed_provenance_mut(address))
    }

    /// Matches one [`init`](Self::init), and is a barrier. The last one leaves the world.
    pub fn finalize(self) -> Result<()> {
        if EXITING.get() {
            return Ok(());
        }
        self.may_block("finalize").and(Engine::check_process())?;
        let _changing = CHANGING.lock();
        let (State { fabric, users, .. }, _) = (self.0, Self::current()?);
        if users.load(Ordering::Relaxed) > 1 {
            users.fetch_sub(1, Ordering::Relaxed);
            return Team::WORLD.barrier();
        }
        fabric.quiet();
        // The others may be waiting for this PE in any of its teams, so it goes to all at once.
        let groups: Vec<_> = self.table().groups().collect();
        let outcome = std::thread::scope(|scope| {
            let leaving: Vec<_> =
                groups.iter().map(|group| scope.spawn(move || self.leave(group))).collect();
            leaving.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
        });
        users.store(0, Ordering::Relaxed);
        fabric.disconnect();
        outcome.map_err(|error| error.context("finalize"))
    }

    /// Stays in the team until all its members finalize, and returns the first disagreement.
    fn leave(self, group: &Group) -> Result<()> {
        let mut meeting = Meeting::new(self.fabric(), group, "finalize", format_args!(""));
        if !std::mem::replace(&mut meeting.alive, false) {
            return Ok(());
        }
        meeting.sync().inspect_err(|_| while meeting.sync().is_err() {})
    }

    /// Ends every PE, and the job, with `status`.
    pub fn global_exit(self, status: i32) -> ! {
        EXITING.set(true);
        if !uvm::forked() {
            // First, so that the job ends even if the rest cannot.
            self.fabric().record(Standing::Ending(status as u8));
            stdio::flush();
            if let Some(network) = &self.fabric().network {
                // `uvm run` says this itself. Open MPI's own notice is sometimes lost.
                if status != 0 {
                    uvm::warn(format_args!(
                        "PE {} ended the job with status {status}",
                        self.my_pe()
                    ));
                }
                network.abort(status);
            }
        }
        std::process::exit(status)
    }

    /// Fails if the calling thread must not wait for other PEs in the call `name`.
    pub(crate) fn may_block(self, name: &str) -> Result<()> {
        (self.0.may_block)(name)
    }

    #[inline]
    pub(crate) fn fabric(self) -> &'static Fabric {
        &self.0.fabric
    }

    pub(crate) fn gaps(self) -> &'static Mutex<Gaps> {
        &self.0.gaps
    }

    pub(crate) fn table(self) -> RwLockReadGuard<'static, Table> {
        self.0.table.read()
    }

    pub(crate) fn table_mut(self) -> RwLockWriteGuard<'static, Table> {
        let table = self.0.table.write();
        self.0.table_version.fetch_add(1, Ordering::SeqCst);
        table
    }

    /// What was read from the table after this call holds for as long as it returns the same.
    #[inline]
    pub(crate) fn table_version(self) -> u64 {
        self.0.table_version.load(Ordering::SeqCst)
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World").field("my_pe", &self.my_pe()).field("n_pes", &self.n_pes()).finish()
    }
}
