"""The benchmarks that `validate` runs, and its own setting."""

from typing import Literal, get_args

from trainmark.core.fields import Choice, Many, Section

_Name = Literal["scaling", "gradient-sync", "memory", "recovery", "sustained"]
SCORECARD: tuple[str, ...] = get_args(_Name)


class ScorecardOptions(Section):
    skip: Many[Choice[_Name]] = ()
    """Benchmarks that validate leaves out"""
