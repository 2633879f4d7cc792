"""`trainmark profile` on two hosts that share no folder and no clock."""

import sys

import pytest
from hosts import Hosts
from profiles import DDP, finding, kinds, spent
from support import TINY_WORDS

import trainmark

pytestmark = pytest.mark.root

PROFILE = [sys.executable, "-m", "trainmark", "profile", "--overwrite", "-o", "run"]
SLOW_HOST = [DDP, "--steps", 8, "--slow-rank", 0.2]
MEETING = {"MASTER_ADDR": "node0", "MASTER_PORT": "29511", "GLOO_SOCKET_IFNAME": "eth0"}


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("profiled"), 2) as hosts:
        yield hosts


@pytest.fixture
def run(start, hosts):
    def run(*commands, codes=None):
        started = [start(*each, python=False, env=MEETING) for each in commands]
        said = "".join(each.finish().err for each in started)
        assert [each.code for each in started] == (codes or [0] * len(started)), said
        assert not hosts.path(1, "run").exists()
        return trainmark.load(hosts.path(0, "run")), started

    return run


def by_hand(hosts, rank, *words):
    return [*hosts.on(rank), f"RANK={rank}", "WORLD_SIZE=2", *words]


def with_profile(words, prefix):
    """Put the command before the launcher, and behind the words that enter a host."""
    return [*prefix, *PROFILE, "--", *words[len(prefix) :]]


@pytest.mark.parametrize("launcher", ["srun", "torchrun", "open_mpi"])
def test_one_result_names_the_slow_host(hosts, run, launcher):
    if launcher == "srun":
        commands = [[*hosts.slurm(2), *PROFILE, "--", "srun", "-N2", "-n2", sys.executable, *SLOW_HOST]]
    elif launcher == "torchrun":
        each_host = enumerate(hosts.torchrun([1, 1]))
        commands = [with_profile([*words[:-2], *SLOW_HOST], hosts.on(number)) for number, words in each_host]
    else:
        passed = [word for name in MEETING for word in ("-x", name)]
        commands = [
            with_profile(
                [*hosts.open_mpi("node0,node1", 2), *passed, sys.executable, *SLOW_HOST], hosts.on(0)
            )
        ]
    result, started = run(*commands)
    assert [each.name for each in result.system.hosts] == ["node0", "node1"] and result.unknown == []
    assert finding(result, "slow_rank").hosts == ["node1"] and "drain node1" in result.findings[0].message
    assert launcher != "torchrun" or "The command on node0 has the result" in started[1].err


def test_a_rank_that_does_not_report_is_named(hosts, run):
    job = [sys.executable, DDP, "--steps", 3]
    result, _ = run(by_hand(hosts, 0, *PROFILE, *job), by_hand(hosts, 1, *job))
    assert "rank 1 did not report" in result.unknown[0].message and not spent(result, 1)


def test_a_hang_on_another_host_is_named_and_ended(hosts, run):
    job = [sys.executable, DDP, "--fault", "sleep"]
    first = by_hand(hosts, 0, *PROFILE, "--timeout", 8, "--kill-on-hang", *job)
    result, _ = run(first, by_hand(hosts, 1, *PROFILE, *job), codes=[-15, -15])
    assert finding(result, "hang").hosts == ["node1"]


def test_a_shaped_link_is_measured_and_held_against_the_clusters_rates(hosts, run, start):
    for number in (0, 1):
        hosts.shape(number, "100mbit")
    collectives = ["-m", "trainmark", "run", "collectives", *TINY_WORDS[:2], "ops=all_reduce", "min_size=1M"]
    collectives += [
        "max_size=2M",
        "steps=3",
        "warmup=1",
        "--exit-zero",
        "--no-report",
        "-o",
        hosts.shared / "rates",
    ]
    for each in [
        start(*by_hand(hosts, rank, sys.executable, *collectives), python=False, env=MEETING)
        for rank in (0, 1)
    ]:
        assert each.finish().code == 0, each.err
    job = [*PROFILE, "--from", hosts.shared / "rates", sys.executable, DDP, "--steps", 8, "--width", 750]
    gradient_bytes = 4 * (750 * 750 + 4 * 750 + 1)
    for megabits, verdict in ((100, "only large"), (30, "is slow for this cluster")):
        for number in (0, 1):
            hosts.shape(number, f"{megabits}mbit")
        result, _ = run(*(by_hand(hosts, rank, *job) for rank in (0, 1)))
        assert kinds(result)[0] == "loss_to_communication" and verdict in result.findings[0].message
    # Of two ranks, each sends the size of the gradients. TCP's payload is 95.6% of the link's rate.
    link_s, measured_s = 8 * gradient_bytes / (0.956 * 30e6 / 8), spent(result, 0)["communication"]
    print(f"communication took {measured_s:.2f} s, and the link needs {link_s:.2f} s")
    assert measured_s == pytest.approx(link_s, rel=0.1)
