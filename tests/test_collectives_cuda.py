"""`collectives` over NCCL."""

import time

import pytest
import torch
import torch.distributed as dist

import trainmark
from trainmark.benchmarks.collectives.exchanges import exchange
from trainmark.benchmarks.collectives.operations import OPERATIONS, buffer_bytes
from trainmark.benchmarks.collectives.timing import GPU_RESERVE_BYTES
from trainmark.cluster.executor import JobExecutor

two_gpus = pytest.mark.cuda(gpus=2)
ON_GPUS = {"device": "cuda", "ranks": 2, "warmup": 1, "report": False}


@two_gpus
def test_every_operation_gives_right_values():
    sizes = {"min_size": 1000, "max_size": 1_000_000, "size_factor": 1000}
    result = trainmark.run("collectives", steps=3, **ON_GPUS | sizes)
    assert result.status == "complete", result.errors
    assert result.check("collectives_correct").verdict == "pass"
    for name in ("latency", "blocking_latency"):
        assert {each.labels["op"] for each in result.select(name)} == set(OPERATIONS)


@two_gpus
def test_the_default_sweep_goes_beyond_128_mib_unless_the_gpu_is_shared():
    result = trainmark.run("collectives", ops="all_reduce", min_size="128MiB", steps=3, **ON_GPUS)
    assert result.status == "complete", result.errors
    largest = max(each.labels["size_bytes"] for each in result.select("latency"))
    if result.system.shared_gpus:
        assert largest == 2**27
    else:
        assert largest == 2**33 or any("ended early" in each for each in result.warnings)


@two_gpus
def test_queued_calls_are_timed_until_they_finish():
    def bare_loop():
        tensor = torch.zeros(2**23, device="cuda")
        for _ in range(2):  # the first round is a warm-up
            start = time.perf_counter()
            for _ in range(10):
                dist.all_reduce(tensor)
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / 10

    bare_s = max(trainmark.launch(bare_loop, ranks=2, device="cuda"))
    result = trainmark.run(
        "collectives", ops="all_reduce", min_size="32M", max_size="32M", steps=10, **ON_GPUS
    )
    assert bare_s / 2 < result.metric("latency").value < 2 * bare_s


@pytest.mark.cuda
@pytest.mark.parametrize("datatype", ["fp32", "int8"])
def test_the_check_of_a_large_message_fits_in_the_reserve(datatype):
    def check(rank):
        wrong = exchange("all_to_all", 2**30, datatype, rank.device).count_wrong()
        return wrong, torch.cuda.max_memory_allocated() - buffer_bytes("all_to_all", 2**30, 1)

    [(wrong, extra_bytes)] = JobExecutor(cuda=True, timeout_s=120).run(check, ranks=1)
    assert wrong == 0 and 0 <= extra_bytes < GPU_RESERVE_BYTES / 4
