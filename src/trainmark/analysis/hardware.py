"""What a host knows about its GPUs and RDMA ports. A value that could not be read is None."""

from dataclasses import dataclass, field
from typing import Literal

from trainmark.core.result import Part

LINK_ERRORS = {
    "symbol_error": 16,
    "link_error_recovery": 8,
    "link_downed": 8,
    "port_rcv_errors": 16,
    "local_link_integrity_errors": 4,
    "excessive_buffer_overrun_errors": 4,
}
"""The counters of errors on a port's own link, with their widths in bits. Each stops at its maximum."""
PATH_ERRORS = {"port_rcv_remote_physical_errors": 16, "rx_icrc_encapsulated": 32}
"""The counters of damaged packets, which any link on their path may have damaged."""


@dataclass(frozen=True)
class Unread:
    """Something that could not be read."""

    area: Literal["gpu_library", "gpu", "kernel_log", "sysfs", "port", "serial"]
    what: str
    """A noun phrase, such as `the ECC counts`."""
    why: str
    """A clause that can follow `because`. It is worded alike on all hosts, so that they can be grouped."""
    part: str = ""
    """The name of the GPU or the port, if it is about one."""
    matters: bool = False
    """It should have been readable, and could hide a fault."""


@dataclass(frozen=True)
class PcieLink:
    width: int | None = None
    generation: int | None = None
    max_width: int | None = None
    """The most that the device allows, and its slot too where that is known. So is `max_generation`."""
    max_generation: int | None = None


@dataclass(frozen=True)
class Xid:
    """An error that NVIDIA's driver wrote to the kernel's log."""

    code: int
    pci_address: str
    """Without the function, such as `0000:9b:00`."""
    age_s: float


@dataclass(frozen=True)
class GpuState:
    name: str
    """Such as `gpu3`, by the index that the vendor's tool shows."""
    vendor: Literal["nvidia", "amd"] = "nvidia"
    model: str | None = None
    uuid: str | None = None
    torch_uuids: tuple[str, ...] = ()
    """The UUIDs that torch may give for it."""
    serial: str | None = None
    vbios: str | None = None
    pci_address: str | None = None
    is_lost: bool = False
    """It has fallen off the bus, or answers nothing until it is reset."""
    corrected_errors: int | None = None
    """This and the next two count ECC errors since the driver was loaded."""
    uncorrected_errors: int | None = None
    uncorrected_sram_errors: int | None = None
    exceeds_sram_threshold: bool | None = None
    repair_pending: bool | None = None
    """A bad row waits to be remapped, or a bad page to be retired."""
    repair_failed: bool | None = None
    pcie: PcieLink = PcieLink()
    pcie_replays: int | None = None
    active_links: int | None = None
    """Its NVLinks or XGMI links that are up."""


@dataclass(frozen=True)
class Port:
    """An RDMA port, with the facts of its adapter."""

    name: str
    """Such as `mlx5_0:1`."""
    state: str | None = None
    """Such as `ACTIVE`, `INIT` or `DOWN`."""
    physical_state: str | None = None
    bytes_per_s: float | None = None
    """The rate of a port that is up."""
    link_layer: str | None = None
    errors: dict[str, int] = field(default_factory=dict)
    """Those of `LINK_ERRORS` and `PATH_ERRORS` that could be read."""
    model: str | None = None
    board_id: str | None = None
    firmware: str | None = None
    guid: str | None = None
    pci_address: str | None = None
    pcie: PcieLink = PcieLink()
    is_virtual: bool = False
    """It is a virtual function of another adapter in the same reading."""

    @property
    def adapter(self) -> str:
        return self.name.rpartition(":")[0]

    @property
    def is_up(self) -> bool:
        return self.state == "ACTIVE"

    @property
    def is_down(self) -> bool:
        """A port whose state is unknown is neither up nor down."""
        return self.state is not None and not self.is_up


@dataclass(frozen=True)
class Hardware:
    """One reading of a host."""

    gpus: tuple[GpuState, ...] = ()
    ports: tuple[Port, ...] = ()
    serial: str | None = None
    drivers: dict[str, str] = field(default_factory=dict)
    xids: tuple[Xid, ...] | None = None
    """Those of the last two hours, or None if the kernel's log was not read."""
    unread: tuple[Unread, ...] = ()

    @property
    def lists_ports(self) -> bool:
        """Whether `ports` is complete, so that a port which is not in it does not exist."""
        return not any(each.area == "sysfs" for each in self.unread)

    def parts(self) -> list[Part]:
        gpus = [
            Part(
                kind="gpu",
                name=gpu.name,
                model=gpu.model,
                serial=gpu.serial,
                firmware=gpu.vbios,
                pci_address=gpu.pci_address,
                uuid=gpu.uuid,
            )
            for gpu in self.gpus
        ]
        adapters = {
            port.adapter: Part(
                kind="adapter",
                name=port.adapter,
                model=" ".join(filter(None, (port.model, port.board_id))) or None,
                serial=port.guid,
                firmware=port.firmware,
                pci_address=port.pci_address,
            )
            for port in self.ports
            if not port.is_virtual
        }
        return [*gpus, *adapters.values()]


@dataclass(frozen=True)
class GpuUnderLoad:
    name: str
    samples: int = 0
    """The number of times that its throttle reasons were read."""
    throttled_samples: int = 0
    reasons: tuple[str, ...] = ()
    """Why it was throttled, such as `hardware thermal slowdown`. The power cap does not count."""
    temperature_c: float | None = None
    """This and the next two are the highest that any sample showed."""
    pcie_width: int | None = None
    pcie_generation: int | None = None
    xids: tuple[int, ...] = ()


@dataclass(frozen=True)
class UnderLoad:
    """What a host's GPUs showed while they were under load."""

    gpus: tuple[GpuUnderLoad, ...] = ()
    unread: tuple[Unread, ...] = ()


def pcie_generation(transfers_per_s: float | None) -> int | None:
    generations = {2.5e9: 1, 5e9: 2, 8e9: 3, 16e9: 4, 32e9: 5, 64e9: 6, 128e9: 7}
    return generations.get(transfers_per_s or 0.0)
