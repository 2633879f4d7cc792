"""The model's parameters, and what is believed of them before any step of a cluster has been measured."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from trainmark.core.jobs import Device

T = TypeVar("T")
Array = NDArray[np.float64]


class Parameters(NamedTuple, Generic[T]):
    """A factor multiplies a time at the hardware's nominal rate, so a larger one is slower."""

    matmul: T
    """The factor of all matrix products."""
    joules_per_flop: T
    """The energy that decides how far the power limit slows them."""
    fp8: T
    """The further factor of those in fp8."""
    last_wave: T
    """The share of a wave of tiles that is idle at the end of a product."""
    unaligned: T
    """How much longer a product takes if a side is no multiple of 8."""
    operands: T
    """The share of a product's memory traffic that it waits for."""
    flash: T
    """The further factor of flash attention."""
    elementwise: T
    """The factor of norms, activation functions and sums, against one fused kernel for each."""
    loss: T
    """The factor of the loss, likewise."""
    compiled: T
    """The share of the elementwise time that is left after compiling."""
    selective: T
    """The share of a layer's forward products that selective recomputation repeats under flash attention."""
    launch_s: T
    """The host's time to launch a kernel."""
    collective_launches: T
    """The host's time to launch a collective, in launches of a kernel."""
    step_overhead_s: T
    """What each step costs beside its passes and its update, such as logging."""
    links: T
    """The factor of messages inside a host."""
    network: T
    """The factor of messages between hosts."""
    peer_s: T
    """What each further rank adds to a data-parallel message between hosts, as a network scales badly."""
    tp_exposed: T
    cp_exposed: T
    ep_exposed: T
    pp_exposed: T
    """The factors of each axis's waits. Overlap lowers them, and late peers raise them."""
    dp_exposed: T
    """The share of the data-parallel messages that is exposed although compute could hide it."""
    imbalance: T
    """How far a pipeline is from its best split (0) towards one that ignores the head's work (1)."""
    jitter: T
    """The share of a step that is lost to the slowest rank, for each doubling beyond 8 ranks."""


_SHARES = ("last_wave", "operands", "compiled", "selective", "dp_exposed", "imbalance")
_IS_SHARE = np.isin(Parameters._fields, _SHARES)


def to_scale(values: Parameters[float]) -> Array:
    """The scale on which parameters are fitted: the logarithm, and for a share that of its odds."""
    plain = np.array(values)
    point: Array = np.log(plain / np.where(_IS_SHARE, 1 - plain, 1.0))
    return point


def from_scale(points: Array) -> Array:
    odds = np.exp(np.clip(points, -60, 15))
    return odds / np.where(_IS_SHARE, 1 + odds, 1.0)


Table = Parameters[tuple[float, float]]
"""Each parameter's value, and its spread between clusters and frameworks on the scale of `to_scale`."""

# benchmarks/plan/fit.py fits these values to published runs, and prints this table. It keeps the spreads.
ON_GPUS: Table = Parameters(
    matmul=(0.923, 0.08),
    joules_per_flop=(9.48e-13, 0.15),
    fp8=(0.989, 0.15),
    last_wave=(0.34, 0.7),
    unaligned=(0.375, 1),
    operands=(0.303, 0.7),
    flash=(1.42, 0.33),
    elementwise=(1.36, 0.45),
    loss=(3.79, 0.45),
    compiled=(0.56, 0.7),
    selective=(0.357, 1.2),
    launch_s=(4.98e-05, 0.35),
    collective_launches=(2.36, 0.6),
    step_overhead_s=(0.0103, 0.8),
    links=(0.961, 0.2),
    network=(0.845, 0.6),
    peer_s=(1.01e-06, 1.5),
    tp_exposed=(0.914, 0.5),
    cp_exposed=(0.519, 0.7),
    ep_exposed=(1.67, 0.5),
    pp_exposed=(0.762, 0.8),
    dp_exposed=(0.586, 1.5),
    imbalance=(0.619, 2),
    jitter=(0.00553, 0.8),
)
# Only trainmark's own engine runs without GPUs. How it overlaps and splits is known, so nothing is fitted.
_EMULATED: Table = ON_GPUS._replace(
    matmul=(1.0, 0.01),
    launch_s=(1e-6, 0.5),
    step_overhead_s=(2e-3, 1.0),
    links=(1.0, 0.8),
    network=(1.0, 1.0),
    tp_exposed=(1.0, 0.04),
    cp_exposed=(1.0, 0.04),
    ep_exposed=(1.0, 0.04),
    pp_exposed=(1.0, 0.1),
    dp_exposed=(0.02, 1.0),
    imbalance=(0.999, 0.1),
    jitter=(1e-3, 1.0),
)
_ON_CPUS: Table = _EMULATED._replace(
    matmul=(1.0, 1.0),
    last_wave=(1e-4, 0.1),
    unaligned=(1e-3, 0.1),
    elementwise=(2.0, 1.0),
    loss=(2.0, 1.0),
    selective=(0.05, 1.0),
    launch_s=(50e-6, 1.0),
)


@dataclass(frozen=True)
class Prior:
    """Independent normal distributions of the parameters, on the scale of `to_scale`."""

    mean: Array
    spread: Array

    @classmethod
    def of(cls, table: Table) -> Self:
        values, spreads = zip(*table, strict=True)
        return cls(to_scale(Parameters(*values)), np.array(spreads))


@dataclass(frozen=True)
class Priors:
    assumed: Prior
    measured: Prior
    """It holds for the parameters whose hardware rate a benchmark has measured."""

    @classmethod
    def on(cls, device: Device) -> Self:
        table = {"cuda": ON_GPUS, "emulated": _EMULATED, "cpu": _ON_CPUS}[device]
        changes: Mapping[str, tuple[float, float]] = {"links": (1.0, 0.3), "network": (1.0, 0.05)}
        if device == "cuda":  # a measured product has already paid for its last wave and its operands
            changes = {
                "matmul": (0.95, 0.05),
                "links": (table.links[0], 0.1),
                "network": (table.network[0], 0.2),
            }
        elif device == "cpu":
            changes = {**changes, "matmul": (1.0, 0.5)}
        return cls(Prior.of(table), Prior.of(table._replace(**changes)))
