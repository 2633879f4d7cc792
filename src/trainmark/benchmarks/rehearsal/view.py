"""What reports show of `rehearsal`: where the time went, and the projections."""

from collections.abc import Iterator

from trainmark.benchmarks.base import SampleReader
from trainmark.benchmarks.common import time_parts, tokens
from trainmark.benchmarks.rehearsal.metrics import (
    BEST_INTERVAL,
    FAILURES,
    GOODPUT,
    KEPT_STEPS,
    PARTS,
    PROJECTED_GOODPUT,
    RESUMED,
    TIME_SPENT,
    WALL_TIME,
)
from trainmark.benchmarks.rehearsal.projection import Assumptions
from trainmark.benchmarks.rehearsal.settings import Projection
from trainmark.core.blocks import Block, Heading, Headline, Row, Table, Text
from trainmark.core.result import Result
from trainmark.core.units import format_bytes, format_seconds, format_span, name_all, plural

_MAX_FAILURES = 12


def view(result: Result, samples: SampleReader) -> Iterator[Block]:
    yield from tokens.rows(result)
    if any(check.name == RESUMED.name and check.requested for check in result.checks):
        yield Row(RESUMED.title, check=RESUMED.name)
    if not (parts := result.select(TIME_SPENT.name)):
        return
    wall_s = result.metric(WALL_TIME.name).value
    spent_s = {str(each.labels["part"]): each.value for each in parts}
    titles = {part: PARTS[part] for part in sorted(spent_s, key=lambda part: part == "other")}
    rows = [time_parts.row(title, spent_s[part], wall_s) for part, title in titles.items()]
    failures = [format_seconds(at) for row in samples("failure_time") for at in row.values]
    caption = f"A rank was lost at {name_all(failures)}." if 0 < len(failures) <= _MAX_FAILURES else ""
    if result.verdict == "skipped":  # beside PASS or FAIL, goodput would seem to have been judged
        yield Headline(f"Goodput {result.metric(GOODPUT.name).value:.1%}")
    yield Heading("Rehearsal", "compute")
    yield time_parts.bars(time_parts.WHERE_THE_TIME_WENT, {"Wall time": spent_s}, titles, caption, "time")
    yield Table([time_parts.HEADINGS, *rows, time_parts.row("Wall time", wall_s, wall_s)], total="Wall time")
    yield Text(_summary(result), kind="conclusion")
    yield from _projections(result)


def scope(result: Result) -> Iterator[str]:
    if any(check.name == RESUMED.name and check.requested for check in result.checks):
        yield (
            "The rehearsal's check is that the ranks read the same samples after a restart. Goodput has no "
            "target, so the verdict says nothing about it."
        )
    else:
        yield "The rehearsal did not check a restart. Goodput has no target, so it was not judged either."


def _summary(result: Result) -> str:
    goodput = result.metric(GOODPUT.name)
    steps, failures = (int(result.metric(each.name).value) for each in (KEPT_STEPS, FAILURES))
    whole = " Tokens/s and MFU count the kept steps over the whole wall time."
    return (
        f"Goodput {goodput.value:.1%} on {plural(int(goodput.labels['ranks']), 'rank')}: "
        f"{plural(steps, 'step')} kept through {plural(failures, 'failure')}."
        f"{whole if result.select(tokens.TOKENS_PER_SECOND.name) else ''}"
    )


def _projections(result: Result) -> Iterator[Text]:
    larger = Projection.model_validate(result.settings.get("projection", {}))
    for best in result.select(BEST_INTERVAL.name):
        job, costs = best.labels["job"], Assumptions.rehearsed(result.metrics)
        who, given = "A long run of this job", Projection()
        if job == "larger":
            host_mtbf = format_span(larger.host_mtbf)
            who = f"A job of {plural(larger.hosts, 'host')} with an MTBF of {host_mtbf} each"
            costs, given = costs.of_larger_job(larger), larger
        text = (
            f"PROJECTION  {who}, losing a rank every {format_span(float(best.labels['mtbf_s']))}, should "
            f"checkpoint every {format_span(best.value)}."
        )
        shares = {
            each.labels["interval"]: each.value for each in result.select(PROJECTED_GOODPUT.name, job=job)
        }
        if shares:
            text += (
                f" The upper bound on its goodput is then {shares['recommended']:.1%}, against "
                f"{shares['given']:.1%} at the rehearsed interval."
            )
        text += f" This assumes {name_all(list(_assumed(costs, given, only_checkpoints=not shares)))}."
        if job == "larger" and (keys := _unset_keys(larger)):
            text += f" A larger job usually has higher costs than the rehearsed ones: set {name_all(keys)}."
        yield Text(text)


def _assumed(costs: Assumptions, given: Projection, *, only_checkpoints: bool) -> Iterator[str]:
    def source(value: float | None) -> str:
        return "(rehearsed)" if value is None else "(set)"

    if costs.checkpoint_time is not None:
        size = f" of {format_bytes(costs.checkpoint_size)}" if costs.checkpoint_size else ""
        is_scaled = given.checkpoint_size and not given.checkpoint_time
        how = "(at the rehearsed rate)" if is_scaled else source(given.checkpoint_time)
        yield f"checkpoints{size} that take {format_span(costs.checkpoint_time)} {how}"
    if not only_checkpoints and costs.restart_time is not None and costs.compute_share is not None:
        yield f"restarts that take {format_span(costs.restart_time)} {source(given.restart_time)}"
        yield f"steps that are {costs.compute_share:.1%} compute {source(given.compute_share)}"


def _unset_keys(larger: Projection) -> list[str]:
    costs = {
        "checkpoint_time": larger.checkpoint_time or larger.checkpoint_size,
        "restart_time": larger.restart_time,
        "compute_share": larger.compute_share,
    }
    return [f"projection.{key}" for key, value in costs.items() if value is None]
