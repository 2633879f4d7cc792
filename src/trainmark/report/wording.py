"""What the terminal, the page and the exports say alike."""

import re

from trainmark.analysis import hosts
from trainmark.core.jobs import SCORECARD, WITHOUT_MODEL
from trainmark.core.result import Check, Failure, Labels, Metric, Result
from trainmark.core.units import format_link_rate, format_value
from trainmark.report import loading, rehearsal, scorecard, tuning

# What XML forbids, and what could steer a terminal.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_DRAWN = (*SCORECARD, *WITHOUT_MODEL, hosts.BENCHMARK, tuning.BENCHMARK, rehearsal.BENCHMARK)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)


def show_value(value: float, unit: str, benchmark: str) -> str:
    is_network = unit == "bytes/s" and benchmark in WITHOUT_MODEL
    return format_link_rate(value) if is_network else format_value(value, unit)


def has_model(result: Result) -> bool:
    return not (result.benchmarks and {*result.benchmarks} <= {*WITHOUT_MODEL})


def plug_in_metrics(result: Result) -> dict[str, list[Metric]]:
    """By benchmark."""
    found: dict[str, list[Metric]] = {}
    for metric in () if loading.is_workload(result) else result.metrics:
        if metric.benchmark not in _DRAWN:
            found.setdefault(metric.benchmark, []).append(metric)
    return found


def verdict(result: Result) -> str:
    if result.status != "complete":
        return f"RUN {result.status.upper()}"
    return "DONE" if result.verdict == "skipped" else result.verdict.upper()


def score(result: Result) -> tuple[str, str] | None:
    """The score and what it lacks, if the run was asked for all its parts."""
    parts = result.score_parts
    if not (parts and {part.name for part in parts} <= {check.name for check in result.checks}):
        return None
    unmeasured = sum(part.weight for part in parts if not part.measured)
    return f"Score {result.score:.1f} of 100", f" ({unmeasured:g} not measured)" if unmeasured else ""


def compute(result: Result) -> str:
    if result.system.device == "emulated":
        return "EMULATED compute: no claim about GPUs or their links"
    gpus = sorted({gpu.name for host in result.system.hosts for gpu in host.gpus})
    return "Compute on " + (", ".join(gpus) or result.system.device.upper())


def show_labels(labels: Labels) -> str:
    return " ".join(f"{key}={value}" for key, value in labels.items())


def show_interval(ci95: tuple[float, float] | None, unit: str) -> str:
    return " to ".join(format_value(each, unit) for each in ci95 or ())


def show_check(check: Check) -> str:
    unit = check.unit or "count"
    words = [
        "" if check.value is None else format_value(check.value, unit),
        f"(95% interval {show_interval(check.ci95, unit)})" if check.ci95 else "",
        check.reason,
    ]
    target = scorecard.show_target(check)
    return "; ".join(filter(None, [" ".join(filter(None, words)), target and f"target {target}"]))


def show_failure(error: Failure) -> str:
    return f"{error.benchmark}: {error.message}" if error.benchmark else error.message
