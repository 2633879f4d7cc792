"""The catalogue of accelerators, with their peaks and the floors that healthy hardware reaches."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from trainmark.core import keys
from trainmark.core.errors import UsageError, nearest
from trainmark.core.fields import BandwidthFloor, Bytes, Count, FlopFloor, Fraction, Many, Maybe, Section
from trainmark.core.units import parse_number
from trainmark.core.yamlfile import Tree, read_own_yaml, read_yaml

_BUILT_IN = Path(__file__).parents[1] / "presets" / "accelerators.yaml"
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]*")
_SHARE_OF_PEAK = 0.35
_EXAMPLE = "my-gpu: {memory: 48GiB, tflops: {bf16: 362}}"
FLOORS_OF_PORTS = ("bus_bandwidth", "link_bandwidth")
"""The floors that hold only for adapters of the entry's `port_rate`."""


@dataclass(frozen=True)
class Floor:
    """The least that healthy hardware gives, in FLOP/s or bytes a second."""

    value: float
    source: str
    """Where the value comes from, as a phrase that is fit to print."""


@dataclass(frozen=True)
class Accelerator:
    name: str
    memory_bytes: int
    flops: dict[str, float]
    """The dense peak in FLOP/s, by precision. A precision whose peak is not known is left out."""
    memory_bytes_per_s: int | None = None
    link_bytes_per_s: int | None = None
    watts: int | None = None
    devices: tuple[str, ...] = ()
    """The names by which CUDA or ROCm reports it."""
    floors: dict[str, Floor] = field(default_factory=dict)
    """The keys are the fields of `_Floors`. A floor that is not known is left out."""
    port_bytes_per_s: float | None = None
    """The line rate of the adapters that the floors `bus_bandwidth` and `link_bandwidth` assume."""
    gemm_share: float | None = None
    """The share of the bf16 peak that its best matrix product is known to reach."""
    rack_gpus: int | None = None
    """The GPUs that its links join, if they reach beyond a host."""
    mesh_peers: int | None = None
    """The GPUs among which its links are divided, if no switch joins them."""

    def floor(self, name: str) -> Floor | None:
        """Where no healthy figure is known, a share of the peak that every known one exceeds stands in."""
        peak = {"gemm": self.flops.get("bf16"), "memory_bandwidth": self.memory_bytes_per_s}.get(name)
        if name in self.floors or not peak:
            return self.floors.get(name)
        return Floor(
            _SHARE_OF_PEAK * peak, f"{_SHARE_OF_PEAK:.0%} of the peak, since no healthy figure is known"
        )

    def is_called(self, device: str) -> bool:
        """Only a whole name counts, since an H200 NVL or a MIG slice has other peaks than its namesake."""
        return device.lower().split() in (each.lower().split() for each in self.devices)


def _needs_unit(value: object) -> object:
    if isinstance(value, str) and value.strip()[-1:].isdigit():
        raise ValueError("needs a unit, as in 80GiB or 3.35TB")
    return value.strip().removesuffix("/s") if isinstance(value, str) else value


def _not_bits(value: object) -> object:
    """Units ignore case, and a link is often quoted in bits, which would be read as eight times too fast."""
    if re.search(r"[KMGT]i?b(/s)?$|(?i:bps|bits?(/s)?)$", str(value).strip()):
        raise ValueError("must be in bytes a second, so 400 Gb/s is 50GB")
    return value


_Rate = Maybe[BandwidthFloor]
_Size = Annotated[Bytes, Field(ge=1), BeforeValidator(_needs_unit)]
_Bandwidth = Maybe[Annotated[_Size, BeforeValidator(_not_bits)]]
_Tflops = Maybe[Annotated[float, Field(gt=0, le=1e6), BeforeValidator(parse_number)]]


class _Peaks(Section):
    fp32: _Tflops = None
    bf16: _Tflops = None
    fp16: _Tflops = None
    fp8: _Tflops = None


class _ComputeFloor(Section):
    value: Maybe[FlopFloor] = None
    source: str = ""


class _BandwidthFloor(Section):
    value: _Rate = None
    source: str = ""


class _Floors(Section):
    gemm: _ComputeFloor = Field(default_factory=_ComputeFloor)
    """A bf16 matrix product on one GPU"""
    memory_bandwidth: _BandwidthFloor = Field(default_factory=_BandwidthFloor)
    """A copy within one GPU's memory, counting the bytes read and the bytes written"""
    host_to_device: _BandwidthFloor = Field(default_factory=_BandwidthFloor)
    """A copy between the host and one GPU, in either direction"""
    host_bus_bandwidth: _BandwidthFloor = Field(default_factory=_BandwidthFloor)
    """An all-reduce on the 8 GPUs of one host"""
    bus_bandwidth: _BandwidthFloor = Field(default_factory=_BandwidthFloor)
    """An all-reduce across hosts that have one port of `port_rate` for each GPU"""
    link_bandwidth: _BandwidthFloor = Field(default_factory=_BandwidthFloor)
    """One adapter of `port_rate`"""


