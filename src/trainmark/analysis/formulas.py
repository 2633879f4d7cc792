"""The definitions of the training metrics. The benchmarks and `Trainer` both use them."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from trainmark.analysis.stats import Estimate, mean, paired_ratio, percentile


def slowest(by_rank: Sequence[Sequence[float]]) -> list[float]:
    """The slowest rank's time for each piece of work that the ranks began together."""
    return [max(times) for times in zip(*by_rank, strict=True)]


def job_step_times(by_rank: Sequence[Sequence[float]]) -> list[float]:
    """The time between the ends of two steps, on the rank that ends last.

    The maximum of the ranks' own times would count a late rank twice: in its step, and in its peers' next.
    """
    ends = slowest([list(itertools.accumulate(times)) for times in by_rank])
    return [end - start for start, end in itertools.pairwise([0.0, *ends])]


def throughput(samples_per_step: float, step_s: Estimate) -> Estimate:
    """Total samples over total time."""
    return Estimate(samples_per_step, 0.0).over(step_s)


def mfu(tokens_per_s: Estimate, token_flops: float, ranks: int, peak_flops: float) -> Estimate:
    """FLOPs for each token x tokens/s / (ranks x one accelerator's peak)."""
    return tokens_per_s.over(Estimate(ranks * peak_flops / token_flops, 0.0))


def slow_ranks(solo_s: Sequence[Sequence[float]], least: float = 0.05) -> dict[int, float]:
    """The ranks that are slower alone than their peers, and the fraction by which their step is longer.

    A rank is slow if its median is at least `least` above the typical rank's, and nine tenths of its steps
    are longer than three quarters of its peers'.
    """
    medians = [statistics.median(times) for times in solo_s]
    typical = statistics.median_low(medians)
    suspects = {rank for rank, median in enumerate(medians) if median >= typical * (1 + least)}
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


def solo_throughput(samples: Sequence[float], solo_s: Sequence[Sequence[float]]) -> Estimate:
    """throughput(B): the median of the ranks' rates when each trains alone on its `samples` in a step.

    Of two in the middle it takes the faster, or one slow rank of two would lower the baseline. The
    copies of a baseline that has several ranks take the place of single ranks.
    """
    rates = [(count / statistics.fmean(times), count) for count, times in zip(samples, solo_s, strict=True)]
    rate, count = sorted(rates)[len(rates) // 2]
    return throughput(count, Estimate(count / rate, mean(healthy_steps(solo_s)).margin))


def scaling_efficiency(together: Estimate, baseline: Estimate, copies: float) -> Estimate:
    """throughput(N) / (N / B x throughput(B)). The baseline has B ranks, so N ranks make N / B `copies`."""
    return together.over(baseline).over(Estimate(copies, 0.0))


@dataclass(frozen=True)
class PairedSteps:
    """The times of steps that were taken in pairs: one with communication, and one without."""

    synchronised_s: list[float] = field(default_factory=list)
    """The forward and backward passes."""
    local_s: list[float] = field(default_factory=list)
    """The same passes with no collective. It is empty if only synchronised steps were timed."""
    update_s: list[float] = field(default_factory=list)

    @classmethod
    def of_job(cls, by_rank: Sequence["PairedSteps"]) -> "PairedSteps":
        """Take the slowest rank's time for each part of each step."""
        return cls(
            slowest([each.synchronised_s for each in by_rank]),
            slowest([each.local_s for each in by_rank]),
            slowest([each.update_s for each in by_rank]),
        )

    @property
    def step_s(self) -> list[float]:
        return [passes + update for passes, update in zip(self.synchronised_s, self.update_s, strict=True)]

    @property
    def exposed_s(self) -> list[float]:
        return [shared - alone for shared, alone in zip(self.synchronised_s, self.local_s, strict=True)]


def communication_overhead(exposed_s: Sequence[float], step_s: Sequence[float]) -> Estimate:
    """sum(exposed communication) / sum(synchronised step, with its update)."""
    return paired_ratio(exposed_s, step_s)


def imbalance(peaks: Sequence[float]) -> float:
    """(max - min) / max, where the divisor is at least 16 MiB.

    The peaks of equal ranks differ by a few hundred KiB, which would be a tenth of a tiny model's peak.
    """
    return (max(peaks) - min(peaks)) / max(*peaks, 16 * 2**20)
