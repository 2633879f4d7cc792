"""The parts into which benchmarks divide a time: their titles, their table and their chart.

A part has one name and one title, whether it is measured in a step or in a whole run, or is forecast.
"""

from collections.abc import Mapping

from trainmark.core.blocks import StackedBars
from trainmark.core.units import format_span

HEADINGS = ("Part", "Time", "Share")
WHERE_THE_TIME_WENT = "Where the time went"
_TITLES = {
    "startup": "Start-up",
    "data": "Waiting for data",
    "compute": "Compute",
    "bubble": "Pipeline bubble",
    "communication": "Exposed communication",
    "tp": "Tensor parallel (tp)",
    "pp": "Pipeline messages (pp)",
    "cp": "Context parallel (cp)",
    "ep": "Expert parallel (ep)",
    "dp": "Data parallel (dp)",
    "optimizer": "Optimizer",
    "checkpoint": "Checkpoints",
    "evaluation": "Evaluation",
    "recovery": "Recovery",
    "redo": "Redone work",
    "other": "Other",
}

_PATTERNS = (
    ("compute",),
    ("bubble", "idle"),
    ("tp", "communication", "exposed_communication"),
    ("pp", "data", "memory"),
    ("cp", "checkpoint"),
    ("ep", "recovery", "evaluation"),
    ("dp", "redo", "startup"),
    ("optimizer",),
    ("other",),
)
"""The parts that get each fill pattern, so that a part looks the same in every chart. No chart has two."""


def titles(*parts: str) -> dict[str, str]:
    return {part: _TITLES[part] for part in parts}


OF_A_STEP = titles("compute", "bubble", "tp", "pp", "cp", "ep", "dp", "optimizer", "other")


def row(title: str, seconds: float, whole_s: float) -> list[str]:
    """The cells that stand under `HEADINGS`."""
    return [title, format_span(seconds), f"{seconds / (whole_s or 1.0):.1%}"]


def bars(
    title: str,
    spent_s: Mapping[str, Mapping[str, float]],
    parts: Mapping[str, str],
    caption: str = "",
    x_title: str = "time in a step",
) -> StackedBars:
    """A bar for each entry of `spent_s`, which gives the seconds of the `parts`."""
    drawn = [part for part in parts if any(own.get(part) for own in spent_s.values())]
    by_pattern = [next((part for part in alike if part in drawn), "") for alike in _PATTERNS]
    rows = [(name, [own.get(part, 0.0) for part in by_pattern]) for name, own in spent_s.items()]
    names = [parts.get(part, "") for part in by_pattern]
    return StackedBars(title, rows, names, x_title, "seconds", caption=caption)
