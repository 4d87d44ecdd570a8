//! The symmetric heap, and what other PEs can reach.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_long, c_void};
use std::ptr::{self, NonNull};

use parking_lot::Mutex;
use uvm_runtime::Result;
use uvm_runtime::internal::fail;
use uvm_team::{Context, Symmetric, Team, World};

use crate::outcome::{or_abort, or_refuse, report};
use crate::world::joined;

static ALLOCATIONS: Mutex<BTreeMap<usize, Symmetric<u8>>> = Mutex::new(BTreeMap::new());

/// Hands `memory` to the program.
fn keep(memory: Symmetric<u8>) -> *mut c_void {
    let start = memory.as_ptr();
    ALLOCATIONS.lock().insert(start.addr(), memory);
    start.cast()
}

/// Takes back what was handed out at `start`, for the routine `name`.
fn take(name: &str, start: *mut c_void) -> Symmetric<u8> {
    let memory = ALLOCATIONS.lock().remove(&start.addr());
    or_abort(memory.map_or_else(
        || fail!(InvalidValue, "{name}: {start:p} is not from shmem_malloc, or is freed already"),
        Ok,
    ))
}

fn allocate(alignment: usize, size: usize) -> *mut c_void {
    if size == 0 {
        return ptr::null_mut();
    }
    let checked = or_refuse(Team::WORLD, "align", check_alignment(alignment));
    let memory = checked.and_then(|()| World::current()?.alloc_aligned(size, alignment));
    memory.inspect_err(report).map_or(ptr::null_mut(), keep)
}

fn check_alignment(alignment: usize) -> Result<()> {
    if !alignment.is_power_of_two() {
        fail!(InvalidValue, "the alignment must be a power of two, and is {alignment}");
    }
    Ok(())
}

fn free(start: *mut c_void) {
    if !start.is_null() {
        or_abort(take("free", start).free());
    }
}

fn reallocate(start: *mut c_void, size: usize) -> *mut c_void {
    if start.is_null() || size == 0 {
        free(start);
        return allocate(1, size);
    }
    let mut memory = take("realloc", start);
    let outcome = resize_or_move(&mut memory, size).inspect_err(report);
    // After a failure the program still has the old allocation.
    let start = keep(memory);
    outcome.map_or(ptr::null_mut(), |()| start)
}

fn resize_or_move(memory: &mut Symmetric<u8>, size: usize) -> Result<()> {
    if memory.resize(size)? {
        return Ok(());
    }
    let world = World::current()?;
    let larger = world.alloc(size)?;
    Context::DEFAULT.put(&larger[..memory.len()], &memory[..], world.my_pe())?;
    // This waits for every PE, so no put reaches the new memory before the copy.
    std::mem::replace(memory, larger).free()
}

fn pointer_on(symmetric: *const c_void, pe: Option<usize>) -> Option<NonNull<c_void>> {
    joined()?.pointer_on(symmetric, pe?)
}

export! {
    ["shmem_malloc", "shmalloc", "rocshmem_malloc"] (size: usize) -> *mut c_void {
        allocate(1, size)
    }

    ["shmem_malloc_with_hints"] (size: usize, _hints: c_long) -> *mut c_void {
        allocate(1, size)
    }

    ["shmem_calloc"] (count: usize, size: usize) -> *mut c_void {
        allocate(1, count.saturating_mul(size))
    }

    ["shmem_align", "shmemalign"] (alignment: usize, size: usize) -> *mut c_void {
        allocate(alignment, size)
    }

    ["shmem_realloc", "shrealloc"] (start: *mut c_void, size: usize) -> *mut c_void {
        reallocate(start, size)
    }

    ["shmem_free", "shfree", "rocshmem_free"] (start: *mut c_void) {
        free(start);
    }

    ["shmem_ptr"] (symmetric: *const c_void, pe: c_int) -> Option<NonNull<c_void>> {
        pointer_on(symmetric, pe.try_into().ok())
    }

    ["shmem_team_ptr"]
    (team: Team, symmetric: *const c_void, pe: c_int) -> Option<NonNull<c_void>> {
        pointer_on(symmetric, team.translate_pe(pe.try_into().ok()?, Team::WORLD))
    }

    ["shmem_addr_accessible"] (address: *const c_void, pe: c_int) -> c_int {
        World::current().is_ok_and(|world| world.is_symmetric(address.addr(), pe as usize)).into()
    }
}
