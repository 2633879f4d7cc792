"""What reports show of `profile`: first the losses with their remedies, then where all the time went."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping

from trainmark.analysis.causes import LOSS
from trainmark.benchmarks.base import SampleReader, Track
from trainmark.benchmarks.common import time_parts, views
from trainmark.benchmarks.profile import metrics
from trainmark.core import blocks
from trainmark.core.blocks import Block, Heading, Headline, Line, LineChart, Point, Setup, Table, Text
from trainmark.core.result import MetricDef, Result, Samples
from trainmark.core.units import format_bytes, format_seconds, format_span, name_all, plural

_MAX_BARS = 16
_MAX_FINDINGS = 8
_ByRank = dict[int, dict[str, float]]


def view(result: Result, samples: SampleReader) -> Iterator[Block]:
    spent, size = _by_rank(result, metrics.TIME_SPENT), sum(each.ranks for each in result.system.hosts)
    shares = {str(each.labels["part"]): each.value for each in result.select(metrics.TIME_SHARE.name)}
    yield Setup(list(_facts(result, len(spent), size)))
    yield Headline(_headline(result, shares, is_whole=len(spent) == size))
    yield Heading("What to do", leads=True)
    for finding in result.findings[:_MAX_FINDINGS]:
        text, *stack = finding.message.split("\n")
        yield Text(text, stack, kind="conclusion")
    if shares and not result.findings:
        ranks = "" if len(spent) == size else ", on the ranks that are known"
        period = "traced time" if "traces" in result.settings else "time after the first step"
        text = f"No loss reaches 10% of the {period}{ranks}."
        yield Text(f"{text} Compute takes {shares['compute']:.0%}.", kind="conclusion")
    if spent:
        yield Heading(time_parts.WHERE_THE_TIME_WENT)
        yield _table(result, spent, shares)
        caption = "A wait for a late rank counts as what made that rank late."
        yield _bars("The whole run", spent, metrics.PARTS, result, caption)
        yield from _charts(result, samples)
        yield from _communication(result)
    if on_gpu := _by_rank(result, metrics.GPU_TIME):
        yield Heading("On the GPUs")
        yield _gpu_table(on_gpu)
        yield _bars("From the first traced kernel to the last", on_gpu, metrics.GPU_PARTS, result, "")


def scope(result: Result) -> Iterator[str]:
    yield "The parts have no target, and whether the compute itself is efficient is not judged."
    if "traces" in result.settings:
        yield "Traces cover only their own steps, and count checkpoints and evaluations as compute or other."


def track(result: Result, series: Mapping[str, Samples]) -> Track | None:
    if not (metrics.STEP_START in series and metrics.STEP_TIME.name in series):
        return None
    named = ((part, series.get(metrics.STEP_PART + part)) for part in metrics.PARTS)
    parts = {part: each.values for part, each in named if each}
    starts_s, times_s = series[metrics.STEP_START].values, series[metrics.STEP_TIME.name].values
    return Track("profile", starts_s, times_s, _value(result, metrics.STEPS) or 0, parts_s=parts)


def _value(result: Result, metric: MetricDef) -> float | None:
    return next((each.value for each in result.select(metric.name)), None)


def _by_rank(result: Result, metric: MetricDef) -> _ByRank:
    found: _ByRank = defaultdict(dict)
    for each in result.select(metric.name):
        found[int(each.labels["rank"])][str(each.labels["part"])] = each.value
    return found


def _mean(by_rank: _ByRank) -> dict[str, float]:
    return {
        part: statistics.fmean(own[part] for own in by_rank.values()) for part in next(iter(by_rank.values()))
    }


def _facts(result: Result, known: int, size: int) -> Iterator[str]:
    if result.system.backend != "none":
        yield result.system.backend
    if size:
        yield plural(size, "rank") if known == size else f"{known:,} of {plural(size, 'rank')}"
    if steps := _value(result, metrics.STEPS):
        step_s = _value(result, metrics.STEP_TIME)
        yield plural(int(steps), "step") + (f" of {format_seconds(step_s)}" if step_s else "")


def _headline(result: Result, shares: Mapping[str, float], *, is_whole: bool) -> str:
    for finding in result.findings:
        if finding.cost and (part := finding.kind.removeprefix(LOSS)) in metrics.PARTS:
            is_idle = "traces" in result.settings and result.system.device == "cuda"
            titles = {
                "compute": "waiting for slow ranks",
                "other": "an idle GPU" if is_idle else "other code",
            }
            share = finding.cost / (1 + finding.cost)
            return f"Biggest loss: {titles.get(part, metrics.PARTS[part].lower())}, {share:.0%}"
    if not shares:
        return "No step was timed"
    return "No loss of 10% or more" + ("" if is_whole else " on the ranks that are known")


def _table(result: Result, spent: _ByRank, shares: Mapping[str, float]) -> Table:
    mean = _mean(spent)
    whole_s = sum(mean.values()) or 1.0

    def row(title: str, seconds: float, after: float | None) -> list[str]:
        return [*time_parts.row(title, seconds, whole_s), "" if after is None else f"{after:.1%}"]

    rows = [[*time_parts.HEADINGS, "After the first step"]]
    for part, title in metrics.PARTS.items():
        if mean[part]:
            rows.append(row(title, mean[part], None if part == "startup" else shares.get(part)))
    for metric, title in ((metrics.GC_TIME, "garbage collection"), (metrics.SHUTDOWN_TIME, "shutting down")):
        if (seconds := _value(result, metric) or 0.0) >= 0.01 * whole_s:
            rows.append(row(f"  of which {title}", seconds, None))
    rows.append(row("Total", whole_s, 1.0 if shares else None))
    waits_s = statistics.fmean(each.value for each in result.select(metrics.STRAGGLER_TIME.name))
    caption = "The times are means over ranks." if len(spent) > 1 else ""
    if waits_s >= 0.01 * whole_s:
        caption = f"{caption} They include {format_span(waits_s)} of waiting for late ranks.".lstrip()
    is_one_column = "traces" in result.settings or not shares
    return Table([each[:3] for each in rows] if is_one_column else rows, total="Total", caption=caption)


def _bars(title: str, by_rank: _ByRank, titles: Mapping[str, str], result: Result, caption: str) -> Block:
    """Of many ranks, those that a finding names are shown first."""
    named = [rank for each in result.findings for rank in each.ranks if rank in by_rank]
    shown = sorted(list(dict.fromkeys([*named, *by_rank]))[:_MAX_BARS])
    bars = {f"Rank {rank}": by_rank[rank] for rank in shown}
    if len(shown) < len(by_rank):
        bars = {f"Mean of {len(by_rank):,}": _mean(by_rank)} | bars
    return time_parts.bars(title, bars, titles, caption, x_title="time")


def _charts(result: Result, samples: SampleReader) -> Iterator[Block]:
    for series in samples(metrics.STEP_SERIES):
        steps = int(series.labels["steps"])
        points = [Point(1 + steps * (index + 1), value) for index, value in enumerate(series.values)]
        caption = f"Each point is the mean of {steps:,} steps." if steps > 1 else ""
        yield LineChart("Step time", [Line("", points)], "step", "seconds", x_unit="count", caption=caption)
    work = blocks.points(result.select(metrics.STEP_WORK.name), "rank")
    caption = "Without communication, checkpoints and evaluations."
    yield from views.rank_charts("Each rank's own work in a step", work, "seconds", caption)


def _communication(result: Result) -> Iterator[Text]:
    sent = [
        f"{format_bytes(each.value)} to {each.labels['op']}"
        for each in result.select(metrics.MESSAGE_BYTES.name)
    ]
    if sent and (time_s := _value(result, metrics.TRANSFER_TIME)):
        text = f"In a step, a rank hands {name_all(sent)}. Hidden or not, that takes {format_seconds(time_s)}"
        if expected_s := _value(result, metrics.EXPECTED_TRANSFER_TIME):
            text += f", and at the cluster's measured rates it would take {format_seconds(expected_s)}"
        yield Text(f"{text}.")
    if overlaps := [each.value for each in result.select(metrics.OVERLAP.name)]:
        yield Text(f"Compute hides {statistics.fmean(overlaps):.0%} of the communication.")


def _gpu_table(on_gpu: _ByRank) -> Table:
    mean = _mean(on_gpu)
    rows = [
        time_parts.row(title, mean[part], sum(mean.values())) for part, title in metrics.GPU_PARTS.items()
    ]
    return Table([["On the GPU, in the traced steps", *time_parts.HEADINGS[1:]], *rows])
