"""What `collectives` does on GPUs, against a stand-in that has a queue, a clock and a limited memory."""

import time
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from saved_runs import STORED

import trainmark
from trainmark import UsageError
from trainmark.benchmarks.collectives import measure, metrics, timing
from trainmark.benchmarks.collectives.operations import buffer_bytes
from trainmark.cluster.executor import JobExecutor
from trainmark.comparison.noise import Side
from trainmark.comparison.verdict import compare
from trainmark.core.result import Gpu, Metric
from trainmark.declarations import Declarations
from trainmark.report import repeat

MIB, GIB = 2**20, 2**30
KERNEL_S, LAUNCH_S, WAKING_S = 20e-6, 5e-6, 15e-6


class StandInGpu:
    """A call only queues its work. The host's clock catches up with the queue when it waits."""

    def __init__(self, free_bytes, rate):
        self.free_bytes, self.rate = free_bytes, rate
        self.now = self.busy_until = 0.0

    def install(self, rank):
        gpu, real_tensor = self, torch.tensor

        class Event:
            def __init__(self, **_):
                self.at = 0.0

            def record(self, _=None):
                self.at = max(gpu.now, gpu.busy_until)

            def query(self):
                gpu.wait()
                return True

            def elapsed_time(self, end):
                return 1e3 * (end.at - self.at)

        rank.device = torch.device("cuda", 0)
        time.perf_counter = lambda: self.now
        torch.tensor = lambda value, dtype, device: real_tensor(value, dtype=dtype)
        torch.cuda.Event, torch.cuda.synchronize = Event, lambda _: self.wait()
        torch.cuda.current_stream = lambda _: Event()
        torch.cuda.mem_get_info = lambda _: (self.free_bytes, 0)
        timing.exchange = self.exchange

    def wait(self):
        self.now = max(self.now, self.busy_until + WAKING_S)

    def allocate(self, size_bytes):
        self.free_bytes -= size_bytes
        assert self.free_bytes >= 0, "out of memory"

    def exchange(self, operation, size_bytes, *_):
        def call():
            self.now += LAUNCH_S
            self.busy_until = max(self.now, self.busy_until) + KERNEL_S + size_bytes / self.rate

        self.allocate(held_bytes := buffer_bytes(operation, size_bytes, 2))
        weakref.finalize(call, self.allocate, -held_bytes)
        return SimpleNamespace(call=call, count_wrong=lambda: 0)


@pytest.fixture
def run_on_gpus(monkeypatch):
    def run(free_bytes=(80 * GIB, 80 * GIB), rate=200e9, gpus=2, **given):
        real_run = JobExecutor.run

        def on_the_stand_in(rank, function, *args):
            StandInGpu(free_bytes[rank.index], rate).install(rank)
            return function(rank, *args)

        def run_job(self, function, *args, ranks):
            wrapper = [on_the_stand_in] if function is timing.time_sweeps else []
            return real_run(self, *wrapper, function, *args, ranks=ranks)

        def on_gpus(function):
            def with_gpus(context):
                settings = context.settings.model_copy(update={"device": "cuda"})
                found = replace(
                    context.probe(),
                    free_memory=[(each, 1) for each in free_bytes],
                    gpus=[Gpu(index=index, name="stand-in", memory_bytes=80 * GIB) for index in range(gpus)],
                )
                return function(
                    replace(context, plan=replace(context.plan, settings=settings), probe=lambda: found)
                )

            return with_gpus

        monkeypatch.setattr(JobExecutor, "run", run_job)
        monkeypatch.setattr(JobExecutor, "shares_gpus", lambda _, ranks: ranks > gpus)
        monkeypatch.setattr(measure, "prepare", on_gpus(measure.prepare))
        monkeypatch.setattr(measure, "run", on_gpus(measure.run))
        given = {"ops": "all_reduce", "min_size": "1M"} | given
        result = trainmark.run("collectives", ranks=2, device="cpu", report=False, **given)
        assert result.status == "complete", result.errors
        return result.model_copy(update={"system": result.system.model_copy(update={"device": "cuda"})})

    return run


def largest(result, operation="all_reduce"):
    return max(each.labels["size_bytes"] for each in result.select("latency", op=operation))


def notes(result):
    return " ".join(each for each in result.warnings if each.startswith("On 2 ranks"))


@pytest.mark.ranks
def test_calls_are_queued_and_the_default_sweep_reaches_8_gib(run_on_gpus):
    result = run_on_gpus(min_size=8)
    assert largest(result) == result.settings["max_size"] == 8 * GIB and not notes(result)
    assert result.metric("latency", size_bytes=8).value == pytest.approx(KERNEL_S, rel=1e-3)
    waited_s = result.metric("blocking_latency", size_bytes=8).value
    assert waited_s == pytest.approx(LAUNCH_S + KERNEL_S + WAKING_S, rel=1e-3)
    assert result.metric("bus_bandwidth", size_bytes=8 * GIB).value == pytest.approx(200e9, rel=1e-3)
    assert result.metric("fitted_latency").value == pytest.approx(KERNEL_S, rel=1e-3)
    assert "max_size" not in repeat.command(Declarations(result))[0]