class _Entry(Section):
    devices: Many[str] = ()
    tflops: _Peaks = Field(default_factory=_Peaks)
    memory: _Size
    memory_bandwidth: _Bandwidth = None
    link_bandwidth: _Bandwidth = None
    watts: Maybe[Count] = None
    port_rate: _Rate = None
    gemm_share: Maybe[Fraction] = None
    rack_gpus: Maybe[Count] = None
    mesh_peers: Maybe[Count] = None
    floors: _Floors = Field(default_factory=_Floors)


def catalogue(file: str | None = None) -> dict[str, Accelerator]:
    """The built-in accelerators, and then the user's, whose figures replace only those that they name."""
    entries = _entries(read_own_yaml(_BUILT_IN))
    tree = read_yaml(Path(file)) if file else {}
    try:
        for name, figures in _entries(tree).items():
            entries[name] = _overlay(name, entries.pop(name, {}), figures, Path(file or "").name)
        return {name: _accelerator(name, figures) for name, figures in entries.items()}
    except UsageError as error:
        raise UsageError(f"catalogue={file}: {error}") from None


def named(known: Mapping[str, Accelerator], name: str) -> Accelerator:
    if name in known:
        return known[name]
    longer = (each for each in known if each.startswith(name))
    found = of_device(known, name)
    guess = found.name if found else next(longer, None) or nearest(name, known)
    hint = f"did you mean {guess}? It" if guess else "it"
    raise UsageError(
        f"accelerator={name} is not in the catalogue; {hint} has {', '.join(known)}, and catalogue=FILE adds "
        "others"
    )


def of_device(known: Mapping[str, Accelerator], device: str) -> Accelerator | None:
    """The entry for the GPU that CUDA or ROCm calls `device`. The user's entries go first."""
    return next((each for each in reversed(list(known.values())) if each.is_called(device)), None)


def _entries(tree: Tree) -> dict[str, dict[str, object]]:
    if not isinstance(tree, dict):
        raise UsageError(f"it must hold accelerators by their names, as in '{_EXAMPLE}'")
    entries: dict[str, dict[str, object]] = {}
    for typed, figures in tree.items():
        if not _NAME.fullmatch(name := typed.strip().lower()):
            raise UsageError(f"the name {typed!r} may hold only letters, digits, '.', '_' and '-'")
        if name in entries:
            raise UsageError(f"it has {name} twice; keep one")
        if not isinstance(figures, dict):
            raise UsageError(f"{name} must hold an accelerator's figures, as in '{_EXAMPLE}'")
        entries[name] = keys.flatten(figures, f"{name}.")
    return entries


def _overlay(name: str, built_in: dict[str, object], own: dict[str, object], file: str) -> dict[str, object]:
    """Lay a user's figures over the built-in's. A user's floor never keeps the built-in's source."""
    own = dict(own)
    for floor in _Floors.model_fields:
        key = f"{name}.floors.{floor}"
        if key in own:
            own[f"{key}.value"] = own.pop(key)
        if f"{key}.value" in own:
            own[f"{key}.source"] = own.get(f"{key}.source") or file
        elif f"{key}.source" in own:
            raise UsageError(f"{key} has a source but no value")
    merged = built_in | own
    if (
        built_in
        and _accelerator(name, merged).port_bytes_per_s != _accelerator(name, built_in).port_bytes_per_s
    ):
        for_other_ports = tuple(f"{name}.floors.{floor}." for floor in FLOORS_OF_PORTS)
        return {key: value for key, value in built_in.items() if not key.startswith(for_other_ports)} | own
    return merged


def _accelerator(name: str, figures: Mapping[str, object]) -> Accelerator:
    known = [key for key, _ in keys.fields(_Entry, f"{name}.")]
    if unknown := [key for key in figures if key not in known]:
        listed = ", ".join(
            key.removesuffix(".value") for key, _ in keys.fields(_Entry) if not key.endswith(".source")
        )
        raise UsageError(f"unknown key {unknown[0]}; an accelerator has {listed}")
    entry = keys.build(_Entry, figures, f"{name}.")
    flops = {precision: tflops * 1e12 for precision, tflops in entry.tflops if tflops}
    return Accelerator(
        name,
        entry.memory,
        flops,
        entry.memory_bandwidth,
        entry.link_bandwidth,
        entry.watts,
        entry.devices,
        floors={key: Floor(floor.value, floor.source) for key, floor in entry.floors if floor.value},
        port_bytes_per_s=entry.port_rate,
        gemm_share=entry.gemm_share,
        rack_gpus=entry.rack_gpus,
        mesh_peers=entry.mesh_peers,
    )
