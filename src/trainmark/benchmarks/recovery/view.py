"""What reports show of `recovery`, and why its target was missed."""

from collections.abc import Iterator

from trainmark.analysis.targets import Evidence, Explanation
from trainmark.benchmarks.base import SampleReader
from trainmark.benchmarks.common.views import cells
from trainmark.benchmarks.recovery.metrics import LOST_STEPS, PHASE_TIME, PHASES, RECOVERED, TIME
from trainmark.core.blocks import Block, Heading, Row, StackedBars, Table
from trainmark.core.result import Metric, Result
from trainmark.core.units import format_seconds, name_ranks, plural

_PHASE_ADVICE = {
    "detect": ("noticing the fault", "Lower heartbeat_timeout, as far as healthy ranks stay within it."),
    "regroup": (
        "starting new ranks and joining them",
        "Look for slow device initialisation (turn on GPU persistence mode) and for too few free cores.",
    ),
    "restore": (
        "building the model and loading the checkpoint",
        "Put --out on faster storage, or use strategy=fsdp, where a rank reads only its share.",
    ),
    "redo": ("running the lost step again", "A step this long needs a looser target, or a smaller batch."),
}


def view(result: Result, _: SampleReader) -> Iterator[Block]:
    totals = result.select(TIME.name)
    yield Row(TIME.title, cells(totals), check=TIME.name)
    if len(totals) > len(cells(totals)):  # a world size has several scenarios
        for losing in dict.fromkeys(map(_losing, totals)):
            yield Row(f"  {losing}", cells(each for each in totals if _losing(each) == losing))
    yield Row(RECOVERED.title, check=RECOVERED.name)
    if not totals:
        return
    bars, rows = [], [["Scenario", *(each.capitalize() for each in PHASES), "Total", "Lost steps"]]
    for total in totals:
        by_phase = {
            each.labels["phase"]: each.value
            for each in result.select(PHASE_TIME.name, benchmark=None, **total.labels)
        }
        times_s = [by_phase.get(phase, 0.0) for phase in PHASES]
        lost = "".join(
            f"{each.value:g}" for each in result.select(LOST_STEPS.name, benchmark=None, **total.labels)
        )
        bars.append((f"{describe_scenario(total)}: {format_seconds(total.value)}", times_s))
        rows.append([describe_scenario(total), *map(format_seconds, (*times_s, total.value)), lost])
    caption = (
        f"From the fault ({totals[0].labels['fault']}) to the first step that all ranks complete after it."
    )
    yield Heading("Recovery", "compute")
    yield StackedBars("Timeline", bars, PHASES, "time since the signal", "seconds", caption=caption)
    yield Table(rows, only="page")


def describe_scenario(metric: Metric) -> str:
    return f"{plural(int(metric.labels['ranks']), 'rank')}, {_losing(metric)}"


def _losing(metric: Metric) -> str:
    return f"losing {name_ranks(str(metric.labels['failed']).split(','))}"


def explain(metric: Metric, evidence: Evidence) -> Explanation:
    longest = max(evidence.select("recovery_phase_time", metric), key=lambda metric: metric.value)
    activity, advice = _PHASE_ADVICE[str(longest.labels["phase"])]
    return f"The longest phase, {format_seconds(longest.value)}, is {activity}.", advice
