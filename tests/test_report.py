import io
import re
import types

import pytest
import reports
from rich.console import Console
from support import ROOT

import trainmark
from trainmark.cli import measuring
from trainmark.core.units import format_rate
from trainmark.report import markdown, terminal
from trainmark.report.html import page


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


@pytest.mark.parametrize("kind", reports.KINDS)
def test_every_rate_is_in_decimal_units(kind):
    result = reports.stored(kind)
    assert not re.findall(r"\S+ ?[KMGT]iB/s", shown(result) + markdown.render(result) + page.render(result))


@pytest.mark.parametrize(
    ("rate", "text"),
    [(0, "0 B/s"), (7280, "7.28 kB/s"), (2e7, "20 MB/s"), (999.7e6, "1 GB/s"), (3.6e12, "3.6 TB/s")],
)
def test_a_rate_has_three_digits_in_its_own_unit(rate, text):
    assert format_rate(rate) == text


def test_a_slow_link_beside_fast_ones_keeps_its_digits():
    rows = [line.split() for line in shown(reports.slow_host(["a", "b", "c", "d"])).splitlines()]
    assert ["MB/s", "from", "\\", "to", "a", "b", "c", "d"] in rows
    assert ["a", "-", "12,000", "12,000", "20"] in rows


@pytest.mark.parametrize(("factor", "unit", "peak"), [(1, "(MB/s)", "53.71"), (1000, "(GB/s)", "53.71")])
def test_the_collectives_are_in_the_unit_of_nccl_tests_unless_they_are_slow(factor, unit, peak):
    result = reports.stored("network")
    metrics = [
        each.model_copy(update={"value": each.value * factor}) if each.unit == "bytes/s" else each
        for each in result.metrics
    ]
    words = shown(result.model_copy(update={"metrics": metrics})).split()
    assert unit in words and peak in words and "0.00" not in words


def test_a_log_shows_the_progress_within_a_benchmark_a_few_times_a_minute(monkeypatch):
    log, clock = io.StringIO(), types.SimpleNamespace(monotonic=lambda: now_s)
    monkeypatch.setattr(measuring, "time", clock)
    now_s = 1000
    with measuring._show_progress(Console(file=log), ["scaling", "links"]) as update:
        for step in range(40):
            now_s += 1
            update("scaling", "timing 8 ranks", step / 40)
        update("links", "starting", None)
    assert log.getvalue().splitlines() == [
        "[1/2] scaling",
        "[1/2] scaling: timing 8 ranks, 40% (0:00:17)",
        "[1/2] scaling: timing 8 ranks, 80% (0:00:33)",
        "[2/2] links",
    ]
