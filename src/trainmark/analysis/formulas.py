"""The definitions of the figures: from the ranks' raw samples to estimates."""

import itertools
import statistics
from collections.abc import Sequence

from trainmark.analysis.stats import Estimate, mean, percentile

_SLOW_BY_AT_LEAST = 0.05


def slowest(by_rank: Sequence[Sequence[float]]) -> list[float]:
    """For pieces of work that the ranks each began together, the slowest rank's time."""
    return [max(times) for times in zip(*by_rank, strict=True)]


def job_step_times(by_rank: Sequence[Sequence[float]]) -> list[float]:
    """For steps that follow one another, the time from the last rank's ending one to its ending the next.

    The longest of the ranks' own times would count a late rank twice: in its step, and in its peers' next.
    """
    ends = slowest([list(itertools.accumulate(times)) for times in by_rank])
    return [end - start for start, end in itertools.pairwise([0.0, *ends])]


def throughput(samples_per_step: int, step_s: Estimate) -> Estimate:
    """Total samples over total time."""
    return Estimate(samples_per_step, 0.0).over(step_s)


def slow_ranks(solo_s: Sequence[Sequence[float]]) -> dict[int, float]:
    """The ranks that are slower alone than their peers, and the fraction by which their step is longer.

    A rank is slow if its median is at least 5% above the typical rank's, and nine tenths of its steps
    are longer than three quarters of its peers'.
    """
    medians = [statistics.median(times) for times in solo_s]
    typical = statistics.median_low(medians)
    suspects = {rank for rank, median in enumerate(medians) if median >= typical * (1 + _SLOW_BY_AT_LEAST)}
    usual = percentile(
        [time for rank, times in enumerate(solo_s) if rank not in suspects for time in times], 0.75
    )
    return {
        rank: medians[rank] / typical - 1
        for rank in sorted(suspects)
        if percentile(solo_s[rank], 0.1) > usual
    }


def healthy_steps(solo_s: Sequence[Sequence[float]]) -> list[float]:
    """The solo steps of the ranks that are not slow."""
    slow = slow_ranks(solo_s)
    return [time for rank, times in enumerate(solo_s) if rank not in slow for time in times]


def baseline_step(solo_s: Sequence[Sequence[float]]) -> Estimate:
    """The step of the rank with the median solo rate.

    Of two in the middle it takes the faster, or one slow rank of two would lower the baseline.
    """
    typical = statistics.median_low(statistics.fmean(times) for times in solo_s)
    return Estimate(typical, mean(healthy_steps(solo_s)).margin)


def scaling_efficiency(together: Estimate, alone: Estimate, ranks: int) -> Estimate:
    """throughput(N) / (N x throughput(1))."""
    return together.over(alone).over(Estimate(ranks, 0.0))


def imbalance(peaks: Sequence[float]) -> float:
    """(max - min) / max."""
    return (max(peaks) - min(peaks)) / max(peaks) if max(peaks) > 0 else 0.0


def drift(step_s: Sequence[float]) -> Estimate | None:
    """Throughput in the last third of the steps over that in the first third, less one."""
    if not (third := len(step_s) // 3):
        return None
    ratio = mean(step_s[:third]).over(mean(step_s[-third:]))
    return Estimate(ratio.value - 1, ratio.margin)
