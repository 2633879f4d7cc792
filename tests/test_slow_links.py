"""Finding slow links in a made-up network, whose every timing is noisy."""

import itertools
import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainmark.analysis import peers
from trainmark.benchmarks.common import link_analysis, link_survey, link_timing
from trainmark.benchmarks.common.link_analysis import LinkTimes
from trainmark.benchmarks.links import measure
from trainmark.core.result import Check, Finding, Host, Metric
from trainmark.core.settings import Settings

RATE = 1e9


class Network:
    """Stands in for a benchmark's context. `share(source, target)` is a link's rate as a fraction of RATE."""

    def __init__(
        self, ends, share=None, latency_s=None, *, noise=0.02, seed=0, gpus=False, collide=0.0, **settings
    ):
        self.ends, self.noise, self.random, self.collide = ends, noise, random.Random(seed), collide
        self.share, self.latency_s = share or (lambda *_: 1), latency_s or (lambda *_: 1e-5)
        self.settings = Settings(ranks=[ends], device="cuda" if gpus else "cpu", **settings)
        hosts = [Host(name=f"n{end}", ranks=ends if gpus else 1) for end in range(1 if gpus else ends)]
        self.cluster = SimpleNamespace(hosts=lambda _: hosts, first_ranks=range)
        self.executor = SimpleNamespace(shares_gpus=lambda _: False)
        self.plan = SimpleNamespace(given={}, benchmarks={}, name_of=str)
        self.options, self.warnings, self.turns = SimpleNamespace(link_size=2**24), [], 0
        self.warn, self.probe = self.warnings.append, lambda: SimpleNamespace(spare_bytes=2**36)

    def run(self, function, schedule, messages, ranks):
        self.messages = messages
        # A job keeps its cores, so part of the noise lasts for all of it.
        lasting = {pair: self._factor() for pair in itertools.permutations(range(ranks), 2)}
        if function is link_timing.time_turns:
            self.turns += len(schedule)
            return [[(pair, self._times(pair, lasting[pair])) for pair in schedule]]
        links = {
            pair
            for rank in range(ranks)
            for each in schedule.round_indexes
            for pair in schedule.links(rank, each)
        }
        crowd = self.collide * len(links) / len(lasting)
        return [
            {
                pair: self._times(pair, lasting[pair] * (2 if self.random.random() < crowd else 1))
                for pair in sorted(links)
            }
        ]

    def _factor(self):
        return 1 + self.random.expovariate(1 / self.noise)

    def _times(self, pair, lasting):
        turn = lasting * self._factor()
        typical = (1 / RATE / self.share(*pair), self.latency_s(*pair))
        return LinkTimes(*([each * turn * self._factor() for _ in range(5)] for each in typical))

    def judge(self, benchmark=measure.run):
        self.observed = list(benchmark(self))
        self.findings, parts = (
            [each for each in self.observed if isinstance(each, kind)] for kind in (Finding, Check)
        )
        self.check = peers.judge(self.findings, parts, self.settings.tolerance)
        return [(each.kind, *each.hosts) for each in peers.faults(self.findings, self.settings.tolerance)]


@given(st.integers(2, 40))
def test_every_pair_meets_once_in_rounds_of_disjoint_pairs(ends):
    met = []
    for turn in range(link_analysis.round_count(ends)):
        others = {
            end: other for end in range(ends) if (other := link_analysis.partner(end, ends, turn)) is not None
        }
        assert all(others[other] == end for end, other in others.items())
        met += others.items()
    assert (
        sorted(met) == list(itertools.permutations(range(ends), 2))
        and link_analysis.round_count(ends) <= ends
    )


@pytest.mark.parametrize("ends", [3, 4, 9])
@pytest.mark.parametrize("share", [0.25, 0.75])
def test_a_bad_machine_is_told_from_a_bad_cable(ends, share):
    healthy = Network(ends)
    assert healthy.judge() == [] and healthy.check.verdict == "pass"
    for is_slow in (lambda *pair: 1 in pair, lambda source, _: source == 1, lambda _, target: target == 1):
        network = Network(ends, lambda *pair, is_slow=is_slow: share if is_slow(*pair) else 1)
        assert network.judge() == [("slow_host", "n1")]
        assert (network.check.verdict, network.check.headline) == ("fail", "Host n1 is slow")
        assert network.findings[0].bandwidth == pytest.approx(share * RATE, rel=0.1)
    cable = Network(ends, lambda *pair: share if {*pair} == {0, 2} else 1)
    assert cable.judge() == [("slow_link", "n0", "n2")]
    assert cable.check.headline == "The link between n0 and n2 is slow"


