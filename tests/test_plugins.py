import re
from pathlib import Path

import pytest
from support import ROOT

import trainmark

pytestmark = pytest.mark.ranks

FLAWED = """
from trainmark.plugin import Benchmark, Metric

def crash(context):
    yield Metric(name="first", unit="count", value=1)
    yield Metric(name="second", unit="count", value=float("nan"))

crashing = Benchmark(summary="Crashes", run=crash)
one = Benchmark(summary="One figure", run=lambda context: [Metric(name="answer", unit="count", value=42)])
wrong = Benchmark(summary="Yields a number", run=lambda context: [3])
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """A package with the first release's example and some flawed plug-ins, laid out as pip installs one."""
    site = tmp_path / "site"
    (site / "extras-1.0.dist-info").mkdir(parents=True)
    page = ROOT / "tests" / "data" / "released-docs" / "plugins.md"
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    (site / "released_barrier.py").write_text(next(block for block in blocks if "Benchmark(" in block))
    (site / "flawed.py").write_text(FLAWED)
    (site / "extras-1.0.dist-info" / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: extras\nVersion: 1.0\n"
    )
    (site / "extras-1.0.dist-info" / "entry_points.txt").write_text(
        "[trainmark.benchmarks]\nbarrier = released_barrier:benchmark\nbroken = absent:benchmark\n"
        "crashing = flawed:crashing\nwrong = flawed:wrong\nscaling = flawed:wrong\nio = flawed:one\n"
    )
    monkeypatch.syspath_prepend(site)
    return site


@pytest.fixture
def cli(cli, installed, monkeypatch):
    """Only a command needs the variable. A run in this process would start a new fork server for it."""
    monkeypatch.setenv("PYTHONPATH", str(installed), prepend=":")
    return cli


def test_the_example_runs_with_its_own_setting(cli):
    done = cli("run", "barrier", "barrier.repeat=7", "-n", "2", "--device", "cpu", "-o", "r")
    assert done.code == 0, done.err
    assert re.search(r"barrier_time +ranks=2 +[\d.]+ ms", done.out)
    result = trainmark.load("r")
    assert result.settings["barrier"] == {"repeat": 7}
    assert result.metric("barrier_time", benchmark="barrier", ranks=2).value > 0
    assert Path("r/samples.jsonl").read_text().splitlines()[0].partition('"values"')[2].count(",") == 6


def test_a_plug_in_named_io_is_not_taken_for_a_workload(cli_here):
    done = cli_here("run", "io", "-n", "1", "--device", "cpu", "-o", "r")
    assert done.code == 0 and re.search("answer +42", done.out), done.err
    page = Path("r/report.html").read_text(encoding="utf-8")
    assert ">answer<" in page and "trainmark run io -n 1" in page


def test_list_shows_plug_ins_and_survives_broken_ones(cli):
    done = cli("list", env={"COLUMNS": "200"})
    assert done.code == 0
    for line in (
        "barrier .*plug-in",
        "barrier.repeat=100",
        "broken .*No module named",
        "trainmark:scaling +Throughput",
        " scaling +Yields a number",
    ):
        assert re.search(line, done.out)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("broken", {}, "cannot be loaded"),
        ("barier", {}, "did you mean barrier"),
        ("barrier", {"barrier.repeat": 0}, "repeat=0"),
    ],
)
def test_refusals(name, settings, message):
    with pytest.raises(trainmark.UsageError, match=message):
        trainmark.run(name, **settings)


def test_a_plug_in_that_fails_keeps_what_it_measured(cli_here):
    assert cli_here("run", "crashing", "wrong", "--device", "cpu", "-o", "r").code == 3
    result = trainmark.load("r")
    assert [metric.name for metric in result.metrics if metric.benchmark != "hosts"] == ["first"]
    assert [error.benchmark for error in result.errors] == ["crashing", "wrong"]
