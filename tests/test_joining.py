"""Processes with a launcher's variables, on this host: they join, or soon say why they cannot."""

import os
import re
import signal
import socket
import sys
import threading
from pathlib import Path

import pytest
from support import program, wait_for

import trainmark
from trainmark.cluster import node_agent
from trainmark.cluster.base import Cluster

pytestmark = pytest.mark.ranks

# Stands in for the name server and for the host's name, so that no query leaves this host.
STAND_IN = """
import os, socket, time

def gethostbyname(name):
    if name == "silent":
        time.sleep(1000)
    if name in ("127.0.0.1", "localhost") or os.path.exists(f"resolves-{name}"):
        return "127.0.0.1"
    if name == "elsewhere":
        return "192.0.2.200"
    raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

socket.gethostbyname = gethostbyname
socket.gethostname = lambda: os.environ.get("HOST", "here")
"""
IO = ["io", "default", "reader.data_loader=synthetic", "workflow.generate_data=false", "train.epochs=1"]
IO += ["train.computation_time=0", "evaluation.eval_time=0"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture
def rank(start, tmp_path, monkeypatch):
    """Starts one process of a job of two, with more variables given as keywords."""
    Path("sitecustomize.py").write_text(STAND_IN)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    shared["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])

    def rank(index, *arguments, timeout=50, **variables):
        env = {name: str(value) for name, value in (shared | {"RANK": index} | variables).items()}
        return start("-m", "trainmark", *(arguments or IO), "--no-report", "--timeout", timeout, env=env)

    return rank


def gave_up_early(command, reason):
    said = " ".join(command.finish().err.split())
    assert command.code == 3 and reason in said and "Traceback" not in said, said
    assert float(re.search(r"within (\S+) s", said)[1]) < 50


def test_processes_of_pals_join_once_they_know_their_number(start):
    # Each has a subshell of its own for a parent, as under a launcher that forks twice.
    script = 'for r in 0 1; do (PALS_RANKID=$r PALS_LOCAL_SIZE=2 "$@"; echo "exit $?") & done; wait'
    command = ["sh", "-c", script, "sh", program("trainmark"), *IO, "--exit-zero", "--no-report", "-o", "out"]
    refused = start(*command, python=False).finish()
    assert refused.out.count("exit 2") == refused.err.count("set WORLD_SIZE") == 2
    joined = start(*command, python=False, env={"WORLD_SIZE": "2"}).finish()
    result = trainmark.load("out")
    assert joined.out.count("exit 0") == 2 and (result.system.launcher, result.settings["ranks"]) == (
        "PALS",
        2,
    )


def test_the_pods_of_a_pytorchjob_wait_for_the_masters_name(rank):
    pod = {"MASTER_ADDR": "job-master-0", "PET_NNODES": 2, "PET_NPROC_PER_NODE": "auto"}
    asked = [*IO, "--exit-zero", "-o", "out"]
    master, worker = (rank(index, *asked, **pod) for index in (0, 1))
    wait_for(lambda: "job-master-0 does not resolve" in worker.output()[1])
    Path("resolves-job-master-0").touch()
    assert (master.finish().code, worker.finish().code) == (0, 0), master.err + worker.err
    assert trainmark.load("out").settings["ranks"] == 2


def test_an_address_that_cannot_work_does_not_cost_the_timeout(rank):
    cases = [
        (1, {"MASTER_ADDR": "typo"}, "typo does not resolve"),
        (0, {"MASTER_ADDR": "typo"}, "typo does not resolve"),
        (0, {"MASTER_ADDR": "elsewhere"}, "elsewhere is not an address of here"),
        (1, {"LOCAL_WORLD_SIZE": 1}, "127.0.0.1 is a loopback address, and the job has several hosts"),
        (0, {"LOCAL_WORLD_SIZE": 1}, "127.0.0.1 is a loopback address, and the job has several hosts"),
    ]
    started = [
        (rank(index, *IO, "-o", f"out{number}", MASTER_PORT=free_port(), **variables), reason)
        for number, (index, variables, reason) in enumerate(cases)
    ]
    for command, reason in started:
        gave_up_early(command, reason)


@pytest.mark.parametrize("address", ["gpu01:29500", "gpu[01-04]", "a..b", "::1"])
def test_a_malformed_address_is_refused(rank, address):
    done = rank(1, MASTER_ADDR=address).finish()
    assert done.code == 2 and f"MASTER_ADDR={address} is " in done.err


def test_a_port_in_use_ends_every_process_early(rank):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        first, second = (rank(index, MASTER_PORT=taken.getsockname()[1]) for index in (0, 1))
        gave_up_early(second, "another program holds the port")
        assert first.finish().code == 3 and "rank 0 cannot listen on port" in first.err


def test_a_process_with_another_secret_learns_why_even_if_it_is_more_patient_than_rank_0(rank):
    for command in (rank(0), rank(1, timeout=56, TRAINMARK_SECRET="x")):
        gave_up_early(command, "another TRAINMARK_SECRET")


def test_a_name_server_that_does_not_answer_is_given_up(rank):
    for command in [rank(index, MASTER_ADDR="silent", timeout=1) for index in (0, 1)]:
        assert command.finish().code == 3 and "the name server has not answered" in " ".join(
            command.err.split()
        )


def test_a_process_that_comes_after_a_misfit_learns_of_the_refusal(rank):
    first = rank(0, *IO, "--verbose", WORLD_SIZE=3, timeout=1000)
    second = rank(1, *IO, "--verbose", "--exit-zero", WORLD_SIZE=3, timeout=1000)
    wait_for(lambda: "rank 1 has joined" in first.output()[1])
    third = rank(2, *IO, "--verbose", WORLD_SIZE=3, timeout=1000)
    assert [each.finish().code for each in (first, second, third)] == [2, 2, 2]
    assert "--exit-zero in place of nothing" in first.err and "could not start the job" in third.err


@pytest.mark.parametrize(
    ("variables", "named", "host"),
    [
        ({"SLURM_JOB_NODELIST": "gpu[07-08]"}, "No rank came from gpu08, which SLURM_JOB_NODELIST", "gpu08"),
        ({"SLURM_JOB_NODELIST": "ib[1-2]"}, "SLURM_JOB_NODELIST lists ib1 and ib2", None),
        ({"MASTER_ADDR": "job-master-0.ns", "PET_NNODES": 2}, "from job-worker-0", "job-worker-0"),
    ],
)
def test_a_host_that_never_joins_is_named_in_a_saved_result(rank, variables, named, host):
    done = rank(0, *IO, "-o", "out", timeout=1, HOST="gpu07.example", **variables).finish()
    result = trainmark.load("out")
    [error] = result.errors
    assert (done.code, result.status, result.metrics) == (3, "failed", []) and result.verdict != "pass"
    assert named in error.message and "Only rank 0 on gpu07.example joined" in error.message
    assert (error.rank, error.host) == (1, host) and "rank 1 never joined" in done.err
    assert [(each.name, each.ranks) for each in result.system.hosts] == [("gpu07.example", 1)]


def test_a_failed_launch_does_not_replace_a_result(rank):
    rank(0, *IO, "-o", "out", timeout=1).finish()
    before = Path("out/result.json").read_bytes()
    done = rank(0, *IO, "-o", "out", timeout=1).finish()
    assert done.code == 3 and "rank 1 never joined" in done.err and "No result was saved" in done.err
    assert Path("out/result.json").read_bytes() == before


def test_a_process_that_freezes_after_joining_is_given_up(rank):
    asked = [*IO, "--verbose", "-o", "out"]
    first, second = (rank(index, *asked, WORLD_SIZE=3, timeout=10) for index in (0, 1))
    wait_for(lambda: "rank 1 has joined" in first.output()[1])
    second.process.send_signal(signal.SIGSTOP)
    third = rank(2, *asked, WORLD_SIZE=3, timeout=10)
    codes = [first.finish().code, third.finish().code]
    second.process.send_signal(signal.SIGCONT)
    assert [*codes, second.finish().code] == [3, 3, 3]
    assert "rank 1 on here is gone or frozen" in trainmark.load("out").errors[0].message


def test_the_supervisor_gives_up_on_its_own_host_too(monkeypatch):
    monkeypatch.setattr(node_agent, "MIN_ANSWER_S", 0)
    cluster, release = Cluster(node_agent.NodeAgent(0.5)), threading.Event()
    try:
        with pytest.raises(trainmark.RunError, match=r"a file system of .* has not answered"):
            cluster.on_hosts(1, release.wait)
        assert cluster.ask_reachable([0], node_agent.NodeAgent.call, release.wait) == {}
    finally:
        release.set()
