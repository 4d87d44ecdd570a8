//! The types that buffers and the symmetric heap can store.

use std::sync::atomic;

/// What a buffer can hold: plain data and atomics.
///
/// Fresh and discarded memory reads as zero, so all zeros must be a value; derive
/// [`bytemuck::Zeroable`] for your own types. Elements are never dropped.
pub trait Element: bytemuck::Zeroable + Send + Sync + 'static {}

impl<T: bytemuck::Zeroable + Send + Sync + 'static> Element for T {}

/// An integer that kernels can update atomically.
pub trait AtomicElement: Element + sealed::Integer {
    /// The atomic of the same size and alignment.
    type Atomic: Sync + 'static;
}

macro_rules! atomic_elements {
    ($($integer:ty => $atomic:ident),*) => {$(
        impl sealed::Integer for $integer {}
        impl AtomicElement for $integer {
            type Atomic = atomic::$atomic;
        }
        const _: () = assert!(align_of::<$integer>() == align_of::<atomic::$atomic>());
    )*};
}

atomic_elements!(
    u8 => AtomicU8, u16 => AtomicU16, u32 => AtomicU32, u64 => AtomicU64, usize => AtomicUsize,
    i8 => AtomicI8, i16 => AtomicI16, i32 => AtomicI32, i64 => AtomicI64, isize => AtomicIsize
);

mod sealed {
    pub trait Integer {}
}
