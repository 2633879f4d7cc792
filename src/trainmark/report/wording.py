"""Phrases that the exports share."""

import re

from trainmark.core.jobs import WITHOUT_MODEL
from trainmark.core.result import Check, Failure, Labels, Result
from trainmark.core.units import format_link_rate, format_value
from trainmark.report import scorecard

# What XML forbids, and what could steer a terminal.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)


def show_value(value: float, unit: str, benchmark: str) -> str:
    is_network = unit == "bytes/s" and benchmark in WITHOUT_MODEL
    return format_link_rate(value) if is_network else format_value(value, unit)


def compute(result: Result) -> str:
    if result.system.device == "emulated":
        return "EMULATED compute: no claim about GPUs or their links"
    gpus = sorted({gpu.name for host in result.system.hosts for gpu in host.gpus})
    return "Compute on " + (", ".join(gpus) or result.system.device.upper())


def show_labels(labels: Labels) -> str:
    return " ".join(f"{key}={value}" for key, value in labels.items())


def show_interval(ci95: tuple[float, float] | None, unit: str) -> str:
    return " to ".join(format_value(each, unit) for each in ci95 or ())


def show_target(check: Check) -> str:
    target = scorecard.show_target(check)
    # The scorecard's targets are upper limits but for one, and a workload's is a lower limit.
    return target.replace("< ", ">= ") if check.name.endswith("accelerator_utilization") else target


def show_check(check: Check) -> str:
    unit = check.unit or "count"
    words = [
        "" if check.value is None else format_value(check.value, unit),
        f"(95% interval {show_interval(check.ci95, unit)})" if check.ci95 else "",
        check.reason,
    ]
    target = show_target(check)
    return "; ".join(filter(None, [" ".join(filter(None, words)), target and f"target {target}"]))


def show_failure(error: Failure) -> str:
    return f"{error.benchmark}: {error.message}" if error.benchmark else error.message
