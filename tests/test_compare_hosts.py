"""`compare` matches hosts and links by name, and a host or a link that has become slow is a regression."""

import csv
import io
import itertools
import json

import pytest
from saved_runs import STORED, figure, save
from support import ROOT

import trainmark
from trainmark.analysis import peers
from trainmark.benchmarks.common import link_findings
from trainmark.benchmarks.common.link_analysis import Lag, LinkTimes
from trainmark.benchmarks.common.link_findings import End
from trainmark.benchmarks.links.metrics import of_links
from trainmark.core.result import Check, Finding, Metric, Samples

# The first release wrote it, on four hosts that sent at 400 Mbit/s. It accused one link of its latency.
RELEASED = ROOT / "tests" / "data" / "links-1"
OLD = trainmark.load(RELEASED)
RATE = OLD.metric("median_link_bandwidth", source=None).value
THROTTLED = Check(
    name="steady_speed",
    verdict="fail",
    headline="GPUs are throttled on node3",
    hosts=["node3"],
    cause="It is hot.",
)
ORDERS = [(0, 1, 2, 3), (0, 2, 3, 1), (2, 1, 0, 3)]


def links_run(name, order=ORDERS[0], slow=None, *, share=0.75, is_released=False):
    """`slow(source, target)` says, by the hosts' numbers, which links have only `share` of the rate."""
    ends = {rank: End(f"node{number}", [rank], is_host=True) for rank, number in enumerate(order)}
    is_slow = {
        pair: bool(slow and slow(*(order[end] for end in pair))) for pair in itertools.permutations(ends, 2)
    }
    times = {pair: LinkTimes([1 / RATE / (share if each else 1)], [1.2e-4]) for pair, each in is_slow.items()}
    lags = {pair: Lag(1 / share - 1, 1 / RATE, False) for pair, each in is_slow.items() if each}
    findings = [] if is_released else list(link_findings.findings(times, lags, ends, 0.1))
    observed = [each.model_copy(update={"benchmark": "links"}) for each in of_links(times, ends, findings)]
    hosts = [OLD.system.hosts[0].model_copy(update={"name": each.host}) for each in ends.values()]
    return save(
        name,
        [each for each in observed if isinstance(each, Samples)],
        benchmarks=["links"],
        settings=OLD.settings,
        system=OLD.system.model_copy(update={"hosts": hosts}),
        metrics=[each for each in observed if isinstance(each, Metric)],
        findings=findings,
        checks=[] if is_released else [peers.judge(findings, [peers.compared("6 links")], 0.1)],
    )


def compared(cli_here, baseline, run):
    done = cli_here("compare", baseline, run, "--json")
    return done.code, json.loads(done.out)


def host(number):
    return lambda source, _: source == number


def cable(*numbers):
    return lambda *pair: {*pair} == {*numbers}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("slow", "names"), [(host(2), ["node2"]), (cable(1, 3), ["node1", "node3"])])
def test_what_has_become_slow_is_a_regression_that_names_its_hosts(cli_here, order, slow, names):
    for baseline in (links_run("healthy"), RELEASED):
        code, found = compared(cli_here, baseline, links_run("run", order, slow))
        [headline] = found["headlines"]
        assert (code, found["verdict"]) == (1, "regression")
        assert [each.name for each in OLD.system.hosts if each.name in headline] == names
        assert found["reasons"][0].startswith("New in the run") and "for longer" not in str(found["reasons"])


@pytest.mark.parametrize("order", ORDERS)
def test_a_released_baseline_passes_a_healthy_run(cli_here, order):
    code, found = compared(cli_here, RELEASED, links_run("run", order))
    assert code == 0 and sum(each["name"] == "link_bandwidth" for each in found["changes"]) == 12


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("is_released", [False, True])
def test_an_old_fault_is_neither_new_nor_a_gain_in_any_order(cli_here, order, is_released):
    baseline = links_run("old", slow=host(2), is_released=is_released)
    code, found = compared(cli_here, baseline, links_run("run", order, host(2)))
    assert code == 0 and all(each["change"] == pytest.approx(0) for each in found["changes"])
    assert "in the baseline" in found["notes"][0] and "New in the run" not in str(found)


