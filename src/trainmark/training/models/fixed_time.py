"""A model whose compute takes a set time, and whose gradients are real tensors of given shapes.

Each parameter is one stage of a chain, and takes a share of the time in proportion to its size: a third
going forward, two thirds going back. Gradients so appear one by one during the backward pass, and DDP
and FSDP overlap their messages with it as they would with any model.
"""

import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from trainmark.training.devices import synchronize
from trainmark.training.models.spec import Weight


class Pace(Protocol):
    def begin(self) -> None:
        """Compute begins now, whatever held it up."""

    def spend(self, seconds: float) -> None: ...


class Sleep:
    """Sleeps to deadlines, so that late wake-ups do not add up."""

    def __init__(self) -> None:
        self._deadline = 0.0

    def begin(self) -> None:
        self._deadline = time.perf_counter()

    def spend(self, seconds: float) -> None:
        self._deadline += seconds
        if (left := self._deadline - time.perf_counter()) > 0:
            time.sleep(left)


class GemmLoad:
    """Does a fixed number of matrix products for each second, so a slower device takes longer."""

    def __init__(self, device: torch.device, products_per_s: float) -> None:
        # Each takes some tenths of a millisecond: long beside its launch, short beside a step.
        side = 2048 if device.type == "cuda" else 192
        self._factor = torch.randn(side, side, device=device)
        self._product = torch.empty_like(self._factor)
        self._products_per_s = products_per_s
        self._owed = 0.0

    def begin(self) -> None:
        pass

    def spend(self, seconds: float) -> None:
        self._owed += seconds * self._products_per_s
        while self._owed >= 1:
            torch.mm(self._factor, self._factor, out=self._product)
            self._owed -= 1


def calibrate(device: torch.device) -> float:
    """Matrix products per second: the median of some bursts, after one that warms the device up."""
    burst, products = GemmLoad(device, 1.0), 100
    burst_s = []
    for _ in range(12):
        start = time.perf_counter()
        burst.spend(products)
        synchronize(device)
        burst_s.append(time.perf_counter() - start)
    return products / statistics.median(burst_s[1:])


class _PerSample:
    """A pace whose times are those of one sample."""

    def __init__(self, pace: Pace) -> None:
        self.samples = 1
        self._pace = pace

    def begin(self) -> None:
        self._pace.begin()

    def spend(self, seconds: float) -> None:
        self._pace.spend(seconds * self.samples)


@dataclass(frozen=True)
class _Slot:
    pace: Pace
    seconds: float
    begins_forward: bool
    begins_backward: bool


class _Stage(torch.autograd.Function):
    """Passes its input on, with the gradient of input + |weight|^2 / 2."""

    @staticmethod
    def forward(ctx: Any, state: torch.Tensor, weight: torch.Tensor, slot: _Slot) -> torch.Tensor:
        if slot.begins_forward:
            slot.pace.begin()
        ctx.save_for_backward(weight)
        ctx.slot = slot
        state = state.clone()
        slot.pace.spend(slot.seconds / 3)
        return state

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        slot: _Slot = ctx.slot
        if slot.begins_backward:
            slot.pace.begin()
        gradient = ctx.saved_tensors[0] * upstream[0]
        slot.pace.spend(slot.seconds * 2 / 3)
        return upstream[0], gradient, None


class FixedTimeLayer(nn.Module):
    def __init__(self, weights: Sequence[Weight], slots: Sequence[_Slot]) -> None:
        super().__init__()
        self.is_unit = weights[0].unit is not None
        self.weights = nn.ParameterList(
            nn.Parameter(torch.rand(weight.shape).to(weight.dtype), weight.trained) for weight in weights
        )
        self._slots = slots

    def forward(self, state: torch.Tensor) -> torch.Tensor:
        trained = [weight for weight in self.weights if weight.requires_grad]
        for weight, slot in zip(trained, self._slots, strict=True):
            state = _Stage.apply(state, weight, slot)  # type: ignore[no-untyped-call]
        return state


class FixedTimeModel(nn.Module):
    """With `gathers`, a layer's time begins only when its weights have arrived, so a wait for them shows."""

    def __init__(self, weights: Sequence[Weight], pace: Pace, sample_s: float, *, gathers: bool) -> None:
        super().__init__()
        numels = [weight.numel for weight in weights if weight.trained]
        self._pace = pace = _PerSample(pace)
        seconds_each = sample_s / sum(numels)
        layers, begin = [], 0
        for _, run in itertools.groupby(weights, key=lambda weight: weight.unit):
            members = list(run)
            end = begin + sum(weight.trained for weight in members)
            first, last = (begin, end - 1) if gathers else (0, len(numels) - 1)
            slots = [_Slot(pace, numels[i] * seconds_each, i == first, i == last) for i in range(begin, end)]
            layers.append(FixedTimeLayer(members, slots))
            begin = end
        self.units: list[nn.Module] = [layer for layer in layers if layer.is_unit]
        self.layers = nn.Sequential(*layers)

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        """A sample is one number, which its loss is in proportion to."""
        self._pace.samples, scale = len(samples), samples.mean()
        return torch.mul(self.layers(torch.ones_like(scale)), scale)
