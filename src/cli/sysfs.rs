//! The files in which Linux would show the devices, and an instance's PCI tree.
//!
//! libibverbs' users read them through `SYSFS_PATH`, hwloc through `HWLOC_FSROOT`, and others through `preload/paths.c`.

use std::path::Path;

use super::tree::{Node, Tree};
use crate::efa::Profile;
use crate::instance::{Function, Instance, Kind, PciAddress, PcieLink};
use crate::settings::Settings;

const AMAZON: u16 = Profile::EFA1.vendor_id as u16;
const NVIDIA: u16 = 0x10de;
const H100: u16 = 0x2330;

pub fn of(settings: &Settings) -> Tree {
    let mut tree = Tree::default();
    for outside in ["proc", "run", "var"] {
        tree.nodes.insert(outside.into(), Node::Link(Path::new("/").join(outside)));
    }
    // A machine's own RDMA devices are hidden, since the libibverbs that lists them is.
    tree.closed.extend(["sys/class/infiniband", "sys/class/infiniband_verbs"].map(Into::into));
    tree.text("sys/class/infiniband_verbs/abi_version", "6");
    tree.text("sys/bus/pci/drivers/efa/uevent", "");
    let Some(instance) = &settings.instance else {
        // No real machine has this PCI domain, so the addresses are free.
        let mut bus = Bus { tree: &mut tree, settings, domain: "efa0", node: None };
        for index in 0..settings.devices {
            let (address, pcie) = (PciAddress::new(0, index << 3), Some(PcieLink::GEN4_X8));
            bus.add(
                "sys/devices/pciefa0:00",
                &Function { kind: Kind::Efa(index), address, pcie, children: vec![] },
            );
        }
        for index in 0..settings.gpus {
            let (address, pcie) = (PciAddress::new(1, index << 3), Some(PcieLink::GEN4_X8));
            bus.add(
                "sys/devices/pciefa0:01",
                &Function { kind: Kind::Gpu(index), address, pcie, children: vec![] },
            );
        }
        return tree;
    };
    add_dmi(&mut tree, instance);
    // So are its PCI devices, whose addresses may be the instance's, and what hwloc would hang under those.
    let classes = ["pci_bus", "block", "drm", "net"].map(|class| format!("sys/class/{class}").into());
    tree.closed.extend(classes.into_iter().chain(["sys/bus/pci/devices".into()]));
    let nodes = NumaNode::all();
    for group in instance.groups() {
        // The CPUs stay the real ones, so the instance's packages take the real nodes in turn.
        let node = group.package.and_then(|package| nodes.iter().cycle().nth(package.into()));
        let mut bus = Bus { tree: &mut tree, settings, domain: "0000", node };
        let directory = format!("sys/devices/pci0000:{:02x}", group.buses().start());
        instance.tree(group).iter().for_each(|function| bus.add(&directory, function));
    }
    tree
}

fn add_dmi(tree: &mut Tree, instance: &Instance) {
    const DMI: &str = "sys/devices/virtual/dmi/id";
    tree.closed.insert(DMI.into());
    tree.text(format!("{DMI}/product_name"), instance.name());
    tree.text(format!("{DMI}/board_asset_tag"), "i-00000000000000000");
    ["sys_vendor", "board_vendor"].iter().for_each(|name| tree.text(format!("{DMI}/{name}"), "Amazon EC2"));
    tree.link("sys/class/dmi/id".into(), DMI);
}

struct NumaNode {
    number: u32,
    mask: String,
    list: String,
}

impl NumaNode {
    /// Those of this machine that have CPUs.
    fn all() -> Vec<Self> {
        let read = |entry: std::fs::DirEntry| {
            let text = |name| Some(std::fs::read_to_string(entry.path().join(name)).ok()?.trim().to_owned());
            let number = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
            Some(Self {
                number,
                mask: text("cpumap")?,
                list: text("cpulist").filter(|list| !list.is_empty())?,
            })
        };
        let mut nodes = Vec::from_iter(
            std::fs::read_dir("/sys/devices/system/node").into_iter().flatten().flatten().filter_map(read),
        );
        nodes.sort_by_key(|node| node.number);
        nodes
    }
}

/// Adds the functions under one host bridge.
struct Bus<'a> {
    tree: &'a mut Tree,
    settings: &'a Settings,
    domain: &'static str,
    node: Option<&'a NumaNode>,
}

