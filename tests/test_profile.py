"""Losses that are planted in unchanged scripts, against the times that those scripts measure themselves."""

import json
import os
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest
import torch
from profiles import DDP, SCRIPTS, TWO_RANKS, finding, kinds, printed, profiled, spent
from support import ROOT, program, wait_for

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
    trainmark.profile(list(map(str, [*TWO_RANKS, *SHORT])), out="healthy")
    compared = cli_here("compare", "healthy", "run")
    assert compared.code == 1 and "Rank 1 on" in compared.out
    followed = trainmark.history("run", "healthy")
    assert len(followed.runs) == 2 and not followed.left_out


@pytest.mark.alone
def test_a_healthy_job_has_no_finding_and_its_parts_add_up_to_its_time(cli):
    begun = time.time()
    done = profiled(
        cli, program("torchrun"), "--standalone", "--nproc-per-node=2", DDP, "--compute", 0.15, "--steps", 12
    )
    result = done.result
    assert (result.findings, result.unknown, result.status) == ([], [], "complete")
    for rank, own in done.printed.items():
        parts = spent(result, rank)
        assert sum(parts.values()) == pytest.approx(result.elapsed_s, rel=0.02)
        # Start-up is what remains of the wall time, so the script's own clock has to confirm it.
        assert parts["startup"] == pytest.approx(own["began"] - result.started.timestamp(), abs=0.15)
        assert 11 * result.metric("step_time").value == pytest.approx(own["after_first_step"], rel=0.02)
    assert result.elapsed_s < time.time() - begun


def test_the_results_are_bit_identical_in_an_environment_without_trainmark(cli, start):
    venv.create("bare", symlinks=True)
    [packages] = Path("bare").glob("lib/*/site-packages")
    (packages / "torch.pth").write_text(
        str(Path(torch.__file__).parent.parent)
    )  # its .pth files are not read
    assert subprocess.run(["bare/bin/python", "-c", "import trainmark.api"], capture_output=True).returncode
    job = [
        "bare/bin/python",
        DDP,
        "--fork",
        "--steps",
        9,
        "--compute",
        0,
        "--accumulate",
        3,
        "--two-optimizers",
    ]
    job += ["--width", 2000, "--workers", 1]
    plain = start(*job, python=False).finish()
    done = profiled(cli, *job, options=["--json"])
    assert {rank: own["losses"] for rank, own in printed(done.err).items()} == {
        rank: own["losses"] for rank, own in printed(plain.out).items()
    }
    assert (
        len(printed(plain.out)) == 2
        and "USDT" not in done.err
        and json.loads(done.out)["status"] == "complete"
    )
    assert done.result.metric("steps").value == 9
    gradient_bytes = 4 * (2000 * 2000 + 4 * 2000 + 1)
    assert done.result.metric("message_bytes", op="all_reduce").value == 3 * gradient_bytes
    assert "reduced 3 times in a step" in finding(done.result, "loss_to_communication").message


def test_the_features_of_torch_work_and_print_as_without_it(cli, start):
    script = SCRIPTS / "torch_features.py"
    plain = start(script).finish()
    done = profiled(cli, sys.executable, script, code=1)
    assert done.out == plain.out and done.result.metric("steps").value == 15
    assert plain.err[plain.err.index("Traceback") :] in done.err


@pytest.mark.parametrize(
    ("framework", "ranks", "launcher"),
    [
        ("trainer", 1, ["python"]),
        ("accelerate", 1, ["accelerate", "launch", "--cpu"]),
        ("lightning", 2, ["python"]),
    ],
)
def test_a_slow_loader_is_found_under_a_framework(cli, framework, ranks, launcher):
    done = profiled(cli, program(launcher[0]), *launcher[1:], SCRIPTS / "frameworks.py", framework, ranks)
    assert kinds(done.result)[0] == "loss_to_data" and done.result.metric("steps").value == 6
    for rank in range(ranks):
        parts = spent(done.result, rank)
        assert parts["data"] == pytest.approx(done.printed[rank]["data"], rel=0.1)
        assert parts["evaluation"] >= 0.1 and parts["checkpoint"] > 0


def test_garbage_collection_and_other_code_are_named(cli):
    plant = ["--garbage", 10**6, "--every", 3, "--other", 0.03, "--compute", 0.01, "--steps", 13]
    done = profiled(cli, sys.executable, DDP, *plant)
    assert "About every 3 steps" in (stall := finding(done.result, "periodic_stall").message)
    assert "garbage collection" in stall
    assert done.result.metric("gc_time").value == pytest.approx(done.printed[0]["gc"], rel=0.1)


def test_slow_code_of_the_script_is_named_by_its_line(cli):
    done = profiled(cli, sys.executable, DDP, "--other", 0.15, "--compute", 0.01, "--steps", 10)
    line = next(
        number for number, text in enumerate(DDP.read_text().splitlines(), 1) if "for logging" in text
    )
    assert f"ddp.py:{line} " in finding(done.result, "loss_to_other").message


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (
            ["--fault", "skip", "--barrier"],
            ["waits in barrier for rank 1", "skipped it", "loss = model(batch)"],
        ),
        (["--fault", "sleep"], ["waits in DDP's broadcast for rank 1", "in misbehave"]),
    ],
)
def test_a_hang_is_named_while_the_job_goes_on(start, fault, words):
    job = start("-m", "trainmark", "profile", "-o", "run", "--timeout", 3, "--", *TWO_RANKS, *fault)
    wait_for(
        lambda: (
            Path("run/result.json").exists() and all(each in said(trainmark.load("run")) for each in words)
        )
    )
    result = trainmark.load("run")
    assert result.status == "running" and finding(result, "hang").ranks == [1]
    assert result.metric("steps").value == 3 and words[0] in job.output()[1]
    assert float(said(result).split("stood still for ")[1].split()[0]) < 3 + 3
    job.process.kill()  # the ranks outlive the command, and the result stays whole
    job.process.wait()
    ranks = wait_for(lambda: len(family := job.family()) == 2 and family)
    for each in ranks:
        each.send_signal(signal.SIGKILL)
    assert "hang" in kinds(trainmark.load("run"))


def said(result):
    return " ".join(each.message for each in result.findings)


def test_a_hang_is_ended_on_request(cli):
    options = ["--timeout", 3, "--kill-on-hang"]
    done = profiled(cli, sys.executable, DDP, "--fault", "sleep", options=options, code=-signal.SIGTERM)
    assert done.result.status == "failed" and "in misbehave" in finding(done.result, "hang").message


def test_a_pause_that_ends_is_only_a_note(cli):
    done = profiled(cli, sys.executable, DDP, "--fault", "pause", "--steps", 4, options=["--timeout", 2])
    assert "hang" not in kinds(done.result) and "and then went on" in " ".join(done.result.warnings)


def test_the_job_goes_on_if_the_timers_fail(cli):
    sabotage = "sys.modules['_trainmark_attach.ledger'].Ledger.advance = None"
    job = (
        f"import runpy, sys, torch; {sabotage}; sys.argv[1:] = ['--steps', '3']; runpy.run_path({str(DDP)!r})"
    )
    done = profiled(cli, sys.executable, "-c", job)
    assert len(done.printed[0]["losses"]) == 3 and done.result.findings == []
    assert "TypeError" in " ".join(each.message for each in done.result.unknown)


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
