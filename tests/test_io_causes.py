"""What `io` gives as the cause of a miss, and whom it accuses of being slow."""

import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import storage_plugins
from hosts import Hosts
from workloads import attempt, generate, kept_cached, run, settings, train_files, value, words, write_here

import trainmark
from trainmark import Finding, UsageError
from trainmark.analysis.stragglers import RankToHost
from trainmark.benchmarks.storage import capacity, client_load, preflight, slow_peers
from trainmark.benchmarks.storage.bottleneck import DeeperQueue, PhaseEvidence, judge
from trainmark.benchmarks.storage.checkpoint_stats import CheckpointCollector, CheckpointRecord
from trainmark.benchmarks.storage.epoch_stats import EpochStats, PhaseStats
from trainmark.benchmarks.storage.slow_peers import Suspect, Turn
from trainmark.cluster.base import Cluster, Machine
from trainmark.core.result import Host
from trainmark.workload.phases import phases_of
from trainmark.workload.reading import read_workload
from trainmark.workload.shards import CheckpointLayout

SLOW = {"storage__storage_type": "slow"}
# Of 10 s, the rank computes for 5 and waits for 5, while its reader mostly reads from the storage.
WAITING = EpochStats(
    **dict.fromkeys(("steps", "samples", "counted_steps"), 5),
    **dict.fromkeys(("elapsed_s", "counted_s", "metered_s", "busy_s"), 10.0),
    **dict.fromkeys(("compute_s", "drawn_s", "wait_s"), 5.0),
    **dict.fromkeys(("bytes_read", "paged_bytes", "missed_bytes"), 99),
    read_s=9.0,
)


def evidence_of(*ranks, slow=(), **given):
    workload = read_workload("default", settings(compute=1, threads=1, **given)).workload
    sums = PhaseStats.of_epoch([replace(WAITING, **each) for each in ranks])
    names = RankToHost([Host(name="client", ranks=len(ranks))])
    loads = client_load.loads(sums, [Machine(tuple(range(len(ranks))), frozenset((0, 1)), 2)], names)
    return PhaseEvidence(workload, phases_of(workload)[0], sums, loads, slow)


@pytest.mark.parametrize(
    ("changes", "verdict", "kind"),
    [
        ({"compute_s": 9.0}, "pass", None),
        ({}, "fail", "storage"),
        ({"missed_bytes": 0}, "fail", "client_cpu"),
        ({"cpu_s": 19.0}, "fail", "client_cpu"),
        ({"read_s": 2.0}, "fail", "decoding"),
        ({"read_s": 2.0, "cpu_s": 10.0, "host_user_s": 10.0}, "inconclusive", "decoding"),
        ({"read_s": 2.0, "verify_s": 7.0}, "fail", "client_cpu"),
        ({"queue_cpu_s": 9.0}, "fail", "client_cpu"),
        ({"wait_s": 0.1}, "fail", "client_cpu"),
        ({"handover_s": 4.5}, "fail", "client_cpu"),
        ({"wait_s": 0.1, "read_s": 1.0}, "fail", "decoding"),
        ({"user_s": 9.0, "read_s": 9.9}, "fail", "client_cpu"),
        ({"cpu_s": 2.0, "host_user_s": 18.0}, "fail", "storage"),
        ({"cpu_s": 2.0, "host_user_s": 18.0, "core_wait_s": 8.0}, "inconclusive", "other_work"),
        (
            {"read_s": 1.0, "busy_s": 30.0, "host_user_s": 19.0, "core_wait_s": 20.0},
            "inconclusive",
            "decoding",
        ),
        ({"read_s": 4.0, "preprocess_s": 3.5}, "fail", "several_causes"),
    ],
)
def test_causes_are_told_apart(changes, verdict, kind):
    check, finding = judge(evidence_of(changes))
    assert (check.verdict, finding and finding.kind) == (verdict, kind)


@pytest.mark.parametrize(
    ("steps", "gain", "kind"),
    [(5, 1.3, "storage"), (5, 2, "client_queue"), (1, 1.5, "storage"), (1, 4, "client_queue")],
)
def test_the_queue_is_the_cause_if_a_deeper_one_saves_most_of_the_loss(steps, gain, kind):
    """The readers get half of what 5 steps need, and a tenth of what 1 needs."""
    evidence = evidence_of({"steps": steps})
    check, finding = judge(replace(evidence, deeper=DeeperQueue(16, 9.9 * gain, 9.9)))
    assert finding.kind == kind and ("reader.queue_depth=16" in check.advice) == (kind == "client_queue")


