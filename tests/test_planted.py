"""Known effects that the benchmarks must find. Each is large beside the noise of a shared host."""

import statistics
import sys

import pytest
from support import MODELS, TINY

import trainmark
from trainmark.benchmarks.scaling.measure import schedule
from trainmark.core.settings import Settings

pytestmark = pytest.mark.ranks

MIB = 2**20
PINNED = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
COMMAND = "from trainmark.__main__ import main; main()"

needs_affinity = pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")


@pytest.mark.alone
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_sync_delay_is_found(strategy):
    def medians(delay):
        result = trainmark.run(
            "gradient-sync", ranks=2, steps=31, strategy=strategy, inject={"sync_delay": delay}, **TINY
        )
        return result, [result.metric(name).stats.median for name in ("exposed_sync_time", "sync_time")]

    (_, usual), (result, delayed) = medians(None), medians("80ms")
    tolerance_s = 0.005 if strategy == "ddp" else 0.020  # FSDP's own cost is larger, and varies more
    assert [late - early for late, early in zip(delayed, usual, strict=True)] == pytest.approx(
        [0.080, 0.080], abs=tolerance_s
    )
    assert result.metric("communication_overhead").value > 0.7
    assert result.check("communication_overhead").verdict != "pass"


@pytest.mark.idle
@pytest.mark.parametrize(("ranks", "slow"), [(2, 0), (2, 1), (4, 0)])
def test_a_slow_rank_is_named_and_costs_its_share(ranks, slow):
    inject = {"slow_rank": slow, "slow_by": 0.25}
    result = trainmark.run(
        "scaling", ranks=[ranks], steps=8, warmup=2, inject=inject, **TINY | {"step_time": 0.3}
    )
    assert result.metric("scaling_efficiency").value == pytest.approx(0.8, abs=0.07)
    assert [(finding.kind, finding.ranks) for finding in result.findings] == [("slow_rank", [slow])]


@pytest.mark.idle
def test_a_slow_rank_is_found_with_a_real_model():
    inject = {"slow_rank": 1, "slow_by": 1}
    result = trainmark.run(
        "scaling", model=f"{MODELS}:sleepy", device="cpu", ranks=2, steps=8, warmup=2, inject=inject
    )
    assert result.metric("scaling_efficiency").value == pytest.approx(0.5, abs=0.1)
    assert [finding.ranks for finding in result.findings] == [[1]]


@pytest.mark.idle
@pytest.mark.parametrize(("mode", "step_s", "samples"), [("weak", 0.4, 256), ("strong", 0.2, 128)])
def test_healthy_ranks_scale_and_nobody_is_blamed(mode, step_s, samples):
    result = trainmark.run(
        "scaling", ranks=2, steps=6, warmup=2, mode=mode, accumulate=2, **TINY | {"step_time": 0.2}
    )
    step = result.metric("step_time", ranks=2)
    assert step.stats.count == 6 and step.stats.median == pytest.approx(step_s, rel=0.15)
    assert result.metric("throughput", ranks=2).value == pytest.approx(samples / step.value)
    assert 0.8 < result.metric("scaling_efficiency").value < 1.1
    assert result.findings == []


def test_every_size_is_centred_on_the_same_moment_so_that_drift_cancels():
    moments, now = {}, 0
    for block in schedule(Settings(steps=96), [8]):
        moments.setdefault(tuple(block.members), []).extend(range(now, now + block.steps))
        now += block.steps
    assert len(moments) == 8 + 3 and len(moments[tuple(range(8))]) == 96
    assert {sum(each) / len(each) for each in moments.values()} == {(now - 1) / 2}


@pytest.mark.parametrize("rank", [0, 2])
def test_ballast_is_found(rank):
    result = trainmark.run("memory", ranks=3, inject={"ballast_rank": rank, "ballast": "100MiB"}, **TINY)
    peaks = [metric.value for metric in result.select("peak_memory")]
    assert peaks[rank] - min(peaks) == pytest.approx(100 * MIB, rel=0.1)
    check = result.check("memory_imbalance")
    assert (check.verdict, check.value) == ("fail", (max(peaks) - min(peaks)) / max(peaks))
    assert f"Rank {rank} holds" in check.cause


def test_the_peak_covers_weights_gradients_and_momentum_and_is_balanced():
    small, large = (
        trainmark.run("memory", ranks=2, **TINY | {"tensor_dims": [side, 1024]}) for side in (1, 4096)
    )
    growth = large.metric("peak_memory", rank=0).value - small.metric("peak_memory", rank=0).value
    assert 3 * 32 * MIB <= growth < 6 * 32 * MIB
    assert large.check("memory_imbalance").verdict == "pass"


@pytest.mark.parametrize(
    ("model", "name"), [("hidden_from_ddp", "layers.2.bias"), ("one_element_off", "layers.0.weight")]
)
def test_a_wrong_gradient_is_found(model, name):
    result = trainmark.run("gradient-sync", model=f"{MODELS}:{model}", device="cpu", ranks=2, steps=2)
    check = result.check("gradients_correct")
    assert (check.verdict, result.verdict) == ("fail", "fail")
    assert f"gradient of {name} is not" in check.cause