impl Bus<'_> {
    fn add(&mut self, parent: &str, function: &Function) {
        let PciAddress { bus, slot, function: number } = function.address;
        let bus_name = format!("{}:{bus:02x}", self.domain);
        let address = format!("{bus_name}:{slot:02x}.{number}");
        let (directory, of_bus) = (format!("{parent}/{address}"), format!("{parent}/pci_bus/{bus_name}"));
        self.tree.closed.insert(directory.clone().into());
        self.tree.link(format!("sys/bus/pci/devices/{address}"), &directory);
        self.tree.text(format!("{of_bus}/uevent"), "");
        self.tree.link(format!("sys/class/pci_bus/{bus_name}"), &of_bus);
        self.describe(&directory, function);
        if let Kind::Efa(index) = function.kind {
            self.add_rdma_device(&directory, index, function.address);
        }
        function.children.iter().for_each(|child| self.add(&directory, child));
    }

    fn describe(&mut self, directory: &str, function: &Function) {
        let gpu = self.settings.instance.as_ref().and_then(|instance| instance.gpu.as_ref());
        let (vendor, part, class) = match function.kind {
            Kind::Efa(index) => (AMAZON, Profile::of(self.settings, index).part_id as u16, 0x0200),
            Kind::Gpu(_) => (NVIDIA, gpu.map_or(H100, |gpu| gpu.part.0), 0x0302),
            Kind::Bridge => (AMAZON, 0x0200, 0x0604),
        };
        let mut config = vec![0; 256];
        for (at, word) in [(0, vendor), (2, part), (10, class), (44, vendor), (46, part)] {
            config[at..at + 2].copy_from_slice(&word.to_le_bytes());
        }
        if let Some(child) = function.children.first() {
            // The header's type, then the buses before and behind the bridge.
            config[14] = 1;
            config[24..27].copy_from_slice(&[function.address.bus, child.address.bus, function.last_bus()]);
            config[44..48].fill(0);
        }
        self.tree.nodes.insert(format!("{directory}/config").into(), Node::File(config));
        let (speed, width) = function.pcie.map_or(("Unknown".into(), 0), |link| {
            (format!("{:.1} GT/s PCIe", link.gigatransfers()), link.lanes)
        });
        for (names, value) in [
            (&["vendor", "subsystem_vendor"][..], Some(format!("{vendor:#06x}"))),
            (&["device", "subsystem_device"], Some(format!("{part:#06x}"))),
            (&["class"], Some(format!("{class:#06x}00"))),
            (&["revision"], Some("0x00".into())),
            // libpci exits without these two.
            (&["irq"], Some("0".into())),
            (&["resource"], Some("0x0 0x0 0x0".into())),
            (&["numa_node"], Some(self.node.map_or("-1".into(), |node| node.number.to_string()))),
            (&["local_cpus"], self.node.map(|node| node.mask.clone())),
            (&["local_cpulist"], self.node.map(|node| node.list.clone())),
            (&["current_link_speed", "max_link_speed"], Some(speed)),
            (&["current_link_width", "max_link_width"], Some(width.to_string())),
        ] {
            value.iter().for_each(|value| {
                names.iter().for_each(|name| self.tree.text(format!("{directory}/{name}"), value))
            });
        }
    }

    fn add_rdma_device(&mut self, pci: &str, index: u8, address: PciAddress) {
        let (tree, profile) = (&mut *self.tree, Profile::of(self.settings, index));
        let name = profile.device_name(index);
        let (ibdev, uverbs) =
            (format!("{pci}/infiniband/{name}"), format!("{pci}/infiniband_verbs/uverbs{index}"));
        // AWS's NCCL plugin reads a card's bus from the last byte but one, and from the last, which of its devices this is.
        tree.text(format!("{ibdev}/node_guid"), format_args!("0000:{index:04x}:0000:{:02x}00", address.bus));
        tree.text(format!("{ibdev}/ports/1/state"), "4: ACTIVE");
        tree.text(format!("{uverbs}/ibdev"), &name);
        tree.link(format!("{pci}/driver"), "sys/bus/pci/drivers/efa");
        tree.link(format!("sys/class/infiniband/{name}"), &ibdev);
        tree.link(format!("sys/class/infiniband_verbs/uverbs{index}"), &uverbs);
        [ibdev, uverbs].iter().for_each(|directory| tree.link(format!("{directory}/device"), pci));
        // UCX and Mooncake take a device only if this is a character device.
        tree.nodes.insert(format!("dev/infiniband/uverbs{index}").into(), Node::Link("/dev/null".into()));
    }
}
