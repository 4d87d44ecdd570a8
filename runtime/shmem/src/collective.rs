//! A team's collectives that move data.

use std::ffi::c_int;

use bytemuck::Pod;
use uvm_runtime::Result;
use uvm_team::raw;
use uvm_team::{Source, Target, Team};

use crate::arguments::{dense, natural, strided};
use crate::fold::{Operation, Sum};
use crate::outcome::or_refuse;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Gather {
    /// Each member gives any number of elements.
    Collect,
    /// Each gives the same number.
    Fcollect,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scan {
    /// A member's result includes its own elements.
    Inscan,
    Exscan,
}

/// The bytes of the `len` elements at `source`.
///
/// # Safety
///
/// The crate's contract holds for `'a`.
unsafe fn input<'a, T>(source: *const T, len: usize) -> Result<Source<'a, u8>> {
    dense("source", source, len)?;
    // SAFETY: passed on to the caller.
    Ok(unsafe { Source::from_raw_parts(source.cast(), len * size_of::<T>()) })
}

/// The bytes of the `len` elements at `dest` and at `source`.
///
/// # Safety
///
/// The crate's contract holds for `'a`.
unsafe fn buffers<'a, T>(
    dest: *mut T,
    source: *const T,
    len: usize,
) -> Result<(Target<'a, u8>, Source<'a, u8>)> {
    dense("dest", dest, len)?;
    // SAFETY: passed on to the caller.
    unsafe { Ok((Target::from_raw_parts(dest.cast(), len * size_of::<T>()), input(source, len)?)) }
}

fn is_root(team: Team, root: c_int) -> bool {
    team.my_pe() == root.try_into().ok()
}

/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn broadcast<T>(
    team: Team,
    dest: *mut T,
    source: *const T,
    len: usize,
    root: c_int,
) -> Result<()> {
    // Only the root needs a source.
    let source = if is_root(team, root) { source } else { dest };
    // SAFETY: passed on to the caller.
    let arguments = || Ok((natural("PE_root", root)?, unsafe { buffers(dest, source, len) }?));
    let (root, (dest, source)) = or_refuse(team, "broadcast", arguments())?;
    team.broadcast_into(root, dest, source)
}

/// The broadcast of an active set, which leaves the root's `dest` as it is.
///
/// # Safety
///
/// The crate's contract.
pub(crate) unsafe fn broadcast_to_others<T: Pod>(
    team: Team,
    mut dest: *mut T,
    source: *const T,
    len: usize,
    root: c_int,
) -> Result<()> {
    let mut unwanted;
    if is_root(team, root) && dense("source", source, len).is_ok() {
        unwanted = bytemuck::zeroed_vec(len);
        dest = unwanted.as_mut_ptr();
    }
    // SAFETY: passed on to the caller, but for `unwanted`, which is long enough.
    unsafe { broadcast(team, dest, source, len, root) }
}

/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn gather<T>(
    team: Team,
    how: Gather,
    dest: *mut T,
    source: *const T,
    len: usize,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe {
        let source = or_refuse(team, "collect", input(source, len))?;
        raw::collect(team, dest.cast(), source, how == Gather::Fcollect)
    }
}

/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn all_to_all<T>(
    team: Team,
    dest: *mut T,
    source: *const T,
    [dest_stride, source_stride]: [isize; 2],
    len: usize,
) -> Result<()> {
    let len = len.saturating_mul(team.n_pes().unwrap_or(0));
    let side = |name, start, stride| match stride {
        1 => dense(name, start, len),
        _ => strided(name, start, stride, [1, len]),
    };
    let sides = || Ok((side("dest", dest, dest_stride)?, side("source", source, source_stride)?));
    let (dest, source) = or_refuse(team, "alltoall", sides())?;
    // SAFETY: the sides have as many bytes, and the caller answers for both.
    unsafe { raw::all_to_all(team, dest, source) }
}

/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn reduce<O: Operation<T>, T>(
    team: Team,
    dest: *mut T,
    source: *const T,
    len: usize,
) -> Result<()> {
    // SAFETY: passed on to the caller.
    let (dest, source) = or_refuse(team, "reduce", unsafe { buffers(dest, source, len) })?;
    raw::reduce(team, O::reduction(), dest, source)
}

/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn scan<T>(
    team: Team,
    how: Scan,
    dest: *mut T,
    source: *const T,
    len: usize,
) -> Result<()>
where
    Sum: Operation<T>,
{
    // SAFETY: passed on to the caller.
    let (dest, source) = or_refuse(team, "scan", unsafe { buffers(dest, source, len) })?;
    raw::scan(team, (Sum::reduction(), how == Scan::Inscan), dest, source)
}
