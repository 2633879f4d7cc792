"""The declaration and the view of `memory`, and why its target was missed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainmark.analysis import causes
from trainmark.analysis.causes import Candidate
from trainmark.analysis.targets import Evidence, Explanation, Target, Unmeasured
from trainmark.benchmarks.base import Benchmark, Lazy, Needs, SampleReader, metrics_in
from trainmark.benchmarks.common import tokens, views
from trainmark.benchmarks.memory import comparing, metrics
from trainmark.core.blocks import MAX_LINES, BarChart, Block, Heading, Line, points
from trainmark.core.result import Metric, Result
from trainmark.core.settings import Settings
from trainmark.core.units import plural

_MOST_BARS_BY_STAGE = 64  # the page merges neighbours' bars only in a chart of one series


def view(result: Result, _: SampleReader) -> Iterator[Block]:
    holds_no_model = _holds_no_model(result)
    yield from tokens.rows(result)
    if holds_no_model:
        yield views.row(result, metrics.ESTIMATE, title="Memory of a rank, estimated")
        yield views.row(result, metrics.PEAK, title="  held by the emulator")
    else:
        yield views.row(result, metrics.PEAK)
        yield views.row(result, metrics.ALLOCATOR_PEAK, title="  in the allocator")
        yield views.row(result, metrics.ESTIMATE, title="  tensors, estimated")
    yield from views.target_rows(result, metrics.IMBALANCE)
    yield Heading(views.RANKS_SECTION, "compute")
    size = max((int(each.labels["ranks"]) for each in result.select(metrics.PEAK.name)), default=0)
    title, what = "Peak memory by rank", "Growth of resident memory"
    if holds_no_model:
        estimates = result.select(metrics.ESTIMATE.name, ranks=size)
        yield from _chart("Estimated memory by rank", estimates, "Calculated from the shape and the layout")
        title, what = "The emulator's memory by rank", "Resident memory between steps, with no model"
    elif result.system.device == "cuda":
        what = "Memory in use on the device"
    yield from _chart(title, result.select(metrics.PEAK.name, ranks=size), what)


def _chart(title: str, by_rank: Sequence[Metric], what: str) -> Iterator[BarChart]:
    stages, caption = comparing.stages(by_rank), f"{what}, in the job of {plural(len(by_rank), 'rank')}."
    if len(stages) > 1:
        caption += (
            f" Its {len(stages)} pipeline stages differ by design, and each has "
            f"{plural(len(stages[0]), 'rank')}."
        )
    for chart in views.rank_charts(title, points(by_rank, "rank"), "bytes", caption):
        if 1 < len(stages) <= MAX_LINES and len(by_rank) <= _MOST_BARS_BY_STAGE:
            lines = [Line(f"stage {index}", points(own, "rank")) for index, own in enumerate(stages)]
            yield replace(chart, lines=lines)
        else:
            yield chart


def _holds_no_model(result: Result) -> bool:
    """Only an llm has an estimate."""
    return result.system.device == "emulated" and bool(result.select(metrics.ESTIMATE.name))


def scope(result: Result) -> Iterator[str]:
    if _holds_no_model(result):
        yield "The model's memory is only estimated, since emulated ranks hold nothing but message buffers."


def unmeasured(settings: Settings) -> Unmeasured | None:
    if settings.is_llm and settings.device == "emulated":
        return Unmeasured("emulated ranks do not hold the model", requested=False)
    if 1 < (ranks := settings.ranks[-1]) == settings.parallel.pp:
        return Unmeasured("each pipeline stage has only 1 rank", f"Use {2 * ranks} ranks or more.")
    return None


def explain(metric: Metric, evidence: Evidence) -> Explanation:
    own = [each for each in evidence.select("peak_memory", metric) if each.benchmark == metric.benchmark]
    least, most = comparing.furthest_apart(own)
    cause, advice = causes.explain(_candidates(least, most, evidence), most.value - least.value)
    return f"{comparing.excess(least, most)} {cause}", advice or _own_advice(least, most, evidence)


def _candidates(least: Metric, most: Metric, evidence: Evidence) -> Iterator[Candidate]:
    """Split the difference between two ranks' peaks into the parts that were measured."""
    inject, extra_bytes = evidence.settings.inject, most.value - least.value
    ballast_bytes = min(inject.ballast or 0, extra_bytes) if most.labels["rank"] == inject.ballast_rank else 0
    yield Candidate(
        "inject.ballast", ballast_bytes, "Most of that is inject.ballast.", "Remove inject.ballast."
    )
    high, low = (
        evidence.value("allocator_peak_memory", peak, benchmark=peak.benchmark) for peak in (most, least)
    )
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
    example="run memory -n 8 model=transformer strategy=fsdp",
    run=Lazy(f"{__package__}.measure"),
    reads=("balance", "inject.ballast_rank", "inject.ballast"),
    needs=Needs(quiet_host=False),
    metrics=metrics_in(metrics),
    targets=[
        Target(
            metrics.IMBALANCE,
            0.10,
            "Maximum memory imbalance at any world size",
            explain=explain,
            weight=20,
            unmeasured=unmeasured,
        )
    ],
    view=view,
    scope=scope,
)
