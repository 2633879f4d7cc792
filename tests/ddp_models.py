"""Models that plain DDP trains, with one value of find_unused_parameters or the other."""

import os
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


@dataclass
class Output:
    logits: torch.Tensor
    extra: dict


class Expert(nn.Linear):
    pass


class Awkward(nn.Module):
    """Each of its `habits` is something that a real model does."""

    def __init__(self, *habits):
        super().__init__()
        self.habits = habits
        self.stem, self.block, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.experts = nn.ModuleList(Expert(8, 8) for _ in range(3 * ("experts" in habits)))
        self.table = nn.Embedding(50, 8, sparse=True) if "sparse" in habits else None
        self.register_buffer("mask", torch.tensor([0.0] * 7 + [-torch.inf]))
        if "unused" in habits:
            self.pooler = nn.Linear(8, 8)
        if "tied" in habits:
            self.head.weight = self.stem.weight
            self.stem.bias.requires_grad_(False)

    def forward(self, samples):
        states = self.stem(samples) + self.mask.softmax(0)
        if self.table:
            states = states + self.table((samples[:, 0].abs() * 10).long().clamp(max=49))
        if "reentrant" in self.habits or "recomputed" in self.habits:
            states = checkpoint(self.block, states, use_reentrant="reentrant" in self.habits)
        elif "by_rank" not in self.habits or os.environ["RANK"] == "0":
            states = self.block(states)
        if self.experts:  # a sample's first value picks its expert, and the last expert gets none
            routes = ((torch.randn_like(samples) if "noisy" in self.habits else samples)[:, 0] > 0).long()
            for route in routes.unique().tolist():
                states = states + (routes == route)[:, None] * self.experts[route](states)
        logits = self.head(states)
        return (
            Output(logits, {"mean": states.mean()}) if "dataclass" in self.habits else logits.square().mean()
        )


def _builder(*habits):
    return lambda batch_size: (Awkward(*habits), (torch.randn(batch_size, 8),))


reentrant = _builder("reentrant", "tied")
reentrant_and_unused = _builder("reentrant", "unused", "experts")
unused = _builder("unused", "recomputed", "dataclass")
by_rank = _builder("by_rank")
experts = _builder("experts", "noisy")
sparse = _builder("sparse")
