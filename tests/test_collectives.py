"""Collectives: their sizes and formulas, their check of values, and their table."""

import contextlib
import os
import signal
import time

import pytest
import torch.distributed as dist
from support import wait_for

import trainmark
from trainmark import UsageError
from trainmark.benchmarks.collectives import exchanges
from trainmark.benchmarks.collectives.exchanges import exchange
from trainmark.benchmarks.collectives.metrics import fit, of_calls, still_rises
from trainmark.benchmarks.collectives.operations import OPERATIONS
from trainmark.benchmarks.collectives.settings import Options
from trainmark.cluster.executor import JobExecutor

pytestmark = pytest.mark.ranks

FEW = {"device": "cpu", "steps": 3, "warmup": 1}
CALLS = {
    "all_reduce": "all_reduce",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "all_to_all": "all_to_all_single",
    "all_to_all_uneven": "all_to_all_single",
    "gather": "gather",
    "scatter": "scatter",
    "send_recv": "batch_isend_irecv",
    "all_gather": "all_gather_single",
    "reduce_scatter": "reduce_scatter_single",
}


@pytest.mark.parametrize(
    ("operation", "bus"),
    [
        ("all_reduce", 1.5),
        ("all_gather", 0.75),
        ("all_to_all_uneven", 0.75),
        ("scatter", 0.75),
        ("send_recv", 1),
        ("reduce", 1),
    ],
)
def test_a_gigabyte_in_a_second_on_four_ranks(operation, bus):
    labels = {"op": operation, "ranks": 4, "size_bytes": 10**9}
    _, *metrics = of_calls([[0.1, 1.5], [1.0, 1.0], [1.4, 0.2]], labels)
    assert [metric.value for metric in metrics] == [1, 1e9, bus * 1e9]


def test_sizes_are_those_of_nccl_tests():
    settings = Options(min_size=8, max_size=256)
    assert settings.message_sizes("all_reduce", 3, "fp32") == [8, 16, 32, 64, 128, 256]
    assert settings.message_sizes("all_gather", 3, "fp32") == [48, 96, 240]
    assert Options(min_size="1M", max_size="3M", size_step="1M").message_sizes("reduce", 2, "int8") == [
        2**20,
        2**21,
        3 * 2**20,
    ]
    assert Options(ops="allreduce,AllToAllv").ops == ("all_reduce", "all_to_all_uneven")


def test_the_fit_finds_a_known_line_or_says_nothing():
    assert fit({2**power: 30e-6 + 2**power / 2e9 for power in range(3, 28)}) == pytest.approx((30e-6, 2e9))
    assert fit({8: 30e-6, 16: 31e-6, 32: 30e-6}) is None


def test_every_operation_gives_right_values_on_three_ranks():
    result = trainmark.run("collectives", ranks=3, min_size=1000, max_size=1_000_000, size_factor=1000, **FEW)
    assert result.meets_requirements and result.check("collectives_correct").verdict == "pass"
    assert {metric.labels["op"] for metric in result.select("latency")} == set(OPERATIONS)
    assert [metric.labels["size_bytes"] for metric in result.select("bus_bandwidth", op="gather")] == [
        960,
        999_984,
    ]
    assert [metric.value for metric in result.select("wrong_values")] == [0] * 20


def test_every_data_type_is_exact_and_a_call_that_moves_nothing_is_caught():
    def sweep(rank):
        wrong, exchanges._COMPARED_AT_ONCE = {}, 500
        for datatype in ("fp16", "bf16", "fp64", "int8", "uint8", "int32", "int64"):
            for operation in CALLS:
                assert exchange(operation, 4800, datatype, rank.device).count_wrong() == 0
        for operation, name in CALLS.items():
            real = getattr(dist, name, None)
            setattr(dist, name, lambda *_, **__: [])
            wrong[operation] = exchange(operation, 4800, "fp32", rank.device).count_wrong()
            setattr(dist, name, real)
        return wrong

    by_rank = JobExecutor(False, 60).run(sweep, ranks=3)
    assert [operation for operation in CALLS if not any(wrong[operation] for wrong in by_rank)] == []
    assert [wrong["send_recv"] for wrong in by_rank] == [1200] * 3


def after_each_broadcast(monkeypatch, effect):
    real_run = JobExecutor.run

    def with_the_effect(rank, function, *args):
        real = dist.broadcast

        def broadcast(tensor, source):
            real(tensor, source)
            effect(rank, tensor)

        dist.broadcast = broadcast
        return function(rank, *args)

    monkeypatch.setattr(
        JobExecutor, "run", lambda self, *args, ranks: real_run(self, with_the_effect, *args, ranks=ranks)
    )