@pytest.mark.idle
def test_a_slowdown_under_load_is_found():
    result = trainmark.run(
        "sustained", model=f"{MODELS}:slowing", device="cpu", ranks=2, warmup=2, duration=5
    )
    assert result.metric("throughput_drift").value < -0.4
    assert [finding.kind for finding in result.findings] == ["throughput_drift"]
    windows = result.select("window_throughput")
    assert windows[0].value > 2 * windows[-1].value and windows[-1].labels["end_s"] >= 4.9


def test_a_leak_is_found():
    result = trainmark.run(
        "sustained", model=f"{MODELS}:leaking", device="cpu", ranks=2, warmup=2, duration=0.3
    )
    assert result.metric("memory_growth").value == pytest.approx(100 * MIB, rel=0.1)
    assert ("memory_growth", [1]) in [(finding.kind, finding.ranks) for finding in result.findings]


@pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's count of mapped files")
def test_a_mapped_file_is_neither_a_ranks_memory_nor_a_leak_but_shared_memory_is():
    given = {"model": f"{MODELS}:mapping_a_file", "device": "cpu", "ranks": 2}
    usual, mapping = (each.value for each in trainmark.run("memory", **given).select("peak_memory"))
    growth = trainmark.run("sustained", warmup=2, duration=0.3, **given).metric("memory_growth").value
    assert [mapping - usual, growth] == pytest.approx([24 * MIB] * 2, abs=4 * MIB)


def test_the_small_differences_between_the_ranks_of_a_tiny_model_are_no_imbalance():
    result = trainmark.run("memory", ranks=3, inject={"ballast_rank": 1, "ballast": "512KiB"}, **TINY)
    assert result.check("memory_imbalance").verdict == "pass"


def test_emulation_that_cannot_keep_up_says_so():
    result = trainmark.run(
        "scaling", device="emulated", ranks=1, steps=2, step_time="1us", tensor_dims=[4096, 4096]
    )
    assert any("Raise step_time" in warning for warning in result.warnings)


@needs_affinity
def test_too_few_cores_make_a_miss_inconclusive(start):
    done = start(
        "-c",
        PINNED + COMMAND,
        "run",
        "scaling",
        "--device",
        "cpu",
        "-n",
        "[4]",
        "steps=4",
        "step_time=30ms",
        "-o",
        "r",
    ).finish()
    check = trainmark.load("r").check("scaling_efficiency")
    assert (done.code, check.verdict) == (4, "inconclusive")
    assert "4 ranks computed on 1 core" in check.reason and "Too few cores" in done.out


@needs_affinity
def test_other_work_is_noticed_and_makes_a_miss_inconclusive(start):
    hog = start("-c", PINNED + "while True: pass")
    try:
        words = ["--device", "emulated", "-n", "2", "steps=10", "step_time=50ms", "inject.sync_delay=100ms"]
        done = start(
            "-c",
            PINNED + COMMAND,
            "run",
            "gradient-sync",
            *words,
            "-o",
            "r",
        ).finish()
    finally:
        hog.process.kill()
    check = trainmark.load("r").check("communication_overhead")
    assert (done.code, check.verdict) == (4, "inconclusive")
    assert "other work" in check.reason and "Other work used" in done.out


@pytest.mark.idle
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_scaling_is_the_same_when_memory_holds_only_one_size_at_a_time(monkeypatch, strategy):
    monkeypatch.setattr("trainmark.benchmarks.scaling.measure._room_for_all_sizes", lambda _: False)
    inject = {"slow_rank": 2, "slow_by": 1}
    result = trainmark.run(
        "scaling",
        ranks=[2, 3],
        steps=4,
        warmup=2,
        strategy=strategy,
        inject=inject,
        **TINY | {"step_time": 0.1},
    )
    efficiencies = [metric.value for metric in result.select("scaling_efficiency")]
    assert efficiencies[0] > 0.7 > 0.6 > efficiencies[1]


def test_under_fsdp_building_the_whole_model_does_not_hide_an_imbalance():
    result = trainmark.run(
        "memory", model=f"{MODELS}:deep_and_uneven", device="cpu", strategy="fsdp", ranks=8, batch_size=1
    )
    peaks = [metric.value for metric in result.select("peak_memory")]
    assert peaks[1] - statistics.median(peaks) == pytest.approx(25 * MIB, rel=0.2)
    assert min(peaks) < 64 * MIB
    assert result.check("memory_imbalance").verdict == "fail"


def test_the_first_steps_are_not_taken_for_a_leak():
    result = trainmark.run(
        "sustained", device="cpu", ranks=1, tensor_count=16, step_time=0, warmup=0, duration=0.3
    )
    assert result.metric("memory_growth").value < 32 * MIB
