import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from support import wait_for

import trainmark
from trainmark import RankError, UsageError
from trainmark.cluster.base import Cluster
from trainmark.cluster.executor import JobExecutor

pytestmark = pytest.mark.ranks


def launch(*args, **options):
    return trainmark.launch(*args, device="cpu", **options)


def total(offset=0):
    value = torch.tensor(float(dist.get_rank() + offset))
    dist.all_reduce(value)
    return int(value)


def note_pid():
    Path(f"pid-{dist.get_rank()}").write_text(str(os.getpid()))
    dist.barrier()


def living():
    pids = [int(file.read_text()) for file in Path().glob("pid-*")]
    assert pids
    return [pid for pid in pids if psutil.pid_exists(pid)]


def test_ranks_get_torchruns_variables_and_a_working_group():
    def report(offset):
        return [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")], total(
            offset
        )

    expected = [([str(rank), str(rank), "3", "127.0.0.1"], 33) for rank in range(3)]
    assert launch(report, 10, ranks=3) == expected


def test_values_come_in_rank_order_however_large():
    def block():
        time.sleep(0.2 if dist.get_rank() == 0 else 0)
        return torch.full((20_000_000,), dist.get_rank(), dtype=torch.int32)

    assert [(len(each), int(each.min()), int(each.max())) for each in launch(block, ranks=2)] == [
        (20_000_000, 0, 0),
        (20_000_000, 1, 1),
    ]


def test_every_socket_is_on_loopback():
    def addresses():
        total()
        processes = [psutil.Process(), psutil.Process().parent().parent()]
        return {
            (each.laddr.ip, each.status)
            for process in processes
            for each in process.net_connections("tcp")
            if process is processes[0] or each.laddr.port == int(os.environ["MASTER_PORT"])
        }

    found = set().union(*launch(addresses, ranks=2))
    assert ("127.0.0.1", "LISTEN") in found
    assert {address.removeprefix("::ffff:") for address, _ in found} == {"127.0.0.1"}


def test_many_jobs_leak_neither_files_nor_threads():
    launch(total, ranks=2)
    me = psutil.Process()
    before = me.num_fds(), me.num_threads()
    assert [launch(total, job, ranks=2) for job in range(10)] == [[2 * job + 1] * 2 for job in range(10)]
    assert me.num_fds() <= before[0] + 2 and me.num_threads() <= before[1] + 2


def test_jobs_can_run_side_by_side():
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda job: launch(total, job, ranks=2), range(3))) == [[1, 1], [3, 3], [5, 5]]


def test_ranks_see_the_present_environment_and_folder(monkeypatch):
    launch(total, ranks=1)
    monkeypatch.setenv("SET_LATER", "yes")
    assert launch(lambda: (os.environ["SET_LATER"], Path.cwd()), ranks=1) == [("yes", Path.cwd())]


def test_ranks_do_not_share_random_numbers():
    assert len(set(launch(lambda: float(torch.rand(())), ranks=3))) == 3


def test_the_first_to_raise_is_named_with_its_traceback():
    def work():
        note_pid()
        if dist.get_rank() == 2:
            raise ValueError("planted")
        total()

    with pytest.raises(RankError) as failure:
        launch(work, ranks=3)
    assert failure.value.rank == 2
    assert 'raise ValueError("planted")' in str(failure.value)
    assert living() == []


@pytest.mark.idle
@pytest.mark.parametrize(
    ("end", "reason"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (lambda: os._exit(0), "exited with code 0"),
        (lambda: sys.exit(3), "SystemExit"),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), "silent"),
        (lambda: threading.Event().wait(), "progress|waiting"),
    ],
)
def test_a_dead_or_silent_rank_is_named_and_not_its_peers(end, reason):
    def work():
        note_pid()
        if dist.get_rank() == 1:
            time.sleep(0.2)
            end()
        total()

    with pytest.raises(RankError, match=reason) as failure:
        launch(work, ranks=3, timeout=4)
    assert failure.value.rank == 1
    assert living() == []


@pytest.mark.idle
def test_a_rank_that_skips_a_collective_is_named():
    with pytest.raises(RankError, match="it returned, and left rank 0 waiting") as failure:
        launch(lambda: dist.get_rank() or total(), ranks=2, timeout=4)
    assert failure.value.rank == 1


@pytest.mark.idle
def test_the_timeout_does_not_limit_a_job_that_works():
    def work():
        for _ in range(50):
            time.sleep(0.1)
        return total()

    assert launch(work, ranks=2, timeout=3) == [1, 1]


def test_a_ranks_own_children_end_with_it():
    [pid] = launch(lambda: subprocess.Popen(["sleep", "600"]).pid, ranks=1)

    def gone():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_for(gone, within_s=20)


