import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from own_models import wide_activations
from support import MODELS, SMALL_MODELS, TINY
from users import batches, error, launch, make

import trainmark
from trainmark.analysis import shares
from trainmark.benchmarks.common.model_probe import probe_model
from trainmark.benchmarks.common.trainers import build_trainer
from trainmark.cluster.executor import JobExecutor
from trainmark.core.settings import Settings

pytestmark = pytest.mark.ranks


@given(st.lists(st.floats(0.001, 1000), min_size=1, max_size=9), st.integers(0, 500))
def test_shares_keep_the_total_and_leave_no_rank_without_work(weights, extra):
    total = len(weights) + extra
    sizes = shares.split(total, weights)
    assert sum(sizes) == total and min(sizes) >= min(2, total // len(weights))
    ideal = [total * weight / sum(weights) for weight in weights]
    assert min(ideal) < 2 or sizes == pytest.approx(ideal, abs=1)


def test_memory_is_levelled_as_far_as_samples_can_do_it():
    assert shares.level_memory([20, 20, 20], [300, 300, 450], 10) == [25, 25, 10]
    assert shares.level_memory([20, 20, 20], [300, 300, 9000], 10) == [29, 29, 2]


@pytest.mark.alone
def test_balancing_by_speed_wins_back_a_slow_rank():
    asked = TINY | {"step_time": "100ms", "inject": {"slow_rank": 2, "slow_by": 0.5}}
    result = trainmark.run("sustained", ranks=4, balance="speed", duration=1, warmup=2, **asked)
    found = [metric.value for metric in result.select("batch_share")]
    assert sum(found) == 256 and found == pytest.approx([70, 70, 46.5, 70], abs=4)
    # Unbalanced, no step can be shorter than the slow rank's 150 ms.
    assert 0.109 < result.metric("step_time").stats.median < 0.15 / 1.15
    assert [finding.ranks for finding in result.findings if finding.kind == "balanced"] == [[2]]


@pytest.mark.alone
def test_a_trainer_follows_a_rank_that_turns_slow_and_trains_as_without():
    def work():
        model, optimizer = make()
        model.register_forward_pre_hook(lambda _, inputs: time.sleep(len(inputs[0]) * sample_s))
        trainer, losses, sizes = trainmark.Trainer(model, optimizer, loss=error, balance="speed"), [], []
        for step, batch in enumerate(batches(16, samples=40)):
            sample_s = 0.006 if trainer.rank and step >= 5 else 0.002
            losses.append(trainer.step(own := trainer.share(batch)))
            sizes.append(len(own[0]))
        return losses, sizes

    losses, sizes = launch(work, ranks=2)[1]
    assert sizes[5] == pytest.approx(20, abs=2) and sizes[-1] == pytest.approx(10, abs=2)
    alone = trainmark.Trainer(*make(), loss=error)
    assert losses == pytest.approx([alone.step(batch) for batch in batches(16, samples=40)], rel=1e-4)


def test_balancing_by_memory_makes_room_for_ballast():
    asked = {"model": f"{MODELS}:wide_activations", "device": "cpu", "ranks": 2}
    even, balanced = (
        trainmark.run("memory", balance=balance, inject={"ballast_rank": 1, "ballast": "40MiB"}, **asked)
        for balance in ("none", "memory")
    )
    assert even.metric("memory_imbalance").value > 0.2 and balanced.metric("memory_imbalance").value < 0.1
    assert sum(metric.value for metric in balanced.select("batch_share")) == 128


def test_a_trainer_balances_its_memory():
    def work():
        _ballast = torch.ones(60 * 2**20 * dist.get_rank(), dtype=torch.uint8)
        model, inputs = wide_activations(128)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        trainer = trainmark.Trainer(model, optimizer, loss=lambda m, x: m(*x).mean(), balance="memory")
        found = []
        for _ in range(2):
            trainer.step(trainer.share(inputs))
            found.append(trainer.check_memory_balance())
        return found

    before, after = launch(work, ranks=2)[0]
    assert before > 0.1 and after < before / 3


def test_memory_that_does_not_grow_with_the_batch_is_left_alone():
    result = trainmark.run(
        "memory", ranks=2, balance="memory", inject={"ballast_rank": 1, "ballast": "64MiB"}, **TINY
    )
    assert [metric.value for metric in result.select("batch_share")] == [64, 64]
    assert "nothing to gain" in " ".join(result.warnings)


@pytest.mark.parametrize("model", ["tensors", "mlp"])
def test_the_benchmarks_make_the_same_update_balanced_and_with_fewer_ranks(model):
    def change(rank, spec):
        trainer = build_trainer(rank, spec, dist.group.WORLD, planned_ranks=3)
        start = torch.nn.utils.parameters_to_vector(trainer.model.module.parameters()).detach()
        for _ in range(3):
            trainer.step()
        end = torch.nn.utils.parameters_to_vector(trainer.model.module.parameters()).detach()
        return end - start, trainer.batch_sizes

    def run(ranks, **more):
        settings = Settings(ranks=3, device="cpu", model=model, batch_size=7, **SMALL_MODELS[model], **more)
        executor = JobExecutor(False, 120)
        return executor.run(change, probe_model(executor, settings, ()).spec, ranks=ranks)[0]

    expected, _ = run(3)
    fewer, balanced = run(2), run(3, balance="speed", inject={"slow_rank": 0, "slow_by": 50})
    assert fewer[1] == [11, 10] and balanced[1][0] < 7 and sum(balanced[1]) == 21
    assert max((found - expected).norm() / expected.norm() for found, _ in (fewer, balanced)) < 1e-3


def test_balancing_is_refused_under_fsdp():
    with pytest.raises(trainmark.UsageError, match="balance needs strategy=ddp"):
        trainmark.run("scaling", balance="speed", strategy="fsdp")
