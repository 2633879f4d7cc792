"""A user's training through lost ranks."""

import json
import os
import re
import signal
import tempfile
import time
from pathlib import Path

import pytest
from support import ROOT
from users import launch, train

from trainmark import RankError, RecoveryError
from trainmark.cluster.executor import JobExecutor
from trainmark.cluster.launch import _without_device

pytestmark = pytest.mark.ranks


def restarts():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def striking(victim, at, number=signal.SIGKILL, times=1):
    def strike(rank, step):
        if (rank, step) == (victim, at) and restarts() < times:
            os.kill(os.getpid(), number)

    return strike


@pytest.fixture(scope="module")
def undisturbed():
    return launch(train, 8, ranks=3)[0].losses


def test_the_example_in_the_docs(capfd, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    example = re.search(
        r"```python\n(.*?)```", (ROOT / "docs" / "guides" / "trainer.md").read_text(), re.DOTALL
    )[1]
    exec(example, names := {"__name__": "__main__"})  # noqa: S102
    assert re.findall(r"Back on (\d) ranks in", capfd.readouterr().out) == ["4", "3"]
    assert len(names["fewer"]) == 20 and names["fewer"][-1] < names["fewer"][0]
    assert list(tmp_path.glob("trainmark-*")) == []


@pytest.mark.parametrize(("every", "redone"), [(0, 3), ("1h", 8)])
def test_a_rank_killed_within_a_step_is_replaced_exactly(undisturbed, every, redone, caplog):
    found = launch(lambda: train(8, striking(0, at=5), checkpoint_every=every), ranks=3)
    assert found == [(undisturbed, redone)] * 3
    assert "rank 0 failed while running: it was killed by SIGKILL" in caplog.text


def test_a_frozen_rank_is_replaced(undisturbed):
    found = launch(lambda: train(8, striking(1, 5, signal.SIGSTOP), checkpoint_every=0), ranks=3, timeout=10)
    assert found == [(undisturbed, 3)] * 3


def test_a_job_shrinks_twice_at_the_same_global_batch():
    def strike(rank, step):
        if (rank, step, restarts()) in ((2, 2, 0), (0, 5, 1)):
            os._exit(1)

    [found] = launch(
        lambda: train(8, strike, by_sample=True, on_failure="shrink", checkpoint_every=0), ranks=3
    )
    assert found.losses == pytest.approx(train(8, by_sample=True).losses, rel=1e-5) and found.trained == 3


def test_each_staged_failure_kills_once_and_gives_its_own_time(undisturbed):
    def work():
        time.sleep(1 * (restarts() == 2))
        times_s = []

        def stage(trainer, step):
            times_s.extend(trainer.simulate_failure(rank) for rank in (0, 2) if step == 3)

        return train(8, None, stage, resumes=True), times_s, restarts()

    begun = time.monotonic()
    (losses, trained), times_s, count = launch(work, ranks=3)[1]
    assert (losses, trained, count) == (undisturbed[3:], 5, 2)
    assert times_s[0] > 0 and times_s[1] > 1 and sum(times_s) < time.monotonic() - begun


@pytest.mark.parametrize(
    ("policy", "error", "message"),
    [
        ("replace", RecoveryError, "3 restarts in a row .* rank 0 .* SIGKILL"),
        ("shrink", RecoveryError, "no rank is left"),
        ("stop", RankError, "rank 0 .* SIGKILL"),
    ],
)
def test_a_rank_that_always_dies_ends_the_job(policy, error, message):
    with pytest.raises(error, match=message):
        launch(lambda: train(4, striking(0, 2, times=99), on_failure=policy, checkpoint_every=0), ranks=1)


def test_losses_that_are_followed_by_progress_never_end_the_job():
    def work():
        return train(
            6, lambda _, step: step == restarts() < 5 and os._exit(1), checkpoint_every=0
        ), restarts()

    [(found, count)] = launch(work, ranks=1)
    assert (found.losses, count) == (pytest.approx(train(6).losses), 5)


def test_an_exception_is_not_tried_again(caplog):
    with pytest.raises(RankError, match="ZeroDivisionError"):
        launch(train, 2, lambda *_: 1 / 0, ranks=1)
    assert "Starting again" not in caplog.text


def test_shrinking_leaves_out_the_lost_ranks_gpu(monkeypatch):
    executor = JobExecutor(cuda=True, timeout_s=1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,8")
    assert _without_device(_without_device(executor, 1, 4), 1, 3).variables == {"CUDA_VISIBLE_DEVICES": "4,7"}


UNDER_TORCHRUN = """
import json, os, pathlib, signal, users

def strike(rank, step):
    if (rank, step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 5, "0"):
        os.kill(os.getpid(), signal.SIGKILL)

found = users.train(8, strike, checkpoints="saved", checkpoint_every=0)
pathlib.Path(f"found-{os.environ['RANK']}").write_text(json.dumps(found))
"""


def run_under_torchrun(start, script, restarts):
    Path("job.py").write_text(script)
    path = os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = start(
        *(
            "-m",
            "torch.distributed.run",
            *options,
            "--nproc-per-node=2",
            f"--max-restarts={restarts}",
            "job.py",
        ),
        env={"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"},
    ).finish()
    assert done.code == 0, done.err


def test_under_torchrun_it_resumes_from_its_last_checkpoint(start):
    run_under_torchrun(start, UNDER_TORCHRUN, restarts=1)
    assert json.loads(Path("found-1").read_text()) == [launch(train, 8, ranks=2)[0].losses, 3]


LATE_THREAD = """
import pathlib, threading, time, torch, trainmark, users

def linger(_):
    has_begun.set()
    end = time.monotonic() + 1
    while time.monotonic() < end:
        pass

trainer, has_begun = trainmark.Trainer(*users.make(), loss=users.error), threading.Event()
while trainer.rank and not pathlib.Path("planted").exists():
    time.sleep(0.01)
future = torch.distributed.all_reduce(torch.ones(1), async_op=True).get_future()
if trainer.rank == 0:
    future.then(linger)  # the collective cannot have ended yet, so a thread of Gloo runs this
    pathlib.Path("planted").touch()
    has_begun.wait()
future.wait()
"""


def test_a_thread_of_gloo_that_still_needs_python_does_not_abort_the_exit(start):
    run_under_torchrun(start, LATE_THREAD, restarts=0)
    assert Path("planted").exists()
