"""Reading a workload's saved steps, for `compare` and for the trace, and the names of its timeline."""

import itertools
from collections.abc import Mapping

from trainmark.benchmarks.base import SampleReader, Track
from trainmark.core.result import Metric, Result, Samples

TIMES, BANDWIDTH, LATENCY = "timeline_time", "timeline_read_bandwidth", "timeline_read_latency"
SPAN_NUMBERS, SPAN_STARTS, SPAN_ENDS = "span_number", "span_start", "span_end"
QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99}


def job_steps(metric: Metric, samples: SampleReader) -> list[float]:
    """The time between the ends of two steps, on the rank that ends last, throughout a metric's phase."""
    ends_s: dict[object, list[float]] = {}
    for each in samples("step_time"):
        if metric.labels.items() <= each.labels.items():
            own_s = list(itertools.accumulate(each.values))
            ends_s[each.labels.get("epoch")] = list(
                map(max, ends_s.get(each.labels.get("epoch"), own_s), own_s)
            )
    return [end - start for ends in ends_s.values() for start, end in itertools.pairwise([0.0, *ends])]


def track(result: Result, series: Mapping[str, Samples]) -> Track | None:
    if not (steps := series.get("step_time")):
        return None
    phase, epoch = steps.labels.get("phase"), steps.labels.get("epoch")
    total = next((each.value for each in result.select("steps", phase=phase, epoch=epoch)), 0)
    point = "".join(
        f", {key}={steps.labels[key]}" for key in steps.labels if key not in ("phase", "epoch", "rank")
    )
    title = f"io {phase}, epoch {epoch}{point} (own clock, without checkpoints)"
    waits_s = series["batch_wait"].values if "batch_wait" in series else []
    return Track(title, list(itertools.accumulate(steps.values, initial=0.0)), steps.values, total, waits_s)
