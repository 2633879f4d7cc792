"""Four hosts whose links are shaped to known rates."""

import itertools
from xml.etree import ElementTree

import pytest
from forecasts import forecast, values
from hosts import Hosts
from joined import joined
from support import ROOT, Command

import trainmark
from trainmark.cli import measuring

pytestmark = [pytest.mark.root, pytest.mark.alone]

RATE = 400e6 / 8
LLM = {"model": "llm", "ranks": 4, "batch_size": 1, "step_time": "50ms", "steps": 1, "warmup": 1}
LLM |= {"llm.layers": 2, "llm.vocab": 64, "parallel.tp": 2, "strategy": "fsdp"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("network"), 4) as hosts, joined(hosts, range(4)) as run:
        yield hosts, run


@pytest.fixture
def network(cluster):
    yield cluster
    for number in range(4):
        cluster[0].shape(number, None)


def named(result):
    return [(each.kind, each.hosts, each.cause) for each in result.findings]


def test_with_no_throttle_none_is_named(network):
    result = network[1]("links", link_size="1MiB")
    pairs = {(each.labels["source"], each.labels["target"]) for each in result.select("link_bandwidth")}
    assert pairs == set(itertools.permutations(range(4), 2)) and len(result.select("link_latency")) == 12
    assert named(result) == []


def test_bus_bandwidth_is_the_rate_of_a_shaped_link(network):
    hosts, run = network
    for number in (0, 1):
        hosts.shape(number, "200mbit")
    result = run("collectives", ranks=2, ops="all_reduce", min_size="8MiB", max_size="8MiB", warmup=1)
    assert 0.85 <= result.metric("bus_bandwidth").value / 25e6 <= 1
    sent = result.metric("host_send_bandwidth", host="node1", during="collectives").value
    assert 0.3 < sent / 25e6 < 1.05


def test_a_throttled_host_is_named(network, capsys):
    hosts, run = network
    hosts.shape(2, "400mbit")
    result = run("links", link_size="2MiB")
    assert named(result) == [("slow_host", ["node2"], "communication")] and result.findings[0].ranks == [2]
    for target in (0, 1, 3):
        assert 0.7 <= result.metric("link_bandwidth", source=2, target=target).value / RATE <= 1.05
    measuring.show(result, as_json=False)
    printed = " ".join(capsys.readouterr().out.split())
    assert "Host node2 is slow sending to 3 of 3 peers" in printed and "node0 node1 node2 node3" in printed


def test_a_throttled_cable_is_named_also_by_a_run_that_trains(network):
    hosts, run = network
    hosts.shape(1, "400mbit", towards=3)
    result = run("gradient-sync", ranks=4, steps=2, warmup=2, step_time="5ms", tensor_dims=[32, 32])
    assert named(result) == [("slow_link", ["node1", "node3"], "communication")]
    assert result.findings[0].slower_by > 1


def test_a_host_at_three_quarters_fails_the_run_and_the_gate_in_any_order(network, cli_here):
    hosts, run = network
    for number in range(4):
        hosts.shape(number, "400mbit")
    healthy = run("links", link_size="2MiB")
    assert healthy.verdict == "pass"
    hosts.shape(2, "300mbit")
    words = ["run", "links", "link_size=2MiB", "-o", slow := hosts.shared / "reordered"]
    commands = [Command([*each, *words], python=False) for each in hosts.by_hand([0, 2, 3, 1])]
    done = [each.finish() for each in commands]
    assert done[0].code == 1 and done[0].out.startswith("FAIL  Host node2 is slow")
    assert trainmark.load(slow).findings[0].slower_by == pytest.approx(1 / 3, abs=0.08)
    assert (
        "node2"
        in ElementTree.fromstring(cli_here("report", slow, "--format", "junit").out).find(".//failure").text
    )
    for baseline in (healthy.folder, ROOT / "tests" / "data" / "links-1"):
        compared = cli_here("compare", baseline, slow)
        assert compared.code == 1 and "node2" in compared.out.splitlines()[0]


@pytest.mark.parametrize(("axis", "peer"), [("tp", 1), ("dp", 2)])
def test_one_slow_link_shows_under_its_axis_although_the_other_ranks_wait_on_another(network, axis, peer):
    hosts, run = network
    hosts.shape(0, "40mbit" if axis == "tp" else "200mbit", towards=peer)
    result = run("breakdown", **LLM, sequence_length=384)
    spent_s = {each.labels["part"]: each.value for each in result.select("time_spent")}
    assert spent_s[axis] > 0.75 * (sum(spent_s.values()) - spent_s["compute"]), spent_s
    [finding] = result.findings
    assert finding.kind == f"loss_to_{axis}" and f"The group of ranks 0 and {peer} " in finding.message


def test_message_bytes_are_what_the_kernel_counts(network):
    hosts, run = network
    before = hosts.sent_bytes(3)
    result = run("breakdown", **LLM, **{"llm.experts": 2, "parallel.ep": 2, "sequence_length": 2048})
    # Every group has two ranks. On Gloo, a reduce-scatter sends as much as an all-reduce.
    factors = {"all_reduce": 1, "reduce_scatter": 1, "all_gather": 0.5, "all_to_all": 0.5}
    sent = result.select("message_bytes")
    assert {each.labels["op"] for each in sent} == factors.keys()
    step_bytes = sum(each.value * factors[each.labels["op"]] for each in sent)
    assert hosts.sent_bytes(3) - before == pytest.approx(2 * step_bytes, rel=0.05)


def test_a_plan_forecasts_a_step_from_the_collectives_of_shaped_links(network):
    hosts, run = network
    for number in range(4):
        hosts.shape(number, "100mbit")
    timed = run("collectives", ranks=4, ops="all_reduce", min_size="1MiB", max_size="1MiB", steps=5, warmup=1)
    job = {"model": "llm", "batch_size": 1, "step_time": "200ms", "llm.layers": 2, "llm.vocab": 64}
    step_s = run("breakdown", ranks=4, steps=2, warmup=1, **job).metric("step_time").value
    blind, fitted = (
        values(forecast({"ranks": 4}, device="emulated", from_runs=runs, **job))[0]
        for runs in ([], timed.folder)
    )
    assert blind < step_s / 3
    assert fitted == pytest.approx(step_s, rel=0.25)