@pytest.mark.parametrize(
    ("before", "after", "share", "code", "words"),
    [
        (host(2), host(2), 0.25, 1, "67% slower than in the baseline"),
        (host(2), host(1), 0.75, 1, "New in the run: Host node1"),
        (cable(2, 3), host(2), 0.75, 1, "New in the run: Host node2"),
        (lambda *pair: pair == (2, 3), cable(2, 3), 0.75, 1, "New in the run: The link between"),
        (host(2), lambda *pair: 2 in pair, 0.75, 1, "New in the run: Host node2 is slow with"),
        (lambda *pair: 2 in pair, cable(2, 3), 0.75, 0, "As in the baseline"),
    ],
)
def test_a_fault_that_grows_or_moves_is_a_regression(cli_here, before, after, share, code, words):
    found = compared(cli_here, links_run("a", slow=before), links_run("b", ORDERS[1], after, share=share))
    assert found[0] == code and words in str(found[1])


def test_other_hosts_stand_in_for_those_that_the_scheduler_took(cli_here):
    assert compared(cli_here, links_run("a"), links_run("b", (7, 1, 8, 0)))[0] == 0
    code, found = compared(cli_here, links_run("a", slow=host(2)), links_run("b", (0, 1, 7, 3), host(7)))
    assert code == 1 and "node7" in found["headlines"][0]


def training_run(name, names, pair_s, slow_host=None):
    hosts = [STORED.system.hosts[0].model_copy(update={"name": each, "ranks": 1}) for each in names]
    metrics = [
        figure("scaling", "step_time", value, 0.001, ranks=size) for size, value in ((2, pair_s), (3, 1))
    ]
    metrics += [
        figure("memory", "peak_memory", ord(each) * 2**30, unit="bytes", ranks=3, rank=rank)
        for rank, each in enumerate(names)
    ]
    findings = [
        Finding(kind="slow_rank", ranks=[rank], hosts=[each], cause="compute", slower_by=0.5, message="Slow.")
        for rank, each in enumerate(names)
        if each == slow_host
    ]
    return save(
        name, metrics=metrics, findings=findings, system=STORED.system.model_copy(update={"hosts": hosts})
    )


def test_ranks_follow_their_hosts_and_a_job_on_other_hosts_is_not_judged(cli_here):
    code, found = compared(cli_here, training_run("a", "azc", 1, "c"), training_run("b", "acz", 5, "c"))
    verdicts = {(each["name"], each["labels"]["ranks"], each["verdict"]) for each in found["changes"]}
    assert code == 0 and verdicts == {
        ("step_time", 2, "not_judged"),
        ("step_time", 3, "within_threshold"),
        ("peak_memory", 3, "within_threshold"),
    }
    assert "jobs of 2 ranks are not judged" in str(found["notes"])
    assert compared(cli_here, "a", training_run("c", "zac", 5, "c"))[0] == 1
    code, found = compared(cli_here, "a", training_run("d", "acz", 1, "z"))
    assert code == 1 and found["headlines"] == ["Rank 2 on z is slower than in the baseline"]


@pytest.mark.parametrize(
    ("baseline", "code", "words"),
    [
        ({"scope": ["It is of this release."]}, 1, "GPUs are throttled on node3"),
        (
            {
                "scope": ["It is of this release."],
                "checks": [THROTTLED.model_copy(update={"hosts": ["node1", "node3"], "headline": "Two"})],
            },
            0,
            "As in the baseline: It is hot.",
        ),
        ({}, 4, "which the baseline's release did not check"),
    ],
)
def test_any_new_fault_of_the_cluster_stops_the_gate(cli_here, baseline, code, words):
    found = compared(cli_here, save("a", **baseline), save("b", checks=[*STORED.checks, THROTTLED]))
    assert found[0] == code and words in str(found[1])


def test_csv_names_the_hosts_of_links_and_ranks_also_of_a_released_result(cli_here):
    def rows(run, name):
        table = csv.DictReader(io.StringIO(cli_here("report", run, "--format", "csv").out))
        return [row for row in table if row["name"] == name]

    for run in (RELEASED, links_run("run", ORDERS[1])):
        named = {(row["label_source_host"], row["label_target_host"]) for row in rows(run, "link_bandwidth")}
        assert named == set(itertools.permutations([each.name for each in OLD.system.hosts], 2))
    assert [row["label_host"] for row in rows(training_run("a", "azc", 1), "peak_memory")] == [*"azc"]
