import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainmark import registry
from trainmark.analysis import formulas, stats, verdicts
from trainmark.benchmarks.sustained.measure import throughput_drift
from trainmark.core.result import Check, Metric
from trainmark.runner.judging import Judge
from trainmark.runner.plan import plan_benchmarks

# Each of these benchmarks has one target, and stands for it below.
EFFICIENCY, OVERHEAD, IMBALANCE, RECOVERY = "scaling", "gradient-sync", "memory", "recovery"
QUIET = verdicts.Conditions(cores=2, cpus=2)
BUSY = verdicts.Conditions(cores=2, cpus=2, other_cores=1.5)


def metric(target, value, ci95=None, ranks=8, name=None, **labels):
    labels = {"ranks": ranks} | labels
    declared = registry.built_in(target).targets[0].metric
    return Metric(
        benchmark=target,
        name=name or declared.name,
        unit=declared.unit,
        value=value,
        ci95=ci95,
        labels=labels,
    )


def judge_of(names, metrics, conditions=QUIET, finished=True, **settings):
    plan = plan_benchmarks(names, {"device": "emulated"} | settings, None, quick=False)
    return Judge(
        plan, metrics, [], dict.fromkeys(plan.benchmarks, conditions), plan.benchmarks if finished else ()
    )


def judge(target, *args, **settings):
    [check] = judge_of([target], *args, **settings).checks()
    return check


@given(st.lists(st.floats(1e-6, 1e3), min_size=2, max_size=50))
def test_the_spread_agrees_with_numpy(values):
    found = stats.describe(values)
    expected = [np.mean(values), np.std(values, ddof=1), *np.percentile(values, [0, 50, 90, 99, 100])]
    assert [found.mean, found.std, found.min, found.median, found.p90, found.p99, found.max] == pytest.approx(
        expected, abs=1e-9
    )


@pytest.mark.parametrize(("count", "memory"), [(3, 0), (12, 0), (100, 0), (200, 0.6)])
def test_the_interval_holds_the_true_mean_19_times_in_20(count, memory):
    generator, hits = random.Random(1), 0
    for _ in range(1000):
        noise = [generator.gauss(0, 1)]
        while len(noise) < count:
            noise.append(memory * noise[-1] + generator.gauss(0, 1))
        low, high = stats.mean(noise).ci95
        hits += low < 0 < high
    assert 920 < hits < 975


def test_the_intervals_of_the_ratios_hold_the_true_ratio():
    generator, efficiency_hits, overhead_hits = random.Random(2), 0, 0
    for _ in range(1000):
        solo_s = [[generator.gauss(1, 0.01) for _ in range(13)] for _ in range(8)]
        step_s = [generator.gauss(1.25, 0.02) for _ in range(100)]
        alone = formulas.solo_throughput([64] * 8, solo_s)
        low, high = formulas.scaling_efficiency(formulas.throughput(512, stats.mean(step_s)), alone, 8).ci95
        efficiency_hits += low < 0.8 < high
        low, high = stats.paired_ratio([each - generator.gauss(1, 0.01) for each in step_s], step_s).ci95
        overhead_hits += low < 0.2 < high
    assert 920 < efficiency_hits < 985 and 920 < overhead_hits < 975


def test_throughput_is_total_over_total():
    assert formulas.throughput(1, stats.mean([1.0, 3.0])).value == 0.5


def test_a_late_rank_is_counted_once():
    assert formulas.job_step_times([[1, 2, 1], [1, 1, 2]]) == [1, 2, 1]


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("slow", [0, 1])
def test_a_slow_rank_is_named_and_does_not_lower_the_baseline(ranks, slow):
    solo_s = [[1.25 if rank == slow else 1.0] * 4 for rank in range(ranks)]
    assert formulas.slow_ranks(solo_s) == {slow: 0.25}
    assert formulas.solo_throughput([1] * ranks, solo_s).value == 1.0


def test_noise_is_not_a_slow_rank():
    assert formulas.slow_ranks([[1.0, 1.0, 1.0, 9.0], [1.0] * 4]) == {}
    assert formulas.slow_ranks([[0.9, 1.1, 1.2, 1.3], [0.8, 1.0, 1.1, 1.3]]) == {}


def test_imbalance_and_drift():
    assert formulas.imbalance([75e6, 100e6, 80e6]) == 0.25
    assert throughput_drift([1, 1, 5, 5, 2, 2]).value == -0.5
    assert throughput_drift([1, 1]) is None