@pytest.mark.ranks
@pytest.mark.parametrize(("store", "kind"), [("slow", "client_queue"), ("limited", "storage")])
def test_latency_is_blamed_on_the_queue_and_a_full_pipe_on_the_storage(
    plug_ins, tmp_path, monkeypatch, store, kind
):
    """Both stores take 0.1 s for a file."""
    storage_plugins.install(tmp_path, monkeypatch)
    monkeypatch.setenv("SLOW_S", "0.1")
    given = {"format": "npy", "files": 32, "size": 40_000, "train__total_training_steps": 12}
    write_here(**given)
    result = run(compute="30ms", storage__storage_type=store, **given)
    check = result.check("accelerator_utilization")
    assert (check.verdict, [each.kind for each in result.findings]) == ("fail", [kind]), check.cause
    assert value(result, "bytes_read") == 12 * 40_128 and value(result, "requests_in_flight") <= 1


@pytest.mark.parametrize(
    ("given", "supplied_s", "verdict"),
    [
        ({"reader__queue_depth": 8}, 8.5, "pass"),
        ({"reader__queue_depth": 8}, 20, "inconclusive"),
        ({"format": "webdataset", "files": 4, "per_file": 2, "shuffle": "seed"}, 20, "inconclusive"),
    ],
)
def test_an_epoch_that_was_read_ahead_during_its_first_step_is_no_pass(given, supplied_s, verdict):
    assert judge(evidence_of({"compute_s": 9.9, "supplied_s": supplied_s}, **given))[0].verdict == verdict


def prefetching(steps, supplied_s):
    """Four readers, which prefetch eight batches."""
    evidence = evidence_of({"compute_s": 9.9, "supplied_s": supplied_s}, files=steps, reader__batch_size=1)
    assert evidence.phase.steps == steps
    reader = evidence.workload.reader.model_copy(update={"read_threads": 4, "prefetch_size": 8})
    return replace(evidence, workload=evidence.workload.model_copy(update={"reader": reader}))


@pytest.mark.parametrize(
    ("steps", "supplied_s", "verdict"), [(8, 20, "inconclusive"), (8, 8, "pass"), (32, 36, "pass")]
)
def test_a_short_epoch_passes_only_if_its_readers_kept_up(steps, supplied_s, verdict):
    assert judge(prefetching(steps, supplied_s))[0].verdict == verdict


@pytest.mark.parametrize(("steps", "verdict"), [(8, "inconclusive"), (16, "pass")])
def test_a_search_does_not_pass_on_a_trial_that_was_mostly_prefetched(steps, verdict):
    trials = {1: capacity.judge(prefetching(steps, supplied_s=steps))}
    check, _ = capacity.conclude(trials, Finding(kind="asked_limit", message=""))
    assert check.verdict == verdict and ("at least 16 steps" in (check.advice or "")) == (verdict != "pass")


@pytest.mark.parametrize(
    ("steps", "supplied_s", "changes", "is_fed"),
    [
        (8, 7, {}, True),
        (8, 10, {}, False),  # The readers' rate is too low.
        (16, 14, {}, False),  # Its readers had to wait for steps, as in a long run.
        (8, 7, {"handover_s": 2.0}, False),
        (8, 7, {"wait_s": 0.5}, False),  # The time went elsewhere.
    ],
)
def test_the_order_of_a_trials_first_reads_is_no_limit_of_the_storage(steps, supplied_s, changes, is_fed):
    evidence = prefetching(steps, supplied_s)
    rank = replace(evidence.sums.ranks[0], **{"compute_s": 8.0, "wait_s": 2.0} | changes)
    trial = capacity.judge(replace(evidence, sums=PhaseStats.of_epoch([rank])))
    assert (trial.cause is None, trial.utilization) == (is_fed, pytest.approx(1.0 if is_fed else 0.8))
    assert capacity.conclude({1: trial}, Finding(kind="asked_limit", message=""))[0].verdict != "pass"


def test_the_shuffle_buffer_gives_no_pass_where_tensorflow_runs_our_reader():
    given = {"format": "tfrecord", "loader": "tensorflow", "files": 4, "per_file": 2, "shuffle": "seed"}
    evidence = evidence_of({"compute_s": 9.9, "supplied_s": 20}, reader__odirect=True, **given)
    evidence.sums.reads.add([0.1])
    assert judge(evidence)[0].verdict == "inconclusive"


def test_without_one_cause_the_candidates_are_listed_with_their_shares():
    evidence = evidence_of({"read_s": 4.0, "preprocess_s": 3.5})
    assert "storage 40%, preprocessing 35%, decoding 25%." in judge(evidence)[0].cause
    _, finding = capacity.conclude({1: capacity.judge(evidence)}, Finding(kind="asked_limit", message=""))
    assert finding.message.startswith("The storage may feed more.")