def test_what_cannot_be_sent_is_explained():
    with pytest.raises(UsageError, match="cannot be sent"):
        launch(print, threading.Lock(), ranks=1)
    with pytest.raises(RankError, match="returning its value"):
        launch(lambda: threading.Lock(), ranks=1)
    with pytest.raises(UsageError, match="ranks=0"):
        launch(total, ranks=0)


PROGRAM = """
import torch, torch.distributed as dist, trainmark
OFFSET = 5
def work(scale):
    value = torch.tensor(scale * dist.get_rank() + OFFSET)
    dist.all_reduce(value)
    return int(value)
print("got", trainmark.launch(work, 10, ranks=2, device="cpu"))
"""


def test_from_a_script_without_a_main_guard(start):
    Path("job.py").write_text(PROGRAM)
    done = start("job.py").finish()
    assert (done.code, done.out) == (0, "got [20, 20]\n"), done.err


SWEEP = """
import os, pathlib, time, psutil
from trainmark.cluster.executor import JobExecutor
from trainmark.cluster.base import Cluster

def wait(rank):
    while not pathlib.Path("swept").exists():
        time.sleep(0.05)
    return "finished"

(cluster := Cluster()).prepare(())
with JobExecutor(False, 120, cluster=cluster, group=False).start(wait, ranks=1) as job:
    del cluster
    for threads in range(2, 12):
        os.environ["OMP_NUM_THREADS"] = str(threads)
        Cluster().prepare(())
    print(len(psutil.Process().children()))
    pathlib.Path("swept").touch()
    print(job.wait(None, None))
del job
print(len(psutil.Process().children()))
"""


def test_a_sweep_of_settings_keeps_four_fork_servers_and_the_one_in_use(start):
    done = start("-c", SWEEP).finish()
    assert (done.code, done.out.split()) == (0, ["5", "['finished']", "4"]), done.err


def test_from_a_notebook():
    manager = pytest.importorskip("jupyter_client.manager")
    kernel = manager.KernelManager(transport="ipc", ip="kernel")
    kernel.start_kernel()
    client = kernel.client()
    messages = []
    try:
        client.start_channels()
        client.wait_for_ready(120)
        reply = client.execute_interactive(PROGRAM, timeout=200, output_hook=messages.append)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert "got [20, 20]" in "".join(message["content"].get("text", "") for message in messages)


@pytest.mark.idle
def test_a_rank_that_is_slow_to_die_is_still_the_one_named(monkeypatch):
    """As on a GPU, where a killed process's sockets close well before it is gone."""
    monkeypatch.setattr("trainmark.cluster.channel._CHUNK_BYTES", 16)  # the news of its exit comes in pieces

    def work():
        dist.barrier()
        if dist.get_rank() == 1:
            os.execvp("sh", ["sh", "-c", "touch dying; sleep 1.5; kill -9 $$"])
        while not os.path.exists("dying"):  # noqa: PTH110
            time.sleep(0.02)
        time.sleep(0.3)
        raise ConnectionError("the peer went away")

    with pytest.raises(RankError, match="SIGKILL") as failure:
        launch(work, ranks=2)
    assert failure.value.rank == 1


@pytest.mark.alone
def test_work_on_another_thread_is_progress():
    def spin():
        end = time.monotonic() + 5
        while time.monotonic() < end:
            pass
        return "done"

    assert launch(lambda: ThreadPoolExecutor(1).submit(spin).result(), ranks=1, timeout=3) == ["done"]


@pytest.mark.parametrize("ranks", [2, 5])
def test_no_rank_leaves_the_step_barrier_before_the_last_has_come(ranks):
    def step(rank):
        marks = []
        for late in range(2 * ranks):
            time.sleep(0.02 * (rank.index == late % ranks))
            came = time.monotonic()
            rank.barrier()
            marks.append((came, time.monotonic()))
        return marks

    for marks in zip(*JobExecutor(False, 60).run(step, ranks=ranks), strict=True):
        assert max(came for came, _ in marks) <= min(left for _, left in marks)


def test_a_rank_whose_host_drops_the_connection_is_lost():
    class TwoHosts(Cluster):
        def layout(self, ranks):
            return (1,) * ranks

    def kill_the_fork_server(rank):
        dist.barrier()
        if rank.index == 1:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)

    executor = JobExecutor(False, 60, cluster=TwoHosts())
    server = executor.cluster.agent.fork_server
    with pytest.raises(RankError, match="its host has dropped the connection") as caught:
        executor.run(kill_the_fork_server, ranks=2)
    assert caught.value.lost
    wait_for(lambda: not server.alive)  # so that the next test gets a new one
