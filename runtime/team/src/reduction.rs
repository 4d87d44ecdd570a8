//! How a reduction combines elements.

use std::fmt;

use bytemuck::Pod;

use crate::round::Fold;

/// How a reduction combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// Their sum. Integers wrap round.
    Sum,
    /// The least. NaNs are passed over.
    Min,
    /// The greatest. NaNs are passed over.
    Max,
}

/// An integer or a float, which can be reduced.
pub trait Number: Pod + sealed::Number {}

mod sealed {
    pub trait Number {
        fn reduction(op: super::Op) -> super::Reduction;
    }
}

/// An operation on one type of element.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    /// The operation's name, such as `Sum`.
    pub op: &'static str,
    /// A letter for the kind of number. With the size, it tells types apart.
    pub kind: char,
    /// The bytes in an element: a power of two, up to 64.
    pub size: usize,
    /// Combines the second slice of elements into the first, which is as long.
    pub fold: Fold,
}

impl Reduction {
    /// `op` on `T`.
    pub fn of<T: Number>(op: Op) -> Self {
        T::reduction(op)
    }

    /// Describes this, on `bytes` of elements, for the members of a team to compare.
    pub(crate) fn over(self, bytes: usize) -> impl fmt::Display {
        struct Over(Reduction, usize);
        impl fmt::Display for Over {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let Self(Reduction { op, kind, size, .. }, bytes) = *self;
                write!(f, "{op}, {} of {kind}{}", bytes / size, 8 * size)
            }
        }
        Over(self, bytes)
    }
}

macro_rules! numbers {
    ($kind:literal, $add:expr, $($number:ty)*) => {$(
        impl Number for $number {}

        impl sealed::Number for $number {
            fn reduction(op: Op) -> Reduction {
                let (op, fold): (_, Fold) = match op {
                    Op::Sum => ("Sum", |into, from| combine::<Self>(into, from, $add)),
                    Op::Min => ("Min", |into, from| combine(into, from, Self::min)),
                    Op::Max => ("Max", |into, from| combine(into, from, Self::max)),
                };
                Reduction { op, kind: $kind, size: size_of::<Self>(), fold }
            }
        }
    )*};
}

numbers!('i', Self::wrapping_add, i8 i16 i32 i64 isize);
numbers!('u', Self::wrapping_add, u8 u16 u32 u64 usize);
numbers!('f', std::ops::Add::add, f32 f64);

/// Replaces each `T` of `into` with `op` of it and the one at the same place in `from`.
pub fn combine<T: Pod>(into: &mut [u8], from: &[u8], op: impl Fn(T, T) -> T) {
    let (size, read) = (size_of::<T>(), bytemuck::pod_read_unaligned);
    for (into, from) in into.chunks_exact_mut(size).zip(from.chunks_exact(size)) {
        let value = op(read(into), read(from));
        into.copy_from_slice(bytemuck::bytes_of(&value));
    }
}
