"""The declaration and the view of `memory`, and why its target was missed."""

from collections.abc import Iterator

from trainmark.analysis.targets import Evidence, Explanation, Target
from trainmark.benchmarks.base import Benchmark, Lazy, Needs, SampleReader, metrics_in
from trainmark.benchmarks.common import views
from trainmark.benchmarks.memory import metrics
from trainmark.core.blocks import Block, Heading, points
from trainmark.core.result import Metric, Result
from trainmark.core.units import format_bytes, plural


def view(result: Result, _: SampleReader) -> Iterator[Block]:
    yield views.row(result, metrics.PEAK)
    yield views.row(result, metrics.ALLOCATOR_PEAK, title="  in the allocator")
    yield from views.target_rows(result, metrics.IMBALANCE)
    yield Heading(views.RANKS_SECTION, "compute")
    size = max((int(each.labels["ranks"]) for each in result.select(metrics.PEAK.name)), default=0)
    peaks = points(result.select(metrics.PEAK.name, ranks=size), "rank")
    what = "Memory in use on the device" if result.system.device == "cuda" else "Growth of resident memory"
    yield from views.rank_chart(
        "Peak memory by rank", peaks, "bytes", f"{what}, in the job of {plural(size, 'rank')}."
    )


def explain(metric: Metric, evidence: Evidence) -> Explanation:
    peaks = sorted(evidence.select("peak_memory", metric), key=lambda metric: metric.value)
    least, most = peaks[0], peaks[-1]
    extra_bytes = most.value - least.value
    cause = (
        f"Rank {most.labels['rank']} holds {format_bytes(extra_bytes)} more than rank {least.labels['rank']}."
    )
    if most.labels["rank"] == evidence.settings.inject.ballast_rank:
        return cause, "Remove inject.ballast."
    tensors = [evidence.value("allocator_peak_memory", peak) for peak in (most, least)]
    if tensors[0] is not None and tensors[1] is not None and tensors[0] - tensors[1] < extra_bytes / 2:
        return (
            f"{cause} Most of that is not in its tensors.",
            "Look with nvidia-smi for another process on that GPU, or for other ranks' contexts on it.",
        )
    return cause, "Look for state that only this rank keeps, a larger batch on it, or uneven shards."


benchmark = Benchmark(
    summary="Each rank's peak memory, and the imbalance",
    run=Lazy(f"{__package__}.measure"),
    reads=("balance", "inject.ballast_rank", "inject.ballast"),
    needs=Needs(quiet_host=False),
    metrics=metrics_in(metrics),
    targets=[
        Target(
            metrics.IMBALANCE, 0.10, "Maximum memory imbalance at any world size", explain=explain, weight=20
        )
    ],
    view=view,
)
