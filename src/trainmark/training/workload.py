"""From the `model` setting to a module and its inputs on one rank."""

import collections
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from trainmark.core.errors import UsageError
from trainmark.core.settings import BUILT_IN_MODELS
from trainmark.training import hf, networks, own
from trainmark.training.paced import Pace, PacedModel, Products, Sleep
from trainmark.training.recipe import Recipe, Weight
from trainmark.training.torchapi import map_tensors, tensors_in


@dataclass(frozen=True)
class Workload:
    module: nn.Module
    inputs: tuple[Any, ...]
    units: list[nn.Module]
    """The layers that FSDP shards one by one."""
    lag_s: float = 0.0
    """Injected slowness: time added to each batch."""


def seed_all(*keys: int) -> None:
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def build_workload(recipe: Recipe, device: torch.device, rank: int, ranks: int) -> Workload:
    """What rank `rank` trains in a job of `ranks`. Weights and inputs both differ by rank."""
    settings = recipe.settings
    seed_all(settings.seed, rank)
    # A batch that is trained on again and again ends in denormal gradients, which a CPU is slow at.
    torch.set_flush_denormal(True)
    if settings.paced:
        pace: Pace = Sleep() if recipe.products_per_s is None else Products(device, recipe.products_per_s)
        compute_s = settings.batch_s(ranks) * (1 + settings.inject.slowness(rank))
        with device:
            paced = PacedModel(recipe.weights, pace, compute_s, gathers=settings.strategy == "fsdp")
            return Workload(paced, (0.5 + torch.rand(()),), paced.units)
    module, inputs = build_real(recipe, settings.rank_batch(ranks), device)
    batch_s = (
        (recipe.real_step_s or 0.0) / settings.accumulate * settings.rank_batch(ranks) / settings.batch_size
    )
    return Workload(
        module.to(device).train(),
        map_tensors(lambda tensor: tensor.to(device), inputs),
        find_units(module),
        lag_s=batch_s * settings.inject.slowness(rank),
    )


def build_real(recipe: Recipe, batch_size: int, device: torch.device) -> tuple[nn.Module, tuple[Any, ...]]:
    """The real model. The user's own is built wherever the user's code puts it."""
    settings = recipe.settings
    if settings.model in BUILT_IN_MODELS:
        with device:
            return networks.build(settings, batch_size)
    if recipe.hf_config is not None:
        with device:
            return hf.build(recipe.hf_config, batch_size, settings.sequence_length)
    return own.build(settings.model, batch_size)


def to_loss(output: object) -> torch.Tensor:
    """A model's loss, or else the mean square of what it gives."""
    if isinstance(loss := getattr(output, "loss", None), torch.Tensor):
        output = loss
    tensors = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
    if not tensors:
        raise UsageError(
            "module(*inputs) must give a loss or a tensor that depends on the parameters, "
            f"but its {type(output).__name__} has no gradient"
        )
    losses = [tensor.float() if tensor.ndim == 0 else tensor.float().square().mean() for tensor in tensors]
    return sum(losses[1:], losses[0])


def find_units(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost layer lists that have parameters, and share none with other layers."""
    uses = _count_uses(module)
    return [
        layer
        for layer in _listed_layers(module)
        if (own_uses := _count_uses(layer)) and all(uses[key] == count for key, count in own_uses.items())
    ]


def describe_weights(module: nn.Module) -> tuple[Weight, ...]:
    units = {
        id(weight): index for index, unit in enumerate(find_units(module)) for weight in unit.parameters()
    }
    return tuple(
        Weight(tuple(weight.shape), weight.dtype, units.get(id(weight)), weight.requires_grad)
        for weight in module.parameters()
    )


def _count_uses(module: nn.Module) -> collections.Counter[int]:
    return collections.Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))


def _listed_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        listed = isinstance(module, nn.ModuleList | nn.Sequential)
        if listed and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _listed_layers(child)
