"""A plug-in keeps its name and its keys, although a built-in benchmark or setting has the same."""

import json
import shlex
from pathlib import Path

import pytest
from reports import text_of
from saved_runs import STORED
from support import BRIEF, TINY

import trainmark
from trainmark.declarations import Declarations
from trainmark.report import repeat
from trainmark.runner.plan import plan_benchmarks

SOURCE = """
from pydantic import BaseModel
from trainmark.plugin import *

class Options(BaseModel):
    width: int = 3

IMBALANCE = MetricDef("memory_imbalance", "fraction", better="lower", noise="exact")

def run(context):
    yield Metric(name="peak_memory", unit="bytes", value=context.options.width)

def broken_view(result, samples):
    yield Table([["a", "b"], [1]])

def broken_chart(result, samples):
    yield LineChart("Broken", [Line("", [Point(1, float("inf"))])], "x", "count")

def with_target(view):
    run = lambda context: [IMBALANCE.metric(0.5, {"ranks": 1})]
    needs, targets = Needs(quiet_host=False), [Target(IMBALANCE, 0.6)]
    return Benchmark(summary="", run=run, needs=needs, metrics=[IMBALANCE], targets=targets, view=view)

first_release = Benchmark(summary="Written for the first release", run=run, options=Options)
no_table, no_chart = with_target(broken_view), with_target(broken_chart)
"""
NAMES = {
    **dict.fromkeys(["memory", "mlp", "budget", "hosts", "verbose"], "first_release"),
    "no-table": "no_table",
    "no-chart": "no_chart",
}


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (info := tmp_path / "site" / "namesakes-1.dist-info").mkdir(parents=True)
    (info.parent / "namesakes.py").write_text(SOURCE)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: namesakes\nVersion: 1\n")
    lines = (f"{name} = namesakes:{attribute}\n" for name, attribute in NAMES.items())
    (info / "entry_points.txt").write_text("[trainmark.benchmarks]\n" + "".join(lines))
    monkeypatch.syspath_prepend(info.parent)


def repeated(result, cli_here):
    line, _ = repeat.command(Declarations(result))
    done = cli_here(*shlex.split(line)[1:], "-o", "again", "--overwrite", "--exit-zero")
    assert done.code == 0, done.err
    return trainmark.load("again")


def test_the_typed_name_means_the_plug_in_and_validate_keeps_the_built_in():
    def is_plug_in(names):
        plan = plan_benchmarks(names, {}, None, quick=False)
        return plan.benchmarks["memory"].summary == "Written for the first release"

    assert (is_plug_in(["memory"]), is_plug_in(["trainmark:memory"]), is_plug_in(None)) == (
        True,
        False,
        False,
    )


@pytest.mark.ranks
def test_both_run_side_by_side_with_their_own_keys(cli_here):
    names = ["memory", "trainmark:memory", "mlp", "budget", "hosts", "verbose"]
    own = {"memory": {"width": 5}, "mlp": {"width": 6}, "budget": {"width": 7}, "verbose": {"width": 8}}
    built_in = {"trainmark:mlp.width": 9, "trainmark:budget": 10}
    result = trainmark.run(*names, ranks=2, **TINY, **own, **built_in)
    assert (result.status, result.benchmarks) == ("complete", names)
    found = {each.benchmark: each.value for each in result.select("peak_memory", ranks=None)}
    assert found == {"memory": 5, "mlp": 6, "budget": 7, "hosts": 3, "verbose": 8}
    assert result.check("memory_imbalance").benchmark == "trainmark:memory"
    assert result.select("host_cpu_busy", benchmark="trainmark:hosts")
    assert (result.settings["trainmark:mlp"]["width"], result.settings["trainmark:budget"]) == (9, 10)
    assert "Peak memory by rank" in (result.folder / "report.html").read_text(encoding="utf-8")
    again = repeated(result, cli_here)
    assert (again.benchmarks, again.settings) == (names, result.settings)


@pytest.mark.ranks
def test_compare_never_takes_the_one_for_the_other(cli_here):
    built_in = trainmark.run("trainmark:memory", ranks=1, out="built-in", **TINY, **BRIEF)
    assert built_in.benchmarks == ["memory"] and not repeated(built_in, cli_here).plug_ins
    trainmark.run("memory", "trainmark:memory", ranks=1, out="both", **TINY, **BRIEF)
    changes = json.loads(cli_here("compare", "built-in", "both", "--json").out)["changes"]
    [peak] = (each for each in changes if each["name"] == "peak_memory")
    assert peak["run"] > 1000 and peak["better"] == "lower"
    tree = json.loads(Path("built-in/result.json").read_text()) | {"plug_ins": {"memory": {}}}
    Path("plug-in.json").write_text(json.dumps(tree))
    assert "share no metric" in " ".join(cli_here("compare", "built-in", "plug-in.json").err.split())


@pytest.mark.ranks
@pytest.mark.breaks_report
@pytest.mark.parametrize("name", ["no-table", "no-chart"])
def test_a_plug_in_keeps_its_target_and_its_broken_view_costs_nothing_else(name, cli_here):
    limits = {"targets.memory_imbalance": 0.4, "trainmark:targets.memory_imbalance": 0.9}
    result = trainmark.run(name, "trainmark:memory", ranks=2, **TINY, **limits)
    found = {each.benchmark: (each.target, each.verdict) for each in result.checks}
    assert found == {name: (0.4, "fail"), "memory": (0.9, "pass")}
    text = text_of((result.folder / "report.html").read_text(encoding="utf-8"))
    assert f"The view of {name} could not be drawn" in text and "Peak memory by rank" in text
    assert repeated(result, cli_here).settings == result.settings


def test_a_plug_in_of_the_first_release_is_not_taken_for_a_later_built_in(cli_here):
    """No plug-in could have the name of a built-in of that time, except `io` and `hosts`."""
    tree = STORED.model_dump(mode="json", exclude={"plug_ins"})
    metric = {"benchmark": "io", "name": "throughput", "unit": "samples/s", "value": 42}
    tree |= {"benchmarks": ["io"], "metrics": [metric], "checks": []}
    Path("old.json").write_text(json.dumps(tree))
    assert list(trainmark.load("old.json").plug_ins) == ["io"]
    assert cli_here("report", "old.json").code == 0
    assert "trainmark run io " in Path("old.html").read_text(encoding="utf-8")