def test_a_long_latency_is_found():
    network = Network(4, latency_s=lambda *pair: 1e-4 if pair == (2, 1) else 1e-5)
    assert network.judge() == [("slow_link", "n2", "n1")] and "a latency of" in network.check.cause


def test_half_of_the_hosts_can_be_slow():
    network = Network(4, lambda *pair: 0.75 if max(pair) >= 2 else 1)
    assert sorted(network.judge()) == [("slow_host", "n2"), ("slow_host", "n3")]


def test_a_milder_fault_is_not_hidden_by_a_grave_one():
    network = Network(6, lambda source, _: {1: 0.75, 4: 0.1}.get(source, 1))
    assert network.judge() == [("slow_host", "n4"), ("slow_host", "n1")]
    assert network.check.headline == "Host n4 and host n1 are slow"


def test_one_direction_between_two_hosts_can_be_slow():
    assert Network(2, lambda source, _: 0.5 if source else 1).judge() == [("slow_link", "n1", "n0")]


@pytest.mark.parametrize(
    ("share", "tolerance", "verdict"), [(0.92, 0.1, "pass"), (0.92, 0.05, "fail"), (0.75, 0.3, "pass")]
)
def test_tolerance_divides_a_note_from_a_failure(share, tolerance, verdict):
    network = Network(4, lambda source, _: share if source == 3 else 1, noise=0.001, tolerance=tolerance)
    network.judge()
    assert network.check.verdict == verdict
    assert [peers.is_tolerated(each, tolerance) for each in network.findings] == [verdict == "pass"]


@pytest.mark.parametrize("noise", [0.05, 0.3])
def test_noise_accuses_at_most_one_run_in_fifty(noise):
    assert sum(bool(Network(4, noise=noise, seed=seed).judge()) for seed in range(200)) <= 4


def test_collisions_between_pairs_neither_accuse_a_link_nor_hide_one():
    assert Network(24, collide=0.3, noise=0.002).judge() == []
    network = Network(24, lambda *pair: 0.75 if pair == (3, 20) else 1, collide=0.3, noise=0.002)
    assert network.judge() == [("slow_link", "n3", "n20")]


def test_too_many_suspects_to_confirm_do_not_pass():
    network = Network(40, noise=1.0)
    network.judge()
    assert network.check.verdict == "inconclusive" and "vary too much" in network.check.cause


@pytest.mark.parametrize(("ends", "inside"), [(8, 6), (24, 20)])
def test_a_slow_uplink_is_one_finding_and_blames_no_machine(ends, inside):
    network = Network(ends, lambda *pair: 0.3 if (pair[0] < inside) != (pair[1] < inside) else 1, noise=0.002)
    assert network.judge() == [("slow_link", *(f"n{end}" for end in range(inside, ends)))]
    assert network.check.headline.startswith("The uplink of")


