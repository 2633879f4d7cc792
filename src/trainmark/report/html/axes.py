"""Where a value lies on an axis, and the round numbers that mark it."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from trainmark.core.units import FLOP_UNITS, RATE_UNITS, format_value

_MAX_NAMES = 16
_BINARY = [(1024.0**power, name) for power, name in enumerate(("B", "KiB", "MiB", "GiB", "TiB"))]
_SHORTENED = [(0.0, 1.0, ""), (1e4, 1e3, "k"), (1e6, 1e6, "M"), (1e9, 1e9, "G")]
"""Each entry gives the value from which an axis uses a multiple, that multiple, and its letter."""
_MULTIPLES = {
    "seconds": [(1e-6, "µs"), (1e-3, "ms"), (1.0, "s")],
    "bytes": _BINARY,
    "bytes/s": RATE_UNITS,
    "FLOP/s": FLOP_UNITS,
    "fraction": [(0.01, "%")],
}


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    logarithmic: bool = False
    upright: bool = False
    """The ticks' texts are turned, since they would not fit side by side on a phone."""

    def share(self, value: float) -> float:
        """Return a value's position: 0 at the low end, and 1 at the high end."""
        if self.logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def linear(values: Iterable[float], unit: str, title: str = "") -> Axis:
    """The axis always includes zero, so that a small difference looks small."""
    every = [0.0, *values]
    size, name = _multiple(max(map(abs, every)), unit)
    low, high = min(every) / size, max(every) / size
    step = _round_step((high - low or 1.0) / 5)
    first = math.floor(low / step + 1e-9)
    last = max(math.ceil(high / step - 1e-9), first + 1)
    _, factor, suffix = max(each for each in _SHORTENED if each[0] <= max(-first, last) * step)
    ticks = [
        (each * step * size, f"{each * step / factor:,.6g}{suffix if each else ''}")
        for each in range(first, last + 1)
    ]
    return Axis(f"{title} ({name})" if title and name else title or name, ticks[0][0], ticks[-1][0], ticks)


def logarithmic(values: Iterable[float], unit: str, title: str) -> Axis:
    """Make a logarithmic axis that is marked at the values themselves."""
    every = sorted(set(values))
    margin = max(every[-1] / every[0], 2) ** 0.04
    axis = Axis(f"{title}, logarithmic", every[0] / margin, every[-1] * margin, [], logarithmic=True)
    return _marked(axis, every, lambda each: format_value(each, unit) if unit else f"{each:,.10g}")


def marked_at(values: Sequence[float], title: str) -> Axis:
    """Make a linear axis from zero that is marked at these ascending values."""
    return _marked(Axis(title, 0, values[-1], []), values, "{:,.0f}".format)


def counting(first: int, last: int, title: str) -> Axis:
    """Each whole number has a slot of its own."""
    step = 2 ** max(0, math.ceil(math.log2((last - first + 1) / (8 if last < 100 else 4))))
    ticks = [(float(each), f"{each:,}") for each in range(first, last + 1, step)]
    return Axis(title, first - 0.5, last + 0.5, ticks)


def named(axis: Axis, names: Sequence[tuple[float, str]], keeping: int = 0) -> Axis:
    """Mark an axis with as many of these names as have room. The one at index `keeping` is among them."""
    step = math.ceil(len(names) / _MAX_NAMES)
    ticks = names[keeping % step :: step]
    gaps = [axis.share(b) - axis.share(a) for (a, _), (b, _) in itertools.pairwise(ticks)]
    return replace(axis, ticks=ticks, upright=min(gaps, default=1) < _room(text for _, text in ticks))


def _room(texts: Iterable[str]) -> float:
    """The share of an axis on a phone that the longest of these texts needs."""
    return max(map(len, texts)) / 38 + 0.03


def _marked(axis: Axis, values: Sequence[float], show: Callable[[float], str]) -> Axis:
    """Mark as many of the values as have room on a phone, starting from the largest."""
    room = _room(map(show, values))
    kept: list[float] = []
    for value in reversed(values):
        if not kept or axis.share(kept[-1]) - axis.share(value) >= room:
            kept.append(value)
    return Axis(axis.title, axis.low, axis.high, [(each, show(each)) for each in kept], axis.logarithmic)


def _multiple(value: float, unit: str) -> tuple[float, str]:
    choices = _MULTIPLES.get(unit, [(1.0, "" if unit == "count" else unit)])
    return max((each for each in choices if each[0] <= value), default=choices[0])


def _round_step(least: float) -> float:
    power: float = 10.0 ** math.floor(math.log10(least))
    return next(power * each for each in (1, 2, 2.5, 5, 10) if power * each >= least * (1 - 1e-9))
