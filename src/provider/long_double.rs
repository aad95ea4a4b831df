//! C's `long double`, by way of `long_double.c`.

use std::cmp::Ordering;
use std::ops::{Add, Mul, Sub};

use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LongDouble([u8; 16]);

// SAFETY: pure functions of their arguments, which any bytes suit.
unsafe extern "C" {
    safe fn softefa_ld_from_int(n: i32) -> LongDouble;
    safe fn softefa_ld_add(a: LongDouble, b: LongDouble) -> LongDouble;
    safe fn softefa_ld_sub(a: LongDouble, b: LongDouble) -> LongDouble;
    safe fn softefa_ld_mul(a: LongDouble, b: LongDouble) -> LongDouble;
    safe fn softefa_ld_less_or_equal(a: LongDouble, b: LongDouble) -> i32;
}

macro_rules! operators {
    ($($trait:ident $method:ident $function:ident,)+) => {$(
        impl $trait for LongDouble {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                $function(self, other)
            }
        }
    )+};
}

operators!(Add add softefa_ld_add, Sub sub softefa_ld_sub, Mul mul softefa_ld_mul,);

impl From<bool> for LongDouble {
    fn from(truth: bool) -> Self {
        softefa_ld_from_int(truth.into())
    }
}

impl PartialEq for LongDouble {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for LongDouble {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        match (softefa_ld_less_or_equal(*self, *other), softefa_ld_less_or_equal(*other, *self)) {
            (0, 0) => None,
            (_, 0) => Some(Ordering::Less),
            (0, _) => Some(Ordering::Greater),
            _ => Some(Ordering::Equal),
        }
    }
}