@pytest.mark.parametrize("benchmark", [measure.run, link_survey.find_slow_ends])
@pytest.mark.parametrize(
    ("ends", "share"),
    [
        (4, lambda source, _: 0.7 if source else 1),
        (8, lambda *pair: 1 if pair[0] // 4 == pair[1] // 4 else 0.4),
        (8, lambda *pair: 1 if pair[0] < 3 else 0.092 if pair == (5, 6) else 0.1),
    ],
)
def test_a_run_in_which_most_links_are_slow_does_not_pass(benchmark, ends, share):
    network = Network(ends, share, noise=0.001)
    assert network.judge(benchmark) == []
    assert network.check.verdict == "inconclusive" and "most are slow" in network.check.cause


@pytest.mark.parametrize(("host", "cable"), [(0.92, 0.25), (0.93, 0.86), (0.75, 0.25)])
def test_a_slow_host_hides_no_slower_cable(host, cable):
    network = Network(
        6, lambda *pair: (cable if {*pair} == {1, 2} else host) if 1 in pair else 1, noise=0.002
    )
    assert network.judge() == [("slow_link", "n1", "n2"), *([("slow_host", "n1")] if host < 0.9 else [])]


def cube(bad=None, share=1):
    """Two groups of four GPUs, each of which has one fast link to the other group."""

    def rate(source, target):
        is_far = source // 4 != target // 4 and source % 4 != target % 4
        return share if {source, target} == bad else 0.3 if is_far else 1

    return rate


@pytest.mark.parametrize("benchmark", [measure.run, link_survey.find_slow_ends])
@pytest.mark.parametrize(
    ("gpus", "share", "verdict", "accused"),
    [
        (8, cube(), "pass", []),
        (8, cube({0, 5}, 0.02), "fail", [[0, 5]]),
        (8, cube({0, 1}, 0.6), "fail", [[0, 1]]),
        (8, cube({0, 1}, 0.3), "inconclusive", []),
        (6, lambda *pair: 1 if (pair[0] < 4) == (pair[1] < 4) else 0.5, "inconclusive", []),
        (8, lambda *pair: 0.3 if 5 in pair else 1, "fail", [[5]]),
        (2, lambda source, _: 0.25 if source else 1, "fail", [[1, 0]]),
    ],
)
def test_a_hosts_wiring_is_told_from_a_fault_between_its_gpus(benchmark, gpus, share, verdict, accused):
    network = Network(gpus, share, gpus=True, noise=0.002)
    network.judge(benchmark)
    assert (network.check.verdict, [each.ranks for each in network.findings]) == (verdict, accused)


def test_on_gpus_the_default_message_may_grow_and_a_given_one_may_not():
    for gpus, given_keys, most_bytes in (
        (True, {}, 2**30),
        (True, {"link_size": 1}, 2**24),
        (False, {}, 2**24),
    ):
        network = Network(2, gpus=gpus, noise=1e-6)
        network.plan.given = given_keys
        network.judge()
        assert (network.messages.least_bytes, network.messages.most_bytes) == (2**24, most_bytes)


def test_messages_grow_until_queueing_them_no_longer_shows():
    def round_trips(size_bytes, *, count, burst=1):
        return [burst * (15e-6 + size_bytes / 450e9)] * count

    link = SimpleNamespace(round_trips=round_trips)
    fixed, grown = (
        1 / link_timing._drive(link, link_timing.Messages(2**24, most, 0.002, 0.2)).seconds_per_byte[0]
        for most in (2**24, 2**30)
    )
    assert fixed < 0.75 * 450e9 and grown == pytest.approx(450e9, rel=0.01)


@pytest.mark.parametrize("delayed_call", range(1, 6))
@pytest.mark.parametrize(("rate", "free_bytes", "overhead_s"), [(25e6, 48_000, 1e-4), (45e9, 0, 15e-6)])
def test_a_delayed_trial_does_not_change_the_rate(delayed_call, rate, free_bytes, overhead_s):
    """A short message passes a switch faster than its rate, and a GPU more slowly."""

    def measured(delayed):
        calls = itertools.count()

        def round_trips(size_bytes, *, count, burst=1):
            own_s = burst * (overhead_s + max(0, size_bytes - free_bytes) / rate)
            return [own_s + 0.02 * (next(calls) == delayed and count < 3)] * count

        messages = link_timing.Messages(2**16, 2**30, 0.01, 0.05, counts_answer=True)
        return link_timing._drive(SimpleNamespace(round_trips=round_trips), messages).rate

    assert measured(delayed_call) == pytest.approx(measured(None), rel=0.15)


def test_a_few_rounds_find_a_slow_host_among_many():
    network = Network(30, lambda *pair: 0.75 if 17 in pair else 1, noise=0.002)
    assert network.judge(link_survey.find_slow_ends) == [("slow_host", "n17")]


def test_of_many_hosts_only_the_slow_links_are_metrics_and_few_are_timed_again():
    network = Network(70, lambda *pair: 0.3 if {*pair} == {5, 60} or 7 in pair else 1, noise=0.002)
    assert sorted(network.judge()) == [("slow_host", "n7"), ("slow_link", "n5", "n60")]
    rates = [each for each in network.observed if getattr(each, "name", "") == "link_bandwidth"]
    assert [each.labels for each in rates if isinstance(each, Metric)] == [
        {"source": 5, "source_host": "n5", "target": 60, "target_host": "n60", "rail": 0},
        {"source": 60, "source_host": "n60", "target": 5, "target_host": "n5", "rail": 0},
    ]
    assert sum(len(getattr(each, "values", ())) for each in rates) == 70 * 69 and network.turns <= 100
