//! A run of bits in network order.

use std::fmt;
use std::net::Ipv6Addr;

#[derive(Clone, Copy)]
pub enum Show {
    Decimal,
    Hex,
    Gid,
    /// Whole bytes, up to the first NUL.
    Text,
    Names(&'static [(u128, &'static str)]),
}

#[derive(Clone, Copy)]
pub struct Field {
    name: &'static str,
    at: usize,
    pub bits: usize,
    show: Show,
}

/// A field as people read it.
pub enum Reading {
    Number(u64),
    /// It may have come from another host, and is not escaped.
    Text(String),
}

impl Field {
    pub const fn new(name: &'static str, at: usize, bits: usize, show: Show) -> Self {
        Self { name, at, bits, show }
    }

    pub fn name(self) -> String {
        self.name.to_lowercase()
    }

    /// The same field, of a layout that starts `bytes` further on.
    pub const fn after(self, bytes: usize) -> Self {
        Self { at: self.at + 8 * bytes, ..self }
    }

    pub fn get(self, bytes: &[u8]) -> u128 {
        let bit = |at: usize| u128::from(bytes[at / 8] >> (7 - at % 8) & 1);
        (self.at..self.at + self.bits).fold(0, |value, at| value << 1 | bit(at))
    }

    /// A value that is too large sticks at the top, as InfiniBand's counters do.
    pub fn set(self, bytes: &mut [u8], value: u128) {
        let value = value.min(u128::MAX >> (128 - self.bits));
        for (shift, at) in (self.at..self.at + self.bits).rev().enumerate() {
            let mask = 0x80 >> (at % 8);
            bytes[at / 8] =
                if value >> shift & 1 == 1 { bytes[at / 8] | mask } else { bytes[at / 8] & !mask };
        }
    }

    pub fn read(self, bytes: &[u8]) -> Reading {
        let hex = || format!("0x{:01$x}", self.get(bytes), self.bits.div_ceil(4));
        Reading::Text(match self.show {
            Show::Decimal => return Reading::Number(self.get(bytes) as u64),
            Show::Hex => hex(),
            Show::Gid => Ipv6Addr::from(self.get(bytes)).to_string(),
            Show::Text => {
                let text = bytes[self.at / 8..][..self.bits / 8].split(|byte| *byte == 0).next();
                String::from_utf8_lossy(text.unwrap_or_default()).into()
            }
            Show::Names(names) => {
                let named = names.iter().find(|(code, _)| *code == self.get(bytes));
                named.map_or_else(hex, |(_, name)| name.to_string())
            }
        })
    }
}

pub fn fill(bytes: &mut [u8], values: &[(Field, u128)]) {
    values.iter().for_each(|(field, value)| field.set(bytes, *value));
}

impl fmt::Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Field, Show};

    #[test]
    fn a_field_keeps_to_its_bits_and_sticks_at_its_top() {
        let (field, mut bytes) = (Field::new("F", 6, 5, Show::Hex), [0xff; 2]);
        field.set(&mut bytes, 0b01010);
        assert_eq!((bytes, field.get(&bytes)), ([0b1111_1101, 0b0101_1111], 0b01010));
        field.set(&mut bytes, 32);
        assert_eq!(bytes, [0xff; 2]);
    }
}
