//! PCI addresses and links, as people write them.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

/// In domain 0000.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress {
    pub bus: u8,
    pub slot: u8,
    pub function: u8,
}

impl PciAddress {
    /// `devfn` is the slot and the function in one byte, as the bus has them.
    pub fn new(bus: u8, devfn: u8) -> Self {
        Self { bus, slot: devfn >> 3, function: devfn & 7 }
    }

    pub fn devfn(self) -> u8 {
        self.slot << 3 | self.function
    }

    /// What udev calls an RDMA device at this address.
    pub fn device_name(self) -> String {
        let Self { bus, slot, function } = self;
        if function == 0 { format!("rdmap{bus}s{slot}") } else { format!("rdmap{bus}s{slot}f{function}") }
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "0000:{:02x}:{:02x}.{}", self.bus, self.slot, self.function)
    }
}

/// With `try_from`, a mistake in a list would get the line on which the list starts.
impl<'de> Deserialize<'de> for PciAddress {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(AddressText)
    }
}

struct AddressText;

impl serde::de::Visitor<'_> for AddressText {
    type Value = PciAddress;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a PCI address in quotes")
    }

    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<PciAddress, E> {
        let parts = text.trim().trim_start_matches("0000:").split([':', '.']);
        match parts.map(|part| u8::from_str_radix(part, 16)).collect::<Result<Vec<_>, _>>().as_deref() {
            Ok(&[bus, slot @ ..32, function @ ..8]) => Ok(PciAddress { bus, slot, function }),
            _ => Err(E::custom(format!("{text:?} is no PCI address of domain 0000, such as \"55:00.0\""))),
        }
    }
}

/// A number in hexadecimal, as `lspci` shows buses and parts.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String", bound = "T: TryFrom<u32>")]
pub struct Hex<T>(pub T);

impl<T: TryFrom<u32>> TryFrom<String> for Hex<T> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let number = u32::from_str_radix(text.trim().to_lowercase().trim_start_matches("0x"), 16).ok();
        let number = number.and_then(|number| number.try_into().ok());
        number.map(Self).ok_or_else(|| format!("{text:?} is not {} hexadecimal digits", 2 * size_of::<T>()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct PcieLink {
    generation: usize,
    pub lanes: u8,
}

impl PcieLink {
    pub const GEN4_X8: Self = Self { generation: 4, lanes: 8 };

    /// Of one lane.
    pub fn gigatransfers(self) -> f64 {
        [2.5, 5.0, 8.0, 16.0, 32.0, 64.0][self.generation - 1]
    }

    /// Each second, less what the line code takes.
    pub fn gigabytes(self) -> f64 {
        let payload = match self.generation {
            ..3 => 8.0 / 10.0,
            3..6 => 128.0 / 130.0,
            _ => 242.0 / 256.0,
        };
        self.gigatransfers() * f64::from(self.lanes) * payload / 8.0
    }
}

impl TryFrom<String> for PcieLink {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let bare = text.to_lowercase().replace(' ', "");
        let parts = bare.strip_prefix("gen").and_then(|rest| rest.split_once('x'));
        match parts.map(|(generation, lanes)| (generation.parse(), u8::from_str(lanes))) {
            Some((Ok(generation @ 1..=6), Ok(lanes @ (1 | 2 | 4 | 8 | 16)))) => {
                Ok(Self { generation, lanes })
            }
            _ => Err(format!("{text:?} is no PCIe link from \"gen1 x1\" to \"gen6 x16\"")),
        }
    }
}
