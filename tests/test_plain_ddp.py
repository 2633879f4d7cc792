"""What plain DDP trains, the benchmarks and the Trainer train."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ddp_models import Awkward
from support import BRIEF, ROOT
from torch import nn
from users import launch

import trainmark
from trainmark import Trainer, UsageError

pytestmark = pytest.mark.ranks

MODELS = ROOT / "tests" / "ddp_models.py"


def call(model, batch):
    output = model(batch)
    return output if torch.is_tensor(output) else output.logits.square().mean()


def outside_forward(model, batch):
    return model(batch) + getattr(model, "module", model).pooler.weight.square().sum()


def opaque():
    model = Awkward("unused")
    model.register_forward_hook(lambda _, __, loss: SimpleNamespace(logits=loss))
    return model


def checkpoints_later():
    model, calls = Awkward(), []

    def begin(module, _):
        calls.append(None)
        module.habits = ("reentrant",) * (len(calls) > 4)

    model.register_forward_pre_hook(begin)
    return model


CASES = {
    "reentrant": (lambda: Awkward("reentrant", "tied"), call),
    "reentrant and unused": (lambda: Awkward("reentrant", "unused", "experts"), call),
    "reentrant from the third step": (checkpoints_later, call),
    "recomputed": (lambda: Awkward("recomputed", "unused", "dataclass"), call),
    "unused on one rank": (lambda: Awkward("by_rank"), call),
    "idle experts": (lambda: Awkward("experts"), call),
    "sparse": (lambda: Awkward("sparse"), call),
    "used by the loss alone": (lambda: Awkward("unused"), outside_forward),
    "an output of another class": (opaque, call),
    "scripted": (
        lambda: torch.jit.script(nn.Linear(8, 1)),
        lambda model, batch: model(batch).square().mean(),
    ),
}


def distance_from_plain_torch(make, loss, device="cpu", **options):
    """Train with a Trainer, and by averaging the gradients by hand. Momentum shows a zero for a None."""
    torch.manual_seed(0)
    model, other = make().to(device), make().to(device)
    other.load_state_dict(model.state_dict())
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, other)]
    trainer, ranks = Trainer(model, optimizers[0], loss=loss, accumulate=2, **options), dist.get_world_size()
    torch.manual_seed(1 + trainer.rank)
    for step in range(5):
        batch = torch.randn(2, 8, device=device)
        batch[:, 0] = batch[:, 0].abs() if step == 2 else batch[:, 0]  # one expert is idle on all ranks
        trainer.step(batch)
        other.zero_grad()
        for half in batch.split(1):
            (loss(other, half) / 2 / ranks).backward()
        for weight in other.parameters():
            used = torch.tensor(float(weight.grad is not None), device=device)
            total = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            dist.all_reduce(used), dist.all_reduce(total)
            weight.grad = total if used else None
        optimizers[1].step()
        if step == 3:
            trainer.measure_scaling_efficiency(ranks, steps=1)
            trainer.save_checkpoint()
    pairs = zip(model.parameters(), other.parameters(), strict=True)
    return max(float((own - plain).detach().abs().max()) for own, plain in pairs)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_trainer_makes_the_updates_of_plain_torch():
    def work():
        return {name: distance_from_plain_torch(*case) for name, case in CASES.items()}

    for distances in launch(work, ranks=2):
        assert distances == pytest.approx(dict.fromkeys(CASES, 0), abs=1e-5)


def test_a_trainer_measures_a_model_whose_experts_change_from_pass_to_pass():
    def work():
        model = Awkward("experts", "noisy")
        trainer = Trainer(model, torch.optim.SGD(model.parameters(), lr=0.1))
        trainer.step(torch.randn(1, 8))
        return trainer.measure_communication_overhead(steps=10), trainer.step(torch.randn(1, 8))

    [(overhead, loss), other] = launch(work, ranks=2)
    assert overhead < 1 and loss > 0 and other == (overhead, loss)


def test_a_trainer_obeys_find_unused_parameters():
    def work():
        assert distance_from_plain_torch(*CASES["idle experts"], find_unused_parameters=True) < 1e-5
        assert distance_from_plain_torch(*CASES["reentrant"], find_unused_parameters=False) < 1e-5
        distance_from_plain_torch(*CASES["recomputed"], find_unused_parameters=False)

    with pytest.raises(trainmark.RankError, match=r"pooler\.weight and 1 more got no gradient"):
        launch(work, ranks=2)


def run(*benchmarks, model, **settings):
    defaults = {"device": "cpu", "ranks": 2, "batch_size": 1} | BRIEF
    return trainmark.run(*benchmarks, model=f"{MODELS}:{model}", report=False, **defaults | settings)


@pytest.mark.parametrize("model", ["reentrant_and_unused", "by_rank", "sparse"])
def test_every_benchmark_trains_it(model):
    result = run("scaling", "gradient-sync", "memory", "recovery", "sustained", model=model, scenarios="2:1")
    assert result.errors == []
    assert result.check("gradients_correct").verdict == result.check("recovered_state").verdict == "pass"
    assert any("got no gradient" in each for each in result.warnings) == (model != "sparse")
    if model == "sparse":  # one sample's row of the table, and its index
        assert result.metric("gradient_bytes").value == 4 * 3 * 72 + 4 * 8 + 8


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("unused", {"accumulate": 3}),
        ("by_rank", {"find_unused_parameters": True}),
        ("reentrant", {"find_unused_parameters": False}),
        ("sparse", {"compression": "bf16"}),
        ("experts", {"steps": 10}),
        ("experts", {"strategy": "fsdp", "steps": 10}),
    ],
)
def test_gradients_are_right_with_these_settings(model, settings):
    result = run("gradient-sync", model=model, **settings)
    assert (result.errors, result.check("gradients_correct").verdict) == ([], "pass")
    assert not any("got no gradient" in each for each in result.warnings)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("unused", {"find_unused_parameters": "false"}, "got no gradient"),
        ("reentrant", {"find_unused_parameters": "true"}, "reentrant checkpointing"),
        ("sparse", {"strategy": "fsdp"}, "only DDP on CPUs"),
    ],
)
def test_what_plain_torch_cannot_train_is_refused_at_once(model, settings, message):
    with pytest.raises(UsageError, match=message):
        run("scaling", model=model, **settings)
