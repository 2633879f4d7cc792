"""Real signals, sent to the command or to one of its ranks while the second of two benchmarks runs."""

import os
import signal
from pathlib import Path

import pytest
from support import MODELS, wait_for

import trainmark

pytestmark = pytest.mark.ranks


@pytest.fixture
def running(start):
    def running(*words):
        model = f"model={MODELS}:announces_itself"
        command = start(
            "-m",
            "trainmark",
            "run",
            "memory",
            "sustained",
            model,
            "--device",
            "cpu",
            "-n",
            "2",
            "duration=10min",
            "-o",
            "r",
            *words,
        )
        wait_for(lambda: Path("pid-0").exists() and Path("pid-1").exists())
        assert len(command.family()) == 4  # the command, the fork server and two ranks
        return command, int(Path("pid-1").read_text())

    return running


def saved(status):
    result = trainmark.load("r")
    assert result.status == status and not result.meets_requirements
    assert len(result.select("peak_memory")) == 2
    assert status == "running" or f"RUN {status.upper()}" in Path("r/report.html").read_text()
    return result


@pytest.mark.parametrize(("number", "reason"), [(signal.SIGKILL, "SIGKILL"), (signal.SIGSTOP, "silent")])
def test_a_lost_rank_ends_the_run(running, number, reason):
    command, pid = running("--timeout", "8s")
    os.kill(pid, number)
    assert command.finish().code == 3
    [error] = saved("failed").errors
    assert (error.benchmark, error.rank, error.phase) == ("sustained", 1, "training at 2 ranks")
    assert "rank 1 failed while training" in command.err and reason in command.err


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupt_saves_what_finished(running, number, code):
    command, _ = running()
    command.process.send_signal(number)
    assert command.finish().code == code
    assert saved("interrupted").errors == []
    assert "Traceback" not in command.err and "INTERRUPTED" in command.out


def test_an_interrupt_during_start_up(start):
    command = start("-m", "trainmark", "validate", "--device", "emulated")
    wait_for(lambda: len(command.family()) > 1)
    command.process.send_signal(signal.SIGINT)
    assert command.finish().code == 130
    assert "Traceback" not in command.err


def test_ranks_end_by_themselves_when_the_command_is_killed(running):
    command, pid = running()
    os.kill(pid, signal.SIGSTOP)
    command.process.kill()
    assert wait_for(lambda: not command.family(), within_s=30)
    saved("running")
