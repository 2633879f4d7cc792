"""What reports show of `breakdown`: the parts of a step beside the bytes on each axis, and each stage's."""

from collections.abc import Iterator, Mapping

from trainmark.benchmarks.base import SampleReader
from trainmark.benchmarks.breakdown import metrics
from trainmark.benchmarks.common import time_parts, tokens, views
from trainmark.core.blocks import Block, Heading, Headline, Row, StackedBars, Table
from trainmark.core.result import Result
from trainmark.core.units import format_bytes, format_seconds


def view(result: Result, _: SampleReader) -> Iterator[Block]:
    if not (parts := result.select(metrics.TIME_SPENT.name)):
        return
    step_s = result.metric(metrics.STEP_TIME.name).value
    spent_s = {str(each.labels["part"]): each.value for each in parts}
    if result.verdict == "skipped":  # beside PASS or FAIL, the step would seem to have been judged
        yield _headline(step_s, spent_s["compute"], _straggler_s(result, step_s))
    yield from tokens.rows(result)
    yield views.row(result, metrics.STEP_TIME, title="Step time, ranks aligned")
    is_on_host = result.system.device != "cuda"
    yield views.row(result, metrics.PEAK, title=f"Peak memory{' on the host' if is_on_host else ''}")
    yield views.row(result, metrics.ALLOCATOR_PEAK, title="  in the allocator")
    yield views.row(result, metrics.ESTIMATED_MEMORY, title="  estimated for a GPU")
    yield Row(metrics.CORRECT.title, check=metrics.CORRECT.name)
    yield Heading("Breakdown of a step", "compute")
    caption = "A wait for a late peer counts as what made that peer late."
    yield time_parts.bars(
        time_parts.WHERE_THE_TIME_WENT, {"Mean over ranks": spent_s}, time_parts.OF_A_STEP, caption
    )
    yield _table(result, spent_s, step_s)
    yield from _stages(result)


def scope(result: Result) -> Iterator[str]:
    yield "The parts of a step have no target."
    if result.system.device == "emulated":
        yield "The optimizer is not emulated."


def _straggler_s(result: Result, step_s: float) -> float:
    """The wait for slower ranks, or 0 if it is too short to show."""
    seconds = result.metric(metrics.STRAGGLER_TIME.name).value
    return seconds if seconds >= 0.01 * step_s else 0.0


def _headline(step_s: float, compute_s: float, straggler_s: float) -> Headline:
    """The wait stands apart, or a slow rank would raise the share of compute, and look like a gain."""
    wait = f", and {straggler_s / step_s:.1%} waiting for slower ranks" if straggler_s else ""
    share = (compute_s - straggler_s) / step_s
    return Headline(f"A step of {format_seconds(step_s)} is {share:.1%} compute{wait}")


def _table(result: Result, spent_s: Mapping[str, float], step_s: float) -> Table:
    """An axis has a row for each kind of message, also if compute hides all of its time."""

    def times(title: str, seconds: float) -> list[str]:
        return time_parts.row(title, seconds, step_s)

    rows = [[*time_parts.HEADINGS, "Busiest rank", "Messages"]]
    straggler_s = _straggler_s(result, step_s)
    for part, seconds in spent_s.items():
        sent = result.select(metrics.MESSAGE_BYTES.name, axis=part)
        first, *more = [[format_bytes(each.value), str(each.labels["op"])] for each in sent] or [["", ""]]
        if seconds or sent:
            rows += [
                times(time_parts.OF_A_STEP[part], seconds) + first,
                *(["", "", "", *each] for each in more),
            ]
        if part == "compute" and straggler_s:
            rows.append([*times("  of which due to slow ranks", straggler_s), "", ""])
    rows.append([*times("Step", step_s), "", ""])
    has_messages = any(row[-1] for row in rows[1:])
    return Table(rows if has_messages else [row[:3] for row in rows], total="Step")


def _stages(result: Result) -> Iterator[StackedBars]:
    by_stage: dict[str, dict[str, float]] = {}
    for each in result.select(metrics.STAGE_TIME.name):
        by_stage.setdefault(f"Stage {each.labels['stage']}", {})[str(each.labels["part"])] = each.value
    titles = {"idle" if part == "bubble" else part: title for part, title in time_parts.OF_A_STEP.items()}
    if by_stage:
        caption = "As each stage's ranks saw it: a wait for a late peer counts where the rank waited."
        yield time_parts.bars(
            "By pipeline stage", by_stage, titles | {"idle": "Waiting for other stages"}, caption
        )
