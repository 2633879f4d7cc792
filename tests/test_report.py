import io

import pytest
from rich.console import Console
from support import ROOT

import trainmark
from trainmark.report import terminal


@pytest.fixture
def result():
    return trainmark.load(ROOT / "tests" / "data" / "result-1.json")


def shown(result, width=80):
    console = Console(file=io.StringIO(), width=width)
    console.print(terminal.render(result, width))
    return console.file.getvalue()


def test_the_table_shows_the_stored_figures(result):
    [row] = [line.split() for line in shown(result).splitlines() if line.startswith("Scaling efficiency")]
    expected = [f"{metric.value:.1%}" for metric in result.select("scaling_efficiency")]
    assert row[2:] == [*expected, ">", "85%", result.check("scaling_efficiency").verdict.upper()]


def test_the_longest_verdict_still_fits_80_columns_with_every_size(result):
    checks = [check.model_copy(update={"verdict": "inconclusive"}) for check in result.checks]
    lines = shown(result.model_copy(update={"checks": checks})).splitlines()
    assert lines[1].split() == "1 rank 2 ranks 4 ranks 8 ranks Target Verdict".split()  # noqa: SIM905
    assert lines[5].endswith("INCONCLUSIVE")


def test_a_narrow_terminal_drops_sizes_and_says_so(result):
    text = shown(result, width=60)
    assert "Too narrow to show 2, 4 ranks" in text and "8 ranks" in text.splitlines()[2]


def test_text_stays_text(result):
    hostile = result.model_copy(update={"warnings": ["[/bold] :smile: \x1b[2J"]})
    assert "[/bold] :smile: ?[2J" in shown(hostile)
