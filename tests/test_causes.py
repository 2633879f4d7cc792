"""A cause accounts for the loss. Where none does, the candidates are listed with their shares."""

import pytest

from trainmark.analysis import causes
from trainmark.analysis.causes import Candidate
from trainmark.analysis.verdicts import Conditions
from trainmark.benchmarks.gradient_sync import diagnosis
from trainmark.core.result import Finding, Metric, Result
from trainmark.runner.judging import Judge
from trainmark.runner.plan import plan_benchmarks

QUIET = Conditions(cores=64, cpus=64)
BUSY = Conditions(cores=2, cpus=2, other_cores=1.5, slots=1, hosts=("node1",))
BYTES = 8e6


def measured(step_s, exposed_s, sync_s, efficiency):
    values = {
        "scaling": {"step_time": step_s, "scaling_efficiency": efficiency},
        "gradient-sync": {
            "exposed_sync_time": exposed_s,
            "sync_time": sync_s,
            "gradient_bytes": BYTES,
            "communication_overhead": exposed_s / step_s,
        },
    }
    return [
        Metric(benchmark=benchmark, name=name, unit="", value=value, labels={"ranks": 4})
        for benchmark, own in values.items()
        for name, value in own.items()
    ]


def judged(metrics, findings=(), conditions=QUIET, **settings):
    plan = plan_benchmarks(["scaling", "gradient-sync"], {"device": "emulated"} | settings, None, quick=False)
    return list(
        Judge(plan, metrics, findings, dict.fromkeys(plan.benchmarks, conditions), plan.benchmarks).checks()
    )


def slow_host(bandwidth, slower_by):
    own = {"bandwidth": bandwidth, "slower_by": slower_by, "message": "Host node2 is slow."}
    return Finding(kind="slow_host", ranks=[2], hosts=["node2"], cause="communication", **own)


def slow_rank(slower_by):
    return Finding(
        kind="slow_rank", ranks=[1], hosts=["node1"], cause="compute", slower_by=slower_by, message=""
    )


@pytest.mark.parametrize(
    ("lost_s", "said"),
    [
        ((6, 3), "It is a."),
        ((4, 3), "No single cause accounts for most of the loss: a 40%, b 30%, not explained 30%."),
        ((0.1, 0), "Nothing that this run measured accounts for the loss."),
    ],
)
def test_a_cause_needs_most_of_the_loss(lost_s, said):
    found = [Candidate(name, each, f"It is {name}.", "") for name, each in zip("ab", lost_s, strict=True)]
    assert causes.explain(found, 10)[0] == said


def test_on_a_busy_host_the_measured_cause_stands_with_a_caution():
    for check in judged(measured(0.614, 0.414, 0.39, 0.33), [slow_host(1.5 * BYTES / 0.39, 30)], BUSY):
        measured_cause, caution = check.cause.split("Other work")
        assert "Host node2 is slow" in measured_cause and "1.5 of 2 cores on node1" in caution
    _, overhead = judged(measured(0.614, 0.414, 0.39, 0.33), conditions=BUSY)
    assert overhead.cause.startswith("A step waits 414 ms") and "take 390 ms" in overhead.cause


@pytest.mark.parametrize(
    "finding",
    [
        slow_host(1.5 * BYTES / 0.39, 0.15),  # it is only a little slower than the other links
        slow_host(1.5 * BYTES / 0.01, 30),  # it is far slower, but still fast enough
        slow_host(1.5 * BYTES / 9, 30),  # the gradients went faster than it can, so they did not cross it
    ],
)
def test_a_slow_link_that_costs_little_is_not_the_cause(finding):
    assert not any(
        "node2 is slow" in each.cause for each in judged(measured(0.614, 0.414, 0.39, 0.33), [finding])
    )


def test_a_wait_that_the_gradients_do_not_explain_is_not_blamed_on_them():
    _, overhead = judged(measured(0.3, 0.1, 0.02, 0.66))
    assert "moving the bytes 20%, not explained 80%" in overhead.cause


@pytest.mark.parametrize(
    ("slower_by", "exposed_s", "said"),
    [
        (0.9, 0.01, "Every step waits for rank 1"),
        (0.15, 0.16, "Communication takes 40.0% of a step."),
        (0.15, 0.01, "side by side"),
        (0.4, 0.07, "waiting for rank 1 40%, communication 35%, computing side by side 25%."),
    ],
)
def test_lost_efficiency_goes_to_what_accounts_for_it(slower_by, exposed_s, said):
    efficiency, _ = judged(measured(0.4, exposed_s, exposed_s, 0.5), [slow_rank(slower_by)])
    assert said in efficiency.cause and "fewer ranks" not in efficiency.advice


@pytest.mark.parametrize(("sync_s", "proven"), [(0.001, "800 MB/s"), (0.02, "400 MB/s")])
def test_a_pass_says_what_bandwidth_it_proves(sync_s, proven):
    metrics = measured(0.2, 0.001, sync_s, 0.99)
    [sentence] = diagnosis.scope(Result.model_construct(metrics=metrics, checks=judged(metrics)))
    assert f"no more bandwidth than {proven}" in sentence
