"""The debug log of the supervisor and its ranks, and the module names that the cluster holds as text."""

import functools
import importlib.util
import logging
import os
import re
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import wait_for
from users import train

import trainmark
from trainmark import RankError
from trainmark.cluster import spawner
from trainmark.cluster.executor import JobExecutor
from trainmark.cluster.worker import waits

pytestmark = pytest.mark.ranks

launch = functools.partial(trainmark.launch, device="cpu")
PLUG_IN = "trainmark.mine"


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "trainmark")
    return caplog


def test_every_file_that_marks_a_collective_exists():
    homes = {"torch": torch, "trainmark": trainmark}
    for part in (*waits._WAITING_FILES, waits._COLLECTIVES_FILE, *waits._SYNCHRONIZING_FILES):
        package, _, rest = part.partition("/")
        assert Path(homes[package].__file__).parent.joinpath(rest).exists(), part


def test_every_module_that_a_fork_server_imports_exists():
    for name in (*spawner.TRAINING_LIBRARIES, *spawner.LOADING_LIBRARIES):
        assert importlib.util.find_spec(name), name


def test_a_job_is_logged_from_the_fork_server_to_the_reaping(log, monkeypatch):
    def work(_):
        return os.getpid(), os.getppid(), os.environ["MASTER_PORT"]

    monkeypatch.setenv("PRIVATE", "in the environment")
    found = launch(work, "in an argument", ranks=2)
    for rank, (pid, server, port) in enumerate(found):
        expected = [
            f"Fork server {server} imports .*torch._dynamo",
            "Attempt 1 to launch .*work",
            "at world size 2",
            f"TCPStore listens on port {port}",
            f"rank {rank} forked as pid {pid} on {socket.gethostname()}",
            f"rank {rank} is joining the process group",
            f"rank {rank}: joined the process group on cpu, with gloo",
            f"rank {rank} is running",
            f"rank {rank} returned",
            "Finished reaping",
        ]
        assert re.search(".*".join(expected), log.text, re.DOTALL), log.text
    assert "in the environment" not in log.text and "in an argument" not in log.text


def test_a_phase_is_logged_once_and_a_partials_arguments_never(log):
    def work(secret, rank):
        for step in range(50):
            rank.progress("counting", step / 50)

    JobExecutor(False, 60).run(functools.partial(work, "in an argument"), ranks=1)
    assert log.messages.count("rank 0 is counting") == 1 and "in an argument" not in log.text


def test_a_killed_rank_is_logged_with_its_last_words_and_the_evidence(log):
    def work():
        dist.barrier()
        if dist.get_rank() == 1:
            logging.getLogger(PLUG_IN).debug("about to %s", "die")
            os.kill(os.getpid(), signal.SIGKILL)
        threading.Event().wait()

    with pytest.raises(RankError, match="SIGKILL"):
        launch(work, ranks=2)
    assert {"rank 1: about to die", "rank 1 exited with code -9"} <= {*log.messages}
    assert "Detected that rank 1 failed while running: it was killed by SIGKILL" in log.text
    assert re.search(r"rank 0 at the failure: silent for [\d.]+ s, no progress for .*'running'", log.text)


def test_an_exception_is_logged_with_its_traceback(log):
    def work():
        raise ValueError("planted")

    with pytest.raises(RankError):
        launch(work, ranks=1)
    [raised] = [each for each in log.messages if each.startswith("rank 0 raised ValueError: planted")]
    assert "Traceback" in raised and ", in work" in raised


def test_a_record_that_is_read_only_at_the_reaping_keeps_its_time(log):
    def work(_):
        logging.getLogger(PLUG_IN).warning("%r", time.time())
        Path("logged").touch()

    with JobExecutor(False, 60).start(work, ranks=1):
        wait_for(Path("logged").exists)
        reaping_at = time.time() + 0.5
        time.sleep(0.5)
    [record] = [each for each in log.records if each.name == PLUG_IN]
    assert float(record.getMessage().removeprefix("rank 0: ")) - 0.01 < record.created < reaping_at - 0.25
    assert record.levelno == logging.WARNING and record.msecs == pytest.approx(record.created % 1 * 1000)


