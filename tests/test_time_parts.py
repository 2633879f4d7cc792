"""A part of the time has one title and one fill pattern in every benchmark's table and chart."""

import pytest

from trainmark.benchmarks.common import time_parts
from trainmark.benchmarks.profile import metrics as profile
from trainmark.benchmarks.rehearsal import metrics as rehearsal

ACCOUNTS = {
    "a step": time_parts.OF_A_STEP,
    "profile": profile.PARTS,
    "a GPU": profile.GPU_PARTS,
    "rehearsal": rehearsal.PARTS,
}


def chart_of(parts):
    return time_parts.bars("", {"": {part: 2.0**index for index, part in enumerate(parts)}}, parts)


@pytest.mark.parametrize("parts", ACCOUNTS.values(), ids=ACCOUNTS)
def test_a_chart_draws_every_part_under_its_own_title(parts):
    chart = chart_of(parts)
    drawn = {title: length for title, length in zip(chart.parts, chart.bars[0][1], strict=True) if length}
    assert drawn == {title: 2.0**index for index, title in enumerate(parts.values())}


def test_a_part_keeps_its_pattern_from_chart_to_chart():
    places = {}
    for parts in ACCOUNTS.values():
        for part, title in parts.items():
            place = chart_of(parts).parts.index(title)
            assert places.setdefault(part, place) == place
