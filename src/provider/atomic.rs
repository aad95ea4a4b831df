//! Atomic operations on the target's memory. EFA has none in hardware, so they run in the provider.

use std::num::Wrapping;
use std::ops::{Add, Mul};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use parking_lot::Mutex;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::constants::{
    FI_ATOMIC_READ, FI_ATOMIC_WRITE, FI_BAND, FI_BOR, FI_BXOR, FI_CSWAP, FI_CSWAP_GE, FI_CSWAP_GT,
    FI_CSWAP_LE, FI_CSWAP_LT, FI_CSWAP_NE, FI_DOUBLE, FI_FLOAT, FI_FLOAT_COMPLEX, FI_INT8, FI_INT16,
    FI_INT32, FI_INT64, FI_LAND, FI_LOR, FI_LXOR, FI_MAX, FI_MIN, FI_MSWAP, FI_PROD, FI_SUM, FI_UINT8,
    FI_UINT16, FI_UINT32, FI_UINT64,
};
use crate::error::Result;
use crate::os::fork::PerProcess;
use crate::os::{Span, View, valgrind};

/// The operands of one call, compare values included, as on EFA.
pub const MAX_BYTES: usize = 8776;

/// Guards the elements that the CPU cannot swap whole, because they are misaligned.
static FALLBACK: PerProcess<Mutex<()>> = PerProcess::new();

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Plain,
    Fetch,
    Compare,
}

/// A valid pairing of an operation and a datatype.
#[derive(Clone, Copy, Debug)]
pub struct Atomic {
    pub family: Family,
    pub op: u32,
    pub datatype: u32,
    /// The bytes of one element.
    pub size: usize,
}

/// Calls a generic function with the Rust type of a datatype. Like EFA, we take none over 8 bytes.
macro_rules! with_type {
    ($datatype:expr, $function:ident $arguments:tt) => {
        match $datatype {
            FI_INT8 => Some($function::<Wrapping<i8>> $arguments),
            FI_UINT8 => Some($function::<Wrapping<u8>> $arguments),
            FI_INT16 => Some($function::<Wrapping<i16>> $arguments),
            FI_UINT16 => Some($function::<Wrapping<u16>> $arguments),
            FI_INT32 => Some($function::<Wrapping<i32>> $arguments),
            FI_UINT32 => Some($function::<Wrapping<u32>> $arguments),
            FI_INT64 => Some($function::<Wrapping<i64>> $arguments),
            FI_UINT64 => Some($function::<Wrapping<u64>> $arguments),
            FI_FLOAT => Some($function::<f32> $arguments),
            FI_DOUBLE => Some($function::<f64> $arguments),
            FI_FLOAT_COMPLEX => Some($function::<Complex> $arguments),
            _ => None,
        }
    };
}

impl Atomic {
    pub fn new(family: Family, op: u32, datatype: u32) -> Result<Self> {
        let in_family = match family {
            Family::Plain => op <= FI_ATOMIC_WRITE && op != FI_ATOMIC_READ,
            Family::Fetch => op <= FI_ATOMIC_WRITE,
            Family::Compare => (FI_CSWAP..=FI_MSWAP).contains(&op),
        };
        let suits_type = match op {
            FI_BOR | FI_BAND | FI_BXOR | FI_MSWAP => datatype <= FI_UINT64,
            FI_MIN | FI_MAX | FI_CSWAP_LE | FI_CSWAP_LT | FI_CSWAP_GE | FI_CSWAP_GT => {
                datatype != FI_FLOAT_COMPLEX
            }
            _ => true,
        };
        let size = with_type!(datatype, size_of()).filter(|_| in_family && suits_type);
        let size = size.ok_or_else(|| {
            err!(libc::EOPNOTSUPP, "no such atomic: {family:?} op {op} on datatype {datatype}")
        })?;
        Ok(Self { family, op, datatype, size })
    }

    pub fn max_count(self) -> usize {
        MAX_BYTES / if self.family == Family::Compare { 2 } else { 1 } / self.size
    }

    /// How many bytes of operands and compare values go with `len` bytes of target.
    pub fn input_len(self, len: usize) -> usize {
        match self.family {
            Family::Compare => 2 * len,
            _ if self.op == FI_ATOMIC_READ => 0,
            _ => len,
        }
    }

    /// Applies it element by element, and adds the old values to `fetched`. `input` is `input_len` long.
    pub fn apply(self, target: Span, input: View, fetched: &mut Vec<u8>) {
        // A program may overwrite a value that it never initialised.
        valgrind::quietly(|| with_type!(self.datatype, apply(self, target, input, fetched)));
    }
}