@pytest.mark.parametrize(
    ("target", "value", "ci95", "verdict"),
    [
        (EFFICIENCY, 0.9, (0.86, 0.94), "pass"),
        (EFFICIENCY, 0.9, (0.84, 0.96), "inconclusive"),
        (EFFICIENCY, 0.8, (0.74, 0.86), "inconclusive"),
        (EFFICIENCY, 0.8, (0.76, 0.84), "fail"),
        (OVERHEAD, 0.03, (0.02, 0.04), "pass"),
        (OVERHEAD, 0.07, (0.06, 0.08), "fail"),
        (IMBALANCE, 0.09, None, "pass"),
        (IMBALANCE, 0.10, None, "fail"),
    ],
)
def test_a_verdict_needs_the_whole_interval(target, value, ci95, verdict):
    peaks = [metric(IMBALANCE, 90 + 10 * rank, name="peak_memory", rank=rank) for rank in range(2)]
    check = judge(target, [metric(target, value, ci95), *peaks])
    assert (check.verdict, check.value) == (verdict, value)
    assert bool(check.cause) == bool(check.advice) == (verdict != "pass")


def test_efficiency_is_judged_at_the_largest_size_and_overhead_at_every_size():
    assert (
        judge(EFFICIENCY, [metric(EFFICIENCY, 0.9, ranks=16), metric(EFFICIENCY, 0.1, ranks=2)]).verdict
        == "pass"
    )
    check = judge(OVERHEAD, [metric(OVERHEAD, 0.2, ranks=2), metric(OVERHEAD, 0.01)])
    assert (check.verdict, check.reason) == ("fail", "at 2 ranks")


def test_the_host_can_excuse_a_missed_timing_and_nothing_else():
    missed = [metric(EFFICIENCY, 0.3)]
    assert judge(EFFICIENCY, missed).verdict == "fail"
    busy, crowded = judge(EFFICIENCY, missed, BUSY), judge(EFFICIENCY, missed, device="cpu")
    assert busy.verdict == crowded.verdict == "inconclusive"
    assert "Other work" in busy.cause and "too few cores" in crowded.cause
    assert (
        judge(EFFICIENCY, missed, verdicts.Conditions(cores=64, cpus=64, other_cores=1.5)).verdict == "fail"
    )
    assert (
        judge(EFFICIENCY, missed, verdicts.Conditions(cores=16, cpus=128, other_cores=20)).verdict == "fail"
    )
    assert judge(EFFICIENCY, [metric(EFFICIENCY, 0.9)], BUSY).verdict == "pass"
    peaks = [metric(IMBALANCE, 50 + 50 * rank, name="peak_memory", rank=rank) for rank in range(2)]
    assert judge(IMBALANCE, [metric(IMBALANCE, 0.5), *peaks], BUSY).verdict == "fail"


def test_what_was_not_measured_never_passes():
    assert judge(OVERHEAD, []).verdict == "skipped"
    assert judge(OVERHEAD, [metric(OVERHEAD, 0.01, ranks=2)], finished=False).verdict == "inconclusive"


def test_a_slow_recovery_is_explained_by_its_longest_phase():
    phases = [
        metric(RECOVERY, value, name="recovery_phase_time", failed="2,5", phase=phase)
        for phase, value in (("detect", 1), ("regroup", 2), ("restore", 40), ("redo", 1))
    ]
    check = judge(RECOVERY, [metric(RECOVERY, 44, failed="2,5"), *phases])
    assert check.reason == "at 8 ranks, losing ranks 2 and 5"
    assert "40 s" in check.cause and "checkpoint" in check.cause


def test_a_stray_context_is_told_from_a_ranks_own_tensors():
    def cause(allocated):
        metrics = [metric(IMBALANCE, 0.5)]
        for name, values in (("peak_memory", (200, 100)), ("allocator_peak_memory", allocated)):
            metrics += [metric(IMBALANCE, value, name=name, rank=rank) for rank, value in enumerate(values)]
        return judge(IMBALANCE, metrics).cause

    assert "not in its tensors" in cause((50, 50))
    assert "not in its tensors" not in cause((150, 50))


@pytest.mark.parametrize(
    ("given_verdicts", "status", "overall"),
    [
        (["pass", "off"], "complete", "pass"),
        (["pass", "skipped"], "complete", "inconclusive"),
        (["inconclusive", "fail"], "complete", "fail"),
        (["pass"], "failed", "inconclusive"),
        ([], "complete", "skipped"),
    ],
)
def test_the_overall_verdict(given_verdicts, status, overall):
    checks = [
        Check(name="x", verdict=v.replace("off", "skipped"), requested=v != "off") for v in given_verdicts
    ]
    assert verdicts.overall(checks, status) == overall


def test_the_score():
    metrics = [
        metric(EFFICIENCY, 0.99, ranks=2),
        metric(EFFICIENCY, 0.9),
        metric(OVERHEAD, 0.01, ranks=2),
        metric(OVERHEAD, 0.03),
        metric(IMBALANCE, 0.3),
    ]
    parts = judge_of(None, metrics).score_parts()
    assert [part.points for part in parts] == pytest.approx([36, 15, 0, 0])
    assert [part.measured for part in parts] == [True, True, True, False]
    assert judge_of(None, [metric(EFFICIENCY, 1.2)]).score_parts()[0].points == 40
