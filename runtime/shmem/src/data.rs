//! Puts, gets, broadcasts and reductions, for each type.

use std::ffi::{c_double, c_float, c_int, c_long};

use bytemuck::Pod;
use uvm_runtime::Result;
use uvm_runtime::internal::fail;
use uvm_runtime::team::{Context, Number, Op, Source, Target, Team};

use crate::team::{or_refuse, status_on};
use crate::{natural, null, or_abort};

const DEFAULT: u64 = Context::DEFAULT.to_bits();

/// The arguments of a routine that copies `len` elements.
struct Transfer<T> {
    dest: *mut T,
    source: *const T,
    len: usize,
}

impl<T: Pod> Transfer<T> {
    /// # Safety
    ///
    /// The crate's contract holds for as long as this lives.
    unsafe fn new(dest: *mut T, source: *const T, len: usize) -> Self {
        Self { dest, source, len }
    }

    fn buffers(&self) -> Result<(Target<'_, T>, Source<'_, T>)> {
        let Self { dest, source, len } = *self;
        for (name, start) in [("dest", dest.addr()), ("source", source.addr())] {
            if len > 0 && start == 0 {
                return Err(null(name));
            }
            if len > (isize::MAX as usize).saturating_sub(start) / size_of::<T>() {
                fail!(InvalidValue, "{len} elements at {start:#x} run past the end of memory");
            }
        }
        // SAFETY: `new`'s caller promised it.
        Ok(unsafe { (Target::from_raw_parts(dest, len), Source::from_raw_parts(source, len)) })
    }

    /// The buffers, and the PE that one of them is on.
    fn with_pe(&self, name: &str, pe: c_int) -> (Target<'_, T>, Source<'_, T>, usize) {
        let checked = self.buffers().and_then(|(to, from)| Ok((to, from, natural("pe", pe)?)));
        or_abort(checked.map_err(|error| error.context(name)))
    }

    fn put(self, context: u64, pe: c_int) {
        let (target, source, pe) = self.with_pe("put", pe);
        or_abort(Context::from_bits(context).put(target, source, pe));
    }

    fn get(self, context: u64, pe: c_int) {
        let (target, source, pe) = self.with_pe("get", pe);
        or_abort(Context::from_bits(context).get(target, source, pe));
    }

    fn broadcast(mut self, team: Team, root: c_int) -> c_int {
        if team.my_pe() != root.try_into().ok() {
            // Only the root needs a source.
            self.source = self.dest;
        }
        status_on(team, || {
            let arguments = natural("PE_root", root).and_then(|root| Ok((root, self.buffers()?)));
            let (root, (target, source)) = or_refuse(team, "broadcast", arguments)?;
            team.broadcast_into(root, target, source)
        })
    }

    fn reduce(self, team: Team, op: Op) -> c_int
    where
        T: Number,
    {
        status_on(team, || {
            let (target, source) = or_refuse(team, "reduce", self.buffers())?;
            team.reduce_into(op, target, source)
        })
    }
}

export! {
    ["shmem_quiet", "shmem_fence", "rocshmem_quiet"] () {
        or_abort(Context::DEFAULT.quiet());
    }

    ["shmem_ctx_quiet", "shmem_ctx_fence"] (context: u64) {
        if context != Context::INVALID.to_bits() {
            or_abort(Context::from_bits(context).quiet());
        }
    }
}

/// The routines that have a typed form, `shmem_int_put`, and one for bytes, `shmem_putmem`.
macro_rules! copies {
    ($type:ty, $before:literal, $after:literal) => {
        export! {
            [concat!("shmem_", $before, "put", $after)]
            (dest: *mut $type, source: *const $type, len: usize, pe: c_int) {
                // SAFETY: the crate's contract.
                unsafe { Transfer::new(dest, source, len) }.put(DEFAULT, pe);
            }

            [concat!("shmem_ctx_", $before, "put", $after)]
            (context: u64, dest: *mut $type, source: *const $type, len: usize, pe: c_int) {
                // SAFETY: the crate's contract.
                unsafe { Transfer::new(dest, source, len) }.put(context, pe);
            }

            [concat!("shmem_", $before, "get", $after)]
            (dest: *mut $type, source: *const $type, len: usize, pe: c_int) {
                // SAFETY: the crate's contract.
                unsafe { Transfer::new(dest, source, len) }.get(DEFAULT, pe);
            }

            [concat!("shmem_ctx_", $before, "get", $after)]
            (context: u64, dest: *mut $type, source: *const $type, len: usize, pe: c_int) {
                // SAFETY: the crate's contract.
                unsafe { Transfer::new(dest, source, len) }.get(context, pe);
            }

            [concat!("shmem_", $before, "broadcast", $after)]
            (team: Team, dest: *mut $type, source: *const $type, len: usize, root: c_int) -> c_int {
                // SAFETY: the crate's contract.
                unsafe { Transfer::new(dest, source, len) }.broadcast(team, root)
            }
        }
    };
}

macro_rules! reductions {
    ($type:ty, $name:literal, $($word:literal $op:ident),*) => {$(
        export! {
            [concat!("shmem_", $name, $word, "_reduce")]
            (team: Team, dest: *mut $type, source: *const $type, len: usize) -> c_int {
                // SAFETY: the crate's contract.
                unsafe { Transfer::new(dest, source, len) }.reduce(team, Op::$op)
            }
        }
    )*};
}

macro_rules! numbers {
    ($($type:ty, $name:literal;)*) => {$(
        copies!($type, $name, "");
        reductions!($type, $name, "sum" Sum, "min" Min, "max" Max);
        export! {
            [concat!("shmem_", $name, "p")] (dest: *mut $type, value: $type, pe: c_int) {
                // SAFETY: the crate's contract.
                unsafe { Transfer::new(dest, &value, 1) }.put(DEFAULT, pe);
            }

            [concat!("shmem_ctx_", $name, "p")]
            (context: u64, dest: *mut $type, value: $type, pe: c_int) {
                // SAFETY: the crate's contract.
                unsafe { Transfer::new(dest, &value, 1) }.put(context, pe);
            }

            [concat!("shmem_", $name, "g")] (source: *const $type, pe: c_int) -> $type {
                // SAFETY: the crate's contract.
                unsafe { get_one(DEFAULT, source, pe) }
            }

            [concat!("shmem_ctx_", $name, "g")]
            (context: u64, source: *const $type, pe: c_int) -> $type {
                // SAFETY: the crate's contract.
                unsafe { get_one(context, source, pe) }
            }
        }
    )*};
}

/// # Safety
///
/// The crate's contract.
unsafe fn get_one<T: Pod>(context: u64, source: *const T, pe: c_int) -> T {
    let mut value = T::zeroed();
    // SAFETY: passed on to the caller.
    unsafe { Transfer::new(&mut value, source, 1) }.get(context, pe);
    value
}

copies!(u8, "", "mem");
numbers!(c_int, "int_"; c_long, "long_"; c_float, "float_"; c_double, "double_";);
