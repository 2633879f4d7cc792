import os

import pytest
import torch
import torch.distributed as dist
from reference import update_error
from support import BRIEF, SMALL_MODELS

import trainmark
from trainmark.cluster.executor import JobExecutor

one_gpu = pytest.mark.cuda
two_gpus = pytest.mark.cuda(gpus=2)
SIZES = [pytest.param(1, marks=one_gpu), pytest.param(2, marks=two_gpus)]


@pytest.mark.parametrize("ranks", SIZES)
def test_each_rank_has_its_own_gpu_even_if_the_caller_uses_cuda(ranks):
    def work():
        value = torch.ones(1, device="cuda")
        dist.all_reduce(value)
        return value.item(), torch.cuda.current_device() == int(os.environ["LOCAL_RANK"])

    torch.ones(1, device="cuda")
    assert trainmark.launch(work, ranks=ranks, device="cuda") == [(ranks, True)] * ranks


@one_gpu
def test_timing_waits_for_the_device():
    def work(rank):
        factor = torch.randn(8192, 8192, device=rank.device)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def multiply():
            start.record()
            for _ in range(5):
                factor @ factor
            end.record()

        [took_s] = rank.time(multiply, warmup=1, repeat=1)
        end.synchronize()
        return took_s, start.elapsed_time(end) / 1e3

    [(took_s, device_s)] = JobExecutor(cuda=True, timeout_s=120).run(work, ranks=1)
    assert 0.99 * device_s < took_s < 1.5 * device_s


@one_gpu
def test_the_tensors_model_fills_its_step_time():
    result = trainmark.run("scaling", device="cuda", ranks=1, steps=10, step_time="100ms")
    assert result.metric("step_time").stats.median == pytest.approx(0.1, rel=0.25)


@pytest.mark.parametrize("ranks", SIZES)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("model", SMALL_MODELS)
def test_ranks_train_as_one_process_does(model, strategy, ranks):
    assert update_error(ranks, device="cuda", model=model, strategy=strategy, **SMALL_MODELS[model]) < 1e-2


@one_gpu
def test_ballast_shows_on_the_device_and_in_the_allocator():
    usual, loaded = (
        trainmark.run("memory", device="cuda", ranks=1, inject={"ballast_rank": 0, "ballast": size})
        for size in (0, "1GiB")
    )
    for name in ("peak_memory", "allocator_peak_memory"):
        assert loaded.metric(name).value - usual.metric(name).value == pytest.approx(2**30, rel=0.1)
    assert usual.metric("peak_memory").value > usual.metric("allocator_peak_memory").value


@pytest.mark.parametrize("ranks", SIZES)
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("tensors", {"fault": "hang"}),
        ("mlp", {"precision": "fp16", "compression": "fp16"}),
        ("cnn", {"strategy": "fsdp", "precision": "bf16"}),
        ("transformer", {"strategy": "fsdp", "precision": "fp16"}),
    ],
)
def test_the_scorecard(model, settings, ranks):
    result = trainmark.validate(
        ranks=ranks,
        model=model,
        batch_size=4,
        scenarios=f"{ranks}:0",
        **BRIEF,
        **SMALL_MODELS[model],
        **settings,
    )
    assert (result.errors, result.system.device, result.system.backend) == ([], "cuda", "nccl")
    assert len(result.system.hosts[0].gpus) == ranks and result.system.versions["nccl"]
    assert result.check("recovered_state").verdict == "pass"
    assert result.check("gradients_correct").verdict == ("pass" if ranks > 1 else "skipped")


@two_gpus
def test_a_sync_delay_is_found():
    def exposed_s(delay):
        result = trainmark.run(
            "gradient-sync", device="cuda", ranks=2, steps=15, step_time="20ms", inject={"sync_delay": delay}
        )
        return result.metric("exposed_sync_time").stats.median

    assert exposed_s("50ms") - exposed_s(None) == pytest.approx(0.05, abs=0.005)
