//! The operations of reductions, for each type that has them.

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Sub};

use bytemuck::{Pod, Zeroable};
use uvm_team::raw::{Fold, Reduction, combine};
use uvm_team::{Number, Op};

/// An operation that can reduce elements of the type `T`.
pub(crate) trait Operation<T> {
    fn reduction() -> Reduction;
}

pub(crate) enum Sum {}
pub(crate) enum Prod {}
pub(crate) enum Min {}
pub(crate) enum Max {}
pub(crate) enum And {}
pub(crate) enum Or {}
pub(crate) enum Xor {}

/// C's `long double`. Rust can copy it, and `long_double.c` computes with it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
pub(crate) struct LongDouble([u8; 16]);

/// A real part and an imaginary one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Complex<T>([T; 2]);

impl<T: Copy + Add<Output = T> + Sub<Output = T> + Mul<Output = T>> Complex<T> {
    fn sum(Self([a, b]): Self, Self([c, d]): Self) -> Self {
        Self([a + c, b + d])
    }

    fn product(Self([a, b]): Self, Self([c, d]): Self) -> Self {
        Self([a * c - b * d, a * d + b * c])
    }
}

/// The operations that Rust programs have too.
macro_rules! shared {
    ($($op:ident)*) => {$(
        impl<T: Number> Operation<T> for $op {
            fn reduction() -> Reduction {
                Reduction::of::<T>(Op::$op)
            }
        }
    )*};
}

/// Gives each of the types, whose kind is that letter, each of the operations.
macro_rules! operations {
    ($kind:literal, [$($type:ty),*], $operations:tt) => {
        $(operations!(@each $kind, $type, $operations);)*
    };
    (@each $kind:literal, $type:ty, [$($op:ident $method:ident),*]) => {$(
        impl Operation<$type> for $op {
            fn reduction() -> Reduction {
                let fold: Fold = |into, from| combine(into, from, <$type>::$method);
                Reduction { op: stringify!($op), kind: $kind, size: size_of::<$type>(), fold }
            }
        }
    )*};
}

macro_rules! long_double {
    ($($method:ident $symbol:ident),*) => {$(
        impl LongDouble {
            fn $method(mut self, other: Self) -> Self {
                unsafe extern "C" {
                    safe fn $symbol(into: &mut LongDouble, from: &LongDouble);
                }
                $symbol(&mut self, &other);
                self
            }
        }
    )*};
}

long_double!(
    sum uvm_long_double_sum,
    product uvm_long_double_product,
    min uvm_long_double_min,
    max uvm_long_double_max
);

shared!(Sum Min Max);
operations!('i', [i8, i16, i32, i64], [Prod wrapping_mul, And bitand, Or bitor, Xor bitxor]);
operations!('u', [u8, u16, u32, u64], [Prod wrapping_mul, And bitand, Or bitor, Xor bitxor]);
operations!('f', [f32, f64], [Prod mul]);
operations!('f', [LongDouble], [Sum sum, Prod product, Min min, Max max]);
operations!('c', [Complex<f32>, Complex<f64>], [Sum sum, Prod product]);
