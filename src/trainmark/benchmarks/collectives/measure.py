"""Timing each collective at each message size, and checking its values."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.collectives import metrics
from trainmark.benchmarks.collectives.exchanges import exchange
from trainmark.benchmarks.collectives.settings import Options
from trainmark.benchmarks.common.model_probe import shortfalls
from trainmark.cluster.worker.rank import Rank
from trainmark.core.errors import UsageError
from trainmark.core.result import Check, Labels, Metric
from trainmark.core.settings import Settings
from trainmark.core.units import format_bytes, name_ranks, plural

_SECONDS_FOR_A_SIZE = 1.0
_MIN_CALLS = 5


def time_sizes(
    rank: Rank, operation: str, datatype: str, sizes: Sequence[int], settings: Settings
) -> list[tuple[list[float], int]]:
    """Return the time of each call and the number of wrong values, for each size."""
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


def prepare(context: Context) -> None:
    """Refuse messages that are too small to be shared among the ranks, or too large for their memory."""
    settings, options, ranks = context.settings, context.options, context.settings.ranks[-1]
    if options.size_step and "size_factor" in context.plan.given:
        context.warn("size_factor has no effect: size_step replaces it.")
    if not _all_sizes(options, min(size for size in settings.ranks if size > 1)):
        raise UsageError(f"max_size={options.max_size} is too small for these collectives; raise it")
    largest = max(_all_sizes(options, ranks), default=0)
    # A rank holds what it sends and what it receives, and the backend may copy one of them.
    for needed_bytes, spare_bytes in shortfalls(settings, context.probe().free_memory, ranks, 3 * largest):
        raise UsageError(
            f"messages of {format_bytes(largest)} on {plural(ranks, 'rank')} need "
            f"{format_bytes(needed_bytes)}, but {format_bytes(spare_bytes)} is available on the "
            f"{'GPU' if settings.device == 'cuda' else 'host'}; lower max_size"
        )


def _all_sizes(options: Options, ranks: int) -> list[int]:
    return [size for op, datatype in options.sweeps for size in options.message_sizes(op, ranks, datatype)]


def run(context: Context) -> Iterator[Observation]:
    settings, options = context.settings, context.options
    faults: list[str] = []
    for ranks in (size for size in settings.ranks if size > 1):
        for operation, datatype in options.sweeps:
            if sizes := options.message_sizes(operation, ranks, datatype):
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
        for observation in metrics.of_calls([times_s for times_s, _ in answers], sized):
            if isinstance(observation, Metric) and observation.stats:
                medians_s[size_bytes] = observation.stats.median
            yield observation
        if size_bytes:
            yield metrics.WRONG_VALUES.metric(sum(wrong), sized)
        if culprits := [index for index, count in enumerate(wrong) if count]:
            faults.append(
                f"{labels['op']} of {format_bytes(size_bytes)} on {name_ranks(culprits)} of {len(wrong)}"
            )
    if fitted := metrics.fit(medians_s):
        yield metrics.FITTED_LATENCY.metric(fitted[0], labels)
        yield metrics.FITTED_BANDWIDTH.metric(fitted[1], labels)


def _verdict(faults: Sequence[str]) -> Check:
    if not faults:
        return Check(name=metrics.CORRECT.name, verdict="pass")
    return Check(
        name=metrics.CORRECT.name,
        verdict="fail",
        reason=f"wrong values at {plural(len(faults), 'size')}, first in {faults[0]}",
        cause="The data was changed on its way, or in a device's memory.",
        advice="Do not train here; test the memory and the links of the ranks that are named.",
    )