trait Number:
    Copy + PartialOrd + Add<Output = Self> + Mul<Output = Self> + FromBytes + IntoBytes + Immutable
{
    fn truth(truth: bool) -> Self;
}

macro_rules! numbers {
    ($($type:ty = $make:expr;)+) => {$(
        impl Number for $type {
            fn truth(truth: bool) -> Self {
                $make(truth.into())
            }
        }
    )+};
}

numbers! {
    Wrapping<i8> = Wrapping; Wrapping<u8> = Wrapping; Wrapping<i16> = Wrapping; Wrapping<u16> = Wrapping;
    Wrapping<i32> = Wrapping; Wrapping<u32> = Wrapping; Wrapping<i64> = Wrapping; Wrapping<u64> = Wrapping;
    f32 = std::convert::identity; f64 = std::convert::identity;
}

/// Its order is never used: `Atomic::new` refuses the operations that need one.
#[derive(Clone, Copy, PartialEq, PartialOrd, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
struct Complex([f32; 2]);

impl Add for Complex {
    type Output = Self;

    fn add(self, Self([c, d]): Self) -> Self {
        Self([self.0[0] + c, self.0[1] + d])
    }
}

impl Mul for Complex {
    type Output = Self;

    fn mul(self, Self([c, d]): Self) -> Self {
        let [a, b] = self.0;
        Self([a * c - b * d, a * d + b * c])
    }
}

impl Number for Complex {
    fn truth(truth: bool) -> Self {
        Self([truth.into(), 0.0])
    }
}

/// The new value, or `None` to leave the old.
fn combine<T: Number>(op: u32, old: T, operand: T, compare: T) -> Option<T> {
    let (was, is) = (old != T::truth(false), operand != T::truth(false));
    let bitwise = |bits: fn(u8, u8, u8) -> u8| {
        let mut new = old;
        let inputs = operand.as_bytes().iter().zip(compare.as_bytes());
        new.as_mut_bytes()
            .iter_mut()
            .zip(inputs)
            .for_each(|(byte, (operand, mask))| *byte = bits(*byte, *operand, *mask));
        Some(new)
    };
    let swaps = match op {
        FI_SUM => return Some(old + operand),
        FI_PROD => return Some(old * operand),
        FI_LOR => return Some(T::truth(was || is)),
        FI_LAND => return Some(T::truth(was && is)),
        FI_LXOR => return Some(T::truth(was != is)),
        FI_BOR => return bitwise(|old, operand, _| old | operand),
        FI_BAND => return bitwise(|old, operand, _| old & operand),
        FI_BXOR => return bitwise(|old, operand, _| old ^ operand),
        FI_MSWAP => return bitwise(|old, operand, mask| (operand & mask) | (old & !mask)),
        FI_MIN => operand < old,
        FI_MAX => operand > old,
        FI_CSWAP => compare == old,
        FI_CSWAP_NE => compare != old,
        FI_CSWAP_LE => compare <= old,
        FI_CSWAP_LT => compare < old,
        FI_CSWAP_GE => compare >= old,
        FI_CSWAP_GT => compare > old,
        _ => op == FI_ATOMIC_WRITE,
    };
    swaps.then_some(operand)
}

fn apply<T: Number>(atomic: Atomic, target: Span, input: View, fetched: &mut Vec<u8>) {
    for at in (0..target.len()).step_by(size_of::<T>()) {
        let value = |at| if at < input.len() { input.read(at) } else { T::truth(false) };
        let (operand, compare) = (value(at), value(target.len() + at));
        let old = update(target.slice(at, size_of::<T>()), |old| combine(atomic.op, old, operand, compare));
        fetched.extend_from_slice(old.as_bytes());
    }
}

/// Replaces one element atomically, and gives its old value.
fn update<T: Number>(element: Span, change: impl Fn(T) -> Option<T>) -> T {
    fn recast<A: IntoBytes + Immutable, B: FromBytes + IntoBytes>(value: A) -> B {
        View::from(value.as_bytes()).read(0)
    }
    macro_rules! swap {
        ($atomic:ty) => {{
            let word = element.atomic::<$atomic>(0);
            let (Ok(old) | Err(old)) =
                word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |old| change(recast(old)).map(recast));
            recast(old)
        }};
    }
    match (size_of::<T>(), element.addr().is_multiple_of(size_of::<T>() as u64)) {
        (1, _) => swap!(AtomicU8),
        (2, true) => swap!(AtomicU16),
        (4, true) => swap!(AtomicU32),
        (8, true) => swap!(AtomicU64),
        _ => {
            let _guard = FALLBACK.get().lock();
            let old = element.view().read(0);
            change(old).inspect(|new| element.put(0, *new));
            old
        }
    }
}