@pytest.mark.parametrize("others", [{"host_user_s": 20.0}, {"host_user_s": 2.0, "host_system_s": 18.0}])
def test_a_measured_cause_stays_on_a_busy_host_which_is_named_beside_it(others):
    check, _ = judge(evidence_of({"cpu_s": 2.0, "user_s": 2.0} | others))
    assert "gave 9.9 B/s where the threshold needs 17.8 B/s" in check.cause
    assert check.cause.startswith("The storage") and "1.8 of 2 cores on client" in check.reason


@pytest.mark.parametrize("changes", [{"wait_s": 0.1}, {"missed_bytes": 0}, {"user_s": 9.0, "read_s": 9.9}])
def test_idle_cores_are_not_given_as_evidence_and_one_rank_is_not_told_to_be_fewer(changes):
    check, _ = judge(evidence_of(changes | {"cpu_s": 2.0}))
    assert "cores" not in check.cause and "fewer" not in check.advice and "cores" not in check.advice


def test_a_mean_rate_above_the_needed_one_is_not_called_too_low():
    check, _ = judge(evidence_of({"steps": 20}))
    assert "would do" in check.cause and "prefetch_size" in check.advice


@pytest.mark.parametrize(
    ("factor", "preprocess_s", "cause"),
    [(2, 5.0, "Preprocessing"), (5, 5.0, "Preprocessing"), (2, 0.2, "A slow rank")],
)
def test_a_slow_rank_is_the_cause_only_of_the_utilization_that_it_costs(factor, preprocess_s, cause):
    """If ranks wait as long as they compute, utilization is 50% however slow one of them is."""
    both = dict.fromkeys(("wait_s", "busy_s", "preprocess_s"), preprocess_s)
    both |= {"read_s": 0.0, "counted_s": preprocess_s + 5.0 * factor}
    slow = RankToHost([Host(name="client", ranks=2)]).slow_rank(1, "compute", factor - 1, "is slow")
    evidence = evidence_of(
        both | {"barrier_s": 5.0 * (factor - 1)}, both | {"compute_s": 5.0 * factor}, slow=[slow]
    )
    assert judge(evidence)[0].cause.startswith(cause)


def test_cores_are_counted_over_the_span_with_its_checkpoints():
    (load,) = evidence_of({"elapsed_s": 1.0, "host_user_s": 6.0, "cpu_s": 1.0, "saving_cpu_s": 9.0}).loads
    assert (load.own_cores, load.other_cores) == (1.0, 0.6)


def test_a_host_is_compared_with_hosts_and_a_rank_with_its_hosts_ranks():
    sums = PhaseStats.of_epoch([replace(WAITING, read_s=each) for each in (1, 1, 2, 2, 1, 1, 1, 1.15)])
    found = slow_peers.suspects(sums, (2, 2, 2, 2), 0.1)
    assert [(list(each.ranks), each.is_host) for each in found] == [([2, 3], True), ([7], False)]


def accused(rounds):
    """The findings about a host whose turns take that long, and the rounds that were timed."""
    idle, usual, timed = Turn(0, 0), Turn(1, 0), []

    def time_rounds(_, numbers):
        timed.extend(numbers)
        own = [each for number in numbers for each in (rounds[number], idle, idle, rounds[number])]
        return [[[idle, usual, usual, idle] * len(numbers)], [own]]

    names = RankToHost([Host(name="a", ranks=1), Host(name="b", ranks=1)])
    found = slow_peers.confirmed([Suspect(range(1, 2), range(1), True, 1)], time_rounds, names, 0.1)
    return [(each.kind, each.hosts) for each in found], len(timed)


@pytest.mark.parametrize(
    ("rounds", "is_slow", "timed"),
    [
        ([Turn(1.3, 0)] * 24, True, 24),
        ([Turn(0.9, 0)] * 4 + [Turn(1.3, 0)] * 20, True, 24),
        ([Turn(3.0, 0)] * 19 + [Turn(1.0, 0)] * 5, False, 24),
        ([Turn(1.3, 0)] * 8 + [Turn(1.0, 0)] * 16, False, 16),
        ([Turn(1.08, 0)] * 24, False, 24),
        ([Turn(1.3, 0.5)] * 24, False, 8),
    ],
)
def test_a_suspect_must_lose_nearly_every_round_and_not_for_want_of_a_core(rounds, is_slow, timed):
    assert accused(rounds) == ([("slow_host", ["b"])] * is_slow, timed)


def test_noisy_storage_accuses_hardly_any_healthy_suspect_and_still_a_slow_one():
    noise = random.Random(0)

    def count(factor, tries):
        drawn = ([Turn(factor * noise.lognormvariate(0, 0.4), 0) for _ in range(24)] for _ in range(tries))
        return sum(bool(accused(each)[0]) for each in drawn)

    assert count(1, 1000) <= 1 and count(2, 100) >= 95


