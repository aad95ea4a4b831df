"""topology.py TYPE LSTOPO: holds what hwloc, fi_info and /sys show against listings of real instances."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree


def buses(*numbers):
    return [f"0000:{bus:02x}:00.0" for bus in numbers]


def slots(bus, *numbers):
    return [f"0000:{bus:02x}:{slot:02x}.0" for slot in numbers]


P5 = [(buses(*range(b, b + 4)), buses(b + 4)) for b in range(0x4F, 0xD0, 0x11)]
P5EN = [(buses(*range(b, b + 4)), buses(b + 4, b + 5)) for b in range(0x55, 0xA1, 0x19)]
P6 = [(buses(e, e + 1), buses(g, g + 1)) for e, g in [(0x4F, 0x51), (0x60, 0x62), (0x71, 0x75), (0x84, 0x86)]]
P4D = [(slots(bus, 0x1B), slots(bus, 0x1C, 0x1D)) for bus in (0x10, 0x20, 0x90, 0xA0)]
# The part, Gb/s, RDMA, the GPUs' part, GB/s of an EFA's and a GPU's link, the bridges above a device, and the groups.
TYPES = {
    "c5n.18xlarge": ("efa0", 100, "", None, 0, 0, 1, [(slots(0, 0x1F), [])]),
    "g5.48xlarge": ("efa0", 100, "", "2237", 0, 2, 1, [(slots(0, 0x15), slots(0, *range(0x16, 0x1E)))]),
    "p4d.24xlarge": ("efa0", 100, "r", "20b0", 0, 31.5, 1, P4D),
    "p5.48xlarge": ("efa1", 100, "rw", "2330", 15.75, 63, 4, P5),
    "p5en.48xlarge": ("efa2", 200, "rw", "2335", 31.5, 63, 4, P5EN),
    "p6-b200.48xlarge": ("efa3", 400, "rw", "2901", 63, 63, 4, P6),
}
name, lstopo = sys.argv[1:]
part, gbps, rdma, gpu, efa_link, gpu_link, depth, groups = TYPES[name]
efas = [address for group, _ in groups for address in group]


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def equal(got, wanted):
    assert got == wanted, f"got {got}, not {wanted}"


def udev_name(address):
    return f"rdmap{int(address[5:7], 16)}s{int(address[8:10], 16)}"


def devices(bridge, level=1):
    for child in bridge.findall("object"):
        if child.get("type") == "Bridge":
            assert child.get("pci_type").startswith("0604 [1d0f:0200]")
            yield from devices(child, level + 1)
        else:
            speed = round(float(child.get("pci_link_speed", 0)) * 4) / 4
            names = [device.get("name") for device in child.findall("object[@osdev_type='3']")]
            yield child.get("pci_busid"), child.get("pci_type")[:16], speed, level, names


machine = ElementTree.fromstring(output(lstopo, "--whole-io", "--of", "xml"))
equal(machine.find(".//info[@name='DMIProductName']").get("value"), name)
equal(
    [list(devices(bridge)) for bridge in machine.findall(".//object[@bridge_type='0-1']")],
    [
        [(at, f"0200 [1d0f:{part}]", efa_link, depth, [udev_name(at)]) for at in its_efas]
        + [(at, f"0302 [10de:{gpu}]", gpu_link, depth, []) for at in its_gpus]
        for its_efas, its_gpus in groups
    ],
)
equal({int(pu.get("os_index")) for pu in machine.findall(".//object[@type='PU']")} >= os.sched_getaffinity(0), True)

entries = output("fi_info", "-v", "-p", "efa", "-f", "efa", "-t", "FI_EP_RDM").split("---\nfi_info:")[1:]
equal(len(entries), len(efas))
for entry, address in zip(entries, efas, strict=True):
    bus, slot = int(address[5:7], 16), int(address[8:10], 16)
    for field in [
        f"name: {udev_name(address)}-rdm",
        f"device_id: 0x{part}",
        f"speed: {gbps * 10**9}",
        f"bus_id: {bus}\\s+device_id: {slot}",
    ]:
        assert re.search(field + "\n", entry), f"no {field} in {entry}"

verbs, efadv = ctypes.CDLL("libibverbs.so.1"), ctypes.CDLL("libefa.so.1")
verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
verbs.ibv_open_device.restype = ctypes.c_void_p
context = ctypes.c_void_p(verbs.ibv_open_device(ctypes.c_void_p(verbs.ibv_get_device_list(None)[0])))
attr = (ctypes.c_uint32 * 8)()
equal(efadv.efadv_query_device(context, attr, ctypes.sizeof(attr)), 0)
device_caps = attr[6]
equal("r" * (device_caps & 1) + "w" * (device_caps >> 3 & 1), rdma)

equal(Path("/sys/class/dmi/id/product_name").read_text(), name + "\n")
equal(sorted(os.listdir("/sys/class/infiniband")), sorted(map(udev_name, efas)))
for address in efas:
    directory = os.path.realpath(f"/sys/class/pci_bus/{address[:7]}/../../{address}")
    equal(os.path.realpath(f"/sys/class/infiniband/{udev_name(address)}/../.."), directory)
    equal((directory[:21], Path(directory, "device").read_text()), ("/sys/devices/pci0000:", f"0x{part}\n"))
