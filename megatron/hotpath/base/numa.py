"""Find the NUMA node that a GPU is attached to, and the nodes that this process may run on."""

import os
from pathlib import Path

SYS = Path("/sys")
ADVICE = "Start torchrun with --numa-binding node (from torch 2.9), as examples/torchrun.sh does."


def node_of(domain: int, bus: int, device: int) -> int | None:
    """Return a PCI device's NUMA node, or None if it is unknown, as on many virtual machines."""
    address = f"{domain:04x}:{bus:02x}:{device:02x}.0"
    try:
        node = int((SYS / "bus/pci/devices" / address / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None


def allowed_nodes() -> tuple[int, ...]:
    """Return the NUMA nodes of the CPUs that this process may run on."""
    cpus = {f"cpu{cpu}" for cpu in os.sched_getaffinity(0)}
    links = SYS.glob("devices/system/node/node[0-9]*/cpu[0-9]*")
    return tuple(sorted({int(x.parent.name.removeprefix("node")) for x in links if x.name in cpus}))


def is_unbound(gpu_node: int | None, cpu_nodes: tuple[int, ...]) -> bool:
    """Return whether a process on `cpu_nodes` can run on another NUMA node than its GPU's."""
    return gpu_node is not None and bool(set(cpu_nodes) - {gpu_node})
