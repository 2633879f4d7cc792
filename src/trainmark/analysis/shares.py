"""How a global batch is shared among ranks."""

import itertools
import math
import statistics
from collections.abc import Sequence

# Batch norm cannot train on one sample.
_MIN_SHARE = 2


def split(total: int, weights: Sequence[float]) -> list[int]:
    """Split `total` into whole shares in proportion to `weights`.

    Every share is at least two, or at least one if the total is too small for that.
    """
    least = min(_MIN_SHARE, total // len(weights))
    whole = math.fsum(weights)
    ideal = [total * weight / whole for weight in weights]
    sizes = [max(least, math.floor(each)) for each in ideal]
    ranks = range(len(sizes))
    for rank in sorted(ranks, key=lambda rank: sizes[rank] - ideal[rank])[: max(0, total - sum(sizes))]:
        sizes[rank] += 1
    for _ in range(sum(sizes) - total):
        sizes[max((r for r in ranks if sizes[r] > least), key=lambda r: sizes[r] - ideal[r])] -= 1
    return sizes


def spans(sizes: Sequence[int]) -> list[slice]:
    """The slice of the global batch that each share covers."""
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def speed_gain(sizes: Sequence[float], rates: Sequence[float]) -> float:
    """By what fraction throughput would rise if the shares followed the ranks' `rates`."""
    slowest_s = max(size / rate for size, rate in zip(sizes, rates, strict=True))
    return slowest_s * sum(rates) / sum(sizes) - 1


def sample_bytes(sizes: Sequence[int], peaks: Sequence[float], halved_peaks: Sequence[float]) -> float:
    """Estimate the memory of one sample from each rank's peaks with its whole share and with half of it."""
    slopes = [
        (peak - halved) / (size // 2)
        for size, peak, halved in zip(sizes, peaks, halved_peaks, strict=True)
        if size > 1
    ]
    return statistics.median(slopes) if slopes else 0.0


def level_memory(sizes: Sequence[int], peaks: Sequence[float], bytes_each: float) -> list[int]:
    """Share the same total so as to minimize the highest peak, if a sample takes `bytes_each`."""
    total = sum(sizes)
    fixed = [peak / bytes_each - size for size, peak in zip(sizes, peaks, strict=True)]
    # This is water-filling: a rank whose fixed memory is above the common level gets no weight.
    level = min((total + held) / wet for wet, held in enumerate(itertools.accumulate(sorted(fixed)), start=1))
    return split(total, [max(0.0, level - each) for each in fixed])
