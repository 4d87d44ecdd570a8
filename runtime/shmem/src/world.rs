//! Starting, ending, and the symmetric heap.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use parking_lot::Mutex;
use uvm_runtime::Result;
use uvm_runtime::internal::fail;
use uvm_runtime::team::{Symmetric, Team, World};

use crate::{or_abort, report, status};

const THREAD_MULTIPLE: c_int = 3;

/// Kept so that a PE still knows its rank after it has finalized.
static JOINED: OnceLock<World> = OnceLock::new();
static ALLOCATIONS: Mutex<BTreeMap<usize, Symmetric<u8>>> = Mutex::new(BTreeMap::new());

fn init() -> Result<()> {
    World::init().map(|world| _ = JOINED.set(world))
}

fn joined() -> Option<World> {
    JOINED.get().copied().or_else(|| World::current().ok())
}

fn allocate(size: usize) -> *mut c_void {
    if size == 0 {
        return ptr::null_mut();
    }
    let memory = World::current().and_then(|world| world.alloc::<u8>(size)).inspect_err(report);
    memory.map_or(ptr::null_mut(), |memory| {
        let start = memory.as_ptr();
        ALLOCATIONS.lock().insert(start.addr(), memory);
        start.cast()
    })
}

fn free(start: *mut c_void) -> Result<()> {
    let memory = ALLOCATIONS.lock().remove(&start.addr());
    match memory {
        Some(memory) => memory.free(),
        None => {
            fail!(InvalidValue, "free: {start:p} is not from shmem_malloc, or is freed already")
        }
    }
}

export! {
    ["shmem_init", "rocshmem_init"] () {
        or_abort(init());
    }

    ["shmem_init_thread"] (_requested: c_int, provided: Option<&mut c_int>) -> c_int {
        status(init().map(|()| provided.into_iter().for_each(|level| *level = THREAD_MULTIPLE)))
    }

    ["shmem_finalize", "rocshmem_finalize"] () {
        or_abort(JOINED.get().copied().map_or_else(World::current, Ok).and_then(World::finalize));
    }

    ["shmem_global_exit", "rocshmem_global_exit"] (status: c_int) {
        joined().map_or_else(|| std::process::exit(status), |world| world.global_exit(status))
    }

    ["shmem_my_pe", "rocshmem_my_pe"] () -> c_int {
        joined().map_or(-1, |world| world.my_pe() as c_int)
    }

    ["shmem_n_pes", "rocshmem_n_pes"] () -> c_int {
        joined().map_or(-1, |world| world.n_pes() as c_int)
    }

    ["shmem_barrier_all", "rocshmem_barrier_all"] () {
        or_abort(Team::WORLD.barrier());
    }

    ["shmem_sync_all", "rocshmem_sync_all"] () {
        or_abort(Team::WORLD.sync());
    }

    ["shmem_malloc", "rocshmem_malloc"] (size: usize) -> *mut c_void {
        allocate(size)
    }

    ["shmem_calloc"] (count: usize, size: usize) -> *mut c_void {
        allocate(count.saturating_mul(size))
    }

    ["shmem_free", "rocshmem_free"] (start: *mut c_void) {
        if !start.is_null() {
            or_abort(free(start));
        }
    }

    ["shmem_ptr"] (symmetric: *const c_void, pe: c_int) -> Option<NonNull<c_void>> {
        joined()?.pointer_on(symmetric, pe.try_into().ok()?)
    }
}
