//! The driver's entry points. Handles and GPU addresses are plain `usize` values here.

use std::mem::MaybeUninit;
use std::ops::Range;

use crate::{Result, Status};

/// Exports entry points that have the given [`Needs`](crate::driver::Needs). Each body returns a
/// [`Result`], and may rely on what CUDA's documentation asks of the arguments.
macro_rules! entry_points {
    ($needs:ident: $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> crate::Status {
            crate::driver::call(stringify!($name), crate::driver::Needs::$needs, || $body)
        }
    )*};
}

mod copies;
mod device;
mod graphs;
mod memory;
mod modules;
mod streams;
mod traps;

/// A pointer through which a call returns a value.
#[repr(transparent)]
struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    fn set(self, value: T) -> Result {
        self.0.map(|place| _ = place.write(value)).ok_or(Status::CUDA_ERROR_INVALID_VALUE)
    }
}

/// The `bytes` addresses from `start`, of which there must be at least one.
fn range(start: usize, bytes: usize) -> Result<Range<usize>> {
    let end = start.checked_add(bytes).filter(|_| bytes > 0);
    end.map(|end| start..end).ok_or(Status::CUDA_ERROR_INVALID_VALUE)
}