@pytest.mark.ranks
def test_each_operation_goes_as_far_as_the_fullest_gpu_allows(run_on_gpus):
    result = run_on_gpus(free_bytes=(80 * GIB, 6 * GIB), ops="all_reduce,all_to_all,barrier")
    assert [largest(result, each) for each in ("all_reduce", "all_to_all")] == [4 * GIB, 2 * GIB]
    assert "all_reduce (4 GiB); all_to_all (2 GiB): a larger message does not fit" in notes(result)


@pytest.mark.ranks
@pytest.mark.parametrize(("rate", "size_bytes"), [(3e9, 2 * GIB), (10e6, 128 * MIB)])
def test_a_slow_network_ends_the_default_sweep(run_on_gpus, rate, size_bytes):
    result = run_on_gpus(rate=rate)
    assert largest(result) == size_bytes and "would take over 1 s" in notes(result)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("given", "size_bytes"),
    [
        ({"max_size": "128MiB"}, 128 * MIB),
        ({"max_size": "16GiB", "rate": 1e9}, 16 * GIB),
        ({"size_step": "127MiB"}, 128 * MIB),
        ({"gpus": 1}, 128 * MIB),
        ({"min_size": "1GiB"}, 8 * GIB),
    ],
)
def test_the_users_sizes_keep_their_meaning_and_a_shared_gpu_gets_small_ones(run_on_gpus, given, size_bytes):
    result = run_on_gpus(**given)
    assert largest(result) == result.settings["max_size"] == size_bytes
    if "max_size" in given:
        assert f"max_size={size_bytes}" in repeat.command(Declarations(result))[0]


@pytest.mark.ranks
def test_a_curve_that_still_rises_is_noted(run_on_gpus):
    note = notes(run_on_gpus(max_size="8MiB"))
    assert "still rising at the largest message of all_reduce (8 MiB)" in note and "Raise max_size" in note


@pytest.mark.ranks
@pytest.mark.parametrize("key", ["max_size", "min_size"])
def test_a_size_that_was_asked_for_and_does_not_fit_is_refused(run_on_gpus, key):
    with pytest.raises(UsageError, match=f"need 9 GiB, but 6 GiB is available on the GPU; lower {key}"):
        run_on_gpus(free_bytes=(6 * GIB, 6 * GIB), ops="send_recv", **{key: "4GiB"})


def saved(max_size, *, released=False, rate=200e9, ended_at=None):
    """A run on GPUs. The first release waited for each call, and called that `latency`."""
    found = []
    for size_bytes in (4**power for power in range(2, 18) if 4**power <= (ended_at or max_size)):
        labels = {"op": "all_reduce", "ranks": 2, "dtype": "fp32", "size_bytes": size_bytes}
        queued_s = [(KERNEL_S + size_bytes / rate) * each for each in (0.999, 1.001) * 10]
        waited_s = [each + LAUNCH_S + WAKING_S for each in queued_s]
        found += metrics.of_calls([waited_s if released else queued_s], labels)
        found += metrics.of_blocking_calls([waited_s], labels) if size_bytes <= GIB and not released else ()
    own = [each.model_copy(update={"benchmark": "collectives"}) for each in found if isinstance(each, Metric)]
    run = {"benchmarks": ["collectives"], "metrics": own, "checks": [], "findings": []}
    system = STORED.system.model_copy(update={"device": "cuda"})
    return Side(STORED.model_copy(update=run | {"system": system, "settings": {"max_size": max_size}}))


@pytest.mark.parametrize("max_size", [128 * MIB, 8 * GIB])
@pytest.mark.parametrize("order", [1, -1])
def test_a_released_run_is_compared_with_calls_that_were_waited_for(max_size, order):
    found = compare(*(saved(max_size, released=True), saved(8 * GIB, ended_at=max_size))[::order], 0.05)
    judged = [each for each in found.changes if each.better]
    assert found.verdict == "pass" and {each.verdict for each in judged} == {"within_threshold"}
    assert {each.name for each in judged if each.labels["size_bytes"] == 16} == {"latency", "bus_bandwidth"}


def test_a_released_baseline_still_catches_a_slower_network():
    found = compare(saved(128 * MIB, released=True), saved(8 * GIB, rate=150e9), 0.05)
    assert found.verdict == "regression" and "improvement" not in {each.verdict for each in found.changes}


def test_sizes_may_be_lacking_because_the_sweep_ended_early_but_not_because_the_user_left_them_out():
    assert compare(saved(8 * GIB), saved(8 * GIB, ended_at=GIB), 0.05).verdict == "pass"
    assert compare(saved(8 * GIB), saved(GIB), 0.05).verdict == "inconclusive"