@pytest.mark.ranks
def test_a_rank_that_computes_slowly_fails_the_run_although_utilization_passes():
    given = {"loader": "synthetic", "ranks": 2, "compute": "40ms", "metric__au": 0.01}
    given["inject"] = {"slow_rank": 1, "slow_by": 0.3}
    result = run(**given)
    assert (result.check("accelerator_utilization").verdict, result.verdict) == ("pass", "fail")
    assert result.findings[0].slower_by == pytest.approx(0.3, abs=0.02)
    assert run(tolerance=0.3, **given).verdict == "pass"


@pytest.mark.idle
@pytest.mark.usefixtures("plug_ins")
@pytest.mark.parametrize(
    ("planted", "is_slow"), [(("SLOW_RANK", "1"), True), (("SLOW_FILES", "img_1"), False)]
)
def test_a_slow_reader_is_accused_and_one_that_has_slow_files_is_not(monkeypatch, planted, is_slow):
    generate(files=20, **SLOW)
    for name, text in (("BASE_S", "0.06"), ("SLOW_S", "0.03"), planted):
        monkeypatch.setenv(name, text)
    result = run(files=20, ranks=2, compute="100ms", metric__au=0.01, **SLOW)
    assert result.check("accelerator_utilization").verdict == "pass"
    assert result.check("peers").verdict == ("fail" if is_slow else "pass")
    found = [(each.kind, each.ranks, round(each.slower_by, 1)) for each in result.findings]
    assert found == [("slow_rank", [1], 0.5)] * is_slow


@pytest.mark.root
@pytest.mark.alone
@pytest.mark.usefixtures("plug_ins")
def test_a_host_that_reads_slowly_leads_the_verdict(tmp_path, start):
    (tmp_path / "hosts").mkdir()
    with Hosts(tmp_path / "hosts", 3) as hosts:
        given = {"files": 30, "folder": hosts.shared / "data", **SLOW}
        generate(**given)
        command = [*words(compute="100ms", metric__au=0.01, **given), "-o", hosts.shared / "out"]
        env = {"PYTHONPATH": f"{tmp_path}/site:{Path(__file__).parent}", "BASE_S": "0.06"}
        env |= {"SLOW_S": "0.02", "SLOW_RANK": "1"}
        first, *others = [start(*each, *command, python=False, env=env) for each in hosts.by_hand(range(3))]
        assert [each.finish().code for each in (first, *others)] == [1, 1, 1]
        (finding,) = trainmark.load(hosts.shared / "out").findings
    assert (finding.kind, finding.hosts) == ("slow_host", ["node1"]) and "Host node1 is slow" in first.out
    assert finding.slower_by == pytest.approx(1 / 3, abs=0.08)


@pytest.mark.alone
@pytest.mark.usefixtures("plug_ins")
def test_slow_storage_stays_the_cause_while_every_core_is_busy(tmp_path, monkeypatch):
    storage_plugins.install(tmp_path, monkeypatch)
    given = {"files": 12, "size": 40_000}
    write_here(**given)
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        result = run(compute="20ms", storage__storage_type="limited", **given)
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    check = result.check("accelerator_utilization")
    assert (check.verdict, check.cause[:12]) == ("fail", "The storage:")
    assert "other work used" in check.reason and result.system.hosts[0].name in check.reason


@pytest.mark.ranks
def test_the_scope_says_what_was_read_and_what_was_not_tested():
    generate(size="1MiB")
    with kept_cached(train_files()):
        result = run(size="1MiB", compute="1ms", metric__au=0.001, cache="keep")
    assert value(result, "cached_fraction") > 0.5 and "does not test the storage" in result.scope[0]
    assert "1 emulated accelerator reading 8" in result.scope[0]
    assert "says nothing about the storage" in attempt(loader="synthetic", compute="1ms").scope[0]


@pytest.mark.parametrize(("ranks", "needed", "helps"), [(1, 1500, False), (4, 1500, True), (4, 8000, False)])
def test_fewer_ranks_are_advised_only_if_one_would_fit(monkeypatch, ranks, needed, helps):
    monkeypatch.setattr(Cluster, "free_memory", lambda _, ranks: [(1000, ranks)])
    with pytest.raises(UsageError) as refusal:
        preflight.refuse_too_much_memory(Cluster(), ranks, needed, "reading", "lower the size", per_rank=True)
    assert ("lower -n" in str(refusal.value)) == helps


@pytest.mark.parametrize(("cpu_s", "said"), [(3.8, True), (2.0, False)])
def test_saves_that_keep_every_core_busy_are_limited_by_the_client(cpu_s, said):
    workload = read_workload("default", settings()).workload
    collector = CheckpointCollector(
        workload, CheckpointLayout(workload), 2, sees_cache=False, counts_retries=True
    )
    list(collector.take(0, CheckpointRecord("save", 1, 1, 0.0, elapsed_s=2.0, cpu_s=cpu_s)))
    assert ["s3_checksum=crc32" in each.message for each in collector.findings()] == [True] * said
