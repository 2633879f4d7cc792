"""PASS means that nothing which the run found is wrong."""

import os
import signal
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import TINY, wait_for

import trainmark
from trainmark.analysis.verdicts import Conditions
from trainmark.core.result import Finding
from trainmark.runner.judging import Judge
from trainmark.runner.plan import plan_benchmarks
from trainmark.runner.suspension import SuspensionWatch

SMALL = ("--device", "emulated", "-n", "2", "tensor_dims=[16,16]", "warmup=2")


@pytest.mark.ranks
def test_a_slow_rank_fails_a_run_that_meets_its_targets(cli_here):
    planted = (
        "step_time=40ms",
        "steps=4",
        "inject.slow_rank=1",
        "inject.slow_by=2",
        "targets.scaling_efficiency=1%",
    )
    done = cli_here("run", "scaling", *SMALL, *planted, "-o", "r")
    result = trainmark.load("r")
    assert done.code == 1 and result.check("peers").verdict == "fail"
    assert done.out.startswith("FAIL") and "Rank 1 on" in done.out.splitlines()[0]
    assert "Not covered: GPUs and their links; the network between hosts; storage." in result.scope
    junit = ElementTree.fromstring(cli_here("report", "r", "--format", "junit").out)
    assert "ank 1 on" in junit.find(".//testcase[@name='peers']/failure").get("message")


@pytest.mark.ranks
def test_a_rank_within_the_tolerance_is_a_note():
    planted = {"step_time": "40ms", "inject": {"slow_rank": 1, "slow_by": 2}, "tolerance": "90%"}
    result = trainmark.run("scaling", ranks=2, steps=4, warmup=2, **TINY | planted)
    assert result.check("peers").verdict == "pass" and result.findings == []
    assert any("Rank 1 on" in each and "within the tolerance of 90%" in each for each in result.warnings)


@pytest.mark.parametrize(
    ("finding", "other_cores", "verdicts"),
    [
        (Finding(kind="gpu_throttling", hosts=["a"], message="Hot."), 2, ["fail"]),
        (Finding(kind="throughput_drift", slower_by=0.3, message="It fell."), 0, ["fail"]),
        (Finding(kind="throughput_drift", slower_by=0.3, message="It fell."), 2, ["inconclusive"]),
        (Finding(kind="throughput_drift", slower_by=0.07, message="It fell."), 0, []),
    ],
)
def test_slowing_down_under_load_does_not_pass(finding, other_cores, verdicts):
    plan = plan_benchmarks(["sustained"], {"device": "emulated"}, None, quick=False)
    judge = Judge(plan, [], [finding], {"sustained": Conditions(2, 2, other_cores)}, ["sustained"])
    assert [each.verdict for each in judge.all_checks([])] == verdicts


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("benchmark", "words"),
    [
        ("rehearsal", ("duration=5s", "mtbf=2s", "checkpoint_every=1s")),
        ("gradient-sync", ("steps=12", "targets.communication_overhead=90%")),
    ],
)
def test_a_suspended_run_is_inconclusive_and_says_why(start, cli_here, benchmark, words):
    command = start("-m", "trainmark", "run", benchmark, *SMALL, *words, "-o", "r")
    wait_for(Path("r/result.json").exists)
    os.kill(command.process.pid, signal.SIGSTOP)
    time.sleep(2)
    os.kill(command.process.pid, signal.SIGCONT)
    done, result = command.finish(), trainmark.load("r")
    assert done.code == 4 and "suspended" in done.out.splitlines()[0]
    assert benchmark in result.check("not_suspended").reason and result.findings == []
    assert {each.verdict for each in result.checks if each.value is not None} <= {"inconclusive"}
    compared = cli_here("compare", "r", "r")
    assert compared.code == 4 and "was suspended" in compared.out


@pytest.mark.slow
def test_a_thread_that_keeps_the_interpreter_busy_is_no_suspension():
    def hold_the_gil(count):
        start = time.monotonic()
        sum(range(count))
        return time.monotonic() - start

    watch, count = SuspensionWatch((noticed := []).append), 10**7
    while (took_s := hold_the_gil(count)) < 1.3:
        count = int(count * 1.6 / took_s)
    watch.poll()
    watch.close()
    assert noticed == []


@pytest.mark.ranks
def test_a_balanced_batch_does_not_hide_a_slow_rank():
    planted = {"step_time": "60ms", "inject": {"slow_rank": 1, "slow_by": 2}, "balance": "speed"}
    result = trainmark.run("gradient-sync", ranks=2, steps=3, warmup=2, **TINY | planted)
    assert result.check("peers").verdict == "fail" and "Rank 1" in result.check("peers").headline


@pytest.mark.ranks
def test_ranks_that_were_not_compared_are_unknown():
    result = trainmark.run("gradient-sync", ranks=2, steps=2, warmup=2, **TINY)
    assert any(each.name == "peers" and "fewer than 5" in each.message for each in result.unknown)


@pytest.mark.ranks
def test_a_run_in_which_most_ranks_are_slow_does_not_pass():
    Path("net.py").write_text(
        "import os, time, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, inputs):\n"
        "        time.sleep(0.02 if os.environ['RANK'] == '1' else 0.15)\n"
        "        return super().forward(inputs)\n"
        "def build(batch):\n"
        "    return Net(2, 2), (torch.ones(batch, 2),)\n"
    )
    result = trainmark.run("scaling", model="net.py:build", device="cpu", ranks=[3], steps=4, warmup=1)
    assert result.check("peers").verdict != "pass"
    assert result.findings or "slower than rank 1" in result.check("peers").cause