@pytest.mark.parametrize("rank_has_a_handler", [False, True])
@pytest.mark.parametrize("level", [logging.WARNING, logging.DEBUG])
def test_a_ranks_warning_is_shown_once(caplog, capfd, level, rank_has_a_handler):
    def work():
        if rank_has_a_handler:
            logging.basicConfig()
        logging.getLogger("trainmark").warning("take care")
        logging.getLogger(PLUG_IN).debug("a detail")

    caplog.set_level(level, "trainmark")
    launch(work, ranks=1)
    printed = capfd.readouterr().err
    if level == logging.DEBUG:
        assert (caplog.text.count("rank 0: take care"), caplog.text.count("rank 0: a detail")) == (1, 1)
        assert "take care" not in printed and "a detail" not in printed
    else:
        assert printed.count("take care") == 1 and "a detail" not in printed and caplog.records == []


def test_a_ranks_child_prints_its_warning_and_a_bad_record_ends_nothing(log, capfd):
    def work():
        if (child := os.fork()) == 0:
            logging.getLogger(PLUG_IN).warning("from a child")
            os._exit(0)
        os.waitpid(child, 0)
        logging.getLogger(PLUG_IN).debug("%d", "no number")
        logging.getLogger(PLUG_IN).debug("%s cannot be pickled", threading.Lock())
        return "done"

    assert launch(work, ranks=1) == ["done"]
    printed = capfd.readouterr().err
    assert printed.count("from a child") == 1 and "Logging error" in printed
    assert "from a child" not in log.text and "cannot be pickled" in log.text


def test_a_restart_is_logged_and_so_is_the_ranks_resuming(log):
    def die_once(_, step):
        if (step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (2, "0"):
            os.kill(os.getpid(), signal.SIGKILL)

    launch(lambda: train(4, die_once, checkpoint_every=0), ranks=1)
    assert re.search("Starting again on 1 rank.*Attempt 2 to launch", log.text, re.DOTALL)
    assert log.text.count("rank 0: Resuming after step 2") == 1


# The fork server of rank 1 finds this as its sitecustomize too, so all of "that host" is 1,000 s ahead.
OTHER_CLOCK = """
import os, time
if os.environ["RANK"] == "1":
    time.monotonic = lambda real=time.monotonic: real() + 1000
"""
UNDER_A_LAUNCHER = """
import logging, os, sys, time
from trainmark.cluster.executor import JobExecutor
from trainmark.cluster.launchers.agent import serve_supervisor
from trainmark.core.launch_env import find_launch_env
from trainmark.cluster.launchers.launched import LaunchedCluster

def work(worker):
    logging.getLogger("trainmark.mine").debug("it is %r", time.time())

if (env := find_launch_env(os.environ)).rank:
    sys.exit(serve_supervisor(env, 120))
logging.basicConfig(format="%(created)f %(message)s")
logging.getLogger("trainmark").setLevel(logging.DEBUG)
with LaunchedCluster(env, 120) as cluster:
    cluster.gather()
    cluster.prepare(())
    JobExecutor(False, 120, cluster=cluster, group=False).run(work, ranks=2)
    cluster.exit_code = 7
"""


def test_under_a_launcher_the_joining_is_logged_and_the_other_hosts_times_are_right(start, tmp_path):
    Path("sitecustomize.py").write_text(OTHER_CLOCK)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TRAINMARK_SECRET": "the job's secret",
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
    }
    first, second = (start("-c", UNDER_A_LAUNCHER, env=shared | {"RANK": rank}) for rank in "01")
    said = first.finish().err
    assert (first.code, second.finish().code, second.err) == (0, 7, ""), said
    assert f"Under RANK and WORLD_SIZE, rank 0 listens at 127.0.0.1, port {port}" in said
    assert "rank 1 has joined from" in said and "Sending exit code 7" in said and "secret" not in said
    offset_s = re.search(r"rank 1 .* at 127.0.0.1, with a clock offset of (\S+) s", said)[1]
    assert float(offset_s) == pytest.approx(-1000, abs=5)
    logged_at, made_at = re.search(r"(\S+) rank 1: it is (\S+)", said).groups()
    assert float(logged_at) == pytest.approx(float(made_at), abs=5)
