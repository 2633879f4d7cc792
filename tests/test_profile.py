"""Losses that are planted in unchanged scripts, against the times that those scripts measure themselves."""

import json
import os
import sys
from pathlib import Path

import pytest
from profiles import DDP, SCRIPTS, TWO_RANKS, finding, kinds, profiled, spent
from support import ROOT, program

import trainmark

pytestmark = pytest.mark.ranks

SHORT = ["--steps", 10, "--compute", 0.1]


@pytest.mark.parametrize(
    ("plant", "part", "remedy"),
    [
        (["--data", 0.2, "--fsdp"], "data", "num_workers from 0 to"),
        (["--save", 1], "checkpoint", "Save less often"),
        (["--evaluate", 1], "evaluation", "Evaluate less often"),
    ],
)
def test_a_planted_loss_is_the_biggest_and_is_measured_on_every_rank(cli, plant, part, remedy):
    done = profiled(cli, *TWO_RANKS, *SHORT, *plant)
    assert kinds(done.result)[0] == f"loss_to_{part}" and "slow_rank" not in kinds(done.result)
    assert remedy in done.result.findings[0].message
    for rank in (0, 1):  # only rank 0 saves, and rank 1's wait for that is no fault of the network
        assert spent(done.result, rank)[part] == pytest.approx(done.printed[0][part], rel=0.1)
    assert done.result.metric("steps").value == 10


def test_a_slow_rank_is_named_and_every_command_takes_the_result(cli, cli_here):
    done = profiled(cli, *TWO_RANKS, *SHORT, "--slow-rank", 0.2)
    result, planted_s = done.result, done.printed[1]["slow_rank"]
    slow = finding(result, "slow_rank")
    assert kinds(result)[0] == "loss_to_compute"
    assert (slow.ranks, slow.hosts, slow.cause) == ([1], [os.uname().nodename], "compute")
    assert spent(result, 0)["compute"] == pytest.approx(spent(result, 1)["compute"], rel=0.1)
    work_s = [result.metric("step_work", rank=rank).value for rank in (0, 1)]
    assert work_s[1] - work_s[0] == pytest.approx(planted_s / 10, rel=0.1)
    assert " ".join(done.err.split()).index("times as fast") < 200

    events = json.loads(cli_here("report", "run", "--format", "trace").out)["traceEvents"]
    steps = [each for each in events if each["name"] == "step"]
    assert len(steps) == 20 and steps[-1]["args"]["compute_ms"] >= 300
    for kind in ("html", "markdown", "csv", "junit", "prometheus"):
        assert cli_here("report", "run", "--format", kind).code == 0
    assert "Rank 1 on" in Path("run/report.html").read_text()
    trainmark.profile(list(map(str, [*TWO_RANKS, *SHORT[2:], "--steps", 4])), out="healthy")
    compared = cli_here("compare", "healthy", "run")
    assert compared.code == 1 and "Rank 1 on" in compared.out
    followed = trainmark.history("run", "healthy")
    assert len(followed.runs) == 2 and not followed.left_out


@pytest.mark.alone
def test_a_healthy_job_has_no_finding_and_its_parts_add_up_to_its_time(cli):
    torchrun = [program("torchrun"), "--standalone", "--nproc-per-node=2"]
    stamped = ["sh", "-c", 'date +%s.%N > begun; exec "$@"', "sh", *torchrun]
    done = profiled(cli, *stamped, DDP, "--compute", 0.15, "--steps", 12)
    begun = float(Path("begun").read_text())
    result = done.result
    assert (result.findings, result.unknown, result.status) == ([], [], "complete")
    for rank, own in done.printed.items():
        parts = spent(result, rank)
        assert sum(parts.values()) == pytest.approx(result.elapsed_s, rel=0.02)
        # Start-up is what remains of the wall time, so the script's own clock has to confirm it.
        assert parts["startup"] == pytest.approx(own["began"] - begun, rel=0.02, abs=0.15)
        assert 11 * result.metric("step_time").value == pytest.approx(own["after_first_step"], rel=0.02)


def test_garbage_collection_and_other_code_are_named(cli):
    plant = ["--garbage", 10**6, "--every", 3, "--other", 0.03, "--compute", 0.01, "--steps", 13]
    done = profiled(cli, sys.executable, DDP, *plant)
    assert "About every 3 steps" in (stall := finding(done.result, "periodic_stall").message)
    assert "garbage collection" in stall
    assert done.result.metric("gc_time").value == pytest.approx(done.printed[0]["gc"], rel=0.1)


@pytest.mark.parametrize(("mode", "data_s"), [("runs_ahead", 0.0), ("reads_loss", 0.05)])
def test_on_a_gpu_the_time_is_charged_to_the_part_that_queued_it(cli, mode, data_s):
    """Host timers would see no compute in either case, and a slow loader in both."""
    stand_in = {"PYTHONPATH": str(ROOT / "tests" / "gpu_stand_in")}
    script = SCRIPTS / "queued_gpu.py"
    result = profiled(cli, sys.executable, script, mode, env=stand_in).result
    step_s = result.metric("step_time").value
    parts_s = {each.labels["part"]: each.value * step_s for each in result.select("time_share")}
    assert result.system.device == "cuda" and result.system.hosts[0].gpus[0].name == "Stand-in GPU"
    assert parts_s["compute"] == pytest.approx(0.1, rel=0.1) and parts_s["optimizer"] == pytest.approx(
        0.02, rel=0.1
    )
    assert parts_s["data"] >= data_s and ("loss_to_data" in kinds(result)) == bool(data_s)
