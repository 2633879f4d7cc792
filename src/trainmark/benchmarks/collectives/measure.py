"""The time and the bandwidth of each collective, over a sweep of sizes and data types."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.collectives.exchanges import exchange
from trainmark.benchmarks.collectives.metrics import figures, fit
from trainmark.cluster.worker.rank import Rank
from trainmark.core.result import Check, Labels, Metric
from trainmark.core.settings import Settings
from trainmark.core.units import format_bytes, name_ranks, plural

_SECONDS_FOR_A_SIZE = 1.0
_MIN_CALLS = 5


def time_sizes(
    rank: Rank, operation: str, datatype: str, sizes: Sequence[int], settings: Settings
) -> list[tuple[list[float], int]]:
    """For each size, the time of each call and the count of wrong values."""
    found = []
    for done, size_bytes in enumerate(sizes):
        rank.progress(f"timing {operation} of {format_bytes(size_bytes)}", done / len(sizes))
        each = exchange(operation, size_bytes, datatype, rank.device)
        wrong = each.count_wrong()
        slowest_s = torch.tensor(min(rank.time(each.call, repeat=max(1, settings.warmup))))
        dist.all_reduce(slowest_s, dist.ReduceOp.MAX)
        calls = min(settings.steps, max(_MIN_CALLS, int(_SECONDS_FOR_A_SIZE / float(slowest_s))))
        rank.barrier()
        times_s = rank.time(each.call, repeat=calls)
        found.append((times_s, wrong + each.count_wrong()))
        del each  # before the next size's buffers are made
    return found


def run(context: Context) -> Iterator[Observation]:
    settings = context.settings
    faults: list[str] = []
    for ranks in (size for size in settings.ranks if size > 1):
        for operation, datatype in settings.collectives:
            if sizes := settings.message_sizes(operation, ranks, datatype):
                by_rank = context.run(time_sizes, operation, datatype, sizes, settings, ranks=ranks)
                yield from _of_sweep(
                    sizes, by_rank, {"op": operation, "ranks": ranks, "dtype": datatype}, faults
                )
            else:
                context.warn(f"No size is large enough for {operation} on {plural(ranks, 'rank')}.")
    yield _verdict(faults)


def _of_sweep(
    sizes: Sequence[int], by_rank: Sequence[list[tuple[list[float], int]]], labels: Labels, faults: list[str]
) -> Iterator[Observation]:
    medians_s = {}
    for size_bytes, answers in zip(sizes, zip(*by_rank, strict=True), strict=True):
        sized, wrong = labels | {"size_bytes": size_bytes}, [count for _, count in answers]
        for observation in figures([times_s for times_s, _ in answers], sized):
            if isinstance(observation, Metric) and observation.stats:
                medians_s[size_bytes] = observation.stats.median
            yield observation
        if size_bytes:
            yield Metric(name="wrong_values", unit="count", labels=sized, value=sum(wrong))
        if culprits := [index for index, count in enumerate(wrong) if count]:
            faults.append(
                f"{labels['op']} of {format_bytes(size_bytes)} on {name_ranks(culprits)} of {len(wrong)}"
            )
    if fitted := fit(medians_s):
        yield Metric(name="fitted_latency", unit="seconds", labels=labels, value=fitted[0])
        yield Metric(name="fitted_bandwidth", unit="bytes/s", labels=labels, value=fitted[1])


def _verdict(faults: Sequence[str]) -> Check:
    if not faults:
        return Check(name="collectives_correct", verdict="pass")
    return Check(
        name="collectives_correct",
        verdict="fail",
        reason=f"wrong values at {plural(len(faults), 'size')}, first in {faults[0]}",
        cause="The data was changed on its way, or in a device's memory.",
        advice="Do not train here; test the memory and the links of the ranks that are named.",
    )
