"""What only real GPUs can show. All of `make test-gpu` has six minutes, and a job takes seconds to start."""

import functools
import os
import signal
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import users
from reference import _both_ways
from support import BRIEF, SMALL_MODELS

import trainmark
from trainmark.benchmarks.common.model_probe import probe_model
from trainmark.cluster.base import Cluster
from trainmark.cluster.executor import JobExecutor
from trainmark.core.settings import Settings
from trainmark.training.torchapi import unfinished_nccl_collectives

one_gpu = pytest.mark.cuda
two_gpus = pytest.mark.cuda(gpus=2)
SIZES = [pytest.param(1, marks=one_gpu), pytest.param(2, marks=two_gpus)]
CASES = [(model, strategy) for model in SMALL_MODELS for strategy in ("ddp", "fsdp")]
SMALL = {"device": "cuda", "batch_size": 4, "report": False} | BRIEF


def is_shared():
    return torch.cuda.device_count() < 2


@pytest.mark.parametrize("ranks", SIZES)
def test_each_rank_has_its_gpu_and_gloo_too_even_if_the_caller_uses_cuda(ranks):
    def work():
        on_gpu, on_host = torch.ones(1, device="cuda"), torch.ones(1)
        dist.all_reduce(on_gpu)
        dist.all_reduce(on_host)
        return on_gpu.item(), on_host.item(), torch.cuda.current_device()

    torch.ones(1, device="cuda")
    expected = [(ranks, ranks, rank % torch.cuda.device_count()) for rank in range(ranks)]
    assert trainmark.launch(work, ranks=ranks, device="cuda") == expected


@one_gpu
def test_timing_waits_for_the_device():
    def work(rank):
        factor = torch.randn(8192, 8192, device=rank.device)
        product = torch.empty_like(factor)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def multiply():
            start.record()
            for _ in range(20):
                torch.mm(factor, factor, out=product)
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


@functools.cache
def update_errors(ranks):
    """One job trains every case."""

    def work(rank):
        here = SimpleNamespace(cluster=Cluster(), run=lambda function, *args, ranks: [function(rank, *args)])
        errors = {}
        for model, strategy in CASES:
            given = {"model": model, "strategy": strategy} | SMALL_MODELS[model]
            settings = Settings(device="cuda", ranks=ranks, batch_size=4, **given)
            errors[model, strategy] = _both_ways(rank, probe_model(here, settings, [ranks]).spec)
        return errors

    return JobExecutor(True, 120, ["torch.distributed.fsdp"]).run(work, ranks=ranks)


@pytest.mark.parametrize("ranks", SIZES)
@pytest.mark.parametrize(("model", "strategy"), CASES)
def test_ranks_train_as_one_process_does(model, strategy, ranks):
    assert max(errors[model, strategy] for errors in update_errors(ranks)) < 1e-2


@one_gpu
def test_ballast_shows_on_the_device_and_in_the_allocator():
    usual, loaded = (
        trainmark.run("memory", device="cuda", ranks=1, inject={"ballast_rank": 0, "ballast": size})
        for size in (0, "1GiB")
    )
    for name in ("peak_memory", "allocator_peak_memory"):
        assert loaded.metric(name).value - usual.metric(name).value == pytest.approx(2**30, rel=0.1)
    assert usual.metric("peak_memory").value > usual.metric("allocator_peak_memory").value


@pytest.mark.parametrize(
    ("ranks", "model", "settings"),
    [
        pytest.param(1, "cnn", {"strategy": "fsdp", "precision": "bf16"}, marks=one_gpu),
        pytest.param(2, "tensors", {"fault": "hang"}, marks=two_gpus),
        pytest.param(2, "transformer", {"strategy": "fsdp", "precision": "fp16"}, marks=two_gpus),
    ],
)
def test_the_scorecard(ranks, model, settings):
    settings = settings | SMALL | SMALL_MODELS[model]
    result = trainmark.validate(ranks=ranks, model=model, scenarios=f"{ranks}:0", **settings)
    assert (result.errors, result.system.device, result.system.backend) == ([], "cuda", "nccl")
    [host] = result.system.hosts
    assert len(host.gpus) == min(ranks, torch.cuda.device_count()) and result.system.versions["nccl"]
    assert result.check("recovered_state").verdict == "pass"
    assert result.check("gradients_correct").verdict == ("pass" if ranks > 1 else "skipped")
    assert result.system.shared_gpus == (ranks > 1 and is_shared())
    if ranks > 1:
        assert host.nccl_transports and (host.nccl_transports == ["NET/Socket"] or not is_shared())


@two_gpus
def test_a_delay_of_compressed_gradients_is_found():
    settings = {"model": "mlp", "precision": "fp16", "compression": "fp16"} | SMALL | SMALL_MODELS["mlp"]
    result = trainmark.run("gradient-sync", ranks=2, inject={"sync_delay": "200ms"}, **settings)
    assert result.errors == [] and result.check("gradients_correct").verdict == "pass"
    assert 0.15 < result.metric("exposed_sync_time").stats.median < 0.4


@two_gpus
def test_links_are_timed_and_on_a_shared_gpu_not_judged():
    result = trainmark.run("links", device="cuda", ranks=2, link_size="4MiB", report=False)
    assert result.errors == [] and len(result.select("link_bandwidth")) == 2
    if is_shared():
        assert not result.findings and "pass" not in {check.verdict for check in result.checks}


def train(on_failure, victim):
    model, optimizer = users.make()
    trainer = trainmark.Trainer(
        model.cuda(), optimizer, loss=users.error, on_failure=on_failure, checkpoint_every=0
    )
    losses = []
    for step, batch in enumerate(users.batches(6)):
        if (trainer.rank, step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (victim, 3, "0"):
            os.kill(os.getpid(), signal.SIGKILL)
        losses.append(trainer.step(trainer.share(batch)))
    return losses, str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)


@two_gpus
def test_a_trainer_replaces_a_lost_rank_or_goes_on_without_its_gpu():
    undisturbed = trainmark.launch(train, "stop", None, ranks=2, device="cuda")
    assert trainmark.launch(train, "replace", 1, ranks=2, device="cuda") == undisturbed
    [(losses, gpu)] = trainmark.launch(train, "shrink", 0, ranks=2, device="cuda")
    assert losses == pytest.approx(undisturbed[1][0], rel=1e-3) and gpu == undisturbed[1][1]


@two_gpus
def test_a_rank_that_spins_behind_a_collective_is_timed_out_and_not_blamed():
    def work():
        value = torch.ones(1, device="cuda")
        time.sleep(1)  # until torch's watchdog has seen the first all-reduce end
        assert unfinished_nccl_collectives() == {}, "torch's flight recorder cannot be read"
        while dist.get_rank() == 1:
            pass
        dist.all_reduce(value)
        return value.item()

    with pytest.raises(trainmark.RankError, match="kept the other ranks waiting") as failure:
        trainmark.launch(work, ranks=2, device="cuda", timeout=15)
    assert failure.value.rank == 1
