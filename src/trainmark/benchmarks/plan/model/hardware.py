"""The rates of a cluster, as the catalogue gives them before anything is measured."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from trainmark.benchmarks.plan.model.network import Curve, Fabric, Load, Placement
from trainmark.core.jobs import Device
from trainmark.parallel.accelerators import Accelerator
from trainmark.parallel.actions import Message, Op
from trainmark.parallel.layout import Group, Layout

# The shares of a datasheet's figure that healthy hardware reaches in a benchmark of that part alone.
GEMM_SHARE, _MEMORY_SHARE, _LINK_SHARE, NETWORK_SHARE = 0.75, 0.75, 0.78, 0.9
_LINK_LATENCY_S, _NETWORK_LATENCY_S = 8e-6, 15e-6
"""For each step of a ring, with messages of some megabytes."""
_PCIE_BYTES_PER_S = 20e9
_PORT_BYTES_PER_S, _PCIE_PORT_BYTES_PER_S = 50e9, 12.5e9
_FLOPS_PER_BYTE = 250  # stands in for a memory bandwidth that a user's catalogue leaves out

_CORE_FLOPS, _CORE_BYTES_PER_S = 50e9, 10e9
_LOOPBACK = Curve.of_rate(1e9, 1e-4)
_TCP_BYTES_PER_S, _TCP_LATENCY_S = 1.25e9, 2e-4


@dataclass(frozen=True)
class Hardware:
    device: Device
    accelerator: Accelerator | None
    """On CPUs, and when emulating, it is only the GPU whose memory and peak are assumed, if any."""
    gpus_per_host: int
    gemm_flops: Mapping[str, float]
    """What a large matrix product reaches, by precision."""
    memory_bytes_per_s: float
    links: Fabric
    network: Fabric
    flops_per_watt: float = 0.0
    """The bf16 rate / the power limit, or 0 if that rate already is what the device sustains."""
    measured: frozenset[str] = frozenset()
    """Which of the parameters `matmul`, `links` and `network` multiply a rate that was measured."""

    @property
    def gpu(self) -> Accelerator | None:
        """The accelerator, if the job really runs on it."""
        return self.accelerator if self.device == "cuda" else None

    @property
    def name(self) -> str:
        return self.gpu.name if self.gpu else self.device

    def linked_ranks(self, world_size: int) -> int:
        return linked_ranks(self.gpu, self.gpus_per_host, world_size)

    def placement(self, layout: Layout, group: Group) -> Placement:
        return Placement.of(layout.members(group, 0), self.linked_ranks(layout.ranks), layout.ranks)

    def message_s(self, layout: Layout, message: Message) -> tuple[float, float]:
        """Return the time that the links add to the network's, and the network's."""
        op, placement = message.op, self.placement(layout, message.group)
        fabric = self.network if placement.hosts > 1 else self.links
        if op == "reduce_scatter" and self.device != "cuda" and op not in fabric.by_op:
            op = "all_reduce"  # Gloo reduces the whole buffer, and keeps a part
        inside, outside = loads(self.gpu, self.gpus_per_host, placement, op, message.size_bytes)
        network_s = self.network.time_s(op, outside)
        return max(0.0, self.links.time_s(op, inside) - network_s), network_s


def linked_ranks(gpu: Accelerator | None, gpus_per_host: int, world_size: int) -> int:
    """The ranks that need no network to reach each other. A larger job takes a power of two of a rack."""
    if not (gpu and (rack := gpu.rack_gpus)):
        return gpus_per_host
    return rack if world_size <= rack else 1 << (rack.bit_length() - 1)


def loads(
    gpu: Accelerator | None, gpus_per_host: int, placement: Placement, op: Op, size_bytes: float
) -> tuple[Load, Load]:
    """The load on a GPU's links and on a host's adapters, also where links form a mesh or span a rack."""
    inside, outside = placement.loads(op, size_bytes)
    if gpu and op == "send_recv":  # a GPU sends through its own adapter, even while the others are idle
        outside = Load(placement.host_ranks * size_bytes, outside.steps)
    if gpu and gpu.mesh_peers:
        peers = 1 if op == "send_recv" else max(1, placement.on_host - 1)
        inside = Load(inside.size_bytes * max(1.0, gpu.mesh_peers / peers), inside.steps)
    return inside, Load(outside.size_bytes * gpus_per_host / placement.host_ranks, outside.steps)


def line_rate(device: Device, accelerator: Accelerator | None, gpus_per_host: int) -> float:
    """The bytes a second out of one host that are assumed: an adapter for each GPU, or else 10 Gb/s."""
    if device != "cuda" or accelerator is None:
        return _TCP_BYTES_PER_S
    usual = _PORT_BYTES_PER_S if accelerator.link_bytes_per_s else _PCIE_PORT_BYTES_PER_S
    return gpus_per_host * (accelerator.port_bytes_per_s or usual)


def from_catalogue(
    device: Device, accelerator: Accelerator | None, gpus_per_host: int, network_bytes_per_s: float
) -> Hardware:
    """`network_bytes_per_s` is the line rate of a host."""
    if device != "cuda" or accelerator is None:
        flops = dict.fromkeys(("fp32", "bf16", "fp16", "fp8"), _CORE_FLOPS)
        tcp = Fabric(Curve.of_rate(NETWORK_SHARE * network_bytes_per_s, _TCP_LATENCY_S), {})
        return Hardware(
            device, accelerator, gpus_per_host, flops, _CORE_BYTES_PER_S, Fabric(_LOOPBACK, {}), tcp
        )
    share, link = accelerator.gemm_share or GEMM_SHARE, accelerator.link_bytes_per_s
    memory = accelerator.memory_bytes_per_s or max(accelerator.flops.values(), default=0) / _FLOPS_PER_BYTE
    return Hardware(
        device,
        accelerator,
        gpus_per_host,
        {precision: share * peak for precision, peak in accelerator.flops.items()},
        _MEMORY_SHARE * memory,
        Fabric(Curve.of_rate(_LINK_SHARE * link if link else _PCIE_BYTES_PER_S, _LINK_LATENCY_S), {}),
        Fabric(Curve.of_rate(NETWORK_SHARE * network_bytes_per_s, _NETWORK_LATENCY_S), {}),
        share * accelerator.flops.get("bf16", 0) / (accelerator.watts or math.inf),
    )
