//! Instance types: the devices of a machine, and where they lie in its PCI tree. `docs/instances.md` has the file format.

mod pci;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::io::Read;
use std::ops::{Range, RangeInclusive};
use std::path::Path;

use serde::Deserialize;
use toml::Spanned;

use pci::Hex;
pub use pci::{PciAddress, PcieLink};

/// Of either kind, EFAs or GPUs.
pub const MAX_DEVICES: u8 = 32;
const MAX_FILE: usize = 64 << 10;

macro_rules! built_in {
    ($($name:literal)+) => { [$(($name, include_str!(concat!("../../instances/", $name, ".toml")))),+] };
}

/// Each type's name and file.
pub const BUILT_IN: [(&str, &str); 6] =
    built_in!("c5n.18xlarge" "g5.48xlarge" "p4d.24xlarge" "p5.48xlarge" "p5en.48xlarge" "p6-b200.48xlarge");

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Instance {
    /// What finds it again from any directory: a type's name, or a file's absolute path.
    #[serde(skip)]
    pub source: String,
    #[serde(skip)]
    pub text: String,
    name: Spanned<String>,
    pub efa: Efa,
    pub gpu: Option<Gpu>,
    #[serde(default)]
    pub bridge: Bridge,
    #[serde(rename = "group")]
    groups: Vec<Spanned<Group>>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Efa {
    part: Spanned<Hex<u16>>,
    gbps: Spanned<u16>,
    rdma: Spanned<Vec<String>>,
    #[serde(default)]
    pub in_order_128: bool,
    pub pcie: Option<PcieLink>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gpu {
    pub model: String,
    pub part: Hex<u16>,
    pub pcie: Option<PcieLink>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bridge {
    pub pcie: Option<PcieLink>,
}

/// The devices under one host bridge.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    pub package: Option<u8>,
    /// With this, the bus holds a root port, the next a switch, and the third a port for each device.
    root_bus: Option<Hex<u8>>,
    #[serde(default)]
    efas: Vec<Spanned<PciAddress>>,
    #[serde(default)]
    gpus: Vec<Spanned<PciAddress>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// With its number among those of its kind.
    Efa(u8),
    Gpu(u8),
    Bridge,
}

/// A PCI function, and those behind it.
pub struct Function {
    pub kind: Kind,
    pub address: PciAddress,
    pub pcie: Option<PcieLink>,
    pub children: Vec<Function>,
}

impl Function {
    pub fn last_bus(&self) -> u8 {
        self.children.iter().map(Self::last_bus).fold(self.address.bus, u8::max)
    }
}

impl Efa {
    pub fn part(&self) -> u16 {
        self.part.get_ref().0
    }

    pub fn gbps(&self) -> u16 {
        *self.gbps.get_ref()
    }

    /// `op` is "read" or "write".
    pub fn has_rdma(&self, op: &str) -> bool {
        self.rdma.get_ref().iter().any(|word| word.trim().eq_ignore_ascii_case(op))
    }
}

impl Group {
    fn devices(&self) -> impl Iterator<Item = &Spanned<PciAddress>> {
        self.efas.iter().chain(&self.gpus)
    }

    pub fn buses(&self) -> RangeInclusive<u8> {
        let buses = || self.devices().map(|address| address.get_ref().bus);
        let first = self.root_bus.map(|root| root.0).or(buses().next()).unwrap_or(0);
        first..=buses().fold(first, u8::max)
    }
}

/// Where in the file, and what.
type Mistake = (Range<usize>, String);

fn require<T>(holds: bool, place: &Spanned<T>, otherwise: impl Into<String>) -> Result<(), Mistake> {
    if holds { Ok(()) } else { Err((place.span(), otherwise.into())) }
}

impl Instance {
    /// `source` is a type, with or without its size, or the path of a file.
    pub fn find(source: &str) -> Result<Self, String> {
        let is_named = |name: &str| {
            [name, name.split('.').next().unwrap_or(name)]
                .iter()
                .any(|name| name.eq_ignore_ascii_case(source))
        };
        if let Some((name, text)) = BUILT_IN.iter().find(|(name, _)| is_named(name)) {
            return Self::parse(name, text);
        }
        if !source.contains('/') && !source.to_lowercase().ends_with(".toml") && !Path::new(source).exists() {
            return Err(format!(
                "takes a TOML file, or one of {}",
                BUILT_IN.map(|(name, _)| name).join(", ")
            ));
        }
        let mut text = String::new();
        let path = std::fs::File::open(source)
            .and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_string(&mut text))
            .and_then(|_| std::path::absolute(source))
            .map_err(|why| format!("cannot read {source:?}: {why}"))?;
        match text.len() {
            ..=MAX_FILE => Self::parse(&path.to_string_lossy(), &text),
            _ => Err(format!("{source:?} is longer than {MAX_FILE} bytes")),
        }
    }

    fn parse(source: &str, text: &str) -> Result<Self, String> {
        let parsed = toml::from_str::<Self>(text)
            .map_err(|error| (error.span().unwrap_or(0..0), error.message().into()));
        match parsed.and_then(|instance| instance.check().map(|()| instance)) {
            Ok(instance) => Ok(Self { source: source.into(), text: text.into(), ..instance }),
            Err((span, what)) => {
                let line = 1 + text.bytes().take(span.start).filter(|byte| *byte == b'\n').count();
                Err(format!("{source:?}, line {line}: {}", what.replace(char::is_control, " ")))
            }
        }
    }

    fn check(&self) -> Result<(), Mistake> {
        let Self { name, efa, .. } = self;
        let is_plain = self.name().bytes().all(|byte| (b' '..=b'~').contains(&byte));
        require(
            is_plain && (1..=64).contains(&self.name().len()),
            name,
            "name takes 1 to 64 characters of ASCII",
        )?;
        require((0xefa0..=0xefaf).contains(&efa.part()), &efa.part, "part takes \"efa0\" to \"efaf\"")?;
        require([100, 200, 400].contains(&efa.gbps()), &efa.gbps, "gbps takes 100, 200 or 400")?;
        let known = ["read", "write"].iter().take_while(|op| efa.has_rdma(op)).count();
        require(
            known == efa.rdma.get_ref().len(),
            &efa.rdma,
            r#"rdma takes [], ["read"] or ["read", "write"]"#,
        )?;

        let (mut addresses, mut buses) = (BTreeSet::new(), BTreeSet::new());
        for place in &self.groups {
            let group = place.get_ref();
            require(group.devices().next().is_some(), place, "a group needs efas or gpus")?;
            require(group.gpus.is_empty() || self.gpu.is_some(), place, "gpus need a [gpu] table")?;
            let first = *group.buses().start();
            for device in group.devices() {
                let address = *device.get_ref();
                require(addresses.insert(address), device, format!("{address} is taken"))?;
                match group.root_bus {
                    None => require(
                        address.bus == first,
                        device,
                        "with no root_bus, a group's devices share one bus",
                    )?,
                    Some(_) => require(
                        address.devfn() == 0 && address.bus.saturating_sub(first) >= 3,
                        device,
                        "behind a switch, a device is 00.0 of a bus that is at least 3 above root_bus",
                    )?,
                }
            }
            require(
                group.buses().all(|bus| buses.insert(bus)),
                place,
                "its buses overlap those of an earlier group",
            )?;
        }
        let efas = || self.groups().flat_map(|group| &group.efas);
        let gpus = self.groups().flat_map(|group| &group.gpus);
        match efas().nth(MAX_DEVICES.into()).or(gpus.into_iter().nth(MAX_DEVICES.into())) {
            Some(extra) => require(false, extra, format!("there may be {MAX_DEVICES} devices of each kind")),
            None => require(efas().next().is_some(), &efa.part, "no group has efas"),
        }
    }

    /// DMI's product name.
    pub fn name(&self) -> &str {
        self.name.get_ref().trim()
    }

    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.groups.iter().map(Spanned::get_ref)
    }

    /// In the order of their numbers.
    pub fn efas(&self) -> Vec<PciAddress> {
        self.groups().flat_map(|group| &group.efas).map(|address| *address.get_ref()).collect()
    }

    pub fn gpus(&self) -> Vec<PciAddress> {
        self.groups().flat_map(|group| &group.gpus).map(|address| *address.get_ref()).collect()
    }

    /// What lies on a group's first bus.
    pub fn tree(&self, group: &Group) -> Vec<Function> {
        let (efas, gpus) = (self.efas(), self.gpus());
        let addresses = BTreeSet::from_iter(group.devices().map(|address| *address.get_ref()));
        let devices = addresses.into_iter().map(|address| {
            let number =
                |all: &[PciAddress]| all.iter().position(|other| *other == address).map(|at| at as u8);
            let (kind, pcie) = match number(&gpus) {
                Some(number) => (Kind::Gpu(number), self.gpu.as_ref().and_then(|gpu| gpu.pcie)),
                None => (Kind::Efa(number(&efas).unwrap_or(0)), self.efa.pcie),
            };
            Function { kind, address, pcie, children: vec![] }
        });
        let Some(Hex(root)) = group.root_bus else { return devices.collect() };
        let bridge = |bus, devfn, pcie, children| Function {
            kind: Kind::Bridge,
            address: PciAddress::new(bus, devfn),
            pcie,
            children,
        };
        let ports =
            (0..).zip(devices).map(|(port, device)| bridge(root + 2, port, device.pcie, vec![device]));
        let switch = bridge(root + 1, 0, self.bridge.pcie, ports.collect());
        vec![bridge(root, 0, self.bridge.pcie, vec![switch])]
    }
}
