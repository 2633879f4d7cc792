"""The causes that `memory`, `recovery` and `sustained` give: each accounts for most of what was lost."""

import pytest
from support import MODELS

import trainmark
from trainmark.analysis.targets import Evidence
from trainmark.benchmarks.memory import declaration as memory
from trainmark.benchmarks.memory.metrics import ALLOCATOR_PEAK, IMBALANCE, PEAK
from trainmark.benchmarks.recovery import view as recovery
from trainmark.benchmarks.recovery.metrics import PHASE_TIME, PHASES, TIME
from trainmark.core.settings import Settings

MIB = 2**20


def why_imbalanced(extra_mib, in_tensors_mib=None, **settings):
    found = []
    for definition, extra in ((PEAK, extra_mib), (ALLOCATOR_PEAK, in_tensors_mib)):
        for rank in (0, 1) if extra is not None else ():
            found.append(definition.metric((500 + rank * extra) * MIB, {"ranks": 2, "rank": rank}))
    evidence = Evidence(Settings(**settings), found, [], None)
    return " ".join(memory.explain(IMBALANCE.metric(0.5, {"ranks": 2}), evidence))


def test_memory_blames_only_what_makes_up_most_of_the_difference():
    def ballast(size):
        return {"inject": {"ballast_rank": 1, "ballast": size}}

    assert "Remove inject.ballast" in why_imbalanced(400, **ballast("390MiB"))
    assert "ballast" not in why_imbalanced(400, **ballast("1MiB"))
    assert "inject.ballast 25%, not explained 75%" in why_imbalanced(400, **ballast("100MiB"))
    assert "Most of that is not in its tensors" in why_imbalanced(400, 10, **ballast("10MiB"))
    assert "Most of that is in its tensors" in why_imbalanced(400, 380)


def why_slow(times_s, **settings):
    labels = {"ranks": 2, "failed": "1"}
    phases = [PHASE_TIME.metric(each, labels | {"phase": p}) for p, each in zip(PHASES, times_s, strict=True)]
    evidence = Evidence(Settings(**settings), phases, [], None)
    return " ".join(recovery.explain(TIME.metric(sum(times_s), labels), evidence))


def test_recovery_names_a_phase_only_if_it_takes_most_of_the_time():
    assert "No single cause" in (even := why_slow([10, 12, 9, 9])) and "joining them 30%" in even
    assert "Lower heartbeat_timeout" in why_slow([40, 1, 1, 1], fault="hang", heartbeat_timeout=40)
    assert "heartbeat_timeout" not in why_slow([40, 1, 1, 1], fault="kill", heartbeat_timeout=40)
    assert "strategy=fsdp" in why_slow([1, 1, 40, 1])
    assert "strategy=fsdp" not in why_slow([1, 1, 40, 1], strategy="fsdp")
    assert "GPU" not in why_slow([1, 40, 1, 1], device="cpu")


@pytest.mark.idle
@pytest.mark.parametrize("model", ["slowing", "slowing_only_together"])
def test_sustained_blames_compute_only_if_it_slowed_down(model):
    result = trainmark.run(
        "sustained", model=f"{MODELS}:{model}", device="cpu", ranks=2, warmup=2, duration=3
    )
    [drift] = [each for each in result.findings if each.kind == "throughput_drift"]
    assert ("throttling" in drift.message) == (model == "slowing") and drift.slower_by > 0.1


@pytest.mark.ranks
def test_drift_is_unknown_after_too_few_steps():
    result = trainmark.run(
        "sustained", model=f"{MODELS}:sleepy", device="cpu", ranks=1, warmup=2, duration=0.05
    )
    assert [each.name for each in result.unknown] == ["throughput_drift"]
    assert not result.select("throughput_drift")
