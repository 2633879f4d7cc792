"""Check that synchronisation leaves every rank with the mean of the ranks' gradients."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from trainmark.training.benchmark_trainer import BenchmarkTrainer
from trainmark.training.models.spec import DTYPES
from trainmark.training.torchapi import gathered, is_sharded


@dataclass(frozen=True)
class Audit:
    compared: int
    """The number of parameters whose mean gradient was finite and not all zero."""
    wrong: tuple[str, ...]


def audit_gradients(trainer: BenchmarkTrainer) -> Audit:
    """Compare one step's synchronised gradients, element by element, with a plain sum made on the CPU.

    Both come from the same backward pass, so dropout and kernels that are not deterministic do no harm.
    """
    group, settings = trainer.group, trainer.settings
    assert group is not None
    ranks = group.size()
    with _local_gradients(trainer) as local:
        # The loss is weighted by rank, so that ranks with the same inputs still have something to average.
        trainer.engine.run_passes(weight=1 + group.rank() / ranks)
    precisions = [settings.compression, settings.precision if settings.strategy == "fsdp" else "fp32"]
    cast_dtypes = [DTYPES[each] for each in precisions if each in DTYPES]
    compared, wrong = 0, []
    for name, weight in trainer.model.module.named_parameters():
        if not weight.requires_grad:
            continue
        total = local.pop(name) if name in local else torch.zeros(weight.shape)
        magnitude = total.abs()
        dist.all_reduce(total, group=group)
        dist.all_reduce(magnitude, group=group)
        actual = torch.zeros(()) if weight.grad is None else _on_cpu(gathered(weight.grad))
        if not magnitude.isfinite().all():
            continue
        formats = [torch.finfo(dtype) for dtype in (weight.dtype, *cast_dtypes)]
        # Each rank and each batch adds one rounding, of at most half an epsilon of the sum of magnitudes.
        roundings = (ranks + settings.accumulate + 1) / 2
        underflow = ranks * max(each.smallest_normal * each.eps for each in formats) + 1e-35
        scale = magnitude.add_(magnitude.mean()).div_(ranks)
        tolerance = scale.mul_(roundings * max(each.eps for each in formats)).add_(underflow)
        compared += bool(total.any())
        if not (total.div_(ranks).sub_(actual).abs_() <= tolerance).all():
            wrong.append(name)
    return Audit(compared, tuple(wrong))


def _on_cpu(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.detach().to("cpu", torch.float32)


@contextlib.contextmanager
def _local_gradients(trainer: BenchmarkTrainer) -> Iterator[dict[str, torch.Tensor]]:
    """Collect this rank's gradients as autograd hands them over, before anything averages them."""
    root = trainer.model.module
    gradients: dict[str, torch.Tensor] = {}
    hooked: set[str] = set()

    def collect(name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            gradients[name] = (_on_cpu(gradient) + gradients.get(name, 0)).contiguous()

    with contextlib.ExitStack() as hooks:

        def hook_weights(*_: object) -> None:
            # Under FSDP a layer's unsharded weights exist only while it runs.
            for name, weight in root.named_parameters():
                if weight.requires_grad and name not in hooked and not is_sharded(weight):
                    hooked.add(name)
                    hooks.enter_context(weight.register_hook(functools.partial(collect, name)))

        hook_weights()
        if trainer.settings.strategy == "fsdp":
            for unit in (root, *trainer.model.units):
                hooks.enter_context(unit.register_forward_pre_hook(hook_weights))
        yield gradients
