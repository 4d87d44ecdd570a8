//! Waiting until this PE's symmetric variables meet a condition, and testing whether they do.

use std::cmp::Ordering;
use std::ffi::{c_int, c_long};
use std::ptr;

use bytemuck::Pod;
use uvm_runtime::Result;
use uvm_runtime::internal::fail;
use uvm_team::{Slot, World};

use crate::arguments::{dense, slots};
use crate::outcome::or_abort;

/// What each `SHMEM_CMP` constant accepts.
const COMPARISONS: [fn(Ordering) -> bool; 6] = [
    Ordering::is_eq,
    Ordering::is_ne,
    Ordering::is_gt,
    Ordering::is_ge,
    Ordering::is_lt,
    Ordering::is_le,
];
pub(crate) const CMP_NE: c_int = 1;

#[derive(Clone, Copy)]
pub(crate) enum Patience {
    WaitUntil,
    Test,
}

/// What the variables are compared with.
#[derive(Clone, Copy)]
pub(crate) enum Against<T> {
    One(T),
    Each(*const T),
}

/// A routine's `ivars`, `nelems` and `status`.
type Variables<T> = (*mut T, usize, *const c_int);

/// A condition on some variables.
struct Watch<'a, T> {
    world: World,
    patience: Patience,
    variables: &'a [Slot<T>],
    /// Not zero for each variable that is left out. It is empty if none is.
    status: &'a [Slot<c_int>],
    accepts: fn(Ordering) -> bool,
    /// One for each variable. It is empty if `bound` is for all.
    bounds: &'a [Slot<T>],
    bound: T,
}

impl Patience {
    fn name(self) -> &'static str {
        match self {
            Self::WaitUntil => "wait_until",
            Self::Test => "test",
        }
    }

    /// # Safety
    ///
    /// The crate's contract holds for `'a`.
    unsafe fn watch<'a, T: Pod>(
        self,
        (ivars, len, status): Variables<T>,
        cmp: c_int,
        against: Against<T>,
    ) -> Result<Watch<'a, T>> {
        let watch = || {
            let Some(&accepts) = COMPARISONS.get(cmp as usize) else {
                fail!(InvalidValue, "cmp is {cmp}, and not a SHMEM_CMP constant");
            };
            let (bound, bounds) = match against {
                Against::One(bound) => (bound, (ptr::null(), 0)),
                Against::Each(bounds) => (T::zeroed(), (bounds, len)),
            };
            // SAFETY: passed on to the caller.
            let (variables, status, bounds) = unsafe {
                (
                    slots("ivars", ivars, len)?,
                    slots("status", status, if status.is_null() { 0 } else { len })?,
                    slots("cmp_values", bounds.0, bounds.1)?,
                )
            };
            let world = World::current()?;
            world.check_writable(variables)?;
            Ok(Watch { world, patience: self, variables, status, accepts, bounds, bound })
        };
        watch().map_err(|error| error.context(self.name()))
    }
}

impl<T: Pod + Ord> Watch<'_, T> {
    /// The indices of the variables that count, from `first` round to the one before it.
    fn indices(&self, first: usize) -> impl Iterator<Item = usize> {
        let counts = |&index: &usize| self.status.get(index).is_none_or(|it| it.load() == 0);
        (first..self.variables.len()).chain(0..first).filter(counts)
    }

    /// The value of a variable, if it meets the condition.
    fn accepted(&self, index: usize) -> Option<T> {
        let bound = self.bounds.get(index).map_or(self.bound, Slot::load);
        Some(self.variables[index].load()).filter(|value| (self.accepts)(value.cmp(&bound)))
    }

    /// Calls `look` until it finds something, or once for a test or if no variable counts.
    fn find<R>(&self, mut look: impl FnMut() -> Option<R>) -> Option<R> {
        let mut found = look();
        if found.is_none() && self.indices(0).next().is_some() {
            match self.patience {
                Patience::Test => self.world.make_way(),
                Patience::WaitUntil => self.world.wait_until(|| {
                    found = look();
                    found.is_some()
                }),
            }
        }
        found
    }
}

/// Waits for one variable, and returns the value that met the condition.
///
/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn until<T: Pod + Ord>(ivar: *mut T, cmp: c_int, bound: T) -> Result<T> {
    // SAFETY: passed on to the caller.
    let watch =
        unsafe { Patience::WaitUntil.watch((ivar, 1, ptr::null()), cmp, Against::One(bound)) }?;
    Ok(watch.find(|| watch.accepted(0)).expect("a wait ends only when it has found a value"))
}

/// Returns 1 if every variable has met the condition, and otherwise 0.
///
/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn all<T: Pod + Ord>(
    patience: Patience,
    variables: Variables<T>,
    cmp: c_int,
    against: Against<T>,
) -> Result<c_int> {
    // SAFETY: passed on to the caller.
    let watch = unsafe { patience.watch(variables, cmp, against) }?;
    Ok(watch.indices(0).all(|index| watch.find(|| watch.accepted(index)).is_some()).into())
}

/// Returns the index of a variable that meets the condition, or else `SIZE_MAX`.
///
/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn any<T: Pod + Ord>(
    patience: Patience,
    variables: Variables<T>,
    cmp: c_int,
    against: Against<T>,
) -> Result<usize> {
    // SAFETY: passed on to the caller.
    let watch = unsafe { patience.watch(variables, cmp, against) }?;
    // Repeated calls must come to every variable that meets the condition.
    let first = fastrand::usize(..watch.variables.len().max(1));
    let look = || watch.indices(first).find(|&index| watch.accepted(index).is_some());
    Ok(watch.find(look).unwrap_or(usize::MAX))
}

/// Stores the `indices` of the variables that meet the condition, and returns how many do.
///
/// # Safety
///
/// The crate's contract.
#[inline(never)]
pub(crate) unsafe fn some<T: Pod + Ord>(
    patience: Patience,
    variables: Variables<T>,
    cmp: c_int,
    against: Against<T>,
    indices: *mut usize,
) -> Result<usize> {
    // SAFETY: passed on to the caller.
    let watch = unsafe { patience.watch(variables, cmp, against) }?;
    dense("indices", indices, watch.variables.len()).map_err(|it| it.context(patience.name()))?;
    let look = || {
        let mut count = 0;
        for index in watch.indices(0).filter(|&index| watch.accepted(index).is_some()) {
            // SAFETY: the caller gave room for the index of every variable.
            unsafe { indices.add(count).write_unaligned(index) };
            count += 1;
        }
        (count > 0).then_some(count)
    };
    Ok(watch.find(look).unwrap_or(0))
}

export! {
    ["shmem_signal_wait_until"] (signal: *mut u64, cmp: c_int, bound: u64) -> u64 {
        // SAFETY: the crate's contract.
        or_abort(unsafe { until(signal, cmp, bound) })
    }

    ["shmem_signal_fetch"] (signal: *const u64) -> u64 {
        // SAFETY: the crate's contract.
        let value = or_abort(unsafe { slots("signal_fetch: sig_addr", signal, 1) })[0].load();
        or_abort(World::current()).make_way();
        value
    }

    ["shmem_wait_until"] (ivar: *mut c_long, cmp: c_int, bound: c_long) {
        // SAFETY: the crate's contract.
        or_abort(unsafe { until(ivar, cmp, bound) });
    }

    ["shmem_wait"] (ivar: *mut c_long, old: c_long) {
        // SAFETY: the crate's contract.
        or_abort(unsafe { until(ivar, CMP_NE, old) });
    }
}
