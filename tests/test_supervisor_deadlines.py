"""What the supervisor itself waits for has a deadline, which a suspension does not use up."""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from support import signal_all, wait_for

from trainmark import RankError, RunError
from trainmark.cluster import job, spawner
from trainmark.cluster.base import Cluster
from trainmark.cluster.executor import JobExecutor
from trainmark.cluster.host import facts

pytestmark = pytest.mark.ranks

_PTRACE_SEIZE, _WAIT_FOR_ANY_CHILD = 0x4206, 0x40000000


def executor(timeout_s, **options):
    """Its fork server imports no torch, and is its own."""
    spawner._cached_server.cache_clear()
    (cluster := Cluster()).prepare(())
    return JobExecutor(False, timeout_s, cluster=cluster, group=False, **options)


def find_pid():
    return lambda _: os.getpid()  # it is sent by value, so that the rank does not import this file


@pytest.fixture(autouse=True)
def _short_deadlines(monkeypatch):
    for name in ("_MIN_START_TIMEOUT_S", "_MIN_REAP_TIMEOUT_S"):
        monkeypatch.setattr(job, name, 1.0)


@pytest.fixture
def modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name, text: (tmp_path / f"{name}.py").write_text(text)


def test_a_fork_server_that_hangs_is_given_up_and_replaced(modules):
    mended = Path("mended").absolute()
    modules("polling", f"import os, time\nwhile not os.path.exists({str(mended)!r}):\n    time.sleep(0.001)")
    hanging = executor(3, preload=["polling"])
    with pytest.raises(RunError, match="has made no progress for 3"):
        hanging.run(find_pid(), ranks=2)
    mended.touch()
    assert len(set(hanging.run(find_pid(), ranks=2))) == 2


@pytest.mark.parametrize("at_start", [True, False])
def test_imports_may_take_longer_than_the_timeout_while_they_go_on(modules, at_start):
    for number in range(9):
        modules(f"slow{number}", "import time\ntime.sleep(0.5)" + f"\nimport slow{number + 1}" * (number < 8))
    slow = executor(3, preload=[] if at_start else ["slow0"])
    if at_start:
        slow.cluster.prepare(("slow0",))
    assert len(set(slow.run(find_pid(), ranks=2))) == 2


def test_a_rank_that_cannot_be_reaped_holds_up_neither_its_peers_nor_the_next_job(caplog):
    """Its parent cannot reap a process before its tracer has, just as it cannot one in state D."""
    jobs = executor(3)
    with jobs.start(find_pid(), ranks=2) as running:
        stuck, peer = running.wait()
        assert ctypes.CDLL(None).ptrace(_PTRACE_SEIZE, stuck, 0, 0) == 0
    try:
        assert "The end of rank 0 was not reported" in caplog.text and not psutil.pid_exists(peer)
        assert len(jobs.run(find_pid(), ranks=1)) == 1
    finally:
        os.waitpid(stuck, _WAIT_FOR_ANY_CHILD)
    wait_for(lambda: not psutil.pid_exists(stuck), within_s=20)


def test_a_supervisor_that_is_often_held_up_still_keeps_the_deadline():
    slowed = executor(2, on_heartbeat=lambda _: time.sleep(0.7))
    with pytest.raises(RankError, match="no progress"):
        slowed.run(lambda _: threading.Event().wait(), ranks=1)


SUSPENDED = """
import pathlib, time
from trainmark.cluster.base import Cluster
from trainmark.cluster.executor import JobExecutor

def work(rank):
    with rank.extend_timeout(3):
        pathlib.Path(f"ready{rank.index}").touch()
        for _ in range(42):
            time.sleep(0.1)

def show(_):
    if pathlib.Path("ready1").exists() and not pathlib.Path("showing").exists():
        pathlib.Path("showing").touch()
        time.sleep(0.3)

(cluster := Cluster()).prepare(())
JobExecutor(False, 3, cluster=cluster, group=False, on_heartbeat=show).run(work, ranks=2)
"""


def test_a_suspended_job_goes_on(start):
    """As under `scontrol suspend`, which stops every process, here while the supervisor is not polling."""
    command = start("-c", SUSPENDED)
    wait_for(Path("showing").exists)
    family = [supervisor := psutil.Process(command.process.pid), *supervisor.children(recursive=True)]
    for number, pause_s in ((signal.SIGSTOP, 4), (signal.SIGCONT, 0)):
        signal_all(family, number)
        time.sleep(pause_s)
    assert command.finish().code == 0, command.err


def test_a_gpu_driver_that_hangs_is_named(monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(torch.cuda, "device_count", answered.wait)
    monkeypatch.setattr(facts, "_DRIVER_TIMEOUT_S", 0.5)
    monkeypatch.setattr("trainmark.core.stalls.SHORTEST_S", 0.5)
    with pytest.raises(RunError, match="the GPU driver has not answered"):
        facts.gpu_count()
    answered.set()