@pytest.mark.parametrize("ending", ["a rank dies", "interrupt"])
def test_a_run_that_ends_in_a_sweep_keeps_its_sizes_and_its_wrong_values(monkeypatch, ending):
    supervisor = os.getpid()

    def effect(rank, tensor):
        tensor[-1] += rank.index == 1 and len(tensor) == 2
        if rank.index == 1 and len(tensor) == 8:
            # The sweep before this one must be on the disk already, in case the supervisor is killed.
            wait_for(lambda: trainmark.load("out").select("latency", op="all_reduce"))
            time.sleep(1)
            os.kill(*(supervisor, signal.SIGINT) if ending == "interrupt" else (os.getpid(), signal.SIGKILL))
            time.sleep(60)

    after_each_broadcast(monkeypatch, effect)
    with contextlib.suppress(KeyboardInterrupt):
        trainmark.run("collectives", ranks=2, ops="all_reduce,broadcast", max_size=64, out="out", **FEW)
    result = trainmark.load("out")
    assert result.status == ("interrupted" if ending == "interrupt" else "failed")
    assert [each.labels["size_bytes"] for each in result.select("latency")] == [8, 16, 32, 64, 8, 16]
    assert result.check("collectives_correct").verdict == "fail"


def test_the_ranks_start_once_for_each_world_size(monkeypatch):
    real_start, started = JobExecutor.start, []

    def start(self, function, *args, ranks, **more):
        started.append(ranks)
        return real_start(self, function, *args, ranks=ranks, **more)

    monkeypatch.setattr(JobExecutor, "start", start)
    sweeps = {"ops": "all_reduce,barrier", "dtype": "fp32,int8", "max_size": 64}
    result = trainmark.run("collectives", ranks=[2, 3], **sweeps | FEW)
    assert [ranks for ranks in started if ranks > 1] == [2, 3] and len(result.select("latency")) == 18
    assert any("requires no bandwidth" in each and "all_reduce on 3 ranks" in each for each in result.scope)


def test_a_curve_still_rises_until_two_doublings_add_little():
    # An all-reduce on eight A100s, in microseconds by MiB, from a published log of nccl-tests.
    times = {16: 226, 32: 374.3, 64: 584.5, 128: 1162.2, 256: 2112.2, 512: 4200.3, 1024: 8159.5, 2048: 16215}
    rising = [last for last in times if still_rises({size: times[size] for size in times if size <= last})]
    assert rising == [32, 64, 128, 256, 512]


def test_one_wrong_value_fails_the_run_and_names_its_rank(monkeypatch):
    def effect(rank, tensor):
        tensor[-1] += rank.index == 1 and len(tensor) == 4

    after_each_broadcast(monkeypatch, effect)
    result = trainmark.run("collectives", ranks=2, ops="broadcast", max_size=32, **FEW)
    assert (
        result.verdict == "fail"
        and "broadcast of 16 B on rank 1 of 2" in result.check("collectives_correct").reason
    )
    assert [metric.value > 0 for metric in result.select("wrong_values")] == [False, True, False]


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"ranks": 1}, "no bandwidth to measure"),
        ({"max_size": "1TiB"}, "need 6 TiB, but .* is available"),
        ({"min_size": "1GiB"}, "must be at most max_size"),
        ({"min_size": 64, "max_size": 32}, "must be at most max_size"),
        ({"size_step": 1}, "over 10,000 sizes"),
        ({"ops": "all_gather", "max_size": 16}, "too small"),
        ({"ops": "all_shuffle"}, "must be all_reduce"),
    ],
)
def test_what_cannot_be_measured_is_refused(tmp_path, given, said):
    with pytest.raises(UsageError, match=said):
        trainmark.run("collectives", **{"ranks": 2} | FEW | given)
    assert list(tmp_path.iterdir()) == []


def test_the_table_has_the_columns_of_nccl_tests(cli_here):
    command = cli_here(
        "run", "collectives", "-n", 2, "--device", "cpu", "ops=[all_gather,barrier]", "max_size=1M", "steps=3"
    )
    rows = [line.split() for line in command.out.splitlines()]
    assert (
        command.code == 0
        and ["size", "count", "type", "time", "p50", "p99", "algbw", "busbw", "#wrong"] in rows
    )
    (row,) = (row for row in rows if row[:3] == ["1048576", "131072", "fp32"])
    rate = float(row[6]) * (1e9 if "(GB/s)" in command.out else 1e6)
    assert rate == pytest.approx(1048576 / float(row[3]) * 1e6, rel=0.05) and row[-1] == "0"
