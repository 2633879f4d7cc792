"""What a rehearsal concludes from its times: the cause of its loss, and the bounds with their assumptions."""

import math
from pathlib import Path

import pytest
from reports import DATA, text_of
from rich.console import Console
from support import TINY

import trainmark
from trainmark import UsageError
from trainmark.benchmarks.rehearsal import losses, metrics
from trainmark.benchmarks.rehearsal.breakdown import TimeBreakdown
from trainmark.benchmarks.rehearsal.projection import projections
from trainmark.benchmarks.rehearsal.settings import Options
from trainmark.core.result import Metric, Unknown
from trainmark.report import terminal

MTBF_S = 260 * 86400 / 128


def in_terminal(result):
    with (console := Console(width=100)).capture() as capture:
        console.print(terminal.render(result, 100))
    return capture.get()


def measured(failures=2, checkpoint_s=0.5):
    """Steps that are 80% compute, checkpoints of 1 GiB, and restarts of 3 s."""
    spent_s = dict.fromkeys(metrics.PARTS, 0.0) | {"compute": 80, "data": 20, "recovery": 3 * failures}
    yield from (metrics.TIME_SPENT.metric(seconds, {"part": part}) for part, seconds in spent_s.items())
    yield metrics.WALL_TIME.metric(sum(spent_s.values()))
    yield metrics.FAILURES.metric(failures)
    yield metrics.KEPT_STEPS.metric(1000)
    if checkpoint_s:
        yield metrics.CHECKPOINT_TIME.metric(checkpoint_s)
        yield metrics.CHECKPOINT_BYTES.metric(2**30)


def project(run, **larger):
    """Return the goodput of each job at an interval of 600 s, and what is unknown."""
    found = list(projections(Options(mtbf=1000, projection=larger), list(run), 600))
    goodputs = {
        each.labels["job"]: each.value
        for each in found
        if isinstance(each, Metric)
        and each.name == "projected_goodput"
        and each.labels.get("interval") != "recommended"
    }
    return goodputs, [each.message for each in found if isinstance(each, Unknown)]


def formula(share, checkpoint_s, restart_s, mtbf_s=MTBF_S):
    return pytest.approx(share * 600 / ((mtbf_s + restart_s) * math.expm1((600 + checkpoint_s) / mtbf_s)))


@pytest.mark.parametrize(
    ("larger", "costs"),
    [
        ({}, (0.8, 0.5, 3)),
        ({"restart_time": "20min"}, (0.8, 0.5, 1200)),
        ({"restart_time": 0}, (0.8, 0.5, 0)),
        ({"checkpoint_time": "90s"}, (0.8, 90, 3)),
        ({"checkpoint_size": "100GiB"}, (0.8, 50, 3)),
        ({"checkpoint_size": "100GiB", "checkpoint_time": 7}, (0.8, 7, 3)),
        ({"compute_share": "60%"}, (0.6, 0.5, 3)),
    ],
)
def test_a_cost_that_is_set_changes_the_larger_job_alone(larger, costs):
    goodputs, unknown = project(measured(), **larger)
    assert goodputs["larger"] == formula(*costs) and not unknown
    assert goodputs["long"] == formula(0.8, 0.5, 3, mtbf_s=1000)


@pytest.mark.parametrize(
    ("run", "key", "jobs"),
    [({"failures": 0}, "restart_time", {"rehearsed"}), ({"checkpoint_s": None}, "checkpoint_time", set())],
)
def test_a_cost_that_was_not_measured_is_not_taken_for_zero(run, key, jobs):
    goodputs, [unknown] = project(measured(**run))
    assert set(goodputs) == jobs and f"projection.{key}" in unknown
    goodputs, unknown = project(measured(**run), **{key: 30})
    assert set(goodputs) == jobs | {"larger"} and not unknown


def loss(best_interval_s=None, ranks=2, **spent_s):
    breakdown = TimeBreakdown(ranks)
    breakdown.spent_s |= spent_s | {"compute": 100 - sum(spent_s.values())}
    breakdown._reached_at, breakdown.steps, breakdown.intervals_s = 100, 500, [5.0]
    return losses.main_loss(breakdown, best_interval_s, drops_cache=False)


def test_only_a_part_that_accounts_for_most_of_the_loss_is_its_cause():
    found = loss(data=21, checkpoint=10, redo=9)
    assert found.kind == "loss_to_data" and "21.0% of the time, is waiting for data" in found.message
    found = loss(data=16, checkpoint=14, redo=10)
    assert found.kind == "loss_to_several" and found.message.startswith("No single cause")
    assert "waiting for data 40%, writing checkpoints 35%, work that was lost" in found.message


def test_the_advice_does_not_contradict_the_run():
    assert "less often" in loss(9, checkpoint=20).message
    assert "less often" not in loss(2, checkpoint=20).message
    assert "more often" in loss(2, redo=20).message
    assert "more often" not in loss(9, redo=20).message
    assert "rank" not in loss(ranks=1, communication=20).message
    assert "cache" not in loss(other=20).message


def test_every_report_of_a_stored_rehearsal_gives_the_bound_with_its_costs(cli_here):
    run = DATA / "reports" / "rehearsal"
    assert cli_here("report", run, "-o", "page.html").code == 0
    shown = in_terminal(trainmark.load(run))
    for text in (
        shown,
        cli_here("report", run, "--format", "markdown").out,
        text_of(Path("page.html").read_text()),
    ):
        words = " ".join(text.split())
        assert "The upper bound on its goodput is then 71.4%, against 67.6%" in words
        assert "checkpoints of 16 MiB that take 57.6 ms (rehearsed), restarts that take 277 ms" in words
        assert "set projection.checkpoint_time, projection.restart_time" in words
        assert "PASS Goodput" not in words


@pytest.mark.ranks
def test_without_a_failure_the_restart_is_unknown_and_the_set_one_is_assumed():
    job = {"ranks": 1, "duration": "1s", "checkpoint_every": "10ms", "mtbf": None}
    result = trainmark.run("rehearsal", **TINY | job | {"projection.restart_time": "10min"})
    assert not result.select("restart_time") and "restart_time" in {each.name for each in result.unknown}
    assert len(result.select("projected_goodput", job="larger", bound="upper")) == 2
    assert any("did not check a restart" in each for each in result.scope)
    assert "restarts that take 10 min (set)" in " ".join(in_terminal(result).split())


@pytest.mark.parametrize("key", ["checkpoint_time", "checkpoint_size", "compute_share"])
def test_a_cost_that_cannot_be_is_refused(key):
    with pytest.raises(UsageError, match=f"projection.{key}"):
        trainmark.run("rehearsal", **{f"projection.{key}": 0})
