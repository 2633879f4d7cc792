"""A job that hangs or pauses under `trainmark profile`."""

import sys
from pathlib import Path

import pytest
from profiles import DDP, TWO_RANKS, finding, kinds, profiled
from support import signal_all, wait_for

import trainmark

pytestmark = pytest.mark.ranks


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
    signal_all(ranks)
    assert "hang" in kinds(trainmark.load("run"))


def said(result):
    return " ".join(each.message for each in result.findings)


def test_a_pause_that_ends_is_only_a_note(cli):
    done = profiled(cli, sys.executable, DDP, "--fault", "pause", "--steps", 4, options=["--timeout", 2])
    assert "hang" not in kinds(done.result) and "and then went on" in " ".join(done.result.warnings)
    assert "in misbehave (" in finding(done.result, "loss_to_other").message  # the line was sampled
