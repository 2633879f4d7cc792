"""The declaration and the view of `memory`, and why its target was missed."""

from collections.abc import Iterator

from trainmark.analysis import causes
from trainmark.analysis.causes import Candidate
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
    excess = (
        f"Rank {most.labels['rank']} holds {format_bytes(extra_bytes)} more than rank {least.labels['rank']}."
    )
    cause, advice = causes.explain(_candidates(least, most, evidence), extra_bytes)
    return f"{excess} {cause}", advice or _own_advice(least, most, evidence)


def _candidates(least: Metric, most: Metric, evidence: Evidence) -> Iterator[Candidate]:
    """Split the difference between two ranks' peaks into the parts that were measured."""
    inject, extra_bytes = evidence.settings.inject, most.value - least.value
    ballast_bytes = min(inject.ballast or 0, extra_bytes) if most.labels["rank"] == inject.ballast_rank else 0
    yield Candidate(
        "inject.ballast", ballast_bytes, "Most of that is inject.ballast.", "Remove inject.ballast."
    )
    high, low = (evidence.value("allocator_peak_memory", peak) for peak in (most, least))
    if high is not None and low is not None:
        tensor_bytes = min(max(high - low, ballast_bytes), extra_bytes)
        yield Candidate(
            "its tensors",
            tensor_bytes - ballast_bytes,
            "Most of that is in its tensors.",
            _own_advice(least, most, evidence),
        )
        yield Candidate(
            "memory outside its tensors",
            extra_bytes - tensor_bytes,
            "Most of that is not in its tensors.",
            "Look with nvidia-smi for another process on that GPU, or for other ranks' contexts on it.",
        )


def _own_advice(least: Metric, most: Metric, evidence: Evidence) -> str:
    high, low = (evidence.value("batch_share", peak) or 0 for peak in (most, least))
    if evidence.settings.balance == "speed" and high > low:
        return f"balance=speed gave it {high:g} samples against {low:g}; try balance=none."
    return "Look for state that only this rank keeps, or for larger inputs on it."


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
