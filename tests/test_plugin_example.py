"""The example benchmarks in the docs, taken from the pages themselves and run on real ranks."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest
from support import ROOT

import trainmark
from trainmark.analysis.verdicts import Conditions

pytestmark = pytest.mark.ranks

# With this many barriers, a stall cannot stretch the confidence interval down to the strict limit.
RUN = ("run", "barrier", "barrier.repeat=1000", "-n", "2", "--device", "cpu")


def example_files(page):
    """Return the code blocks whose first line is a comment with a file's name."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return dict(re.findall(r"^```\w+\n# ([\w/.]+)\n(.*?)^```", text, re.S | re.M))


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Lay out the example package as pip would install it, and return its metadata folder."""
    files, site = example_files("plugins.md"), tmp_path / "site"
    (info := site / "my_plug_ins-1.dist-info").mkdir(parents=True)
    groups = tomllib.loads(files.pop("pyproject.toml"))["project"]["entry-points"]
    for name, code in files.items():
        (site / name).write_text(code)
    lines = (f"[{group}]\n{name} = {where}\n" for group in groups for name, where in groups[group].items())
    (info / "entry_points.txt").write_text("".join(lines))
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-plug-ins\nVersion: 1\n")
    monkeypatch.syspath_prepend(site)
    return info


def copy_slower(folder, copy, factor):
    result = json.loads(Path(folder, "result.json").read_text())
    for metric in result["metrics"]:
        if metric["name"] == "barrier_time":
            metric["value"] *= factor
            metric["ci95"] = [end * factor for end in metric["ci95"]]
    shutil.copytree(folder, copy)
    Path(copy, "result.json").write_text(json.dumps(result))


def test_the_plug_in_meets_its_target_draws_its_chart_and_is_compared(installed, cli_here):
    done = cli_here(*RUN, "-o", "usual")
    assert done.code == 0, done.out + done.err
    assert re.search(r"Barrier time .*< 100 ms +PASS", done.out)
    result = trainmark.load("usual")
    check = result.check("barrier_time")
    assert (check.benchmark, check.verdict, check.target) == ("barrier", "pass", 0.1)
    assert result.metric("barrier_time", ranks=2).stats.count == 1000
    figures = re.findall(r"<figure.*?</figure>", Path("usual/report.html").read_text(encoding="utf-8"), re.S)
    assert any("Barrier time by world size" in each and "<svg" in each for each in figures)

    def compare(baseline, run):
        done = cli_here("compare", baseline, run, "--json")
        [change] = (each for each in json.loads(done.out)["changes"] if each["name"] == "barrier_time")
        return done.code, change["verdict"]

    copy_slower("usual", "slower", 10**6)  # no stall of this host makes so much noise
    assert compare("usual", "slower") == (1, "regression")
    assert compare("slower", "usual") == (0, "improvement")
    shutil.rmtree(installed)  # the result has the declaration, so the plug-in is no longer needed
    assert compare("usual", "slower") == (1, "regression")


@pytest.mark.usefixtures("installed")
def test_the_plug_in_misses_a_stricter_limit(cli_here, monkeypatch):
    monkeypatch.setattr(Conditions, "excuse", lambda *_: None)  # or other tests' load makes it inconclusive
    done = cli_here(*RUN, "targets.barrier_time=1us", "-o", "strict")
    assert done.code == 1, done.out + done.err
    check = trainmark.load("strict").check("barrier_time")
    assert (check.verdict, check.target) == ("fail", 1e-6)


def test_a_built_in_needs_only_its_folder_and_a_line_in_the_registry(tmp_path, cli):
    package = tmp_path / "src" / "trainmark"
    shutil.copytree(ROOT / "src" / "trainmark", package)
    (package / "benchmarks" / "matmul").mkdir(exist_ok=True)  # a reader may have followed the page
    for name, code in {"benchmarks/matmul/__init__.py": "", **example_files("contributing.md")}.items():
        (package / name).write_text(code)
    registry = package / "registry.py"
    registry.write_text(registry.read_text().replace("RUNNABLE = (", 'RUNNABLE = ("matmul",', 1))
    env = {"PYTHONPATH": str(package.parent)}
    assert "matmul.side=256" in cli("run", "matmul", "--help", env=env).out
    assert "matmul.side" not in cli("validate", "--help", env=env).out  # which would refuse the key
    words = ("run", "matmul", "-n", "2", "--device", "cpu", "matmul.side=32", "targets.matmul_time=2s")
    done = cli(*words, "-o", "r", env=env)
    assert done.code == 0, done.out + done.err
    check = trainmark.load("r").check("matmul_time")
    assert (check.verdict, check.target) == ("pass", 2.0)
    assert "Matrix product by rank" in Path("r/report.html").read_text(encoding="utf-8")
