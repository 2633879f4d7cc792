"""The check `gradients_correct`: that it can fail at any world size, and what it costs."""

import pytest
import torch
from support import MODELS, TINY

import trainmark
from trainmark.benchmarks.common.model_probe import probe_model
from trainmark.benchmarks.common.trainers import build_trainer
from trainmark.cluster.executor import JobExecutor
from trainmark.core.settings import Settings
from trainmark.training.audit import Pattern, audit_gradients


def ring_mean(gradients, ranks, *, divide_first):
    """Add in the gradients' own type, one rank after the other, which rounds more than any other order."""
    total = torch.zeros_like(gradients[0])
    for gradient in gradients:
        total += gradient * torch.tensor(1 / ranks, dtype=total.dtype) if divide_first else gradient
    return total if divide_first else total / ranks


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("ranks", [2, 3, 127, 128, 1000])
def test_only_the_mean_passes_at_any_world_size(ranks, dtype):
    pattern, like = Pattern(ranks, start=5), torch.empty(11, 100, dtype=dtype)
    local = [pattern.local(rank, like) for rank in range(ranks)]

    def passes(found, first=0):
        return pattern.is_mean(found, torch.ones(ranks), torch.finfo(dtype).eps, first)

    for divide_first in (True, False):
        mean = ring_mean(local, ranks, divide_first=divide_first)
        assert passes(mean) and passes(mean[4:8], first=400)
    wrong = {
        "zeroed": torch.zeros_like(mean),
        "negated": -mean,
        "unreduced": local[0],
        "divided and unreduced": local[0] / ranks,
        "summed": mean * ranks,
        "not finite": mean * torch.nan,
        "misplaced": mean.roll(1, 0),
        "first rank missing": ring_mean(local[1:], ranks, divide_first=True),
        "last rank missing": ring_mean(local[:-1], ranks, divide_first=True),
        "one rank twice": ring_mean([*local, local[ranks // 2]], ranks, divide_first=True),
    }
    assert [name for name, found in wrong.items() if passes(found)] == []


def test_the_last_element_of_a_large_gradient_counts():
    pattern, like = Pattern(2, start=0), torch.empty(200_001)
    mean = (pattern.local(0, like) + pattern.local(1, like)) / 2
    assert pattern.is_mean(mean, torch.ones(2), 1e-7)
    mean[-1] *= 1.001
    assert not pattern.is_mean(mean, torch.ones(2), 1e-7)


def check(model, ranks=2, **settings):
    return trainmark.run(
        "gradient-sync", model=f"{MODELS}:{model}", device="cpu", ranks=ranks, steps=2, warmup=2, **settings
    )


@pytest.mark.ranks
def test_one_rank_that_sends_zeros_fails_a_model_with_fewer_elements_than_ranks():
    found = check("one_weight_lost_on_rank_2", ranks=3, compression="bf16").check("gradients_correct")
    assert found.verdict == "fail" and "gradient of weight is not" in found.cause


@pytest.mark.ranks
def test_a_model_whose_gradients_are_not_finite_does_not_pass():
    assert check("not_finite").check("gradients_correct").verdict == "skipped"


@pytest.mark.ranks
def test_the_timings_are_kept_if_the_check_breaks():
    result = check("breaks_in_the_check")
    [error] = result.errors
    assert "checking the gradients" in error.message
    assert result.metric("sync_time").value > 0 and result.select("communication_overhead")


@pytest.mark.ranks
def test_the_check_ticks_and_its_collectives_do_not_grow_with_the_model():
    def work(rank, spec):
        group, ticks = torch.distributed.group.WORLD, []
        trainer = build_trainer(rank, spec, group)
        before = group._get_sequence_number_for_group()
        audit = audit_gradients(trainer, lambda: ticks.append(None))
        return audit.wrong, len(ticks), group._get_sequence_number_for_group() - before

    executor, settings = JobExecutor(False, 120), Settings(**TINY, tensor_count=300)
    wrong, ticks, collectives = executor.run(work, probe_model(executor, settings, [2]).spec, ranks=2)[0]
    assert wrong == () and ticks >= 300 and 0 < collectives < 5


@pytest.mark.ranks
def test_gradient_bytes_are_what_fsdp_sends():
    result = trainmark.run(
        "gradient-sync", strategy="fsdp", ranks=[2, 3], steps=2, **TINY | {"tensor_dims": [4, 10]}
    )
    assert [each.value for each in result.select("gradient_bytes")] == [2 * 4 * 10 * 4, 2 * 6 * 10 * 4]
    assert result.check("gradients_correct").verdict == "pass"
