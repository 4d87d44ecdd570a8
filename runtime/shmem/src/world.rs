//! Starting, ending, and what the library says of itself.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Once, OnceLock};
use std::{env, ptr};

use uvm_runtime::Result;
use uvm_runtime::internal::may_block;
use uvm_team::{Team, World};

use crate::arguments::null;
use crate::outcome::{or_abort, status};

const THREAD_MULTIPLE: c_int = 3;
const VERSION: [c_int; 2] = [1, 6];
const VENDOR: &CStr = c"uvm";
const SETTINGS: &str = "\
SHMEM_SYMMETRIC_SIZE  the size of each PE's heap, such as 512M or 1.5G
SHMEM_VERSION         if set, PE 0 prints the library's version
SHMEM_INFO            if set, PE 0 prints this list
UVM_IPC               if 0, this PE keeps no other's memory mapped";

/// Kept so that a PE still knows its rank after it has finalized.
static JOINED: OnceLock<World> = OnceLock::new();

unsafe extern "C" {
    safe fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

fn init() -> Result<()> {
    let world = World::init_with_globals(may_block)?;
    if JOINED.set(world).is_ok() && world.my_pe() == 0 {
        introduce();
    }
    Ok(())
}

/// Prints what the user has asked to be told at the start.
fn introduce() {
    let is_set =
        |name| ["SHMEM", "SMA"].iter().any(|it| env::var_os(format!("{it}_{name}")).is_some());
    if is_set("VERSION") || is_set("INFO") {
        let ([major, minor], version) = (VERSION, env!("CARGO_PKG_VERSION"));
        eprintln!("uvm {version}, with OpenSHMEM {major}.{minor}");
    }
    if is_set("INFO") {
        eprintln!("{SETTINGS}");
    }
}

pub(crate) fn joined() -> Option<World> {
    JOINED.get().copied().or_else(|| World::current().ok())
}

/// Programs that begin with `start_pes` need not finalize. One that fails must not wait here for
/// PEs that wait for it elsewhere.
extern "C" fn finalize_at_exit(status: c_int, _: *mut c_void) {
    if let (0, Ok(world)) = (status, World::current()) {
        or_abort(world.finalize());
    }
}

/// Stores a query's answer.
fn answer(output: Option<&mut c_int>, value: c_int) {
    if let Some(output) = output {
        *output = value;
    }
}

export! {
    ["shmem_init", "rocshmem_init"] () {
        or_abort(init());
    }

    ["shmem_init_thread"] (_requested: c_int, provided: Option<&mut c_int>) -> c_int {
        status(init().map(|()| answer(provided, THREAD_MULTIPLE)))
    }

    ["start_pes"] (_unused: c_int) {
        static STARTED: Once = Once::new();
        STARTED.call_once(|| {
            or_abort(init());
            on_exit(finalize_at_exit, ptr::null_mut());
        });
    }

    ["shmem_finalize", "rocshmem_finalize"] () {
        or_abort(JOINED.get().copied().map_or_else(World::current, Ok).and_then(World::finalize));
    }

    ["shmem_global_exit", "rocshmem_global_exit"] (status: c_int) {
        joined().map_or_else(|| std::process::exit(status), |world| world.global_exit(status))
    }

    ["shmem_my_pe", "_my_pe", "rocshmem_my_pe"] () -> c_int {
        joined().map_or(-1, |world| world.my_pe() as c_int)
    }

    ["shmem_n_pes", "_num_pes", "rocshmem_n_pes"] () -> c_int {
        joined().map_or(-1, |world| world.n_pes() as c_int)
    }

    ["shmem_pe_accessible"] (pe: c_int) -> c_int {
        World::current().is_ok_and(|world| (pe as usize) < world.n_pes()).into()
    }

    ["shmem_query_initialized"] (initialized: Option<&mut c_int>) {
        answer(initialized, World::current().is_ok().into());
    }

    ["shmem_query_thread"] (provided: Option<&mut c_int>) {
        answer(provided, THREAD_MULTIPLE);
    }

    ["shmem_info_get_version"] (major: Option<&mut c_int>, minor: Option<&mut c_int>) {
        answer(major, VERSION[0]);
        answer(minor, VERSION[1]);
    }

    ["shmem_info_get_name"] (name: *mut c_char) {
        or_abort(if name.is_null() { Err(null("info_get_name: name")) } else { Ok(()) });
        // SAFETY: the crate's contract gives room for `SHMEM_MAX_NAME_LEN` bytes.
        unsafe { libc::strcpy(name, VENDOR.as_ptr()) };
    }

    ["shmem_barrier_all", "rocshmem_barrier_all"] () {
        or_abort(Team::WORLD.barrier());
    }

    ["shmem_sync_all", "rocshmem_sync_all"] () {
        or_abort(Team::WORLD.sync());
    }
}
