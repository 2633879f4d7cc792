"""`accept` on hosts that are network namespaces, each with two rails."""

import signal
import subprocess
import sys

import pytest
from hosts import Hosts
from support import Command, program, signal_all, wait_for

import trainmark

pytestmark = pytest.mark.root


def named(result):
    return sorted((each.kind, *each.hosts) for each in result.findings)


def finish(commands, hosts):
    try:
        commands[0].finish()
    finally:
        left = [process for each in commands for process in each.clean_up()]
    assert left == []
    result = trainmark.load(hosts.shared / "out")
    assert (commands[0].code, result.status) == (1, "complete"), commands[0].err
    return result, (hosts.shared / "out" / "drain.txt").read_text().split()


def has_begun(command, stage):
    wait_for(lambda: f"] {stage}" in command.output()[1])


@pytest.mark.alone
def test_one_run_names_four_faults_and_nothing_else(tmp_path):
    with Hosts(tmp_path, 6, rails=2) as hosts:
        for number in range(6):
            for rail in range(2):
                hosts.shape(number, "200mbit" if (number, rail) == (2, 1) else "400mbit", rail=rail)
        words = ["accept", "duration=3s", "inject.slow_rank=3", "inject.slow_by=0.5", "inject.corrupt_rank=8"]
        commands = [
            Command([*each, *words, "-o", hosts.shared / "out"], python=False)
            for each in hosts.by_hand([number for number in range(6) for _ in range(2)])
        ]
        has_begun(commands[0], "rails")
        signal_all(process for each in commands[10:] for process in each.family())
        result, drain = finish(commands, hosts)
    assert named(result) == [
        ("host_lost", "node5"),
        ("silent_corruption", "node4"),
        ("slow_adapter", "node2"),
        ("slow_device", "node1"),
    ]
    assert drain == ["node1", "node2", "node4", "node5"]
    assert commands[0].out.startswith("FAIL  Take out node1, node2, node4 and node5")
    assert all(each.cost > 0 for each in result.findings if each.kind.startswith("slow"))
    for rail, rate in enumerate((50e6, 25e6)):
        link = result.metric("link_bandwidth", source_host="node2", target_host="node0", rail=rail)
        assert link.value == pytest.approx(rate, rel=0.12)
    assert result.check("training").verdict == "pass"


def test_a_dead_rail_and_a_frozen_host_are_left_out_and_equally_slow_links_miss_the_floor(tmp_path):
    with Hosts(tmp_path, 4, rails=2) as hosts:
        for number in range(4):
            # After a pause the burst passes at once, so it must be small beside a message of 128 KiB.
            hosts.shape(number, "100mbit", rail=1, burst="8kb")
        hosts.shell(-1, "ip link set node2-1 nomaster")
        words = [
            "accept",
            "duration=1s",
            "--timeout",
            "15",
            "tolerance=100%",
            "targets.link_bandwidth=200mbit",
        ]
        commands = [
            Command(
                [*each[:-3], "GLOO_SOCKET_IFNAME=eth1", *each[-3:], *words, "-o", hosts.shared / "out"],
                python=False,
            )
            for each in hosts.by_hand(range(4))
        ]
        has_begun(commands[0], "devices")
        signal_all(frozen := commands[3].family(), signal.SIGSTOP)
        try:
            has_begun(commands[0], "rails")
        finally:
            signal_all(frozen)
        result, drain = finish(commands, hosts)
    assert (named(result), drain) == ([("host_lost", "node3"), ("link_down", "node2")], ["node2", "node3"])
    check = result.check("link_bandwidth")
    assert (
        check.verdict == "fail" and check.value < 13e6 < check.target and "below the floor" in check.headline
    )


def test_under_slurm_a_host_that_never_joins_is_drained_by_the_guides_command(tmp_path):
    topology = (
        "SwitchName=leaf0 Nodes=node[0-1]\nSwitchName=leaf1 Nodes=node2\nSwitchName=top Switches=leaf[0-1]\n"
    )
    with Hosts(tmp_path, 3) as hosts:
        slurm = hosts.slurm(3, topology)
        unless_node1 = ["sh", "-c", '[ "$SLURMD_NODENAME" != node1 ] && exec "$@"', "sh"]
        srun = [*slurm, program("srun"), "-N3", "--no-kill", "--kill-on-bad-exit=0", "--wait=0"]
        words = ["accept", "duration=200ms", "--timeout", "15", "tolerance=100%", "-o", hosts.shared / "out"]
        command = Command([*srun, *unless_node1, sys.executable, "-m", "trainmark", *words], python=False)
        result, drain = finish([command], hosts)
        assert (named(result), drain) == ([("host_absent", "node1")], ["node1"])
        assert [each.switch for each in result.system.hosts] == ["leaf0", "leaf1"]
        script = "xargs -r -I{} scontrol update nodename={} state=drain reason=trainmark <out/drain.txt"
        subprocess.run([*slurm, "sh", "-c", f"cd {hosts.shared}; {script}"], check=True)
        drained = subprocess.run(
            [*slurm, "sinfo", "-h", "-t", "drain", "-o", "%N"], capture_output=True, check=True
        )
        assert drained.stdout.split() == [b"node1"]
